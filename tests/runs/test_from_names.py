"""The commands, from a list of names and unlabelled texts to a small export."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from textclf_torch import load

pytestmark = pytest.mark.slow

ENCODER = "model=auto", "encoder=small"
AWKWARD = "=1+1 <script>my parcel</script> is late, case {}"


@pytest.fixture(scope="module")
def inputs(sample, write_csv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "names.txt").write_text("\n".join(sorted({label for _, label in sample})))
    texts = [text for text, _ in sample] + [AWKWARD.format(letter) for letter in "abcdefghijklmnop"]
    write_csv(folder / "texts.csv", zip(texts), ["text"])
    return f"data.label_names={folder}/names.txt", f"data.unlabelled={folder}/texts.csv"


@pytest.fixture(scope="module")
def unscored(train, inputs):
    return train(*ENCODER, *inputs)


def test_a_run_with_no_labels_says_that_it_has_no_score(unscored, sample):
    metrics, report = unscored.metrics, unscored.read("report.html")
    assert "test" not in metrics and "validation" not in metrics
    assert "poor" in unscored.out and "poor" in report
    shares = metrics["few_labels"]["shares"]
    assert shares.keys() == {label for _, label in sample}
    assert sum(shares.values()) == pytest.approx(1)
    assert all(f"{share:.1%}" in unscored.out for share in shares.values())
    assert "<script>" not in report


def test_the_random_sample_is_unseen_and_gives_a_first_score(unscored, run, write_csv, sample):
    drawn, unsure = unscored.table("random_sample.csv"), unscored.table("to_label.csv")
    assert len(drawn) + unscored.metrics["few_labels"]["unlabelled_texts"] == len(sample) + 16
    assert {row["label"] for row in drawn} == {""}
    assert list(drawn[0]) == ["line", "text", "label", "file", "row", "textclf_chosen"]
    assert all(
        sample[int(row["line"]) - 2][0] == row["text"]
        for row in drawn + unsure
        if int(row["line"]) < 302 and row["text"][0] != "'"
    )
    assert not {row["text"] for row in drawn} & {row["text"] for row in unsure}
    assert not [row for row in drawn + unsure if row["text"].startswith("=")]
    truth = dict(sample)
    write_csv("labelled.csv", [(row["text"], truth.get(row["text"], "delivery")) for row in drawn])
    scored = run("evaluate", f"model={unscored.folder}", "data.test=labelled.csv", folder="scored")
    assert scored.metrics["test"]["accuracy"] > 0.5


def test_the_labelled_sample_leaves_the_unlabelled_texts_as_a_test_file(
    unscored, train, inputs, write_csv, sample
):
    """The sample's file escapes formulas, and those texts must still be known as copies."""
    drawn, truth = unscored.table("random_sample.csv"), dict(sample)
    assert [row for row in drawn if "=1+1" in row["text"]]
    write_csv("test.csv", [(row["text"], truth.get(row["text"], "delivery")) for row in drawn])
    again = train(*ENCODER, *inputs, "data.test=test.csv")
    assert again.metrics["few_labels"]["unlabelled_texts"] == len(sample) + 16 - len(drawn)


def test_held_out_rows_and_folds_are_real_rows_and_never_unlabelled(train, inputs, files):
    result = train("encoder=small", f"data.train={files}/test.csv", inputs[1], "cv.folds=2")
    data = result.metrics["data"]
    assert data["train_rows"] + data["test_rows"] == 80
    assert result.metrics["few_labels"]["unlabelled_texts"] == 316 - 80
    assert len(result.metrics["cv"]["folds"]) == 2
    assert len(result.table("to_label.csv")) == 200 and "random_sample" not in result.out


def test_labels_typed_in_another_case_are_the_listed_ones(train, inputs, files, sample, write_csv):
    write_csv("typed.csv", [(text, label.title()) for text, label in sample[:12]])
    result = train(*ENCODER, inputs[0], "data.train=typed.csv", f"data.test={files}/test.csv")
    assert result.metrics["data"]["labels"] == sorted({label for _, label in sample})


@pytest.fixture(scope="module")
def student(train, inputs, files, sample, write_csv):
    strays = [f"The {bird} nests in {place}" for bird in ("owl", "wren") for place in "ABCD"]
    rows = write_csv(files / "few.csv", sample[:40] + [(text, "other") for text in strays])
    sources = f"data.train={rows}", f"data.test={files}/test.csv", inputs[1]
    limits = "decision.out_of_scope=other", "model.max_megabytes=0.1"
    return train(*ENCODER, *sources, *limits, "encoder.distill=true")


