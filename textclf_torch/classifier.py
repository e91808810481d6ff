"""What the two estimators share: everything but how input becomes a matrix."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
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
from textclf_torch.fitting import Fitted, Oversight, Rows, fit_rows, in_fold
from textclf_torch.labels import LabelSet, label_rows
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
        for tuning thresholds in place of cross-validation on the training rows. A row of weight 0
        is left out. A fit that fails leaves the earlier one as it was.
        """
        with self._fitting():
            self._fit(
                X, y, sample_weight, validation, Oversight(None, tracker, checkpoints, self.verbose)
            )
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
        probabilities, gold = self.predict_proba(X), label_rows(y)
        _require_same_length(len(probabilities), len(gold))
        targets = self.labels_.encode(gold)
        right = self.decision_.decide(probabilities) == targets
        if self.labels_.multilabel:
            right = right.all(1)
        if self.labels_.form == "lists" and isinstance(gold, list):
            # A label that training never saw has no column, and counts as missed.
            right &= targets.sum(1) == [len(set(row)) for row in gold]
        return float(np.average(right, weights=as_sample_weight(sample_weight, len(right))))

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

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Start with nothing of an earlier fit, and bring that back if this one fails."""
        state = self.__dict__

        def forget() -> dict[str, Any]:
            return {name: state.pop(name) for name in list(state) if name.endswith("_")}

        earlier = forget()
        try:
            yield
        except BaseException:
            forget()
            state.update(earlier)
            raise

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, validation: Any, oversight: Oversight
    ) -> None:
        y = label_rows(y)
        labels = LabelSet.of(y)
        thresholding = self._check_fit(labels, validation)
        validation = self._encoded(validation, labels)
        started = time.perf_counter()
        data, targets, weights = self._weighted(self._prepare(X), labels.encode(y), sample_weight)

        if self.model == "auto":
            fitted, held_out = self._search(data, labels, targets, weights, started)
            featured, rows = started, None
            if thresholding.needs_held_out:
                rows = self._validation_rows(validation, fitted.linear.in_features)
        else:
            matrix = self._fit_features(data, targets)
            rows = self._validation_rows(validation, matrix.shape[1])
            oversight, featured = replace(oversight, validation=rows), time.perf_counter()
            fitted = fit_rows(self, labels, Rows(matrix, targets, weights), oversight)
            del matrix
            held_out = None
        if thresholding.needs_held_out:
            held_out = fitted.held_out(rows) if rows else held_out
            held_out = held_out or self._out_of_fold(data, labels, targets, weights)
        self._adopt(labels, fitted._replace(decision=thresholding.apply(fitted.decision, held_out)))
        self.seconds_ = {"features": featured - started, "fit": time.perf_counter() - featured}

    def _weighted(
        self, data: Any, targets: np.ndarray, sample_weight: Any
    ) -> tuple[Any, np.ndarray, np.ndarray]:
        """Drop the rows of weight 0, which would still shape the features, folds and thresholds."""
        _require_same_length(self._length(data), len(targets))
        weights = as_sample_weight(sample_weight, len(targets))
        if not weights.all():
            kept = np.flatnonzero(weights)
            data, targets, weights = self._take(data, kept), targets[kept], weights[kept]
            if targets.ndim == 1 and (targets == targets[0]).all():
                raise InputError(
                    "sample_weight leaves only one class. A classifier needs two or more."
                )
        if len(targets) < 2:
            raise InputError("There is only one row to train on. A classifier needs two or more.")
        return data, targets, weights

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

    def _encoded(self, validation: Any, labels: LabelSet) -> tuple[Any, np.ndarray] | None:
        """Return (X, targets), so that a fault in the labels shows before the work starts."""
        if validation is None:
            return None
        X, y = validation_pair(validation)
        if len(y):
            targets = labels.encode(y)
            if (targets if labels.multilabel else targets >= 0).any():
                return X, targets
        raise InputError("No validation row has a label of the training rows. Give some that do.")

    def _validation_rows(
        self, validation: tuple[Any, np.ndarray] | None, n_features: int
    ) -> Rows | None:
        if validation is None:
            return None
        matrix, targets = self._matrix(validation[0], n_features), validation[1]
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
            with in_fold("a fold that tunes the thresholds"):
                matrix = member._fit_features(self._take(data, train), targets[train])
            rows = Rows(matrix, targets[train], weights[train])
            member._adopt(labels, fit_rows(member, labels, rows, Oversight(verbose=self.verbose)))
            probabilities[held] = member.predict_proba(self._take(data, held))
        return HeldOut(probabilities, targets, weights)

    def _adopt(self, labels: LabelSet, fitted: Fitted) -> None:
        self.labels_, self.classes_ = labels, labels.classes
        self.linear_, self.decision_, self.result_ = fitted

    def _scores(self, X: Any) -> np.ndarray:
        self._require_fitted()
        return self.linear_.scores(self._matrix(X, self.linear_.in_features))

    def _matrix(self, X: Any, n_features: int) -> sp.csr_matrix:
        matrix = self._features(X)
        if matrix.shape[1] != n_features:
            raise InputError(
                f"X has {matrix.shape[1]} features, but {type(self).__name__} is expecting "
                f"{n_features} features as input, as in the training rows."
            )
        return matrix

    def _require_fitted(self) -> None:
        if not hasattr(self, "linear_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")


def validation_pair(validation: Any) -> tuple[Any, Any]:
    """Return (X, y), with any generator read into a list."""
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise InputError("validation must be a pair: (texts or a matrix, labels).")
    X, y = validation
    return list(X) if isinstance(X, Iterator) else X, label_rows(y)


def _require_same_length(n_rows: int, n_labels: int) -> None:
    if n_rows != n_labels:
        raise InputError(f"There are {n_rows:,} rows but {n_labels:,} labels.")
