"""Runs an epoch of dual coordinate ascent on sum_i c_i loss(z_i) + |W|^2 / 2, for z = x W + b.

W = sum_i c_i x_i a_i, and at the optimum the dual a_i is minus the loss's slope at z_i. A visit to
row i solves for its a_i exactly, all other rows fixed: with q = c_i |x_i|^2, the new score u obeys
u = z + q (a(u) - a_i). Each `solve_*` finds the new a_i for one loss, and also returns the row's
loss and its share of the duality gap, as they were before the visit.

An epoch visits the rows in `order`, and returns the objective and the gap, summed over the visits.
`duals` holds a, and `solved` holds u. Vector lanes past the last label have c = 0.
"""

from typing import Any

import numpy as np

from textclf_torch._kernels.intrinsics import LANES, Array, prefetch
from textclf_torch.solvers.optimizers.row_kernels import (
    DualProblem,
    add_outer_product,
    inline,
    kernel,
    product,
    row,
)
from textclf_torch.solvers.optimizers.simd import (
    exp_negative,
    if_positive,
    largest,
    load,
    store,
    total,
)

_NEWTON_STEPS = 30


@inline
def solve_hinge(z: Any, y: Any, q: Any, a: Any) -> tuple[Any, Any, Any]:
    sign = 2 * y - 1
    margin, old = 1 - sign * z, sign * a
    hinge = max(margin, 0.0)
    error = hinge - 0.5 * old
    new = max(old + (margin - 0.5 * old) / (q + 0.5), 0.0)
    return sign * new, hinge * hinge, error * error + old * (hinge - margin)


@inline
def sigmoid(x: Any) -> Any:
    small = exp_negative(0 - abs(x))
    return if_positive(x, 1.0, small) / (1 + small)


@inline
def log1p(x: Any) -> Any:
    """ln(1 + x) for x in [0, 1], to 1e-6, by the series of atanh."""
    t = x / (2 + x)
    s = t * t
    return t * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9)))))


@inline
def _solve_sigmoid(z: Any, y: Any, q: Any, a: Any, u: Any) -> tuple[Any, Any, Any, Any]:
    loss = max(z, 0.0) - y * z + log1p(exp_negative(0 - abs(z)))
    p = y - a
    # The gap is a KL divergence. Half the symmetric KL matches it to second order and needs no log.
    gap = 0.5 * abs((sigmoid(z) - p) * (z - u))
    goal = z + q * p
    for _ in range(_NEWTON_STEPS):
        u -= (u + q * p - goal) / (1 + q * p * (1 - p))
        # Keep u on the root's side of the sigmoid's inflection, where Newton's method cannot cycle.
        u = if_positive(goal - 0.5 * q, max(u, 0.0), min(u, 0.0))
        p = sigmoid(u)
        if largest(abs(u + q * p - goal)) <= 0.05:
            break
    return y - p, loss, gap, u


@kernel
def one_vs_rest_epoch(
    order: Array, problem: DualProblem, table: Array, bias: Array, duals: Array, solved: Array
) -> tuple[float, float]:
    """Solve one label or one vector of labels: log loss, or the hinge if `solved` is empty."""
    value = total_gap = 0.0
    for place, i in enumerate(order):
        later = order[min(place + 2, len(order) - 1)]
        for array in problem.targets, problem.costs, problem.norms, duals, solved:
            prefetch(array, later * (LANES if table.ndim == 2 else 1))
        x, b = row(problem, i, later), load(bias, 0)
        y, c, a = load(problem.targets, i), load(problem.costs, i), load(duals, i)
        z, q = product(b, x, table, 0, 1), c * (load(problem.norms, i) + problem.bias_norm)
        if len(solved):
            new, loss, gap, u = _solve_sigmoid(z, y, q, a, load(solved, i))
            store(solved, i, u)
        else:
            new, loss, gap = solve_hinge(z, y, q, a)
        store(duals, i, new)
        change = c * (load(duals, i) - a)
        if largest(abs(change)) > 0:
            add_outer_product(change, x, table, 0, 1, problem.factors)
            store(bias, 0, b + problem.bias_norm * change)
        # |W|^2 = sum_i c_i a_i (x_i W), which spares a pass over the weights.
        loss, penalty = total(c * loss), total(c * a * (z - b))
        value += loss + max(penalty, -loss) / 2
        total_gap += total(c * gap)
    return value, total_gap


