"""Computes a minibatch's loss and slopes in one compiled call, in place of a dozen torch calls."""

import numpy as np
from torch import Tensor

from textclf_torch._kernels.intrinsics import Array
from textclf_torch.solvers.objective.batches import Batch
from textclf_torch.solvers.objective.losses import BinaryCrossEntropy, CrossEntropy
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.dual_kernels import log1p, sigmoid
from textclf_torch.solvers.optimizers.row_kernels import kernel
from textclf_torch.solvers.optimizers.simd import exp_negative


def has_kernel(objective: Objective, batch: Batch) -> bool:
    return type(objective.loss) in _KERNELS and batch.weights.shape[1] == 1


def loss_and_slopes(
    objective: Objective, scores: Tensor, batch: Batch, factor: float
) -> tuple[Tensor | float, Tensor]:
    """Return `objective.loss_and_slopes`, with the slopes times `factor`. Overwrites `scores`."""
    if not has_kernel(objective, batch):
        loss, slopes = objective.loss_and_slopes(scores, batch)
        return loss, slopes.mul_(factor)
    targets, weights = batch.targets.contiguous().numpy(), batch.weights.numpy()
    compiled = _KERNELS[type(objective.loss)]
    return compiled(scores.numpy(), targets, weights, np.float32(factor)), scores


@kernel
def sigmoid_slopes(scores: Array, targets: Array, weights: Array, factor: float) -> float:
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
