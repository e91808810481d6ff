"""Refines a squared-hinge fit by dual coordinate ascent on the rows inside each label's margin.

Those rows are few, and one label's weights fit in the cache, so a pass here costs a small part of
an epoch over all rows. A row that clears the margin is dropped, as in LIBLINEAR's shrinking. The
next full epoch brings it back if that was wrong. dual_kernels.py defines the notation.
"""

import numpy as np

from textclf_torch._kernels.intrinsics import Array
from textclf_torch._kernels.memory import aligned_zeros
from textclf_torch.solvers.optimizers.dual_kernels import solve_hinge
from textclf_torch.solvers.optimizers.row_kernels import (
    DualProblem,
    add_outer_product,
    kernel,
    product,
    row,
)

_TARGET, _COST, _Q, _DUAL = range(4)
_MAX_PASSES = 50
# Stop at this fraction of the initial gap, since the next epoch changes the set of rows anyway.
GAP_LEFT = 0.03


def refine(
    seed: int, goal: float, problem: DualProblem, table: Array, bias: Array, duals: Array, k: int
) -> None:
    """Reduce the gap of each of k labels to `goal`, or to `GAP_LEFT` of its initial value."""
    tables, factors = (aligned_zeros(k, len(part)) for part in (table, problem.factors))
    _transpose(table, tables)
    _transpose(problem.factors, factors)
    scratch = np.empty(len(duals), np.int32), aligned_zeros(len(duals), 4)
    _refine_labels(seed, goal, problem, tables, factors, bias, duals, *scratch)
    _transpose(tables, table)


@kernel
def _transpose(source: Array, target: Array) -> None:
    """Copy the part of source.T that fits in `target`, in tiles that stay in the cache."""
    n_rows, n_columns = min(len(source), target.shape[1]), min(source.shape[1], len(target))
    for top in range(0, n_rows, 128):
        for left in range(0, n_columns, 128):
            for j in range(np.uint64(left), np.uint64(min(left + 128, n_columns))):
                for i in range(np.uint64(top), np.uint64(min(top + 128, n_rows))):
                    target[j, i] = source[i, j]


@kernel
def _refine_labels(
    seed: int,
    goal: float,
    problem: DualProblem,
    tables: Array,
    factors: Array,
    bias: Array,
    duals: Array,
    rows: Array,
    work: Array,
) -> None:
    """`tables` and `factors` are (labels, features). `rows` and `work` are scratch arrays."""
    np.random.seed(seed)
    bias_norm = problem.bias_norm
    for label, table in enumerate(tables):
        size, dual_sum, target_gap, b = 0, 0.0, goal, bias[label]
        for i in range(len(duals)):
            c, a = problem.costs[i, label], duals[i, label]
            work[i, _TARGET], work[i, _COST], work[i, _DUAL] = problem.targets[i, label], c, a
            work[i, _Q] = c * (problem.norms[i, label] + bias_norm)
            rows[size] = i
            size += c * a != 0
            dual_sum += c * a
        for n_passes in range(_MAX_PASSES):
            for place in range(size):
                other = place + int(np.random.random() * (size - place))
                rows[place], rows[other] = rows[other], rows[place]
            kept, total_gap = 0, 0.0
            for place in range(size):
                i = rows[place]
                x = row(problem, i, rows[min(place + 2, size - 1)])
                z, c, a = product(b, x, table, 0, 1), work[i, _COST], work[i, _DUAL]
                work[i, _DUAL], _, gap = solve_hinge(z, work[i, _TARGET], work[i, _Q], a)
                change = c * (work[i, _DUAL] - a)
                add_outer_product(change, x, table, 0, 1, factors[label])
                b += bias_norm * change
                dual_sum += change
                total_gap += c * gap
                rows[kept] = i
                kept += work[i, _DUAL] != 0
            size = kept
            b += np.float32(bias_norm * dual_sum)
            if n_passes == 0:
                target_gap = max(goal, GAP_LEFT * total_gap)
            if total_gap + bias_norm * dual_sum * dual_sum <= target_gap:
                break
        bias[label] = b
        for i in range(len(duals)):
            duals[i, label] = work[i, _DUAL]
