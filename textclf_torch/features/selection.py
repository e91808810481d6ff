"""Decide which terms to keep: by frequency, and by their relevance to the labels."""

from __future__ import annotations

import numpy as np
import scipy

from textclf_torch.settings.ngrams import NgramSettings

DEFAULT_SELECT_K = 10_000


def within_frequency_limits(
    df: np.ndarray, n_documents: int, settings: NgramSettings
) -> np.ndarray:
    """Return a mask of terms. An int limit is a number of texts, and a float is a fraction."""
    low, high = (
        limit if isinstance(limit, int) else limit * n_documents
        for limit in (settings.min_df, settings.max_df)
    )
    return (df >= max(low, 1)) & (df <= high)


def top_k(scores: np.ndarray, candidates: np.ndarray, k: int) -> np.ndarray:
    """Return a mask of the k candidates that score highest. Earlier candidates win ties."""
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
    """Score each column by chi-squared or mutual information with the targets, (n_terms,).

    The targets come from `LabelSet.encode`. A row of weight 2 counts as two rows.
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
    """Return the sum over labels of (O - E)^2 / E, expanded so that O stays sparse."""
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
    """Return I(term is present; label) in nats. For multilabel data, sum it over labels."""
    present = scipy.sparse.csr_matrix(
        (np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape
    )
    n, joint, df = weights.sum(), label_rows @ present, present.T @ weights

    def entropy(with_term: np.ndarray, size: float) -> np.ndarray:
        """Return size times the entropy of a term's presence among rows of that total weight."""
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
