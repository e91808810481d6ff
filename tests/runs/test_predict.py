import json
import os
import re
import shutil
import sys
import threading
from pathlib import Path

import pytest

from textclf_torch import load
from textclf_torch.data import ReadOptions, iter_texts
from textclf_torch.data.writers.text import CsvWriter

TEXTS = ["Where is my parcel?", "", "zzzz qqqq", 'I was charged\ntwice, "again"', "NA"]


@pytest.fixture
def predict(run, trained, write_csv):
    write_csv("new.csv", [(f"00{n}", text) for n, text in enumerate(TEXTS)], ("id", "text"))

    def predict(*overrides, status=0):
        return run("predict", f"model={trained.folder}", "input=new.csv", *overrides, status=status)

    return predict


def test_a_row_for_each_input_row_with_pythons_answers(predict, trained):
    result, model = predict("id_column=id"), load(trained.folder)
    rows = result.rows
    assert [row["id"] for row in rows] == ["000", "001", "002", "003", "004"]
    assert [row["predicted"] for row in rows] == list(model.predict(TEXTS))
    confidences = [float(row["confidence"]) for row in rows]
    assert confidences == pytest.approx(model.predict_proba(TEXTS).max(1), abs=1e-6)
    assert [row["no_known_feature"] for row in rows] == ["false", "true", "true", "false", "true"]
    assert "3 of 5" in result.err and "no_known_feature" in result.err


def test_it_repeats_the_runs_predictions_from_the_model_folder_alone(run, trained, files):
    shutil.copytree(trained.folder / "model", "moved")
    rows = run("predict", "model=moved", f"input={files}/test.csv").rows
    for name in "predicted", "confidence":
        assert [row[name] for row in rows] == [r[name] for r in trained.table("predictions.csv")]


def test_batches_do_not_change_the_output(predict, monkeypatch):
    whole = predict("id_column=id").out
    monkeypatch.setattr("textclf_torch.model.model._BATCH_ROWS", 2)
    assert predict("id_column=id").out == whole


def test_top_k_ranks_the_probabilities(predict, trained):
    labels = trained.metrics["data"]["labels"]
    for row in predict("top_k=3", "probabilities=true").rows:
        probabilities = {label: float(row[f"probability_{label}"]) for label in labels}
        assert sum(probabilities.values()) == pytest.approx(1, abs=1e-5)
        ranked = sorted(labels, key=probabilities.get, reverse=True)
        assert [row[f"label_{rank}"] for rank in (1, 2, 3)] == ranked[:3] and "label_4" not in row
        assert float(row["confidence_2"]) == pytest.approx(probabilities[ranked[1]], abs=1e-6)


def test_min_confidence_abstains(predict):
    least = sorted(float(row["confidence"]) for row in predict().rows)[-1] - 0.001
    rows = predict(f"min_confidence={least}").rows
    abstained = [row["predicted"] == "" for row in rows]
    assert abstained == [float(row["confidence"]) < least for row in rows]
    assert any(abstained) and not all(abstained)


