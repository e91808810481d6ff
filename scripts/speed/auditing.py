"""The whole audit command: beside train and a cleanlab script, and on ten times the rows."""

import csv
import random
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from speed.bench import Bench, Row, Rows, amount, line
from speed.commands import Cost, banking77, in_turns, process

PEER = Path(__file__).with_name("cleanlab_audit.py")
_GROWTH = 10


def audit(bench: Bench) -> Rows:
    with TemporaryDirectory() as folder:
        files = bench.folder / "banking77" / "train.csv", Path(folder, "suspects.csv")
        ours, train, usual, quickest = in_turns(
            *(partial(_command, name, folder, *banking77(bench)) for name in ("audit", "train")),
            *(partial(process, PEER, *files, solver) for solver in ("lbfgs", "sag")),
            rounds=3,
        )
    work = "the `audit` command, Banking77"
    costs = amount(ours.seconds), f"our `train`: {amount(train.seconds)}"
    yield line(work, *costs, f"{ours.seconds / train.seconds:.1f} times as long", "")
    for peer, notes in (usual, "the default solver"), (quickest, "sag, at tolerance 0.01"):
        yield Row(work, ours.seconds, "a cleanlab script, 5 folds", peer.seconds, notes)


def growth(bench: Bench) -> Rows:
    """Each further copy of a row has its words shuffled, which makes new texts and new bigrams."""
    small, draw = bench.banking77.train, random.Random(0)
    rows = list(zip(small.texts, small.labels, strict=True))
    for text, label in rows * (_GROWTH - 1):
        rows.append((" ".join(draw.sample(words := text.split(), len(words))), label))
    with TemporaryDirectory() as folder:
        sides = []
        for size in len(small), len(rows):
            with (path := Path(folder, f"{size}.csv")).open("w", newline="") as stream:
                csv.writer(stream).writerows([("text", "label"), *rows[:size]])
            sides.append(partial(_command, "audit", folder, f"data.train={path}"))
        before, after = in_turns(*sides, rounds=1)
    for what, unit, base, grown in zip(("time", "memory"), ("s", "MB"), before, after, strict=True):
        costs = amount(grown, unit), f"ours on Banking77: {amount(base, unit)}"
        yield line(
            f"`audit`'s {what} on {_GROWTH} times the rows", *costs, f"{grown / base:.1f}x", ""
        )


def _command(name: str, folder: str, *overrides: str) -> Cost:
    return process(
        "-m", f"textclf_torch.{name}", *overrides, f"hydra.run.dir={mkdtemp(dir=folder)}"
    )
