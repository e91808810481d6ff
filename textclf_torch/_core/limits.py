"""Limits on input, set well above real use. Input that exceeds one is refused."""

MAX_TEXT_CHARACTERS = 10_000_000
MAX_LABELS = 50_000
# A JSON document is parsed whole, unlike JSON Lines.
MAX_JSON_CHARACTERS = 1_000_000_000
# A table's header is searched for in this many rows.
MAX_HEADER_ROW = 50
