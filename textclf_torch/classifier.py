"""What the two estimators share: everything but how input becomes a matrix."""

import time
from abc import ABC, abstractmethod
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from textclf_torch import storage
from textclf_torch.data import folds
from textclf_torch.errors import InputError
from textclf_torch.fitting import Fitted, Oversight, Rows, fit_rows
from textclf_torch.labels import LabelSet
from textclf_torch.models.thresholds import HeldOut, Thresholding
from textclf_torch.objective.losses import trained_model
from textclf_torch.objective.weights import as_sample_weight
from textclf_torch.settings import Settings
from textclf_torch.training.checkpoints import Checkpoints
from textclf_torch.training.tracking import Tracker

_THRESHOLD_FOLDS = 3


class Classifier(Settings, ClassifierMixin, BaseEstimator, ABC):
    """After `fit`: `classes_`, `linear_` (the `nn.Linear`), `decision_` and `result_`."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        validation: tuple[Any, Any] | None = None,
        *,
        tracker: Tracker | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> Self:
        """Fit to labels, lists of labels, or a 0/1 matrix.

        `validation` is (X, y). It is scored at every step, decides early stopping, and serves
        for tuning thresholds in place of cross-validation on the training rows.
        """
        labels = LabelSet.of(y)
        thresholding = self._check_fit(labels, validation)
        started = time.perf_counter()
        data, targets = self._prepare(X), labels.encode(y)
        _require_same_length(self._length(data), len(targets))
        weights = as_sample_weight(sample_weight, len(targets))
        oversight = Oversight(None, tracker, checkpoints, self.verbose)

        if self.model == "auto":
            fitted, held_out = self._search(data, labels, targets, weights, started)
            featured = started
        else:
            matrix = self._fit_features(data, targets)
            oversight = replace(oversight, validation=self._validation_rows(validation, labels))
            featured = time.perf_counter()
            fitted = fit_rows(self, labels, Rows(matrix, targets, weights), oversight)
            del matrix
            held_out = None
        if thresholding.needs_held_out:
            rows = oversight.validation or self._validation_rows(validation, labels)
            held_out = fitted.held_out(rows) if rows else held_out
            held_out = held_out or self._out_of_fold(data, labels, targets, weights)
        self._adopt(labels, fitted._replace(decision=thresholding.apply(fitted.decision, held_out)))
        self.seconds_ = {"features": featured - started, "fit": time.perf_counter() - featured}
        return self

    def check(self) -> None:
        trained_model(self.model)
        super().check()

    def decision_function(self, X: Any) -> np.ndarray:
        """Return scores: (n,) for the second class of a binary task, else (n, labels)."""
        scores = self._scores(X)
        return scores[:, 0] if self.decision_.link == "binary" else scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (n, labels) probabilities, in the order of `classes_`."""
        scores = self._scores(X)
        return self.decision_.probabilities(scores)

    def predict(self, X: Any) -> Any:
        """Return labels, of the type and in the form that `fit` was given."""
        probabilities = self.predict_proba(X)
        return self.labels_.decode(self.decision_.decide(probabilities))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return accuracy; for a multilabel task, the share of rows with every label right."""
        predicted = self.predict(X)
        if self.labels_.form == "lists":
            right = [set(given) == set(gold) for given, gold in zip(predicted, y, strict=True)]
            return float(np.average(right, weights=sample_weight))
        return float(super().score(X, y, sample_weight))

    def save(self, folder: str | Path) -> None:
        """Write the model to a folder, whole or not at all. `textclf_torch.load` reads it."""
        self._require_fitted()
        settings = {field.name: getattr(self, field.name) for field in fields(Settings)}
        fitted = Fitted(self.linear_, self.decision_, self.result_)
        vectorizer = getattr(self, "vectorizer_", None)
        storage.save(Path(folder), storage.Saved(settings, self.labels_, fitted, vectorizer))

    @property
    def coef_(self) -> np.ndarray:
        """The weights, (labels, features); one row for a binary task."""
        return self.linear_.weight.detach().cpu().numpy()

    @property
    def intercept_(self) -> np.ndarray:
        return self.linear_.bias.detach().cpu().numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @abstractmethod
    def _prepare(self, X: Any) -> Any:
        """Check training input, and do the work that all folds can share."""

    @abstractmethod
    def _length(self, data: Any) -> int: ...

    @abstractmethod
    def _take(self, data: Any, rows: np.ndarray) -> Any: ...

    @abstractmethod
    def _fit_features(self, data: Any, targets: np.ndarray) -> sp.csr_matrix: ...

    @abstractmethod
    def _features(self, X: Any) -> sp.csr_matrix: ...

    def _search(
        self,
        data: Any,
        labels: LabelSet,
        targets: np.ndarray,
        weights: np.ndarray,
        started: float,
    ) -> tuple[Fitted, HeldOut | None]:
        raise InputError("model=auto chooses features from text. Use TextClassifier.")

    def _check_fit(self, labels: LabelSet, validation: Any) -> Thresholding:
        self.check()
        if self.patience is not None and validation is None:
            raise InputError("trainer.patience needs validation rows to judge by. Give some.")
        return Thresholding(self, labels)

    def _validation_rows(self, validation: Any, labels: LabelSet) -> Rows | None:
        if validation is None:
            return None
        matrix, targets = self._features(validation[0]), labels.encode(validation[1])
        _require_same_length(matrix.shape[0], len(targets))
        return Rows(matrix, targets, np.ones(len(targets)))

    def _out_of_fold(
        self, data: Any, labels: LabelSet, targets: np.ndarray, weights: np.ndarray
    ) -> HeldOut:
        probabilities = np.zeros((len(targets), len(labels)))
        member = type(self)(**self.get_params(deep=False))
        # A threshold needs the scores to a digit or two.
        member.tolerance = max(self.tolerance, 1e-3)
        for train, held in folds(targets, min(_THRESHOLD_FOLDS, len(targets)), self.seed):
            matrix = member._fit_features(self._take(data, train), targets[train])
            rows = Rows(matrix, targets[train], weights[train])
            member._adopt(labels, fit_rows(member, labels, rows, Oversight(verbose=self.verbose)))
            probabilities[held] = member.predict_proba(self._take(data, held))
        return HeldOut(probabilities, targets)

    def _adopt(self, labels: LabelSet, fitted: Fitted) -> None:
        self.labels_, self.classes_ = labels, labels.classes
        self.linear_, self.decision_, self.result_ = fitted

    def _scores(self, X: Any) -> np.ndarray:
        self._require_fitted()
        matrix = self._features(X)
        if matrix.shape[1] != self.linear_.in_features:
            raise InputError(
                f"X has {matrix.shape[1]} features, but the model was fitted on "
                f"{self.linear_.in_features}."
            )
        return self.linear_.scores(matrix)

    def _require_fitted(self) -> None:
        if not hasattr(self, "linear_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")


def _require_same_length(n_rows: int, n_labels: int) -> None:
    if n_rows != n_labels:
        raise InputError(f"There are {n_rows:,} rows but {n_labels:,} labels.")
