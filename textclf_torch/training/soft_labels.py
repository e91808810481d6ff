"""Turn rows into the problem that the solvers take, which has one hard label for each row."""

from typing import NamedTuple

import numpy as np
import torch

from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.solvers.fits import Targets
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
            return cls(features, Targets(rows.labels, rows.targets, device), rows.weights)
        texts, classes = map(np.ascontiguousarray, rows.shares.nonzero())
        repeated = features.take(texts, torch.from_numpy(texts).to(device))
        weights = rows.weights[texts] * rows.shares[texts, classes]
        return cls(repeated, Targets(rows.labels, classes, device), weights)
