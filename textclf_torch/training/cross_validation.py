"""Cross-validation, with the features fitted again in each fold."""

import statistics
import warnings
from dataclasses import dataclass, replace
from typing import Any

from textclf_torch._core.formatting import ResultTable, count_of
from textclf_torch.errors import InputError
from textclf_torch.evaluation import quick_scores
from textclf_torch.evaluation.ordinal import ORDINAL_METRICS, quick_ordinal_scores
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import check
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.training.featurizing import prepare, takes_encoder_shortcuts, without_counts
from textclf_torch.training.fit import fit
from textclf_torch.training.out_of_fold import Fold, out_of_fold, scored_splits, splits_of
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.thresholds import UnsupportedTargetWarning


@dataclass(frozen=True)
class CrossValidation(ResultTable):
    """The scores of a cross-validation.

    `folds` has a dictionary for each fold, with its number of held-out `rows`, and its `accuracy`,
    `macro_f1` and `micro_f1`. `mean` and `std` summarise one of those metrics over the folds.
    """

    folds: list[dict[str, float]]

    def mean(self, metric: str) -> float:
        return statistics.fmean(fold[metric] for fold in self.folds)

    def std(self, metric: str) -> float:
        """Return the sample standard deviation over the folds."""
        return statistics.stdev(fold[metric] for fold in self.folds)

    def to_dict(self) -> dict[str, Any]:
        metrics = [key for key in (*METRICS, *ORDINAL_METRICS) if key in self.folds[0]]
        return {
            **{metric: self.mean(metric) for metric in metrics},
            "std": {metric: self.std(metric) for metric in metrics},
            "folds": self.folds,
        }

    def records(self) -> list[dict[str, Any]]:
        return self.folds


def cross_validate(
    settings: FitSettings,
    rows: LabelledRows,
    n_folds: int,
    stratified: bool,
    seed: int,
    validation: LabelledRows | None,
) -> CrossValidation:
    """Hold out each fold in turn, fit a whole model on the other rows, and score it on that fold.

    The scores are weighted by the rows' sample weights. Every fold uses the same `validation` rows.
    """
    check(settings)
    rows = rows.without_zero_weights()
    preparing = settings
    if isinstance(settings, TextSettings) and takes_encoder_shortcuts(settings, rows):
        preparing = replace(settings, encoder=None)
    rows = replace(rows, inputs=prepare(preparing, rows.inputs, rows.labels.n_outputs))
    splits = scored_splits(rows, splits_of(rows, settings, n_folds, seed, stratified))
    if len(splits) < n_folds:
        raise InputError(
            f"The rows allow only {count_of(len(splits), 'fold')}, and not `n_folds={n_folds}`, "
            "because too few distinct groups, times or texts can be held out. Use fewer folds, or "
            "add more data."
        )

    def fit_fold(train: LabelledRows) -> Model:
        return fit(settings, train, validation)

    folds = out_of_fold(rows, splits, fit_fold, "cross-validation", settings.verbose)
    with warnings.catch_warnings():
        # A fold has fewer rows than the final model, and a missed target shows in its scores.
        warnings.simplefilter("ignore", UnsupportedTargetWarning)
        return CrossValidation(list(map(_scores, folds)))


def _scores(fold: Fold[Model]) -> dict[str, float]:
    held = fold.held
    inputs = without_counts(held.inputs) if fold.fitted.details.few_labels else held.inputs
    decided = fold.fitted.predict(inputs).given
    scores = quick_scores(held.targets, decided, len(held.labels), held.weights)
    if held.labels.ordered:
        scores |= quick_ordinal_scores(held.targets, decided, len(held.labels), held.weights)
    return {"rows": len(held), **scores}
