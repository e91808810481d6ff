"""The benchmark's judges: they decide what it reports, so they are held to references."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

from textclf_torch import LinearClassifier


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    return lambda name: importlib.import_module(f"speed.{name}")


@pytest.mark.slow
def test_each_side_gets_its_least_effort_and_its_quickest_contender(speed, monkeypatch):
    timing = speed("timing")
    # A contender returns its seconds and its quality, so that no clock is involved.
    monkeypatch.setattr(timing, "once", lambda work: timing.Timing(*work()))
    contenders = {
        "slow": lambda effort: (3 * effort, effort),
        "quick": lambda effort: (effort, effort),
        "never": lambda effort: (effort / 10, 0),
    }
    assert timing.fastest(contenders, [1, 2, 4], lambda quality: quality >= 2) == ("quick", 2, 2)


def test_a_row_gives_the_peers_cost_over_ours(speed):
    row = speed("bench").Row("fit", 0.05, "peer", 0.2)
    assert str(row) == "| fit | 50 ms | peer: 0.2 s | 4.0x |  |"


@pytest.mark.parametrize("model", ["logistic", "ovr", "svm"])
def test_peers_solve_the_problem_that_we_solve(speed, model):
    X, y = sp.random(90, 30, 0.2, "csr", random_state=0), np.arange(90) % 3
    problem = speed("problems").Problem(X, y, model, 2)
    ours = LinearClassifier(model=model, C=2, bias=model == "logistic").fit(X, y).result_.objective
    peers = problem.sklearn(["lbfgs"]) if model == "logistic" else problem.liblinear()
    for fit in peers.values():
        assert problem.objective(fit(1e-5)) == pytest.approx(ours, rel=1e-4)


@pytest.mark.slow
@pytest.mark.windows_lacks("bash")
def test_the_gpu_check_runs_every_step_without_a_gpu_or_a_network(tmp_path):
    script = Path(__file__).parents[1] / "scripts" / "check_gpu"
    # With an empty cache of models, the encoder is the stand-in that a bare machine gets.
    environment = {key: value for key, value in os.environ.items() if "PYTEST_" not in key}
    environment |= {"PYTHON": sys.executable, "HF_HUB_CACHE": str(tmp_path)}
    command = [script, "--device", "cpu", "--scale", "0.001"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "One rank under gloo" in done.stdout and "random weights" in done.stdout
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    assert len(rows) == 14 and {len(row) for row in rows} == {5}
