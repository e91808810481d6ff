"""Naive Bayes in closed form, as the weights and bias of a linear model, on the matrix's device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.memory import zeros
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch._kernels.threads import kernel
from textclf_torch.errors import InputError


class LabelCounts(NamedTuple):
    """Weighted sums over rows: of each term (k, d) and of rows (k,), with and without a label."""

    terms: Tensor
    other_terms: Tensor
    rows: Tensor
    other_rows: Tensor


def count_by_label(matrix: SparseRows, members: Tensor, weights: Tensor) -> LabelCounts:
    """Count terms by label. `members` is (n, k) zeros and ones; `weights` is (n, 1) or (n, k)."""
    if len(matrix.values) and matrix.values.min() < 0:
        raise InputError(
            'Naive Bayes and NBSVM need features that are never negative. Try `model="logistic"`.'
        )
    inside = members * weights
    if matrix.device.type == "cpu":
        terms = zeros(members.shape[1], matrix.n_columns, device=matrix.device)
        parts = matrix.offsets, matrix.columns, matrix.values, inside, terms
        _add_rows(*(part.numpy() for part in parts))
    else:
        terms = matrix.transposed_product(inside).T
    totals = matrix.transposed_product(weights).T
    other_terms = torch.sub(totals, terms, out=_like(terms)).relu_()
    rows = inside.sum(0).double()
    return LabelCounts(terms, other_terms, rows, (weights.sum(0) - rows).relu_())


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
            weight = inside[row, label]
            if weight != 0:
                for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                    sums[np.uint64(columns[entry])] += weight * values[entry]


def log_likelihoods(terms: Tensor, alpha: float) -> Tensor:
    """Return ln P(term | class) = ln((count + alpha) / (total + alpha d)), (k, d)."""
    smoothed = torch.add(terms, alpha, out=_like(terms))
    return smoothed.div_(smoothed.sum(1, keepdim=True)).log_()


def log_count_ratios(counts: LabelCounts, alpha: float) -> Tensor:
    """Return ln P(term | label) - ln P(term | not label), (d, k): NBSVM's feature scales."""
    ratios = log_likelihoods(counts.terms, alpha).sub_(log_likelihoods(counts.other_terms, alpha))
    return _like(ratios.T).copy_(ratios.T)


def naive_bayes(
    counts: LabelCounts, variant: str, alpha: float, *, one_vs_rest: bool
) -> tuple[Tensor, Tensor]:
    """Return (k, d) weights and (k,) biases.

    Scores are joint log-likelihoods or, one versus the rest, each label's log-odds.
    """
    weight, bias = _joint(counts, variant, alpha)
    if not one_vs_rest:
        return weight, bias
    rest = LabelCounts(counts.other_terms, counts.terms, counts.other_rows, counts.rows)
    rest_weight, rest_bias = _joint(rest, variant, alpha)
    return weight.sub_(rest_weight), bias - rest_bias


def _joint(counts: LabelCounts, variant: str, alpha: float) -> tuple[Tensor, Tensor]:
    if variant == "complement":
        return log_likelihoods(counts.other_terms, alpha).neg_(), torch.zeros_like(counts.rows)
    # The floor keeps the prior of a label with no rows finite.
    prior = (counts.rows / (counts.rows + counts.other_rows)).clamp_(min=1e-30).log_()
    if variant != "bernoulli":
        return log_likelihoods(counts.terms, alpha), prior
    rows, present = counts.rows[:, None], counts.terms.double()
    # Rounding can count a term in more rows than there are, which a small alpha would not cover.
    absent = (rows - present).relu_().add_(alpha).log_()
    bias = prior + (absent - (rows + 2 * alpha).log()).sum(1)
    return present.add_(alpha).log_().sub_(absent), bias


def _like(tensor: Tensor) -> Tensor:
    return zeros(*tensor.shape, device=tensor.device)
