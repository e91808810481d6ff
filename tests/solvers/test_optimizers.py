import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from textclf_torch import LinearClassifier
from textclf_torch.solvers import optimizers
from textclf_torch.solvers.optimizers import minibatch

OPTIMIZERS = [
    {"optimizer": "auto"},
    {"optimizer": "lbfgs"},
    {"optimizer": "sgd"},
    {"optimizer": "adam"},
    {"optimizer": "sgd", "lazy": True},
    {"optimizer": "adam", "lazy": True},
]
each_optimizer = pytest.mark.parametrize(
    "options", OPTIMIZERS, ids=lambda options: "-".join(map(str, options.values()))
)
full_batch = pytest.mark.parametrize("optimizer", ["auto", "cg", "lbfgs"])
# scikit-learn's spelling of the penalty changed between the supported versions.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def tight(**options):
    return LinearClassifier(tolerance=1e-9, **options)


@pytest.mark.slow
@full_batch
@pytest.mark.parametrize(
    ("n_classes", "class_weight"), [(2, None), (2, "balanced"), (3, "balanced"), (20, None)]
)
def test_coefficients_match_sklearn(problem, optimizer, n_classes, class_weight):
    X, y = problem(n_classes)
    ours = tight(C=2, optimizer=optimizer, class_weight=class_weight).fit(X, y)
    peer = LogisticRegression(C=2, class_weight=class_weight, tol=1e-10, max_iter=5000).fit(X, y)
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=5e-3)
    np.testing.assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=2e-3)


@pytest.mark.parametrize("optimizer", ["auto", "lbfgs"])
@pytest.mark.parametrize("ratio", [1.0, 0.5])
def test_l1_coefficients_and_zeros_match_saga(problem, optimizer, ratio):
    X, y = problem(2)
    options = {"penalty": "l1"} if ratio == 1 else {"penalty": "elastic_net", "l1_ratio": ratio}
    ours = tight(C=0.5, optimizer=optimizer, **options).fit(X, y)
    peer = LogisticRegression(C=0.5, l1_ratio=ratio, solver="saga", tol=1e-9, max_iter=20_000)
    if "penalty" in peer.get_params():  # From scikit-learn 1.10, `l1_ratio` alone decides.
        peer.set_params(penalty="elasticnet")
    peer.fit(X.toarray(), y)
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=5e-3)
    assert ((ours.coef_ == 0) == (peer.coef_ == 0)).all()


@pytest.mark.slow
def test_working_set_grows_to_the_full_solution(problem):
    X, y = problem(n_rows=1500, n_features=4000)
    ours = LinearClassifier(penalty="elastic_net", C=30).fit(X, y)
    whole = LinearClassifier(penalty="elastic_net", C=30, optimizer="lbfgs").fit(X, y)
    assert ours.coef_.any(0).sum() > 1000
    assert ours.result_.objective == pytest.approx(whole.result_.objective, rel=2e-4)


@pytest.mark.slow
@full_batch
@pytest.mark.parametrize("n_classes", [2, 20])
def test_svm_matches_liblinear(problem, optimizer, n_classes):
    X, y = problem(n_classes)
    ours = tight(model="svm", bias=False, optimizer=optimizer).fit(X, y)
    peer = LinearSVC(fit_intercept=False, tol=1e-9).fit(X, y)
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=5e-3)
    assert not ours.intercept_.any()


@full_batch
@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_each_label_solves_its_own_binary_problem(problem, optimizer, multilabel, class_weight):
    X, y = problem(18, n_rows=400, multilabel=multilabel)
    ours = tight(model="ovr", C=1, optimizer=optimizer, class_weight=class_weight).fit(X, y)
    for label in 0, 9, 17:
        peer = LogisticRegression(class_weight=class_weight, tol=1e-10, max_iter=5000)
        peer.fit(X, y[:, label] if multilabel else y == label)
        np.testing.assert_allclose(ours.coef_[label], peer.coef_[0], atol=1e-2)
        assert ours.intercept_[label] == pytest.approx(peer.intercept_[0], abs=1e-2)


@full_batch
@pytest.mark.parametrize("n_classes", [2, 3])
def test_nbsvm_is_an_svm_on_features_scaled_by_log_count_ratios(problem, optimizer, n_classes):
    X, y = problem(n_classes)
    inside, outside = (
        1 + (X[rows] > 0).sum(0).A1 for rows in (y == n_classes - 1, y < n_classes - 1)
    )
    ratios = np.log(inside / inside.sum()) - np.log(outside / outside.sum())
    peer = LinearSVC(fit_intercept=False, tol=1e-9).fit(X @ sp.diags(ratios), y == n_classes - 1)
    ours = tight(model="nbsvm", bias=False, optimizer=optimizer).fit(X, y)
    np.testing.assert_allclose(ours.coef_[-1], peer.coef_[0] * ratios, atol=5e-3)


