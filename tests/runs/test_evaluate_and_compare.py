import json
from pathlib import Path

import pytest
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests


@pytest.fixture(scope="module")
def weak(train, files):
    return train(
        f"data.train={files}/train.csv", f"data.test={files}/test.csv", "features.max_features=8"
    )


@pytest.fixture
def compare(run):
    def compare(*systems):
        names = ",".join(str(getattr(system, "folder", system)) for system in systems)
        result = run("compare", f"runs=[{names}]", "bootstrap.resamples=200", folder="compared")
        return result, json.loads(result.read("comparison.json"))["pairs"]

    return compare


def right(result):
    return [row["label"] == row["predicted"] for row in result.table("predictions.csv")]


def test_evaluate_repeats_the_runs_figures(run, trained, files):
    again = run("evaluate", f"model={trained.folder}", f"data.test={files}/test.csv", folder="e")
    assert again.metrics["test"] == trained.metrics["test"]
    assert again.read("predictions.csv") == trained.read("predictions.csv")
    written, usual = (
        {path.name for path in result.folder.iterdir()} for result in (again, trained)
    )
    assert written == usual - {"model"}
    repeated = run("evaluate", "--config-path", "e", folder="f")
    assert repeated.metrics["test"] == trained.metrics["test"]


def test_evaluate_refuses_another_task(run, trained, files):
    tags = f"data.test={files}/tags.csv", "data.label_separator=|"
    result = run("evaluate", f"model={trained.folder}", *tags, folder="e", status=1)
    assert "label" in result.err and not result.folder.exists()


def test_evaluate_takes_single_labels_for_a_multilabel_model(run, tagged, files):
    result = run("evaluate", f"model={tagged.folder}", f"data.test={files}/test.csv", folder="e")
    assert all(len(json.loads(row["label"])) == 1 for row in result.table("predictions.csv"))


@pytest.mark.slow
def test_compare_equals_statsmodels_and_says_so_in_words(compare, trained, weak):
    result, pairs = compare(trained, weak, trained)
    both = list(zip(right(trained), right(weak), strict=True))
    table = [[both.count((a, b)) for b in (True, False)] for a in (True, False)]
    expected = mcnemar(table, exact=True).pvalue
    assert [pair["mcnemar_p"] for pair in pairs] == pytest.approx([expected, 1, expected])
    adjusted = multipletests([expected, 1, expected], method="holm")[1]
    assert [pair["mcnemar_p_adjusted"] for pair in pairs] == pytest.approx(adjusted)
    assert (pairs[0]["a"], pairs[0]["b"]) == (str(trained.folder), str(weak.folder))
    for text in result.out, result.read("report.html"):
        assert f"{trained.folder} is better than {weak.folder}" in text and "McNemar" in text


def test_another_systems_file_is_paired_by_its_texts(compare, trained, sample, write_csv):
    rows = [(text, label, label) for text, label in reversed(sample[220:])]
    _, (pair,) = compare(write_csv("oracle.csv", rows, ("text", "label", "predicted")), trained)
    assert pair["difference"] == pytest.approx(1 - trained.metrics["test"]["accuracy"])
    assert pair["mcnemar_p"] == pytest.approx(2 * 0.5 ** right(trained).count(False))


def test_runs_are_grouped_by_their_test_rows(compare, trained, weak, tagged):
    _, pairs = compare(trained, tagged, weak, tagged)
    assert [(pair["a"], pair["test_set"]) for pair in pairs] == [
        (str(trained.folder), 1),
        (str(tagged.folder), 2),
    ]
    assert pairs[0]["mcnemar_p_adjusted"] == pytest.approx(2 * pairs[0]["mcnemar_p"])


def test_different_test_rows_are_never_paired(run, train):
    a, b = train(), train("data.split_seed=1")
    result = run("compare", f"runs=[{a.folder},{b.folder}]", folder="compared", status=1)
    assert str(a.folder) in result.err and str(b.folder) in result.err
    assert not Path("compared").exists()


def test_runs_on_other_text_columns_of_the_same_rows_are_paired(
    run, train, compare, sample, write_csv
):
    def write(name, rows):
        write_csv(name, [(*row, row[0][:12]) for row in rows], ("body", "label", "title"))

    rows = sample[220:]
    write("train.csv", sample[:220])
    write("test.csv", rows)
    body, title = (
        train("data.train=train.csv", "data.test=test.csv", f"data.text={column}")
        for column in ("body", "title")
    )
    _, (pair,) = compare(body, title)
    both = list(zip(right(body), right(title), strict=True))
    assert (pair["only_a_right"], pair["only_b_right"]) == (both.count((1, 0)), both.count((0, 1)))
    write("test.csv", [(f"Hello. {text}", label) for text, label in rows])
    other = train("data.train=train.csv", "data.test=test.csv", "data.text=title")
    refused = run("compare", f"runs=[{body.folder},{other.folder}]", status=1)
    assert "different texts" in refused.err and "label and predicted" in refused.err


def test_compare_shows_the_rows_that_changed_with_their_texts(compare, trained, weak, sample):
    result, (pair,) = compare(weak, trained)
    rows = result.table("changes.csv")
    changes = [row["change"] for row in rows]
    assert changes == ["fixed"] * pair["only_b_right"] + ["broken"] * pair["only_a_right"]
    assert all((row["text"], row["label"]) == sample[220 + int(row["row"])] for row in rows)
    assert f"{pair['only_b_right']} rows" in result.out
    gained = json.loads(result.read("comparison.json"))["changes"][0]["labels"][0]["label"]
    assert gained in result.out and gained in result.read("report.html")
