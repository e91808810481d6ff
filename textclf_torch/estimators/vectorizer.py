"""`TextVectorizer`, which offers this package's n-gram features as a scikit-learn transformer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError

from textclf_torch._core.frames import column_names
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs, as_texts
from textclf_torch.features.ngrams import featurizer as ngrams
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.settings.declaration import documented
from textclf_torch.settings.ngrams import NgramSettings, check_ngrams
from textclf_torch.training.rows import LabelledRows

if TYPE_CHECKING:
    import torch


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class TextVectorizer(NgramSettings, TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Turn texts into a sparse matrix of n-gram features, like scikit-learn's `TfidfVectorizer`.

    A term is a word n-gram, a character n-gram or a named regular expression. Terms are counted,
    pruned by frequency and weighted. Feature selection, and reduction by LSA or PCA, are optional.
    The result is a float32 CSR matrix with sorted indices.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> TextVectorizer(word_ngrams=(1, 1)).fit_transform(["not bad", "bad"]).shape
    (2, 2)
    """

    def fit(self, texts: Any, y: Any = None) -> Self:
        """Learn the vocabulary, and each term's inverse document frequency.

        Parameters
        ----------
        texts : list, array or Series of str
            The training texts.
        y : list or array, optional
            The texts' labels. They are needed only for feature selection, the `select` setting.

        Examples
        --------
        >>> TextVectorizer().fit(["not bad", "not bad at all"]).n_features_
        5
        """
        self.fit_transform(texts, y)
        return self

    def fit_transform(self, texts: Any, y: Any = None) -> csr_matrix:
        """Fit on the texts, and return their features.

        Parameters
        ----------
        texts : list, array or Series of str
            The training texts.
        y : list or array, optional
            The texts' labels. They are needed only for feature selection, the `select` setting.

        Examples
        --------
        >>> TextVectorizer().fit_transform(["not bad", "not bad at all"]).shape
        (2, 5)
        """
        return self.fit_counts(self.count(texts), y)

    def transform(self, texts: Any) -> csr_matrix:
        """Return the texts' features, as a CSR matrix of shape (n_texts, n_features_).

        Parameters
        ----------
        texts : list, array or Series of str
            The texts to convert.

        Examples
        --------
        >>> vectorizer.transform(["bad", "good"]).getnnz(1).tolist()
        [1, 0]
        """
        return _as_sparse(self._fitted().transform(Inputs(_texts_of(texts))))

    def to_tensor(self, texts: Any, device: Any = None) -> "torch.Tensor":
        """Return `transform(texts)` as a torch CSR tensor.

        Parameters
        ----------
        texts : list, array or Series of str
            The texts to convert.
        device : str or torch.device, optional
            Where to put the tensor. The default is the CPU.

        Examples
        --------
        >>> vectorizer.to_tensor(["bad"]).layout
        torch.sparse_csr
        """
        from textclf_torch._kernels.sparse import SparseRows

        return SparseRows.from_scipy(self.transform(texts), device or "cpu").tensor

    @property
    def n_features_(self) -> int:
        """The number of columns that `transform` gives."""
        return self._fitted().n_features

    @property
    def idf_(self) -> np.ndarray:
        """Each term's inverse document frequency."""
        return self._fitted().idf

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the name of each column that `transform` gives.

        Parameters
        ----------
        input_features : ignored
            This exists only because scikit-learn's pipelines pass it.

        Examples
        --------
        >>> vectorizer.get_feature_names_out().tolist()
        ['bad', 'not', 'not bad']
        """
        if method := self._fitted().settings.reduce:
            return np.array([f"{method}:{i}" for i in range(self.n_features_)], object)
        return self.term_names()

    def count(self, texts: Any) -> Counts:
        """Return the raw count of every term in each text, before any pruning or weighting.

        The vectorizer need not be fitted, and does not change. Pass the result to `fit_counts` and
        `transform_counts`, to tokenize a corpus only once for many fits.

        Parameters
        ----------
        texts : list, array or Series of str
            The texts to convert.

        Examples
        --------
        >>> TextVectorizer().count(["bad bad"]).matrix.toarray().tolist()
        [[2.0, 1.0]]
        """
        return ngrams.count(self._settings(), _texts_of(texts))

    def fit_counts(self, counts: Counts, y: Any = None) -> csr_matrix:
        """Fit on counts from `count`, and return the features that `fit_transform` would give.

        Parameters
        ----------
        counts : Counts
            The result of `count`, or some of its rows from `Counts.take`.
        y : list or array, optional
            The texts' labels. They are needed only for feature selection, the `select` setting.

        Examples
        --------
        >>> vectorizer.fit_counts(vectorizer.count(["not bad", "good"]).take([0])).shape
        (1, 3)
        """
        settings = self._settings()
        if settings.select and y is None:
            raise InputError(f"`select={settings.select!r}` needs labels. Call fit(texts, labels).")
        if settings.select:
            y = LabelledRows.of(Inputs(prepared={"ngrams": counts}), y).targets
        self.fitted_, matrix = ngrams.fit_counts(counts, y, settings)
        return _as_sparse(matrix)

    def transform_counts(self, counts: Counts) -> csr_matrix:
        """Turn counts from `count` into the features that `transform` would give for the texts.

        Parameters
        ----------
        counts : Counts
            The result of `count`, or some of its rows from `Counts.take`.

        Examples
        --------
        >>> vectorizer.transform_counts(vectorizer.count(["bad"])).shape
        (1, 3)
        """
        fitted = self._fitted()
        return _as_sparse(fitted.transform(Inputs(prepared={fitted.kind: counts})))

    def fit_document_frequencies(self, df: Any, n_documents: int) -> Self:
        """Fit hashed features from document frequencies, without keeping the texts in memory.

        Parameters
        ----------
        df : array of shape (n_terms,)
            How many texts have each hashed term. For a corpus in batches, this is the sum of
            `count(batch).document_frequencies()` over the batches.
        n_documents : int
            The number of texts in the corpus.

        Examples
        --------
        >>> hashed = TextVectorizer(n_buckets=64)
        >>> hashed.fit_document_frequencies(hashed.count(texts).document_frequencies(), 4)
        TextVectorizer(n_buckets=64)
        """
        if not self.n_buckets:
            raise InputError(
                "fit_document_frequencies needs hashed features, because only they put a term in "
                "the same column for every batch. Set `n_buckets`."
            )
        self.fitted_ = ngrams.fit_document_frequencies(
            np.asarray(df), int(n_documents), self._settings()
        )
        return self

    def term_matrix(self, texts: Any) -> csr_matrix:
        """Return the texts' features before LSA or PCA, with one column for each term.

        Without the `reduce` setting, this is the same as `transform`.

        Parameters
        ----------
        texts : list, array or Series of str
            The texts to convert.

        Examples
        --------
        >>> vectorizer.term_matrix(["bad"]).toarray().tolist()
        [[1.0, 0.0, 0.0]]
        """
        return self._fitted().term_matrix(Inputs(_texts_of(texts)))

    def term_names(self, columns: Any = None) -> np.ndarray:
        """Return the term that each column of `term_matrix` stands for.

        Parameters
        ----------
        columns : array of int, optional
            The indices of the columns to name. By default all columns are named.

        Examples
        --------
        >>> vectorizer.term_names([2]).tolist()
        ['not bad']
        """
        terms = self._fitted().terms
        columns = np.arange(len(terms)) if columns is None else np.array(columns, np.int64).ravel()
        if ((columns < 0) | (columns >= len(terms))).any():
            raise InputError(
                f"The vectorizer has {len(terms):,} terms, so each index in the argument `columns` "
                f"must be from 0 to {len(terms) - 1}."
            )
        return terms.names(columns)

    def term_weights(self, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert a linear model over LSA or PCA components into the same model over terms.

        The result is (W, b) such that `term_matrix(texts) @ W.T + b` equals
        `transform(texts) @ weight.T + bias`. Without `reduce`, the arguments are returned as given.

        Parameters
        ----------
        weight : array of shape (n_labels, n_features_)
            The model's weights, such as a classifier's `coef_`.
        bias : array of shape (n_labels,)
            The model's biases, such as a classifier's `intercept_`.

        Examples
        --------
        >>> weights, bias = model.vectorizer_.term_weights(model.coef_, model.intercept_)
        """
        reduction = self._fitted().reduction
        if reduction is None:
            return weight, bias
        return weight @ reduction.projection.T, bias + weight @ reduction.offset

    def term_spans(self, text: str) -> list[tuple[int, int, int]]:
        """Find where each known term occurs in a text, as a list of (column, start, end).

        `text[start:end]` is an occurrence of the term in that column of `term_matrix`.

        Parameters
        ----------
        text : str
            The text to search.

        Examples
        --------
        >>> vectorizer.term_spans("so bad")
        [(0, 3, 6)]
        """
        return self._fitted().spans(as_texts([text])[0])

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return all that the vectorizer has learnt, in a form that `from_state` can restore.

        The result is a dictionary to save as JSON, and a dictionary of arrays to save with
        safetensors.

        Examples
        --------
        >>> description, arrays = vectorizer.state()
        """
        return self._fitted().state()

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild a fitted vectorizer from `state`. Raises InputError if the state is damaged.

        Parameters
        ----------
        description : dict
            The first result of `state`, with the settings.
        arrays : dict of arrays
            The second result of `state`, with the vocabulary and the IDF.

        Examples
        --------
        >>> TextVectorizer.from_state(*vectorizer.state()).n_features_
        3
        """
        return cls.of(ngrams.NgramFeaturizer.from_state(description, arrays))

    @classmethod
    def of(cls, featurizer: ngrams.NgramFeaturizer) -> Self:
        """Return a fitted vectorizer that uses a `Model`'s fitted n-gram featurizer."""
        vectorizer = cls(**vars(featurizer.settings))
        vectorizer.fitted_ = featurizer
        return vectorizer

    def set_output(self, *, transform: str | None = None) -> Self:
        """Accept scikit-learn's default output, which is the only one that a sparse matrix has.

        Parameters
        ----------
        transform : {"default"}, optional
            "pandas" and "polars" are refused, since a DataFrame cannot hold the sparse result.

        Examples
        --------
        >>> TextVectorizer().set_output(transform="default")
        TextVectorizer()
        """
        if transform not in (None, "default"):
            raise InputError(
                f"TextVectorizer gives a sparse matrix, which a {transform} DataFrame cannot hold. "
                'Use set_output(transform="default").'
            )
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = replace(tags.input_tags, string=True, two_d_array=False)
        return tags

    def _settings(self) -> NgramSettings:
        return check_ngrams(**self.get_params(deep=False))

    def _fitted(self) -> ngrams.NgramFeaturizer:
        if not hasattr(self, "fitted_"):
            raise NotFittedError("This TextVectorizer is not fitted yet. Call fit first.")
        return self.fitted_


def _texts_of(texts: Any) -> list[str]:
    """Convert a column of texts, or a table with one column, as a `ColumnTransformer` passes it."""
    if tuple(getattr(texts, "shape", ()))[1:] == (1,):
        names = column_names(texts)
        texts = texts[names[0]] if names else texts[:, 0]
    return as_texts(texts)


def _as_sparse(features: csr_matrix | np.ndarray) -> csr_matrix:
    return csr_matrix(features) if isinstance(features, np.ndarray) else features
