import signal

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from textclf_torch import LinearClassifier
from textclf_torch.errors import ConvergenceWarning, DivergenceError, InputError
from textclf_torch.solvers.checkpoints import Checkpoints, Interrupted
from textclf_torch.solvers.tracking import TensorBoardTracker


class InterruptAt:
    """A tracker that presses Ctrl-C."""

    def __init__(self, step):
        self.step = step

    def scalars(self, step, values):
        if step == self.step:
            signal.raise_signal(signal.SIGINT)

    def weights(self, step, weights):
        pass


def test_early_stopping_restores_the_best_weights(problem):
    X, y = problem(n_rows=200)
    model = LinearClassifier(optimizer="adam", penalty="none", patience=3)
    result = model.fit(X[:80], y[:80], validation=(X[80:], y[80:])).result_
    losses = [loss for _, loss in result.curves["validation/loss"]]
    assert "stopped early" in result.stop_reason
    assert np.argmin(losses) == len(losses) - 4
    assert log_loss(y[80:], model.predict_proba(X[80:])) == pytest.approx(min(losses), rel=1e-5)


def test_a_validation_class_unseen_in_training_counts_as_wrong(problem):
    X, y = problem()
    changed = np.where(np.arange(300) < 100, 7, y)
    model = LinearClassifier().fit(X, y, validation=(X, changed))
    assert model.result_.curves["validation/accuracy"][-1][1] == model.score(X, changed)


@pytest.mark.parametrize(
    "options", [{"epochs": 1}, {"optimizer": "sgd", "lr": 1e-4, "epochs": 5}], ids=str
)
def test_not_converging_is_a_warning(problem, options):
    with pytest.warns(ConvergenceWarning, match=r"`epochs`"):
        assert not LinearClassifier(**options).fit(*problem()).result_.converged


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_divergence_is_an_error_and_leaves_no_model(problem, optimizer):
    model = LinearClassifier(optimizer=optimizer, lr=1e9, epochs=5)
    with pytest.raises(DivergenceError, match=r"`lr`"):
        model.fit(*problem())
    assert not hasattr(model, "linear_")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_with_no_gpu_is_a_clear_error(problem):
    with pytest.raises(InputError, match=r"`device='cpu'`"):
        LinearClassifier(device="cuda").fit(*problem())


def test_tensorboards_reader_finds_the_tags(problem, tmp_path):
    X, y = problem()
    with TensorBoardTracker(tmp_path) as tracker:
        model = LinearClassifier().fit(X, y, validation=(X, y), tracker=tracker)
    events = EventAccumulator(str(tmp_path)).Reload()
    names = {"loss", "learning_rate", "gradient_norm", "sparsity"}
    assert {f"train/{name}" for name in names} <= set(events.Tags()["scalars"])
    assert len(events.Scalars("validation/macro_f1")) == model.result_.steps
    assert events.Tags()["histograms"] == ["weights"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "nbsvm"},
        {"penalty": "l1"},
        {"optimizer": "lbfgs"},
        {"optimizer": "sgd", "epochs": 30},
        {"optimizer": "adam", "epochs": 30, "penalty": "l1", "patience": 50},
        {"optimizer": "adam", "epochs": 30, "lazy": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")
def test_an_interrupted_fit_resumes_to_the_same_weights(problem, tmp_path, options):
    X, y = problem()
    path = tmp_path / "checkpoint.safetensors"

    def fit(**callbacks):
        return LinearClassifier(**options).fit(X, y, validation=(X, y), **callbacks)

    unbroken = fit()
    with pytest.raises(Interrupted):
        fit(tracker=InterruptAt(unbroken.result_.steps // 2), checkpoints=Checkpoints(path))
    resumed = fit(checkpoints=Checkpoints(None, resume=path))
    np.testing.assert_array_equal(resumed.coef_, unbroken.coef_)
    assert resumed.result_ == unbroken.result_
    with pytest.raises(InputError, match="other data"):
        fit(checkpoints=Checkpoints(None, resume=path, fingerprint="another run"))
