"""Fit blend weights to out-of-fold scores, and estimate the blend's log loss and accuracy."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from textclf_torch._kernels.torch_threads import map_torch
from textclf_torch.evaluation import quick_scores
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.fits import class_weights_for, decision_for
from textclf_torch.solvers.objective.weights import label_support
from textclf_torch.training.auto.blend import Blend, BlendProblem
from textclf_torch.training.auto.member_scores import MemberScores
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.thresholds import HeldOut, thresholds_for_f1

# How much of the class sizes' effect on the biases to take away, when macro-F1 is the aim.
_PRIOR_CORRECTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)
_THREADS = 4


class HeldOutMetrics(NamedTuple):
    """The log loss and the scores on all held-out rows, and on those of each fold."""

    overall: dict[str, float]
    by_fold: list[dict[str, float]]


class BlendEvaluator:
    def __init__(self, settings: FitSettings, rows: LabelledRows, found: MemberScores) -> None:
        self.settings, self.labels, self.found = settings, rows.labels, found
        self.decision = decision_for(settings, rows.labels)
        self.targets = rows.targets[found.rows]
        self.gold = rows.labels.by_output(self.targets)
        support = label_support(rows.targets, rows.weights, len(rows.labels))
        self.log_sizes = np.log1p(support) - np.log1p(support).mean()
        if rows.labels.binary:
            self.log_sizes = np.diff(self.log_sizes)
        by_class = class_weights_for(settings, rows.labels, support, float(rows.weights.sum()))
        self.sample_weight = rows.weights[found.rows]
        self.weights = by_class.rows(self.targets, self.sample_weight)
        # A row cannot judge members that were not trained on its class.
        self.weights[~found.class_seen] = 0
        self.groups = None if rows.groups is None else rows.groups[found.rows]
        units = np.arange(len(found.rows)) if self.groups is None else self.groups
        hard = np.zeros(len(found.rows), bool) if rows.hard is None else rows.hard[found.rows]
        # The metrics leave out the rows that were chosen for being hard, unless all of them were.
        self.reported = hard if hard.all() else ~hard
        self.halves = np.unique(units, return_inverse=True)[1] % 2

    def each_alone(self) -> list[HeldOutMetrics]:
        threads = _THREADS if self.found.scores.is_cpu else 1
        return list(map_torch(self.alone, range(len(self.found.members)), threads))

    def alone(self, member: int) -> HeldOutMetrics:
        """Return the metrics of one member on its own, after calibrating it."""
        scores = self.found.scores[member : member + 1]
        problem = self._problem(scores)
        z = problem.solve(self.weights).apply(scores)
        everything = np.ones(len(z), bool)
        decided = self._decide(z.cpu().numpy(), everything)
        return self._summarize(problem.losses(z), decided)

    def blend(self) -> tuple[Blend, HeldOut, HeldOutMetrics]:
        """Return the blend, its out-of-fold probabilities, and its metrics.

        For the metrics, each fold gets a blend and thresholds fitted on the other folds.
        """
        scores, folds = self.found.scores, self.found.folds
        problem, everything = self._problem(scores), np.ones(len(folds), bool)
        blend = self._tuned_for_metric(problem.solve(self.weights), everything)
        probabilities = self.decision.probabilities(blend.apply(scores).cpu().numpy())
        held_out = HeldOut(
            probabilities, self.targets, self.sample_weight, self.groups, self.reported
        )
        # A time budget may have left only one fold. Its two halves then serve as the folds.
        folds = folds if folds.any() else self.halves
        decided, losses = np.empty_like(self.targets), np.empty(len(folds))
        for fold in np.unique(folds):
            others = folds != fold
            fold_blend = problem.solve(self.weights * others[:, None])
            z = self._tuned_for_metric(fold_blend, others).apply(scores)
            decided[~others] = self._decide(z.cpu().numpy(), others)[~others]
            losses[~others] = problem.losses(z)[~others]
        return blend, held_out, self._summarize(losses, decided)

    def shares(self, blend: Blend) -> list[float]:
        """Return each member's share of the spread of the blend's scores."""
        axis = 2 if self.decision.link == "softmax" else 1
        sizes = blend.weights * self.found.scores.std(axis, correction=0).mean(1).cpu().numpy()
        return (sizes / (sizes.sum() or 1)).tolist()

    def _problem(self, scores: Tensor) -> BlendProblem:
        softmax = self.decision.link == "softmax"
        return BlendProblem(scores, self.gold, self.found.folds, softmax=softmax)

    def _tuned_for_metric(self, blend: Blend, rows: np.ndarray) -> Blend:
        """If the metric is macro-F1, raise the biases of small classes as far as that helps."""
        if self.labels.multilabel or self.settings.metric != "macro_f1" or not rows.any():
            return blend
        z = blend.apply(self.found.scores).cpu().numpy()

        def macro_f1(share: float) -> float:
            return self._metrics(self._decide(z - share * self.log_sizes, rows), rows)["macro_f1"]

        correction = max(_PRIOR_CORRECTIONS, key=macro_f1)
        return blend._replace(bias=blend.bias - correction * self.log_sizes)

    def _decide(self, z: np.ndarray, tuning: np.ndarray) -> np.ndarray:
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

        folds = self.found.folds
        in_folds = (folds == fold for fold in np.unique(folds))
        by_fold = [
            metrics(rows & self.reported if self.reported[rows].any() else rows)
            for rows in in_folds
        ]
        return HeldOutMetrics(metrics(self.reported), by_fold)

    def _metrics(self, decided: np.ndarray, rows: np.ndarray) -> dict[str, float]:
        weights = self.sample_weight[rows]
        return quick_scores(self.targets[rows], decided[rows], len(self.labels), weights)
