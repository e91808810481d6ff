"""What only a fresh process shows: whole runs, peak memory, start-up and compilation."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from speed.bench import Bench, Row, Rows, amount, line
from speed.timing import median, once, warm_median
from textclf_torch.data import Corpus

_SCRIPTS = Path(__file__).resolve().parents[1]
_GROWTH = 10
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_COSTS = {"time": "s", "memory": "MB"}


def case_study(bench: Bench) -> Rows:
    with TemporaryDirectory() as folder:

        def run(script: str) -> None:
            _python(_SCRIPTS / script, bench.archive, mkdtemp(dir=folder))

        ours = warm_median(partial(run, "case_study.py"))
        peer = median(partial(run, "speed/sklearn_case_study.py"))
    work, notes = "the case study, whole process", "10,000 resamples against the peer's 1,000"
    yield Row(work, ours.seconds, "scikit-learn", peer.seconds, notes)


def memory(bench: Bench) -> Rows:
    ours, peer = (_footprint(side, bench.imdb.train)[1] for side in ("ours", "sklearn"))
    work = "peak memory above imports, IMDB bigrams, text to model"
    yield Row(work, ours, "scikit-learn", peer, unit="MB")


def growth(bench: Bench) -> Rows:
    """Real text lies between plain copies and copies that each have an alphabet of their own."""
    small = bench.imdb.train
    before = _footprint("ours", small)
    for terms, shifts in ("same terms", [0] * _GROWTH), ("all terms new", range(_GROWTH)):
        ciphers = [str.maketrans(_LETTERS, _LETTERS[n:] + _LETTERS[:n]) for n in shifts]
        texts = [text.lower().translate(cipher) for cipher in ciphers for text in small.texts]
        after = _footprint("ours", Corpus(texts, small.labels * _GROWTH))
        for (what, unit), base, grown in zip(_COSTS.items(), before, after, strict=True):
            costs = amount(grown, unit), f"ours on IMDB: {amount(base, unit)}"
            work = f"{what} on {_GROWTH} copies of IMDB, {terms}"
            yield line(work, *costs, f"{grown / base:.1f}x", "")


def start(bench: Bench) -> Rows:
    for work, argument, status in ("`train --help`", "--help", 0), ("a config error", "seed=x", 1):
        seconds = median(partial(_python, "-m", "textclf_torch.train", argument, status=status))[0]
        yield line(work, amount(seconds), "", "", "")


def compilation(bench: Bench) -> Rows:
    with TemporaryDirectory() as folder:

        def run() -> None:
            output = f"hydra.run.dir={mkdtemp(dir=folder)}"
            _python("-m", "textclf_torch.train", output, NUMBA_CACHE_DIR=folder)

        first, later = once(run).seconds, median(run).seconds
    notes = f"the sample's first run takes {amount(first)}, and later ones {amount(later)}"
    yield line("compiling, once after installing", amount(first - later), "", "", notes)


def _footprint(side: str, corpus: Corpus) -> list[float]:
    """Return the seconds and the megabytes that it takes to fit a model."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "corpus.jsonl")
        with path.open("w") as file:
            rows = zip(corpus.texts, corpus.labels, strict=True)
            file.writelines(json.dumps(row) + "\n" for row in rows)
        return json.loads(_python("-m", "scripts.speed.footprint", side, path))


def _python(*arguments: str | Path, status: int = 0, **environment: str) -> str:
    command, variables = [sys.executable, *arguments], os.environ | environment
    done = subprocess.run(command, cwd=_SCRIPTS.parent, env=variables, capture_output=True)
    if bool(done.returncode) != bool(status):
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stderr.decode()}")
    return done.stdout.decode()
