"""Let held-out rows decide how a model uses the unlabelled texts, and whether it does at all.

Texts that are mostly of one class can teach a model less than nothing. `model=auto` is safe from
that because it weighs its members out of fold. This gives any other model the same protection.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from textclf_torch._core.labels import indicator
from textclf_torch.model.decision import Decision
from textclf_torch.model.model import Model
from textclf_torch.settings.fit import FitSettings
from textclf_torch.training.featurizing import without_counts
from textclf_torch.training.out_of_fold import class_was_seen, out_of_fold, splits_of
from textclf_torch.training.rows import LabelledRows

_FOLDS, _ENOUGH_ROWS = 5, 1000
# Candidates differ in how sure they are, so each is judged at the best of these temperatures.
_TEMPERATURES = np.geomspace(1 / 16, 4, 13).tolist()
# A few rows judge noisily, so the first candidate is kept unless another beats it by this many
# standard errors. It was chosen on the training rows of TREC, SST-2 and Banking77.
_MARGIN = 0.5


def best_candidate(
    rows: LabelledRows, settings: FitSettings, fit_all: Callable[[LabelledRows], Sequence[Model]]
) -> int:
    """Return the index of the candidate that has the lowest log loss on held-out `rows`.

    `fit_all` fits every candidate on a fold's training rows. The first wins a close call.
    """
    splits = splits_of(rows, settings, min(_FOLDS, len(rows)), settings.seed)
    splits = splits[: -(-_ENOUGH_ROWS // len(splits[0].held))]
    parts = []
    for fold in out_of_fold(rows, splits, fit_all, "judging unlabelled texts", settings.verbose):
        inputs, decision = without_counts(fold.held.inputs), fold.fitted[0].decision
        parts.append([model.scores(inputs) for model in fold.fitted])
    held = np.concatenate([split.held for split in splits])
    weights = rows.weights[held] * class_was_seen(rows, splits)
    gold = indicator(rows.targets[held], len(rows.labels))
    by_candidate = map(np.concatenate, zip(*parts, strict=True))
    losses = np.array([_row_losses(decision, scores, gold, weights) for scores in by_candidate])
    gaps = weights * (losses - losses[0])
    return int(np.argmin(gaps.sum(1) + _MARGIN * gaps.std(1) * len(held) ** 0.5))


def _row_losses(
    decision: Decision, scores: np.ndarray, gold: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return each row's log loss, at the temperature that gives the lowest total."""

    def losses(temperature: float) -> np.ndarray:
        probabilities = replace(decision, temperature=temperature).probabilities(scores)
        if decision.link == "multilabel":
            return -np.log(np.where(gold, probabilities, 1 - probabilities).clip(1e-15)).sum(1)
        return -np.log(probabilities[gold].clip(1e-15))

    return min(map(losses, _TEMPERATURES), key=lambda by_row: by_row @ weights)
