"""One epoch of dual coordinate ascent on sum_i c_i loss(z_i) + |W|^2 / 2, with z_i = x_i W + b.

W = sum_i c_i x_i a_i, and at the optimum the dual a_i is minus the loss's slope at z_i. A visit to
row i solves for its a_i exactly, all other rows fixed: with q = c_i |x_i|^2, the new score u obeys
u = z + q (a(u) - a_i). Each `_solve_*` finds u for one loss, and returns the row's loss and its
share of the duality gap, both as they were before the visit. Lanes past the last label have c = 0.
"""

import numpy as np

from textclf_torch.intrinsics import prefetch
from textclf_torch.optimizers.lanes import (
    LANES,
    Problem,
    add_outer_product,
    add_row_product,
    exp_negative,
    f32,
    inline,
    kernel,
    prefetch_row,
)
from textclf_torch.optimizers.support import hinge_step

HINGE, SIGMOID, SOFTMAX = range(3)
_NEWTON_STEPS = 30
Array = np.ndarray


@inline
def _solve_hinge(z: Array, y: Array, c: Array, q: Array, a: Array, new: Array) -> tuple:
    loss = gap = f32(0)
    for j in range(len(z)):
        sign = f32(2) * y[j] - f32(1)
        best, its_loss, its_gap = hinge_step(f32(1) - sign * z[j], sign * a[j], q[j])
        new[j] = sign * best
        loss += c[j] * its_loss
        gap += c[j] * its_gap
    return loss, gap


@inline
def _sigmoid(x: np.float32) -> np.float32:
    small = exp_negative(-abs(x))
    return (f32(1) if x > 0 else small) / (f32(1) + small)


@inline
def _log1p(x: np.float32) -> np.float32:
    """ln(1 + x) for x in [0, 1], to 1e-6, by the series of atanh."""
    t = x / (f32(2) + x)
    s = t * t
    return t * (f32(2) + s * (f32(2 / 3) + s * (f32(2 / 5) + s * (f32(2 / 7) + s * f32(2 / 9)))))


@inline
def _solve_sigmoid(z: Array, y: Array, c: Array, q: Array, a: Array, new: Array, u: Array) -> tuple:
    loss = gap = f32(0)
    for j in range(len(z)):
        loss += c[j] * (max(z[j], f32(0)) - y[j] * z[j] + _log1p(exp_negative(-abs(z[j]))))
        # The gap is a KL divergence; half the symmetric one agrees to second order, with no log.
        gap += c[j] * f32(0.5) * abs((_sigmoid(z[j]) - y[j] + a[j]) * (z[j] - u[j]))
        new[j] = a[j]
    for _ in range(_NEWTON_STEPS):
        unsolved = f32(0)
        for j in range(len(z)):
            p, goal = y[j] - new[j], z[j] + q[j] * (y[j] - a[j])
            moved = u[j] - (u[j] + q[j] * p - goal) / (f32(1) + q[j] * p * (f32(1) - p))
            # Newton's method cannot cycle on the root's side of the sigmoid's inflection.
            u[j] = max(moved, f32(0)) if goal > f32(0.5) * q[j] else min(moved, f32(0))
            p = _sigmoid(u[j])
            new[j] = y[j] - p
            unsolved += f32(abs(u[j] + q[j] * p - goal) > f32(0.05))
        if unsolved == 0:
            break
    return loss, gap


@inline
def _softmax(scores: Array, p: Array) -> np.float32:
    """Fill p with softmax(scores), and return the log of the sum of exponentials."""
    top, total = scores[0], f32(0)
    for j in range(len(p)):
        top = scores[j] if scores[j] > top else top
    for j in range(len(p)):
        p[j] = exp_negative(scores[j] - top)
        total += p[j]
    inverse = f32(1) / total
    for j in range(len(p)):
        p[j] *= inverse
    return top + np.log(total)


