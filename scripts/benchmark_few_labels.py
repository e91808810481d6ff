"""Measure learning from few labels, and print the tables of docs/methods/labels.md.

    python scripts/benchmark_few_labels.py DATA_FOLDER [PART ...] [--encoder base]

The parts are banking, harm, uneven, rejection, speed and growth. Only the last two are timed.
"""

import argparse
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmark_accuracy import read
from benchmark_blocks import draw

from textclf_torch import TextClassifier, runs
from textclf_torch.data import Corpus, ReadOptions, holdout, read_corpus
from textclf_torch.data.copies import new_texts
from textclf_torch.features.base import Inputs
from textclf_torch.features.encoder.encoding import Encoder
from textclf_torch.features.encoder.network import resolve_precision
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.fit import fit
from textclf_torch.training.rows import LabelledRows

Table = Iterator[list[Any]]
_DRAWS, _OTHER = range(3), "other"


def classifier(encoder: str, **settings: Any) -> TextClassifier:
    fastest: Any = resolve_precision("auto", torch.device("cpu"))
    return TextClassifier(model="auto", encoder=encoder, encoder_precision=fastest, **settings)


def accuracies(encoder: str, rows: Corpus, pool: Corpus, test: Corpus, distil: bool) -> list[float]:
    """Return test accuracies: from `rows` alone, with label names, and with `pool`'s texts too.

    With `distil`, a fourth accuracy is that of the distilled student.
    """
    classes: list[Any] = sorted(set(map(str, pool.labels)))
    texts = [pool.texts[row] for row in new_texts(pool.texts, rows.texts + test.texts)]
    scores = [np.nan]
    if rows:
        # Replace the labels by numbers, so that the model cannot learn from their names.
        y, gold = (list(map(classes.index, part.labels)) for part in (rows, test))
        scores = [classifier(encoder).fit(rows.texts, y).score(test.texts, gold)]
    variants = [(None, False), (texts, False)]
    if distil:
        variants.append((texts, True))
    for unlabelled, student in variants:
        model = classifier(encoder, encoder_distill=student)
        model.fit(rows.texts, rows.labels, label_names=classes, unlabelled=unlabelled)
        scores.append(model.score(test.texts, test.labels))
    return scores


def means(results: list[list[float]]) -> list[str]:
    return ["" if np.isnan(mean) else f"{100 * mean:.1f}" for mean in np.mean(results, 0)]


def banking(folder: Path, encoder: str) -> Table:
    train, test = read(folder, "banking77")
    yield ["rows a class", "rows alone", "with names", "and unlabelled texts", "distilled"]
    for size in 0, 2, 5, 10:
        draws = [draw(train, size, seed) for seed in (_DRAWS if size else [0])]
        yield [size, *means([accuracies(encoder, rows, train, test, True) for rows in draws])]


def harm(folder: Path, encoder: str) -> Table:
    """Check on four other sets that label names and unlabelled texts do not lower accuracy."""
    yield ["set", "rows a class", "rows alone", "with names", "and unlabelled texts"]
    for name in "trec", "sst2", "sms_spam", "hotel_reviews_zh":
        train, test = _spam(folder) if name == "sms_spam" else read(folder, name)
        used = "multilingual" if name == "hotel_reviews_zh" else encoder
        for size in 5, 50:
            draws = [draw(train, size, seed) for seed in _DRAWS]
            yield [
                name,
                size,
                *means([accuracies(used, rows, train, test, False) for rows in draws]),
            ]
        draws = [train.take(holdout(train.labels, 0.1, seed).train) for seed in _DRAWS]
        yield [name, "90%", *means([accuracies(used, rows, train, test, False) for rows in draws])]


def uneven(folder: Path, encoder: str) -> Table:
    """Measure Banking77 with skewed classes, where the kth class keeps 5 / k of its texts.

    The test rows are weighted in the same way. The last column adds 1,000 of TREC's questions to
    the unlabelled texts, as texts that belong to no class.
    """
    train, test = read(folder, "banking77")
    strays = read(folder, "trec")[0].texts[:1000]
    yield ["rows a class", "with names", "uneven texts", "and texts of no class"]
    for size in 0, 5:
        results = []
        for seed in _DRAWS:
            random = np.random.default_rng(seed)
            rows = draw(train, size, seed)
            names = random.permutation(np.unique(train.labels)).tolist()
            kept = {name: min(1, 5 / rank) for rank, name in enumerate(names, 1)}
            chosen = random.random(len(train)) < [kept[label] for label in train.labels]
            texts = [
                train.texts[row]
                for row in new_texts(train.texts, rows.texts + test.texts)
                if chosen[row]
            ]
            weights = [kept[label] for label in test.labels]
            scores = []
            for unlabelled in None, texts, texts + strays:
                model = classifier(encoder)
                model.fit(rows.texts, rows.labels, label_names=names, unlabelled=unlabelled)
                scores.append(np.average(model.predict(test.texts) == test.labels, weights=weights))
            results.append(scores)
        yield [size, *means(results)]


def _spam(folder: Path) -> tuple[Corpus, Corpus]:
    options = ReadOptions(format="tsv", columns=["label", "text"])
    corpus = read_corpus(folder / "sms_spam" / "SMSSpamCollection", options, training=True)
    train, test = holdout(corpus.labels, 0.2, 0, copies=corpus.texts)
    return corpus.take(train), corpus.take(test)


