"""Weight counts in one pass: drop and renumber columns, scale them, and normalise each block."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy

from textclf_torch._core.validation import refuse
from textclf_torch._kernels.intrinsics import AHEAD, prefetch
from textclf_torch._kernels.threads import balanced_slices, kernel, map_threads
from textclf_torch.features.ngrams.count_matrix import CsrArrays, allocate
from textclf_torch.settings.ngrams import NgramSettings

if TYPE_CHECKING:
    from textclf_torch.features.ngrams.counts import Counts

_SUBLINEAR = 1 + np.log(np.maximum(np.arange(256), 1))


class Scheme(NamedTuple):
    """The steps of a weighting. `per_length` divides by the text's number of terms in a block."""

    binary: bool = False
    sublinear: bool = False
    per_length: bool = False
    unit_norm: bool = False


def _tfidf(settings: NgramSettings) -> Scheme:
    return Scheme(False, settings.sublinear_tf, settings.idf == "textbook", settings.norm == "l2")


# The keys are the values of `features.weighting`.
SCHEMES: dict[str, Callable[[NgramSettings], Scheme]] = {
    "tfidf": _tfidf,
    "counts": lambda _: Scheme(),
    "binary": lambda _: Scheme(binary=True),
}


def scheme_of(settings: NgramSettings) -> Scheme:
    if settings.weighting not in SCHEMES:
        refuse("weighting", settings.weighting, f"one of {', '.join(SCHEMES)}")
    return SCHEMES[settings.weighting](settings)


def inverse_frequencies(df: np.ndarray, n_documents: int, settings: NgramSettings) -> np.ndarray:
    """Return 1 + ln((1 + N) / (1 + df)), the textbook's ln(N / df), or ones, shape (n_terms,)."""
    if settings.weighting != "tfidf" or settings.idf is None:
        return np.ones(len(df), np.float32)
    if settings.idf == "smooth":
        return (1 + np.log((1 + n_documents) / (1 + df))).astype(np.float32)
    return np.log(n_documents / np.where(df > 0, df, n_documents)).astype(np.float32)


def weigh_rows(
    rows: CsrArrays, lengths: np.ndarray, edges: np.ndarray, idf: np.ndarray, scheme: Scheme
) -> CsrArrays:
    """Weigh counts that are already in the fitted columns. Overwrites `rows`."""
    indptr = np.zeros(len(rows.indptr), np.int64)
    extents = rows.indptr[:-1], rows.indptr[1:]
    _weigh(*rows[:2], *extents, lengths, edges, None, idf, *scheme, *rows[:2], indptr)
    return CsrArrays(rows.data[: indptr[-1]], rows.indices[: indptr[-1]], indptr)


def weigh_counts(
    counts: Counts, columns: np.ndarray | None, idf: np.ndarray, scheme: Scheme
) -> scipy.sparse.csr_matrix:
    """Implement `Counts.weighted` for counts in host memory."""
    scales = idf if columns is None else np.append(idf, np.float32(0))[columns]
    data, indices = counts.source.data, counts.source.indices
    starts, ends = counts.extents()
    sizes = ends - starts
    parts = balanced_slices(sizes)
    if not scales.all():
        kept = scales != 0
        by_part = map_threads(lambda p: _kept_per_row(indices, starts[p], ends[p], kept), parts)
        sizes = np.concatenate(by_part)
    out = allocate(sizes)

    def fill(part: slice) -> None:
        source = data, indices, starts[part], ends[part], counts.lengths[part], counts.terms.edges
        indptr = out.indptr[part.start : part.stop + 1].copy()
        _weigh(*source, columns, scales, *scheme, out.data, out.indices, indptr)

    map_threads(fill, parts)
    return out.to_csr(len(idf))


@kernel
def term_frequency(count: float, binary: bool, sublinear: bool) -> float:
    """Return 1, 1 + ln(count) or the count."""
    if binary:
        return 1.0
    if sublinear:
        return _SUBLINEAR[int(count)] if 0 <= count < 256 else 1 + np.log(count)
    return float(count)


@kernel
def _kept_per_row(
    indices: np.ndarray, starts: np.ndarray, ends: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    sizes = np.empty(len(starts), np.int64)
    for row in range(len(starts)):
        size = 0
        for i in range(np.uint64(starts[row]), np.uint64(ends[row])):
            size += kept[np.uint64(indices[i])]
        sizes[row] = size
    return sizes


@kernel
def _weigh(
    data: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    lengths: np.ndarray,
    edges: np.ndarray,
    columns: np.ndarray | None,
    scales: np.ndarray,
    binary: bool,
    sublinear: bool,
    per_length: bool,
    unit_norm: bool,
    out_data: np.ndarray,
    out_indices: np.ndarray,
    out_indptr: np.ndarray,
) -> None:
    """Write the rows from `out_indptr[0]` on, leaving out the columns whose scale is zero."""
    one, ahead, last = np.uint64(1), np.uint64(2 * AHEAD), np.uint64(len(indices) - 1)
    count = np.uint64(out_indptr[0])
    for row in range(len(starts)):
        i, end = np.uint64(starts[row]), np.uint64(ends[row])
        for block in range(len(edges) - 1):
            first, squares, edge = count, 0.0, edges[block + 1]
            while i < end and indices[i] < edge:
                later = indices[min(i + ahead, last)]
                prefetch(scales, later)
                if columns is not None:
                    prefetch(columns, later)
                column, value = np.uint64(indices[i]), np.float64(data[i])
                i += one
                if scales[column] == 0:
                    continue
                value = term_frequency(value, binary, sublinear) * scales[column]
                squares += value * value
                out_data[count] = value
                out_indices[count] = column if columns is None else columns[column]
                count += one
            if count > first and (unit_norm or per_length):
                factor = 1 / (np.sqrt(squares) if unit_norm else max(lengths[row, block], 1))
                for j in range(first, count):
                    out_data[j] *= factor
        out_indptr[row + 1] = count
