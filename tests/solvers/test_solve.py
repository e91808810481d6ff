"""Fits that are solved together give the same results as fits that are solved alone."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer
from textclf_torch._core.device import CPU
from textclf_torch._core.labels import LabelSet
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.errors import ConvergenceWarning, InputError
from textclf_torch.settings.fit import FitSettings
from textclf_torch.settings.solver_choice import fit_bytes
from textclf_torch.solvers import solve as solve_module
from textclf_torch.solvers.checkpoints import Checkpoints
from textclf_torch.solvers.fits import Fit, Targets
from textclf_torch.solvers.solve import solve

SOME_COLUMNS = (range(5, 12), range(20, 38))
MIXED = [
    ({"model": "svm", "C": 0.1}, None),
    ({"model": "logistic", "C": 1}, None),
    ({"model": "nbsvm", "C": 3, "alpha": 0.5}, None),
    ({"model": "svm", "C": 1}, SOME_COLUMNS),
    ({"model": "naive_bayes"}, SOME_COLUMNS),
    ({"model": "svm", "C": 5, "class_weight": "balanced"}, None),
    ({"model": "logistic", "C": 30, "tolerance": 1e-2}, None),
    ({"model": "nbsvm"}, SOME_COLUMNS),
    ({"model": "ovr", "bias": False}, None),
    ({"model": "ovr", "penalty": "weight_decay", "strength": 0.01}, None),
]


def solved(blocks, y, fits, held=None):
    labels = LabelSet.of(y)
    held = None if held is None else BlockMatrix.of(held, CPU)
    targets = Targets(labels, labels.encode(y), CPU)
    return list(solve(BlockMatrix.of(blocks, CPU), targets, fits, held))


def mixed_fits(n_rows):
    random = np.random.default_rng(0)
    return [
        Fit(FitSettings(optimizer="cg", **options), random.integers(0, 3, n_rows) * 1.0, columns)
        for options, columns in MIXED
    ]


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of fits in each batch that was solved."""
    sizes, usual = [], solve_module._solve_batch
    monkeypatch.setattr(
        solve_module, "_solve_batch", lambda *a: sizes.append(len(a[2])) or usual(*a)
    )
    return sizes


@pytest.mark.parametrize(("n_classes", "multilabel"), [(2, False), (4, False), (4, True)])
def test_batched_fits_equal_separate_fits(problem, batch_sizes, n_classes, multilabel):
    (X, y), fits = problem(n_classes, multilabel=multilabel), mixed_fits(300)
    for fit, actual in zip(fits, solved([X], y, fits, [X[:50]]), strict=True):
        (alone,) = solved([X], y, [fit], [X[:50]])
        assert actual.result.steps == alone.result.steps and actual.result.converged
        assert (actual.result.objective or 0) == pytest.approx(
            alone.result.objective or 0, rel=1e-5
        )
        torch.testing.assert_close(actual.linear.table, alone.linear.table, atol=1e-3, rtol=0)
        features = X[:50] if fit.columns is None else X[:50, np.concatenate(fit.columns)]
        expected = features @ alone.linear.table.numpy() + alone.linear.bias.detach().numpy()
        np.testing.assert_allclose(actual.scores, expected, atol=1e-3)
    assert sorted(batch_sizes) == ([2, 2, 3] if n_classes == 4 and not multilabel else [2, 3, 3])


def test_fits_are_batched_to_fit_in_memory(problem, batch_sizes, monkeypatch):
    X, y = problem()
    fits = [Fit(FitSettings(optimizer="cg", C=C), np.ones(300)) for C in range(1, 8)]
    whole = solved([X], y, fits)
    memory = 3 * fit_bytes("cg", 300, 40, 3)
    monkeypatch.setattr(solve_module, "free_memory", lambda _: memory)
    for cut, expected in zip(solved([X], y, fits), whole, strict=True):
        torch.testing.assert_close(cut.linear.table, expected.linear.table, atol=1e-3, rtol=0)
    assert batch_sizes == [7, 3, 2, 2]


def test_a_batch_that_runs_out_of_memory_is_halved(problem, monkeypatch):
    def limited(objectives, *others, usual=solve_module.BatchedFits):
        if len(objectives) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return usual(objectives, *others)

    monkeypatch.setattr(solve_module, "BatchedFits", limited)
    X, y = problem()
    fits = [Fit(FitSettings(optimizer="cg", C=C), np.ones(300)) for C in range(1, 8)]
    expected = [LinearClassifier(C=C).fit(X, y).result_.objective for C in range(1, 8)]
    assert [solution.result.objective for solution in solved([X], y, fits)] == pytest.approx(
        expected, 1e-4
    )


