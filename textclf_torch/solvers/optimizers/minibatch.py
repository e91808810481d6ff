"""Minibatch training: what all minibatch optimizers share, and SGD and Adam for the CPU.

`ScheduledOptimizer` chooses the number of epochs and the learning rates, and tests convergence.
`FusedSGDOrAdam` takes the same steps as `torch.optim`, with numba kernels. Its siblings are in
lazy.py, for large vocabularies, and in torch_optim.py, for GPUs and custom optimizers.
"""

import math
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.intrinsics import Array
from textclf_torch._kernels.threads import map_threads, thread_count
from textclf_torch._kernels.torch_resources import map_torch, torch_threads, zeros
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import Batch, MemorySource
from textclf_torch.solvers.objective.losses import BinaryCrossEntropy, CrossEntropy
from textclf_torch.solvers.objective.objective import Objective, Penalty
from textclf_torch.solvers.optimizers.base import Optimizer, StepResult, is_small, pack
from textclf_torch.solvers.optimizers.simd import exp_negative, kernel, log1p, sigmoid

# Each schedule maps the progress of training, from 0 to 1, to a factor on the learning rate. We do
# not use PyTorch's schedulers because they need a `torch.optim` optimizer. Creating one imports
# PyTorch's compiler, which takes longer than most fits.
SCHEDULES = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}
# By default we run 20 epochs. That is raised or lowered to keep the total number of updates in the
# range below, but is never less than 3.
_EPOCHS, _MIN_EPOCHS = 20, 3
_MIN_UPDATES, _MAX_UPDATES = 600, 20_000
# A fit has converged if its objective is estimated to be within this fraction of the optimum.
_TOLERANCE = 0.02
# Adam's constants, which are `torch.optim`'s defaults.
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
# Updating fewer weights than this takes less time than waking a thread.
_WEIGHTS_PER_THREAD = 1 << 18
# A moving average that decays below this becomes 0, because denormal numbers are very slow.
_TINY = np.float32(1e-30)


