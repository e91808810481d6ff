"""A group's fits at once by conjugate gradients, in as many lots as the device's memory needs."""

import math
from collections.abc import Iterator, Sequence

import torch

from textclf_torch._core.device import free_memory
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.memory import zeros
from textclf_torch.model.model import FitResult
from textclf_torch.solvers.fits import Fit, Solution, Targets, first_bias, objective_of
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.optimizers.conjugate_gradients import (
    WINDOW,
    ConjugateGradients,
    Lot,
    bytes_needed,
)
from textclf_torch.solvers.trainer import divergence, warn_of_no_convergence


def solve_batched(
    features: BlockMatrix, targets: Targets, fits: Sequence[Fit]
) -> Iterator[Solution]:
    """Solve fits that share their loss, their limit of steps and whether they have a bias."""
    features.expect_many_gradients()
    each = bytes_needed(len(features), features.n_columns, targets.labels.n_outputs)
    most, done = len(fits), 0
    while left := len(fits) - done:
        most = max(1, min(most, free_memory(features.device) // each))
        size = math.ceil(left / math.ceil(left / most))
        try:
            solutions = _solve_lot(features, targets, fits[done : done + size])
        except torch.OutOfMemoryError:
            # The need is an estimate, and another program may have taken memory since.
            if size == 1:
                raise
            most = size // 2
            continue
        done += size
        yield from solutions


def _solve_lot(features: BlockMatrix, targets: Targets, fits: Sequence[Fit]) -> list[Solution]:
    n_outputs, name = targets.labels.n_outputs, ConjugateGradients.name
    problems = [objective_of(fit, features, targets) for fit in fits]
    bias = torch.stack([first_bias(*one, n_outputs) for one in problems])[None].to(features.device)
    weights = zeros(features.n_columns, len(fits), n_outputs, device=features.device)
    tolerances = [fit.settings.tolerance for fit in fits]
    lot = Lot([objective for objective, _ in problems], weights, bias, tolerances)
    del problems
    limit, taken = fits[0].settings.epochs or ConjugateGradients.max_steps, 0
    stopped_at: dict[int, int] = {}
    while taken < limit and len(stopped_at) < len(fits):
        steps = lot.advance(min(WINDOW, limit - taken))
        taken += steps[0].iterations
        for number, step in enumerate(steps):
            if not math.isfinite(step.loss):
                raise divergence(name, step.loss)
            if step.converged:
                stopped_at.setdefault(number, taken)
    if lot.scale is not None:
        weights *= lot.scale
    del lot
    solutions = []
    for number, (fit, step) in enumerate(zip(fits, steps, strict=True)):
        linear = SparseLinear.copy_of(weights[:, number], bias[0, number])
        if not (step.converged or fit.ranking_only):
            warn_of_no_convergence(name, taken)
        nonzero = 0 if fit.ranking_only else int(linear.table.count_nonzero())
        reason = "converged" if step.converged else "reached the limit of steps"
        n_steps = stopped_at.get(number, taken)
        result = FitResult(name, step.loss, step.converged, n_steps, reason, nonzero)
        solutions.append(Solution(linear, result))
    return solutions
