"""Defines the built-in losses of (n, k) scores. A loss's slope is its derivative in a score."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor


class Loss(ABC):
    # The largest second derivative that the loss has in any one score.
    max_curvature: float
    # Whether targets are class indices, (n,). Otherwise they are 0 or 1 for each output, (n, k).
    takes_indices = False
    # Whether adding a constant to all of a row's scores leaves the loss unchanged.
    ignores_shift = False

    @abstractmethod
    def values(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each row, (n, 1), or of each row and label, (n, k)."""

    @abstractmethod
    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return d loss / d score, (n, k)."""

    def values_and_slopes(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.values(scores, targets), self.slopes(scores, targets)

    @abstractmethod
    def curvatures(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return d2 loss / d score2, (n, k)."""

    def derivatives_along(
        self, scores: Tensor, targets: Tensor, move: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the first and second derivatives of `values` in the direction `move`."""
        second = self.curvatures(scores, targets).mul_(move).mul_(move)
        return self.slopes(scores, targets).mul_(move), second

    @abstractmethod
    def best_bias(self, shares: Tensor) -> Tensor:
        """Return the best constant scores, given each label's share of the rows, (k,)."""

    def at_zero(self, targets: Tensor, n_outputs: int) -> float:
        """Return the largest loss of a row at zero scores. By default all targets give the same."""
        scores = torch.zeros(1, n_outputs, device=targets.device)
        return float(self.values(scores, targets.new_zeros(1, *targets.shape[1:])).sum())


class CrossEntropy(Loss):
    max_curvature = 0.25
    takes_indices = ignores_shift = True

    def values(self, scores: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(scores, targets, reduction="none")[:, None]

    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        return self.values_and_slopes(scores, targets)[1]

    def values_and_slopes(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logs, gold = scores.log_softmax(1), targets[:, None]
        values = -logs.gather(1, gold)
        return values, logs.exp_().scatter_add_(1, gold, -torch.ones_like(values))

    def curvatures(self, scores: Tensor, targets: Tensor) -> Tensor:
        probabilities = scores.softmax(1)
        return probabilities * (1 - probabilities)

    def derivatives_along(
        self, scores: Tensor, targets: Tensor, move: Tensor
    ) -> tuple[Tensor, Tensor]:
        probabilities = scores.softmax(1)
        centred = move - (probabilities * move).sum(1, keepdim=True)
        first = -centred.gather(1, targets[:, None])
        return first, centred.square_().mul_(probabilities).sum(1, keepdim=True)

    def best_bias(self, shares: Tensor) -> Tensor:
        return shares.log() - shares.log().mean()


class BinaryCrossEntropy(Loss):
    max_curvature = 0.25

    def values(self, scores: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(scores, targets, reduction="none")

    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        return scores.sigmoid().sub_(targets)

    def curvatures(self, scores: Tensor, targets: Tensor) -> Tensor:
        probabilities = scores.sigmoid()
        return probabilities * (1 - probabilities)

    def best_bias(self, shares: Tensor) -> Tensor:
        return shares.logit()


class SquaredHinge(Loss):
    """max(0, 1 - y score)^2 with y = 2 target - 1."""

    max_curvature = 2.0

    def values(self, scores: Tensor, targets: Tensor) -> Tensor:
        return F.relu(1 - (2 * targets - 1) * scores).square()

    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        signs = 2 * targets - 1
        return -2 * signs * F.relu(1 - signs * scores)

    def curvatures(self, scores: Tensor, targets: Tensor) -> Tensor:
        return 2 * ((2 * targets - 1) * scores <= 1).to(scores.dtype)

    def best_bias(self, shares: Tensor) -> Tensor:
        return 2 * shares - 1


LOSSES: dict[str, Loss] = {"log_loss": BinaryCrossEntropy(), "squared_hinge": SquaredHinge()}
