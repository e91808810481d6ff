"""`TextClassifier`, `LinearClassifier` and `load`. docs/configuration.md explains the arguments."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
import torch
from sklearn.base import clone
from sklearn.utils import check_array

from textclf_torch import storage
from textclf_torch.auto import Search, features_for, without_unused
from textclf_torch.classifier import Classifier
from textclf_torch.device import resolve_device
from textclf_torch.errors import InputError
from textclf_torch.features import Counts, TextVectorizer, as_texts
from textclf_torch.fitting import Fitted, Oversight
from textclf_torch.labels import LabelSet
from textclf_torch.models.naive_bayes import PRESENCE_VARIANTS, presence
from textclf_torch.models.thresholds import HeldOut
from textclf_torch.phrasing import warn
from textclf_torch.settings import DEFAULT_BUCKETS, Settings
from textclf_torch.sparse import SparseRows
from textclf_torch.streaming import Shard
from textclf_torch.training.checkpoints import Checkpoints
from textclf_torch.training.tracking import Tracker


@dataclass(kw_only=True, eq=False, repr=False)
class LinearClassifier(Classifier):
    """A linear classifier for a ready matrix: SciPy, NumPy or torch, sparse or dense."""

    def _prepare(self, X: Any) -> sp.csr_matrix:
        return self._features(X)

    def _length(self, data: sp.csr_matrix) -> int:
        return int(data.shape[0])

    def _take(self, data: sp.csr_matrix, rows: np.ndarray) -> sp.csr_matrix:
        return data[rows]

    def _fit_features(self, data: sp.csr_matrix, targets: np.ndarray) -> sp.csr_matrix:
        return data

    def _features(self, X: Any) -> sp.csr_matrix:
        if isinstance(X, torch.Tensor):
            X = X.detach().float().cpu()
            X = X.numpy() if X.layout == torch.strided else SparseRows.from_tensor(X).to_scipy()
        elif sp.issparse(X) and X.format == "csr" and X.dtype != np.float32:
            # SciPy's own conversion sorts the columns first, which nothing here needs.
            X = sp.csr_matrix((X.data.astype(np.float32), X.indices, X.indptr), shape=X.shape)
        try:
            matrix = sp.csr_matrix(check_array(X, accept_sparse="csr", dtype=np.float32))
            matrix.check_format()
        except (TypeError, ValueError) as error:
            raise InputError(
                f"X must be a matrix of finite numbers; for text, use TextClassifier. {error}"
            ) from None
        return presence(matrix) if self.variant in PRESENCE_VARIANTS else matrix

    @property
    def n_features_in_(self) -> int:
        return self.linear_.in_features

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class TextClassifier(Classifier):
    """A linear classifier for raw text. After `fit`, `vectorizer_` holds the fitted features.

    With `features=None` it uses those that suit the model: TF-IDF of words and bigrams, counts
    for Naive Bayes, and a choice of its own for `auto`.
    """

    features: TextVectorizer | None = None

    def count(self, texts: Any) -> Counts:
        """Count terms once. `fit` and `predict` take any rows of the result in place of texts."""
        texts = as_texts(texts)
        if self.model == "auto" and self.features is None:
            return features_for(texts).count(texts)
        return self._vectorizer().count(texts)

    def fit_stream(
        self,
        batches: Iterable[tuple[Any, Any]],
        validation: tuple[Any, Any] | None = None,
        *,
        scratch: Path | None = None,
        tracker: Tracker | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> Self:
        """Fit hashed features and a model in one pass over batches of (texts, labels).

        The counts are kept in the folder `scratch`, so that memory does not grow with the corpus,
        or in memory if there is none. In a `torch.distributed` group, every rank calls this with
        its own share of the rows, and all end with the same model. Afterwards `support_` holds
        each label's number of rows, and `n_rows_` the number of rows.
        """
        self.check()
        self.check_streamable()
        started = time.perf_counter()
        hashed = TextVectorizer(n_buckets=DEFAULT_BUCKETS)
        vectorizer = hashed if self.features is None else self._vectorizer()
        with self._fitting(), Shard(vectorizer, scratch) as shard:
            shard.read(batches)
            labels = shard.labels
            thresholding = self._check_fit(labels, validation)
            if thresholding.has_target and validation is None:
                raise InputError("A target precision or recall on a stream needs validation rows.")
            self.vectorizer_, self.support_, self.n_rows_ = vectorizer, shard.support, shard.n_rows
            rows = self._validation_rows(self._encoded(validation, labels), vectorizer.n_features_)
            featured = time.perf_counter()
            fitted = shard.fit(self, Oversight(rows, tracker, checkpoints, self.verbose))
            held_out = fitted.held_out(rows) if rows else None
            decision = thresholding.apply(fitted.decision, held_out)
        self._adopt(labels, fitted._replace(decision=decision))
        self.seconds_ = {"features": featured - started, "fit": time.perf_counter() - featured}
        return self

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn; `features__min_df` and the like also work while features is None."""
        nested = any(name.startswith("features__") for name in params)
        if nested and params.get("features", self.features) is None:
            params["features"] = TextVectorizer(
                **_default_features(params.get("model", self.model))
            )
        return super().set_params(**params)  # type: ignore[no-any-return]

    def _vectorizer(self) -> TextVectorizer:
        """Return an unfitted copy of the features, as this model needs them."""
        if self.features is None:
            vectorizer = TextVectorizer(**_default_features(self.model))
        elif isinstance(self.features, TextVectorizer):
            vectorizer = clone(self.features)
        else:
            raise InputError("features must be a TextVectorizer, or None.")
        self.check_features(vectorizer.weighting, vectorizer.reduce)
        if self.variant in PRESENCE_VARIANTS:
            vectorizer.weighting = "binary"
        return vectorizer

    def _prepare(self, X: Any) -> Counts:
        if isinstance(X, Counts):
            return X
        texts = as_texts(X)
        if 2 * (n_empty := texts.count("")) > len(texts):
            warn(f"{n_empty:,} of the {len(texts):,} texts are empty or missing. Check the column.")
        return self.count(texts)

    def _length(self, data: Counts) -> int:
        return len(data)

    def _take(self, data: Counts, rows: np.ndarray) -> Counts:
        return data.take(rows)

    def _fit_features(self, data: Counts, targets: np.ndarray) -> sp.csr_matrix:
        vectorizer = self._vectorizer()
        matrix = vectorizer.fit_counts(data, targets)
        self.vectorizer_ = vectorizer
        return matrix

    def _features(self, X: Any) -> sp.csr_matrix:
        if isinstance(X, Counts):
            searched = self.model == "auto" and self.features is None
            counts = without_unused(X, self.vectorizer_) if searched else X
            return self.vectorizer_.transform_counts(counts)
        return self.vectorizer_.transform(X)

    def _search(
        self,
        data: Counts,
        labels: LabelSet,
        targets: np.ndarray,
        weights: np.ndarray,
        started: float,
    ) -> tuple[Fitted, HeldOut | None]:
        given = None if self.features is None else self._vectorizer()
        found = Search(self, labels, targets, weights, started).run(data, given)
        self.vectorizer_, self.search_ = found.vectorizer, found.report
        return found.fitted, found.held_out

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(tags.input_tags, string=True, two_d_array=False)
        return tags


def _default_features(model: str) -> dict[str, Any]:
    return {"weighting": "counts"} if model == "naive_bayes" else {}


def load(folder: str | Path, device: str = "cpu") -> Any:
    """Return the `TextClassifier` or `LinearClassifier` in a model's folder, or in a run's."""
    Settings(device=device).check()
    saved = storage.load(Path(folder), resolve_device(device))
    settings: dict[str, Any] = saved.settings | {"verbose": False}
    model: Classifier
    if saved.vectorizer is None:
        model = LinearClassifier(**settings)
    else:
        given = settings["model"] != "auto"
        features = clone(saved.vectorizer) if given else None
        model = TextClassifier(**settings, features=features)
        model.vectorizer_ = saved.vectorizer
    model._adopt(saved.labels, saved.fitted)
    return model
