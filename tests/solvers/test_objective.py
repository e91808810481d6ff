from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from textclf_torch import LinearClassifier
from textclf_torch._core.device import CPU
from textclf_torch._core.labels import LabelSet
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.fits import Fit, Targets, objective_of, resampling_counts


def objective_for(model, X, y, weights):
    fit = Fit(FitSettings(model=model, strength=0.01), weights)
    return objective_of(fit, BlockMatrix.of([X], CPU), Targets(LabelSet.of(y), y, CPU))[0]


def reference(model, X, y, weights, theta, scale):
    scores, onehot = X @ (theta[:-1] * scale) + theta[-1], np.eye(3)[y]
    losses = {
        "logistic": logsumexp(scores, 1) - (scores * onehot).sum(1),
        "ovr": (np.logaddexp(0, scores) - scores * onehot).sum(1),
        "svm": (np.maximum(0, 1 - (2 * onehot - 1) * scores) ** 2).sum(1),
    }
    return np.average(losses[model], weights=weights) + 0.01 / 2 * (theta[:-1] ** 2).sum()


@pytest.mark.parametrize("model", ["logistic", "ovr", "svm"])
def test_value_gradient_and_curvature_match_finite_differences(problem, model):
    X, y = problem(n_rows=60, n_features=8)
    random = np.random.default_rng(0)
    weights, scale = random.uniform(0.5, 2, 60), random.uniform(0.5, 2, (8, 3))
    theta = random.normal(0, 0.5, (9, 3))
    objective = replace(objective_for(model, X, y, weights), scale=torch.tensor(scale).float())
    point = objective.at(torch.tensor(theta).float())
    curvature = objective.curvature(torch.tensor(theta).float())
    middle = reference(model, X, y, weights, theta, scale)
    assert point.value == pytest.approx(middle, rel=1e-6)
    for index in np.ndindex(theta.shape):
        step = np.zeros_like(theta)
        step[index] = 1e-4
        up, down = (reference(model, X, y, weights, theta + s, scale) for s in (step, -step))
        assert point.gradient[index].item() == pytest.approx((up - down) / 2e-4, abs=1e-5)
        assert curvature[index].item() == pytest.approx((up + down - 2 * middle) / 1e-8, rel=0.02)


@pytest.mark.parametrize("model", ["logistic", "ovr", "svm"])
def test_autograd_sees_the_same_loss_as_the_solvers(problem, model):
    X, y = problem(n_rows=60, n_features=8)
    objective = objective_for(model, X, y, np.ones(60))
    loss, batch = objective.loss, objective.source.batch
    scores = torch.randn(60, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    values = loss.values(scores, batch.targets)
    by_autograd = values.detach(), *torch.autograd.grad(values.sum(), scores)
    torch.testing.assert_close(by_autograd, loss.values_and_slopes(scores.detach(), batch.targets))
    move, zero = torch.randn(60, 3, generator=torch.Generator().manual_seed(1)), torch.zeros(())

    def along(length):
        return loss.values(scores.detach() + length * move, batch.targets)

    derivatives = torch.func.jacrev(along)(zero), torch.func.jacrev(torch.func.jacrev(along))(zero)
    ours = loss.derivatives_along(scores.detach(), batch.targets, move)
    torch.testing.assert_close(ours, derivatives)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"tolerance": 1e-9}, 2e-3),
        ({"optimizer": "sgd", "batch_size": 1, "epochs": 40}, 0.05),
        ({"optimizer": "adam", "batch_size": 1, "epochs": 40}, 0.05),
    ],
)
def test_weight_two_equals_a_duplicated_row(problem, n_classes, options, tolerance):
    X, y = problem(n_classes, n_rows=40, n_features=8)
    twice = np.concatenate([np.arange(40), np.flatnonzero(y == 0)])
    expected = LinearClassifier(C=0.5, tolerance=1e-9).fit(X[twice], y[twice]).predict_proba(X)
    by_class = LinearClassifier(C=0.5, class_weight={0: 2}, **options).fit(X, y)
    np.testing.assert_allclose(by_class.predict_proba(X), expected, atol=tolerance)
    by_row = LinearClassifier(C=0.5, tolerance=1e-9).fit(X, y, sample_weight=1 + (y == 0))
    np.testing.assert_allclose(by_row.predict_proba(X), expected, atol=2e-3)
    assert abs(LinearClassifier(C=0.5).fit(X, y).predict_proba(X) - expected).max() > 0.1


@pytest.mark.parametrize(("how", "size"), [("over", 7), ("under", 2)])
def test_resampling_evens_the_classes(how, size):
    targets = np.array([0] * 7 + [1] * 2 + [2] * 3)
    drawn = resampling_counts(targets, how, seed=0)
    assert np.bincount(targets, drawn).tolist() == [size] * 3
    assert drawn.min() == 1 if how == "over" else drawn.max() == 1
