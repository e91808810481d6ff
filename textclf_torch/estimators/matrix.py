"""`LinearClassifier`, the estimator that takes a matrix of features in place of text."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array

from textclf_torch._core.formatting import listing
from textclf_torch._core.frames import column_names
from textclf_torch._kernels.products import has_repeats
from textclf_torch.errors import InputError
from textclf_torch.estimators.base import BaseClassifier
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.settings.declaration import documented

# The largest feature value allowed. The solvers sum squares in float32, which overflows at 3e38.
MAX_VALUE = 1e15


class _WrongType(InputError, TypeError):
    """An InputError that is also a TypeError, which scikit-learn expects for a non-numeric X."""


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class LinearClassifier(BaseClassifier):
    """A linear classifier for a matrix of precomputed features: SciPy, NumPy, pandas or torch.

    If it is fitted on a DataFrame, a later DataFrame's columns are matched by name and not by
    position. `model="auto"` and `max_megabytes` work only on text, so they need `TextClassifier`.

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
        """The names of the training columns. This exists only after fitting on a DataFrame."""
        block = self._fitted().matrix_block
        if block is None or block.names is None:
            raise AttributeError("feature_names_in_ exists only after fitting on a DataFrame.")
        return np.array(block.names, object)

    def _inputs(self, X: Any, reference: Model | Inputs | None) -> Inputs:
        names = [str(name) for name in column_names(X) or ()] or None
        training = reference.matrix_block if isinstance(reference, Model) else reference
        trained_names = None if training is None else training.names
        matrix = _as_matrix(X)
        if names and trained_names and names != trained_names:
            if sorted(names) != sorted(trained_names) or len(set(names)) < len(names):
                unmatched = listing(
                    sorted(set(names) ^ set(trained_names)) or ["a repeated name"], 5
                )
                raise InputError(
                    "X must have the same column names as the training data, but the two differ "
                    f"in: {unmatched}."
                )
            positions = {name: position for position, name in enumerate(names)}
            matrix = matrix[:, [positions[name] for name in trained_names]]
        return Inputs(prepared={"matrix": matrix}, names=names)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _as_matrix(X: Any) -> sp.csr_matrix:
    """Check an array, sparse matrix, DataFrame or tensor, and convert it to float32 CSR."""
    if hasattr(X, "to_sparse_csr"):
        X = X.detach().float().cpu()
        if "strided" in str(X.layout):
            X = X.numpy()
        else:
            X = X.to_sparse_csr()
            parts = X.values().numpy(), X.col_indices().numpy(), X.crow_indices().numpy()
            X = sp.csr_matrix(parts, shape=X.shape)
    try:
        if sp.issparse(X) and X.format == "csr" and X.dtype != np.float32 and X.dtype.kind != "c":
            # Convert to float32 directly, since SciPy would first spend time sorting the indices.
            X = sp.csr_matrix((X.data.astype(np.float32), X.indices, X.indptr), shape=X.shape)
        matrix = sp.csr_matrix(check_array(X, accept_sparse="csr", dtype=np.float32))
        matrix.check_format()
    except (TypeError, ValueError) as error:
        error_type = _WrongType if isinstance(error, TypeError) else InputError
        raise error_type(
            "LinearClassifier needs X to be a matrix of finite numbers. For text, use "
            f"TextClassifier. {error}"
        ) from None
    if not matrix.has_canonical_format and has_repeats(
        matrix.indptr, matrix.indices, matrix.shape[1]
    ):
        # A row lists the same column twice. Add those values up, without changing the user's X.
        matrix = matrix.copy()
        matrix.sum_duplicates()
    if matrix.nnz and (largest := max(matrix.data.max(), -matrix.data.min())) > MAX_VALUE:
        raise InputError(
            f"X has a value of magnitude {largest:.3g}, past the limit of {MAX_VALUE:g}. Scale "
            "its columns, as scikit-learn's MaxAbsScaler does."
        )
    return matrix
