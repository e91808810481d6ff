"""Cross-validate on the labelled rows to decide how, and whether, to use the unlabelled texts.

Unlabelled texts that are mostly of one class can make a model worse. `model=auto` is protected
from that, because it weights its candidate models by their out-of-fold scores. This module gives
every other model the same protection.
"""

import math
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

# Folds are run until this many rows have been held out, and the other folds are skipped.
_FOLDS, _ENOUGH_ROWS = 5, 1000
# Some candidates are more confident than others. To compare them fairly, each one's log loss is
# taken at whichever of these temperatures suits it best.
_TEMPERATURES = np.geomspace(1 / 16, 4, 13).tolist()
# With few rows the comparison is noisy, so the first candidate is kept unless another beats it by
# this many standard errors. The value was chosen on the training rows of TREC, SST-2 and Banking77.
_MARGIN = 0.5


def best_candidate(
    rows: LabelledRows, settings: FitSettings, fit_all: Callable[[LabelledRows], Sequence[Model]]
) -> int:
    """Cross-validate several candidate models on `rows`, and return the index of the best.

    `fit_all` takes a fold's training rows, and returns one fitted model for each candidate. The
    lowest log loss wins, but the first candidate is kept unless another is clearly better.
    """
    splits = splits_of(rows, settings, min(_FOLDS, len(rows)), settings.seed)
    splits = splits[: math.ceil(_ENOUGH_ROWS / len(splits[0].held))]
    parts = []
    for fold in out_of_fold(
        rows, splits, fit_all, "testing the unlabelled texts", settings.verbose
    ):
        inputs = without_counts(fold.held.inputs)
        decision = fold.fitted[0].decision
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
