"""The default SGD and Adam against a plain PyTorch loop, and on a machine that is busy."""

import json
import sys
from pathlib import Path
from subprocess import DEVNULL, Popen
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from speed.bench import Bench, Row, Rows, amount, line
from speed.problems import Model, Problem
from speed.solvers import MODEL_A, problem_of
from speed.timing import median, warm_median
from speed.torch_loop import EPOCHS, RATES, quickest_loop
from textclf_torch import LinearClassifier


def plain_loop(bench: Bench) -> Rows:
    for name, problem in (
        ("model A", problem_of(bench.newsgroups, TfidfVectorizer(**MODEL_A), "logistic", 1)),
        ("TREC", problem_of(bench.trec, TfidfVectorizer(ngram_range=(1, 2)), "logistic", 10)),
    ):
        for optimizer in RATES:
            yield _race(bench, name, problem, optimizer)


def _race(bench: Bench, name: str, problem: Problem, optimizer: Any) -> Row:
    """The loop takes our default steps, from the same start, so the objectives are equal."""

    def ours() -> Model:
        model = LinearClassifier(
            optimizer=optimizer, C=problem.C, epochs=EPOCHS, device=bench.device
        )
        return model.fit(problem.matrix, problem.targets).coef_, model.intercept_

    form, loop = quickest_loop(problem.matrix, problem.targets, problem.C, optimizer, bench.device)
    own, peer = warm_median(ours), median(loop)
    found, theirs = (problem.objective(run.result) for run in (own, peer))
    assert abs(found - theirs) <= 0.005 * theirs
    work = f"{'SGD' if optimizer == 'sgd' else 'Adam'}, {name}, {EPOCHS} epochs"
    notes = f"objective {found:.4f} against {theirs:.4f}"
    return Row(work, own.seconds, f"a loop on `nn.Linear` ({form} batches)", peer.seconds, notes)


def busy(bench: Bench) -> Rows:
    """Time the slowest fit of commands that run at once, without their start-up."""

    def slowest(n_commands: int) -> float:
        train = [sys.executable, "-m", "textclf_torch.train", "optimizer=sgd"]
        train += [f"data.{part}={bench.folder}/trec/{part}.csv" for part in ("train", "test")]
        with TemporaryDirectory() as folder:
            runs = [Path(folder, str(number)) for number in range(n_commands)]
            commands = [[*train, f"hydra.run.dir={run}"] for run in runs]
            for process in [Popen(command, stdout=DEVNULL, stderr=DEVNULL) for command in commands]:
                process.wait()
            found = (json.loads((run / "metrics.json").read_bytes()) for run in runs)
            return max(metrics["seconds"]["fit"] for metrics in found)

    slowest(1)
    one, three = (float(np.median([slowest(n) for _ in range(3)])) for n in (1, 3))
    work = "three `optimizer=sgd` fits of TREC at once"
    yield line(work, amount(three), f"one alone: {amount(one)}", f"{three / one:.1f}x", "")
