"""Raw text to a model, to labels and to intervals."""

import random
import re
from functools import partial
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from fasttext import train_supervised
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, precision_recall_fscore_support
from sklearn.pipeline import make_pipeline

from speed.bench import Bench, Row, Rows, Sets, amount, line
from speed.timing import median, once, warm_median
from textclf_torch import TextClassifier
from textclf_torch._core.labels import LabelSet
from textclf_torch._kernels.threads import thread_count
from textclf_torch.evaluation import evaluate
from textclf_torch.settings.command_settings import ScoringSettings

# The vector size of fastText's paper, several times quicker than its default of 100.
_FASTTEXT = {"epoch": 25, "wordNgrams": 2, "dim": 10, "lr": 0.5, "verbose": 0}
_CALLS = 200


def fasttext(bench: Bench) -> Rows:
    """fastText's texts are lowercased, tokenized, shuffled and written outside its time."""
    train, test = bench.imdb
    model = TextClassifier(device=bench.device)
    ours = warm_median(partial(model.fit, train.texts, train.labels))
    pairs = zip(train.labels, train.texts, strict=True)
    lines = [f"__label__{label} {_spaced(text)}\n" for label, text in pairs]
    random.Random(0).shuffle(lines)
    with TemporaryDirectory() as folder:
        path = Path(folder, "train.txt")
        path.write_text("".join(lines), "utf-8")
        peer = median(partial(train_supervised, str(path), thread=thread_count(), **_FASTTEXT))

    our_labels = warm_median(partial(model.predict, test.texts))
    their_labels = median(partial(peer.result.predict, [_spaced(text) for text in test.texts]))
    predicted = [labels[0].removeprefix("__label__") for labels in their_labels.result[0]]
    found, theirs = (accuracy_score(test.labels, side) for side in (our_labels.result, predicted))
    assert found >= theirs
    notes = f"accuracy {found:.3f} against {theirs:.3f}"
    yield Row("raw text to model, IMDB", ours.seconds, "fastText", peer.seconds, notes)
    work = f"predicting {len(test):,} raw IMDB texts"
    yield Row(work, our_labels.seconds, "fastText", their_labels.seconds)


def _spaced(text: str) -> str:
    return " ".join(re.findall(r"\w+|\S", text.lower()))


def autotune(bench: Bench) -> Rows:
    """`model=auto` beside fastText's own search, which is given as long, and four times as long."""
    for name, sets in (
        ("20 Newsgroups", bench.newsgroups),
        ("IMDB", bench.imdb),
        ("Banking77", bench.banking77),
    ):
        train, test = sets
        model = TextClassifier(model="auto", device=bench.device)
        seconds = once(partial(model.fit, train.texts, train.labels)).seconds
        ours = f"{model.score(test.texts, test.labels):.3f} in {amount(seconds)}"
        theirs = "; ".join(_autotuned(sets, ceil(factor * seconds)) for factor in (1, 4))
        yield line(
            f"accuracy of `model=auto`, {name}", ours, f"fastText's autotune: {theirs}", "", ""
        )


def _autotuned(sets: Sets, limit: int) -> str:
    """Tune on a tenth of the training rows. fastText then trains once more, past its limit."""
    train, test = sets
    pairs = zip(train.labels, train.texts, strict=True)
    lines = [f"__label__{label} {_spaced(text)}\n" for label, text in pairs]
    random.Random(0).shuffle(lines)
    with TemporaryDirectory() as folder:
        fitted, held = Path(folder, "train.txt"), Path(folder, "validation.txt")
        held.write_text("".join(lines[: len(lines) // 10]), "utf-8")
        fitted.write_text("".join(lines[len(lines) // 10 :]), "utf-8")
        options = {"autotuneValidationFile": str(held), "autotuneDuration": limit, "verbose": 0}
        try:
            peer = once(partial(train_supervised, str(fitted), thread=thread_count(), **options))
        except RuntimeError:  # It had no time to train even once.
            return f"no model in {limit} s"
    answers = peer.result.predict([_spaced(text) for text in test.texts])[0]
    predicted = [labels[0].removeprefix("__label__") for labels in answers]
    return f"{accuracy_score(test.labels, predicted):.3f} in {amount(peer.seconds)}"


def one_text(bench: Bench) -> Rows:
    train, test = bench.banking77
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression(solver="sag"))

    def predict_each(model: Any) -> None:
        for text in test.texts[:_CALLS]:
            model.predict([text])

    ours, peer = (
        warm_median(partial(predict_each, model.fit(train.texts, train.labels)))
        for model in (TextClassifier(device=bench.device), pipeline)
    )
    work = "predicting one short text, Banking77"
    yield Row(work, ours.seconds / _CALLS, "scikit-learn pipeline", peer.seconds / _CALLS)


def bootstrap(bench: Bench) -> Rows:
    train, test = bench.newsgroups
    labels = LabelSet.of(train.labels)
    model = TextClassifier(device=bench.device).fit(train.texts, train.labels)
    gold, predicted = labels.encode(test.labels), labels.encode(model.predict(test.texts))

    def loop() -> None:
        for rows in np.random.default_rng(0).integers(len(gold), size=(_CALLS, len(gold))):
            pair = gold[rows], predicted[rows]
            accuracy_score(*pair)
            for beta in 1, 2:
                precision_recall_fscore_support(*pair, beta=beta, average="macro")

    ours = (
        warm_median(partial(evaluate, gold, predicted, labels.names)).seconds
        / ScoringSettings.resamples
    )
    work = f"a bootstrap resample of {len(gold):,} rows"
    notes = "accuracy, and macro precision, recall, F1 and F2; ours adds each label's F scores"
    yield Row(work, ours, "scikit-learn's metrics", median(loop).seconds / _CALLS, notes)
