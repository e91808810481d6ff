"""The featurizer of a model whose input is already a feature matrix."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch.errors import InputError
from textclf_torch.features.base import Contributions, Inputs, PlainFeaturizer


@dataclass(frozen=True)
class MatrixFeaturizer(PlainFeaturizer):
    """Passes on the feature matrix that the user gave to `LinearClassifier`, checking its width.

    `names` are the column names, if the matrix was a DataFrame. With `binary`, every positive value
    becomes 1.
    """

    kind: ClassVar[str] = "matrix"
    n_features: int
    binary: bool = False
    names: list[str] | None = None

    def transform(self, inputs: Inputs) -> csr_matrix:
        matrix = inputs.prepared[self.kind]
        if matrix.shape[1] != self.n_features:
            raise InputError(
                f"X has {matrix.shape[1]} features, but LinearClassifier is expecting "
                f"{self.n_features} features as input, as in the training rows."
            )
        if not self.binary:
            return matrix
        # A negative value stays negative, so that Naive Bayes can refuse it.
        return csr_matrix((np.sign(matrix.data), matrix.indices, matrix.indptr), shape=matrix.shape)

    def is_known(self, inputs: Inputs, block: csr_matrix) -> np.ndarray:
        return np.diff(block.indptr) > 0

    def explain(self, row: Inputs, weights: np.ndarray) -> Contributions:
        block = self.transform(row)
        shares = (weights[block.indices] * block.data).tolist()
        return Contributions(list(zip(self.term_names(block.indices), shares, strict=True)), [])

    def term_names(self, terms: np.ndarray) -> list[str]:
        return [self.names[term] if self.names else f"x{term}" for term in terms]
