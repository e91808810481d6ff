"""Dual coordinate ascent for the squared hinge, a label at a time, on the rows inside its margin.

Those are few, and one label's weights fit in the cache, so a pass here costs a small part of an
epoch over all rows. A row that clears the margin is dropped, as in LIBLINEAR; the next epoch brings
it back if that was wrong. dual_kernels.py has the notation.
"""

import numpy as np

from textclf_torch._kernels.memory import aligned_zeros
from textclf_torch.solvers.optimizers.dual_kernels import solve_hinge
from textclf_torch.solvers.optimizers.row_kernels import (
    Array,
    Problem,
    add_outer_product,
    kernel,
    product,
    row,
)

_TARGET, _COST, _Q, _DUAL = range(4)
_MAX_PASSES = 50
# Solving further is wasted, as the next epoch changes the set of rows.
GAP_LEFT = 0.03


def refine(
    seed: int, goal: float, problem: Problem, table: Array, bias: Array, duals: Array, n_labels: int
) -> None:
    """Cut each label's gap to `goal`, or to a small part of what it was."""
    tables, factors = (aligned_zeros(n_labels, len(part)) for part in (table, problem.factors))
    _transpose(table, tables)
    _transpose(problem.factors, factors)
    room = np.empty(len(duals), np.int32), aligned_zeros(len(duals), 4)
    _refine(seed, goal, problem, tables, factors, bias, duals, *room)
    _transpose(tables, table)


@kernel
def _transpose(source: Array, target: Array) -> None:
    """Copy as much of source.T as both have, in tiles that stay in the cache."""
    n_rows, n_columns = min(len(source), target.shape[1]), min(source.shape[1], len(target))
    for top in range(0, n_rows, 128):
        for left in range(0, n_columns, 128):
            for j in range(np.uint64(left), np.uint64(min(left + 128, n_columns))):
                for i in range(np.uint64(top), np.uint64(min(top + 128, n_rows))):
                    target[j, i] = source[i, j]


@kernel
def _refine(
    seed: int,
    goal: float,
    problem: Problem,
    tables: Array,
    factors: Array,
    bias: Array,
    duals: Array,
    rows: Array,
    facts: Array,
) -> None:
    """`tables` and `factors` are (labels, features). `rows` and `facts` are room to work in."""
    np.random.seed(seed)
    bias_norm = problem.bias_norm
    for label, table in enumerate(tables):
        size, excess, enough, b = 0, 0.0, goal, bias[label]
        for i in range(len(duals)):
            c, a = problem.costs[i, label], duals[i, label]
            facts[i, _TARGET], facts[i, _COST], facts[i, _DUAL] = problem.targets[i, label], c, a
            facts[i, _Q] = c * (problem.norms[i, label] + bias_norm)
            rows[size] = i
            size += c * a != 0
            excess += c * a
        for done in range(_MAX_PASSES):
            for place in range(size):
                other = place + int(np.random.random() * (size - place))
                rows[place], rows[other] = rows[other], rows[place]
            kept, total_gap = 0, 0.0
            for place in range(size):
                i = rows[place]
                x = row(problem, i, rows[min(place + 2, size - 1)])
                z, c, a = product(b, x, table, 0, 1), facts[i, _COST], facts[i, _DUAL]
                facts[i, _DUAL], _, gap = solve_hinge(z, facts[i, _TARGET], facts[i, _Q], a)
                change = c * (facts[i, _DUAL] - a)
                add_outer_product(change, x, table, 0, 1, factors[label])
                b += bias_norm * change
                excess += change
                total_gap += c * gap
                rows[kept] = i
                kept += facts[i, _DUAL] != 0
            size = kept
            b += np.float32(bias_norm * excess)
            if done == 0:
                enough = max(goal, GAP_LEFT * total_gap)
            if total_gap + bias_norm * excess * excess <= enough:
                break
        bias[label] = b
        for i in range(len(duals)):
            duals[i, label] = facts[i, _DUAL]
