"""Whole commands, from the start of the process to its end."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

from speed.bench import Bench, Row, Rows

PEER = Path(__file__).with_name("sklearn_commands.py")
_TEXT = b"Why has my card not arrived yet?\n"
_ROUNDS = 7
# For each set: its name in the table, its files' suffix, its column of labels, and the rounds.
_SETS = {
    "cooking": ("cooking", "txt", None, 3),
    "reuters": ("Reuters", "jsonl.gz", "labels", 3),
    "imdb": ("IMDB", "parquet", None, 3),
    "banking77": ("Banking77", "csv", "category", _ROUNDS),
}
# A child inherits its parent's peak memory, so a small process stands between the two.
_MEASURE = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
seconds = time.perf_counter() - started
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6]))
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def process(*arguments: str | Path) -> Cost:
    """Run Python with these arguments, and one text on standard input."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *arguments]
    done = subprocess.run(command, input=_TEXT, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stderr.decode()}")
    return Cost(*json.loads(done.stdout))


def in_turns(*sides: Any, rounds: int = _ROUNDS) -> list[Cost]:
    """Return each side's median cost, after a round that fills the caches."""
    costs = [[side() for side in sides] for _ in range(rounds + 1)][1:]
    return [Cost(*map(median, zip(*own, strict=True))) for own in zip(*costs, strict=True)]


def banking77(bench: Bench) -> list[str]:
    """Return the overrides that name Banking77's files."""
    files = (f"data.{part}={bench.folder}/banking77/{part}.csv" for part in ("train", "test"))
    return [*files, "data.label=category"]


def commands(bench: Bench) -> Rows:
    with TemporaryDirectory() as folder:
        runs, pickled = [], Path(folder, "model.pickle")

        def train(files: list[Path], label: str | None) -> Cost:
            runs.append(mkdtemp(dir=folder))
            data = [f"data.train={files[0]}", f"data.test={files[1]}"]
            if label:
                data.append(f"data.label={label}")
            place = f"hydra.run.dir={runs[-1]}", f"trainer.device={bench.device}"
            return process("-m", "textclf_torch.train", *data, *place)

        for key, (name, suffix, label, rounds) in _SETS.items():
            files = [bench.folder / key / f"{part}.{suffix}" for part in ("train", "test")]
            sides = partial(train, files, label), partial(process, PEER, "train", *files, pickled)
            ours, peer = in_turns(*sides, rounds=rounds)
            notes = "ours adds intervals, a report and a TensorBoard log"
            work = f"the `train` command, {name}"
            yield Row(work, ours.seconds, "a scikit-learn script", peer.seconds, notes)
        ours, peer = in_turns(
            partial(process, "-m", "textclf_torch.predict", f"model={runs[-1]}", "input=-"),
            partial(process, PEER, "predict", pickled),
        )
    notes = f"{ours.megabytes:.0f} MB against {peer.megabytes:.0f} MB"
    yield Row("the `predict` command, one text", ours.seconds, "its pickle", peer.seconds, notes)
