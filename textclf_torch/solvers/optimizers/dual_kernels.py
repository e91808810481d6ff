"""The numba kernels of dual coordinate ascent, which dual.py calls once for each epoch.

They minimise sum_i c_i loss(z_i) + |W|^2 / 2, where row i has the features x_i, the scores
z_i = x_i W + b, and the cost c_i, which is its row weight divided by the L2 strength. The weights
are W = sum_i c_i x_i a_i, where a_i is the row's dual variable. At the optimum, a_i is minus the
derivative of the loss at z_i.

An epoch visits every row once, and solves for that row's a_i with all other rows fixed. With
q = c_i |x_i|^2, the row's new score u satisfies u = z + q (a(u) - a_i), where a(u) is minus the
loss's derivative at u. The array `duals` holds each row's a_i, and `solved` holds its latest u. The
duality gap bounds the distance from the optimum.

Labels are processed in SIMD vectors of 16 float32 numbers (see simd.py). So a weight `table` has
shape (features, a multiple of 16), or (features,) for a single label. The padding after the last
label has c = 0, and never changes.
"""

from typing import Any, NamedTuple

import numpy as np

from textclf_torch._kernels.intrinsics import LANES, Array, prefetch
from textclf_torch._kernels.torch_resources import aligned_zeros
from textclf_torch.solvers.optimizers.simd import (
    exp_negative,
    if_positive,
    inline,
    kernel,
    largest,
    load,
    log1p,
    sigmoid,
    store,
    total,
)

# While a loop handles one non-zero of a row, it prefetches the weights of the one this far ahead.
_AHEAD = 24
_NEWTON_STEPS = 30
# The columns of the scratch array in `_refine_labels`, and that function's limit on passes.
_TARGET, _COST, _Q, _DUAL = range(4)
_MAX_PASSES = 50
# `refine` stops once the duality gap has fallen to this fraction of its initial value. Going
# further is wasted work, because the next full epoch changes which rows are support vectors.
GAP_LEFT = 0.03

# A row's sparse columns and values, its dense values, and the index of the first dense column.
Row = tuple[Array, Array, Array, int]


class DualProblem(NamedTuple):
    """The training data for one group of labels, as NumPy arrays that a numba kernel can take."""

    # The sparse features, in CSR form.
    offsets: Array
    columns: Array
    values: Array
    # The dense features, which start at column `first_dense`. The width is 0 if there are none.
    dense: Array
    first_dense: int
    # Each row's 0/1 targets, and its cost c: the row's weight divided by the L2 strength.
    targets: Array
    costs: Array
    # Each row's |x|^2.
    norms: Array
    # For NBSVM, the squared scale of each weight, shaped like the table. Otherwise it is empty.
    factors: Array
    # The bias is treated as the weight of a constant feature, and this is that constant squared.
    bias_norm: np.float32


@inline
def row(problem: DualProblem, i: int, later: int) -> Row:
    """Return the features of row i, and prefetch the start of row `later` into the CPU's cache."""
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
    """Return start + x @ table, for one vector of 16 labels.

    Each row of the weight table consists of `n_parts` such vectors, and `part` says which to use.
    """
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
    # Four independent sums let the CPU overlap the additions.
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
    """Add outer(x, change) to the weight table, for the 16 labels in vector `part` of `n_parts`.

    For NBSVM, the update is multiplied elementwise by `factors` (see `DualProblem`).
    """
    columns, values, dense, first = x
    for entry in range(len(columns)):
        at, term = columns[entry] * n_parts + part, values[entry] * change
        if len(factors):
            if table.ndim == 2:
                prefetch(factors, LANES * columns[np.uint64(min(entry + _AHEAD, len(columns) - 1))])
            term *= load(factors, at)
        store(table, at, load(table, at) + term)
    # Only NBSVM has factors, and it does not support dense features.
    for j in range(len(dense)):
        at = (first + j) * n_parts + part
        store(table, at, load(table, at) + dense[np.uint64(j)] * change)


@kernel
def scaled_norms(offsets: Array, columns: Array, values: Array, factors: Array, out: Array) -> None:
    """Fill `out` with (X * X) @ factors, for the CSR matrix X and one vector of labels."""
    last = np.uint64(len(columns) - 1)
    for i in range(len(out)):
        norm = load(out, i)
        for entry in range(np.uint64(offsets[i]), np.uint64(offsets[i + 1])):
            if factors.ndim == 2:
                prefetch(factors, LANES * columns[min(entry + np.uint64(_AHEAD), last)])
            norm += values[entry] * values[entry] * load(factors, columns[entry])
        store(out, i, norm)


