"""sum_i (s_i / S) loss(x_i W + b, y_i) + penalty(W), over all rows of all ranks.

Full-batch methods take one (features + 1, labels) tensor, theta: W with b as its last row.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from textclf_torch._kernels.memory import zeros
from textclf_torch._kernels.threads import thread_count
from textclf_torch._kernels.torch_threads import map_torch
from textclf_torch.solvers.objective.batches import MOST_SHARES, Batch, BatchSource
from textclf_torch.solvers.objective.losses import Loss
from textclf_torch.solvers.objective.penalty import Penalty

# Each thread that passes over rows has a gradient of its own. The extra ones hold at most this.
_MOST_SUMS = 100_000_000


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
        def add(batch: Batch, scores: Tensor, _sums: Tensor) -> Tensor:
            return self.batch_loss(scores, batch)

        return float(self._sum_over_rows(weights, bias, add, 0)[0] + self.penalty.value(weights))

    def at(self, theta: Tensor) -> Point:
        def add(batch: Batch, scores: Tensor, gradient: Tensor) -> Tensor:
            loss, slopes = self.loss_and_slopes(scores, batch)
            batch.features.add_transposed_product(gradient[:-1], slopes)
            if self.bias:
                gradient[-1] += slopes.sum(0)
            return loss

        total, gradient = self._sum_over_rows(theta[:-1], theta[-1], add, len(theta))
        if self.scale is not None:
            gradient[:-1] *= self.scale
        if self.penalty.l2:
            gradient[:-1].add_(theta[:-1], alpha=self.penalty.l2)
        return Point(float(total + self.penalty.value(theta[:-1])), gradient)

    def steepest(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """Return the smallest subgradient of the whole objective, which is zero at the optimum."""
        if not self.penalty.l1:
            return gradient
        steepest = self.penalty.steepest(theta, gradient)
        steepest[-1] = gradient[-1]
        return steepest

    def curvature(self, theta: Tensor) -> Tensor:
        """Return the Hessian's diagonal, shaped like theta and kept above zero."""

        def add(batch: Batch, scores: Tensor, diagonal: Tensor) -> float:
            # A row that is fitted well has no curvature now, but a long step would find some.
            floor = 1e-3 * self.loss.max_curvature
            rows = self.loss.curvatures(scores, batch.targets).clamp_(min=floor).mul_(batch.weights)
            batch.features.squared().add_transposed_product(diagonal[:-1], rows)
            diagonal[-1] += rows.sum(0)
            return 0.0

        diagonal = self._sum_over_rows(theta[:-1], theta[-1], add, len(theta))[1]
        if self.scale is not None:
            diagonal[:-1] *= self.scale.square()
        diagonal[:-1] += self.penalty.l2
        return diagonal.clamp_(min=1e-20)

    def _sum_over_rows(
        self,
        weights: Tensor,
        bias: Tensor,
        add: Callable[[Batch, Tensor, Tensor], Tensor | float],
        n_sums: int,
    ) -> tuple[Tensor, Tensor]:
        """Call `add(batch, scores, sums)` on the chunks of all ranks.

        Return the total of what it returns, and the (n_sums, labels) tensor that it adds to.
        """
        table = weights if self.scale is None else weights * self.scale

        def visit(share: Iterator[Batch]) -> tuple[Tensor, Tensor]:
            total = table.new_zeros((), dtype=torch.float64)
            sums = zeros(n_sums, len(bias), device=table.device)
            for batch in share:
                total += add(batch, (batch.features @ table).add_(bias), sums)
            return total, sums

        most = min(thread_count(), MOST_SHARES, 1 + _MOST_SUMS // table.numel())
        (total, sums), *others = map_torch(visit, self.source.shares(most), most)
        for other_total, other_sums in others:
            total += other_total
            sums += other_sums
        return self.source.ranks.sum(total), self.source.ranks.sum(sums) if n_sums else sums