def test_the_student_is_set_beside_its_teacher_and_keeps_its_size_limit(student):
    both = student.metrics["distillation"]
    assert both["student"]["test"]["accuracy"] == student.metrics["test"]["accuracy"] > 0.6
    assert f"{both['teacher']['test']['accuracy']:.3f}" in student.out
    assert both["student"]["texts_per_second"] > 0 and both["teacher"]["texts_per_second"] > 0
    assert len(re.findall(r"texts (?:a|per) second", student.out)) == 2
    assert student.metrics["size"]["megabytes"] <= 0.1


def test_the_student_predicts_without_pytorch_and_explains_itself_exactly(student, run):
    script = (
        "import sys; from textclf_torch import runs; runs.predict(sys.argv[1], 'in.txt', 'out.csv')"
        "; assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    Path("in.txt").write_text("My parcel has not come\nThe owl nests in E\n")
    subprocess.run([sys.executable, "-c", script, student.folder], check=True)
    assert [line.split(",")[0] for line in Path("out.csv").read_text("utf-8-sig").split()[1:]] == [
        "delivery",
        "other",
    ]
    model, text = load(student.folder), "My parcel has not come"
    printed = run("explain", f"model={student.folder}", f"text={text}", "json=true").out
    (explanation,) = json.loads(printed)["explanations"]
    total = explanation["bias"] + sum(term[-1] for term in explanation["terms"])
    assert total == pytest.approx(np.max(model.decision_function([text])), abs=1e-4)


@pytest.mark.parametrize("name", ["student", "unscored"])
def test_the_export_gives_the_models_answers(name, request, run, sample):
    folder = request.getfixturevalue(name).folder
    run("export", f"model={folder}", "output=exported")
    texts = [text for text, _ in sample[220:250]] + ["The owl nests in E"]
    command = [sys.executable, "exported/predict.py"]
    lines = subprocess.check_output(command, input="\n".join(texts), text=True).splitlines()
    assert [json.loads(line)["predicted"] for line in lines] == list(load(folder).predict(texts))


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        ("train", ["data.streaming=true", "data.train={files}/train.csv"], "streaming"),
        ("train", ["data.label_separator=|"], "data.train"),
        ("train", ["data.label_names=null"], "data.label_names"),
        ("audit", ["data.train={files}/train.csv"], "data.label_names"),
    ],
)
def test_what_cannot_use_names_says_so(run, inputs, files, command, overrides, message):
    overrides = [override.format(files=files) for override in overrides]
    assert message in run(command, *ENCODER, *inputs, *overrides, status=1, folder="run").err


def test_a_students_abstentions_do_not_count_against_it_beside_its_teacher(train, inputs, files):
    sources = f"data.train={files}/train.csv", f"data.test={files}/test.csv", inputs[1]
    result = train(
        "encoder=small", *sources, "encoder.distill=true", "decision.target_accuracy=0.95"
    )
    test, student = result.metrics["test"], result.metrics["distillation"]["student"]["test"]
    assert student["accuracy"] == test["coverage"][0]["accuracy"] > test["accuracy"]


def test_updates_undo_the_mistake_of_two_swapped_descriptions(run, inputs, write_csv, sample):
    """The first model is sure of its wrong guesses, and none of them may outlive the labels."""
    truth, swapped = dict(sample), {"billing": "delivery", "delivery": "billing"}
    names = [(label, swapped.get(label, label)) for label in sorted(set(truth.values()))]
    write_csv("names.csv", names, ["label", "description"])
    first = run("train", *ENCODER, "data.label_names=names.csv", inputs[1], folder="first")
    for name, most in ("to_label.csv", 60), ("random_sample.csv", None):
        rows = [row for row in first.table(name) if row["text"] in truth][:most]
        labelled = [(row | {"label": truth[row["text"]]}).values() for row in rows]
        write_csv(name, labelled, list(rows[0]))
    second = run("update", "model=first", "add=[to_label.csv,random_sample.csv]", folder="second")
    before, after = second.metrics["rounds"]
    assert (before["train_rows"], after["train_rows"]) == (0, 60)
    assert after["gain"] > 0.15 and after["gain_interval"][0] > 0
    recalls = {
        name: scores["recall"] for name, scores in second.metrics["test"]["per_class"].items()
    }
    assert min(recalls[label] for label in swapped) > 0.5