@inline
def _solve_softmax(
    z: Array, y: Array, c: Array, qs: Array, a: Array, p: Array, u: Array, move: Array
) -> tuple:
    """Newton's method, with halving, on f(u) = |u - z|^2 / 2 + q (logsumexp(u) - (y - a) u)."""
    q = qs[0]
    normaliser = loss = _softmax(z, p)
    gap = value = f32(0)
    for j in range(len(z)):
        old = y[j] - a[j]
        loss -= y[j] * z[j]
        gap += f32(0.5) * (p[j] - old) * (z[j] - u[j])
        value -= q * old * z[j]
        u[j] = z[j]
    value += q * normaliser
    for _ in range(_NEWTON_STEPS):
        # The Hessian is diag(1 + q p) - q p p', which Sherman and Morrison invert.
        along = weight = size = f32(0)
        for j in range(len(z)):
            move[j] = (z[j] - u[j] - q * (p[j] - y[j] + a[j])) / (f32(1) + q * p[j])
            along += p[j] * move[j]
            weight += p[j] / (f32(1) + q * p[j])
        shift = q * along / weight
        for j in range(len(z)):
            move[j] += shift * p[j] / (f32(1) + q * p[j])
            u[j] += move[j]
            size += move[j] * move[j]
        if size < 0.04:
            # This close, the softmax is as good as linear.
            for j in range(len(z)):
                p[j] *= f32(1) + move[j] - along / weight
            break
        for _ in range(_NEWTON_STEPS):
            trial = q * _softmax(u, p)
            for j in range(len(z)):
                trial += f32(0.5) * (u[j] - z[j]) * (u[j] - z[j]) - q * (y[j] - a[j]) * u[j]
            if trial <= value + f32(1e-4):
                break
            for j in range(len(z)):
                move[j] *= f32(0.5)
                u[j] -= move[j]
        value = trial
    for j in range(len(z)):
        p[j] = y[j] - p[j]
    return c[0] * loss, c[0] * abs(gap)


@kernel
def run_epoch(
    kind: int,
    order: Array,
    problem: Problem,
    table: Array,
    bias: Array,
    duals: Array,
    solved: Array,
    room: Array,
) -> tuple[float, float]:
    """Visit the rows in `order`; return the objective and the duality gap met on the way.

    `duals` (a) and `solved` (u) are (n, width). `room`, (4, width), is room to work in.
    """
    offsets, columns, values, targets, costs, norms, factors, bias_norm = problem
    width = len(bias)
    z, q, new, change = room[0], room[1], room[2], room[3]
    total_value = total_gap = 0.0
    for place, i in enumerate(order):
        later = order[min(place + 2, len(order) - 1)]
        prefetch_row(offsets, columns, values, later)
        for at in range(later * width, (later + 1) * width, LANES):
            for array in targets, costs, norms, duals, solved:
                prefetch(array, at)
        y, c, a = targets[i], costs[i], duals[i]
        row_columns, row_values = (
            columns[offsets[i] : offsets[i + 1]],
            values[offsets[i] : offsets[i + 1]],
        )
        for j in range(width):
            z[j] = bias[j]
            q[j] = c[j] * (norms[i, j] + f32(bias_norm))
        add_row_product(z, table, row_columns, row_values)
        if kind == HINGE:
            loss, gap = _solve_hinge(z, y, c, q, a, new)
        elif kind == SIGMOID:
            loss, gap = _solve_sigmoid(z, y, c, q, a, new, solved[i])
        else:
            loss, gap = _solve_softmax(z, y, c, q, a, new, solved[i], change)
        moved = penalty = f32(0)
        for j in range(width):
            # |W|^2 = sum_i c_i a_i (x_i W), which spares a pass over the weights.
            penalty += c[j] * a[j] * (z[j] - bias[j])
            change[j] = c[j] * (new[j] - a[j])
            a[j] = new[j]
            bias[j] += f32(bias_norm) * change[j]
            moved += abs(change[j])
        if moved > 0:
            add_outer_product(table, row_columns, row_values, change, factors)
        total_value += loss + max(penalty, -loss) / 2
        total_gap += gap
    return total_value, total_gap