class ScheduledOptimizer(Optimizer):
    """The base of the optimizers that take minibatch steps for a fixed number of epochs."""

    def __init__(self, model: SparseLinear, objective: Objective, settings: FitSettings) -> None:
        super().__init__(model, objective)
        self.settings = settings
        self.adam = settings.optimizer == "adam"
        self.name = ("lazy " if settings.lazy else "") + ("Adam" if self.adam else "SGD")
        self.momentum = 0.0 if settings.lazy else settings.momentum
        self.n_updates = objective.source.steps_per_epoch(settings.batch_size)
        updates = min(max(_EPOCHS * self.n_updates, _MIN_UPDATES), _MAX_UPDATES)
        self.max_steps = settings.epochs or max(_MIN_EPOCHS, math.ceil(updates / self.n_updates))
        self.lr, self.bias_lr = self._learning_rates()

    def updates(self, epoch: int) -> Iterator[tuple[Batch, float]]:
        """Yield each minibatch of an epoch, with the schedule's factor on the learning rate."""
        for chunk, factors in self.chunks(epoch):
            yield from zip(chunk.split(len(factors)), factors, strict=True)

    def chunks(self, epoch: int) -> Iterator[tuple[Batch, list[float]]]:
        """Yield an epoch's shuffled rows in chunks, each of which holds several minibatches.

        Each chunk comes with a list of the schedule's learning-rate multipliers, one per minibatch.
        """
        source = self.objective.source
        schedule = SCHEDULES[self.settings.schedule]
        random = np.random.default_rng([self.settings.seed, epoch, source.ranks.rank])
        times = ((epoch + index / self.n_updates) / self.max_steps for index in count())
        for chunk, n_steps in source.shuffled(self.n_updates, random):
            yield chunk, list(map(schedule, islice(times, n_steps)))

    def finish(
        self, epoch: int, loss: torch.Tensor, norm: torch.Tensor | None, factor: float
    ) -> StepResult:
        """Return an epoch's result, given its summed `loss` and its last gradient's `norm`.

        Convergence is tested only after the last epoch. `factor` is the schedule's last factor on
        the learning rate.
        """
        objective = self.objective
        value = float(objective.source.ranks.sum(loss) + objective.penalty.value(self.model.table))
        converged = epoch + 1 == self.max_steps and self._is_near_optimum()
        return StepResult(value, self.lr * factor, converged, None if norm is None else float(norm))

    def _is_near_optimum(self) -> bool:
        """Return whether a Newton step with the Hessian's diagonal predicts almost no gain."""
        objective = self.objective
        theta = pack(self.model)
        # Each of the two passes uses one core. Several processes must add up their sums in order.
        is_local = isinstance(objective.source, MemorySource) and objective.source.ranks.size == 1
        passes: list[Callable[[Tensor], Any]] = [objective.at, objective.curvature]
        n_threads = 2 if theta.is_cpu and is_local else 1
        point, curvature = map_torch(lambda compute: compute(theta), passes, n_threads)
        subgradient = objective.subgradient(theta, point.gradient)
        if objective.penalty.l1:
            # Under L1, a step that would take a weight across zero stops at zero.
            move = subgradient / curvature
            move = torch.where(move * theta > theta.square(), theta, move)
            gain = float((move * (subgradient - curvature * move / 2)).sum())
        else:
            gain = float(subgradient.square_().div_(curvature).sum()) / 2
        return is_small(gain, max(point.value, 0.1), _TOLERANCE)

    def _learning_rates(self) -> tuple[float, float]:
        """Return the initial learning rates of the weights and of the bias.

        Unless the user set `lr`, they are chosen from the scale of the features. SGD gets a
        fraction of the largest rate that is stable. That rate falls as a minibatch's gradient noise
        grows, and as the objective's largest curvature grows. Momentum reduces the effect of the
        curvature.
        """
        mean_norm, eigenvalue = self._feature_sizes()
        curvature = self.objective.loss.max_curvature
        if self.adam:
            lr = self.settings.lr or 0.1 / math.sqrt(mean_norm * 4 * curvature)
            return lr, min(lr, 0.1)
        batch_size = self.objective.source.n_rows / self.n_updates
        widening = (1 + self.momentum) / (1 - self.momentum)
        stiffness = curvature * (4 * mean_norm / batch_size + eigenvalue / widening)
        stable = 1 / (stiffness + 4 * self.objective.penalty.l2)
        lr = self.settings.lr or stable
        # The bias needs a lower rate: its feature is 1 in every row, far more than any term's.
        return lr, min(lr, 0.25 / (curvature * (4 / batch_size + 1 / widening)))

    def _feature_sizes(self) -> tuple[float, float]:
        """Estimate the scale of the features from a sample of about 2,048 weighted rows.

        Return the rows' mean squared norm, and the largest eigenvalue of the mean of outer(x, x).
        """
        source, scale = self.objective.source, self.objective.scale
        n_parts = source.steps_per_epoch(2048)
        chunks = source.shuffled(n_parts, np.random.default_rng(0))
        batch = next(part for chunk, n_steps in chunks for part in chunk.split(n_steps))
        rows = batch.features
        weights = batch.weights.mean(1, keepdim=True) * n_parts
        vector = weights.new_ones(rows.n_columns, 1)
        sizes = vector if scale is None else scale.square().mean(1, keepdim=True).sqrt()
        for _ in range(5):
            vector = vector / vector.norm().clamp(min=1e-20)
            vector = sizes * rows.transposed_product(weights * (rows @ (sizes * vector)))
        mean_norm = (weights * (rows.squared() @ sizes.square())).sum()
        totals = source.ranks.sum(torch.stack([mean_norm, vector.norm()])).tolist()
        return totals[0] or 1.0, totals[1]


def has_kernel(objective: Objective, batch: Batch) -> bool:
    """Return whether the loss has a numba kernel: a log loss, with one weight for each row."""
    return type(objective.loss) in _KERNELS and batch.weights.shape[1] == 1


def loss_and_slopes(
    objective: Objective, scores: Tensor, batch: Batch, factor: float
) -> tuple[Tensor | float, Tensor]:
    """Return a batch's loss, and `factor` times its gradient with respect to `scores`.

    Where the loss has a numba kernel, one call replaces a dozen torch calls, and the gradient is
    written over `scores`.
    """
    if not has_kernel(objective, batch):
        loss, slopes = objective.loss_and_slopes(scores, batch)
        return loss, slopes.mul_(factor)
    targets, weights = batch.targets.contiguous().numpy(), batch.weights.numpy()
    compiled = _KERNELS[type(objective.loss)]
    return compiled(scores.numpy(), targets, weights, np.float32(factor)), scores


