"""Turn rows with votes or ordered labels into a problem that the solvers already take.

Ordered labels become one binary problem for each step in the order: "is the label above step j?".
The mean of those scores says how high a text is, and a softmax over multiples of that one score
gives the classes' probabilities. The softmax's scale and biases are fitted later, out of fold.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from textclf_torch._core.labels import LabelSet
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.solvers.fits import Solution, Targets
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.training.rows import LabelledRows


class Problem(NamedTuple):
    """The features, targets and row weights that `solve` fits."""

    features: BlockMatrix
    targets: Targets
    weights: np.ndarray

    @classmethod
    def of(cls, rows: LabelledRows, features: BlockMatrix) -> "Problem":
        """Return the problem of these rows and their features.

        A row with votes is repeated for each class that got any, weighted by that class's share.
        Under a log loss, that is the cross-entropy with the shares. The features are fitted before
        this, so a text still counts once in the vocabulary and the IDF.
        """
        device = features.device
        if rows.shares is None:
            rows = as_steps(rows)
            return cls(features, Targets(rows.labels, rows.targets, device), rows.weights)
        texts, classes = map(np.ascontiguousarray, rows.shares.nonzero())
        repeated = features.take(texts, torch.from_numpy(texts).to(device))
        weights = rows.weights[texts] * rows.shares[texts, classes]
        rows = as_steps(replace(rows, targets=classes))
        return cls(repeated, Targets(rows.labels, rows.targets, device), weights)


def has_steps(labels: LabelSet) -> bool:
    """Return whether the labels are fitted as steps. Two ordered classes are just binary."""
    return labels.ordered and not labels.binary


def as_steps(rows: LabelledRows) -> LabelledRows:
    """Give ordered rows a 0/1 target for each step in the order. Return other rows unchanged."""
    if not has_steps(rows.labels):
        return rows
    steps = np.arange(len(rows.labels) - 1)
    return replace(rows, labels=LabelSet(steps, "matrix"), targets=rows.targets[:, None] > steps)


def by_class(solution: Solution, labels: LabelSet) -> Solution:
    """Turn a solution with an output for each step, if it is one, into one for each class."""
    if not has_steps(labels):
        return solution

    def spread(values: Tensor) -> Tensor:
        ranks = torch.arange(len(labels), device=values.device) - (len(labels) - 1) / 2
        return values.mean(-1, keepdim=True) * ranks

    linear, result, scores = solution
    if not linear.bias.is_meta:  # A fold's weights may have been discarded.
        linear = SparseLinear.copy_of(spread(linear.table), spread(linear.bias.detach()))
        result = replace(result, nonzero_weights=linear.count_nonzero())
    return Solution(linear, result, None if scores is None else spread(scores))
