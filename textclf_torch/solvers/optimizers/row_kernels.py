"""What the compiled solvers share: the problem, and the products of one sparse row.

Labels lie side by side in lanes of 16, one cache line of float32, so one instruction serves 16
labels. A table is (features, a multiple of 16), or (features,) for one label.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from textclf_torch._kernels import threads
from textclf_torch._kernels.intrinsics import LANES, prefetch
from textclf_torch.solvers.optimizers.simd import load, store

# How many entries ahead a loop asks for a table's row.
_AHEAD = 24
_FAST = {"contract", "reassoc", "nsz", "arcp", "nnan", "ninf"}
# Counting references to a row's slices costs more than a short row does. So these kernels go
# without numba's runtime, and cannot allocate.
kernel = partial(threads.kernel, fastmath=_FAST, error_model="numpy", _nrt=False)
inline = njit(fastmath=_FAST, error_model="numpy", _nrt=False, forceinline=True)  # type: ignore[call-overload]

Array = np.ndarray
# A row's sparse columns and values, its dense values, and the column of the first of those.
Row = tuple[Array, Array, Array, int]


class Problem(NamedTuple):
    """The arrays of a `BlockMatrix`, and for one group of labels the facts about each row."""

    offsets: Array
    columns: Array
    values: Array
    # The dense columns, from `first_dense` on. With none, this has a width of 0.
    dense: Array
    first_dense: int
    targets: Array
    costs: Array
    # |x|^2
    norms: Array
    # NBSVM's squared scales, shaped like the table, or else empty.
    factors: Array
    # The squared size of the bias as a feature.
    bias_norm: np.float32


@inline
def row(problem: Problem, i: int, later: int) -> Row:
    """Return row i, and ask for the start of a later one."""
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
    """Return start + x @ table, over one of the table's `n_parts` vectors a row."""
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
    """table += outer(x, change) over the same vectors, times `factors` unless that is empty."""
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
