"""Counts how often the host waits for the simulated device, and what it uploads."""

import numpy as np
import pytest
import torch

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer
from textclf_torch._core.device import Ranks
from textclf_torch._core.labels import LabelSet
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch.features.device import blocks
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.fits import Fit, Targets
from textclf_torch.solvers.solve import solve
from textclf_torch.training.auto.blend import BlendEvaluator

pytestmark = [
    pytest.mark.parametrize("device", ["simulated"], indirect=True),
    pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning"),
]


def counted(traffic, work):
    """Return the waits and the uploads of some work."""
    before = np.array([traffic.waits, traffic.uploads])
    work()
    return tuple(np.array([traffic.waits, traffic.uploads]) - before)


@pytest.mark.slow
def test_the_simulation_refuses_what_a_gpu_would_and_counts_its_traffic(device, traffic):
    on_gpu = torch.ones(2).to(device)
    with pytest.raises(RuntimeError, match="two devices"):
        on_gpu + torch.ones(2)
    with pytest.raises((RuntimeError, TypeError)):
        on_gpu.numpy()
    assert counted(traffic, lambda: (float(on_gpu.sum()), on_gpu.unique(), on_gpu * 2)) == (2, 0)
    ones, index = torch.ones(2), torch.tensor([0])
    assert counted(traffic, lambda: (on_gpu.copy_(ones), on_gpu[index])) == (0, 2)


@pytest.mark.parametrize(
    ("optimizer", "penalty"),
    [
        ("sgd", "elastic_net"),
        ("adam", "l2"),
        ("adam", "elastic_net"),
        (torch.optim.Adagrad, "elastic_net"),
    ],
)
def test_a_minibatch_step_has_no_traffic(problem, traffic, optimizer, penalty):
    def traffic_at(batch_size):
        settings = {"optimizer": optimizer, "penalty": penalty, "batch_size": batch_size}
        model = LinearClassifier(device="cuda", epochs=2, **settings)
        return counted(traffic, lambda: model.fit(*problem()))

    assert traffic_at(150) == traffic_at(50) > (0, 0)


@pytest.mark.parametrize(("model", "n_fits"), [("logistic", 1), ("nbsvm", 3)])
def test_cg_waits_once_in_four_iterations(device, problem, traffic, model, n_fits):
    X, y = problem()

    def traffic_at(epochs):
        settings = FitSettings(model=model, C=1e4, tolerance=1e-12, epochs=epochs)
        fits, targets = ([Fit(settings, np.ones(300))] * n_fits, Targets(LabelSet.of(y), y, device))
        return counted(traffic, lambda: list(solve(BlockMatrix.of([X], device), targets, fits)))

    assert tuple(np.subtract(traffic_at(24), traffic_at(8))) == (4, 0)


def test_an_lbfgs_iteration_copies_a_few_numbers_to_the_host(problem, traffic):
    def waits(epochs):
        model = LinearClassifier(device="cuda", optimizer="lbfgs", tolerance=1e-9, epochs=epochs)
        return counted(traffic, lambda: model.fit(*problem()))[0]

    assert 0 < (waits(8) - waits(3)) / 5 <= 6


def test_auto_uploads_each_folds_other_blocks_once_and_no_ngrams(
    device, corpus, traffic, monkeypatch
):
    uploads, scores, upload, blend = [], [], SparseRows.from_scipy, BlendEvaluator.blend
    monkeypatch.setattr(
        SparseRows, "from_scipy", lambda m, to: uploads.append(m.shape) or upload(m, to)
    )
    monkeypatch.setattr(SparseRows, "to_scipy", lambda _: pytest.fail("A matrix was downloaded."))
    monkeypatch.setattr(
        BlendEvaluator, "blend", lambda e, share: scores.append(e.scored.scores) or blend(e, share)
    )
    texts, labels = corpus(100)
    model = TextClassifier(model="auto", numeric="rating", device="cuda")
    model.fit({"text": texts, "rating": np.arange(100)}, labels)
    # The two features of the column: the training and held-out rows of five folds, then all rows.
    assert uploads == [(80, 2), (20, 2)] * 5 + [(100, 2)]
    assert [tensor.device for tensor in scores] == [device]


def test_counts_from_the_host_are_uploaded_once_for_each_fold(corpus, traffic, monkeypatch):
    uploads, upload = [], SparseRows.from_scipy
    monkeypatch.setattr(
        SparseRows, "from_scipy", lambda m, to: uploads.append(m.shape[0]) or upload(m, to)
    )
    texts, labels = corpus(100)
    model = TextClassifier(model="auto", features=TextVectorizer(), device="cuda")
    model.fit(model.count(texts), labels)
    assert uploads == [80, 20] * 5 + [100]


def test_predicting_many_texts_uploads_no_matrix(corpus, traffic, monkeypatch):
    model = TextClassifier(device="cuda").fit(*corpus(60))
    monkeypatch.setattr(blocks, "_MIN_DEVICE_CHARACTERS", 100)
    monkeypatch.setattr(SparseRows, "from_scipy", lambda *_: pytest.fail("A matrix was uploaded."))
    assert model.score(*corpus(60)) == 1


def test_a_sum_over_ranks_takes_a_host_tensor_to_the_gpu_under_nccl(device, monkeypatch):
    def all_reduce(tensor):
        assert tensor.device == device and tensor.is_contiguous()
        tensor *= 2

    usual = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda self, to: usual(self, device if to == "cuda" else to)
    )
    monkeypatch.setattr("torch.distributed.get_backend", lambda: "nccl")
    monkeypatch.setattr("torch.distributed.all_reduce", all_reduce)
    tensor = torch.arange(6.0).view(2, 3).t()
    assert Ranks(0, 2).sum(tensor) is tensor
    assert tensor.tolist() == [[0, 6], [2, 8], [4, 10]]
