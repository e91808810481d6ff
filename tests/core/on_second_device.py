"""Tests on the simulated device. test_devices.py runs them."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from tests.core.simulated_device import DEVICE, Simulation, simulating
from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer
from textclf_torch._core.ranks import Ranks
from textclf_torch._kernels import sparse
from textclf_torch.losses import FocalLoss
from textclf_torch.training.auto import search
from textclf_torch.training.checkpoints import Checkpoints

OPTIMIZERS = [
    {"optimizer": "lbfgs"},
    {"optimizer": "sgd"},
    {"optimizer": "adam"},
    {"optimizer": "sgd", "lazy": True},
    {"optimizer": "adam", "lazy": True},
    {"optimizer": torch.optim.Adagrad, "lr": 0.5},
]
pytestmark = pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _simulated(monkeypatch):
    monkeypatch.setattr(sparse, "_LONGEST_BAG", 16)
    with simulating():
        yield


def both(kind, *data, **options):
    """Return a fit on the CPU, and the same on the device."""
    return [kind(device=device, **options).fit(*data) for device in ("cpu", "cuda")]


def test_the_simulation_refuses_what_a_gpu_would_and_counts_waits():
    placed = torch.ones(2).to(DEVICE)
    with pytest.raises(RuntimeError, match="two devices"):
        placed + torch.ones(2)
    with pytest.raises((RuntimeError, TypeError)):
        placed.numpy()
    before = Simulation.waits
    assert float((2 * placed).sum()) == 4 and len(placed.unique()) == 1
    assert Simulation.waits == before + 2


@pytest.mark.parametrize("options", OPTIMIZERS, ids=str)
@pytest.mark.parametrize("model", ["logistic", "ovr", "svm", "nbsvm"])
def test_every_fit_reaches_the_cpus_weights(problem, model, options):
    tasks = itertools.cycle([problem(2, 90), problem(3, 90), problem(3, 90, multilabel=True)])
    exact = options["optimizer"] == "lbfgs"
    length = {"epochs": 4} if exact else {"epochs": 2, "batch_size": 32}
    for penalty, (X, y) in zip(["l2", "l1", "elastic_net", "weight_decay"], tasks, strict=False):
        chosen = options | length | ({"threshold": 0.5} if y.ndim == 2 else {})
        chosen |= {} if penalty == "weight_decay" else {"C": 1}
        cpu, other = both(LinearClassifier, X, y, model=model, penalty=penalty, **chosen)
        assert other.linear_.weight.device == DEVICE
        assert other.result_.objective == pytest.approx(cpu.result_.objective, rel=1e-3)
        np.testing.assert_allclose(other.coef_, cpu.coef_, atol=1e-3)


@pytest.mark.parametrize("options", OPTIMIZERS[1:], ids=str)
@pytest.mark.parametrize("penalty", ["l2", "elastic_net"])
def test_a_minibatch_step_copies_nothing_to_the_host(problem, options, penalty):
    def waits(batch_size):
        before, length = Simulation.waits, {"epochs": 2, "batch_size": batch_size}
        LinearClassifier(device="cuda", penalty=penalty, **length, **options).fit(*problem())
        return Simulation.waits - before

    assert 0 < waits(150) == waits(20)


def test_an_lbfgs_iteration_copies_a_few_numbers_to_the_host(problem):
    def waits(epochs):
        before = Simulation.waits
        LinearClassifier(device="cuda", tolerance=1e-9, epochs=epochs).fit(*problem())
        return Simulation.waits - before

    assert 0 < (waits(8) - waits(3)) / 5 <= 6


@pytest.mark.parametrize(
    "options",
    [
        {"model": "auto", "features": TextVectorizer(char_ngrams=(3, 3))},
        {"model": "naive_bayes"},
        {"model": "svm", "calibrate": True, "class_weight": "balanced"},
        {"loss": FocalLoss(), "tolerance": 1e-3},
        {"penalty": "l1", "C": 1, "tolerance": 1e-3},
        {"max_megabytes": 0.005},
        {"numeric": "rating", "categorical": "channel"},
        {"encoder": "small", "encoder_precision": "float32"},
    ],
    ids=str,
)
def test_models_and_blocks_predict_as_on_the_cpu(corpus, options, monkeypatch):
    monkeypatch.setenv("TEXTCLF_CACHE_MEGABYTES", "0")
    monkeypatch.setattr(search, "MEMBERS", [search.MEMBERS[number] for number in (0, 6, 12)])
    texts, labels = corpus(45, lean=0.8)
    table = {"text": texts, "rating": np.arange(45) % 5, "channel": ["a", "b", "c"] * 15}
    X = table if "numeric" in options else texts
    cpu, other = both(TextClassifier, X, labels, **options)
    np.testing.assert_allclose(other.predict_proba(X), cpu.predict_proba(X), atol=0.05)


def test_a_stream_with_early_stopping_equals_the_cpus(corpus, tmp_path):
    cpu, other = (
        TextClassifier(
            features=TextVectorizer(n_buckets=4096), patience=3, device=device
        ).fit_stream([corpus(100)], validation=corpus(30, seed=1), scratch=tmp_path)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(other.coef_, cpu.coef_, atol=0.01)


@pytest.mark.parametrize("options", [{}, {"penalty": "l1"}, *OPTIMIZERS[1:]], ids=str)
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids=str)
def test_a_checkpoint_resumes_on_the_other_device(problem, tmp_path, options, devices):
    class Stopping(Checkpoints):
        def after_step(self, optimizer, progress):
            super().after_step(optimizer, progress)
            raise KeyboardInterrupt

    data, path = problem(), tmp_path / "checkpoint"
    options = options | ({"epochs": 3} if "optimizer" in options else {})
    first, second = (LinearClassifier(device=device, C=1, **options) for device in devices)
    with pytest.raises(KeyboardInterrupt):
        first.fit(*data, checkpoints=Stopping(path, 0))
    resumed = second.fit(*data, checkpoints=Checkpoints(None, resume=path)).result_
    unbroken = first.fit(*data).result_
    assert resumed.objective == pytest.approx(unbroken.objective, rel=1e-4)
    assert resumed.curves["train/loss"][0] == unbroken.curves["train/loss"][0]


def test_no_bag_of_the_transposed_product_is_long(monkeypatch):
    matrix = sp.csr_matrix(np.random.default_rng(0).random((200, 6)) < [1, 0, 0.5, 0.02, 0, 0])
    lengths, usual = [], sparse._bag_sums

    def watched(rows, dense, offsets, *weights):
        lengths.append(int(offsets.diff().max()))
        return usual(rows, dense, offsets, *weights)

    monkeypatch.setattr(sparse, "_bag_sums", watched)
    slopes = torch.randn(200, 3)
    found = sparse.SparseRows.from_scipy(matrix, DEVICE).transposed_product(slopes.to(DEVICE))
    np.testing.assert_allclose(found.cpu(), matrix.T @ slopes.numpy(), atol=1e-4)
    assert max(lengths) == 16


def test_a_sum_over_ranks_takes_a_host_tensor_to_the_gpu_under_nccl(monkeypatch):
    def all_reduce(tensor):
        assert tensor.device == DEVICE and tensor.is_contiguous()
        tensor *= 2

    usual = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda self, to: usual(self, DEVICE if to == "cuda" else to)
    )
    monkeypatch.setattr("torch.distributed.get_backend", lambda: "nccl")
    monkeypatch.setattr("torch.distributed.all_reduce", all_reduce)
    tensor = torch.arange(6.0).view(2, 3).t()
    assert Ranks(0, 2).sum(tensor) is tensor
    assert tensor.tolist() == [[0, 6], [2, 8], [4, 10]]
