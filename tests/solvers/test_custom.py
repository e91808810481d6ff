"""Custom optimizers and losses are compared with the built-in solvers and with their formulas."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from textclf_torch import LinearClassifier, TextClassifier, load
from textclf_torch.errors import InputError
from textclf_torch.losses import FocalLoss, LabelSmoothing
from textclf_torch.solvers.checkpoints import Checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")
LBFGS = partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")


def mean_entropy(scores, targets):
    return F.cross_entropy(scores, targets)


@pytest.mark.parametrize(
    ("loss", "task", "settings"),
    [
        (torch.nn.CrossEntropyLoss, {}, {}),
        (torch.nn.CrossEntropyLoss(), {}, {"penalty": "l1"}),
        (mean_entropy, {}, {"class_weight": "balanced"}),
        (F.cross_entropy, {"n_classes": 2}, {}),
        ({"_target_": "torch.nn.BCEWithLogitsLoss"}, {"n_classes": 2}, {}),
        (F.binary_cross_entropy_with_logits, {"multilabel": True}, {"class_weight": "balanced"}),
        (FocalLoss(gamma=0), {}, {"model": "ovr"}),
    ],
)
def test_cross_entropy_as_a_custom_loss_reaches_the_built_in_objective(
    problem, loss, task, settings
):
    (X, y), weights = problem(**task), np.arange(300) % 3 + 0.5
    built_in, custom = (
        LinearClassifier(C=2, loss=choice, **settings).fit(X, y, weights)
        for choice in ("auto", loss)
    )
    assert custom.result_.objective == pytest.approx(built_in.result_.objective, rel=1e-4)
    np.testing.assert_allclose(custom.predict_proba(X), built_in.predict_proba(X), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("custom", "settings"),
    [
        ({"optimizer": torch.optim.Adagrad, "lr": 0.5}, {"class_weight": "balanced"}),
        ({"optimizer": {"_target_": "torch.optim.RMSprop", "alpha": 0.9}, "lr": 0.1}, {}),
        ({"optimizer": torch.optim.SparseAdam, "lr": 0.1}, {"model": "nbsvm"}),
        ({"optimizer": LBFGS}, {"model": "svm", "bias": False}),
        ({"optimizer": torch.optim.Adam, "lr": 0.1}, {"penalty": "l1"}),
    ],
)
def test_a_torch_optimizer_reaches_the_built_in_objective(problem, custom, settings):
    X, y = problem()
    built_in = LinearClassifier(C=1, **settings).fit(X, y)
    fitted = LinearClassifier(C=1, epochs=100, **custom, **settings).fit(X, y)
    assert fitted.result_.objective == pytest.approx(built_in.result_.objective, rel=5e-3)
    assert fitted.result_.nonzero_weights == pytest.approx(built_in.result_.nonzero_weights, abs=4)


def test_the_shipped_losses_equal_their_formulas():
    scores, targets = torch.randn(6, 3, generator=torch.manual_seed(0)), torch.arange(6) % 3
    p, marks = scores.softmax(1), F.one_hot(targets).float()
    right = p[range(6), targets]
    torch.testing.assert_close(FocalLoss(1.5)(scores, targets), -((1 - right) ** 1.5) * right.log())
    smoothed = -((0.8 * marks + 0.2 / 3) * p.log()).sum(1)
    torch.testing.assert_close(LabelSmoothing(0.2)(scores, targets), smoothed)
    right = torch.where(marks > 0, scores, -scores).sigmoid()
    torch.testing.assert_close(FocalLoss(2)(scores, marks), -((1 - right) ** 2) * right.log())
    smoothed = -0.9 * right.log() - 0.1 * (1 - right).log()
    torch.testing.assert_close(LabelSmoothing(0.2)(scores, marks), smoothed)


def test_early_stopping_judges_by_the_custom_loss(problem):
    X, y = problem()
    model = LinearClassifier(optimizer=torch.optim.Adam, lr=0.3, loss="focal", penalty="none")
    model.set_params(epochs=200, patience=2).fit(X[:60], y[:60], validation=(X[60:], y[60:]))
    scores = torch.from_numpy(model.decision_function(X[60:]))
    best = min(value for _, value in model.result_.curves["validation/loss"])
    assert model.result_.steps < 200
    assert float(FocalLoss()(scores, torch.from_numpy(y[60:])).mean()) == pytest.approx(best, 1e-4)


def test_a_resumed_fit_equals_an_unbroken_one(problem, tmp_path):
    (X, y), calls, path = problem(), [], tmp_path / "checkpoint"

    class Interrupted(torch.optim.Adagrad):
        def step(self, closure):
            calls.append(None)
            if len(calls) == 9:
                raise KeyboardInterrupt
            return super().step(closure)

    model = LinearClassifier(optimizer=Interrupted, lr=0.5, loss="label_smoothing", epochs=8)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y, checkpoints=Checkpoints(path, 0.0))
    resumed = model.fit(X, y, checkpoints=Checkpoints(None, resume=path)).coef_
    assert len(calls) == 9 + 8
    np.testing.assert_array_equal(resumed, model.fit(X, y).coef_)


def test_a_stream_takes_a_custom_optimizer_and_loss(corpus, tmp_path):
    texts, labels = corpus(lean=0.6)
    model = TextClassifier(optimizer=torch.optim.Adagrad, lr=0.5, loss="focal", epochs=5)
    model.set_params(features__n_buckets=1024).fit_stream([(texts, labels)], scratch=tmp_path)
    assert model.result_.solver == "Adagrad" and model.score(texts, labels) > 0.9


def test_a_loaded_model_predicts_and_asks_for_its_loss_to_fit_again(corpus, tmp_path):
    texts, labels = corpus(60)
    model = TextClassifier(loss=lambda scores, targets: mean_entropy(scores, targets))
    model.fit(texts, labels).save(tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict_proba(texts), model.predict_proba(texts))
    with pytest.raises(InputError, match=r"saved model.*`loss`"):
        load(tmp_path).fit(texts, labels)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer": torch.nn.Linear}, r"optimizer.*Linear"),
        ({"optimizer": "adagrad"}, r"`optimizer.*torch.optim.Adagrad"),
        ({"optimizer": torch.optim.SGD, "momentum": 0.5}, "`momentum=0.5`"),
        ({"loss": lambda scores: scores}, r"\(scores, targets\)"),
        ({"loss": lambda scores, targets: scores.T}, r"shape \(3, 7\)"),
        ({"loss": lambda scores, targets: scores.argmax(1) != targets}, "failed on trial scores"),
        ({"loss": torch.nn.BCEWithLogitsLoss}, 'use `model="ovr"`'),
        ({"loss": "focal", "model": "naive_bayes"}, '`loss="focal"`.*naive_bayes'),
    ],
)
def test_what_cannot_work_is_refused(problem, settings, words):
    with pytest.raises(InputError, match=words):
        LinearClassifier(**settings).fit(*problem())
