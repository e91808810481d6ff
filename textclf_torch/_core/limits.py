"""Limits that several subpackages share."""

# The limits on input are set well above real use. Input that exceeds one is refused.
MAX_TEXT_CHARACTERS = 10_000_000
MAX_LABELS = 50_000
# A JSON document is parsed whole, unlike JSON Lines.
MAX_JSON_CHARACTERS = 1_000_000_000
# A table's header is searched for in this many rows.
MAX_HEADER_ROW = 50

# `model=auto` keeps only the most frequent terms, so that its model has at most this many weights.
MAX_SEARCH_WEIGHTS = 40_000_000
# Texts that share this much of their words and bigrams are near-copies. At 0.6, different
# questions in the Banking77 data set would already count as copies.
NEAR_COPY_SIMILARITY = 0.8
