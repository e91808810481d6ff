"""Naive Bayes in closed form, as the weights and bias of a linear model."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from textclf_torch._kernels.threads import kernel
from textclf_torch.errors import InputError


class Tally(NamedTuple):
    """Weighted sums over rows: of each term (k, d) and of rows (k,), with and without a label."""

    terms: np.ndarray
    other_terms: np.ndarray
    rows: np.ndarray
    other_rows: np.ndarray


def tally(matrix: sp.csr_matrix, members: np.ndarray, weights: np.ndarray) -> Tally:
    """Count terms by label. `members` is (n, k) bool; `weights` is (n, 1) or (n, k)."""
    if matrix.nnz and matrix.data.min() < 0:
        raise InputError(
            'Naive Bayes and NBSVM need features that are never negative. Try `model="logistic"`.'
        )
    inside = members * weights
    terms = np.zeros((members.shape[1], matrix.shape[1]), np.float32)
    _add_rows(matrix.indptr, matrix.indices, matrix.data, inside, terms)
    totals = weights.T.astype(np.float32) @ matrix
    rows = inside.sum(0)
    other_rows = np.maximum(weights.sum(0) - rows, 0)
    return Tally(terms, np.maximum(totals - terms, 0), rows, other_rows)


@kernel
def _add_rows(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    inside: np.ndarray,
    out: np.ndarray,
) -> None:
    """out += inside.T @ X, where `inside`, (n, k), is mostly zeros."""
    for label in range(len(out)):
        sums = out[label]
        for row in range(len(inside)):
            weight = np.float32(inside[row, label])
            if weight != 0:
                for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                    sums[np.uint64(columns[entry])] += weight * values[entry]


def log_likelihoods(terms: np.ndarray, alpha: float) -> np.ndarray:
    """Return ln P(term | class) = ln((count + alpha) / (total + alpha d)), (k, d)."""
    smoothed = terms + np.float32(alpha)
    smoothed /= smoothed.sum(1, keepdims=True, dtype=np.float64).astype(np.float32)
    return np.log(smoothed, out=smoothed)


def log_count_ratios(counts: Tally, alpha: float) -> np.ndarray:
    """Return ln P(term | label) - ln P(term | not label), (k, d): NBSVM's feature scales."""
    return log_likelihoods(counts.terms, alpha) - log_likelihoods(counts.other_terms, alpha)


def naive_bayes(
    counts: Tally, variant: str, alpha: float, *, one_vs_rest: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return (k, d) weights and (k,) biases.

    Scores are joint log-likelihoods or, one versus the rest, each label's log-odds.
    """
    weight, bias = _joint(counts, variant, alpha)
    if not one_vs_rest:
        return weight, bias
    rest = Tally(counts.other_terms, counts.terms, counts.other_rows, counts.rows)
    rest_weight, rest_bias = _joint(rest, variant, alpha)
    return weight - rest_weight, bias - rest_bias


def _joint(counts: Tally, variant: str, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    if variant == "complement":
        return -log_likelihoods(counts.other_terms, alpha), np.zeros(len(counts.rows))
    # The floor keeps the prior of a label with no rows finite.
    prior = np.log(np.maximum(counts.rows / (counts.rows + counts.other_rows), 1e-30))
    if variant != "bernoulli":
        return log_likelihoods(counts.terms, alpha), prior
    rows, present = counts.rows[:, None], counts.terms.astype(np.float64)
    # Rounding can count a term in more rows than there are, which a small alpha would not cover.
    absent = np.log(np.maximum(rows - present, 0) + alpha)
    return np.log(present + alpha) - absent, prior + (absent - np.log(rows + 2 * alpha)).sum(1)
