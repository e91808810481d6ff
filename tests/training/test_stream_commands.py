import pytest

from tests.fixtures.processes import QUICK, metrics
from textclf_torch import evaluate, predict
from textclf_torch.runs.rows import dataset
from textclf_torch.runs.training import stream

STREAM = "data.streaming=true"


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for module in stream, dataset:
        monkeypatch.setattr(module, "BATCH_ROWS", 50)


@pytest.mark.slow
def test_streaming_train_evaluate_and_predict_equal_those_in_memory(
    data, shards, tmp_path, train_here, monkeypatch, capsys
):
    exact = [*shards, "optimizer.tolerance=1e-7"]
    streamed = train_here("run", [*exact, STREAM, f"data.scratch={tmp_path}/scratch"])
    in_memory = train_here("in_memory", exact)
    assert streamed["fit"]["objective"] == pytest.approx(in_memory["fit"]["objective"], rel=1e-5)
    assert streamed["test"]["accuracy"] == in_memory["test"]["accuracy"] > 0.7
    assert not list((tmp_path / "scratch").iterdir())

    model, glob, whole = f"model={tmp_path}/run", f"{data}/part-*.csv", f"{data}/whole.csv"
    for name, source in ("a", [f"data.test={glob}", STREAM]), ("b", [f"data.test={whole}"]):
        folder = f"hydra.run.dir={tmp_path / name}"
        assert evaluate.main([model, *source, "report.tensorboard=false", folder]) == 0
    a, b = (metrics(tmp_path / name)["test"] for name in "ab")
    for key in "accuracy", "macro_f1", "rows":
        assert a[key] == pytest.approx(b[key])
    assert len({(tmp_path / name / "predictions.csv").read_text("utf-8") for name in "ab"}) == 1

    capsys.readouterr()
    assert predict.main([model, f"input={whole}"]) == 0
    at_once = capsys.readouterr().out
    monkeypatch.setattr("textclf_torch.model.model._BATCH_ROWS", 70)
    assert predict.main([model, f"input={glob}", STREAM]) == 0
    assert capsys.readouterr().out == at_once
    assert len(at_once.splitlines()) == 601


def test_validation_rows_past_the_cap_go_back_to_training(data, train_here, monkeypatch):
    monkeypatch.setattr(stream, "MAX_VALIDATION_ROWS", 30)
    arguments = [f"data.train={data}/whole.csv", "data.validation_size=0.5", STREAM, *QUICK]
    rows = train_here("run", arguments)["data"]
    assert rows["validation_rows"] == 30
    assert rows["train_rows"] + rows["test_rows"] == 570
