"""Defines `solve`, which fits many models on one matrix that is already on its device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from textclf_torch._core.out_of_memory import explain_out_of_memory
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.torch_threads import map_torch
from textclf_torch.settings.models import kind_of
from textclf_torch.settings.solver_choice import choose_solver
from textclf_torch.solvers.batched import solve_batched
from textclf_torch.solvers.fits import Fit, Solution, Targets, is_one_vs_rest, objective_of
from textclf_torch.solvers.linear import SparseLinear, check_size
from textclf_torch.solvers.sequential import minimise, solve_naive_bayes
from textclf_torch.solvers.trainer import NO_CALLBACKS, Callbacks, Validator

# These bound memory: each concurrent group keeps several copies of its weights, and one of X.
_MAX_THREADS, _MAX_FLOATS = 4, 80_000_000


def solve(
    features: BlockMatrix,
    targets: Targets,
    fits: Sequence[Fit],
    held_out: BlockMatrix | None = None,
    validate: Validator | None = None,
    callbacks: Callbacks = NO_CALLBACKS,
) -> Iterator[Solution]:
    """Yield each fit's solution in order, with the scores of any `held_out` rows on the device.

    Fits that can share work form a group. Conjugate gradients solve a group as columns of one
    weight tensor. Other solvers take its fits in order, each starting from the previous one's
    weights, and on a CPU several groups run in parallel. `validate` and `callbacks` observe a
    single fit step by step, so pass them only with a list of one fit.
    """
    on_gpu, n_outputs = features.device.type != "cpu", targets.labels.n_outputs
    solvers = [choose_solver(fit.settings, "memory", on_gpu=on_gpu) for fit in fits]

    def solve_group(numbers: list[int]) -> list[tuple[int, Solution]]:
        group, solver = [fits[number] for number in numbers], solvers[numbers[0]]
        matrix, held_matrix = _columns_of(features, group[0]), _columns_of(held_out, group[0])
        if n_threads > 1:
            # Products round differently once the transpose is cached, so give each thread its own.
            matrix = replace(matrix, sparse=replace(matrix.sparse))
        check_size(matrix.n_columns, n_outputs)
        with explain_fit_out_of_memory(matrix.n_columns, n_outputs):
            if solver == "naive_bayes":
                solved = solve_naive_bayes(matrix, targets, group)
            elif solver == "cg" and len(group) > 1:
                solved = solve_batched(matrix, targets, group)
            else:
                linear = SparseLinear(matrix.n_columns, n_outputs, matrix.device)
                objective, by_class = objective_of(group[0], matrix, targets)
                solved = minimise(linear, objective, by_class, group, solver, validate, callbacks)
            if held_matrix is not None:
                solved = (_scored(*pair, held_matrix) for pair in zip(group, solved, strict=True))
            return list(zip(numbers, solved, strict=True))

    groups = _groups([_group_key(*pair, targets) for pair in zip(fits, solvers, strict=True)])
    n_threads = 1
    if not on_gpu and "cg" not in solvers:
        # Much of a fit runs on one core, and all of it does with 16 labels or fewer.
        size = max(features.n_columns * len(targets.labels), features.n_values // 2, 1)
        n_threads = max(1, min(_MAX_THREADS, _MAX_FLOATS // size))
    finished: dict[int, Solution] = {}
    next_fit = 0
    for solutions in map_torch(solve_group, groups, n_threads):
        finished.update(solutions)
        solutions.clear()
        while next_fit in finished:
            yield finished.pop(next_fit)
            next_fit += 1


def explain_fit_out_of_memory(n_features: int, n_outputs: int) -> AbstractContextManager[None]:
    return explain_out_of_memory(
        f"fitting weights for {n_features:,} features x {n_outputs:,} labels, which take "
        f"{4 * n_features * n_outputs / 1e6:,.0f} MB for each of the solver's copies",
        "Try `min_df=2`, `max_features` or, for hashed terms, fewer `n_buckets`.",
    )


def _scored(fit: Fit, solution: Solution, held_out: BlockMatrix) -> Solution:
    scores = solution.linear.scores(held_out)
    if fit.ranking_only:
        # Free the weights now, since the solution may be held until earlier fits finish.
        solution.linear.to_empty(device="meta")
    return solution._replace(scores=scores)


def _columns_of(matrix: BlockMatrix | None, fit: Fit) -> Any:
    if matrix is None or fit.columns is None:
        return matrix
    return matrix.take_columns(np.concatenate([np.arange(p.start, p.stop) for p in fit.columns]))


def _group_key(fit: Fit, solver: str, targets: Targets) -> tuple[Any, ...]:
    """Return a key that is equal for fits that can be solved as one group."""
    settings = fit.settings
    if solver == "cg":
        loss = kind_of(settings).loss, is_one_vs_rest(settings, targets.labels)
        return solver, fit.columns, loss, settings.bias, settings.epochs
    common = replace(settings, alpha=1) if solver == "naive_bayes" else replace(settings, C=None)
    return solver, fit.columns, vars(common), id(fit.row_weights), fit.ranking_only


def _groups(keys: list[Any]) -> list[list[int]]:
    """Return the positions of each distinct key, in order of first appearance."""
    firsts = [keys.index(key) for key in keys]
    return [[i for i, one in enumerate(firsts) if one == first] for first in sorted(set(firsts))]
