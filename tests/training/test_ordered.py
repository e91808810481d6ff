"""Ordered labels are fitted, scored, ranked and compared by how far off an answer is."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score, mean_absolute_error

from textclf_torch import TextClassifier, load, runs
from textclf_torch.errors import InputError
from textclf_torch.evaluation import System, compare
from textclf_torch.serving.export.predict import Classifier

ORDER = ["none", "low", "medium", "high", "urgent"]
OPTION = "data.label_order=[none,low,medium,high,urgent]"


def rated(n_rows, seed):
    """Each word has a weight, and a text's label follows their sum, with some noise."""
    weights, random = np.random.default_rng(0).normal(size=300), np.random.default_rng(seed + 1)
    words = random.integers(300, size=(n_rows, 8))
    ranks = np.digitize(weights[words].sum(1) + random.normal(size=n_rows), [-2.5, -0.8, 0.8, 2.5])
    texts = [" ".join(f"w{chr(97 + w // 26)}{chr(97 + w % 26)}" for w in row) for row in words]
    return pd.DataFrame({"text": texts, "label": np.array(ORDER)[ranks], "rank": ranks})


def error(model, table):
    return mean_absolute_error(table["rank"], list(map(ORDER.index, model.predict(table.text))))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordered")
    for seed, name in enumerate(["train", "test"]):
        rated(600, seed).to_csv(folder / f"{name}.csv", index=False)
    return f"data.train={folder}/train.csv", f"data.test={folder}/test.csv"


@pytest.fixture(scope="module")
def ordered(train, files):
    return train(*files, OPTION, "data.validation_size=0.1")


@pytest.mark.parametrize("model", ["logistic", "svm", "nbsvm", "auto"])
def test_the_order_lowers_the_error(model):
    train, test = rated(600, 0), rated(1500, 1)
    plain, fitted = (
        TextClassifier(model=model, label_order=order).fit(train.text, train.label)
        for order in (None, ORDER)
    )
    assert fitted.classes_.tolist() == ORDER
    assert error(fitted, test) < error(plain, test) - 0.05
    explained = fitted.explain(test.text[0], "urgent")
    assert explained.score == pytest.approx(
        fitted.decision_function(test.text[:1])[0, -1], abs=1e-4
    )


def test_the_scores_equal_scikit_learns_and_keep_the_order(run, ordered, files):
    test, table = ordered.metrics["test"], rated(600, 1)
    ranks = list(map(ORDER.index, load(ordered.folder).predict(table.text)))
    assert test["mean_absolute_error"] == pytest.approx(mean_absolute_error(table["rank"], ranks))
    kappa = cohen_kappa_score(table["rank"], ranks, weights="quadratic")
    low, high = test["intervals"]["quadratic_kappa"]
    assert test["quadratic_kappa"] == pytest.approx(kappa) and low < kappa < high
    assert test["labels"] == list(test["per_class"]) == ORDER
    assert (
        "mean absolute error" in ordered.out and "quadratic_kappa" in ordered.metrics["validation"]
    )
    again = run("evaluate", f"model={ordered.folder}", files[1], folder="again")
    assert again.metrics["test"]["quadratic_kappa"] == test["quadratic_kappa"]


def test_numbers_give_the_expected_value_in_their_own_units_and_may_skip_a_step():
    table = rated(400, 0).query("rank != 3")
    model = TextClassifier(label_order=[10, 20, 30, 40, 50]).fit(
        table.text, 10 * table["rank"] + 10
    )
    expected = model.predict_proba(table.text) @ [10, 20, 30, 40, 50]
    assert model.predict_table(table.text).to_dict()["expected"] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.slow
def test_predict_and_the_export_give_the_median_and_the_expected_value(
    run, ordered, files, tmp_path
):
    rows = run("predict", f"model={ordered.folder}", files[1].replace("data.test", "input")).rows
    exported = Classifier(runs.export(ordered.folder, tmp_path / "export").folder)
    answers = exported.predict_batch(rated(600, 1).text[:80].tolist())
    for answer, row in zip(answers, rows, strict=False):
        assert answer["predicted"] == row["predicted"]
        assert answer["expected"] == pytest.approx(float(row["expected"]), abs=1e-4)


def test_a_near_miss_beats_a_far_one_at_equal_accuracy():
    gold = ORDER[:2] * 30 + ORDER[3:] * 30
    near = ["medium"] * 30 + gold[30:]
    far = ["urgent"] * 30 + gold[30:]
    systems = [System("near", gold, near, order=ORDER), System("far", gold, far)]
    assert compare(systems).pairs[0].better is None
    (pair,) = compare(systems, metric="quadratic_kappa").pairs
    assert pair.better == "near" and pair.differences["mean_absolute_error"].value == -0.5
    with pytest.raises(InputError, match="ordered"):
        compare([System("a", gold, near), systems[1]], metric="quadratic_kappa")


@pytest.mark.slow
def test_compare_and_sweeps_use_kappa(run, train, ordered, files):
    other = train(*files, OPTION, "model=svm")
    compared = run("compare", f"runs=[{ordered.folder},{other.folder}]", folder="compared")
    assert "quadratic kappa" in compared.out and "quadratic kappa" in compared.read("report.html")
    swept = run("train", "-m", *files, OPTION, "penalty.C=0.1,10", "seed=0,1", folder="sweep")
    assert "quadratic kappa" in swept.out
    assert "quadratic_kappa" in train(*files, OPTION, "cv.folds=2").metrics["cv"]
    assert "data.label_order" in train(*files).err


@pytest.mark.slow
def test_the_audit_and_votes_work(files):
    path = files[0].partition("=")[2]
    assert runs.audit(path, "audit", label_order=ORDER, n_folds=2).findings["rows"] == 600
    table = rated(400, 0)
    counts = pd.get_dummies(table.label).astype(int) * 3 + pd.Series({"medium": 1}).reindex(
        ORDER, fill_value=0
    )
    model = TextClassifier(votes=True, label_order=ORDER).fit(table.text, counts)
    assert error(model, rated(400, 1)) < 1.05
    assert json.dumps(model.classes_.tolist()) == json.dumps(ORDER)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"label_order": ORDER[:-1]}, '"urgent"'),
        ({"label_order": [*ORDER, "low"]}, "twice"),
        ({"label_order": ORDER, "streaming": True}, "label_order"),
        ({"label_order": ORDER, "class_weight": "balanced"}, "class_weight"),
    ],
)
def test_what_cannot_work_is_refused_by_name(files, settings, named):
    with pytest.raises(InputError, match=named):
        runs.train(files[0].partition("=")[2], "run", **settings)
