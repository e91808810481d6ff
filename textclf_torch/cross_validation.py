"""Cross-validation on raw text, with the features fitted again in each fold."""

import statistics
from dataclasses import dataclass
from typing import Any

from sklearn.base import clone
from tqdm import tqdm

from textclf_torch.classifier import validation_pair
from textclf_torch.data import folds
from textclf_torch.errors import InputError
from textclf_torch.estimator import TextClassifier
from textclf_torch.evaluation import METRICS, quick_scores
from textclf_torch.features import Counts
from textclf_torch.fitting import in_fold
from textclf_torch.labels import LabelSet, label_rows


@dataclass(frozen=True)
class CrossValidation:
    """Each fold's number of held-out rows, accuracy, macro_f1 and micro_f1."""

    folds: list[dict[str, float]]

    def mean(self, metric: str) -> float:
        return statistics.fmean(fold[metric] for fold in self.folds)

    def std(self, metric: str) -> float:
        """Return the sample standard deviation over the folds."""
        return statistics.stdev(fold[metric] for fold in self.folds)

    def to_dict(self) -> dict[str, Any]:
        return {
            **{metric: self.mean(metric) for metric in METRICS},
            "std": {metric: self.std(metric) for metric in METRICS},
            "folds": self.folds,
        }


def cross_validate(
    model: TextClassifier,
    texts: Any,
    labels: Any,
    n_folds: int = 5,
    *,
    stratified: bool = True,
    seed: int = 0,
    validation: tuple[Any, Any] | None = None,
) -> CrossValidation:
    """Fit a copy of `model` without each fold in turn, and score it on that fold.

    The texts are counted once, or may be `model.count(texts)` already. Vocabulary, IDF, selection
    and reduction see only a fold's training rows. Every fit gets `validation`, to stop early by.
    """
    counts = texts if isinstance(texts, Counts) else model.count(texts)
    labels = label_rows(labels)
    validation = None if validation is None else validation_pair(validation)
    label_set = LabelSet.of(labels)
    targets = label_set.encode(labels)
    if len(counts) != len(targets):
        raise InputError(f"Give a label for each of the {len(counts):,} texts.")
    splits = folds(targets, n_folds, seed, stratified)
    scores: list[dict[str, float]] = []
    for train, held in tqdm(splits, "folds", leave=False, disable=None if model.verbose else True):
        with in_fold(f"cross-validation fold {len(scores) + 1}"):
            member = clone(model).fit(
                counts.take(train), label_set.decode(targets[train]), validation=validation
            )
        predicted = label_set.encode(member.predict(counts.take(held)))
        scores.append({"rows": len(held), **quick_scores(targets[held], predicted, len(label_set))})
    return CrossValidation(scores)
