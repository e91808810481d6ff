"""Blend the members of `model=auto` by their out-of-fold scores, and evaluate the result.

A member is one candidate model (see members.py). The blend's scores are z = sum_m w_m scores_m + b,
with a weight w_m >= 0 for each member and a bias for each output. These minimise the log loss on
held-out rows, so the blend's probabilities come out calibrated. The loss is a softmax's or, for a
binary or multilabel task, a sigmoid's for each output.

There are few unknowns, so Newton's method needs only a handful of steps. The scores have shape
(members, rows, outputs) and stay on their device. Only the gradient and the Hessian go to the host.
"""

from copy import copy
from dataclasses import replace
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
from textclf_torch._kernels.torch_resources import map_torch
from textclf_torch.evaluation import quick_scores
from textclf_torch.evaluation.ordinal import quick_ordinal_scores
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.fits import class_weights_for, decision_for, label_support
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.thresholds import HeldOut, thresholds_for_f1

# L2 penalties on the blend, in units of one row's loss. The first applies to the members' weights,
# after their scores are standardised. The second applies to the biases' distance from their mean.
_WEIGHT_RIDGE, _BIAS_RIDGE = 0.3, 1.0
# The limit on Newton steps, and on how often one step is halved.
_STEPS = 30
# Standardising divides a member's scores by their standard deviation, or by this if it is larger.
# Scores are margins or log-odds, so a smaller deviation is only noise, and must not be magnified.
_MIN_SPREAD = 0.1
# A CPU works on blocks of this many scores, so that the temporary arrays stay in its cache.
_BLOCK = 1 << 18
# A GPU's block is as large as its free memory allows, at this many bytes for each score.
_BYTES_PER_SCORE = 48
# How many CPU threads work on the blocks of one blend, and how many members are evaluated at once.
_BLOCK_THREADS, _MEMBER_THREADS = 8, 4
# To optimise macro-F1, we try subtracting each of these multiples of log(class size) from the bias.
_PRIOR_CORRECTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)


class Blend(NamedTuple):
    """A weight for each member, and a bias for each output."""

    weights: np.ndarray
    bias: np.ndarray

    def apply(self, scores: Tensor) -> Tensor:
        """Combine (members, rows, outputs) scores into the blend's (rows, outputs) scores."""
        weights, bias = (torch.from_numpy(part).to(scores) for part in self)
        return (weights @ scores.flatten(1)).view(scores.shape[1:]).add_(bias)


class _Expansion(NamedTuple):
    """The blend's penalised loss at one point, with its gradient and Hessian."""

    value: float
    gradient: np.ndarray
    hessian: np.ndarray


