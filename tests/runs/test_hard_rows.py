"""Rows that we chose for being hard always train, and no other rows are mistaken for them."""

import pytest

from textclf_torch import runs
from textclf_torch._core.copies import text_hash

MARKED = "text", "label", "textclf_chosen"


@pytest.mark.slow
def test_hard_rows_are_never_test_rows(train, sample, write_csv):
    write_csv("hard.csv", [(*row, "hard") for row in sample[:100]], MARKED)
    alone = train("data.train=hard.csv")
    assert "test" not in alone.metrics and "not at random" in alone.out
    write_csv("usual.csv", sample[100:])
    for streaming in "false", "true":
        mixed = train("data.train=[usual.csv,hard.csv]", f"data.streaming={streaming}")
        tested = {row["text_hash"] for row in mixed.table("predictions.csv")}
        assert tested and tested <= {text_hash(text) for text, _ in sample[100:]}
        assert mixed.metrics["data"]["train_rows"] == 300 - len(tested)


def test_a_table_with_columns_named_alternative_and_margin_keeps_its_test_rows(
    train, sample, write_csv
):
    header = "text", "label", "alternative", "margin"
    write_csv("loans.csv", [(*row, "fixed", 0.1) for row in sample], header)
    assert train("data.train=loans.csv").metrics["data"]["test_rows"] == 60


def test_hard_rows_cause_no_drift_and_do_not_lower_the_audits_score(noisy, write_csv):
    write_csv("train.csv", zip(*noisy(600, lean=0.5), strict=True))
    write_csv("new.csv", zip(noisy(600, lean=0.5, seed=1)[0]), ["text"])
    texts, labels = noisy(400, lean=0, seed=2)
    hard = [(f"hmm {text}", label) for text, label in zip(texts, labels, strict=True)]
    write_csv("marked.csv", [(*row, "hard") for row in hard], MARKED)
    write_csv("unmarked.csv", hard)
    alone, marked, unmarked = (
        runs.audit(["train.csv", *more], input="new.csv", n_folds=3).findings
        for more in ([], ["marked.csv"], ["unmarked.csv"])
    )
    assert unmarked["drift"]["significant"] and not marked["drift"]["significant"]
    assert marked["score"]["value"] == pytest.approx(alone["score"]["value"], abs=0.05)
    assert unmarked["score"]["value"] < alone["score"]["value"] - 0.1