def rejection(folder: Path, encoder: str) -> Table:
    """Compare `out_of_scope` with abstaining, when 20 of Banking77's classes are out of scope.

    Training gets 100 out-of-scope rows. For "seen", those and the test's come from all 20 classes.
    For "unseen", training's come from 10 of the classes, and the test's from the other 10.
    """
    train, test = read(folder, "banking77")
    yield ["way", "ROC area", "in-scope accuracy", "out-of-scope recall"]
    results: dict[str, list[list[float]]] = {}
    for seed in _DRAWS:
        random = np.random.default_rng(seed)
        held = random.permutation(np.unique(train.labels))[:20]
        inside = np.flatnonzero(~np.isin(train.labels, held))
        known = train.take(inside)
        plain = classifier(encoder).fit(known.texts, known.labels)
        for way, shown, tested in ("seen", held, held), ("unseen", held[:10], held[10:]):
            others = random.permutation(np.flatnonzero(np.isin(train.labels, shown)))[:100]
            rows = train.take([*inside, *others])
            part = test.take(np.flatnonzero(~np.isin(test.labels, np.setdiff1d(held, tested))))
            y, gold = (
                np.where(np.isin(corpus.labels, held), _OTHER, corpus.labels)
                for corpus in (rows, part)
            )
            model = classifier(encoder, out_of_scope=_OTHER).fit(rows.texts, y)
            rejected: Any = model.evaluate(part.texts, gold, resamples=0).out_of_scope
            scores = [rejected.roc_auc, rejected.in_scope_accuracy, rejected.recall]
            results.setdefault(f"`out_of_scope`, {way} kinds", []).append(scores)
            abstaining = _abstaining(plain, part, gold, scores[1])
            results.setdefault(f"abstaining, {way} kinds", []).append(abstaining)
    yield from ([way, *means(scores)] for way, scores in results.items())


def _abstaining(
    model: TextClassifier, test: Corpus, gold: np.ndarray, accuracy: float
) -> list[float]:
    """Reject by low confidence, at the highest threshold that keeps this in-scope `accuracy`.

    Return the ROC area, the in-scope accuracy and the out-of-scope recall.
    """
    answers = model.predict_table(test.texts)
    outside = gold == _OTHER
    right = np.array(answers.names) == gold
    level = np.sort(answers.confidence[right])[::-1][: round(accuracy * (~outside).sum())][-1]
    kept = answers.confidence >= level
    area = roc_auc_score(outside, -answers.confidence)
    return [area, (right & kept)[~outside].mean(), (~kept)[outside].mean()]


def speed(folder: Path, encoder: str) -> Table:
    import pyarrow

    train, _ = read(folder, "banking77")
    rows = draw(train, 5, 0)
    table = pyarrow.table({"text": rows.texts, "label": rows.labels})
    settings = {"model": "auto", "encoder": encoder, "encoder_distill": True, "test_size": 0}
    yield ["student, texts a second", "teacher", "ratio"]
    results = []
    for _ in _DRAWS:
        with TemporaryDirectory() as out:
            run: Any = runs.train(table, out, unlabelled=folder / "banking77/train.csv", **settings)
        both = run.metrics["distillation"]
        results.append([both[name]["texts_per_second"] for name in ("student", "teacher")])
    student, teacher = map(statistics.median, zip(*results, strict=True))
    yield [f"{student:,.0f}", f"{teacher:,.0f}", f"{student / teacher:.0f}x"]


def growth(folder: Path, encoder: str) -> Table:
    """Time the fit alone, on noisy copies of Banking77's vectors."""
    train, test = read(folder, "banking77")
    settings = TextSettings(model="auto", encoder=encoder)
    vectors = Encoder.of(settings).vectors(train.texts)
    rows = draw(train, 5, 0)
    random = np.random.default_rng(0)
    yield ["unlabelled texts", "fit, s", "peak memory, GB", "accuracy"]
    for n_texts in 10_000, 100_000, 1_000_000:
        copies = vectors[np.arange(n_texts) % len(vectors)]
        for part in np.array_split(copies, 100):
            part += 0.005 * random.standard_normal(part.shape, np.float32)
            part /= np.linalg.norm(part, axis=2, keepdims=True)
        texts = Inputs([f"text {number}" for number in range(n_texts)], {"encoder": copies})
        labelled = LabelledRows.of(Inputs(rows.texts), rows.labels).with_texts(None, texts)
        started = time.perf_counter()
        model = fit(settings, labelled)
        seconds = time.perf_counter() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        accuracy = np.mean(np.array(model.predict(Inputs(test.texts)).names) == test.labels)
        yield [f"{n_texts:,}", f"{seconds:.0f}", f"{peak:.1f}", f"{100 * accuracy:.1f}"]


def main() -> None:
    parts = {part.__name__: part for part in (banking, harm, uneven, rejection, speed, growth)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder that has a subfolder for each data set")
    parser.add_argument("parts", nargs="*", help="which tables to print (default: all)")
    parser.add_argument("--encoder", default="small", help="the encoder for the English sets")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.parts if name not in parts]:
        parser.error(f"there is no part named {unknown[0]}. Choose from {', '.join(parts)}.")
    warnings.simplefilter("ignore")
    for name in arguments.parts or parts:
        for number, row in enumerate(parts[name](arguments.data, arguments.encoder)):
            print(f"| {' | '.join(map(str, row))} |", flush=True)
            if number == 0:
                print(f"{'| --- ' * len(row)}|")
        print()


if __name__ == "__main__":
    main()
