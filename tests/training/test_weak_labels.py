"""Cheap labels train the model, and only the trusted rows correct it, tune it and score it."""

import krippendorff
import numpy as np
import pandas as pd
import pytest

from textclf_torch import TextClassifier, load, runs
from textclf_torch._core.copies import text_hash
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.evaluation.agreement import krippendorffs_alpha
from textclf_torch.features.base import Inputs
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.rows import LabelledRows, WeakLabels
from textclf_torch.training.weak_labels import WeakSupervision

SOURCES = ["biased", "good", "random"]


@pytest.fixture(scope="module")
def table(corpus):
    """1,200 rows, of which 150 are trusted. "biased" calls over half of the sport rows food."""
    texts, truth = corpus(1200, ("food", "sport"), 0.5)
    random = np.random.default_rng(0)
    noise = random.choice(["food", "sport"], 1200)
    return pd.DataFrame(
        {
            "text": texts,
            "label": [label if row < 150 else None for row, label in enumerate(truth)],
            "biased": np.where(random.random(1200) < 0.6, "food", truth),
            "good": np.where(random.random(1200) < 0.2, noise, truth),
            "random": random.choice(["food", "sport"], 1200),
        }
    )


@pytest.fixture(scope="module")
def test_rows(corpus):
    return corpus(2000, ("food", "sport"), 0.5, seed=1)


@pytest.fixture
def file(table, tmp_path):
    table.to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


@pytest.mark.parametrize("model", ["logistic", "svm", "naive_bayes", "auto"])
def test_the_trusted_rows_remove_a_sources_bias(table, test_rows, model):
    plain = TextClassifier(model=model).fit(table.text, table.label.fillna(table.biased))
    corrected = TextClassifier(model=model, weak_labels="biased").fit(table, table.label)
    assert corrected.score(*test_rows) > plain.score(*test_rows) + 0.04
    assert np.mean(corrected.predict(test_rows[0]) == "food") == pytest.approx(0.5, abs=0.08)


def test_the_report_ranks_the_sources_and_its_score_is_honest(table, test_rows, tmp_path):
    model = TextClassifier(weak_labels=SOURCES).fit(table, table.label)
    report = model.weak_labels_
    weights = {name: source["weight"] for name, source in report["sources"].items()}
    assert weights["good"] > 2 * max(weights["biased"], weights["random"])
    trusted = table[:150]
    assert report["sources"]["good"]["accuracy"] == np.mean(trusted.good == trusted.label)
    low, high = report["model"]["interval"]
    assert low < model.score(*test_rows) < high
    model.save(tmp_path / "model")
    texts = test_rows[0][:20]
    np.testing.assert_array_equal(
        load(tmp_path / "model").predict_proba(texts), model.predict_proba(texts)
    )
    explained = model.explain(texts[0], "sport")
    assert explained.score == pytest.approx(model.decision_function(texts)[0], abs=1e-4)


def test_labels_that_have_nothing_to_do_with_the_texts_score_as_chance(noisy):
    texts, labels = noisy(600, lean=0)
    y = [label if row < 300 else None for row, label in enumerate(labels)]
    # The source knows every trusted label, which must not reach the fold that holds that row out.
    model = TextClassifier(weak_labels="source").fit({"text": texts, "source": labels}, y)
    assert model.weak_labels_["sources"]["source"]["accuracy"] == 1
    assert model.weak_labels_["model"]["accuracy"] < 0.6


def test_a_fold_trains_on_no_weak_row_that_could_reveal_a_held_out_one():
    texts = ["red apple", "blue sky", "red apple", "green leaf", "dark night", "warm sun"]
    votes = WeakLabels(["source"], np.array([[0], [1], [0], [1], [0], [1]]), np.arange(6) > 1)
    rows = LabelledRows.of(
        Inputs(texts), [0, 1] * 3, groups=[0, 1, 2, 1, 3, 4], times=[1, 5, 1, 1, 2, 9]
    )
    supervision = WeakSupervision(TextSettings(), LabelledRows(**vars(rows) | {"weak": votes}))
    fold = supervision.labelled_rows(supervision.trusted.take(np.array([0])))
    # The others are the held-out row, a copy, a row of its group, and a later row.
    assert fold.inputs.texts == ["red apple", "dark night"]


@pytest.mark.parametrize("settings", [{"calibrate": True}, {}])
def test_a_target_is_tuned_on_the_trusted_rows(table, test_rows, settings):
    options = {"positive": "sport", "target_recall": 0.85, **settings}
    model = TextClassifier(weak_labels="biased", **options).fit(table, table.label)
    texts, labels = test_rows
    assert np.mean(model.predict(texts)[np.array(labels) == "sport"] == "sport") >= 0.85
    with pytest.raises(InputError, match=r"`target_recall`.*trusted"):
        TextClassifier(weak_labels="biased", **options).fit(table)


