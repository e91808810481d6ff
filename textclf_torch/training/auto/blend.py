"""The blend: z = sum_m w_m * scores_m + b, with w >= 0, fitted by log loss on held-out scores.

Scores are (members, rows, outputs). The loss is the softmax's or, for a binary or a multilabel
task, a sigmoid's for each output, so the blend's probabilities come out calibrated. There are few
unknowns, and Newton's method needs a handful of steps.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import lsq_linear
from torch import Tensor

# Ridge penalties, in units of one row's loss: on the weights of scores of unit spread, and on
# how far the biases lie from their mean.
_WEIGHT_RIDGE, _BIAS_RIDGE = 0.3, 1.0
_STEPS = 30
# Scores are margins or log-odds. A spread below this is noise, and is not scaled up any further.
_LEAST_SPREAD = 0.1


class Blend(NamedTuple):
    weights: np.ndarray
    bias: np.ndarray

    def apply(self, scores: np.ndarray) -> np.ndarray:
        return np.einsum("m,mnk->nk", self.weights.astype(np.float32), scores) + self.bias


class BlendProblem:
    """`gold` is a (rows, outputs) bool matrix, and `folds` has each row's fold."""

    def __init__(
        self, scores: np.ndarray, gold: np.ndarray, folds: np.ndarray, *, softmax: bool
    ) -> None:
        self.softmax = softmax
        self.gold = torch.from_numpy(gold).float()
        values = torch.from_numpy(scores)
        # Under a softmax a row's level means nothing; otherwise the biases take up the level.
        centres = values.mean(2 if softmax else (1, 2), keepdim=True)
        values = values - centres
        spreads = values.flatten(1).square().mean(1).sqrt_().clamp_(min=_LEAST_SPREAD)
        self.scores = values.div_(spreads[:, None, None])
        self.spreads = spreads.numpy()
        m, _, k = scores.shape
        self.centres = np.zeros((m, k)) + (0 if softmax else centres[:, 0].numpy())
        for member, own in enumerate(self.scores.numpy()):
            # A member that scores all of a fold's rows alike must not stand in for the biases.
            if all(np.ptp(own[folds == fold], axis=0).max() < 1e-3 for fold in np.unique(folds)):
                self.centres[member] += own.mean(0) * self.spreads[member]
                own[:] = 0
        self.ridge = np.diag(np.repeat([_WEIGHT_RIDGE, _BIAS_RIDGE], [m, k]))
        self.ridge[m:, m:] -= 0.99 * _BIAS_RIDGE / k if softmax or k == 1 else _BIAS_RIDGE / k
        self._theta = np.zeros(m + k)

    def solve(self, row_weights: np.ndarray) -> Blend:
        """Fit to the rows, with the last solution as the start. A weight of 0 leaves a row out.

        `row_weights` is (rows, 1), or (rows, outputs) where each label has weights of its own.
        """
        m = len(self.scores)
        weights = torch.from_numpy(row_weights).float()
        lowest = np.repeat([0, -np.inf], [m, len(self._theta) - m])
        # Few rows can hide a real signal, and a blend of nothing would ignore the text. So the
        # first member keeps a weight as large as chance alone could take away.
        lowest[0] = min(0.5, 3 / max(1, int(np.count_nonzero(row_weights[:, 0]))) ** 0.5)
        lowest[0] *= min(1, self.spreads[0])
        theta = np.maximum(self._theta, lowest)
        value, z = self._value(theta, weights)
        for _ in range(_STEPS):
            gradient, hessian = self._derivatives(z, weights)
            gradient += self.ridge @ theta
            hessian += self.ridge + np.diag(1e-4 * hessian.diagonal() + 1e-6)
            step = _newton_step(gradient, hessian, (lowest - theta)[:m])
            gain = -gradient @ step
            for _ in range(_STEPS):
                trial, z = self._value(theta + step, weights)
                if trial <= value + 1e-6 * abs(value):
                    break
                step /= 2
            theta, value = theta + step, trial
            if gain <= 1e-3 * value:
                break
        self._theta = theta
        shares = np.where(theta[:m] > 1e-9, theta[:m], 0) / self.spreads
        return Blend(shares, theta[m:] - shares @ self.centres)

    def losses(self, z: np.ndarray) -> np.ndarray:
        """Return each row's log loss under the blended scores z."""
        return self._losses(torch.from_numpy(z).float()).sum(1).numpy()

    def _losses(self, z: Tensor) -> Tensor:
        if self.softmax:
            return F.cross_entropy(z, self.gold, reduction="none")[:, None]
        return F.binary_cross_entropy_with_logits(z, self.gold, reduction="none")

    def _value(self, theta: np.ndarray, weights: Tensor) -> tuple[float, Tensor]:
        shares, bias = torch.from_numpy(theta).float().tensor_split([len(self.scores)])
        z = torch.tensordot(shares, self.scores, 1).add_(bias)
        loss = float((self._losses(z) * weights).sum(dtype=torch.float64))
        return loss + theta @ self.ridge @ theta / 2, z

    def _derivatives(self, z: Tensor, weights: Tensor) -> tuple[np.ndarray, np.ndarray]:
        # The floor keeps clear of denormal numbers, which are very slow.
        p = (z.softmax(1) if self.softmax else z.sigmoid()).clamp_(min=1e-12)
        slopes = (p - self.gold).mul_(weights)
        gradient = torch.cat([self.scores.flatten(1) @ slopes.flatten(), slopes.sum(0)])
        if self.softmax:
            curvatures = p * weights
            scores = self.scores - (self.scores * p).sum(2, keepdim=True)
            among_biases = curvatures.double().sum(0).diag() - curvatures.T.double() @ p.double()
        else:
            curvatures, scores = p * (1 - p) * weights, self.scores
            among_biases = curvatures.sum(0).diag()
        weighted = scores * curvatures
        among_members, across = weighted.flatten(1) @ scores.flatten(1).T, weighted.sum(1)
        blocks = [[among_members, across], [across.T, among_biases]]
        hessian = np.block([[block.double().numpy() for block in row] for row in blocks])
        return gradient.double().numpy(), hessian


def _newton_step(gradient: np.ndarray, hessian: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Minimise the quadratic, where the first unknowns may not step below `lowest`.

    The others, one a label, are eliminated first, which leaves a small bounded problem.
    """
    m = len(lowest)
    across = hessian[:m, m:]
    solved = np.linalg.solve(hessian[m:, m:], np.column_stack([across.T, gradient[m:]]))
    coupling, free = solved[:, :m], solved[:, m]
    root = cholesky(hessian[:m, :m] - across @ coupling)
    goal = solve_triangular(root, across @ free - gradient[:m], trans="T")
    bounded = lsq_linear(root, goal, (lowest, np.inf), method="bvls").x
    return np.concatenate([bounded, -free - coupling @ bounded])
