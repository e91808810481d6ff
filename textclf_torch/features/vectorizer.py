"""`TextVectorizer`: texts in, a sparse matrix out. docs/features.md describes each setting."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError

from textclf_torch.errors import InputError
from textclf_torch.features import state
from textclf_torch.features.blocks import Terms, initial_terms
from textclf_torch.features.counts import Counts, stored_counts
from textclf_torch.features.fitted import Fitted, fit_counts, fit_frequencies
from textclf_torch.features.settings import Settings, check_settings
from textclf_torch.features.texts import as_texts
from textclf_torch.features.tokenizer import listed_stop_words
from textclf_torch.features.weighting import scheme_of

if TYPE_CHECKING:
    import torch


class TextVectorizer(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Word n-grams, character n-grams and named patterns, as float32 CSR with sorted columns.

    Terms are counted, pruned by frequency, weighted, selected by the labels, and reduced, in that
    order. The arguments are also the `features.*` keys of the commands.
    """

    def __init__(
        self,
        *,
        weighting: str = Settings.weighting,
        word_ngrams: tuple[int, int] | None = Settings.word_ngrams,
        char_ngrams: tuple[int, int] | None = Settings.char_ngrams,
        word_pairs: int | None = Settings.word_pairs,
        first_words: int | None = Settings.first_words,
        tokenizer: str = Settings.tokenizer,
        token_pattern: str | None = Settings.token_pattern,
        lowercase: bool = Settings.lowercase,
        straight_quotes: bool = Settings.straight_quotes,
        vocabulary: list[str] | None = Settings.vocabulary,
        stop_words: str | list[str] | None = Settings.stop_words,
        min_df: int | float = Settings.min_df,
        max_df: int | float = Settings.max_df,
        max_features: int | None = Settings.max_features,
        sublinear_tf: bool = Settings.sublinear_tf,
        idf: str | None = Settings.idf,
        norm: str | None = Settings.norm,
        patterns: dict[str, str] | None = Settings.patterns,
        n_buckets: int | None = Settings.n_buckets,
        select: str | None = Settings.select,
        select_k: int | None = Settings.select_k,
        reduce: str | None = Settings.reduce,
        n_components: int | None = Settings.n_components,
        seed: int = Settings.seed,
    ) -> None:
        self.weighting = weighting
        self.word_ngrams = word_ngrams
        self.char_ngrams = char_ngrams
        self.word_pairs = word_pairs
        self.first_words = first_words
        self.tokenizer = tokenizer
        self.token_pattern = token_pattern
        self.lowercase = lowercase
        self.straight_quotes = straight_quotes
        self.vocabulary = vocabulary
        self.stop_words = stop_words
        self.min_df = min_df
        self.max_df = max_df
        self.max_features = max_features
        self.sublinear_tf = sublinear_tf
        self.idf = idf
        self.norm = norm
        self.patterns = patterns
        self.n_buckets = n_buckets
        self.select = select
        self.select_k = select_k
        self.reduce = reduce
        self.n_components = n_components
        self.seed = seed

    def fit(self, texts: Any, y: Any = None) -> Self:
        self.fit_transform(texts, y)
        return self

    def fit_transform(self, texts: Any, y: Any = None) -> csr_matrix:
        return self.fit_counts(self.count(texts), y)

    def transform(self, texts: Any) -> csr_matrix:
        """Return the features, shape (n_texts, n_features_)."""
        return self._fitted().reduced(self.term_matrix(texts))

    def to_tensor(self, texts: Any, device: Any = None) -> "torch.Tensor":
        """Return `transform(texts)` as a torch CSR tensor, on the CPU unless a device is given."""
        import torch

        matrix = self.transform(texts)
        indptr, indices, data = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            return torch.sparse_csr_tensor(
                indptr, indices, data, matrix.shape, device=device or "cpu", check_invariants=False
            )

    @property
    def n_features_(self) -> int:
        fitted = self._fitted()
        return len(fitted.reduction.offset if fitted.reduction else fitted.idf)

    @property
    def idf_(self) -> np.ndarray:
        return self._fitted().idf

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        method = self._fitted().settings.reduce
        if method:
            return np.array([f"{method}:{i}" for i in range(self.n_features_)], object)
        return self.term_names()

    def count(self, texts: Any) -> Counts:
        """Return the unpruned counts of every term in the texts. Needs no fit, and changes none."""
        settings = self._settings()
        terms = _initial_terms(settings)
        if isinstance(settings.stop_words, list):
            terms.tokenizer.warn_of_idle_stop_words()
        terms, rows, lengths = terms.learn(as_texts(texts))
        matrix = rows.to_csr(len(terms))
        return Counts(matrix, np.arange(len(lengths)), lengths, terms, settings.counting())

    def fit_counts(self, counts: Counts, y: Any = None) -> csr_matrix:
        """Do what `fit_transform` would do on the texts behind these rows of counts."""
        settings = self._settings()
        _require_same_counting(counts, settings)
        self.fitted_, matrix = fit_counts(counts, y, settings)
        return self.fitted_.reduced(matrix)

    def transform_counts(self, counts: Counts | csr_matrix) -> csr_matrix:
        """Return `transform` of the texts behind the counts. Hashed ones may be a bare matrix."""
        fitted = self._fitted()
        if not isinstance(counts, Counts):
            counts = self.counts_from_matrix(counts)
        _require_same_counting(counts, fitted.settings)
        return fitted.reduced(fitted.weigh_counts(counts))

    def counts_from_matrix(self, matrix: csr_matrix) -> Counts:
        """Return hashed counts from their stored `Counts.matrix`, or from any rows of it."""
        settings = self._hashed_settings()
        return stored_counts(matrix, _initial_terms(settings), settings.counting())

    def fit_document_frequencies(self, df: Any, n_documents: int) -> Self:
        """Fit hashed features from the sum of `Counts.document_frequencies()` over all batches."""
        settings = self._hashed_settings()
        terms = _initial_terms(settings)
        self.fitted_ = fit_frequencies(terms, np.asarray(df), int(n_documents), settings)
        return self

    def term_matrix(self, texts: Any) -> csr_matrix:
        """Return the weighted, selected terms before any reduction, shape (n_texts, n_terms)."""
        return self._fitted().weigh_texts(as_texts(texts))

    def term_names(self, columns: Any = None) -> np.ndarray:
        """Return the names of the given columns of `term_matrix`, or of all of them."""
        terms = self._fitted().terms
        columns = np.arange(len(terms)) if columns is None else np.array(columns, np.int64).ravel()
        if ((columns < 0) | (columns >= len(terms))).any():
            raise InputError(f"Term columns run from 0 to {len(terms) - 1}.")
        return terms.names(columns)

    def term_weights(self, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (W, b) such that `term_matrix @ W.T + b` equals `transform @ weight.T + bias`."""
        reduction = self._fitted().reduction
        if reduction is None:
            return weight, bias
        return weight @ reduction.projection.T, bias + weight @ reduction.offset

    def term_spans(self, text: str) -> list[tuple[int, int, int]]:
        """Return (column of `term_matrix`, start, end) for each term found, as text[start:end]."""
        fitted = self._fitted()
        spans = fitted.terms.spans(as_texts([text])[0])
        return list(map(tuple, spans[fitted.idf[spans[:, 0]] != 0].tolist()))

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the fit as values for JSON and arrays for safetensors."""
        return state.dump(self._fitted())

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild a fitted vectorizer from `state()`. Raises InputError if either is damaged."""
        fitted = state.restore(description, arrays)
        vectorizer = cls(**asdict(fitted.settings))
        vectorizer.fitted_ = fitted
        return vectorizer

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags

    def _settings(self) -> Settings:
        settings = check_settings(**self.get_params(deep=False))
        scheme_of(settings)
        return settings

    def _hashed_settings(self) -> Settings:
        settings = self._settings()
        if not settings.n_buckets:
            raise InputError("Only hashed features line up across batches. Use features=hashed.")
        return settings

    def _fitted(self) -> Fitted:
        if not hasattr(self, "fitted_"):
            raise NotFittedError("This TextVectorizer is not fitted yet. Call fit first.")
        return self.fitted_


def _initial_terms(settings: Settings) -> Terms:
    return initial_terms(settings, listed_stop_words(settings))


def _require_same_counting(counts: Counts, settings: Settings) -> None:
    for name, value in settings.counting().items():
        if counts.settings[name] != value:
            raise InputError(f"These counts were made with another {name}. Count the texts again.")
