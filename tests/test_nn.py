import numpy as np
import pytest
import torch

from textclf_torch.errors import InputError
from textclf_torch.nn import SparseBatches, SparseLayer


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("width", [1, 5])
def test_the_layer_and_its_gradients_equal_nn_linear(problem, sparse, width):
    X = problem()[0][:6]
    layer, plain = SparseLayer(40, width, sparse=sparse), torch.nn.Linear(40, width)
    plain.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    dense = torch.from_numpy(X.toarray()).float()
    for rows in X, dense, next(iter(SparseBatches(X, range(6), shuffle=False)))[0]:
        torch.testing.assert_close(layer(rows), plain(dense))
        layer(rows).sin().sum().backward()
        plain(dense).sin().sum().backward()
    assert layer.weight.grad.is_sparse == sparse
    torch.testing.assert_close(layer.weight.grad.to_dense(), plain.weight.grad.T)
    torch.testing.assert_close(layer.bias.grad, plain.bias.grad)


def test_a_batch_with_no_known_term_gets_the_bias(problem):
    layer = SparseLayer(40, 3, sparse=True)
    (scores := layer(np.zeros((2, 40)))).sum().backward()
    assert torch.equal(scores[1], layer.bias) and not layer.weight.grad.to_dense().any()


def test_each_epoch_has_every_row_once_in_a_new_seeded_order(problem):
    X, _ = problem()

    def order(batches):
        rows_seen = []
        for rows, targets in batches:
            expected = X[targets.numpy()].toarray()
            np.testing.assert_allclose(rows.to_scipy().toarray(), expected, 1e-6)
            rows_seen += targets.tolist()
        return rows_seen

    batches = SparseBatches(X, range(300), 128, seed=1)
    first, second = order(batches), order(batches)
    assert len(batches) == 3 and sorted(first) == sorted(second) == list(range(300))
    assert second != first == order(SparseBatches(X, range(300), 128, seed=1))


def test_mismatches_are_refused(problem):
    X, y = problem()
    with pytest.raises(InputError, match=r"300.*299"):
        SparseBatches(X, y[1:])
    with pytest.raises(InputError, match=r"`targets`.*numbers"):
        SparseBatches(X, y.astype(str))
    with pytest.raises(InputError, match=r"40.*41"):
        SparseLayer(41, 2)(X)
