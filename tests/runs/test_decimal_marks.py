"""A model reads a number such as 2.500 with the decimal mark of its training file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from textclf_torch import load


def write_table(name, rows):
    Path(name).write_text("".join(f"{row}\n" for row in ["text\tamount\tlabel", *rows]))
    return name


@pytest.fixture(scope="module")
def german(train, tmp_path_factory):
    """A run in which amounts such as 2.500,00 are large, and amounts such as 2,50 are small."""
    rows = [f"invoice\t{n % 4 + 1}.{n + 100},00\tlarge" for n in range(60)]
    rows += [f"invoice\t{n + 1},50\tsmall" for n in range(60)]
    file = write_table(tmp_path_factory.mktemp("german") / "train.tsv", rows)
    return train(f"data.train={file}", "data.numeric=amount")


def test_predict_and_evaluate_read_an_ambiguous_cell_as_training_did(run, german):
    write_table("new.tsv", ["invoice\t2.500\tlarge"])
    (answer,) = run("predict", f"model={german.folder}", "input=new.tsv").rows
    assert answer["predicted"] == "large"
    scored = run("evaluate", f"model={german.folder}", "data.test=new.tsv", folder="scored")
    assert scored.metrics["test"]["accuracy"] == 1


def test_a_file_that_shows_another_mark_is_read_with_its_own(run, german):
    write_table("new.tsv", ["invoice\t2.500\t", "invoice\t2.5\t", "invoice\t2,500.75\t"])
    answers = run("predict", f"model={german.folder}", "input=new.tsv").rows
    assert [answer["predicted"] for answer in answers] == ["small", "small", "large"]


@pytest.mark.slow
def test_the_estimator_and_the_export_read_texts_with_that_mark_and_numbers_as_they_are(
    run, german
):
    amounts, expected = ["2.500", "2.500,00", "2,5", 2.5], ["large", "large", "small", "small"]
    assert list(load(german.folder).predict({"text": [""] * 4, "amount": amounts})) == expected
    run("export", f"model={german.folder}", "output=exported")
    lines = "\n".join(json.dumps({"text": "", "amount": amount}) for amount in amounts)
    answers = subprocess.check_output(
        [sys.executable, "exported/predict.py"], input=lines, text=True
    )
    assert [json.loads(line)["predicted"] for line in answers.splitlines()] == expected
