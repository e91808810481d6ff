"""Decide which terms to keep: by frequency, and by what they say about the labels."""

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch.settings.ngrams import NgramSettings

DEFAULT_SELECT_K = 10_000


def within_frequency_limits(
    df: np.ndarray, n_documents: int, settings: NgramSettings
) -> np.ndarray:
    """Return a mask. A whole-number limit is a number of texts, and a float a share of them."""
    low, high = (
        limit if isinstance(limit, int) else limit * n_documents
        for limit in (settings.min_df, settings.max_df)
    )
    return (df >= max(low, 1)) & (df <= high)


def best(scores: np.ndarray, candidates: np.ndarray, k: int) -> np.ndarray:
    """Return a mask of the k candidates that score highest. Of equal ones, the first are kept."""
    if np.count_nonzero(candidates) <= k:
        return candidates
    cut = np.sort(scores[candidates])[-k]
    keep = candidates & (scores > cut)
    keep[np.flatnonzero(candidates & (scores == cut))[: k - np.count_nonzero(keep)]] = True
    return keep


def relevance(
    matrix: csr_matrix, targets: np.ndarray, method: str, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return how much each column says about the targets, shape (n_terms,).

    The targets are as `LabelSet.encode` gives them. A row of weight 2 counts as two rows.
    """
    if multilabel := targets.ndim == 2:
        members = csr_matrix(targets.T, dtype=np.float64)
    else:
        members = csr_matrix((np.ones(len(targets)), (targets, np.arange(len(targets)))))
    weights = np.ones(matrix.shape[0]) if weights is None else weights
    members.data *= weights[members.indices]
    if method == "chi2":
        return _chi_squared(matrix, members, weights)
    return _mutual_information(matrix, members, weights, multilabel)


def _chi_squared(matrix: csr_matrix, members: csr_matrix, weights: np.ndarray) -> np.ndarray:
    """Return the sum over labels of (O - E)^2 / E, expanded so that O stays sparse."""
    values = matrix.astype(np.float64)
    observed = members @ values
    priors = members @ np.ones(len(weights)) / weights.sum()
    totals = values.T @ weights
    inverse = np.divide(1, priors, out=np.zeros_like(priors), where=priors > 0)
    squares = observed.power(2).T @ inverse / np.where(totals > 0, totals, 1)
    return squares - 2 * (observed.T @ np.ones(len(priors))) + totals * priors.sum()


def _mutual_information(
    matrix: csr_matrix, members: csr_matrix, weights: np.ndarray, multilabel: bool
) -> np.ndarray:
    """Return I(term is present; label) in nats. With several labels a row, their sum."""
    present = csr_matrix((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)
    n, joint, df = weights.sum(), members @ present, present.T @ weights

    def entropy(with_term: np.ndarray, size: float) -> np.ndarray:
        """Return size times the entropy of a term's presence among rows of that total weight."""
        parts = size, with_term, size - with_term
        whole, inside, outside = (x * np.log(np.maximum(x, 1e-300)) for x in parts)
        return whole - inside - outside

    term_entropy = entropy(df, n)
    scores = np.zeros(len(df)) if multilabel else term_entropy.copy()
    for label, size in enumerate(members @ np.ones(len(weights))):
        row = joint[label]
        scores[row.indices] -= entropy(row.data, size)
        if multilabel:
            scores += term_entropy - entropy(df - row.toarray().ravel(), n - size)
    return scores / n