class BlendProblem:
    """Fits a `Blend` to the members' out-of-fold `scores`, by minimising the log loss.

    `gold` holds the true labels as a (rows, outputs) matrix, of bools or of shares.
    `folds` has each row's fold, and
    must be sorted. The unknowns, theta, are the members' weights followed by the biases.
    """

    def __init__(
        self, scores: Tensor, gold: np.ndarray, folds: np.ndarray, *, softmax: bool
    ) -> None:
        self.softmax = softmax
        self.gold = torch.from_numpy(gold).to(scores.device).float()
        # Standardise each member's scores. A softmax ignores a row's mean score, so that is simply
        # dropped. For sigmoids, the overall mean is subtracted here and put back into the bias.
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
        # A member that gives every row of a fold the same scores has learnt only the class sizes.
        # Zero its scores, so that the biases learn those sizes and the member gets no weight.
        by_fold = values.tensor_split((np.flatnonzero(np.diff(folds)) + 1).tolist(), 1)
        ranges = torch.stack([(fold.amax(1) - fold.amin(1)).amax(1) for fold in by_fold]).amax(0)
        for member in np.flatnonzero(ranges.cpu().numpy() < 1e-3).tolist():
            self.centres[member] += values[member].mean(0).cpu().numpy() * self.spreads[member]
            values[member].zero_()
        self.ridge = np.diag(np.repeat([_WEIGHT_RIDGE, _BIAS_RIDGE], [m, k]))
        self.ridge[m:, m:] -= 0.99 * _BIAS_RIDGE / k if softmax or k == 1 else _BIAS_RIDGE / k
        self._theta = np.zeros(m + k)
        # The members that the problem still has, among the `n_members` that it started with.
        self._members, self._n_members = np.arange(m), m
        if not softmax:
            # Start each bias at its label's log-odds. From zero, a rare label would need many
            # Newton steps, because each moves the bias by only about 1.
            self._theta[m:] = logit((gold.sum(0) + 1) / (n + 2))

    def of_members(self, kept: np.ndarray) -> "BlendProblem":
        """Return the problem in which only the members with these indices may have a weight."""
        smaller = copy(self)
        unknowns = np.r_[kept, len(self.scores) : len(self._theta)]
        smaller.scores = self.scores[torch.from_numpy(kept).to(self.scores.device)]
        smaller.spreads, smaller.centres = self.spreads[kept], self.centres[kept]
        smaller.ridge = self.ridge[np.ix_(unknowns, unknowns)]
        smaller._theta, smaller._members = self._theta[unknowns], self._members[kept]
        return smaller

    def solve(self, row_weights: np.ndarray) -> Blend:
        """Fit the blend by Newton's method, starting from the result of the previous call.

        `row_weights` has shape (rows, 1), or (rows, outputs) if each label weights the rows
        differently. A row with weight 0 is left out.
        """
        m = len(self.scores)
        weights = torch.from_numpy(row_weights).to(self.scores)
        lowest = np.repeat([0, -np.inf], [m, len(self._theta) - m])
        # With few rows, chance could drive every weight to 0, and the blend would ignore the text.
        # So the first member's weight has a lower bound, about the size of the sampling error.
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
        of_all_members = np.bincount(self._members, shares, self._n_members)
        return Blend(of_all_members, theta[m:] - shares @ self.centres)

    def losses(self, z: Tensor) -> np.ndarray:
        """Return each row's log loss under the blended scores z."""
        parts = [self._losses(z[rows], self.gold[rows]).sum(1) for rows in self._blocks]
        return torch.cat(parts).cpu().numpy()

    def _losses(self, z: Tensor, gold: Tensor) -> Tensor:
        if self.softmax:
            return F.cross_entropy(z, gold, reduction="none")[:, None]
        # The clamp avoids denormal numbers, which are very slow. So is `log1p`, beside `log`.
        tail = z.abs().clamp_(max=30).neg_().exp_().add_(1).log_()
        return tail.add_(z.relu()).addcmul_(gold, z, value=-1)

    def _expansion(self, theta: np.ndarray, weights: Tensor) -> _Expansion:
        """Return the penalised loss at `theta`, with its gradient and Hessian."""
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

        threads = _BLOCK_THREADS if self.scores.is_cpu else 1
        sums = reduce(lambda a, b: list(map(add, a, b)), map_torch(of_block, self._blocks, threads))
        # Copy the sums to the host as one tensor, so that it waits for a GPU only once.
        flat = torch.cat([part.flatten() for part in sums]).cpu()
        pieces = flat.split([part.numel() for part in sums])
        loss, gradient, members, across, biases = (
            piece.view(part.shape).numpy() for piece, part in zip(pieces, sums, strict=True)
        )
        hessian = np.block(
            [[members, across], [across.T, biases if self.softmax else np.diag(biases)]]
        )
        hessian += self.ridge + np.diag(1e-4 * hessian.diagonal() + 1e-6)
        pull = np.einsum("ij,j", self.ridge, theta)
        return _Expansion(float(loss) + theta @ pull / 2, gradient + pull, hessian)