@inline
def _softmax(scores: Array, p: Array) -> float:
    """Fill p with softmax(scores), and return the log of the sum of exponentials."""
    tops = load(scores, 0)
    for j in range(1, len(p)):
        tops = max(tops, load(scores, j))
    top, sums = largest(tops), 0 * tops
    for j in range(len(p)):
        store(p, j, exp_negative(load(scores, j) - top))
        sums += load(p, j)
    for j in range(len(p)):
        store(p, j, load(p, j) * (1 / total(sums)))
    return top + np.log(total(sums))


@inline
def _solve_softmax(zs: Array, ys: Array, q: float, duals: Array, us: Array, work: Array) -> tuple:
    """Run damped Newton steps on f(u) = |u - z|^2 / 2 + q (logsumexp(u) - (y - a) u).

    The arrays are one row's, (vectors, 16). The new probabilities are left in `work[0]`.
    """
    ps, moves, n_parts, zeros = work[0], work[1], len(zs), 0 * load(zs, 0)
    normaliser, gold, gaps, linear = _softmax(zs, ps), zeros, zeros, zeros
    for j in range(n_parts):
        z, old = load(zs, j), load(ys, j) - load(duals, j)
        gold += load(ys, j) * z
        gaps += (load(ps, j) - old) * (z - load(us, j))
        linear += old * z
        store(us, j, z)
    value = q * (normaliser - total(linear))
    for _ in range(_NEWTON_STEPS):
        # The Hessian is diag(1 + q p) - q p p', so the Sherman-Morrison formula inverts it.
        along = weight = size = zeros
        for j in range(n_parts):
            p, old = load(ps, j), load(ys, j) - load(duals, j)
            store(moves, j, (load(zs, j) - load(us, j) - q * (p - old)) / (1 + q * p))
            along += p * load(moves, j)
            weight += p / (1 + q * p)
        mean = total(along) / total(weight)
        for j in range(n_parts):
            move = load(moves, j) + q * mean * (load(ps, j) / (1 + q * load(ps, j)))
            store(moves, j, move)
            store(us, j, load(us, j) + move)
            size += move * move
        if total(size) < 0.04:
            # For a move this small, a linear approximation of the softmax is enough.
            for j in range(n_parts):
                store(ps, j, load(ps, j) * (1 + load(moves, j) - mean))
            break
        for _ in range(_NEWTON_STEPS):
            rest = zeros
            for j in range(n_parts):
                u, z = load(us, j), load(zs, j)
                rest += 0.5 * (u - z) * (u - z) - q * (load(ys, j) - load(duals, j)) * u
            trial = q * _softmax(us, ps) + total(rest)
            if trial <= value + 1e-4:
                break
            for j in range(n_parts):
                store(moves, j, 0.5 * load(moves, j))
                store(us, j, load(us, j) - load(moves, j))
        value = trial
    return normaliser - total(gold), abs(total(gaps)) / 2


@kernel
def softmax_epoch(
    order: Array,
    problem: DualProblem,
    table: Array,
    bias: Array,
    duals: Array,
    solved: Array,
    work: Array,
) -> tuple[float, float]:
    """Targets, duals and `solved` are (n, vectors, 16), and `work` is (3, vectors, 16)."""
    n_parts, zs = work.shape[1], work[2]
    value = total_gap = 0.0
    for place, i in enumerate(order):
        later = order[min(place + 2, len(order) - 1)]
        for array in problem.targets, duals, solved:
            for j in range(n_parts):
                prefetch(array, LANES * (later * n_parts + j))
        x, ys, row_duals, c = row(problem, i, later), problem.targets[i], duals[i], problem.costs[i]
        for j in range(n_parts):
            store(zs, j, product(load(bias, j), x, table, j, n_parts))
        q = c * (problem.norms[i] + problem.bias_norm)
        loss, gap = _solve_softmax(zs, ys, q, row_duals, solved[i], work)
        penalty = 0 * load(zs, 0)
        for j in range(n_parts):
            a, b, new = load(row_duals, j), load(bias, j), load(ys, j) - load(work[0], j)
            penalty += a * (load(zs, j) - b)
            add_outer_product(c * (new - a), x, table, j, n_parts, problem.factors)
            store(bias, j, b + problem.bias_norm * c * (new - a))
            store(row_duals, j, new)
        value += c * (loss + max(total(penalty), -loss) / 2)
        total_gap += c * gap
    return value, total_gap
