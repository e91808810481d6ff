"""Solves several fits at once by conjugate gradients, in batches that fit the device's memory."""

import math
from collections.abc import Iterator, Sequence

import torch

from textclf_torch._core.device import free_memory
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.memory import zeros
from textclf_torch.model.model import FitResult
from textclf_torch.solvers.fits import Fit, Solution, Targets, initial_bias, objective_of
from textclf_torch.solvers.gpu_memory import fit_bytes
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.optimizers import conjugate_gradients as cg
from textclf_torch.solvers.trainer import divergence, warn_of_no_convergence


def solve_batched(
    features: BlockMatrix, targets: Targets, fits: Sequence[Fit]
) -> Iterator[Solution]:
    """Solve fits that have the same loss, step limit and `bias` setting."""
    features.expect_many_gradients()
    bytes_per_fit = fit_bytes("cg", len(features), features.n_columns, targets.labels.n_outputs)
    max_size, done = len(fits), 0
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
    n_outputs, name = targets.labels.n_outputs, cg.ConjugateGradients.name
    problems = [objective_of(fit, features, targets) for fit in fits]
    biases = [initial_bias(objective, by_class, n_outputs) for objective, by_class in problems]
    bias = torch.stack(biases)[None].to(features.device)
    weights = zeros(features.n_columns, len(fits), n_outputs, device=features.device)
    tolerances = [fit.settings.tolerance for fit in fits]
    batch = cg.BatchedFits([objective for objective, _ in problems], weights, bias, tolerances)
    del problems
    limit, taken = fits[0].settings.epochs or cg.ConjugateGradients.max_steps, 0
    stopped_at: dict[int, int] = {}
    while taken < limit and len(stopped_at) < len(fits):
        steps = batch.advance(min(cg.WINDOW, limit - taken))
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
        if not (step.converged or fit.ranking_only):
            warn_of_no_convergence(name, taken)
        nonzero = 0 if fit.ranking_only else int(linear.table.count_nonzero())
        reason = "converged" if step.converged else "reached the limit of steps"
        n_steps = stopped_at.get(number, taken)
        result = FitResult(name, step.loss, step.converged, n_steps, reason, nonzero)
        solutions.append(Solution(linear, result))
    return solutions