def _newton_step(gradient: np.ndarray, hessian: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Return the Newton step for the members' weights and the biases, subject to lower bounds.

    The step in member m's weight must be at least `lowest[m]`. The biases have no bounds, so we
    eliminate them first, which leaves a small bounded least-squares problem.
    """
    m = len(lowest)
    across = hessian[:m, m:]
    # Solve with torch, because NumPy's BLAS threads would keep spinning and slow the next pass.
    system = hessian[m:, m:], np.column_stack([across.T, gradient[m:]])
    solved = torch.linalg.solve(*map(torch.from_numpy, system)).numpy()
    coupling, free = solved[:, :m], solved[:, m]
    root = cholesky(hessian[:m, :m] - across @ coupling)
    goal = solve_triangular(root, across @ free - gradient[:m], trans="T")
    bounded = lsq_linear(root, goal, (lowest, np.inf), method="bvls").x
    return np.concatenate([bounded, -free - coupling @ bounded])


class MemberScores(NamedTuple):
    """The members' out-of-fold scores, shape (members, rows, outputs), on the training device.

    The other fields have one entry for each scored row. `rows` is its index among the training
    rows, `folds` is the fold that held it out, and `class_seen` says whether that fold's training
    rows included its class.
    """

    scores: Tensor
    rows: np.ndarray
    folds: np.ndarray
    class_seen: np.ndarray


class HeldOutMetrics(NamedTuple):
    """Metrics by name, such as "log_loss" and "accuracy", on all held-out rows and by fold."""

    overall: dict[str, float]
    by_fold: list[dict[str, float]]


class BlendEvaluator:
    """Turns the members' out-of-fold scores into a blend, and into metrics for the report."""

    def __init__(self, settings: FitSettings, rows: LabelledRows, scored: MemberScores) -> None:
        self.settings = settings
        self.labels = rows.labels
        self.scored = scored
        self.decision = decision_for(settings, rows.labels)
        self.targets = rows.targets[scored.rows]
        self.gold = rows.gold[scored.rows]
        support = label_support(rows.targets, rows.weights, len(rows.labels))
        self.log_sizes = np.log1p(support) - np.log1p(support).mean()
        if rows.labels.binary:
            self.log_sizes = np.diff(self.log_sizes)
        by_class = class_weights_for(settings, rows.labels, support, float(rows.weights.sum()))
        self.sample_weight = rows.weights[scored.rows]
        self.weights = by_class.rows(self.targets, self.sample_weight)
        # A row whose class was missing from its fold's training rows says nothing about a member.
        self.weights[~scored.class_seen] = 0
        self.groups = None if rows.groups is None else rows.groups[scored.rows]
        units = np.arange(len(scored.rows)) if self.groups is None else self.groups
        hard = np.zeros(len(scored.rows), bool) if rows.hard is None else rows.hard[scored.rows]
        # Rows that active learning picked for being hard would bias the metrics, so they are left
        # out, unless there are no other rows.
        self.reported = hard if hard.all() else ~hard
        self.halves = np.unique(units, return_inverse=True)[1] % 2

    def each_alone(self) -> list[HeldOutMetrics]:
        """Return the metrics of every member on its own."""
        threads = _MEMBER_THREADS if self.scored.scores.is_cpu else 1
        return list(map_torch(self.alone, range(len(self.scored.scores)), threads))

    def alone(self, member: int) -> HeldOutMetrics:
        """Return the metrics of one member on its own, after calibrating it."""
        scores = self.scored.scores[member : member + 1]
        problem = self._problem(scores)
        z = problem.solve(self.weights).apply(scores)
        everything = np.ones(len(z), bool)
        decided = self._decide(z.cpu().numpy(), everything)
        return self._summarize(problem.losses(z), decided)

    def blend(self, min_share: float) -> tuple[Blend, HeldOut, HeldOutMetrics]:
        """Return the blend of the members, its out-of-fold probabilities, and its metrics.

        A member whose share of the blend would be below `min_share` gets a weight of zero.
        So that the metrics are not optimistic, each fold is scored with a separate blend and
        separate thresholds, both fitted on the other folds. `decided` then has those predictions.
        """
        scores, folds = self.scored.scores, self.scored.folds
        problem = self._problem(scores)
        everything = np.ones(len(folds), bool)
        blend = problem.solve(self.weights)
        kept = np.flatnonzero(np.array(self.shares(blend)) >= min_share)
        if 0 < len(kept) < len(scores):
            problem = problem.of_members(kept)
            blend = problem.solve(self.weights)
        blend = self._tuned_for_metric(blend, everything)
        probabilities = self.decision.probabilities(blend.apply(scores).cpu().numpy())
        held_out = HeldOut(
            probabilities, self.targets, self.sample_weight, self.groups, self.reported
        )
        # If only one fold was scored, its two halves serve as the folds.
        folds = folds if folds.any() else self.halves
        decided, losses = np.empty_like(self.targets), np.empty(len(folds))
        for fold in np.unique(folds):
            others = folds != fold
            fold_blend = problem.solve(self.weights * others[:, None])
            z = self._tuned_for_metric(fold_blend, others).apply(scores)
            decided[~others] = self._decide(z.cpu().numpy(), others)[~others]
            losses[~others] = problem.losses(z)[~others]
        self.decided = decided
        return blend, held_out, self._summarize(losses, decided)

    def first_shares(self) -> np.ndarray:
        """Return each member's share of a blend of all members, without evaluating that blend."""
        return np.array(self.shares(self._problem(self.scored.scores).solve(self.weights)))

    def shares(self, blend: Blend) -> list[float]:
        """Return how much each member contributes to the blend, as fractions that sum to 1.

        A member's contribution is its weight times the standard deviation of its scores.
        """
        axis = 2 if self.decision.link == "softmax" else 1
        sizes = blend.weights * self.scored.scores.std(axis, correction=0).mean(1).cpu().numpy()
        return (sizes / (sizes.sum() or 1)).tolist()

    def _problem(self, scores: Tensor) -> BlendProblem:
        softmax = self.decision.link == "softmax"
        return BlendProblem(scores, self.gold, self.scored.folds, softmax=softmax)

    def _tuned_for_metric(self, blend: Blend, rows: np.ndarray) -> Blend:
        """If `metric` is macro-F1, raise rare classes' biases to maximise macro-F1 on `rows`."""
        if self.labels.multilabel or self.settings.metric != "macro_f1" or not rows.any():
            return blend
        z = blend.apply(self.scored.scores).cpu().numpy()

        def macro_f1(share: float) -> float:
            return self._metrics(self._decide(z - share * self.log_sizes, rows), rows)["macro_f1"]

        correction = max(_PRIOR_CORRECTIONS, key=macro_f1)
        return blend._replace(bias=blend.bias - correction * self.log_sizes)

    def _decide(self, z: np.ndarray, tuning: np.ndarray) -> np.ndarray:
        """Predict labels from scores z. Multilabel thresholds are tuned on the `tuning` rows."""
        decision = self.decision
        probabilities = decision.probabilities(z)
        if self.labels.multilabel:
            rows = slice(None) if tuning.all() else tuning
            tuned = thresholds_for_f1(
                probabilities[rows], self.gold[rows], self.sample_weight[rows], self.settings
            )
            decision = replace(decision, thresholds=tuned)
        return decision.decide(probabilities)

    def _summarize(self, losses: np.ndarray, decided: np.ndarray) -> HeldOutMetrics:
        def metrics(rows: np.ndarray) -> dict[str, float]:
            loss = float(np.average(losses[rows], weights=self.sample_weight[rows]))
            return {"log_loss": loss, **self._metrics(decided, rows)}

        folds = self.scored.folds
        in_folds = (folds == fold for fold in np.unique(folds))
        by_fold = [
            metrics(rows & self.reported if self.reported[rows].any() else rows)
            for rows in in_folds
        ]
        return HeldOutMetrics(metrics(self.reported), by_fold)

    def _metrics(self, decided: np.ndarray, rows: np.ndarray) -> dict[str, float]:
        weights = self.sample_weight[rows]
        arguments = self.targets[rows], decided[rows], len(self.labels), weights
        scores = quick_scores(*arguments)
        return scores | quick_ordinal_scores(*arguments) if self.labels.ordered else scores
