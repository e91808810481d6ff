"""Gives the minibatch optimizers their number of epochs, learning rates and convergence test."""

import math
from collections.abc import Iterator
from itertools import count, islice

import numpy as np
import torch

from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import Batch
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import Optimizer, StepResult, is_small, pack

# PyTorch's schedulers need a torch.optim optimizer, which the compiled steps do not have. Making
# one imports PyTorch's compiler, and that takes longer than most fits.
SCHEDULES = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}
# By default, run 20 epochs, adjusted to keep the number of updates in range, but at least 3.
_EPOCHS, _MIN_EPOCHS, _MIN_UPDATES, _MAX_UPDATES = 20, 3, 600, 20_000
_TOLERANCE = 0.02
# Adam's constants, which are `torch.optim`'s defaults.
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class ScheduledOptimizer(Optimizer):
    """An optimizer that takes minibatch steps for a fixed number of epochs."""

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
        """Yield an epoch's batches, each with the schedule's factor for the learning rates."""
        for chunk, factors in self.chunks(epoch):
            yield from zip(chunk.split(len(factors)), factors, strict=True)

    def chunks(self, epoch: int) -> Iterator[tuple[Batch, list[float]]]:
        """Yield an epoch's shuffled chunks, each with the schedule's factors for its steps."""
        source, schedule = self.objective.source, SCHEDULES[self.settings.schedule]
        random = np.random.default_rng([self.settings.seed, epoch, source.ranks.rank])
        times = ((epoch + index / self.n_updates) / self.max_steps for index in count())
        for chunk, n_steps in source.shuffled(self.n_updates, random):
            yield chunk, list(map(schedule, islice(times, n_steps)))

    def finish(
        self, epoch: int, loss: torch.Tensor, norm: torch.Tensor | None, factor: float
    ) -> StepResult:
        """Summarise an epoch. The last has converged if per-weight Newton steps gain little."""
        objective = self.objective
        value = float(objective.source.ranks.sum(loss) + objective.penalty.value(self.model.table))
        converged = False
        if epoch + 1 == self.max_steps:
            theta = pack(self.model)
            point = objective.at(theta)
            curvature = objective.curvature(theta)
            subgradient = objective.subgradient(theta, point.gradient)
            if objective.penalty.l1:
                # A weight that L1 pulls to zero stops there.
                move = subgradient / curvature
                move = torch.where(move * theta > theta.square(), theta, move)
                gain = float((move * (subgradient - curvature * move / 2)).sum())
            else:
                gain = float(subgradient.square_().div_(curvature).sum()) / 2
            converged = is_small(gain, max(point.value, 0.1), _TOLERANCE)
        return StepResult(value, self.lr * factor, converged, None if norm is None else float(norm))

    def _learning_rates(self) -> tuple[float, float]:
        """Return rates for the weights and the bias that suit the size of the features.

        SGD's rate is a fraction of the largest stable rate. A batch's noise limits that, and so
        does the largest curvature over all rows. Momentum relaxes the second limit.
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
        # The bias is a feature of size 1 in every row, far larger than any term.
        return lr, min(lr, 0.25 / (curvature * (4 / batch_size + 1 / widening)))

    def _feature_sizes(self) -> tuple[float, float]:
        """Estimate the weighted mean of |x|^2, and the top eigenvalue of the weighted mean x x'."""
        source, scale = self.objective.source, self.objective.scale
        n_parts = source.steps_per_epoch(2048)
        chunks = source.shuffled(n_parts, np.random.default_rng(0))
        batch = next(part for chunk, n_steps in chunks for part in chunk.split(n_steps))
        rows, weights = batch.features, batch.weights.mean(1, keepdim=True) * n_parts
        vector = weights.new_ones(rows.n_columns, 1)
        sizes = vector if scale is None else scale.square().mean(1, keepdim=True).sqrt()
        for _ in range(5):
            vector = vector / vector.norm().clamp(min=1e-20)
            vector = sizes * rows.transposed_product(weights * (rows @ (sizes * vector)))
        mean_norm = (weights * (rows.squared() @ sizes.square())).sum()
        totals = source.ranks.sum(torch.stack([mean_norm, vector.norm()])).tolist()
        return totals[0] or 1.0, totals[1]