@pytest.mark.parametrize("model", ["svm", "nbsvm", "logistic"])
def test_a_warm_started_path_ends_where_separate_fits_do(problem, model):
    (X, y), weights = problem(), np.ones(300)
    fits = [
        Fit(FitSettings(model=model, C=C, tolerance=1e-7), weights) for C in (0.1, 0.3, 1.0, 0.2)
    ]
    for fit, warm in zip(fits, solved([X], y, fits, [X]), strict=True):
        np.testing.assert_allclose(warm.scores, solved([X], y, [fit], [X])[0].scores, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 3, 20])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "ovr"},
        {"model": "svm"},
        {"optimizer": "cg"},
        {"optimizer": "lbfgs"},
        {"penalty": "l1"},
        {"optimizer": "adam", "epochs": 2},
        {"optimizer": "sgd", "epochs": 2, "lazy": True},
        {"optimizer": "sgd", "epochs": 2, "lazy": True, "penalty": "elastic_net"},
        {"optimizer": "adam", "epochs": 2, "lazy": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")
def test_a_dense_block_gives_the_fit_of_the_same_sparse_columns(problem, options, n_classes):
    X, y = problem(n_classes)
    dense = np.random.default_rng(0).normal(y[:, None] / n_classes / 4, 0.2, (300, 7))
    blocks = [X[:, :25], dense, X[:, 25:]]
    fits = [Fit(FitSettings(C=2, tolerance=1e-8, **options), np.ones(300))]
    (actual,), (expected,) = (
        solved(parts, y, fits) for parts in (blocks, [sp.hstack(blocks, "csr")])
    )
    assert actual.result.solver == expected.result.solver
    assert actual.result.objective == pytest.approx(expected.result.objective, rel=1e-5)
    if "penalty" not in options:
        torch.testing.assert_close(actual.linear.table, expected.linear.table, atol=2e-3, rtol=0)


@pytest.mark.parametrize("model", ["logistic", "svm"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["one long row", "unequal columns", "all zero", "a rare class"])
def test_cg_holds_up_on_awkward_matrices(problem, model, bias, kind):
    X, y = problem(4)
    if kind == "one long row":
        X = sp.diags(np.r_[1e3, np.ones(299)]) @ X
    elif kind == "unequal columns":
        X = X @ sp.diags(np.logspace(-2, 3, 40))
    elif kind == "all zero":
        X = 0 * X
    else:
        y[0] = 4
    settings = {"model": model, "C": 1, "bias": bias}
    actual = LinearClassifier(optimizer="cg", **settings).fit(X, y).result_
    best = LinearClassifier(optimizer="lbfgs", tolerance=1e-9, **settings).fit(X, y).result_
    assert actual.converged and actual.objective <= best.objective * (1 + 2e-4)
    assert (np.diff([value for _, value in actual.curves["train/loss"]]) <= 1e-5).all()


def test_cg_counts_iterations_and_resumes_exactly(problem, tmp_path):
    X, y = problem()
    with pytest.warns(ConvergenceWarning, match=r"conjugate gradients.* 6 "):
        LinearClassifier(optimizer="cg", epochs=6).fit(X, y)
    model = LinearClassifier(optimizer="cg", model="nbsvm")
    with pytest.warns(ConvergenceWarning):
        model.set_params(epochs=4).fit(X, y, checkpoints=Checkpoints(tmp_path / "state", 0))
    resuming = Checkpoints(None, resume=tmp_path / "state")
    resumed = model.set_params(epochs=None).fit(X, y, checkpoints=resuming).coef_
    np.testing.assert_array_equal(resumed, model.fit(X, y).coef_)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "label", "model"),
    [("banking77/train.csv", "category", "logistic"), ("reuters/train.jsonl.gz", "labels", "svm")],
)
def test_cg_reaches_the_dual_solvers_objective_on_real_texts(shared_data, name, label, model):
    rows = read_corpus(shared_data / name, ReadOptions(label=label), training=False)
    X = TextVectorizer(word_ngrams=(1, 1)).fit_transform(rows.texts)
    settings = {"model": model, "device": "cpu"} | ({"threshold": 0.5} if rows.multilabel else {})
    dual, cg = (
        LinearClassifier(optimizer=optimizer, **settings).fit(X, rows.labels).result_
        for optimizer in ("auto", "cg")
    )
    assert cg.objective == pytest.approx(dual.objective, rel=1e-4) and cg.steps <= 80


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"penalty": "l1"}, 'L2.*`penalty="l1"`'),
        ({"penalty": "none"}, 'L2.*`penalty="none"`'),
        ({"loss": "focal"}, '`loss="focal"`'),
        ({"model": "naive_bayes"}, '`model="naive_bayes"`'),
        ({"lr": 0.1}, "`lr=0.1`"),
    ],
)
def test_what_cg_cannot_solve_is_refused_by_name(corpus, options, words):
    with pytest.raises(InputError, match=words):
        TextClassifier(optimizer="cg", **options).fit(*corpus(30))


def test_cg_refuses_a_stream(corpus):
    with pytest.raises(InputError, match=r'`optimizer="cg"`.*in memory'):
        TextClassifier(optimizer="cg").fit_stream([corpus(30)])
