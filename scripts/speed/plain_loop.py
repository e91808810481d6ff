"""The default SGD and Adam against a plain PyTorch loop, and on a machine that is busy."""

import json
import sys
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, Popen
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfVectorizer

from speed.bench import Bench, Row, Rows, amount, line
from speed.problems import Model, Problem
from speed.solvers import MODEL_A, problem_of
from speed.timing import median, once, warm_median
from textclf_torch import LinearClassifier

_BATCH, _MOMENTUM, _EPOCHS = 256, 0.9, 20
# For the weights and the bias: what our defaults choose on both problems, rounded.
_RATES = {"sgd": (230.0, 14.5), "adam": (0.1, 0.1)}
_FORMS = "sparse", "dense"


def plain_loop(bench: Bench) -> Rows:
    for name, problem in (
        ("model A", problem_of(bench.newsgroups, TfidfVectorizer(**MODEL_A), "logistic", 1)),
        ("TREC", problem_of(bench.trec, TfidfVectorizer(ngram_range=(1, 2)), "logistic", 10)),
    ):
        for optimizer in _RATES:
            yield _race(bench, name, problem, optimizer)


def _race(bench: Bench, name: str, problem: Problem, optimizer: Any) -> Row:
    """The loop takes our default steps, from the same start, so the objectives are equal."""

    def ours() -> Model:
        model = LinearClassifier(
            optimizer=optimizer, C=problem.C, epochs=_EPOCHS, device=bench.device
        )
        return model.fit(problem.matrix, problem.targets).coef_, model.intercept_

    loop = partial(_loop, problem, optimizer)
    loop("sparse", 1)
    form = min(_FORMS, key=lambda form: once(partial(loop, form, 1)).seconds)
    own, peer = warm_median(ours), median(partial(loop, form, _EPOCHS))
    found, theirs = (problem.objective(run.result) for run in (own, peer))
    assert abs(found - theirs) <= 0.005 * theirs
    work = f"{'SGD' if optimizer == 'sgd' else 'Adam'}, {name}, {_EPOCHS} epochs"
    notes = f"objective {found:.4f} against {theirs:.4f}"
    return Row(work, own.seconds, f"a loop on `nn.Linear` ({form} batches)", peer.seconds, notes)


def _loop(problem: Problem, name: str, form: str, epochs: int) -> Model:
    lr, bias_lr = _RATES[name]
    matrix, targets = problem.matrix.astype(np.float32), torch.from_numpy(problem.targets)
    linear, random = (
        torch.nn.Linear(matrix.shape[1], int(targets.max()) + 1),
        np.random.default_rng(0),
    )
    torch.nn.init.zeros_(linear.weight)
    priors = targets.bincount().log()
    linear.bias.detach().copy_(priors - priors.mean())
    groups: list[dict[str, Any]] = [
        {"params": [linear.weight], "weight_decay": 1 / (problem.C * len(targets)), "lr": lr},
        {"params": [linear.bias], "lr": bias_lr},
    ]
    sgd = partial(torch.optim.SGD, momentum=_MOMENTUM, dampening=_MOMENTUM)
    optimizer = (sgd if name == "sgd" else torch.optim.Adam)(groups)
    if name == "sgd":  # PyTorch would start the momentum at the first gradient, undampened.
        for parameter in linear.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    n_batches = -(-len(targets) // _BATCH)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * n_batches)
    for _ in range(epochs):
        for rows in np.array_split(random.permutation(len(targets)), n_batches):
            part = matrix[rows]
            if form == "sparse":
                batch = torch.sparse_csr_tensor(part.indptr, part.indices, part.data, part.shape)
            else:
                batch = torch.from_numpy(part.toarray())
            optimizer.zero_grad()
            F.cross_entropy(linear(batch), targets[rows]).backward()
            optimizer.step()
            schedule.step()
    return linear.weight.detach().numpy(), linear.bias.detach().numpy()


def busy(bench: Bench) -> Rows:
    """Time the slowest fit of commands that run at once, without their start-up."""

    def slowest(n_commands: int) -> float:
        train = [sys.executable, "-m", "textclf_torch.train", "optimizer=sgd"]
        train += [f"data.{part}={bench.folder}/trec/{part}.csv" for part in ("train", "test")]
        with TemporaryDirectory() as folder:
            runs = [Path(folder, str(number)) for number in range(n_commands)]
            commands = [[*train, f"hydra.run.dir={run}"] for run in runs]
            for process in [Popen(one, stdout=DEVNULL, stderr=DEVNULL) for one in commands]:
                process.wait()
            found = (json.loads((run / "metrics.json").read_bytes()) for run in runs)
            return max(metrics["seconds"]["fit"] for metrics in found)

    slowest(1)
    one, three = (float(np.median([slowest(n) for _ in range(3)])) for n in (1, 3))
    work = "three `optimizer=sgd` fits of TREC at once"
    yield line(work, amount(three), f"one alone: {amount(one)}", f"{three / one:.1f}x", "")
