"""The published figures of the 20 Newsgroups case study, reproduced as the commands train."""

import json
import runpy
from pathlib import Path

import pytest

from textclf_torch.runs.rows.dataset import Workspace
from textclf_torch.runs.training.command import run_training

pytestmark = pytest.mark.slow

SCORES = ("accuracy", "macro_precision", "macro_recall", "macro_f1", "macro_fbeta")
PUBLISHED = {"a": (0.648, 0.650, 0.635, 0.636, 0.634), "b": (0.557, 0.619, 0.546, 0.567, 0.550)}
OBJECTIVE = {"a": 1.50348, "b": 2.02763}


@pytest.fixture(scope="module")
def archive(shared_data):
    return shared_data / "newsgroups" / "20news-bydate.tar.gz"


@pytest.fixture(scope="module")
def workspace():
    return Workspace(shared=True)


def test_the_script_gives_the_table_and_a_beats_b(archive, workspace, capsys):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "case_study.py"))
    script["case_study"](str(archive), Path("study"), workspace)
    metrics = {
        name: json.loads(Path(f"study/{name.upper()}/metrics.json").read_text("utf-8"))
        for name in "ab"
    }
    for name, found in metrics.items():
        assert [found["test"][key] for key in SCORES] == pytest.approx(PUBLISHED[name], abs=0.004)
        assert found["fit"]["objective"] == pytest.approx(OBJECTIVE[name], rel=1e-3)
    assert metrics["a"]["test"]["intervals"]["macro_f1"] == pytest.approx([0.626, 0.647], abs=0.003)
    assert metrics["b"]["fit"]["nonzero_weights"] == pytest.approx(733, abs=15)
    (pair,) = json.loads(Path("study/comparison.json").read_text("utf-8"))["pairs"]
    assert pair["mcnemar_p"] < 1e-10
    out, err = capsys.readouterr()
    assert (
        "study/A is better than study/B" in out.replace("\\", "/") and "talk.religion.misc" in out
    )
    assert err.count("also training texts") == 1


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("name", "ab")
def test_minibatch_optimizers_reach_it_untuned(config_of, archive, workspace, name, optimizer):
    overrides = f"experiment=newsgroups_{name}", f"optimizer={optimizer}", f"data.archive={archive}"
    config = config_of(*overrides, "report.tensorboard=false", "bootstrap.resamples=0")
    metrics = run_training(config, Path("run"), workspace).metrics
    assert metrics["test"]["accuracy"] == pytest.approx(PUBLISHED[name][0], abs=0.01)
    assert metrics["fit"]["objective"] == pytest.approx(OBJECTIVE[name], rel=0.01)
    assert name == "a" or metrics["fit"]["nonzero_weights"] <= 0.01 * 20 * 20_000