def test_numbers_with_gaps_keep_their_type(table):
    codes = {"food": 0, "sport": 1}
    X = {
        "text": table.text,
        "source": table.good.map(codes).astype(str).mask(table.index > 1100, "?"),
    }
    with pytest.warns(DataWarning, match="99 rows with no label and no vote"):
        model = TextClassifier(weak_labels="source").fit(X, table.label.map(codes))
    assert model.classes_.tolist() == [0, 1] and model.classes_.dtype.kind == "i"


def test_alpha_equals_the_krippendorff_packages():
    random = np.random.default_rng(0)
    truth = random.integers(4, size=(300, 1))
    votes = np.where(random.random((300, 5)) < 0.5, truth, random.integers(-1, 4, (300, 5)))
    votes[:20, 1:] = -1
    expected = krippendorff.alpha(
        np.where(votes < 0, np.nan, votes).T, level_of_measurement="nominal"
    )
    assert krippendorffs_alpha(votes) == pytest.approx(expected)
    assert krippendorffs_alpha(votes[:, :1]) is None


def test_the_command_spends_no_trusted_row_on_a_test_set_and_equals_python(train, table, file):
    result = train(f"data.train={file}", "data.weak_labels=[biased,good,random]")
    assert result.metrics["data"]["test_rows"] == 0
    model = TextClassifier(weak_labels=SOURCES).fit(table, table.label)
    assert result.metrics["weak_labels"] == model.weak_labels_
    np.testing.assert_allclose(load(result.folder).coef_, model.coef_, atol=1e-5)
    for page in result.out, result.read("report.html"), result.read("model/README.md"):
        assert "Krippendorff" in page and "150 trusted rows" in page


def test_only_trusted_rows_are_held_out(train, table, file):
    options = "data.weak_labels=biased", "data.test_size=0.3", "cv.folds=3"
    result = train(f"data.train={file}", *options)
    tested = result.table("predictions.csv")
    trusted = dict(zip(map(text_hash, table.text[:150]), table.label[:150], strict=True))
    assert tested and all(trusted[row["text_hash"]] == row["label"] for row in tested)
    assert sum(fold["rows"] for fold in result.metrics["cv"]["folds"]) == 150 - len(tested)


def test_without_trusted_rows_the_score_is_called_agreement(train, table, file):
    table.drop(columns="label").to_csv(file, index=False)
    result = train(f"data.train={file}", "data.weak_labels=[biased,good]")
    assert result.metrics["data"]["test_rows"] == 240
    assert "only agreement" in result.out and "only agreement" in result.read("model/README.md")


def test_votes_as_a_language_model_writes_them_give_the_same_model(train, table, file):
    clean = table.assign(good=table.good.mask(table.index % 400 == 399))
    clean.to_csv(file, index=False)
    expected = train(f"data.train={file}", "data.weak_labels=good")
    written = (clean.good.str.title() + ".").fillna("?")
    written[399] = "I cannot tell"
    clean.assign(good=written).to_csv(file, index=False)
    result = train(f"data.train={file}", "data.weak_labels=good")
    assert "I cannot tell" in result.err and result.metrics["data"]["labels"] == ["food", "sport"]
    np.testing.assert_array_equal(load(result.folder).coef_, load(expected.folder).coef_)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"streaming": True}, "weak_labels"),
        ({"label": "good"}, "good"),
        ({"categorical": "good"}, "good"),
        ({"label_separator": ","}, "weak_labels"),
        ({"label_names": "rows.csv", "encoder": "small"}, "label_names"),
        ({"label": "gold"}, "gold"),
    ],
)
def test_what_cannot_work_is_refused_by_name(file, settings, named):
    with pytest.raises(InputError, match=named):
        runs.train(file, "run", weak_labels="good", **settings)


def test_votes_in_other_names_are_refused_and_blank_labels_get_a_hint(train, table, file):
    assert "data.weak_labels" in train(f"data.train={file}").err
    table.assign(good=table.good.map({"food": 0, "sport": 1})).to_csv(file, index=False)
    with pytest.raises(InputError, match=r'"0".*"food"|"1".*"sport"'):
        runs.train(file, "run", weak_labels="good")


@pytest.mark.slow
def test_the_audit_a_sweep_and_a_size_limit_work(run, train, file):
    options = f"data.train={file}", "data.weak_labels=[biased,good]"
    found = runs.audit(file, "audit", weak_labels=["biased", "good"], n_folds=2).findings
    assert found["rows"] == 1200
    assert "penalty.C" in run("train", "-m", *options, "penalty.C=1,10", folder="sweep").out
    assert train(*options, "model.max_megabytes=0.008").metrics["size"]["megabytes"] <= 0.008
