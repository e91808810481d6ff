"""The blend: z = sum_m w_m * scores_m + b, with w >= 0, fitted by log loss on held-out scores.

Scores are (members, rows, outputs). The loss is the softmax's or, for a binary or a multilabel
task, a sigmoid's for each output, so the blend's probabilities come out calibrated. There are few
unknowns, and Newton's method needs a handful of steps. The scores stay on their device, and the
host gets only the sums from which it works out each step.
"""

from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import lsq_linear
from scipy.special import logit
from torch import Tensor

from textclf_torch._core.device import free_memory
from textclf_torch._kernels.torch_threads import map_torch

# Ridge penalties, in units of one row's loss. The first is on the weights of the standardised
# scores, and the second on how far the biases lie from their mean.
_WEIGHT_RIDGE, _BIAS_RIDGE = 0.3, 1.0
_STEPS = 30
# Scores are margins or log-odds. A smaller spread is noise, so it is scaled as if it were this.
_MIN_SPREAD = 0.1
# A CPU works on blocks of this many scores, so that their temporaries stay in the cache.
_BLOCK, _THREADS = 1 << 18, 8
# A GPU's block is as large as its memory allows, at this many bytes for each score.
_BYTES_PER_SCORE = 48


class Blend(NamedTuple):
    weights: np.ndarray
    bias: np.ndarray

    def apply(self, scores: Tensor) -> Tensor:
        weights, bias = (torch.from_numpy(part).to(scores) for part in self)
        return (weights @ scores.flatten(1)).view(scores.shape[1:]).add_(bias)


class _Expansion(NamedTuple):
    value: float
    gradient: np.ndarray
    hessian: np.ndarray