@inline
def _solve_hinge(z: Any, y: Any, q: Any, a: Any) -> tuple[Any, Any, Any]:
    """Solve for one row's dual variable under the squared hinge loss, in closed form.

    z is the row's score, y its 0/1 target and a its current dual. Return the new dual, then the
    row's loss and its share of the duality gap, both as they were before this update.
    """
    sign = 2 * y - 1
    margin, old = 1 - sign * z, sign * a
    hinge = max(margin, 0.0)
    error = hinge - 0.5 * old
    new = max(old + (margin - 0.5 * old) / (q + 0.5), 0.0)
    return sign * new, hinge * hinge, error * error + old * (hinge - margin)


@inline
def _solve_sigmoid(z: Any, y: Any, q: Any, a: Any, u: Any) -> tuple[Any, Any, Any, Any]:
    """Solve for one row's dual variable under the binary log loss, by Newton's method.

    Return the same three values as `_solve_hinge`, followed by the row's new score u.
    """
    loss = max(z, 0.0) - y * z + log1p(exp_negative(0 - abs(z)))
    p = y - a
    # The gap is a KL divergence. Half the symmetric KL matches it to second order and needs no log.
    gap = 0.5 * abs((sigmoid(z) - p) * (z - u))
    goal = z + q * p
    for _ in range(_NEWTON_STEPS):
        u -= (u + q * p - goal) / (1 + q * p * (1 - p))
        # Keep u on the same side of 0 as the solution. Newton's method could cycle otherwise.
        u = if_positive(goal - 0.5 * q, max(u, 0.0), min(u, 0.0))
        p = sigmoid(u)
        if largest(abs(u + q * p - goal)) <= 0.05:
            break
    return y - p, loss, gap, u


@kernel
def one_vs_rest_epoch(
    order: Array, problem: DualProblem, table: Array, bias: Array, duals: Array, solved: Array
) -> tuple[float, float]:
    """Run one epoch over the rows in `order`, for one label or a vector of 16 independent labels.

    The loss is the binary log loss, or the squared hinge if `solved` is empty. The weights, bias
    and duals are updated in place. Return estimates of the objective and of the duality gap.
    """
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
            new, loss, gap = _solve_hinge(z, y, q, a)
        store(duals, i, new)
        change = c * (load(duals, i) - a)
        if largest(abs(change)) > 0:
            add_outer_product(change, x, table, 0, 1, problem.factors)
            store(bias, 0, b + problem.bias_norm * change)
        # |W|^2 = sum_i c_i a_i (x_i W), so the penalty needs no pass over the weights.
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
    """Solve for one row's new scores u under the softmax loss, by damped Newton steps.

    The steps minimise |u - z|^2 / 2 + q (logsumexp(u) - (y - a) u). Each array holds this row's
    values for all labels, shape (vectors, 16). The new probabilities are left in `work[0]`. Return
    the row's loss and its share of the duality gap, both as they were before this update.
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
    """Run one epoch of the softmax loss, and return estimates of the objective and duality gap.

    The rows are visited in `order`, and the weights, bias and duals are updated in place. The
    targets, `duals` and `solved` have shape (rows, vectors, 16). `work` is scratch space of shape
    (3, vectors, 16).
    """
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


def refine(
    seed: int,
    goal: float,
    problem: DualProblem,
    table: Array,
    bias: Array,
    duals: Array,
    n_labels: int,
) -> None:
    """Improve a squared-hinge fit in place, by passes over each label's support vectors only.

    The support vectors are the rows with a non-zero dual. They are few, and one label's weights
    fit in the CPU's cache, so a pass costs far less than an epoch. A row whose dual reaches zero
    is dropped, as in LIBLINEAR's shrinking, and the next full epoch checks it again.

    Each label stops when its duality gap falls to `goal`, or to `GAP_LEFT` of its initial value.
    """
    tables, factors = (aligned_zeros(n_labels, len(part)) for part in (table, problem.factors))
    _transpose(table, tables)
    _transpose(problem.factors, factors)
    rows = np.empty(len(duals), np.int32)
    work = aligned_zeros(len(duals), 4)
    _refine_labels(seed, goal, problem, tables, factors, bias, duals, rows, work)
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
    """Run the passes that `refine` describes, for one label after another.

    `tables` (the weights) and `factors` are transposed to shape (labels, features), so that each
    label's values are contiguous. `rows` and `work` are scratch arrays.
    """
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
                work[i, _DUAL], _, gap = _solve_hinge(z, work[i, _TARGET], work[i, _Q], a)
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
