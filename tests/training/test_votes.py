"""With `votes`, the model learns each class's share of a text's votes."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from textclf_torch import TextClassifier, TextVectorizer, load, runs
from textclf_torch.errors import InputError

CLASSES = ["sport", "food", "travel"]
OPTIONS = "data.label=[sport,food,travel]", "data.votes=true"


def voted(corpus, n_rows, seed):
    """Five people vote on each text, and choose a topic as often as the text has its words."""
    texts = corpus(n_rows, seed=seed)[0]
    shares = [[text.count(name) / 10 for name in CLASSES] for text in texts]
    counts = np.random.default_rng(seed).multinomial(5, shares)
    return pd.DataFrame(counts, columns=CLASSES).assign(text=texts)


def log_loss(model, table):
    shares = table[model.classes_.tolist()].to_numpy() / 5
    return -(shares * np.log(model.predict_proba(table.text))).sum(1).mean()


@pytest.fixture
def files(corpus, tmp_path):
    for seed, name in enumerate(["train", "test"]):
        voted(corpus, 400, seed).to_csv(tmp_path / f"{name}.csv", index=False)
    return f"data.train={tmp_path}/train.csv", f"data.test={tmp_path}/test.csv"


def test_the_fit_equals_scikit_learns_on_a_row_for_each_vote(corpus):
    table = voted(corpus, 200, 0)
    model = TextClassifier(votes=True, C=3, tolerance=1e-7).fit(table.text, table[CLASSES])
    matrix = TextVectorizer().fit_transform(table.text).astype(float)
    rows, classes = table[CLASSES].to_numpy().nonzero()
    weights = table[CLASSES].to_numpy()[rows, classes] / 5
    peer = LogisticRegression(C=3, tol=1e-9).fit(matrix[rows], np.array(CLASSES)[classes], weights)
    np.testing.assert_allclose(
        model.predict_proba(table.text), peer.predict_proba(matrix), atol=2e-3
    )


@pytest.mark.parametrize("settings", [{}, {"model": "auto"}, {"model": "svm", "calibrate": True}])
def test_shares_give_a_lower_log_loss_than_the_majority(corpus, settings):
    train, test = voted(corpus, 600, 0), voted(corpus, 1000, 1)
    on_shares = TextClassifier(votes=True, **settings).fit(train.text, train[CLASSES])
    on_majority = TextClassifier(**settings).fit(train.text, train[CLASSES].idxmax(axis=1))
    assert log_loss(on_shares, test) < log_loss(on_majority, test) - 0.02


def test_a_class_that_never_wins_is_kept_and_a_matrix_works(corpus):
    model = TextClassifier(votes=True).fit(corpus(60)[0], [[3, 1, 0], [0, 1, 3]] * 30)
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.predict_proba(corpus(60)[0])[:, 1].mean() == pytest.approx(0.25, abs=0.03)


def test_the_command_scores_each_text_once_and_evaluate_agrees(run, train, files, tmp_path):
    result = train(*files, *OPTIONS)
    test = result.metrics["test"]
    expected = log_loss(load(result.folder), pd.read_csv(tmp_path / "test.csv"))
    assert test["rows"] == 400 and test["vote_log_loss"] == pytest.approx(expected)
    low, high = test["intervals"]["vote_log_loss"]
    assert low < expected < high and "vote log loss" in result.out
    again = run("evaluate", f"model={result.folder}", files[1], folder="again")
    assert again.metrics["test"]["vote_log_loss"] == pytest.approx(expected)
    predicted = run("predict", f"model={result.folder}", f"input={tmp_path}/test.csv")
    assert {row["predicted"] for row in predicted.rows} == set(CLASSES)


def test_shares_blanks_and_rows_without_votes_give_the_same_model(train, files, tmp_path):
    expected = load(train(*files, *OPTIONS).folder)
    table = pd.read_csv(tmp_path / "train.csv")
    table[CLASSES] = (table[CLASSES] / 5).replace(0, np.nan)
    records = [*json.loads(table.to_json(orient="records")), {"text": "nobody voted", "food": 0}]
    (tmp_path / "train.json").write_text(json.dumps(records))
    result = train(f"data.train={tmp_path}/train.json", files[1], *OPTIONS)
    assert "1 row with no label" in result.err
    np.testing.assert_allclose(load(result.folder).coef_, expected.coef_, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"label": "food"}, "each class"),
        ({"streaming": True}, "`votes"),
        ({"multilabel": True}, "multilabel"),
        ({"votes": False}, "`votes=True`"),
        ({"label": ["food", "text2"]}, "text2"),
    ],
)
def test_what_cannot_work_is_refused_by_name(files, tmp_path, settings, named):
    with pytest.raises(InputError, match=named):
        runs.train(tmp_path / "train.csv", "run", **{"label": CLASSES, "votes": True} | settings)


def test_a_negative_count_is_refused():
    with pytest.raises(InputError, match=r'"b" has "-1".*`votes`'):
        TextClassifier(votes=True).fit(["x", "y"], {"a": [1, 0], "b": [-1, 2]})


@pytest.mark.slow
def test_the_audit_and_folds_work(train, files, tmp_path):
    found = runs.audit(tmp_path / "train.csv", "audit", label=CLASSES, votes=True, n_folds=2)
    assert found.findings["rows"] == 400
    folds = train(*files, *OPTIONS, "cv.folds=3").metrics["cv"]["folds"]
    assert sum(fold["rows"] for fold in folds) == 400