class BlendProblem:
    """`gold` is a (rows, outputs) bool matrix, and `folds` has each row's fold, sorted."""

    def __init__(
        self, scores: Tensor, gold: np.ndarray, folds: np.ndarray, *, softmax: bool
    ) -> None:
        self.softmax = softmax
        self.gold = torch.from_numpy(gold).to(scores.device).float()
        # A softmax ignores each row's mean score. Otherwise the biases absorb the overall mean.
        centres = scores.mean(2 if softmax else (1, 2), keepdim=True)
        values = scores - centres
        spreads = values.flatten(1).square().mean(1).sqrt_().clamp_(min=_MIN_SPREAD)
        self.scores = values.div_(spreads[:, None, None])
        self.spreads = spreads.cpu().numpy()
        m, n, k = scores.shape
        block = _BLOCK if scores.is_cpu else free_memory(scores.device) // _BYTES_PER_SCORE
        size = max(256, block // (k * (m + 2)))
        self._blocks = [slice(start, start + size) for start in range(0, n, size)]
        self.centres = np.zeros((m, k)) + (0 if softmax else centres[:, 0].cpu().numpy())
        # A member that scores all of a fold's rows alike must not stand in for the biases.
        by_fold = values.tensor_split((np.flatnonzero(np.diff(folds)) + 1).tolist(), 1)
        ranges = torch.stack([(one.amax(1) - one.amin(1)).amax(1) for one in by_fold]).amax(0)
        for member in np.flatnonzero(ranges.cpu().numpy() < 1e-3).tolist():
            self.centres[member] += values[member].mean(0).cpu().numpy() * self.spreads[member]
            values[member].zero_()
        self.ridge = np.diag(np.repeat([_WEIGHT_RIDGE, _BIAS_RIDGE], [m, k]))
        self.ridge[m:, m:] -= 0.99 * _BIAS_RIDGE / k if softmax or k == 1 else _BIAS_RIDGE / k
        self._theta = np.zeros(m + k)
        if not softmax:
            # Start at the prior: from zero, a rare label's bias moves only about 1 per Newton step.
            self._theta[m:] = logit((gold.sum(0) + 1) / (n + 2))

    def solve(self, row_weights: np.ndarray) -> Blend:
        """Fit the blend, starting from the previous solution. A weight of 0 leaves a row out.

        `row_weights` is (rows, 1), or (rows, outputs) where each label has weights of its own.
        """
        m = len(self.scores)
        weights = torch.from_numpy(row_weights).to(self.scores)
        lowest = np.repeat([0, -np.inf], [m, len(self._theta) - m])
        # With few rows, chance could drive every weight to 0, and the blend would ignore the text.
        # So the first member's weight has a floor that is about the size of the sampling error.
        lowest[0] = min(0.5, 3 / max(1, int(np.count_nonzero(row_weights[:, 0]))) ** 0.5)
        lowest[0] *= min(1, self.spreads[0])
        theta = np.maximum(self._theta, lowest)
        point = self._expansion(theta, weights)
        for _ in range(_STEPS):
            step = _newton_step(point.gradient, point.hessian, (lowest - theta)[:m])
            gain = -point.gradient @ step
            for _ in range(_STEPS):
                trial = self._expansion(theta + step, weights)
                if trial.value <= point.value + 1e-6 * abs(point.value):
                    break
                step /= 2
            theta, point = theta + step, trial
            if gain <= 1e-3 * point.value:
                break
        self._theta = theta
        shares = np.where(theta[:m] > 1e-9, theta[:m], 0) / self.spreads
        return Blend(shares, theta[m:] - shares @ self.centres)

    def losses(self, z: Tensor) -> np.ndarray:
        """Return each row's log loss under the blended scores z."""
        parts = [self._losses(z[rows], self.gold[rows]).sum(1) for rows in self._blocks]
        return torch.cat(parts).cpu().numpy()

    def _losses(self, z: Tensor, gold: Tensor) -> Tensor:
        if self.softmax:
            return F.cross_entropy(z, gold, reduction="none")[:, None]
        # The limit keeps clear of denormal numbers, which are very slow.
        tail = z.abs().clamp_(max=30).neg_().exp_().log1p_()
        return tail.add_(z.relu()).addcmul_(gold, z, value=-1)

    def _expansion(self, theta: np.ndarray, weights: Tensor) -> _Expansion:
        """Return the penalised loss with its gradient and Hessian, a block of rows at a time."""
        shares, bias = torch.from_numpy(theta).to(self.scores).tensor_split([len(self.scores)])

        def of_block(rows: slice) -> list[Tensor]:
            scores, gold, mass = self.scores[:, rows], self.gold[rows], weights[rows]
            z = (shares @ scores.flatten(1)).view_as(gold).add_(bias)
            loss = (self._losses(z, gold) * mass).sum()
            p = (z.softmax(1) if self.softmax else z.clamp_(min=-28).sigmoid_()).clamp_(min=1e-12)
            slopes = (p - gold).mul_(mass)
            gradient = torch.cat([scores.flatten(1) @ slopes.flatten(), slopes.sum(0)])
            if self.softmax:
                curvatures = p * mass
                scores = scores - (scores * p).sum(2, keepdim=True)
                biases = curvatures.double().sum(0).diag() - curvatures.T.double() @ p.double()
            else:
                curvatures = (1 - p).mul_(p).mul_(mass)
                biases = curvatures.sum(0)
            weighted = scores * curvatures
            # The members are nearly collinear, and a GPU's block is too long to sum in float32.
            precision = torch.float32 if scores.is_cpu else torch.float64
            members = weighted.flatten(1).to(precision) @ scores.flatten(1).to(precision).T
            return [part.double() for part in (loss, gradient, members, weighted.sum(1), biases)]

        threads = _THREADS if self.scores.is_cpu else 1
        sums = reduce(lambda a, b: list(map(add, a, b)), map_torch(of_block, self._blocks, threads))
        # Copy the sums as one tensor, so that the host waits once.
        flat = torch.cat([part.flatten() for part in sums]).cpu()
        loss, gradient, members, across, biases = (
            part.view(like.shape).numpy()
            for part, like in zip(flat.split([one.numel() for one in sums]), sums, strict=True)
        )
        hessian = np.block(
            [[members, across], [across.T, biases if self.softmax else np.diag(biases)]]
        )
        hessian += self.ridge + np.diag(1e-4 * hessian.diagonal() + 1e-6)
        pull = np.einsum("ij,j", self.ridge, theta)
        return _Expansion(float(loss) + theta @ pull / 2, gradient + pull, hessian)


def _newton_step(gradient: np.ndarray, hessian: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Minimise the quadratic, where the first unknowns may not step below `lowest`.

    The biases are eliminated first, which leaves a small bounded problem.
    """
    m = len(lowest)
    across = hessian[:m, m:]
    # Use torch, whose threads are limited. NumPy's would keep spinning during the next pass.
    system = hessian[m:, m:], np.column_stack([across.T, gradient[m:]])
    solved = torch.linalg.solve(*map(torch.from_numpy, system)).numpy()
    coupling, free = solved[:, :m], solved[:, m]
    root = cholesky(hessian[:m, :m] - across @ coupling)
    goal = solve_triangular(root, across @ free - gradient[:m], trans="T")
    bounded = lsq_linear(root, goal, (lowest, np.inf), method="bvls").x
    return np.concatenate([bounded, -free - coupling @ bounded])