def test_standard_input_is_answered_before_it_ends(predict, monkeypatch):
    reading, writing = os.pipe()
    answered, in_time, write = threading.Semaphore(0), [], CsvWriter.write_columns

    def noting(self, columns):
        write(self, columns)
        answered.release()

    def type_lines():
        with open(writing, "wb", buffering=0) as stream:
            stream.write(b"Where is my parcel?\n")
            in_time.append(answered.acquire(timeout=30))
            stream.write(b'\n"refund, please\r\nno line end')

    monkeypatch.setattr(CsvWriter, "write_columns", noting)
    typist = threading.Thread(target=type_lines)
    typist.start()
    with open(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        rows = predict("input=-").rows
    typist.join()
    assert in_time == [True] and rows[0]["predicted"] == "delivery"
    assert [row["no_known_feature"] for row in rows] == ["false", "true", "false", "false"]


def test_formula_cells_stay_text_and_read_back(run, train, sample, write_csv):
    names = {"billing": "=1+1", "returns": "@home", "account": "-1"}
    rows = [(text, names.get(label, label)) for text, label in sample]
    result = train(f"data.train={write_csv('rows.csv', rows)}")
    options = f"model={result.folder}", "input=rows.csv", "id_column=label"
    assert {"'=1+1", "'@home", "-1"} < {row["predicted"] for row in run("predict", *options).rows}
    assert "'=1+1" in {row["label"] for row in result.table("predictions.csv")}
    run("predict", *options, "output=out.csv")
    (batch,) = iter_texts("out.csv", ReadOptions(text="label"), batch_size=len(rows))
    assert batch.texts == [label for _, label in rows]


def test_multilabel_predictions_are_json_lists(run, tagged, files, sample):
    rows = run("predict", f"model={tagged.folder}", f"input={files}/test.csv").rows
    expected = load(tagged.folder).predict([text for text, _ in sample[220:]])
    assert [json.loads(row["predicted"]) for row in rows] == [list(row) for row in expected]


def test_output_never_replaces_the_input_or_a_runs_results(predict, trained):
    before = Path("new.csv").read_bytes(), trained.read("predictions.csv")
    assert "overwrite the input" in predict("output=./new.csv", status=1).err
    assert "a run's results" in predict(f"output={trained.folder}/predictions.csv", status=1).err
    assert (Path("new.csv").read_bytes(), trained.read("predictions.csv")) == before


def test_a_failure_keeps_an_earlier_output(predict):
    Path("out.csv").write_text("earlier")
    Path("new.csv").write_bytes(b"text\n" + b"fine\n" * 20_000 + b"caf\xe9\n")
    assert "data.encoding" in predict("output=out.csv", "overwrite=true", status=1).err
    assert Path("out.csv").read_text("utf-8") == "earlier"


def test_a_damaged_model_is_refused(run, trained, files):
    shutil.copytree(trained.folder / "model", "cut")
    Path("cut/weights.safetensors").write_bytes(b"\0" * 9)
    result = run("predict", "model=cut", f"input={files}/test.csv", status=1)
    assert "damaged" in result.err and result.out == ""


def test_the_runs_coverage_table_is_what_predict_then_does(run, trained, files, sample):
    levels = trained.metrics["test"]["coverage"]
    level = next(level for level in levels if level["min_confidence"] == 0.6)
    result = run(
        "predict", f"model={trained.folder}", f"input={files}/test.csv", "min_confidence=0.6"
    )
    pairs = zip(result.rows, sample[220:], strict=True)
    right = [row["predicted"] == label for row, (_, label) in pairs if row["predicted"]]
    assert (len(right), sum(right) / len(right)) == (level["rows"], level["accuracy"])
    assert f"{80 - len(right)} of 80" in result.err and "min_confidence=0.6" in result.err
    assert re.search(rf"0.6 +{level['coverage']:.3f} +{level['accuracy']:.3f}", trained.out)
    report = trained.read("report.html")
    assert f"<td>{level['coverage']:.3f}</td>" in report.split("Abstaining")[-1]


def test_a_failed_read_recalls_the_options_of_training(run, train, sample, write_csv):
    Path("odd.csv").write_text("".join(f"{text}\t{label}\n" for text, label in sample), "utf-16")
    options = "data.columns=[text,label]", "data.delimiter=\t", "data.encoding=utf-16"
    folder = train("data.train=odd.csv", *options).folder
    error = run("predict", f"model={folder}/model", "input=odd.csv", *options[1:], status=1).err
    assert error.endswith("data.columns=[text,label]\n")
    for streaming in "true", "false":
        rows = "data.test=odd.csv", *options[1:], f"data.streaming={streaming}"
        error = run("evaluate", f"model={folder}", *rows, status=1).err
        assert error.endswith("data.columns=[text,label]\n")
    shutil.copytree(folder / "model", "moved")
    assert (
        "data.columns=[text,label]"
        not in run("predict", "model=moved", "input=odd.csv", status=1).err
    )


def test_output_never_replaces_the_file_behind_standard_input(predict, monkeypatch):
    Path("lines.txt").write_text("Where is my parcel?\n")
    with open("lines.txt") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert "overwrite the input" in predict("input=-", "output=lines.txt", status=1).err
    assert Path("lines.txt").read_text("utf-8") == "Where is my parcel?\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["model/weights.safetensors", "model/new.csv", "config.yaml", "report.html"]
)
@pytest.mark.parametrize(
    "linked",
    [
        False,
        pytest.param(
            True, marks=pytest.mark.windows_lacks("symbolic links without special rights")
        ),
    ],
)
def test_output_never_lands_on_a_model_or_a_runs_files(predict, trained, name, linked):
    if linked:
        Path("link.csv").symlink_to(trained.folder / name)
    output = "link.csv" if linked else trained.folder / name
    assert f"output={output}" in predict(f"output={output}", "overwrite=true", status=1).err


@pytest.mark.windows_lacks("symbolic links without special rights")
def test_output_keeps_a_link_and_its_targets_permissions(predict):
    Path("target.csv").write_text("earlier")
    Path("target.csv").chmod(0o600)
    Path("link.csv").symlink_to("target.csv")
    predict("output=link.csv", "overwrite=true")
    assert Path("link.csv").is_symlink() and Path("target.csv").read_text("utf-8") == predict().out
    assert Path("target.csv").stat().st_mode & 0o777 == 0o600
    Path("new.csv").write_bytes(b"text\n" + b"fine\n" * 20_000 + b"caf\xe9\n")
    predict("output=link.csv", status=1)
    assert len(Path("target.csv").read_text("utf-8").splitlines()) == 6
