"""Limits on input, set well above real use. Past one, the input is refused."""

MAX_TEXT_CHARACTERS = 10_000_000
MAX_LABELS = 50_000
# A JSON document is parsed whole, unlike JSON Lines.
MAX_JSON_CHARACTERS = 1_000_000_000
# Rows that are searched for a table's header.
MAX_HEADER_ROW = 50
