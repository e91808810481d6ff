"""Runs lazy SGD for log losses under L2 on the CPU, with a chunk's steps in one compiled call.

The steps equal those of lazy.py, where Python's overhead takes most of a small step's time.
"""

import numpy as np
import torch

from textclf_torch._kernels.intrinsics import Array, Tail, row_tail
from textclf_torch._kernels.products import gather_rows
from textclf_torch._kernels.sparse import scatter_rows
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import StepResult
from textclf_torch.solvers.optimizers.lazy import MIN_DECAY
from textclf_torch.solvers.optimizers.loss_kernels import has_kernel, sigmoid_slopes, softmax_slopes
from textclf_torch.solvers.optimizers.row_kernels import kernel
from textclf_torch.solvers.optimizers.schedule import ScheduledOptimizer


class CompiledLazySGD(ScheduledOptimizer):
    @staticmethod
    def supports(objective: Objective) -> bool:
        batch = next(objective.source.chunks())
        plain = objective.scale is None and not objective.penalty.l1
        return plain and batch.features.dense is None and has_kernel(objective, batch)

    def advance(self, step: int) -> StepResult:
        objective, table = self.objective, self.model.table
        model, total, decay = (table.numpy(), self.model.bias.detach().numpy()), 0.0, 1.0
        for chunk, factors in self.chunks(step):
            targets, weights = (one.contiguous().numpy() for one in (chunk.targets, chunk.weights))
            rows = *chunk.features.sparse.arrays(), targets, weights
            rates = np.outer(factors, [self.lr, self.bias_lr * objective.bias])
            work = np.empty((len(targets) // len(factors) + 1, table.shape[1]), np.float32)
            rule = rates, objective.penalty.l2, self.n_updates, decay
            loss, decay = _steps(*rows, *model, *rule, work, row_tail(table.shape[1]))
            total += loss
        table.mul_(decay)
        return self.finish(step, table.new_tensor(total, dtype=torch.float64), None, factors[-1])


@kernel
def _steps(
    offsets: Array,
    columns: Array,
    values: Array,
    targets: Array,
    weights: Array,
    table: Array,
    bias: Array,
    rates: Array,
    l2: float,
    n_updates: int,
    decay: float,
    work: Array,
    tail: Tail,
) -> tuple[float, float]:
    """Take a step for each row of `rates`. The true weights are `decay * table`.

    Return the sum of the batches' losses, and the new decay.
    """
    n_rows, n_steps, total = len(targets), len(rates), 0.0
    factor = np.float32(n_updates)
    for step in range(n_steps):
        start, stop = step * n_rows // n_steps, (step + 1) * n_rows // n_steps
        batch_offsets, scores = offsets[start : stop + 1], work[: stop - start]
        if decay < MIN_DECAY:
            _scale(table, decay)
            decay = 1.0
        scores[:] = 0
        gather_rows(batch_offsets, columns, values, table, scores, tail)
        for i in range(len(scores)):
            for j in range(len(bias)):
                scores[i, j] = np.float32(decay) * scores[i, j] + bias[j]
        if targets.ndim == 1:
            total += softmax_slopes(scores, targets[start:stop], weights[start:stop], factor)
        else:
            total += sigmoid_slopes(scores, targets[start:stop], weights[start:stop], factor)
        for i in range(len(scores)):
            for j in range(len(bias)):
                bias[j] -= np.float32(rates[step, 1]) * scores[i, j]
        _scale(scores, -rates[step, 0] / decay)
        scatter_rows(batch_offsets, columns, values, scores, table, tail)
        decay *= np.exp(-rates[step, 0] * l2)
    return total, decay


@kernel
def _scale(array: Array, factor: float) -> None:
    for i in range(len(array)):
        for j in range(array.shape[1]):
            array[i, j] *= np.float32(factor)
