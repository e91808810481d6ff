"""With a few rows a class, a run trains on all of them and gives no score that is far off."""

import pytest

from textclf_torch import TextClassifier, load, runs
from textclf_torch.cross_validation import cross_validate
from textclf_torch.errors import InputError

NAMES = [f"topic_{first}{second}" for first in "abcde" for second in "abcde"]


def rows(n_each):
    return [(f"{name} a{n} b{n} c{n} d{n}", name) for name in NAMES for n in range(n_each)]


@pytest.mark.slow
@pytest.mark.parametrize("n_each", [1, 2, 4])
@pytest.mark.parametrize("model", ["logistic", "auto"])
def test_all_rows_train_and_the_summary_says_why(train, write_csv, n_each, model):
    # Copies do not count as more rows.
    write_csv("few.csv", rows(n_each) * (1 if n_each < 4 else 3))
    result = train("data.train=few.csv", f"model={model}", "cv.folds=2")
    assert (
        not result.metrics.keys() & {"test", "cv"} and result.metrics["data"]["rows_left_out"] == 0
    )
    assert "too few rows" in result.out and "accuracy" not in result.out
    assert list(load(result.folder).predict([f"{name} again" for name in NAMES])) == NAMES


def test_five_rows_a_class_are_tested_and_so_are_fewer_on_request(train, write_csv):
    assert train(f"data.train={write_csv('five.csv', rows(5))}").metrics["test"]["rows"] == 25
    two = f"data.train={write_csv('two.csv', rows(2))}"
    assert train(two, "data.min_class_rows=0").metrics["test"]["rows"] == 10
    assert train(two, "data.test=five.csv").metrics["test"]["rows"] == 125


def test_what_needs_a_held_out_score_says_that_there_is_none(write_csv):
    write_csv("two.csv", rows(2))
    with pytest.raises(InputError, match=r"too few rows.*2 distinct"):
        cross_validate(TextClassifier(), *zip(*rows(2), strict=True))
    for settings in {}, {"n_folds": 2}:
        assert "too few rows" in runs.sweep({"C": [1]}, train="two.csv", **settings).jobs[0].error
    audit = runs.audit("two.csv")
    assert audit.findings["score"] is None and "too few rows" in audit.summary()


@pytest.mark.parametrize("label", ["{}", "ticket-{:05}", "This is text number {}.", "a{},b,c"])
def test_a_column_of_ids_or_texts_is_still_refused(train, write_csv, label):
    write_csv("ids.csv", [(f"text {n}", label.format(n)) for n in range(40)])
    assert "40 in 40 rows" in train("data.train=ids.csv", status=1).err
