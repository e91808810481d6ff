"""Find duplicate rows, so that no model is tested on a row that it was trained on.

Each row gets a uint64 key, and rows with equal keys are copies of each other. The key 0 marks an
empty text, which is never a copy. `_core/copies.py` has the operations on these keys.

Exact copies differ only in case, spacing or Unicode form. Near-copies may also differ in a link, an
@handle, a number or a few words, as `_kernels/near_copies.py` describes.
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
    """Return a key for each text, which is equal among copies (and near-copies, with `near`).

    If A is a near-copy of B and B of C, all three share a key. So a text's key depends on the other
    texts, and keys from different calls cannot be compared. `columns` are any other feature
    columns, whose cells must be equal too.
    """
    if not near:
        return split_by_cells(stream_keys(texts, near=False), columns)
    # Import the numba kernels only now, so that a command can report a bad file without that wait.
    from textclf_torch._kernels.near_copies import CleanedTexts

    return split_by_cells(CleanedTexts.of(texts).group_keys(similarity), columns)


def stream_keys(texts: list[str], *, near: bool = True) -> np.ndarray:
    """Return a duplicate-detection key for each text, which is the same in any batch or process.

    Unlike in `copy_keys`, a key depends on its own text alone. So with `near`, texts share a key
    only if they are equal once links, @handles, digits and punctuation are removed.
    """
    if not near:
        return hash_rows(normalize_text(text).encode(errors="surrogatepass") for text in texts)
    from textclf_torch._kernels.near_copies import CleanedTexts

    return CleanedTexts.of(texts).keys


def split_by_cells(keys: np.ndarray, columns: Iterable[Sequence[object]]) -> np.ndarray:
    """Return new keys, which are equal only for rows whose `keys` and `columns` are all equal."""
    cells = [[normalize_text(str(cell)) for cell in column] for column in columns]
    if not cells:
        return keys
    rows = zip(keys.tolist(), *cells, strict=True)
    return hash_rows(ascii(row).encode() if row[0] else b"" for row in rows)


def as_keys(copies: Iterable[object]) -> np.ndarray:
    """Return `copy_keys` of the texts in `copies`, or `copies` itself if it already holds keys."""
    if isinstance(copies, np.ndarray) and copies.dtype == np.uint64:
        return copies
    return copy_keys(list(map(str, copies)))


def new_texts(texts: list[str], labelled: list[str], *, near: bool = True) -> np.ndarray:
    """Return the indices of the unlabelled `texts` that are worth learning from.

    That leaves out empty texts, repeats of an earlier text, and copies of `labelled` texts. Raises
    InputError if none is left.
    """
    keys, labelled_keys = np.split(copy_keys(texts + labelled, near=near), [len(texts)])
    kept = np.flatnonzero(unseen_mask(keys, labelled_keys) & (keys != 0))
    if not len(kept):
        raise InputError(
            f"None of the {len(texts):,} texts in `unlabelled` can be used: each is empty, or is a "
            "copy of a training, validation or test row. Give other texts, or remove "
            "`unlabelled`."
        )
    return kept
