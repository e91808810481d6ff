"""Measure what the audit finds, on public data with known faults, and print a Markdown table.

    pip install -e '.[bench]'
    python scripts/benchmark_audit.py DATA_FOLDER [labels] [drift]

The folder holds banking77/ and trec/. The audit's times are parts of scripts/benchmark.py.
"""

import argparse
import csv
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from textclf_torch import runs
from textclf_torch.auditing.drift import detect_drift
from textclf_torch.auditing.duplicates import duplicate_groups
from textclf_torch.data import Corpus, ReadOptions, read_corpus
from textclf_torch.evaluation.units import Units
from textclf_torch.settings.command_settings import AuditSettings

SEEDS = range(3)
NOISE = 0.1
# cleanlab's pipeline gets whichever does best.
PEER_C = (1, 3, 10, 30)
TRIALS, NEW_TEXTS, UNSEEN_SHARE, UNSEEN_CLASSES = 200, 1000, 0.2, 15

Results = Iterator[tuple[str, str, str]]


def labels(folder: Path) -> Results:
    """Change a tenth of the labels at random, and see how many the audit's suspects include."""
    from cleanlab.rank import get_label_quality_scores
    from speed.cleanlab_audit import probabilities

    for name in "banking77", "trec":
        corpus = _read(folder, name, "train")
        names, true = np.unique(np.array(corpus.labels), return_inverse=True)
        ours, marked, recalls, peers = [], [], [], []
        for seed in SEEDS:
            random, given = np.random.default_rng(seed), true.copy()
            rows = random.choice(len(true), size := round(NOISE * len(true)), replace=False)
            given[rows] = (true[rows] + random.integers(1, len(names), size)) % len(names)
            changed = given != true
            suspects = _audit(Corpus(corpus.texts, names[given].tolist())).suspects
            ours.append(changed[[row["row"] for row in suspects[:size]]].sum() / size)
            likely = changed[[row["row"] for row in suspects if row["likely_wrong"]]]
            marked.append(likely.mean())
            recalls.append(likely.sum() / size)
            chances = (probabilities(corpus.texts, given, "sag", C) for C in PEER_C)
            ranks = (np.argsort(get_label_quality_scores(given, chance)) for chance in chances)
            peers.append([changed[order[:size]].mean() for order in ranks])
        best = int(np.mean(peers, 0).argmax())
        peer = f"cleanlab, C={PEER_C[best]}: {_spread(shares[best] for shares in peers)}"
        yield f"{name}: changed share of the top suspects", _spread(ours), peer
        yield f"{name}: changed share of those marked `likely_wrong`", _spread(marked), ""
        yield f"{name}: marked share of those changed", _spread(recalls), ""


def drift(folder: Path) -> Results:
    """Draw new texts from Banking77's training file, and leave the rest as the training texts."""
    corpus = _read(folder, "banking77", "train")
    groups = duplicate_groups(corpus.texts, AuditSettings.similarity)
    classes = np.unique(np.array(corpus.labels), return_inverse=True)[1]
    for name, n_classes in ("random parts", 0), ("20% from unseen classes", UNSEEN_CLASSES):
        significant = 0
        n_unseen = round(UNSEEN_SHARE * NEW_TEXTS) if n_classes else 0
        for trial in range(TRIALS):
            random = np.random.default_rng(trial)
            order = random.permutation(len(corpus))
            unseen = np.isin(classes[order], random.permutation(classes.max() + 1)[:n_classes])
            rows = np.concatenate([order[unseen][:n_unseen], order[~unseen]])
            is_new = np.arange(len(rows)) < NEW_TEXTS
            copies = Units.of_numbers(len(rows), groups[rows])
            result = detect_drift(corpus.take(rows).texts, is_new, [copies])
            significant += bool(result and result.significant)
        yield f"drift, {name}: significant at 0.05", f"{significant} of {TRIALS}", ""


def _read(folder: Path, name: str, part: str) -> Corpus:
    options = ReadOptions(label="category" if name == "banking77" else "label")
    return read_corpus(folder / name / f"{part}.csv", options, training=False)


def _audit(train: Corpus, new: list[str] | None = None, **settings: Any) -> Any:
    with TemporaryDirectory() as folder:

        def write(name: str, rows: Iterable[Iterable[Any]]) -> Path:
            with (path := Path(folder, name)).open("w", encoding="utf-8", newline="") as stream:
                csv.writer(stream).writerows(rows)
            return path

        file = write("train.csv", [("text", "label"), *zip(train.texts, train.labels, strict=True)])
        source = new and write("new.csv", zip(["text", *new]))
        return runs.audit(file, Path(folder, "audit"), input=source, test_size=0, **settings)


def _spread(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return f"{np.mean(ordered):.3f} ({ordered[0]:.3f} to {ordered[-1]:.3f})"


PARTS = {"labels": labels, "drift": drift}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", help="all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - PARTS.keys():
        parser.error(f"there is no part named {min(unknown)}. Choose from {', '.join(PARTS)}.")
    warnings.simplefilter("ignore", UserWarning)
    print("| what | ours: mean (range) | compared with |\n| --- | --- | --- |")
    for name in arguments.names or PARTS:
        for cells in PARTS[name](arguments.data):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
