"""Compare the held-out scores that a run reports with its model's score on fresh rows."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from benchmark_accuracy import read

from textclf_torch import load, runs
from textclf_torch.data import Corpus
from textclf_torch.data.writers.text import open_csv

_DRAWS, _ROWS = 20, 4000


def copies(folder: Path) -> Iterator[list[str]]:
    yield [
        "SST-2",
        "`group_duplicates`",
        "fresh rows",
        "holdout",
        "5 folds",
        "fresh is in the interval",
    ]
    rows = read(folder, "sst2")[0]
    for design in "30% repeated", "one class tripled":
        for grouped in True, False:
            draws = []
            for seed in range(_DRAWS):
                random = np.random.default_rng(seed)
                chosen, fresh = np.split(random.permutation(len(rows)), [_ROWS])
                again = chosen[: int(0.3 * _ROWS)]
                if design == "one class tripled":
                    again = np.tile(
                        [row for row in chosen if rows.labels[row] == rows.labels[0]], 2
                    )
                train = rows.take(random.permutation(np.concatenate([chosen, again])))
                metrics, truth = _run(train, rows.take(fresh), n_folds=5, group_duplicates=grouped)
                low, high = metrics["test"]["intervals"]["accuracy"]
                scores = truth, metrics["test"]["accuracy"], metrics["cv"]["accuracy"]
                draws.append([*scores, low <= truth <= high])
            *means, inside = np.mean(draws, 0)
            cells = (f"{mean:.3f}" for mean in means)
            yield [design, str(grouped).lower(), *cells, f"{round(inside * _DRAWS)} of {_DRAWS}"]


def few_rows(folder: Path) -> Iterator[list[str]]:
    yield ["Banking77, rows a class", "fresh rows", "holdout", "5 folds"]
    rows = read(folder, "banking77")[0]
    labels = np.array(rows.labels)
    for n_each in 2, 3, 4, 5, 7, 10:
        draws = []
        for seed in range(_DRAWS):
            random = np.random.default_rng(seed)
            classes = [
                random.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)
            ]
            chosen, fresh = (
                np.concatenate([members[part] for members in classes])
                for part in np.s_[:n_each, -20:]
            )
            metrics, truth = _run(rows.take(chosen), rows.take(fresh), n_folds=5, min_class_rows=0)
            draws.append([truth, metrics["test"]["accuracy"], metrics["cv"]["accuracy"]])
        yield [str(n_each), *(f"{mean:.3f}" for mean in np.mean(draws, 0))]


def _run(train: Corpus, fresh: Corpus, **settings: Any) -> tuple[dict[str, Any], float]:
    """Return the metrics of the train command, and its model's accuracy on the fresh rows."""
    with TemporaryDirectory() as scratch:
        file, folder = Path(scratch, "train.csv"), Path(scratch, "run")
        with open_csv(file, ["text", "label"]) as writer:
            writer.write_rows(zip(train.texts, train.labels, strict=True))
        quick = {"tensorboard": False, "resamples": 2000, "mistakes": 0, "top_terms": 0}
        metrics = runs.train(file, folder, **quick, **settings).metrics
        return metrics, load(folder).score(fresh.texts, fresh.labels)
