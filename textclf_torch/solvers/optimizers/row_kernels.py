"""Defines the data and the single-row products that the compiled solvers share.

Labels are stored in vectors of 16 float32, one cache line, so one instruction serves 16 labels.
A `table` of weights is (features, a multiple of 16), or (features,) for a single label.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from textclf_torch._kernels import threads
from textclf_torch._kernels.intrinsics import LANES, Array, prefetch
from textclf_torch.solvers.optimizers.simd import load, store

# Loops prefetch the weights of the entry that is this far ahead.
_AHEAD = 24
_FAST = {"contract", "reassoc", "nsz", "arcp", "nnan", "ninf"}
# Reference counting on a row's slices costs more than processing a short row. So these kernels
# are compiled without numba's runtime, and cannot allocate.
kernel = partial(threads.kernel, fastmath=_FAST, error_model="numpy", _nrt=False)
inline = njit(fastmath=_FAST, error_model="numpy", _nrt=False, forceinline=True)  # type: ignore[call-overload]

# A row's sparse columns and values, its dense values, and the index of the first dense column.
Row = tuple[Array, Array, Array, int]


class DualProblem(NamedTuple):
    """The arrays of a `BlockMatrix`, with each row's targets and costs for one group of labels."""

    offsets: Array
    columns: Array
    values: Array
    # The dense columns, from `first_dense` on. The width is 0 if there are none.
    dense: Array
    first_dense: int
    targets: Array
    costs: Array
    # Each row's |x|^2.
    norms: Array
    # NBSVM's squared scales, shaped like the table, or else empty.
    factors: Array
    # The square of the constant feature that stands for the bias.
    bias_norm: np.float32


@inline
def row(problem: DualProblem, i: int, later: int) -> Row:
    """Return row i, and prefetch the start of row `later`."""
    offsets, columns, values = problem.offsets, problem.columns, problem.values
    start, end = offsets[later], offsets[later + 1]
    for entry in range(start, min(end + LANES - 1, start + 256), LANES):
        prefetch(columns, entry)
        prefetch(values, entry)
    dense = problem.dense
    for entry in range(0, min(dense.shape[1], 256), LANES):
        prefetch(dense, later * dense.shape[1] + entry)
    start, end = offsets[i], offsets[i + 1]
    return columns[start:end], values[start:end], dense[i], problem.first_dense


@inline
def product(start: Any, x: Row, table: Array, part: int, n_parts: int) -> Any:
    """Return start + x @ table, for vector `part` of the `n_parts` in each row of the table."""
    columns, values, dense, first = x
    for entry in range(len(columns)):
        if table.ndim == 2:
            later = columns[np.uint64(min(entry + _AHEAD, len(columns) - 1))]
            prefetch(table, LANES * (later * n_parts + part))
        start += values[entry] * load(table, columns[entry] * n_parts + part)
    if len(dense):
        start += _dense_product(dense, table, first * n_parts + part, n_parts)
    return start


@inline
def _dense_product(dense: Array, table: Array, at: int, step: int) -> Any:
    # Four sums, so that an addition need not wait for the one before it.
    first = second = third = fourth = np.float32(0) * load(table, at)
    whole = len(dense) // 4 * 4 if table.ndim == 2 else 0
    for j in range(0, whole, 4):
        first += dense[np.uint64(j)] * load(table, at + j * step)
        second += dense[np.uint64(j + 1)] * load(table, at + (j + 1) * step)
        third += dense[np.uint64(j + 2)] * load(table, at + (j + 2) * step)
        fourth += dense[np.uint64(j + 3)] * load(table, at + (j + 3) * step)
    for j in range(whole, len(dense)):
        first += dense[np.uint64(j)] * load(table, at + j * step)
    return (first + second) + (third + fourth)


@inline
def add_outer_product(
    change: Any, x: Row, table: Array, part: int, n_parts: int, factors: Array
) -> None:
    """table += outer(x, change) for vector `part`, times `factors` unless that is empty."""
    columns, values, dense, first = x
    for entry in range(len(columns)):
        at, term = columns[entry] * n_parts + part, values[entry] * change
        if len(factors):
            if table.ndim == 2:
                prefetch(factors, LANES * columns[np.uint64(min(entry + _AHEAD, len(columns) - 1))])
            term *= load(factors, at)
        store(table, at, load(table, at) + term)
    # NBSVM takes no dense block, so these have no factors.
    for j in range(len(dense)):
        at = (first + j) * n_parts + part
        store(table, at, load(table, at) + dense[np.uint64(j)] * change)
