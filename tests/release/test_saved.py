"""Models and checkpoints as releases saved them. They are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from textclf_torch import load, runs, train

pytestmark = pytest.mark.slow

SAVED = Path(__file__).with_name("saved")


def each(pattern):
    folders = sorted(SAVED.glob(pattern))
    assert folders
    return pytest.mark.parametrize("folder", folders, ids=lambda f: str(f.relative_to(SAVED)))


@each("*/models/*")
def test_a_released_model_predicts_as_it_did(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    load(folder).save(tmp_path / "again")
    for model in load(folder), load(tmp_path / "again"):
        probabilities = model.predict_proba(expected["input"])
        np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)
        predicted = model.predict(expected["input"])
        assert getattr(predicted, "tolist", lambda same=predicted: same)() == expected["predicted"]


@each("*/checkpoints/*")
@pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")
def test_a_released_checkpoint_resumes_to_the_unbroken_result(folder, tmp_path):
    run = shutil.copytree(folder, tmp_path / "run")
    assert train.main([f"trainer.resume={run}"]) == 0
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    fit = json.loads((run / "metrics.json").read_text("utf-8"))["fit"]
    assert fit["objective"] == pytest.approx(expected["objective"], rel=1e-4)
    assert load(run).predict(expected["input"]).tolist() == expected["predicted"]


@each("*/checkpoints_with_data/*")
def test_a_released_checkpoint_resumes_on_the_columns_that_it_began_with(
    folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(run := shutil.copytree(folder, tmp_path / "run"))
    assert train.main([f"trainer.resume={run}"]) == 0
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    found = json.loads((run / "metrics.json").read_text("utf-8"))
    assert found["data"]["features"] == expected["features"]
    assert found["fit"]["objective"] == pytest.approx(expected["objective"], rel=1e-4)


@each("*/runs/*")
def test_a_released_run_can_be_updated_and_keeps_its_rounds(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(run := shutil.copytree(folder, tmp_path / "run"))
    Path("new.csv").write_text("text,label\nThe van drove past my house,delivery\n")
    old = json.loads((run / "metrics.json").read_text("utf-8"))
    folder = runs.update(run, "new.csv", tmp_path / "new").folder
    new = json.loads((folder / "metrics.json").read_text("utf-8"))
    assert new["rounds"][:-1] == old["rounds"]
    assert new["data"]["train_rows"] == old["data"]["train_rows"] + 1
    assert new["rounds"][-1]["previous_score"] == pytest.approx(old["test"]["accuracy"])
