"""`LinearClassifier`, which takes a matrix of features, and the checks of that matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from textclf_torch._core.formatting import listing
from textclf_torch._kernels.products import has_repeats
from textclf_torch.errors import InputError
from textclf_torch.estimators.base import BaseClassifier
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.settings.declaration import documented

# The solvers sum squares in float32, whose largest value is 3e38.
MAX_VALUE = 1e15


class _WrongType(InputError, TypeError):
    """scikit-learn's tools expect a TypeError for a cell that is not a number."""


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class LinearClassifier(BaseClassifier):
    """A linear classifier for a matrix of precomputed features: SciPy, NumPy, pandas or torch.

    A DataFrame's columns are found by name. `model="auto"` and `max_megabytes` need text.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> LinearClassifier().fit([[0, 1], [1, 0]], ["a", "b"]).predict([[0, 2]]).tolist()
    ['a']
    """

    @property
    def n_features_in_(self) -> int:
        """The number of columns of the training matrix."""
        return len(self._fitted().weights)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The column names, if the model was fitted on a DataFrame."""
        block = self._fitted().matrix_block
        if block is None or (names := block.names) is None:
            raise AttributeError("The model was not fitted on named columns.")
        return np.array(names, object)

    def _inputs(self, X: Any, reference: Model | Inputs | None) -> Inputs:
        names = [str(name) for name in X.columns] if hasattr(X, "columns") else None
        training = reference.matrix_block if isinstance(reference, Model) else reference
        known = None if training is None else training.names
        matrix = _as_matrix(X)
        if names and known and names != known:
            if sorted(names) != sorted(known) or len(set(names)) < len(names):
                unmatched = listing(sorted(set(names) ^ set(known)) or ["a repeated name"], 5)
                raise InputError(f"X must have the training columns. They differ in: {unmatched}.")
            positions = {name: position for position, name in enumerate(names)}
            matrix = matrix[:, [positions[name] for name in known]]
        return Inputs(prepared={"matrix": matrix}, names=names)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _as_matrix(X: Any) -> sp.csr_matrix:
    if hasattr(X, "to_sparse_csr"):
        X = X.detach().float().cpu()
        if "strided" in str(X.layout):
            X = X.numpy()
        else:
            X = X.to_sparse_csr()
            parts = X.values(), X.col_indices(), X.crow_indices()
            X = sp.csr_matrix(tuple(part.numpy() for part in parts), shape=X.shape)
    try:
        if sp.issparse(X) and X.format == "csr" and X.dtype != np.float32 and X.dtype.kind != "c":
            # SciPy's own conversion sorts the columns first, which nothing here needs.
            X = sp.csr_matrix((X.data.astype(np.float32), X.indices, X.indptr), shape=X.shape)
        matrix = sp.csr_matrix(check_array(X, accept_sparse="csr", dtype=np.float32))
        matrix.check_format()
    except (TypeError, ValueError) as error:
        kind = _WrongType if isinstance(error, TypeError) else InputError
        raise kind(
            f"X must be a matrix of finite numbers; for text, use TextClassifier. {error}"
        ) from None
    if not matrix.has_canonical_format and has_repeats(
        matrix.indptr, matrix.indices, matrix.shape[1]
    ):
        matrix = matrix.copy()
        matrix.sum_duplicates()
    if matrix.nnz and (largest := max(matrix.data.max(), -matrix.data.min())) > MAX_VALUE:
        raise InputError(
            f"X has a value of magnitude {largest:.3g}, past the limit of {MAX_VALUE:g}. Scale "
            "its columns, as scikit-learn's MaxAbsScaler does."
        )
    return matrix
