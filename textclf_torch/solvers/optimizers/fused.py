"""Runs SGD or Adam on the CPU. Each step of minibatch.py is one compiled pass over the weights.

The state has `torch.optim`'s names and shapes, so either optimizer resumes the other's checkpoint.
"""

import math

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.intrinsics import Array
from textclf_torch._kernels.memory import zeros
from textclf_torch._kernels.threads import map_threads, thread_count
from textclf_torch._kernels.torch_threads import torch_threads
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.objective.penalty import Penalty
from textclf_torch.solvers.optimizers.base import StepResult
from textclf_torch.solvers.optimizers.loss_kernels import loss_and_slopes
from textclf_torch.solvers.optimizers.row_kernels import kernel
from textclf_torch.solvers.optimizers.schedule import BETA1, BETA2, EPSILON, ScheduledOptimizer

# Updating fewer weights than this takes less time than waking a thread.
_WEIGHTS_PER_THREAD = 1 << 18
# An average that decays below this becomes 0, because denormal numbers are very slow.
_TINY = np.float32(1e-30)


class FusedSGDOrAdam(ScheduledOptimizer):
    def __init__(self, model: SparseLinear, objective: Objective, settings: FitSettings) -> None:
        super().__init__(model, objective, settings)
        self.parameters = {"weight": model.table, "bias": model.bias.detach()}
        names = ("exp_avg", "exp_avg_sq") if self.adam else ("momentum_buffer",)
        self.gradients, self.parts = {}, {}
        for owner, values in self.parameters.items():
            gradient, *averages = (
                zeros(*values.shape, device=values.device) for _ in range(1 + len(names))
            )
            self.gradients[owner] = gradient
            for name, average in zip(names, averages, strict=True):
                self.state[f"{owner}.{name}"] = average.t()
            n_threads = max(1, min(thread_count(), values.numel() // _WEIGHTS_PER_THREAD))
            arrays = (one.numpy().reshape(-1) for one in (values, gradient, *averages))
            self.parts[owner] = [np.array_split(array, n_threads) for array in arrays]

    def advance(self, step: int) -> StepResult:
        objective, scale, ranks = self.objective, self.objective.scale, self.objective.source.ranks
        (table, bias), gradient = self.parameters.values(), self.gradients["weight"]
        total, count = table.new_zeros((), dtype=torch.float64), step * self.n_updates
        with torch_threads(1):
            for batch, factor in self.updates(step):
                scores = (batch.features @ (table if scale is None else table * scale)).add_(bias)
                loss, slopes = loss_and_slopes(objective, scores, batch, self.n_updates)
                ranks.sum(batch.features.add_transposed_product(gradient, slopes))
                ranks.sum(torch.sum(slopes, 0, out=self.gradients["bias"]))
                if scale is not None:
                    gradient *= scale
                count += 1
                if count % self.n_updates == 0:
                    norm = gradient.norm()
                self._update("weight", self.lr * factor, objective.penalty, count)
                self._update("bias", self.bias_lr * factor * objective.bias, Penalty(), count)
                total += loss
        if self.adam:
            self.state |= {f"{owner}.step": bias.new_tensor(count) for owner in self.parameters}
        return self.finish(step, total, norm, factor)

    def _update(self, owner: str, rate: float, penalty: Penalty, count: int) -> None:
        rule = (1 - BETA1**count, math.sqrt(1 - BETA2**count)) if self.adam else (self.momentum,)
        numbers = np.array([rate, penalty.l1, penalty.l2, *rule], np.float32)
        update = _adam if self.adam else _sgd
        map_threads(lambda *arrays: update(*arrays, numbers), *self.parts[owner])

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])


@kernel
def _sgd(weights: Array, gradient: Array, average: Array, numbers: Array) -> None:
    """Take a step, and clear the gradient for the next."""
    rate, l1, l2, momentum = numbers[0], numbers[1], numbers[2], numbers[3]
    fresh, amount, zero = np.float32(1) - momentum, rate * l1, np.float32(0)
    for i in range(len(weights)):
        mean = momentum * average[i] + fresh * (gradient[i] + l2 * weights[i])
        weight = weights[i] - rate * mean
        weights[i] = weight - min(max(weight, -amount), amount)
        average[i], gradient[i] = mean if abs(mean) > _TINY else zero, zero


@kernel
def _adam(weights: Array, gradient: Array, first: Array, second: Array, numbers: Array) -> None:
    """Like `_sgd`. `numbers` ends with Adam's corrections, 1 - beta1^t and sqrt(1 - beta2^t)."""
    rate, l1, l2, zero = numbers[0], numbers[1], numbers[2], np.float32(0)
    first_scale, root_scale = np.float32(1) / numbers[3], np.float32(1) / numbers[4]
    for i in range(len(weights)):
        slope = gradient[i] + l2 * weights[i]
        slope = slope if abs(slope) > np.float32(1e-15) else zero
        mean = np.float32(BETA1) * first[i] + np.float32(1 - BETA1) * slope
        square = np.float32(BETA2) * second[i] + np.float32(1 - BETA2) * (slope * slope)
        size = rate / (np.sqrt(square) * root_scale + np.float32(EPSILON))
        weight, amount = weights[i] - size * (mean * first_scale), size * l1
        weights[i] = weight - min(max(weight, -amount), amount)
        first[i], gradient[i] = mean if abs(mean) > _TINY else zero, zero
        second[i] = square if square > _TINY else zero
