"""`solve`: many fits on one matrix, which is put on its device once."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from textclf_torch._core.out_of_memory import explaining_memory
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.torch_threads import map_torch
from textclf_torch.settings.models import kind_of
from textclf_torch.settings.solver_choice import choose_solver
from textclf_torch.solvers.batched import solve_batched
from textclf_torch.solvers.fits import Fit, Solution, Targets, is_one_vs_rest
from textclf_torch.solvers.linear import check_size
from textclf_torch.solvers.sequential import solve_naive_bayes, solve_sequentially
from textclf_torch.solvers.trainer import NO_CALLBACKS, Callbacks, Validator

# Groups that run at once on a CPU each keep several copies of their weights, and one of the matrix.
_MOST_AT_ONCE, _NUMBERS_AT_ONCE = 4, 80_000_000


def solve(
    features: BlockMatrix,
    targets: Targets,
    fits: Sequence[Fit],
    held_out: BlockMatrix | None = None,
    validate: Validator | None = None,
    callbacks: Callbacks = NO_CALLBACKS,
) -> Iterator[Solution]:
    """Yield each fit's solution in order, with its scores of the `held_out` rows on their device.

    Fits that can share work make a group. Under conjugate gradients, a group is solved as columns
    of one weight tensor. Under another solver, its fits go in turn, each from the last one's
    weights, and on a CPU several groups run side by side. `validate` and `callbacks` follow a
    fit step by step, so they are for a list of one.
    """
    on_gpu, n_outputs = features.device.type != "cpu", targets.labels.n_outputs
    solvers = [choose_solver(fit.settings, "memory", on_gpu=on_gpu) for fit in fits]

    def solve_group(numbers: list[int]) -> list[tuple[int, Solution]]:
        group, solver = [fits[number] for number in numbers], solvers[numbers[0]]
        own, held = (_columns_of(matrix, group[0]) for matrix in (features, held_out))
        if at_once > 1:
            # Products round differently once a transpose is made, so no other thread may make it.
            own = replace(own, sparse=replace(own.sparse))
        check_size(own.n_columns, n_outputs)
        with explaining_fit_memory(own.n_columns, n_outputs):
            if solver == "naive_bayes":
                found = solve_naive_bayes(own, targets, group)
            elif solver == "cg" and len(group) > 1:
                found = solve_batched(own, targets, group)
            else:
                found = solve_sequentially(own, targets, group, solver, validate, callbacks)
            if held is not None:
                found = (_scored(*pair, held) for pair in zip(group, found, strict=True))
            return list(zip(numbers, found, strict=True))

    groups = _groups([_shared(*pair, targets) for pair in zip(fits, solvers, strict=True)])
    at_once = 1
    if not on_gpu and "cg" not in solvers:
        # Much of one fit, and all of it under 17 labels, takes one core.
        size = max(features.n_columns * len(targets.labels), features.n_values // 2, 1)
        at_once = max(1, min(_MOST_AT_ONCE, _NUMBERS_AT_ONCE // size))
    finished: dict[int, Solution] = {}
    turn = 0
    for solutions in map_torch(solve_group, groups, at_once):
        finished.update(solutions)
        solutions.clear()
        while turn in finished:
            yield finished.pop(turn)
            turn += 1


def explaining_fit_memory(n_features: int, n_outputs: int) -> AbstractContextManager[None]:
    return explaining_memory(
        f"fitting weights for {n_features:,} features x {n_outputs:,} labels, which take "
        f"{4 * n_features * n_outputs / 1e6:,.0f} MB for each of the solver's copies",
        "Try `min_df=2`, `max_features` or, for hashed terms, fewer `n_buckets`.",
    )


def _scored(fit: Fit, solution: Solution, held_out: BlockMatrix) -> Solution:
    scores = solution.linear.scores(held_out)
    if fit.ranking_only:
        # This frees the weights, which could otherwise wait long for their turn.
        solution.linear.to_empty(device="meta")
    return solution._replace(scores=scores)


def _columns_of(matrix: BlockMatrix | None, fit: Fit) -> Any:
    if matrix is None or fit.columns is None:
        return matrix
    return matrix.take_columns(np.concatenate([np.arange(p.start, p.stop) for p in fit.columns]))


def _shared(fit: Fit, solver: str, targets: Targets) -> tuple[Any, ...]:
    """Return a value that is equal for the fits of one group."""
    settings = fit.settings
    if solver == "cg":
        loss = kind_of(settings).loss, is_one_vs_rest(settings, targets.labels)
        return solver, fit.columns, loss, settings.bias, settings.epochs
    varied = replace(settings, alpha=1) if solver == "naive_bayes" else replace(settings, C=None)
    return solver, fit.columns, vars(varied), id(fit.row_weights), fit.ranking_only


def _groups(keys: list[Any]) -> list[list[int]]:
    """Return the positions of each distinct key, in the order in which the keys first come."""
    firsts = [keys.index(key) for key in keys]
    return [[at for at, own in enumerate(firsts) if own == first] for first in sorted(set(firsts))]
