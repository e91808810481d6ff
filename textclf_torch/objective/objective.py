"""sum_i (s_i / S) loss(x_i W + b, y_i) + penalty(W), over all rows of all ranks.

Full-batch methods take one (features + 1, labels) tensor, theta: W with b as its last row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from textclf_torch._kernels.memory import zeros
from textclf_torch.objective.batches import Batch, BatchSource
from textclf_torch.objective.losses import Loss
from textclf_torch.objective.penalty import Penalty


class Point(NamedTuple):
    """The objective's value, and the gradient of all of it but the L1 term."""

    value: float
    gradient: Tensor


@dataclass(frozen=True)
class Objective:
    loss: Loss
    penalty: Penalty
    source: BatchSource
    bias: bool = True
    # NBSVM's (features, labels) factors: the scores are then x_i (W * scale) + b.
    scale: Tensor | None = None

    def batch_loss(self, scores: Tensor, batch: Batch) -> Tensor:
        return (self.loss.values(scores, batch.targets) * batch.weights).sum(dtype=torch.float64)

    def loss_and_slopes(self, scores: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return `batch_loss` and its gradient in the scores."""
        values, slopes = self.loss.values_and_slopes(scores, batch.targets)
        return (values * batch.weights).sum(dtype=torch.float64), slopes.mul_(batch.weights)

    def value(self, weights: Tensor, bias: Tensor) -> float:
        table = self._scaled(weights)
        total = weights.new_zeros((), dtype=torch.float64)
        for batch in self.source.chunks():
            total += self.batch_loss((batch.features @ table).add_(bias), batch)
        return float(self.source.ranks.sum(total) + self.penalty.value(weights))

    def at(self, theta: Tensor) -> Point:
        table = self._scaled(theta[:-1])
        total = theta.new_zeros((), dtype=torch.float64)
        gradient = zeros(*theta.shape, device=theta.device)
        for batch in self.source.chunks():
            scores = (batch.features @ table).add_(theta[-1])
            loss, slopes = self.loss_and_slopes(scores, batch)
            total += loss
            batch.features.add_transposed_product(gradient[:-1], slopes)
            if self.bias:
                gradient[-1] += slopes.sum(0)
        self.source.ranks.sum(gradient)
        if self.scale is not None:
            gradient[:-1] *= self.scale
        if self.penalty.l2:
            gradient[:-1].add_(theta[:-1], alpha=self.penalty.l2)
        value = self.source.ranks.sum(total) + self.penalty.value(theta[:-1])
        return Point(float(value), gradient)

    def steepest(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """Return the smallest subgradient of the whole objective, which is zero at the optimum."""
        if not self.penalty.l1:
            return gradient
        steepest = self.penalty.steepest(theta, gradient)
        steepest[-1] = gradient[-1]
        return steepest

    def curvature(self, theta: Tensor) -> Tensor:
        """Return the Hessian's diagonal, shaped like theta and kept above zero."""
        table = self._scaled(theta[:-1])
        diagonal = zeros(*theta.shape, device=theta.device)
        for batch in self.source.chunks():
            scores = (batch.features @ table).add_(theta[-1])
            # A row that is fitted well has no curvature now, but a long step would find some.
            floor = 1e-3 * self.loss.max_curvature
            rows = self.loss.curvatures(scores, batch.targets).clamp_(min=floor).mul_(batch.weights)
            batch.features.squared().add_transposed_product(diagonal[:-1], rows)
            diagonal[-1] += rows.sum(0)
        self.source.ranks.sum(diagonal)
        if self.scale is not None:
            diagonal[:-1] *= self.scale.square()
        diagonal[:-1] += self.penalty.l2
        return diagonal.clamp_(min=1e-20)

    def _scaled(self, weights: Tensor) -> Tensor:
        return weights if self.scale is None else weights * self.scale
