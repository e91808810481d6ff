"""Find duplicate rows ("copies"): normalize texts for comparison, and compare the rows' keys.

A key is a 64-bit hash that a row shares with its copies. `data/copies.py` makes the keys. The key 0
marks a row with no text, which gives a model nothing to memorize and so never counts as a copy.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from itertools import groupby
from typing import Literal

import numpy as np

# These tables map a character to its replacement. The invisible characters change only how a text
# is drawn. The curly quotes are what phones and word processors put in place of ' and ".
INVISIBLE = {"\xad": "", "\ufe0f": ""}
CURLY_QUOTES = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u02bc\u00b4\u2032", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f", '"'),
}
_SPELLINGS = INVISIBLE | CURLY_QUOTES | dict.fromkeys("\u200b\ufeff", "")
# Turkish has a dotted and a dotless i, each with its own capital. Python's lowercasing does not
# know a text's language, so these are applied after lowercasing, to turn all four into a plain i.
TURKISH_I = {"i\u0307": "i", "\u0131": "i"}
# These scripts put no spaces between words. They are written as the `regex` package names them.
UNSPACED_SCRIPTS = "".join(
    rf"\p{{{script}}}" for script in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Mymr")
)
# This matches any long run of combining marks. `re` counts them as \W, except two Japanese ones.
_POSSIBLE_MARKS = re.compile(r"[\W\uff9e\uff9f]{100,}")
_SHORT_TEXT = 500


def unicode_form(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Return `unicodedata.normalize(form, text)`, in time that is about linear in the length.

    Python puts combining marks in order with an insertion sort, whose time grows with the square
    of their number. So long runs of marks are sorted here first, which leaves the result the same.
    """
    if len(text) > _SHORT_TEXT:
        if unicodedata.is_normalized(form, text):
            return text
        decomposed: Literal["NFD", "NFKD"] = "NFD" if form == "NFC" else "NFKD"
        text = _POSSIBLE_MARKS.sub(lambda run: _with_sorted_marks(decomposed, run[0]), text)
    return unicodedata.normalize(form, text)


def _with_sorted_marks(form: Literal["NFD", "NFKD"], text: str) -> str:
    characters = "".join(unicodedata.normalize(form, character) for character in text)
    runs = groupby(characters, lambda character: unicodedata.combining(character) > 0)
    return "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)


def replace_all(text: str, replacements: Iterable[tuple[str, str]]) -> str:
    for old, new in replacements:
        text = text.replace(old, new)
    return text


def fold_spelling(text: str) -> str:
    """Casefold a text, normalize it to NFKC, straighten its quotes and drop invisible marks."""
    if not text.isascii():
        text = unicode_form("NFKC", replace_all(text, _SPELLINGS.items()))
    return text.casefold()


def normalize_text(text: str) -> str:
    """Normalize a text's case, Unicode form and whitespace, so that exact copies become equal."""
    return " ".join(fold_spelling(text).split())


def text_hash(text: str) -> str:
    """Return 16 hex digits that identify a text on any machine, ignoring surrounding spaces."""
    return hashlib.blake2b(text.strip().encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()


def hash_rows(rows: Iterable[bytes | str]) -> np.ndarray:
    """Return a uint64 hash of each row's bytes. An empty row gets 0."""
    hashes = (hashlib.blake2b(row, digest_size=8).digest() if row else bytes(8) for row in rows)  # type: ignore[arg-type]
    return np.frombuffer(b"".join(hashes), "<u8")


def first_copies(keys: np.ndarray) -> np.ndarray:
    """Return, for each row, the index of the first row that has the same key."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.where(keys != 0, firsts[inverse], np.arange(len(keys)))


def unseen_mask(held: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return a mask of the held-out rows that copy neither a training row nor an earlier held row.

    `held` and `trained` are the keys of the held-out rows and of the training rows.
    """
    return (first_copies(held) == np.arange(len(held))) & ~is_copied(held, trained)


def is_copied(held: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return a mask of the held-out rows whose key is also the key of a training row.

    This is faster if the training keys, `trained`, are already sorted.
    """
    known = np.append(np.sort(trained, kind="stable"), np.uint64(2**64 - 1))
    return (known[np.searchsorted(known, held)] == held) & (held != 0)


def draws_by_key(keys: np.ndarray, seed: int, otherwise: np.ndarray) -> np.ndarray:
    """Return a pseudo-random number in [0, 1) for each row, which depends only on its key and seed.

    Copies get the same number, so a split by these numbers keeps copies on one side. A row with no
    text (key 0) gets its entry of `otherwise` instead.
    """
    factor = np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
    return np.where(keys == 0, otherwise, (keys * factor >> np.uint64(11)) / 2.0**53)
