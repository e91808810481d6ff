import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch import nn

from textclf_torch._core.device import CPU
from textclf_torch._kernels import sparse
from textclf_torch._kernels.products import take_columns
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch.errors import InputError
from textclf_torch.solvers.linear import SparseLinear

MATRIX = sp.random(30, 12, 0.1, "csr", dtype=np.float32, random_state=0)
DENSE = torch.from_numpy(MATRIX.toarray())


@pytest.mark.slow
@pytest.mark.parametrize("n_labels", [1, 5])
@pytest.mark.parametrize("form", ["rows", "transposed", "csr", "coo", "dense"])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_scores_and_gradients_equal_dense_linear(n_labels, form):
    plain, ours = nn.Linear(12, n_labels), SparseLinear(12, n_labels, CPU)
    ours.load_state_dict(plain.state_dict())
    rows = SparseRows.from_scipy(MATRIX, CPU)
    given = {"csr": DENSE.to_sparse_csr(), "coo": DENSE.to_sparse(), "dense": DENSE}.get(form, rows)
    if form == "transposed":
        assert len(rows.T) == 12
    torch.testing.assert_close(ours(given), plain(DENSE))
    ours(given).square().sum().backward()
    plain(DENSE).square().sum().backward()
    torch.testing.assert_close(ours.weight.grad, plain.weight.grad)
    torch.testing.assert_close(ours.bias.grad, plain.bias.grad)
    assert ours.weight.t().is_contiguous()


@pytest.mark.parametrize("cached", [0, sparse._CACHE_FLOATS])
def test_products_inside_and_beyond_the_cache_equal_dense_ones(cached, monkeypatch):
    monkeypatch.setattr(sparse, "_CACHE_FLOATS", cached)
    rows, draws = SparseRows.from_scipy(MATRIX, CPU), torch.Generator().manual_seed(0)
    weights, slopes = torch.randn(12, 5, generator=draws), torch.randn(30, 5, generator=draws)
    torch.testing.assert_close(rows @ weights, DENSE @ weights)
    torch.testing.assert_close(rows.T @ slopes, DENSE.T @ slopes)


def test_the_routes_a_gpu_takes_equal_scipy():
    rows, order = SparseRows.from_scipy(MATRIX, CPU), np.array([4, 29, 0, 4, 17, 3])
    assert (rows.transposed_by_sorting().to_scipy() != MATRIX.T).nnz == 0
    taken = rows.take_on_device(order)
    assert (taken.to_scipy() != MATRIX[order]).nnz == 0
    assert (taken.slice(1, 4).to_scipy() != MATRIX[order[1:4]]).nnz == 0
    edges = [0, 7, 7, 20, 30]
    batches = rows.batches_with_transposes(edges)
    for start, stop, batch in zip(edges, edges[1:], batches, strict=False):
        assert (batch.to_scipy() != MATRIX[start:stop]).nnz == 0
        assert (batch.T.to_scipy() != MATRIX[start:stop].T).nnz == 0


def test_column_subsets_equal_scipy():
    rows = SparseRows.from_scipy(MATRIX, CPU)
    assert (rows.take_columns(np.array([2, 7])).to_scipy() != MATRIX[:, [2, 7]]).nnz == 0
    assert (take_columns(MATRIX, np.array([2, 7, 11])) != MATRIX[:, [2, 7, 11]]).nnz == 0
    used, compact = rows.slice(0, 5).compacted()
    assert (compact.to_scipy() != MATRIX[:5][:, used.numpy()]).nnz == 0
    assert compact.to_scipy().nnz == MATRIX[:5].nnz


def test_too_many_weights_are_refused_before_any_are_made():
    with pytest.raises(InputError, match=r"max_features"):
        SparseLinear(50_000_000, 1000, CPU)
