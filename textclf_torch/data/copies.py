"""Decide which rows are copies of each other, so that no model is tested on a row that it saw.

Each function returns a key for each row, and `_core/copies.py` has the operations on those keys.
Exact copies differ only in case, spacing or Unicode form. Near-copies may also differ in a link, a
handle, a number or a few words, as `_kernels/near_copies.py` describes.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from textclf_torch._core.copies import hash_rows, normalize_text, unseen_mask
from textclf_torch._core.limits import NEAR_COPY_SIMILARITY
from textclf_torch.errors import InputError


def copy_keys(
    texts: list[str],
    columns: Iterable[Sequence[object]] = (),
    *,
    near: bool = True,
    similarity: float = NEAR_COPY_SIMILARITY,
) -> np.ndarray:
    """Return keys that copies share. Without `near`, only exact copies do.

    Near-copies form chains, so a row's key depends on the other rows, and keys from different calls
    cannot be compared. If `columns` gives other features, copies must have equal cells too.
    """
    if not near:
        return split_by_cells(stream_keys(texts, near=False), columns)
    # This import is late, so that a command reports a bad file before the kernels load.
    from textclf_torch._kernels.near_copies import CleanedTexts

    return split_by_cells(CleanedTexts.of(texts).group_keys(similarity), columns)


def stream_keys(texts: list[str], *, near: bool = True) -> np.ndarray:
    """Return keys that depend on each text alone, and so are the same in any batch or process.

    With `near`, texts share a key if they differ only in links, handles, digits and punctuation.
    """
    if not near:
        return hash_rows(normalize_text(text).encode(errors="surrogatepass") for text in texts)
    from textclf_torch._kernels.near_copies import CleanedTexts

    return CleanedTexts.of(texts).keys


def split_by_cells(keys: np.ndarray, columns: Iterable[Sequence[object]]) -> np.ndarray:
    """Return new keys, which two rows share only if they also have equal cells in the columns."""
    cells = [[normalize_text(str(cell)) for cell in column] for column in columns]
    if not cells:
        return keys
    rows = zip(keys.tolist(), *cells, strict=True)
    return hash_rows(ascii(row).encode() if row[0] else b"" for row in rows)


def as_keys(copies: Iterable[object]) -> np.ndarray:
    """Return keys as they are, and turn anything else into texts and then into their keys."""
    if isinstance(copies, np.ndarray) and copies.dtype == np.uint64:
        return copies
    return copy_keys(list(map(str, copies)))


def new_texts(texts: list[str], labelled: list[str], *, near: bool = True) -> np.ndarray:
    """Return the indices of the texts that are not empty, repeated or copies of labelled ones."""
    keys, labelled_keys = np.split(copy_keys(texts + labelled, near=near), [len(texts)])
    kept = np.flatnonzero(unseen_mask(keys, labelled_keys) & (keys != 0))
    if not len(kept):
        raise InputError(
            f"None of the {len(texts):,} texts in `unlabelled` can be used: each is empty, or is a "
            "copy of a training, validation or test row. Give other texts, or remove it."
        )
    return kept
