"""Fitting a ready matrix, which scikit-learn made, to an equal objective or an equal accuracy."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import SGDClassifier

from speed.bench import Bench, Row, Rows, Sets
from speed.problems import Problem, Solvers
from speed.timing import fastest, median, warm_median
from textclf_torch import LinearClassifier, TextVectorizer
from textclf_torch._core.labels import LabelSet

MODEL_A = {"stop_words": "english", "max_features": 5000}
_MODEL_B = {"stop_words": "english", "max_features": 20_000, "ngram_range": (1, 2), "min_df": 2}
_TOLERANCES = [10 ** (1 - step / 2) for step in range(17)]
_EPOCHS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48
_SKLEARN_TOLERANCE = 1e-4


def softmax(bench: Bench) -> Rows:
    a = problem_of(bench.newsgroups, TfidfVectorizer(**MODEL_A), "logistic", 1)
    yield _at_defaults(bench, "L2 softmax, model A", a, "lbfgs")
    banking = problem_of(bench.banking77, TfidfVectorizer(ngram_range=(1, 2)), "logistic", 10)
    for name, problem in ("model A", a), ("Banking77", banking):
        peers = problem.sklearn(["sag", "saga", "newton-cg", "lbfgs"])
        yield _to_objective(bench, f"L2 softmax, {name}", problem, "`LogisticRegression`", peers)


def l1(bench: Bench) -> Rows:
    b = problem_of(bench.newsgroups, TfidfVectorizer(**_MODEL_B), "logistic", 0.5, "l1")
    work = "L1 softmax, model B"
    yield _at_defaults(bench, work, b, "saga")
    yield _to_objective(bench, work, b, "`LogisticRegression`", b.sklearn(["saga"]))


def one_vs_rest(bench: Bench) -> Rows:
    for name, sets, ngrams in (
        ("20 Newsgroups", bench.newsgroups, (1, 1)),
        ("Banking77", bench.banking77, (1, 2)),
        ("Reuters", bench.reuters, (1, 1)),
    ):
        yield from _liblinear(bench, f"one-vs-rest {{}}, {name}", sets, word_ngrams=ngrams)


def binary(bench: Bench) -> Rows:
    return _liblinear(bench, "binary {}, IMDB bigrams", bench.imdb, min_df=2)


def minibatch(bench: Bench) -> Rows:
    for size, ngrams in (5000, (1, 1)), (500_000, (1, 2)):
        features = TextVectorizer(
            tokenizer="sklearn",
            stop_words="english",
            word_ngrams=ngrams,
            max_features=size,
            min_phrase_df=1,
        )
        yield from _to_accuracy(bench, features)


def problem_of(sets: Sets, vectorizer: Any, model: str, C: float, penalty: str = "l2") -> Problem:
    texts, labels = sets.train.texts, sets.train.labels
    targets = LabelSet.of(labels).encode(labels).astype(np.int64)
    return Problem(vectorizer.fit_transform(texts), targets, model, C, penalty)


def _liblinear(bench: Bench, work: str, sets: Sets, **features: Any) -> Rows:
    for loss, model, C in ("logistic", "ovr", 10), ("SVM", "svm", 1):
        problem = problem_of(
            sets, TextVectorizer(tokenizer="sklearn", min_phrase_df=1, **features), model, C
        )
        peers = problem.liblinear()
        yield _to_objective(bench, work.format(loss), problem, "LIBLINEAR", peers)


def _at_defaults(bench: Bench, work: str, problem: Problem, solver: str) -> Row:
    ours = warm_median(partial(problem.ours, bench.device))
    peers = problem.sklearn([solver]).items()
    runs = {name: median(partial(fit, _SKLEARN_TOLERANCE)) for name, fit in peers}
    name = min(runs, key=lambda name: runs[name].seconds)
    found, theirs = (problem.objective(run.result) for run in (ours, runs[name]))
    assert found <= theirs * (1 + 1e-4)
    peer, notes = f"`LogisticRegression` ({name})", f"objective {found:.6f} against {theirs:.6f}"
    return Row(f"{work}, default tolerances", ours.seconds, peer, runs[name].seconds, notes)


def _to_objective(bench: Bench, work: str, problem: Problem, library: str, peers: Solvers) -> Row:
    goal = 1.001 * problem.objective(problem.ours(bench.device, 1e-6))
    ours, peer = (
        fastest(side, _TOLERANCES, lambda model: problem.objective(model) <= goal)
        for side in ({"ours": partial(problem.ours, bench.device)}, peers)
    )
    notes = f"tolerances {ours.effort:.1g} and {peer.effort:.1g}"
    name = f"{library} ({peer.name})"
    return Row(f"{work}, to 0.1%", ours.seconds, name, peer.seconds, notes)


def _to_accuracy(bench: Bench, vectorizer: TextVectorizer) -> Rows:
    """Both sides minimise the same one-vs-rest logistic objective, at `SGDClassifier`'s penalty."""
    train, test = bench.newsgroups
    matrix, held_out = vectorizer.fit_transform(train.texts), vectorizer.transform(test.texts)
    labels, strength = np.array(train.labels), SGDClassifier().alpha

    def lazy(epochs: int) -> LinearClassifier:
        options: dict[str, Any] = {"optimizer": "sgd", "epochs": epochs, "strength": strength}
        model = LinearClassifier(model="ovr", lazy=True, device=bench.device, **options)
        return model.fit(matrix, labels)

    def sgd(threads: int, epochs: int) -> SGDClassifier:
        model = SGDClassifier("log_loss", max_iter=epochs, n_jobs=threads, random_state=0)
        return model.fit(matrix, labels)

    def reached(model: Any) -> bool:
        return model.score(held_out, test.labels) >= goal - 0.002

    peers = {"all threads": partial(sgd, -1), "1 thread": partial(sgd, 1)}
    whole = median(partial(sgd, -1, 1000))
    goal = whole.result.score(held_out, test.labels)
    lazy(1)
    ours, peer = (fastest(side, _EPOCHS, reached) for side in ({"ours": lazy}, peers))
    work = f"lazy SGD, 20 Newsgroups, {matrix.shape[1]:,} features"
    for how, name, epochs, seconds in (
        ("peer's own stopping rule", "all threads", whole.result.n_iter_, whole.seconds),
        ("fewest epochs", peer.name, peer.effort, peer.seconds),
    ):
        notes = f"accuracy {goal:.3f}; epochs: {ours.effort} and {epochs}"
        yield Row(f"{work}, {how}", ours.seconds, f"`SGDClassifier` ({name})", seconds, notes)