@kernel
def sigmoid_slopes(scores: Array, targets: Array, weights: Array, factor: float) -> float:
    """Return the weighted binary log loss, and replace `scores` by `factor` times its gradient."""
    total = 0.0
    for i in range(len(scores)):
        loss, scale = 0.0, weights[i, 0] * factor
        for j in range(scores.shape[1]):
            z, y = scores[i, j], targets[i, j]
            loss += max(z, np.float32(0)) - y * z + log1p(exp_negative(-abs(z)))
            scores[i, j] = scale * (sigmoid(z) - y)
        total += weights[i, 0] * loss
    return total


@kernel
def softmax_slopes(scores: Array, targets: Array, weights: Array, factor: float) -> float:
    """Return the weighted cross-entropy, and replace `scores` by `factor` times its gradient."""
    total = 0.0
    for i in range(len(scores)):
        top, gold, exp_sum = scores[i, 0], scores[i, targets[i]], np.float32(0)
        for j in range(scores.shape[1]):
            top = max(top, scores[i, j])
        for j in range(scores.shape[1]):
            scores[i, j] = exp_negative(scores[i, j] - top)
            exp_sum += scores[i, j]
        scale = weights[i, 0] * factor
        for j in range(scores.shape[1]):
            scores[i, j] *= scale / exp_sum
        scores[i, targets[i]] -= scale
        total += weights[i, 0] * (top - gold + np.log(exp_sum))
    return total


_KERNELS = {BinaryCrossEntropy: sigmoid_slopes, CrossEntropy: softmax_slopes}


class FusedSGDOrAdam(ScheduledOptimizer):
    """SGD or Adam on the CPU, where each update is a single compiled pass over the weights.

    It takes the same steps as `TorchSGDOrAdam`, and its state has the same names and shapes. So a
    checkpoint that was saved on a GPU can be resumed on a CPU, and the reverse.
    """

    def __init__(self, model: SparseLinear, objective: Objective, settings: FitSettings) -> None:
        super().__init__(model, objective, settings)
        self.parameters = {"weight": model.table, "bias": model.bias.detach()}
        names = ("exp_avg", "exp_avg_sq") if self.adam else ("momentum_buffer",)
        self.gradients = {}
        # For each parameter, its values, gradient and moving averages, split between the threads.
        self.parts = {}
        for owner, values in self.parameters.items():
            gradient, *averages = (
                zeros(*values.shape, device=values.device) for _ in range(1 + len(names))
            )
            self.gradients[owner] = gradient
            for name, average in zip(names, averages, strict=True):
                self.state[f"{owner}.{name}"] = average.t()
            n_threads = max(1, min(thread_count(), values.numel() // _WEIGHTS_PER_THREAD))
            arrays = (tensor.numpy().reshape(-1) for tensor in (values, gradient, *averages))
            self.parts[owner] = [np.array_split(array, n_threads) for array in arrays]

    def advance(self, step: int) -> StepResult:
        objective = self.objective
        scale, ranks = objective.scale, objective.source.ranks
        table, bias = self.parameters.values()
        gradient = self.gradients["weight"]
        total = table.new_zeros((), dtype=torch.float64)
        count = step * self.n_updates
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
        """Apply update number `count` to the parameter named `owner`: "weight" or "bias"."""
        rule = (1 - BETA1**count, math.sqrt(1 - BETA2**count)) if self.adam else (self.momentum,)
        numbers = np.array([rate, penalty.l1, penalty.l2, *rule], np.float32)
        update = _adam if self.adam else _sgd
        map_threads(lambda *arrays: update(*arrays, numbers), *self.parts[owner])

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])


@kernel
def _sgd(weights: Array, gradient: Array, average: Array, numbers: Array) -> None:
    """Take one SGD step in place, with momentum and both penalties, and reset `gradient` to zero.

    `numbers` holds the learning rate, the L1 strength, the L2 strength and the momentum.
    """
    rate, l1, l2, momentum = numbers[0], numbers[1], numbers[2], numbers[3]
    fresh, amount, zero = np.float32(1) - momentum, rate * l1, np.float32(0)
    for i in range(len(weights)):
        mean = momentum * average[i] + fresh * (gradient[i] + l2 * weights[i])
        weight = weights[i] - rate * mean
        weights[i] = weight - min(max(weight, -amount), amount)
        average[i], gradient[i] = mean if abs(mean) > _TINY else zero, zero


@kernel
def _adam(weights: Array, gradient: Array, first: Array, second: Array, numbers: Array) -> None:
    """Take one Adam step in place, with both penalties, and reset `gradient` to zero.

    `first` and `second` are Adam's moments. `numbers` holds the learning rate, the L1 strength,
    the L2 strength, and the bias corrections 1 - beta1^t and sqrt(1 - beta2^t).
    """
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
