"""Naive Bayes in closed form, as the weights and bias of a linear model, on any device.

In the shapes, n is the number of rows, d the number of terms, and k the number of labels.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.intrinsics import Array
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch._kernels.threads import kernel
from textclf_torch._kernels.torch_resources import zeros
from textclf_torch.errors import InputError


class LabelCounts(NamedTuple):
    """The weighted counts that Naive Bayes needs.

    `terms`, (k, d), sums each term over the rows that have each label, and `rows`, (k,), counts
    those rows. `other_terms` and `other_rows` are the same for the rows that lack the label.
    """

    terms: Tensor
    other_terms: Tensor
    rows: Tensor
    other_rows: Tensor


def count_by_label(
    matrix: SparseRows, indicators: Tensor, weights: Tensor, *, presence: bool = False
) -> LabelCounts:
    """Count terms by label. `indicators` is (n, k), of 0 or 1; `weights` is (n, 1) or (n, k).

    With `presence`, every non-zero value of the matrix counts as 1.
    """
    if matrix.has_negative_values:
        raise InputError(
            'Naive Bayes and NBSVM need features that are never negative. Try `model="logistic"`.'
        )
    weighted = indicators * weights
    both = torch.cat([weighted, weights], 1)
    if matrix.device.type == "cpu":
        sums = zeros(both.shape[1], matrix.n_columns, device=matrix.device)
        _add_rows(*matrix.arrays(), presence, both.numpy(), sums.numpy())
    else:
        sums = (matrix.mapped(torch.sign) if presence else matrix).transposed_product(both).T
    terms, totals = sums.tensor_split([indicators.shape[1]])
    other_terms = torch.sub(totals, terms, out=_zeros_like(terms)).relu_()
    rows = weighted.sum(0).double()
    return LabelCounts(terms, other_terms, rows, (weights.sum(0) - rows).relu_())


@kernel
def _add_rows(
    offsets: Array, columns: Array, values: Array, presence: bool, weighted: Array, out: Array
) -> None:
    """out += weighted.T @ X, where `weighted`, (n, k), is mostly zeros."""
    for label in range(len(out)):
        sums = out[label]
        for row in range(len(weighted)):
            weight = weighted[row, label]
            if weight != 0:
                for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                    value = np.float32(values[entry] != 0) if presence else values[entry]
                    sums[np.uint64(columns[entry])] += weight * value


def log_likelihoods(terms: Tensor, alpha: float, *, in_place: bool = False) -> Tensor:
    """Return ln P(term | class) = ln((count + alpha) / (total + alpha d)), (k, d)."""
    smoothed = torch.add(terms, alpha, out=terms if in_place else _zeros_like(terms))
    return smoothed.div_(smoothed.sum(1, keepdim=True)).log_()


def log_count_ratios(counts: LabelCounts, alpha: float) -> Tensor:
    """Return ln P(term | label) - ln P(term | not label), (d, k): NBSVM's feature scales.

    To save memory, this overwrites `counts`.
    """
    ratios = log_likelihoods(counts.terms, alpha, in_place=True)
    others = log_likelihoods(counts.other_terms, alpha, in_place=True)
    ratios -= others
    return _zeros_like(ratios.T).copy_(ratios.T)


def naive_bayes(
    counts: LabelCounts, variant: str, alpha: float, *, one_vs_rest: bool
) -> tuple[Tensor, Tensor]:
    """Return the weights, (k, d), and biases, (k,), of one `variant` of Naive Bayes.

    The model's scores are joint log-likelihoods. With `one_vs_rest`, they are the log-odds of
    having each label against not having it.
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
    rows = counts.rows[:, None]
    present = counts.terms.double()
    # Rounding can make a term's count exceed the number of rows by more than a small alpha.
    absent = (rows - present).relu_().add_(alpha).log_()
    bias = prior + (absent - (rows + 2 * alpha).log()).sum(1)
    return present.add_(alpha).log_().sub_(absent), bias


def _zeros_like(tensor: Tensor) -> Tensor:
    return zeros(*tensor.shape, device=tensor.device)
