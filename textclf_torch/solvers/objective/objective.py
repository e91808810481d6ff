"""Computes sum_i (s_i / S) loss(x_i W + b, y_i) + penalty(W), over all rows of all ranks.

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
from textclf_torch.solvers.objective.batches import MAX_CHUNK_THREADS, Batch, BatchSource
from textclf_torch.solvers.objective.losses import Loss
from textclf_torch.solvers.objective.penalty import Penalty, soft_threshold

# Each thread sums a gradient of its own. The extra gradients hold at most this many floats.
_MAX_FLOATS = 100_000_000
_Accumulator = Callable[[Batch, Tensor, Tensor], Tensor | float]


class ValueAndGradient(NamedTuple):
    """The objective's value, and the gradient of everything except the L1 term."""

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

    def at(self, theta: Tensor) -> ValueAndGradient:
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
        return ValueAndGradient(float(total + self.penalty.value(theta[:-1])), gradient)

    def subgradient(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """Return the smallest subgradient of the whole objective, which is zero at the optimum."""
        if not self.penalty.l1:
            return gradient
        at_zero, l1 = soft_threshold(gradient, self.penalty.l1), self.penalty.l1
        subgradient = torch.where(theta == 0, at_zero, gradient.add(theta.sign(), alpha=l1))
        subgradient[-1] = gradient[-1]
        return subgradient

    def curvature(self, theta: Tensor) -> Tensor:
        """Return the Hessian's diagonal, shaped like theta and kept above zero."""

        def add(batch: Batch, scores: Tensor, diagonal: Tensor) -> float:
            # A well-fitted row has almost no curvature here, but would have some after a long step.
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
        self, weights: Tensor, bias: Tensor, add: _Accumulator, n_sums: int
    ) -> tuple[Tensor, Tensor]:
        """Call `add(batch, scores, sums)` on the chunks of all ranks.

        Return the total of its results, and `sums`: the (n_sums, labels) tensor that it adds to.
        """
        table = weights if self.scale is None else weights * self.scale

        def visit(chunks: Iterator[Batch]) -> tuple[Tensor, Tensor]:
            total = table.new_zeros((), dtype=torch.float64)
            sums = zeros(n_sums, len(bias), device=table.device)
            for batch in chunks:
                total += add(batch, (batch.features @ table).add_(bias), sums)
            return total, sums

        n_threads = min(thread_count(), MAX_CHUNK_THREADS, 1 + _MAX_FLOATS // table.numel())
        jobs = self.source.chunks_by_thread(n_threads)
        (total, sums), *others = map_torch(visit, jobs, n_threads)
        for other_total, other_sums in others:
            total += other_total
            sums += other_sums
        return self.source.ranks.sum(total), self.source.ranks.sum(sums) if n_sums else sums
