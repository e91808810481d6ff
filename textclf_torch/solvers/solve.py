"""`solve`: fit the weights of one or more models on the same feature matrix.

Fits that can share work, such as those that differ only in C, form a group. Each group is solved in
one of three ways: by the trainer, one fit after another; in closed form, for Naive Bayes; or by
conjugate gradients, with many fits side by side in one tensor.
"""

import copy
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from textclf_torch._core.device import free_memory
from textclf_torch._core.failures import explain_out_of_memory
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.torch_resources import map_torch, zeros
from textclf_torch.model.model import FitResult
from textclf_torch.settings.fit import kind_of
from textclf_torch.settings.solver_choice import choose_solver, fit_bytes
from textclf_torch.solvers.fits import (
    Fit,
    Solution,
    StreamedRows,
    Targets,
    initial_bias,
    is_one_vs_rest,
    objective_of,
    row_and_class_weights,
)
from textclf_torch.solvers.linear import SparseLinear, check_size
from textclf_torch.solvers.naive_bayes import count_by_label, naive_bayes
from textclf_torch.solvers.objective.objective import Penalty
from textclf_torch.solvers.optimizers import build_optimizer
from textclf_torch.solvers.optimizers.conjugate_gradients import (
    WINDOW,
    BatchedFits,
    ConjugateGradients,
)
from textclf_torch.solvers.trainer import (
    NO_CALLBACKS,
    Callbacks,
    Trainer,
    Validator,
    divergence,
    warn_of_no_convergence,
)

# Groups of fits run in parallel on a CPU. Each group holds several copies of its weights, so these
# two limits bound the memory.
_MAX_THREADS = 4
_MAX_FLOATS = 80_000_000


