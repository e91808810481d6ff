"""Dual coordinate ascent for the squared hinge, a label at a time, on the rows near its margin.

Those are few, and one label's weights fit in the cache, so a pass here costs a small part of an
epoch over all rows. A row that clears the margin is dropped, as in LIBLINEAR; the next epoch brings
it back if that was wrong. dual_kernels.py has the notation.
"""

import numpy as np

from textclf_torch.optimizers.lanes import (
    Problem,
    add_scaled,
    aligned_zeros,
    dot,
    f32,
    inline,
    kernel,
    prefetch_row,
)

_SIGN, _COST, _Q, _DUAL = range(4)
_MAX_PASSES = 50
# Solving further is wasted, as the next epoch changes the set of rows.
_GAP_LEFT = 0.03
Array = np.ndarray


def refine(
    seed: int, goal: float, problem: Problem, table: Array, bias: Array, duals: Array, n_labels: int
) -> None:
    """Cut each label's gap to `goal`, or to a small part of what it was."""
    tables, factors = (aligned_zeros(n_labels, len(part), 1) for part in (table, problem.factors))
    _transpose(table, tables[:, :, 0])
    _transpose(problem.factors, factors[:, :, 0])
    room = np.empty(len(duals), np.int32), aligned_zeros(len(duals), 4)
    _refine(seed, goal, problem, tables, factors, bias, duals, *room)
    _transpose(tables[:, :, 0], table)


@inline
def hinge_step(margin: np.float32, old: np.float32, q: np.float32) -> tuple:
    """From 1 - y z and the dual y a, return the best y a, the loss and the duality gap."""
    new = max(f32(0), old + (margin - f32(0.5) * old) / (q + f32(0.5)))
    short = max(margin, f32(0))
    error = short - f32(0.5) * old
    return new, short * short, error * error + old * (short - margin)


@kernel
def _transpose(source: Array, target: Array) -> None:
    """Copy as much of source.T as both have, in tiles that stay in the cache."""
    n_rows, n_columns = min(len(source), target.shape[1]), min(source.shape[1], len(target))
    for top in range(0, n_rows, 128):
        for left in range(0, n_columns, 128):
            for column in range(np.uint64(left), np.uint64(min(left + 128, n_columns))):
                for row in range(np.uint64(top), np.uint64(min(top + 128, n_rows))):
                    target[column, row] = source[row, column]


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
    """`tables` and `factors` are (labels, features, 1). `rows` and `facts` are room to work in."""
    offsets, columns, values, targets, costs, norms, _, bias_norm = problem
    np.random.seed(seed)
    for label in range(len(tables)):
        table, factor, b = tables[label], factors[label], bias[label]
        size, excess, enough = 0, 0.0, goal
        for i in range(len(targets)):
            sign, cost = f32(2) * targets[i, label] - f32(1), costs[i, label]
            facts[i, _SIGN], facts[i, _COST], facts[i, _DUAL] = sign, cost, sign * duals[i, label]
            facts[i, _Q] = cost * (norms[i, label] + f32(bias_norm))
            rows[size] = i
            size += cost * duals[i, label] != 0
            excess += cost * duals[i, label]
        for done in range(_MAX_PASSES):
            for place in range(size):
                other = place + int(np.random.random() * (size - place))
                rows[place], rows[other] = rows[other], rows[place]
            kept, gap = 0, 0.0
            for place in range(size):
                i, later = rows[place], rows[min(place + 2, size - 1)]
                prefetch_row(offsets, columns, values, later)
                terms, x = columns[offsets[i] : offsets[i + 1]], values[offsets[i] : offsets[i + 1]]
                sign, cost, old = facts[i, _SIGN], facts[i, _COST], facts[i, _DUAL]
                margin = f32(1) - sign * (dot(table, terms, x) + b)
                new, _, its_gap = hinge_step(margin, old, facts[i, _Q])
                change = cost * sign * (new - old)
                add_scaled(table, terms, x, change, factor)
                facts[i, _DUAL], rows[kept] = new, i
                b += f32(bias_norm) * change
                excess += change
                gap += cost * its_gap
                kept += new > 0
            size = kept
            b += f32(bias_norm * excess)
            if done == 0:
                enough = max(goal, _GAP_LEFT * gap)
            if gap + bias_norm * excess * excess <= enough:
                break
        bias[label] = b
        for i in range(len(targets)):
            duals[i, label] = facts[i, _SIGN] * facts[i, _DUAL]
