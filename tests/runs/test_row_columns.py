"""data.group, data.time and data.weight, through the commands and the estimator."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from textclf_torch import TextClassifier, load, runs
from textclf_torch.cross_validation import cross_validate
from textclf_torch.training.rows import LabelledRows

HEADER = "text", "label", "author", "day", "w"


@pytest.fixture(scope="module")
def posts():
    """Rows whose label follows only the author, who has words of their own."""
    random = np.random.default_rng(0)
    authors, rows = random.permutation(1200) % 200, []
    labels = random.permutation(["x", "y"] * 100).tolist()
    for day, author in enumerate(authors):
        text = " ".join(f"a{author}w{word}" for word in random.integers(4, size=4))
        rows.append((f"{text} day{day}", labels[author], f"by {author}", day, day % 3 + 0.5))
    return [rows[row] for row in random.permutation(len(rows))]


@pytest.fixture(scope="module")
def source(posts, write_csv, tmp_path_factory):
    return f"data.train={write_csv(tmp_path_factory.mktemp('posts') / 'a.csv', posts, HEADER)}"


@pytest.fixture(scope="module")
def grouped(train, source):
    return train(source, "data.group=author", "data.validation_size=0.2", "cv.folds=3")


def test_a_split_by_row_scores_near_one_and_by_author_near_chance(train, source, grouped):
    assert train(source).metrics["test"]["accuracy"] > 0.98
    for part in "test", "validation", "cv":
        assert grouped.metrics[part]["accuracy"] == pytest.approx(0.5, abs=0.1)
    authors = {row["group"] for row in grouped.table("predictions.csv")}
    assert grouped.metrics["test"]["groups"] == len(authors) == 40


def test_the_search_does_not_believe_in_authors(train, source):
    search = train(source, "data.group=author", "model=auto").metrics["search"]
    assert search["cv"]["accuracy"] == pytest.approx(0.5, abs=0.1)


def test_the_audit_does_not_believe_in_authors(posts, write_csv):
    new = [row for row in posts if int(row[2][3:]) < 70]
    write_csv("old.csv", [row for row in posts if row not in new], HEADER)
    write_csv("new.csv", [(row[0], row[2]) for row in new], ("text", "author"))
    by_row, by_author = (
        runs.audit("old.csv", input="new.csv", n_folds=2, group=group).findings
        for group in (None, "author")
    )
    assert by_row["score"]["value"] > 0.9 and by_row["drift"]["significant"]
    score = by_author["score"]
    assert score["low"] < 0.5 < score["high"] and score["high"] - score["low"] > 0.12
    assert by_author["drift"]["input_texts"] == 70 and by_author["drift"]["auc"]["value"] < 0.65


def test_the_audit_checks_the_earliest_rows_but_scores_the_later_ones(write_csv):
    rows = [(f"topic{day % 2} day{day}", day % 2, day, 1 + 9 * (day == 99)) for day in range(120)]
    for day in 3, 99:
        rows[day] = (rows[day][0], 0, *rows[day][2:])
    write_csv("a.csv", rows, ("text", "label", "day", "w"))
    audit = runs.audit("a.csv", time="day", weight="w", n_folds=2)
    assert {suspect["row"] for suspect in audit.suspects} == {3, 99}
    assert audit.findings["score"]["value"] == pytest.approx(79 / 89)


def test_time_tests_on_the_latest_rows_and_validates_on_those_before(train, source):
    result = train(source, "data.time=day", "data.validation_size=0.25")
    terms = set(load(result.folder).vectorizer_.get_feature_names_out())
    assert [day for day in range(1200) if f"day{day}" in terms] == list(range(720))
    assert result.metrics["data"]["test_rows"] == 240


@pytest.mark.slow
@pytest.mark.parametrize("role", ["group=author", "time=day"])
@pytest.mark.parametrize(
    "command",
    [
        "train decision.positive=y decision.target_recall=0.9 cv.folds=2",
        "train model=auto decision.calibrate=true",
        "train model.max_megabytes=0.006 decision.target_accuracy=0.9",
    ],
)
def test_every_inner_split_respects_them(run, posts, write_csv, monkeypatch, command, role):
    by_text, take, parts = {row[0]: row for row in posts[:200]}, LabelledRows.take, []

    def taking(rows, chosen):
        if sys._getframe(1).f_code.co_name == "out_of_fold":
            parts.append([by_text[rows.inputs.texts[row]] for row in chosen])
        return take(rows, chosen)

    monkeypatch.setattr(LabelledRows, "take", taking)
    write_csv("few.csv", by_text.values(), HEADER)
    overrides = "data.train=few.csv", f"data.{role}", "bootstrap.resamples=0"
    run(*command.split(), *overrides, folder="run")
    assert len(parts) >= 6
    for trained, held in zip(parts[::2], parts[1::2], strict=True):
        if role == "time=day":
            assert max(row[3] for row in trained) < min(row[3] for row in held)
        else:
            assert not {row[2] for row in trained} & {row[2] for row in held}


def test_thresholds_are_tuned_on_the_rows_that_were_held_out(posts):
    texts, labels, _, days, _ = zip(*posts, strict=True)
    model = TextClassifier(positive="y", target_recall=0.95).fit(texts, labels, times=days)
    # The earliest rows are in no fold. Scored as 0, they would pull the threshold to 0.
    assert model.model_.thresholds["y"] > 0.3 and model.model_.thresholds["y"] != 0.5


def test_python_gives_the_commands_folds_and_weights(train, source, posts):
    texts, labels, authors, _, weights = zip(*posts, strict=True)
    result = train(source, "data.group=author", "data.weight=w", "data.test_size=0", "cv.folds=3")
    model = TextClassifier()
    folds = cross_validate(model, texts, labels, 3, groups=authors, sample_weight=weights).folds
    assert result.metrics["cv"]["folds"] == folds
    np.testing.assert_array_equal(
        load(result.folder).coef_, model.fit(texts, labels, weights).coef_
    )


def test_validation_scores_are_weighted_and_test_scores_are_not(train, sample, write_csv):
    rows = [(*row, 1 + 9 * (number % 2)) for number, row in enumerate(sample)]
    write_csv("a.csv", rows[:40], (*HEADER[:2], "w"))
    write_csv("b.csv", rows[40:], (*HEADER[:2], "w"))
    result = train("data.train=a.csv", "data.validation=b.csv", "data.test=b.csv", "data.weight=w")
    texts, labels, weights = zip(*rows[40:], strict=True)
    scores = [result.metrics[part]["accuracy"] for part in ("validation", "test")]
    expected = [
        load(result.folder).score(texts, labels, row_weights) for row_weights in (weights, None)
    ]
    assert scores == pytest.approx(expected) and scores[0] != scores[1]


def test_a_test_file_is_checked_for_leaks_and_evaluate_keeps_its_groups(
    run, train, source, posts, write_csv
):
    write_csv("test.csv", posts[:50], HEADER)
    result = train(source, "data.test=test.csv", "data.group=author", "data.time=day")
    assert re.search("group.*50 test rows", result.err)
    assert re.search("later.*50 test rows", result.err)
    request = f"model={result.folder}", "bootstrap.resamples=50", "report.tensorboard=false"
    again = run("evaluate", *request, "data.test=test.csv", folder="again")
    assert again.metrics["test"] == result.metrics["test"] and again.metrics["test"]["groups"]
    write_csv("bare.csv", [row[:2] for row in posts[:50]])
    assert not run("evaluate", *request, "data.test=bare.csv", folder="b").metrics["test"]["groups"]
    assert 'no column "author"' in train(source, "data.test=bare.csv", "data.group=author").err


def test_compare_takes_the_groups_of_runs_and_of_files_that_name_them(run, grouped, write_csv):
    def test_of(*arguments):
        result = run("compare", *arguments, "bootstrap.resamples=50", folder=f"{len(arguments)}")
        return json.loads(result.read("comparison.json"))["test"]

    rows = [(row["label"], row["label"], row["group"]) for row in grouped.table("predictions.csv")]
    write_csv("a.csv", rows, ("label", "predicted", "group"))
    assert "groups" in test_of(f"runs=[{grouped.folder},a.csv]")
    assert "McNemar" in test_of("runs=[a.csv,a.csv]", "alpha=0.1")
    assert "groups" in test_of("runs=[a.csv,a.csv]", "alpha=0.1", "data.group=group")


def test_a_group_may_also_be_a_feature(train, source):
    result = train(source, "data.group=author", "data.categorical=author", "data.numeric=w")
    assert result.metrics["test"]["groups"] == 40


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("data.group=writer", '"writer".*data.group=NAME'),
        ("data.group=Label", 'data.group.*data.label.*"Label"'),
        ("data.time=author", '"author".*data.time'),
        ("data.weight=author", 'Row 1 .*"author".*data.weight'),
        ("data.weight=w data.streaming=true", "data.weight.*data.streaming"),
        ("data.group=w cv.folds=3", "2 folds"),
    ],
)
def test_what_cannot_work_is_refused(run, source, overrides, words):
    assert re.search(words, run("train", source, *overrides.split(), folder="run", status=1).err)
    assert not Path("run").exists()
