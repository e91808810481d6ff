"""Whole commands on Banking77, from the start of the process to its end."""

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
    files = [bench.folder / "banking77" / f"{part}.csv" for part in ("train", "test")]
    with TemporaryDirectory() as folder:
        runs, pickled = [], Path(folder, "model.pickle")

        def train() -> Cost:
            runs.append(mkdtemp(dir=folder))
            place = f"hydra.run.dir={runs[-1]}", f"trainer.device={bench.device}"
            return process("-m", "textclf_torch.train", *banking77(bench), *place)

        ours, peer = in_turns(train, partial(process, PEER, "train", *files, pickled))
        notes = "ours adds intervals, a report and a TensorBoard log"
        work = "the `train` command, Banking77"
        yield Row(work, ours.seconds, "a scikit-learn script", peer.seconds, notes)
        ours, peer = in_turns(
            partial(process, "-m", "textclf_torch.predict", f"model={runs[0]}", "input=-"),
            partial(process, PEER, "predict", pickled),
        )
    notes = f"{ours.megabytes:.0f} MB against {peer.megabytes:.0f} MB"
    yield Row("the `predict` command, one text", ours.seconds, "its pickle", peer.seconds, notes)