@pytest.mark.slow
@each_optimizer
@pytest.mark.parametrize(
    "penalty",
    [
        {"penalty": "l2", "C": 1},
        {"penalty": "weight_decay", "strength": 0.01},
        {"penalty": "l1", "C": 0.3},
        {"penalty": "elastic_net", "C": 0.2},
        {"penalty": "none"},
    ],
    ids=lambda penalty: penalty["penalty"],
)
def test_every_optimizer_reaches_the_optimum_of_every_penalty(problem, options, penalty):
    X, y = problem(n_rows=500)
    best = tight(optimizer="lbfgs", **penalty).fit(X, y)
    model = LinearClassifier(**options, **penalty).fit(X, y)
    assert model.result_.converged
    assert model.result_.objective == pytest.approx(best.result_.objective, rel=0.01)
    zeros = (best.coef_ == 0).sum()
    assert (zeros > 20) == (penalty["penalty"] in ("l1", "elastic_net"))
    assert (model.coef_ == 0).sum() >= zeros / 3


@pytest.mark.slow
@each_optimizer
@pytest.mark.parametrize("model", ["ovr", "svm", "nbsvm"])
def test_every_optimizer_trains_every_model(problem, options, model):
    X, y = problem()
    best = tight(model=model, optimizer="lbfgs").fit(X, y).result_.objective
    objective = LinearClassifier(model=model, **options).fit(X, y).result_.objective
    assert objective == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize("model", ["logistic", "ovr", "svm"])
@pytest.mark.parametrize("C", [1e-3, 20])
def test_dual_ascent_holds_up_on_rare_classes_empty_rows_and_extreme_penalties(problem, model, C):
    X, y = problem(5)
    X = sp.diags((np.arange(300) % 7 > 0) * np.linspace(0.2, 1.5, 300)) @ X
    y[0] = 5
    dual = LinearClassifier(model=model, C=C).fit(X, y).result_
    best = tight(model=model, C=C, optimizer="lbfgs").fit(X, y).result_
    assert "dual" in dual.solver and dual.converged
    assert dual.objective == pytest.approx(best.objective, rel=1e-4)


@pytest.mark.parametrize("model", ["ovr", "svm", "nbsvm"])
def test_dual_ascent_gives_the_same_weights_on_any_number_of_threads(problem, model, monkeypatch):
    X, y = problem(40, n_rows=600)
    weights = []
    for threads in "1", "3":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        weights.append(LinearClassifier(model=model).fit(X, y).coef_)
    np.testing.assert_array_equal(*weights)


@pytest.mark.parametrize("model", ["logistic", "nbsvm"])
@pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")
def test_without_a_penalty_lazy_sgd_takes_the_steps_of_torch_optim(problem, model):
    X, y = problem()
    options = {"model": model, "optimizer": "sgd", "penalty": "none", "epochs": 3, "batch_size": 32}
    lazy = LinearClassifier(lazy=True, **options).fit(X, y)
    dense = LinearClassifier(momentum=0, **options).fit(X, y)
    np.testing.assert_allclose(lazy.coef_, dense.coef_, atol=1e-5)
    np.testing.assert_allclose(lazy.intercept_, dense.intercept_, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("penalty", ["l2", "elastic_net", "none"])
@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (2, {"bias": False}),
        (20, {}),
        (3, {"model": "ovr", "class_weight": "balanced"}),
        (3, {"model": "nbsvm"}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")
def test_the_compiled_steps_equal_torch_optims(
    problem, monkeypatch, optimizer, penalty, n_classes, options
):
    monkeypatch.setattr(minibatch, "_WEIGHTS_PER_THREAD", 16)
    model = LinearClassifier(
        optimizer=optimizer, penalty=penalty, epochs=3, batch_size=64, **options
    )
    X, y = problem(n_classes)
    scores, curves = model.fit(X, y).decision_function(X), model.result_.curves
    monkeypatch.setattr(optimizers, "FusedSGDOrAdam", optimizers.TorchSGDOrAdam)
    np.testing.assert_allclose(scores, model.fit(X, y).decision_function(X), atol=1e-3)
    np.testing.assert_allclose(curves["train/loss"], model.result_.curves["train/loss"], rtol=1e-4)


@pytest.mark.parametrize("strength", [1e-3, 30.0])
@pytest.mark.parametrize("model", ["logistic", "ovr", "svm"])
@pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")
def test_uniform_decay_equals_the_per_term_penalty(problem, model, strength):
    options = {"optimizer": "sgd", "lazy": True, "strength": strength, "epochs": 2, "batch_size": 4}
    uniform, by_term = (
        LinearClassifier(model=model, **options, **penalty).fit(*problem()).coef_
        for penalty in ({}, {"penalty": "elastic_net", "l1_ratio": 1e-9})
    )
    np.testing.assert_allclose(uniform, by_term, atol=1e-4 * abs(by_term).max())


def test_large_dense_features_converge(problem):
    X, y = problem()
    X = 100 * X.toarray() + 20
    ours = LinearClassifier(C=0.01).fit(X, y)
    peer = LogisticRegression(C=0.01, solver="newton-cholesky", tol=1e-10).fit(X, y)
    assert (ours.predict(X) == peer.predict(X)).mean() > 0.98


@pytest.mark.slow
@each_optimizer
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")
def test_a_fit_repeats_and_makes_no_tensor_without_its_device(problem, options, n_classes):
    X, y = problem(n_classes)
    for penalty in "l2", "elastic_net":
        model = LinearClassifier(device="cpu", epochs=3, penalty=penalty, **options)
        expected = model.fit(X, y, validation=(X, y)).coef_.copy()
        with torch.device("meta"):
            weights = model.fit(X, y, validation=(X, y)).coef_
        np.testing.assert_array_equal(weights, expected)
