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
from textclf_torch.optimizers.vectors import load, store

# How many entries ahead a loop asks for a table's row.
_AHEAD = 24
_FAST = {"contract", "reassoc", "nsz", "arcp", "nnan", "ninf"}
# Counting references to a row's slices costs more than a short row does. So these kernels go
# without numba's runtime, and cannot allocate.
kernel = partial(threads.kernel, fastmath=_FAST, error_model="numpy", _nrt=False)
inline = njit(fastmath=_FAST, error_model="numpy", _nrt=False, forceinline=True)  # type: ignore[call-overload]

Array = np.ndarray


class Problem(NamedTuple):
    """A CSR matrix, and for one group of labels the facts about each of its rows."""

    offsets: Array
    columns: Array
    values: Array
    targets: Array
    costs: Array
    # |x|^2
    norms: Array
    # NBSVM's squared scales, shaped like the table, or else empty.
    factors: Array
    # The squared size of the bias as a feature.
    bias_norm: np.float32


@inline
def row(problem: Problem, i: int, later: int) -> tuple[Array, Array]:
    """Return the columns and values of row i, and ask for the start of a later one."""
    offsets, columns, values = problem.offsets, problem.columns, problem.values
    start, end = offsets[later], offsets[later + 1]
    for entry in range(start, min(end + LANES - 1, start + 256), LANES):
        prefetch(columns, entry)
        prefetch(values, entry)
    return columns[offsets[i] : offsets[i + 1]], values[offsets[i] : offsets[i + 1]]


@inline
def product(start: Any, x: tuple[Array, Array], table: Array, part: int, n_parts: int) -> Any:
    """Return start + x @ table, over one of the table's `n_parts` vectors a row."""
    columns, values = x
    for entry in range(len(columns)):
        if table.ndim == 2:
            later = columns[np.uint64(min(entry + _AHEAD, len(columns) - 1))]
            prefetch(table, LANES * (later * n_parts + part))
        start += values[entry] * load(table, columns[entry] * n_parts + part)
    return start


@inline
def add_outer_product(
    change: Any, x: tuple[Array, Array], table: Array, part: int, n_parts: int, factors: Array
) -> None:
    """table += outer(x, change) over the same vectors, times `factors` unless that is empty."""
    columns, values = x
    for entry in range(len(columns)):
        at, term = columns[entry] * n_parts + part, values[entry] * change
        if len(factors):
            if table.ndim == 2:
                prefetch(factors, LANES * columns[np.uint64(min(entry + _AHEAD, len(columns) - 1))])
            term *= load(factors, at)
        store(table, at, load(table, at) + term)