def solve(
    features: BlockMatrix | StreamedRows,
    targets: Targets,
    fits: Sequence[Fit],
    held_out: BlockMatrix | None = None,
    validate: Validator | None = None,
    callbacks: Callbacks = NO_CALLBACKS,
) -> Iterator[Solution]:
    """Fit one linear layer for each of `fits`, and yield their solutions in the same order.

    If `held_out` features are given, each solution includes its scores for them, and an
    `approximate` fit's weights are discarded. `validate` and `callbacks` follow a single fit step
    by step, so pass them only with a list of one fit.

    The conjugate gradient solver takes a whole group of fits (see the module's docstring) at once.
    Other solvers take a group's fits in order, and start each from the previous fit's weights. On a
    CPU, several groups run in parallel.

    `StreamedRows` carry their own labels, and all have a weight of 1. With them, `targets.values`
    and each fit's `row_weights` and `columns` are not used.
    """
    on_gpu = features.device.type != "cpu"
    storage = features.storage if isinstance(features, StreamedRows) else "memory"
    solvers = [choose_solver(fit.settings, storage, on_gpu=on_gpu) for fit in fits]
    n_threads = 1
    if isinstance(features, BlockMatrix) and not on_gpu and "cg" not in solvers:
        # Much of a fit runs on one core, and all of it does with 16 labels or fewer.
        widest = max((len(fit.outputs or targets.labels) for fit in fits), default=1)
        n_threads = max(1, min(_MAX_THREADS, _MAX_FLOATS // max(features.n_columns * widest, 1)))
    lock = threading.Lock()

    # Consecutive groups often use the same columns, so the latest selection is kept.
    @lru_cache(1)
    def matrices(columns: tuple[range, ...] | None) -> tuple[Any, BlockMatrix | None]:
        if columns is None or not isinstance(features, BlockMatrix):
            return features, held_out
        kept = np.concatenate([np.arange(part.start, part.stop) for part in columns])
        return features.take_columns(kept), None if held_out is None else held_out.take_columns(
            kept
        )

    def solve_group(numbers: list[int]) -> list[tuple[int, Solution]]:
        group = [fits[number] for number in numbers]
        solver, outputs = solvers[numbers[0]], group[0].outputs
        with lock:
            matrix, held_matrix = matrices(group[0].columns)
        if n_threads > 1 and solver not in ("dual", "naive_bayes"):
            # A product rounds differently once the matrix has cached its transpose. Giving each
            # group its own cache makes the results independent of the threads' timing.
            matrix = replace(matrix, sparse=replace(matrix.sparse))
        goals = targets if outputs is None else targets.of_outputs(outputs)
        check_size(matrix.n_columns, goals.labels.n_outputs)
        with explain_fit_out_of_memory(matrix.n_columns, goals.labels.n_outputs):
            if solver == "naive_bayes":
                solved = _solve_naive_bayes(matrix, goals, group)
            elif solver == "cg" and len(group) > 1 and isinstance(matrix, BlockMatrix):
                solved = _solve_together(matrix, goals, group)
            else:
                solved = _solve_in_turn(matrix, goals, group, solver, validate, callbacks)
            if held_matrix is not None:
                solved = (_scored(*pair, held_matrix) for pair in zip(group, solved, strict=True))
            return list(zip(numbers, solved, strict=True))

    groups = _groups([_group_key(*pair, targets) for pair in zip(fits, solvers, strict=True)])
    finished: dict[int, Solution] = {}
    next_fit = 0
    for solutions in map_torch(solve_group, groups, n_threads):
        finished.update(solutions)
        solutions.clear()
        while next_fit in finished:
            yield finished.pop(next_fit)
            next_fit += 1


def explain_fit_out_of_memory(n_features: int, n_outputs: int) -> AbstractContextManager[None]:
    """Return a context that turns running out of memory into an error with the model's size."""
    return explain_out_of_memory(
        f"fitting weights for {n_features:,} features x {n_outputs:,} labels, which take "
        f"{4 * n_features * n_outputs / 1e6:,.0f} MB for each of the solver's copies",
        "Try `min_df=2`, `max_features` or, for hashed terms, fewer `n_buckets`.",
    )


def _scored(fit: Fit, solution: Solution, held_out: BlockMatrix) -> Solution:
    scores = solution.linear.scores(held_out)
    if fit.approximate:
        # Free the weights now, since the solution may be held until earlier fits finish.
        solution.linear.to_empty(device="meta")
    return solution._replace(scores=scores)


def _group_key(fit: Fit, solver: str, targets: Targets) -> tuple[Any, ...]:
    """Return a key that is equal for fits that can be solved as one group."""
    settings = fit.settings
    if solver == "cg":
        loss = kind_of(settings).loss, is_one_vs_rest(settings, targets.labels)
        return solver, fit.columns, fit.outputs, loss, settings.bias, settings.epochs
    common = replace(settings, alpha=1) if solver == "naive_bayes" else replace(settings, C=None)
    return solver, fit.columns, fit.outputs, vars(common), id(fit.row_weights), fit.approximate


def _groups(keys: list[Any]) -> list[list[int]]:
    """Group the positions of equal keys. For example, [a, b, a] gives [[0, 2], [1]]."""
    # The keys may hold dictionaries, so they are compared and not hashed.
    firsts = [keys.index(key) for key in keys]
    groups: dict[int, list[int]] = {}
    for position, first in enumerate(firsts):
        groups.setdefault(first, []).append(position)
    return list(groups.values())


def _solve_in_turn(
    features: BlockMatrix | StreamedRows,
    targets: Targets,
    fits: Sequence[Fit],
    solver: str,
    validate: Validator | None,
    callbacks: Callbacks,
) -> Iterator[Solution]:
    """Train fits that differ only in C one after another, each from the previous fit's weights.

    This is fastest when the fits are in order of rising C.
    """
    linear = SparseLinear(features.n_columns, targets.labels.n_outputs, features.device)
    objective, by_class = objective_of(fits[0], features, targets)
    linear.scale = objective.scale
    linear.bias.detach().copy_(initial_bias(objective, by_class, linear.out_features))
    settings = fits[0].settings
    trainer = Trainer(
        max_steps=settings.epochs,
        validate=validate,
        patience=settings.patience if validate else None,
        tracker=callbacks.tracker,
        checkpoints=callbacks.checkpoints,
        verbose=settings.verbose,
    )
    resumed = callbacks.saved_fit.optimizer
    optimizer = None
    for fit in fits:
        objective = replace(objective, penalty=Penalty.from_settings(fit.settings, by_class.total))
        earlier = optimizer
        optimizer = build_optimizer(solver, fit.settings, linear, objective, resumed)
        optimizer.approximate = fit.approximate
        if earlier is not None:
            optimizer.continue_from(earlier)
        result = trainer.fit(optimizer)
        finished = linear if fit is fits[-1] else copy.deepcopy(linear)
        finished.fold_scale()
        yield Solution(finished, result)


def _solve_naive_bayes(
    features: BlockMatrix, targets: Targets, fits: Sequence[Fit]
) -> Iterator[Solution]:
    """Solve Naive Bayes fits that differ only in `alpha`, so that the terms are counted once."""
    labels = targets.labels
    row_weights, by_class = row_and_class_weights(fits[0], targets)
    weights = torch.from_numpy(by_class.rows(targets.values, row_weights).astype(np.float32))
    counts = count_by_label(features.sparse, targets.indicators, weights.to(features.device))
    one_vs_rest = labels.multilabel or labels.binary
    for fit in fits:
        variant, alpha = fit.settings.variant, fit.settings.alpha
        weight, bias = naive_bayes(counts, variant, alpha, one_vs_rest=one_vs_rest)
        linear = SparseLinear.copy_of(weight.T, bias)
        nonzero = 0 if fit.approximate else linear.count_nonzero()
        yield Solution(linear, FitResult("Naive Bayes", None, True, 0, "closed form", nonzero))


def _solve_together(
    features: BlockMatrix, targets: Targets, fits: Sequence[Fit]
) -> Iterator[Solution]:
    """Solve several fits at once by conjugate gradients, in batches that fit the device's memory.

    The fits must have the same loss, step limit and `bias` setting.
    """
    features.expect_many_gradients()
    bytes_per_fit = fit_bytes("cg", len(features), features.n_columns, targets.labels.n_outputs)
    max_size = len(fits)
    done = 0
    while remaining := len(fits) - done:
        max_size = max(1, min(max_size, free_memory(features.device) // bytes_per_fit))
        size = math.ceil(remaining / math.ceil(remaining / max_size))
        try:
            solutions = _solve_batch(features, targets, fits[done : done + size])
        except torch.OutOfMemoryError:
            # `fit_bytes` is only an estimate, and another program may have taken memory since.
            if size == 1:
                raise
            max_size = size // 2
            continue
        done += size
        yield from solutions


def _solve_batch(features: BlockMatrix, targets: Targets, fits: Sequence[Fit]) -> list[Solution]:
    n_outputs = targets.labels.n_outputs
    name = ConjugateGradients.name
    problems = [objective_of(fit, features, targets) for fit in fits]
    biases = [initial_bias(objective, by_class, n_outputs) for objective, by_class in problems]
    bias = torch.stack(biases)[None].to(features.device)
    weights = zeros(features.n_columns, len(fits), n_outputs, device=features.device)
    tolerances = [fit.settings.tolerance for fit in fits]
    batch = BatchedFits([objective for objective, _ in problems], weights, bias, tolerances)
    del problems
    limit = fits[0].settings.epochs or ConjugateGradients.max_steps
    taken = 0
    stopped_at: dict[int, int] = {}
    while taken < limit and len(stopped_at) < len(fits):
        steps = batch.advance(min(WINDOW, limit - taken))
        taken += steps[0].iterations
        for number, step in enumerate(steps):
            if not math.isfinite(step.loss):
                raise divergence(name, step.loss)
            if step.converged:
                stopped_at.setdefault(number, taken)
    if batch.scale is not None:
        weights *= batch.scale
    del batch
    solutions = []
    for number, (fit, step) in enumerate(zip(fits, steps, strict=True)):
        linear = SparseLinear.copy_of(weights[:, number], bias[0, number])
        if not (step.converged or fit.approximate):
            warn_of_no_convergence(name, taken)
        nonzero = 0 if fit.approximate else linear.count_nonzero()
        reason = "converged" if step.converged else "reached the limit of steps"
        n_steps = stopped_at.get(number, taken)
        result = FitResult(name, step.loss, step.converged, n_steps, reason, nonzero)
        solutions.append(Solution(linear, result))
    return solutions
