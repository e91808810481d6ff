"""`device="auto"` on a card that does not work, is too small, or runs out of memory."""

import io
import itertools
import json
import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from tests.devices.test_encoder import folder, texts  # noqa: F401
from tests.fixtures.commands import SMALL_SAMPLE
from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer, load, runs
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.errors import DataWarning, InputError, OutOfMemoryError
from textclf_torch.features.base import Inputs
from textclf_torch.losses import FocalLoss
from textclf_torch.solvers.objective import disk_batches
from textclf_torch.solvers.optimizers import working_set
from textclf_torch.training import device_choice
from textclf_torch.training.device_choice import FitSize, gpu_bytes

pytestmark = [
    pytest.mark.parametrize("device", ["simulated"], indirect=True),
    pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning"),
]
NO_KERNELS = "CUDA error: no kernel image is available for execution on the device\nFor debugging"
PLENTY = 10**10


@pytest.fixture
def auto(card, monkeypatch):
    """The simulated card, which `auto` finds and thinks worth using for any work."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(device_choice, "_min_gpu_size", lambda *_: 0)
    return card


SOLVERS = {
    "cg": {"model": "nbsvm", "class_weight": "balanced", "C": 10, "epochs": 8},
    "lbfgs": {"optimizer": "lbfgs", "C": 10, "epochs": 12, "tolerance": 1e-12},
    "owlqn": {"optimizer": "lbfgs", "model": "nbsvm", "penalty": "l1", "C": 1000, "epochs": 12},
    "custom_loss": {"loss": FocalLoss(), "C": 10, "epochs": 12},
    "working_set": {"penalty": "l1", "C": 1000, "epochs": 3},
    "sgd": {"optimizer": "sgd", "epochs": 2, "batch_size": 1000},
    "adam": {"optimizer": "adam", "model": "nbsvm", "epochs": 2, "batch_size": 1000},
    "naive_bayes": {"model": "naive_bayes", "variant": "bernoulli"},
}
# Rows, features, values in a row and labels, so that one kind of tensor fills most of the memory.
SHAPES = {
    "matrix": (500, 1000, 200, 2),
    "weights": (200, 4000, 40, 30),
    "scores": (2000, 20, 2, 40),
}


# Each footprint is checked in every shape. A variant that shares a footprint is checked in one.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "shape"),
    [
        *itertools.product(["cg", "owlqn", "working_set", "adam", "naive_bayes"], SHAPES),
        ("lbfgs", "weights"),
        ("custom_loss", "scores"),
        ("sgd", "matrix"),
    ],
)
def test_the_estimate_covers_the_peak_of_live_tensors(card, monkeypatch, solver, shape):
    monkeypatch.setattr(working_set, "_INNER_STEPS", 10)
    n_rows, n_features, per_row, n_labels = SHAPES[shape]
    X = sp.random(n_rows, n_features, per_row / n_features, "csr", random_state=0) / per_row**0.5
    y, settings = np.arange(n_rows) % n_labels, SOLVERS[solver]
    if shape == "scores":
        y, settings = np.eye(n_labels, dtype=int)[y], settings | {"threshold": 0.5}
    card.reset()
    before = card.live
    model = LinearClassifier(device="cuda", **settings).fit(X, y)
    work = FitSize(n_rows, n_features, X.nnz, len(model.intercept_))
    assert 1 <= gpu_bytes(model._settings(), work) / (card.peak - before) < 3


@pytest.mark.parametrize("settings", [{"model": "auto"}, {"calibrate": True}], ids=str)
def test_a_text_model_fits_in_the_estimated_memory(card, settings):
    rows = read_corpus(SMALL_SAMPLE, ReadOptions(), training=True)
    model = TextClassifier(device="cuda", **settings)
    counts = model.count(rows.texts)
    work = FitSize.of(Inputs(prepared={"ngrams": counts}), len(set(rows.labels)), None)
    card.reset(gpu_bytes(model._settings(), work))
    assert model.fit(rows.texts, rows.labels).linear_.weight.device.type == "simulated"


def test_auto_uses_a_card_that_works_and_has_room(auto, device, corpus):
    with warnings.catch_warnings(action="error", category=DataWarning):
        assert TextClassifier().fit(*corpus(60)).linear_.weight.device == device


FAILURES = {
    "no_kernels": ({"fault": NO_KERNELS}, "no kernel image"),
    "too_small": ({"capacity": 2000}, r"[\d.e-]+ GB"),
    "filled_meanwhile": ({"capacity": 2000, "claimed": PLENTY}, "out of memory"),
}


@pytest.mark.parametrize(
    ("failure", "model"),
    [("no_kernels", "logistic"), ("too_small", "logistic"), ("filled_meanwhile", "auto")],
)
def test_auto_gives_the_cpus_model_and_says_why(auto, corpus, failure, model):
    state, cause = FAILURES[failure]
    expected = TextClassifier(model=model, device="cpu").fit(*corpus(60))
    auto.reset(**state)
    with pytest.warns(DataWarning, match=f"{cause}.*CPU"):
        actual = TextClassifier(model=model).fit(*corpus(60))
    np.testing.assert_array_equal(actual.coef_, expected.coef_)
    assert actual.model_.settings.device == "auto" and actual.model_.details.device == "cpu"


def test_a_card_that_was_named_and_does_not_work_is_refused(auto, corpus):
    auto.reset(fault=NO_KERNELS)
    with pytest.raises(InputError, match=r"device='cuda'.*no kernel image.*device='cpu'"):
        TextClassifier(device="cuda").fit(*corpus(60))


def test_a_small_run_never_starts_the_card(card, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    card.reset(fault=NO_KERNELS)
    metrics = runs.train(folder=tmp_path / "run", tensorboard=False).metrics
    assert not any("GPU" in note for note in metrics["warnings"])


def test_weights_that_are_too_large_leave_a_card_that_counted_the_terms(auto, corpus):
    features = TextVectorizer(n_buckets=100_000)
    expected = TextClassifier(features=features, device="cpu").fit(*corpus(60))
    auto.reset(8_000_000)
    with pytest.warns(DataWarning, match=r"\d GB"):
        actual = TextClassifier(features=features).fit(*corpus(60))
    assert auto.peak > auto.live
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-5)


@pytest.mark.parametrize(
    ("command", "moments"),
    [
        ("train", ["start", "middle", "end"]),
        ("folds", ["middle"]),
        ("stream", ["middle", "end"]),
        ("audit", ["middle", "end"]),
        ("sweep", ["middle", "end"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "_".join(value),
)
def test_a_command_finishes_whenever_the_card_is_filled(
    auto, run, monkeypatch, tmp_path, command, moments
):
    """Another program takes all free memory at some point of the run, and keeps it."""
    calls, filled_at, allocate = 0, np.inf, auto.allocate

    def filling(storage):
        nonlocal calls
        if (calls := calls + 1) == filled_at:
            auto.reset(0, claimed=PLENTY)
        allocate(storage)

    def score(name):
        if command == "audit":
            audit = runs.audit(folder=tmp_path / name, n_folds=2, epochs=8)
            return audit.findings["score"]["value"]
        if command == "sweep":
            # The jobs of a sweep share the counts of the test texts, which reports explain.
            run("train", "-m", "penalty.C=1,2", "data.validation_size=0.2", folder=tmp_path / name)
            metrics = json.loads((tmp_path / name / "1/metrics.json").read_text("utf-8"))
            return metrics["test"]["accuracy"]
        settings = {
            "train": {"validation_size": 0.2, "calibrate": True},
            "folds": {"n_folds": 2},
            "stream": {"streaming": True, "n_buckets": 4096, "validation_size": 0.2},
        }[command]
        result = runs.train(folder=tmp_path / name, tensorboard=False, tolerance=1e-4, **settings)
        return result.metrics["test"]["accuracy"]

    monkeypatch.setattr(auto, "allocate", filling)
    expected, total = score("unhindered"), calls
    for moment in moments:
        filled_at = {"start": 20, "middle": total // 3, "end": total - 2}[moment]
        calls = 0
        auto.reset()
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            assert score(str(filled_at)) == pytest.approx(expected, abs=0.035)
        assert calls >= filled_at


@pytest.mark.parametrize(
    ("failure", "on_disk"),
    [
        ("no_kernels", False),
        ("too_small", True),
        ("filled_meanwhile", False),
        ("filled_meanwhile", True),
    ],
)
def test_a_stream_falls_back_without_being_read_again(
    auto, corpus, tmp_path, monkeypatch, failure, on_disk
):
    def fit(device):
        model = TextClassifier(features=TextVectorizer(n_buckets=64), device=device, tolerance=1e-8)
        return model.fit_stream(iter([corpus(100)]), scratch=tmp_path if on_disk else None)

    monkeypatch.setattr(disk_batches, "CHUNK_NUMBERS", 1000)
    state, cause = FAILURES[failure]
    auto.reset(**state)
    with pytest.warns(DataWarning, match=cause):
        np.testing.assert_allclose(fit("auto").coef_, fit("cpu").coef_, atol=5e-3)


def test_a_model_predicts_after_its_card_is_filled(auto, corpus):
    rows, labels = corpus(60)
    model, named = (TextClassifier(device=name).fit(rows, labels) for name in ("auto", "cuda"))
    expected = model.predict_proba(rows)
    auto.reset(0)
    with pytest.raises(OutOfMemoryError, match="GPU memory"):
        named.predict(rows)
    with pytest.warns(DataWarning, match="out of memory"):
        np.testing.assert_allclose(model.predict_proba(rows), expected, atol=1e-6)


def test_a_loss_with_tensors_on_the_cpu_is_fitted_there(auto, problem):
    def loss(scores, targets):
        weight = torch.tensor([1.0, 2.0, 3.0])
        return torch.nn.functional.cross_entropy(scores, targets, weight, reduction="none")

    with pytest.warns(DataWarning, match="two devices.*CPU"):
        actual = LinearClassifier(loss=loss).fit(*problem())
    expected = LinearClassifier(loss=loss, device="cpu").fit(*problem())
    np.testing.assert_array_equal(actual.coef_, expected.coef_)


@pytest.mark.parametrize("failure", ["no_kernels", "filled_meanwhile"])
def test_an_encoder_trains_predicts_and_explains_on_the_cpu(auto, folder, texts, tmp_path, failure):  # noqa: F811
    settings, labels = {"encoder": folder, "encoder_precision": "float32"}, [0, 1] * 20
    expected = TextClassifier(device="cpu", **settings).fit(texts, labels)
    expected.save(tmp_path / "model")
    state, cause = FAILURES[failure]
    auto.reset(**state)
    with pytest.warns(DataWarning, match=cause):
        actual = TextClassifier(**settings).fit(texts, labels)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-5)
    with pytest.warns(DataWarning, match=cause):
        probabilities = load(tmp_path / "model", "auto").predict_proba(texts)
    np.testing.assert_allclose(probabilities, expected.predict_proba(texts), atol=1e-6)
    encoder = load(tmp_path / "model", "auto").model_.encoder_block.encoder
    with pytest.warns(DataWarning, match=cause):
        parts = encoder.token_parts(texts[0])[0]
    np.testing.assert_allclose(parts.sum(0), encoder.vectors(texts[:1])[0], atol=1e-5)


@pytest.mark.parametrize("name", ["encoder", "auto", "small", "loss", "stream", "loaded"])
def test_a_pickle_opens_and_predicts_with_no_gpu(card, folder, texts, tmp_path, name):  # noqa: F811
    class HostOnly(pickle.Pickler):
        def persistent_id(self, part):
            assert not isinstance(part, torch.Tensor) or part.is_cpu

    encoder = {"encoder": folder, "encoder_precision": "float32"}
    settings = {
        "auto": {"model": "auto"},
        "small": {"max_megabytes": 0.01},
        "loss": {"loss": torch.nn.CrossEntropyLoss(torch.ones(2)), "epochs": 3},
        "stream": {"features": TextVectorizer(n_buckets=64)},
    }.get(name, encoder)
    model, labels = TextClassifier(device="cuda", **settings), [0, 1] * 20
    model = model.fit_stream([(texts, labels)]) if name == "stream" else model.fit(texts, labels)
    if name == "loaded":
        model.save(tmp_path / "model")
        model = load(tmp_path / "model", "cuda")
    expected = model.predict_proba(texts)
    HostOnly(file := io.BytesIO()).dump(model)
    card.reset(fault="There is no card.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        actual = pickle.loads(file.getvalue()).predict_proba(texts)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_assigned_weights_reach_the_card_and_edits_in_place_are_refused(device, problem):
    X, y = problem()
    model = LinearClassifier(device="cuda").fit(X, y)
    model.coef_, model.intercept_ = -model.coef_, [1, 2, 3]
    assert model.linear_.weight.device == device
    np.testing.assert_allclose(model.decision_function(X), X @ model.coef_.T + [1, 2, 3], atol=1e-4)
    for array in model.coef_, model.intercept_:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
