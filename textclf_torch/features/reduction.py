"""Reduce terms by LSA or PCA. The input stays sparse, since PCA's centring becomes an offset."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

from textclf_torch.errors import InputError
from textclf_torch.settings.ngrams import NgramSettings

DEFAULT_COMPONENTS = 100
MAX_PROJECTION_VALUES = 500_000_000


class Reduction(NamedTuple):
    """X @ projection + offset, with shapes (n_terms, n_components) and (n_components,)."""

    projection: np.ndarray
    offset: np.ndarray

    def apply(self, matrix: scipy.sparse.csr_matrix) -> np.ndarray:
        return matrix @ self.projection + self.offset


def fit_reduction(matrix: scipy.sparse.csr_matrix, settings: NgramSettings) -> Reduction:
    from sklearn.decomposition import PCA, TruncatedSVD

    n_texts, n_terms = matrix.shape
    most = min(n_texts, n_terms) - 1
    k = settings.n_components or max(min(DEFAULT_COMPONENTS, most), 1)
    if k > most:
        raise InputError(
            f"{n_texts:,} texts with {n_terms:,} terms allow at most {most:,} components, not "
            f"{k:,}. Lower `n_components`, or drop `reduce`."
        )
    if k * n_terms > MAX_PROJECTION_VALUES:
        raise InputError(
            f"{k:,} components of {n_terms:,} terms exceed the limit of "
            f"{MAX_PROJECTION_VALUES:,} values. Set `min_df=2` or `max_features`."
        )
    if settings.reduce == "lsa":
        components = TruncatedSVD(k, random_state=settings.seed).fit(matrix).components_
        offset = np.zeros(k)
    else:
        pca = PCA(k, svd_solver="arpack", random_state=settings.seed).fit(matrix)
        components, offset = pca.components_, -pca.components_ @ pca.mean_
    return Reduction(np.ascontiguousarray(components.T, np.float32), offset.astype(np.float32))
