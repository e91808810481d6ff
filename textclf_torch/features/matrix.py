"""The block of a model that is given its features as a ready matrix."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch.errors import InputError
from textclf_torch.features.base import Arrays, Contributions, Inputs


def _presence(matrix: csr_matrix) -> csr_matrix:
    """Return 1 where a value is not zero. A negative one stays, for Naive Bayes to refuse."""
    return csr_matrix((np.sign(matrix.data), matrix.indices, matrix.indptr), shape=matrix.shape)


@dataclass(frozen=True)
class GivenMatrix:
    """`names` are a DataFrame's columns. With `binary`, only a value's presence counts."""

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
        return _presence(matrix) if self.binary else matrix

    def is_known(self, inputs: Inputs, block: csr_matrix) -> np.ndarray:
        return np.diff(block.indptr) > 0

    def explain(self, row: Inputs, weights: np.ndarray) -> Contributions:
        block = self.transform(row)
        shares = (weights[block.indices] * block.data).tolist()
        return Contributions(list(zip(self.term_names(block.indices), shares, strict=True)), [])

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def term_names(self, terms: np.ndarray) -> list[str]:
        return [self.names[term] if self.names else f"x{term}" for term in terms]

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return asdict(self), {}

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls(**description)
