"""A `BlockMatrix` of sparse and dense blocks behaves like one NumPy array."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from textclf_torch._core.device import CPU
from textclf_torch._kernels.block_matrix import BlockMatrix


@pytest.fixture(params=["s", "d", "sd", "ds", "ss", "sds", "dds"])
def pair(request):
    """Return a matrix with a sparse block for each s and a dense one for each d, and its values."""
    random = np.random.default_rng(0)
    parts = [random.normal(size=(20, 5)) * (random.random((20, 5)) < 0.3) for _ in request.param]
    blocks = [
        sp.csr_matrix(p) if k == "s" else p for k, p in zip(request.param, parts, strict=True)
    ]
    matrix = BlockMatrix.of(blocks, CPU)
    assert (0 if matrix.dense is None else matrix.dense.shape[1]) == 5 * request.param.count("d")
    return matrix, np.hstack(parts)


def assert_holds(matrix, expected):
    n_rows, n_columns = expected.shape
    np.testing.assert_allclose(matrix @ torch.eye(n_columns), expected, atol=1e-6)
    np.testing.assert_allclose(matrix.transposed_product(torch.eye(n_rows)), expected.T, atol=1e-6)


def test_products_and_norms(pair):
    matrix, values = pair
    assert_holds(matrix, values)
    assert_holds(matrix.squared(), values**2)
    np.testing.assert_allclose(matrix.squared_norms[:, 0], (values**2).sum(1), rtol=1e-5)
    matrix.expect_many_gradients()
    total = matrix.add_transposed_product(torch.ones(values.shape[1], 20), torch.eye(20))
    np.testing.assert_allclose(total, values.T + 1, atol=1e-6)


def test_rows_and_batches(pair):
    (matrix, values), order = pair, np.array([3, 19, 3, 0])
    assert_holds(matrix.take(order, torch.from_numpy(order)), values[order])
    for rows, batch in matrix.batches(3):
        assert_holds(batch, values[rows])
        used, compact = batch.compacted()
        assert_holds(compact, values[rows][:, used.numpy()])
        assert set(batch.used_columns().tolist()) == set(used.tolist())


@pytest.mark.parametrize(
    "columns", [[0], [1, 2, 4], [0, 1, 2, 3, 4], [3, 4, 5, 7], [5, 6, 7, 8, 9, 12]]
)
def test_columns(pair, columns):
    matrix, values = pair
    columns = np.unique(np.minimum(columns, values.shape[1] - 1))
    assert_holds(matrix.take_columns(columns), values[:, columns])
