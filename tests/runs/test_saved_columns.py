"""predict and evaluate read a new file by the columns that the model was trained on."""

import shutil
from pathlib import Path

import pytest

from textclf_torch.model import storage

HEADER = ("title", "text", "team")


@pytest.fixture(scope="module")
def table(write_csv, tmp_path_factory):
    """Only the title column predicts the team."""
    rows = [(f"about {'ab'[n % 2]}", f"x{n % 7} no{n} y{n}", "ab"[n % 2]) for n in range(80)]
    return write_csv(tmp_path_factory.mktemp("table") / "rows.csv", rows, HEADER)


@pytest.fixture(scope="module")
def titled(train, table):
    return train(f"data.train={table}", "data.text=[title,text]", "data.label=team")


def test_a_model_moved_from_its_run_still_knows_its_columns(run, titled, table):
    shutil.copytree(titled.folder / "model", "moved")
    result = run("evaluate", "model=moved", f"data.test={table}", folder="scored")
    assert result.metrics["test"]["accuracy"] == 1
    rows = run("predict", "model=moved", f"input={table}").rows
    assert "".join(row["predicted"] for row in rows) == "ab" * 40


def test_a_model_without_saved_columns_takes_its_runs(run, titled, table):
    shutil.copytree(titled.folder, "old")
    model = storage.load(Path("old"))
    model.columns = {}
    storage.save(model, Path("old/model"))
    result = run("evaluate", "model=old", f"data.test={table}", folder="scored")
    assert result.metrics["test"]["accuracy"] == 1


def test_a_file_without_them_is_read_by_text_with_a_warning(run, titled, write_csv):
    write_csv("plain.csv", [("about b",)], ["text"])
    result = run("predict", f"model={titled.folder}", "input=plain.csv")
    assert result.rows[0]["predicted"] == "b"
    assert "title, text" in result.err and "data.text" in result.err


def test_typed_columns_come_first(run, titled, table):
    request = f"model={titled.folder}", f"data.test={table}", "data.text=text"
    assert run("evaluate", *request, folder="scored").metrics["test"]["accuracy"] < 1


def test_runs_on_other_text_columns_are_paired(run, train, titled, table):
    plain = train(f"data.train={table}", "data.label=team")
    assert "better" in run("compare", f"runs=[{titled.folder},{plain.folder}]").out


def test_evaluate_does_not_let_the_first_file_choose_the_column(run, titled, table, write_csv):
    write_csv("plain.csv", [("about b", "b")], ["text", "team"])
    request = f"model={titled.folder}", f"data.test=[plain.csv,{table}]"
    refused = run("evaluate", *request, status=1, folder="scored").err
    assert "plain.csv" in refused and '"title"' in refused
