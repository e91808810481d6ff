"""Focal loss and label smoothing. They use the same interface as a user's custom loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from textclf_torch._core.validation import NonNegative, Share, checked

__all__ = ["FocalLoss", "LabelSmoothing"]


class FocalLoss(nn.Module):
    """Focal loss: -(1 - p)^gamma ln p, where p is the probability of the true label.

    The result has shape (rows,) for class indices, and (rows, labels) for 0/1 targets.

    Parameters
    ----------
    gamma : float
        How strongly to down-weight easy rows. With 0, the loss is the cross-entropy.

    Examples
    --------
    >>> TextClassifier(loss=FocalLoss(gamma=1)).fit(texts, labels).score(texts, labels)
    1.0
    """

    def __init__(self, gamma: float = 2.0) -> None:
        super().__init__()
        self.gamma = checked("gamma", gamma, NonNegative)

    def forward(self, scores: Tensor, targets: Tensor) -> Tensor:
        loss = F.cross_entropy if targets.ndim == 1 else F.binary_cross_entropy_with_logits
        entropy = loss(scores, targets, reduction="none")
        # With gamma below 1, the gradient would be infinite at p = 1. The clamp prevents that.
        return (-torch.expm1(-entropy)).clamp(min=1e-12) ** self.gamma * entropy


class LabelSmoothing(nn.Module):
    """The cross-entropy with targets that are mixed with the uniform distribution.

    The result has shape (rows,) for class indices, and (rows, labels) for 0/1 targets.

    Parameters
    ----------
    smoothing : float
        The weight of the uniform distribution in the mixture. It must be at least 0 and below 1.

    Examples
    --------
    >>> TextClassifier(loss=LabelSmoothing(0.2)).fit(texts, labels).score(texts, labels)
    1.0
    """

    def __init__(self, smoothing: float = 0.1) -> None:
        super().__init__()
        self.smoothing = checked("smoothing", smoothing, Share)

    def forward(self, scores: Tensor, targets: Tensor) -> Tensor:
        if targets.ndim == 1:
            return F.cross_entropy(
                scores, targets, reduction="none", label_smoothing=self.smoothing
            )
        smoothed = targets * (1 - self.smoothing) + self.smoothing / 2
        return F.binary_cross_entropy_with_logits(scores, smoothed, reduction="none")
