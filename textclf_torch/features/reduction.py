"""Reduce the number of n-gram features, by dropping terms or by projecting them.

Terms are dropped by document frequency, or by their relevance to the labels. LSA or PCA can then
project the remaining terms onto a few dense components.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

from textclf_torch.errors import InputError
from textclf_torch.settings.ngrams import NgramSettings

DEFAULT_SELECT_K = 10_000

DEFAULT_COMPONENTS = 100
MAX_PROJECTION_VALUES = 500_000_000


def within_frequency_limits(
    df: np.ndarray, n_documents: int, settings: NgramSettings
) -> np.ndarray:
    """Return a mask of the terms whose document frequency `df` is within `min_df` and `max_df`.

    A limit that is an int is a number of texts, and a float is a fraction of `n_documents`.
    """
    low, high = (
        limit if isinstance(limit, int) else limit * n_documents
        for limit in (settings.min_df, settings.max_df)
    )
    return (df >= max(low, 1)) & (df <= high)


def top_k(scores: np.ndarray, candidates: np.ndarray, k: int) -> np.ndarray:
    """Return a mask of the `k` highest scores among those where the mask `candidates` is true.

    A tie goes to the lower index.
    """
    if np.count_nonzero(candidates) <= k:
        return candidates
    cut = np.sort(scores[candidates])[-k]
    keep = candidates & (scores > cut)
    keep[np.flatnonzero(candidates & (scores == cut))[: k - np.count_nonzero(keep)]] = True
    return keep


def relevance(
    matrix: scipy.sparse.csr_matrix,
    targets: np.ndarray,
    method: str,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Score how related each column is to the labels, shape (n_terms,). Higher is more related.

    `method` is "chi2" or "mutual_info". `targets` has each row's class index or, for multilabel
    data, is a 0/1 matrix of shape (rows, labels). A row whose weight is 2 counts as two rows.
    """
    if multilabel := targets.ndim == 2:
        label_rows = scipy.sparse.csr_matrix(targets.T, dtype=np.float64)
    else:
        label_rows = scipy.sparse.csr_matrix(
            (np.ones(len(targets)), (targets, np.arange(len(targets))))
        )
    weights = np.ones(matrix.shape[0]) if weights is None else weights
    label_rows.data *= weights[label_rows.indices]
    if method == "chi2":
        return _chi_squared(matrix, label_rows, weights)
    return _mutual_information(matrix, label_rows, weights, multilabel)


def _chi_squared(
    matrix: scipy.sparse.csr_matrix, label_rows: scipy.sparse.csr_matrix, weights: np.ndarray
) -> np.ndarray:
    """Return each term's chi-squared statistic, the sum over labels of (O - E)^2 / E.

    O is the term's observed total in a label's rows, and E is its expected total. Each summand is
    computed as O^2 / E - 2 O + E, so that O can stay sparse. `label_rows` holds the row weights,
    shape (labels, rows).
    """
    values = matrix.astype(np.float64)
    observed = label_rows @ values
    priors = label_rows @ np.ones(len(weights)) / weights.sum()
    totals = values.T @ weights
    inverse = np.divide(1, priors, out=np.zeros_like(priors), where=priors > 0)
    squares = observed.power(2).T @ inverse / np.where(totals > 0, totals, 1)
    return squares - 2 * (observed.T @ np.ones(len(priors))) + totals * priors.sum()


def _mutual_information(
    matrix: scipy.sparse.csr_matrix,
    label_rows: scipy.sparse.csr_matrix,
    weights: np.ndarray,
    multilabel: bool,
) -> np.ndarray:
    """Return the mutual information, in nats, between each term's presence and the label.

    For multilabel data, it is computed for each label separately and summed.
    """
    present = scipy.sparse.csr_matrix(
        (np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape
    )
    n, joint, df = weights.sum(), label_rows @ present, present.T @ weights

    def entropy(with_term: np.ndarray, size: float) -> np.ndarray:
        """Return `size` times the binary entropy of the share `with_term / size`, for each term."""
        parts = size, with_term, size - with_term
        whole, inside, outside = (x * np.log(np.maximum(x, 1e-300)) for x in parts)
        return whole - inside - outside

    term_entropy = entropy(df, n)
    scores = np.zeros(len(df)) if multilabel else term_entropy.copy()
    for label, size in enumerate(label_rows @ np.ones(len(weights))):
        row = joint[label]
        scores[row.indices] -= entropy(row.data, size)
        if multilabel:
            scores += term_entropy - entropy(df - row.toarray().ravel(), n - size)
    return scores / n


class Reduction(NamedTuple):
    """A fitted LSA or PCA, which maps a matrix of terms X to `X @ projection + offset`.

    `projection` has shape (n_terms, n_components). PCA's centring is folded into `offset`, shape
    (n_components,), so that X can stay sparse.
    """

    projection: np.ndarray
    offset: np.ndarray

    def apply(self, matrix: scipy.sparse.csr_matrix) -> np.ndarray:
        return matrix @ self.projection + self.offset


def fit_reduction(matrix: scipy.sparse.csr_matrix, settings: NgramSettings) -> Reduction:
    from sklearn.decomposition import PCA, TruncatedSVD

    n_texts, n_terms = matrix.shape
    max_components = min(n_texts, n_terms) - 1
    n_components = settings.n_components or max(min(DEFAULT_COMPONENTS, max_components), 1)
    if n_components > max_components:
        raise InputError(
            f"{n_texts:,} texts with {n_terms:,} terms can be reduced to at most "
            f"{max_components:,} components, not {n_components:,}. Lower `n_components`, or "
            "remove `reduce`."
        )
    if n_components * n_terms > MAX_PROJECTION_VALUES:
        raise InputError(
            f"Projecting {n_terms:,} terms onto {n_components:,} components needs a matrix of "
            f"more than {MAX_PROJECTION_VALUES:,} values, which is the limit. Keep fewer terms "
            "with `min_df=2` or `max_features`, or lower `n_components`."
        )
    if settings.reduce == "lsa":
        components = TruncatedSVD(n_components, random_state=settings.seed).fit(matrix).components_
        offset = np.zeros(n_components)
    else:
        pca = PCA(n_components, svd_solver="arpack", random_state=settings.seed).fit(matrix)
        components, offset = pca.components_, -pca.components_ @ pca.mean_
    return Reduction(np.ascontiguousarray(components.T, np.float32), offset.astype(np.float32))
