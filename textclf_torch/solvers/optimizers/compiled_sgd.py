"""Lazy SGD for log losses under L2 on the CPU, with a whole chunk's steps in one compiled call.

The steps are those of lazy.py, where calling from Python takes most of a small step's time.
"""

import numpy as np
import torch

from textclf_torch._kernels.intrinsics import row_tail
from textclf_torch._kernels.products import gather_rows
from textclf_torch._kernels.sparse import scatter_rows
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import Step
from textclf_torch.solvers.optimizers.lazy import LEAST_SHARE
from textclf_torch.solvers.optimizers.loss_kernels import has_kernel, sigmoid_slopes, softmax_slopes
from textclf_torch.solvers.optimizers.row_kernels import Array, kernel
from textclf_torch.solvers.optimizers.schedule import Scheduled


class CompiledSGD(Scheduled):
    @staticmethod
    def suits(objective: Objective) -> bool:
        batch = next(objective.source.chunks())
        plain = objective.scale is None and not objective.penalty.l1
        return plain and batch.features.dense is None and has_kernel(objective, batch)

    def advance(self, step: int) -> Step:
        objective, table = self.objective, self.model.table
        model, total, share = (table.numpy(), self.model.bias.detach().numpy()), 0.0, 1.0
        for chunk, factors in self.chunks(step):
            sparse = chunk.features.sparse
            matrix = sparse.offsets, sparse.columns, sparse.values
            rows = (part.contiguous().numpy() for part in (*matrix, chunk.targets, chunk.weights))
            rates = np.outer(factors, [self.lr, self.bias_lr * objective.bias])
            room = np.empty((len(chunk.features) // len(factors) + 1, table.shape[1]), np.float32)
            rule = rates, objective.penalty.l2, self.n_updates, share
            loss, share = _steps(*rows, *model, *rule, room, row_tail(table.shape[1]))
            total += loss
        table.mul_(share)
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
    share: float,
    room: Array,
    tail: tuple[int, ...],
) -> tuple[float, float]:
    """Take a step for each row of `rates`, on weights that are `share` of the table.

    Return the loss met on the way, and the new share.
    """
    n_rows, n_steps, total = len(targets), len(rates), 0.0
    factor = np.float32(n_updates)
    for step in range(n_steps):
        start, stop = step * n_rows // n_steps, (step + 1) * n_rows // n_steps
        own, scores = offsets[start : stop + 1], room[: stop - start]
        if share < LEAST_SHARE:
            _scale(table, share)
            share = 1.0
        scores[:] = 0
        gather_rows(own, columns, values, table, scores, tail)
        for i in range(len(scores)):
            for j in range(len(bias)):
                scores[i, j] = np.float32(share) * scores[i, j] + bias[j]
        if targets.ndim == 1:
            total += softmax_slopes(scores, targets[start:stop], weights[start:stop], factor)
        else:
            total += sigmoid_slopes(scores, targets[start:stop], weights[start:stop], factor)
        for i in range(len(scores)):
            for j in range(len(bias)):
                bias[j] -= np.float32(rates[step, 1]) * scores[i, j]
        _scale(scores, -rates[step, 0] / share)
        scatter_rows(own, columns, values, scores, table, tail)
        share *= np.exp(-rates[step, 0] * l2)
    return total, share


@kernel
def _scale(array: Array, factor: float) -> None:
    for i in range(len(array)):
        for j in range(array.shape[1]):
            array[i, j] *= np.float32(factor)
