"""A GPU fits and predicts as the CPU does."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer, load, runs
from textclf_torch._kernels import sparse
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.errors import DataWarning, OutOfMemoryError
from textclf_torch.features.device import blocks
from textclf_torch.losses import FocalLoss
from textclf_torch.solvers.checkpoints import Checkpoints

OPTIMIZERS = {
    "lbfgs": {"optimizer": "lbfgs", "epochs": 4},
    "sgd": {"optimizer": "sgd", "epochs": 2, "batch_size": 32},
    "adam": {"optimizer": "adam", "epochs": 2, "batch_size": 32},
    "custom": {"optimizer": torch.optim.Adagrad, "lr": 0.5, "epochs": 2, "batch_size": 32},
}
TASKS = {"binary": (2, False), "classes": (3, False), "tags": (3, True)}
pytestmark = pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _small_work_takes_the_paths_of_large_work(monkeypatch):
    monkeypatch.setattr(sparse, "_LONGEST_BAG", 16)
    monkeypatch.setattr(blocks, "_MIN_DEVICE_CHARACTERS", 100)


def both(kind, *data, **options):
    """Return a fit on the CPU, and the same on the device."""
    return [kind(device=name, **options).fit(*data) for name in ("cpu", "cuda")]


def task(problem, name):
    """Return a matrix and labels, and the settings that skip multilabel threshold tuning."""
    n_classes, multilabel = TASKS[name]
    return problem(n_classes, 90, multilabel=multilabel), {"threshold": 0.5} if multilabel else {}


# Every optimizer meets every penalty, and every model meets every penalty.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "model", "penalty", "name"),
    [
        ("lbfgs", "logistic", "l2", "classes"),
        ("lbfgs", "svm", "l1", "binary"),
        ("lbfgs", "nbsvm", "elastic_net", "tags"),
        ("sgd", "nbsvm", "l2", "classes"),
        ("sgd", "logistic", "l1", "binary"),
        ("sgd", "ovr", "elastic_net", "tags"),
        ("adam", "ovr", "l2", "classes"),
        ("adam", "nbsvm", "l1", "binary"),
        ("adam", "svm", "elastic_net", "tags"),
        ("custom", "svm", "l2", "classes"),
        ("custom", "ovr", "l1", "binary"),
        ("custom", "logistic", "elastic_net", "tags"),
    ],
)
def test_each_optimizer_takes_the_cpus_steps(device, problem, model, optimizer, penalty, name):
    data, settings = task(problem, name)
    settings |= OPTIMIZERS[optimizer] | {"model": model, "penalty": penalty, "C": 4}
    cpu, other = both(LinearClassifier, *data, **settings)
    assert other.linear_.weight.device == device and abs(cpu.coef_).max() > 0.1
    assert other.result_.objective == pytest.approx(cpu.result_.objective, rel=1e-5)
    np.testing.assert_allclose(other.coef_, cpu.coef_, atol=2e-4)
    np.testing.assert_allclose(other.intercept_, cpu.intercept_, atol=2e-4)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("logistic", "classes"),
        ("logistic", "tags"),
        ("ovr", "classes"),
        ("svm", "binary"),
        ("nbsvm", "tags"),
    ],
)
def test_the_default_solver_is_cg_and_reaches_the_cpus_optimum(device, problem, model, name):
    data, settings = task(problem, name)
    weights = np.random.default_rng(0).uniform(0.5, 2, 90)
    settings |= {"model": model, "C": 2, "class_weight": "balanced", "tolerance": 1e-9}
    cpu, other = both(LinearClassifier, *data, weights, **settings)
    assert other.result_.solver == "conjugate gradients" and other.result_.converged
    assert other.result_.objective == pytest.approx(cpu.result_.objective, rel=1e-6)
    np.testing.assert_allclose(other.coef_, cpu.coef_, atol=1e-3)
    np.testing.assert_allclose(other.intercept_, cpu.intercept_, atol=1e-3)


@pytest.mark.parametrize("name", ["binary", "classes"])
def test_l1_finds_the_cpus_zeros(device, problem, name):
    data, settings = task(problem, name)
    cpu, other = both(LinearClassifier, *data, penalty="l1", C=2, tolerance=1e-8, **settings)
    assert other.linear_.weight.device == device and "OWL-QN" in other.result_.solver
    assert other.result_.objective == pytest.approx(cpu.result_.objective, rel=1e-5)
    assert ((other.coef_ == 0) == (cpu.coef_ == 0)).all() and (cpu.coef_ == 0).any()


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("multinomial", "classes"),
        ("binarized", "binary"),
        ("bernoulli", "tags"),
        ("complement", "classes"),
    ],
)
def test_naive_bayes_has_the_cpus_weights(device, problem, variant, name):
    data, settings = task(problem, name)
    settings |= {"model": "naive_bayes", "variant": variant, "class_weight": "balanced"}
    cpu, other = both(LinearClassifier, *data, **settings)
    assert other.linear_.weight.device == device
    np.testing.assert_allclose(other.coef_, cpu.coef_, atol=1e-5)
    np.testing.assert_allclose(other.intercept_, cpu.intercept_, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["cg", "lbfgs", "adam"])
def test_a_fit_repeats_exactly(device, problem, optimizer):
    settings = OPTIMIZERS.get(optimizer, {}) | {"device": "cuda"}
    first, second = (LinearClassifier(**settings).fit(*problem()).coef_ for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_lazy_steps_are_taken_on_the_cpu(device, problem):
    with pytest.warns(DataWarning, match=r"`lazy=True`.*CPU"):
        cpu, other = both(LinearClassifier, *problem(), optimizer="adam", lazy=True, epochs=2)
    assert other.linear_.weight.is_cpu
    np.testing.assert_array_equal(other.coef_, cpu.coef_)


TEXT_MODELS = {
    "calibrated": {"model": "svm", "calibrate": True, "class_weight": "balanced"},
    "focal": {"loss": FocalLoss(), "C": 1},
    "small": {"max_megabytes": 0.005},
    "target": {"target_accuracy": 0.9},
    "selected": {"features": TextVectorizer(select="chi2", select_k=20)},
    "reduced": {"features": TextVectorizer(reduce="lsa", n_components=5)},
    "hashed": {"features": TextVectorizer(n_buckets=256, min_df=2)},
    "columns": {"numeric": "rating", "categorical": "channel"},
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_text_model_predicts_as_on_the_cpu(device, corpus, name):
    def table(seed):
        texts, labels = corpus(45, lean=0.6, seed=seed)
        return {"text": texts, "rating": np.arange(45) % 5, "channel": list("abc") * 15}, labels

    settings = TEXT_MODELS[name] | ({} if name == "target" else {"tolerance": 1e-8})
    cpu, other = both(TextClassifier, *table(0), **settings)
    # Pruning and calibration start from fits that stop early, each solver in its own way.
    tolerance = 0.01 if name in ("small", "calibrated", "target") else 5e-4
    new = table(1)[0]
    np.testing.assert_allclose(other.predict_proba(new), cpu.predict_proba(new), atol=tolerance)


@pytest.mark.parametrize("name", ["binary", "tags", "columns"])
def test_auto_is_what_the_same_code_gives_on_the_cpu(device, corpus, name):
    texts, labels = corpus(120, ("a", "b") if name == "binary" else ("a", "b", "c"), lean=0.5)
    if name == "tags":
        labels = [
            [label, "d"] if "a1 " in text else [label]
            for text, label in zip(texts, labels, strict=True)
        ]
    table = {"text": texts, "rating": np.arange(120) % 5}
    columns = {"numeric": "rating"} if name == "columns" else {}
    cpu, other = both(TextClassifier, table, labels, model="auto", optimizer="cg", **columns)
    assert other.linear_.weight.device == device
    assert other.search_["chosen"] == cpu.search_["chosen"]
    assert other.search_["cv"]["log_loss"] == pytest.approx(cpu.search_["cv"]["log_loss"], rel=1e-3)
    np.testing.assert_allclose(other.predict_proba(table), cpu.predict_proba(table), atol=2e-3)


def test_the_train_command_on_real_texts_scores_as_on_the_cpu(device, shared_data, tmp_path):
    files, options = {}, ReadOptions(label="category")
    for part in "train", "test":
        rows = read_corpus(shared_data / f"banking77/{part}.csv", options, training=False)
        kept = sorted(set(rows.labels))[:5]
        pairs = zip(rows.texts, rows.labels, strict=True)
        lines = [
            f"__label__{label} {' '.join(text.split())}\n" for text, label in pairs if label in kept
        ]
        (file := tmp_path / f"{part}.txt").write_text("".join(lines), "utf-8")
        files[part] = file
    cpu, other = (
        runs.train(**files, model="auto", device=name, folder=tmp_path / name).metrics
        for name in ("cpu", "cuda")
    )
    assert other["fit"]["device"] == str(device)
    assert other["test"]["accuracy"] == pytest.approx(cpu["test"]["accuracy"], abs=0.003)
    assert other["test"]["log_loss"] == pytest.approx(cpu["test"]["log_loss"], rel=0.03)


def test_a_saved_model_counts_and_predicts_on_the_device(device, corpus, tmp_path):
    features = TextVectorizer(char_ngrams=(3, 4), word_pairs=2, first_words=3)
    TextClassifier(features=features, device="cpu").fit(*corpus(60)).save(tmp_path)
    texts = [*corpus(40, seed=1)[0], "", "zzz"]
    cpu, other = (load(tmp_path, name).predict_table(texts) for name in ("cpu", "cuda"))
    np.testing.assert_allclose(other.probabilities, cpu.probabilities, atol=1e-6)
    assert other.has_known_feature.tolist() == [True] * 40 + [False] * 2


def test_a_pickled_model_holds_nothing_of_the_device(device, corpus):
    texts, labels = corpus(60)
    model = TextClassifier(device="cuda").fit(texts, labels)
    expected, again = model.predict_proba(texts), pickle.loads(pickle.dumps(model))
    assert model.linear_.weight.device == device and again.linear_.weight.is_cpu
    np.testing.assert_allclose(again.predict_proba(texts), expected, atol=1e-6)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_stream_with_early_stopping_equals_the_cpus(device, corpus, tmp_path, on_disk):
    cpu, other = (
        TextClassifier(
            features=TextVectorizer(n_buckets=4096), optimizer="lbfgs", patience=3, device=name
        ).fit_stream([corpus(100)], corpus(30, seed=1), scratch=tmp_path if on_disk else None)
        for name in ("cpu", "cuda")
    )
    assert other.linear_.weight.device == device and other.result_.steps == cpu.result_.steps
    np.testing.assert_array_equal(other.vectorizer_.idf_, cpu.vectorizer_.idf_)
    np.testing.assert_allclose(other.coef_, cpu.coef_, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("auto", "cpu"),
        ("auto", "cuda"),
        ("l1", "cuda"),
        ("lbfgs", "cpu"),
        ("sgd", "cuda"),
        ("adam", "cpu"),
        ("adam", "cuda"),
        ("custom", "cpu"),
    ],
)
def test_a_checkpoint_resumes_on_the_other_device(device, problem, tmp_path, name, first):
    class Stopping(Checkpoints):
        def after_step(self, optimizer, progress):
            super().after_step(optimizer, progress)
            raise KeyboardInterrupt

    data, path = problem(), tmp_path / "checkpoint"
    settings = {"auto": {}, "l1": {"penalty": "l1"}, **OPTIMIZERS}[name] | {"C": 1}
    begun = LinearClassifier(device=first, **settings)
    with pytest.raises(KeyboardInterrupt):
        begun.fit(*data, checkpoints=Stopping(path, 0))
    ended = LinearClassifier(device="cuda" if first == "cpu" else "cpu", **settings)
    resumed = ended.fit(*data, checkpoints=Checkpoints(None, resume=path)).result_
    unbroken = begun.fit(*data).result_
    assert resumed.objective == pytest.approx(unbroken.objective, rel=1e-5)
    assert resumed.curves["train/loss"][0] == unbroken.curves["train/loss"][0]


def test_running_out_of_the_devices_memory_is_a_clear_error(device, problem, monkeypatch):
    def failing(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(sparse, "_bag_sums", failing)
    with pytest.raises(OutOfMemoryError, match=r'GPU.* 40 features x 3 labels.*"cpu"'):
        LinearClassifier(device="cuda").fit(*problem())


def test_no_bag_of_the_transposed_product_is_long(device, monkeypatch):
    matrix = sp.csr_matrix(np.random.default_rng(0).random((200, 6)) < [1, 0, 0.5, 0.02, 0, 0])
    lengths, usual = [], sparse._bag_sums

    def watched(rows, dense, offsets, *weights):
        lengths.append(int(offsets.diff().max()))
        return usual(rows, dense, offsets, *weights)

    monkeypatch.setattr(sparse, "_bag_sums", watched)
    slopes = torch.randn(200, 3)
    product = sparse.SparseRows.from_scipy(matrix, device).transposed_product(slopes.to(device))
    np.testing.assert_allclose(product.cpu(), matrix.T @ slopes.numpy(), atol=1e-4)
    assert max(lengths) == 16
