"""Measure how often a macro score's 95% interval contains the score on a large pool of rows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from benchmark_accuracy import read

from textclf_torch import TextClassifier
from textclf_torch.evaluation import System, compare, encode, evaluate

_DRAWS, _RESAMPLES, _ROWS_A_LABEL = 400, 1000, (5, 10, 30)
_SCORES = "macro_f1", "macro_precision", "macro_recall"


def intervals(folder: Path) -> Iterator[list[str]]:
    """Two models train on half of a training file, and test sets are drawn from its other half.

    In the grouped test sets, each row is repeated one to five times, and its copies form a group.
    """
    yield [
        "set",
        "rows a label",
        "F1",
        "precision",
        "recall",
        "F1's gap",
        "F1 in groups",
        "its gap",
    ]
    for name in "banking77", "newsgroups", "trec", "sst2", "goemotions", "reuters":
        rows, random = read(folder, name)[0], np.random.default_rng(0)
        train, pool = map(rows.take, np.array_split(random.permutation(len(rows)), 2))
        models = [TextClassifier(model=kind) for kind in ("logistic", "naive_bayes")]
        given = [list(model.fit(train.texts, train.labels).predict(pool.texts)) for model in models]
        true = [evaluate(*encode(pool.labels, answers), resamples=0).scores for answers in given]
        gap = true[0]["macro_f1"] - true[1]["macro_f1"]
        truths = [*(true[0][key] for key in _SCORES), gap, true[0]["macro_f1"], gap]
        for n_each in _ROWS_A_LABEL:
            covered = []
            for _ in range(_DRAWS):
                drawn = random.integers(len(pool), size=n_each * len(models[0].classes_))
                repeats = random.integers(1, 6, len(drawn))
                ends = _intervals([pool.labels, *given], list(models[0].classes_), drawn, repeats)
                covered.append(
                    [a <= truth <= b for truth, (a, b) in zip(truths, ends, strict=True)]
                )
            yield [name, str(n_each), *(f"{share:.0%}" for share in np.mean(covered, 0))]


def _intervals(columns: list[list], names: list, drawn: np.ndarray, repeats: np.ndarray) -> list:
    gold, a, b = ([column[row] for row in drawn] for column in columns)
    alone = evaluate(*encode(gold, a, names), resamples=_RESAMPLES).intervals
    systems = [System("a", gold, a, n_labels=len(names)), System("b", gold, b)]
    plain = compare(systems, resamples=_RESAMPLES)
    groups = np.arange(len(drawn)).repeat(repeats).tolist()
    gold, a, b = ([column[row] for row in groups] for column in (gold, a, b))
    systems = [System("a", gold, a, groups=groups, n_labels=len(names)), System("b", gold, b)]
    grouped = compare(systems, resamples=_RESAMPLES)
    gaps = [result.pairs[0].differences["macro_f1"].interval for result in (plain, grouped)]
    return [*map(alone.get, _SCORES), gaps[0], grouped.systems[0].intervals["macro_f1"], gaps[1]]
