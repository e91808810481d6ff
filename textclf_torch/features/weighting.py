"""Turn raw term counts into feature values, such as TF-IDF.

One pass over the counts drops the pruned columns, renumbers the rest, multiplies by the IDF, and
normalises each block of terms (words, characters and so on) separately.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from textclf_torch._core.validation import refuse
from textclf_torch._kernels.intrinsics import AHEAD, prefetch
from textclf_torch._kernels.products import count_kept
from textclf_torch._kernels.threads import balanced_slices, kernel, map_threads
from textclf_torch.features.ngrams.count_matrix import CsrArrays, allocate, row_extents
from textclf_torch.settings.ngrams import NgramSettings

# A table of 1 + ln(count) for the counts below 256.
_SUBLINEAR = 1 + np.log(np.maximum(np.arange(256), 1))


class Scheme(NamedTuple):
    """The steps that turn a term's count into its value, apart from multiplying by the IDF.

    binary      use 1 in place of the count.
    sublinear   use 1 + ln(count) in place of the count.
    per_length  divide by the text's total number of terms in the block.
    unit_norm   scale each block of a row to unit Euclidean length. It overrides `per_length`.
    """

    binary: bool = False
    sublinear: bool = False
    per_length: bool = False
    unit_norm: bool = False


def _tfidf(settings: NgramSettings) -> Scheme:
    return Scheme(
        sublinear=settings.sublinear_tf,
        per_length=settings.idf == "textbook",
        unit_norm=settings.norm == "l2",
    )


# The keys are the values of `features.weighting`.
SCHEMES: dict[str, Callable[[NgramSettings], Scheme]] = {
    "tfidf": _tfidf,
    "counts": lambda _: Scheme(),
    "binary": lambda _: Scheme(binary=True),
}


def scheme_of(settings: NgramSettings) -> Scheme:
    """Return the steps of the settings' weighting. An unknown weighting raises InputError."""
    if settings.weighting not in SCHEMES:
        refuse("weighting", settings.weighting, f"one of {', '.join(SCHEMES)}")
    return SCHEMES[settings.weighting](settings)


def inverse_frequencies(df: np.ndarray, n_documents: int, settings: NgramSettings) -> np.ndarray:
    """Return each term's IDF from its document frequency `df` among N documents, shape (n_terms,).

    The "smooth" IDF is 1 + ln((1 + N) / (1 + df)), and the "textbook" IDF is ln(N / df). If the
    settings use no IDF, every value is 1.
    """
    if settings.weighting != "tfidf" or settings.idf is None:
        return np.ones(len(df), np.float32)
    if settings.idf == "smooth":
        return (1 + np.log((1 + n_documents) / (1 + df))).astype(np.float32)
    return np.log(n_documents / np.where(df > 0, df, n_documents)).astype(np.float32)


def weigh_rows(
    rows: CsrArrays, lengths: np.ndarray, edges: np.ndarray, idf: np.ndarray, scheme: Scheme
) -> CsrArrays:
    """Weight counts made with a fitted vocabulary, keeping their columns. This overwrites `rows`.

    `lengths` has each text's number of terms in each block, shape (rows, blocks). Block i has the
    columns from `edges[i]` to `edges[i + 1]`. A term whose `idf` is 0 is left out.
    """
    indptr = np.zeros(len(rows.indptr), np.int64)
    data, indices = rows.data, rows.indices
    starts, ends = rows.indptr[:-1], rows.indptr[1:]
    _weigh(data, indices, starts, ends, lengths, edges, None, idf, *scheme, data, indices, indptr)
    return CsrArrays(data[: indptr[-1]], indices[: indptr[-1]], indptr)


def weigh_counts(
    counts: scipy.sparse.csr_matrix,
    rows: np.ndarray,
    lengths: np.ndarray,
    edges: np.ndarray,
    columns: np.ndarray | None,
    idf: np.ndarray,
    scheme: Scheme,
) -> scipy.sparse.csr_matrix:
    """Return the weighted features of `counts[rows]` as a new matrix, using every core.

    Column j of `counts` moves to `columns[j]`, or is dropped if that is -1. None keeps every
    column. `idf` has one value for each column of the result. `lengths` has each chosen row's
    number of terms in each block, and `edges` has the blocks' boundaries among the columns of
    `counts`.
    """
    scales = idf if columns is None else np.append(idf, np.float32(0))[columns]
    data, indices = counts.data, counts.indices
    starts, ends = row_extents(counts.indptr, rows)
    sizes = ends - starts
    parts = balanced_slices(sizes)
    if not scales.all():
        sizes = count_kept(indices, starts, ends, scales != 0)
    out = allocate(sizes)

    def fill(part: slice) -> None:
        source = data, indices, starts[part], ends[part], lengths[part], edges
        indptr = out.indptr[part.start : part.stop + 1].copy()
        _weigh(*source, columns, scales, *scheme, out.data, out.indices, indptr)

    map_threads(fill, parts)
    return out.to_csr(len(idf))


@kernel
def term_frequency(count: float, binary: bool, sublinear: bool) -> float:
    """Return the "TF" of TF-IDF: 1 if `binary`, 1 + ln(count) if `sublinear`, or else the count."""
    if binary:
        return 1.0
    if sublinear:
        return _SUBLINEAR[int(count)] if 0 <= count < 256 else 1 + np.log(count)
    return float(count)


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
    """Weight rows of CSR counts, and write the results to the three `out_` arrays.

    Row i is the entries from `starts[i]` to `ends[i]` of `data` and `indices`, sorted by column. An
    entry of column j gets the value `term_frequency(count) * scales[j]` and moves to `columns[j]`.
    It is left out if its scale is 0. Each block of columns, from `edges[b]` to `edges[b + 1]`, is
    then normalised by its norm or by `lengths[i, b]`, as the four flags of `Scheme` say.

    Writing starts at the position `out_indptr[0]`. The output arrays may be the input arrays.
    """
    step, ahead, last = np.uint64(1), np.uint64(2 * AHEAD), np.uint64(len(indices) - 1)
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
                i += step
                if scales[column] == 0:
                    continue
                value = term_frequency(value, binary, sublinear) * scales[column]
                squares += value * value
                out_data[count] = value
                out_indices[count] = column if columns is None else columns[column]
                count += step
            if count > first and (unit_norm or per_length):
                factor = 1 / (np.sqrt(squares) if unit_norm else max(lengths[row, block], 1))
                for j in range(first, count):
                    out_data[j] *= factor
        out_indptr[row + 1] = count
