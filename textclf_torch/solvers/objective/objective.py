"""The training objective: a weighted mean of the rows' losses, plus a penalty on the weights.

    sum_i (s_i / S) loss(x_i W + b, y_i) + penalty(W)

Here s_i is the weight of row i, and S is the sum of those weights over all rows of all processes.
Full-batch optimizers pass W and b as one (features + 1, labels) tensor, theta, whose last row is b.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from textclf_torch._kernels.threads import thread_count
from textclf_torch._kernels.torch_resources import map_torch, zeros
from textclf_torch.settings.fit import DEFAULT_WEIGHT_DECAY, FitSettings, kind_of
from textclf_torch.settings.solver_choice import l1_share
from textclf_torch.solvers.objective.batches import MAX_CHUNK_THREADS, Batch, BatchSource
from textclf_torch.solvers.objective.losses import Loss

_CACHE_FLOATS = 2**18
# Each thread sums a gradient of its own. The extra gradients hold at most this many floats.
_MAX_FLOATS = 100_000_000
_Accumulator = Callable[[Batch, Tensor, Tensor], Tensor | float]


@dataclass(frozen=True)
class Penalty:
    """The penalty l1 |W|_1 + l2 |W|^2 / 2 on the weights. The bias is never penalised."""

    l1: float = 0.0
    l2: float = 0.0

    @classmethod
    def from_settings(cls, settings: FitSettings, total_weight: float) -> "Penalty":
        """Build the penalty that the settings ask for.

        Unless `strength` is given, the strength is 1 / (C * total_weight), where `total_weight` is
        the sum of the row weights. The L1 ratio divides that strength between the L1 and L2 terms.
        """
        if settings.penalty == "none":
            return cls()
        if settings.strength is not None:
            strength = settings.strength
        elif settings.penalty == "weight_decay":
            strength = DEFAULT_WEIGHT_DECAY
        else:
            strength = 1 / ((settings.C or kind_of(settings).default_C) * total_weight)
        ratio = l1_share(settings)
        return cls(float(strength * ratio), float(strength * (1 - ratio)))

    def value(self, weights: Tensor) -> Tensor:
        total = weights.new_zeros((), dtype=torch.float64)
        # On the CPU, a temporary that fits the cache is several times quicker than a large one.
        for part in weights.reshape(-1).split(_CACHE_FLOATS) if weights.is_cpu else [weights]:
            if self.l1:
                total += self.l1 * part.abs().sum().double()
            if self.l2:
                total += self.l2 / 2 * part.square().sum().double()
        return total


def soft_threshold(values: Tensor, amount: Tensor | float) -> Tensor:
    """Move each value towards zero by `amount`, without crossing zero: L1's proximal step."""
    return values - values.clamp(-amount, amount)  # type: ignore[arg-type]


class ValueAndGradient(NamedTuple):
    """The objective's value, and the gradient of everything except the L1 term."""

    value: float
    gradient: Tensor


@dataclass(frozen=True)
class Objective:
    """A loss, a penalty and the training rows. `bias` says whether an intercept is fitted."""

    loss: Loss
    penalty: Penalty
    source: BatchSource
    bias: bool = True
    # NBSVM's (features, labels) factors: the scores are then x_i (W * scale) + b.
    scale: Tensor | None = None

    def batch_loss(self, scores: Tensor, batch: Batch) -> Tensor:
        return (self.loss.values(scores, batch.targets) * batch.weights).sum(dtype=torch.float64)

    def loss_and_slopes(self, scores: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the batch's weighted loss, and its gradient with respect to the scores."""
        values, slopes = self.loss.values_and_slopes(scores, batch.targets)
        return (values * batch.weights).sum(dtype=torch.float64), slopes.mul_(batch.weights)

    def value(self, weights: Tensor, bias: Tensor) -> float:
        def add(batch: Batch, scores: Tensor, _sums: Tensor) -> Tensor:
            return self.batch_loss(scores, batch)

        return float(self._sum_over_rows(weights, bias, add, 0)[0] + self.penalty.value(weights))

    def at(self, theta: Tensor) -> ValueAndGradient:
        """Return the objective's value at theta, and its gradient without the L1 term."""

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
        """Add the L1 term to a `gradient` from `at`, choosing the subgradient of smallest norm.

        The result is zero at the optimum.
        """
        if not self.penalty.l1:
            return gradient
        l1 = self.penalty.l1
        at_zero = soft_threshold(gradient, l1)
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
        """Score each chunk of rows, call `add(batch, scores, sums)` on it, and total the results.

        `add` returns a number, such as the chunk's loss, and may add to `sums`, an (n_sums, labels)
        tensor such as a gradient. Both totals are returned, summed over all threads and processes.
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
