"""Measure whether a model that was tuned for a target score reaches it on fresh rows."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_accuracy import read

from textclf_torch import TextClassifier

_DRAWS, _SIZES, _MOST_FRESH = 20, (300, 1000, 5000), 3000
# Each set, and the class that its targets for precision and recall are about.
_SETS = {"sst2": None, "imdb": None, "trec": "HUM"}


def targets(folder: Path) -> Iterator[list[str]]:
    """Each cell has the score on fresh rows, the coverage, and how many draws answer nothing.

    Coverage is the recall under a target for precision, and the share of rows that are answered
    under one for accuracy. Under a target for recall, the precision stands in its place.
    """
    yield ["set", "target", *(f"{size:,} rows" for size in _SIZES)]
    for name, named in _SETS.items():
        rows = read(folder, name)[0]
        labels, positive = np.array(rows.labels), named or max(map(str, rows.labels))
        texts = np.array(rows.texts, object)
        for kind, target in product(("precision", "recall", "accuracy"), (0.9, 0.95)):
            cells = []
            for size in _SIZES:
                draws = []
                for seed in range(_DRAWS):
                    order = np.random.default_rng(seed).permutation(len(rows))
                    train, fresh = order[:size], order[size:][:_MOST_FRESH]
                    settings: dict[str, Any] = {f"target_{kind}": target}
                    settings |= {} if kind == "accuracy" else {"positive": positive}
                    given = (
                        TextClassifier(**settings)
                        .fit(texts[train], labels[train])
                        .predict(texts[fresh])
                    )
                    draws.append(_delivered(kind, labels[fresh], given, positive))
                scores, coverage = np.array(draws).T
                silent = int(np.isnan(scores).sum())
                score = "none" if silent == _DRAWS else f"{np.nanmean(scores):.3f}"
                cells.append(f"{score}, {coverage.mean():.0%}, {silent}")
            yield [name, f"{kind} {target}", *cells]


def _delivered(kind: str, gold: np.ndarray, given: np.ndarray, positive: Any) -> list[float]:
    """Return the score, which is NaN where nothing was answered, and the coverage."""
    answered, right = np.array([answer is not None for answer in given]), given == gold
    if kind == "accuracy":
        return [right[answered].mean() if answered.any() else np.nan, answered.mean()]
    flagged, recall = given == positive, right[gold == positive].mean()
    if not flagged.any():
        return [np.nan, 0.0]
    precision = right[flagged].mean()
    return [precision, recall] if kind == "precision" else [recall, precision]


def tags(folder: Path) -> Iterator[list[str]]:
    yield ["`target_precision=0.9`", "micro precision", "micro recall", "labels given"]
    for name in "reuters", "goemotions", "cooking":
        train, test = read(folder, name)
        model = TextClassifier(target_precision=0.9).fit(train.texts, train.labels)
        scores = model.evaluate(test.texts, test.labels, resamples=0).scores
        n_given = sum(threshold <= 1 for threshold in model.model_.thresholds.values())
        given = f"{n_given} of {len(model.classes_)}"
        yield [name, f"{scores['micro_precision']:.3f}", f"{scores['micro_recall']:.3f}", given]
