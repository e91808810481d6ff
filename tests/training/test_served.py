"""Every score describes the answers that `predict` gives."""

import numpy as np
import pytest
from sklearn.metrics import f1_score, recall_score

from textclf_torch import load, runs
from textclf_torch.evaluation import System, compare, encode, evaluate

CAREFUL = {"target_accuracy": 0.93}


@pytest.fixture
def files(noisy, write_csv):
    for name, size, seed in ("train", 900, 0), ("test", 400, 1):
        rows = zip(*noisy(size, "abc", lean=0.35, seed=seed), range(size), strict=True)
        write_csv(f"{name}.csv", [(*row, n // 2) for *row, n in rows], ("text", "label", "author"))
    return {"train": "train.csv", "test": "test.csv", "resamples": 100, "tensorboard": False}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"streaming": True}, {"group": "author"}], ids=str)
def test_a_runs_files_and_scores_are_of_the_served_answers(files, noisy, run, settings):
    trained, gold = (
        runs.train(folder="run", **files, **CAREFUL, **settings),
        noisy(400, "abc", seed=1)[1],
    )
    served = [row["predicted"] for row in run("predict", "model=run", "input=test.csv").rows]
    assert 40 < served.count("") < 360
    with open("run/predictions.csv") as file:
        assert [line.split(",")[3] for line in file][1:] == served
    again = runs.evaluate("run", "test.csv", streaming="streaming" in settings)
    for test in trained.metrics["test"], again.metrics["test"]:
        assert test["accuracy"] == pytest.approx(np.mean(np.array(served) == gold))
        by_label = {"labels": list("abc"), "average": "macro"}
        assert test["macro_f1"] == pytest.approx(f1_score(gold, served, **by_label))
        assert test["macro_recall"] == pytest.approx(recall_score(gold, served, **by_label))
        assert test["micro_precision"] == pytest.approx(test["answered"]["accuracy"])
        assert (
            test["intervals"]["accuracy"][0] < test["accuracy"] < test["intervals"]["accuracy"][1]
        )
    texts = noisy(400, "abc", lean=0.35, seed=1)[0]
    assert load("run").score(texts, gold) == pytest.approx(test["accuracy"])


def test_compare_sees_the_rows_that_abstaining_broke(files):
    plain, careful = (
        runs.train(folder=name, **files, **settings)
        for name, settings in (("plain", {}), ("careful", CAREFUL))
    )
    comparison = runs.compare(["plain", "careful"], resamples=100)
    lost = 400 * (plain.metrics["test"]["accuracy"] - careful.metrics["test"]["accuracy"])
    assert (
        len(comparison.changes[0].broken) == round(lost) > 10
        and comparison.changes[0].broken[0].after is None
    )
    assert comparison.pairs[0].differing_rows == 400 - careful.metrics["test"]["answered"]["rows"]
    assert comparison.systems[1].scores["macro_f1"] == pytest.approx(
        careful.metrics["test"]["macro_f1"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"model": "auto"}, {"n_folds": 3}, {"validation_size": 0.3}], ids=str
)
def test_held_out_figures_count_abstaining(files, settings):
    metrics = runs.train(**files, **CAREFUL, **settings).metrics
    held = metrics.get("cv") or metrics.get("validation") or metrics["search"]["cv"]
    answered = metrics["test"]["answered"]
    every_row = metrics["test"]["coverage"][0]["accuracy"]
    assert answered["coverage"] < 0.85 and held["accuracy"] < every_row - 0.05
    assert held["accuracy"] == pytest.approx(metrics["test"]["accuracy"], abs=0.13)


def test_none_is_no_answer_and_not_a_label():
    gold, given = ["a", "a", "b", "b"], ["a", None, "b", "a"]
    evaluation = evaluate(*encode(gold, given))
    assert evaluation.names == ["a", "b"] and evaluation.scores["accuracy"] == 0.5
    assert (evaluation.scores["macro_recall"], evaluation.scores["macro_precision"]) == (0.5, 0.75)
    systems = [System("none", gold, given), System("empty", gold, ["a", "", "b", "a"])]
    assert compare(systems).pairs[0].differing_rows == 0
    tags = evaluate(*encode([["a"], ["a", "b"]], [None, ["a", "b"]]))
    assert tags.names == ["a", "b"] and tags.scores["micro_precision"] == 1
