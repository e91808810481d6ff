"""Find the rows that are copies of each other, so that no model is tested on a row it saw."""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

# The invisible characters change only how a text is drawn. The curly quotes are what keyboards,
# phones and word processors put in place of ' and ".
INVISIBLE = {"\xad": "", "\ufe0f": ""}
CURLY_QUOTES = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u02bc\u00b4\u2032", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f", '"'),
}
_SPELLINGS = INVISIBLE | CURLY_QUOTES | dict.fromkeys("\u200b\ufeff", "")


def normalize_text(text: str) -> str:
    """Normalize a text's case, spacing and Unicode form. Texts with equal results are copies."""
    if not text.isascii():
        for old, new in _SPELLINGS.items():
            text = text.replace(old, new)
        text = unicodedata.normalize("NFKC", text)
    return " ".join(text.casefold().split())


def copy_keys(texts: Sequence[str], columns: Iterable[Sequence[object]] = ()) -> np.ndarray:
    """Return a 64-bit key for each row. Copies have the same key, in any process.

    If `columns` gives other features, copies must have equal cells too. A row with no text has
    nothing for a model to memorize, so it is never a copy, and its key is 0.
    """
    cells = [[normalize_text(str(cell)) for cell in column] for column in columns]
    rows = zip(map(normalize_text, texts), *cells, strict=True)
    return hash_rows(row[0] and "\n".join(row).encode(errors="surrogatepass") for row in rows)


def hash_rows(rows: Iterable[bytes | str]) -> np.ndarray:
    """Return a key for each row's bytes, or 0 for a row that is empty."""
    hashes = (hashlib.blake2b(row, digest_size=8).digest() if row else bytes(8) for row in rows)  # type: ignore[arg-type]
    return np.frombuffer(b"".join(hashes), "<u8")


def first_copies(keys: Iterable[object]) -> np.ndarray:
    """Return the index of each row's first copy. `keys` are from `copy_keys`, or are the texts."""
    if not (isinstance(keys, np.ndarray) and keys.dtype == np.uint64):
        keys = copy_keys(list(map(str, keys)))
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    return np.where(keys != 0, firsts[which], np.arange(len(keys)))


def unseen_mask(held: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return a mask of the held-out keys that are not in `trained`, keeping each key only once."""
    return (first_copies(held) == np.arange(len(held))) & ~is_copied(held, trained)


def is_copied(held: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return a mask of the held-out keys that are in `trained`. It is fastest if that is sorted."""
    known = np.append(np.sort(trained, kind="stable"), np.uint64(2**64 - 1))
    return (known[np.searchsorted(known, held)] == held) & (held != 0)
