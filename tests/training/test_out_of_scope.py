"""A label that means "none of these"."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from textclf_torch import TextClassifier, load
from textclf_torch.errors import InputError

TOPICS = "food", "sport", "travel"


@pytest.fixture(scope="module")
def scoped(corpus):
    """Make texts of three topics, and "other" texts that mix them with words of some other kind."""

    def make(n_rows, n_other, kinds, seed):
        texts, labels = corpus(n_rows, TOPICS, lean=0.7, seed=seed)
        strays = corpus(n_other, (*kinds, *TOPICS), lean=0, seed=seed + 1)[0]
        return texts + strays, labels + ["other"] * n_other

    return make


@pytest.fixture(scope="module")
def rows(scoped):
    return scoped(300, 12, [f"seen{letter}" for letter in "abcdefgh"], 0)


@pytest.fixture(scope="module")
def new(scoped):
    """Out-of-scope texts of kinds that training never saw."""
    texts, labels = scoped(300, 100, [f"new{letter}" for letter in "abcdefgh"], 2)
    return texts, np.array(labels)


def rates(model, texts, labels):
    right = model.predict(texts) == labels
    return right[labels != "other"].mean(), right[labels == "other"].mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *({"model": name} for name in ("logistic", "svm", "ovr", "naive_bayes", "auto")),
        {"calibrate": True},
        {"max_megabytes": 0.012},
    ],
    ids=str,
)
def test_new_kinds_of_text_are_rejected_and_the_saved_model_agrees(rows, new, settings, tmp_path):
    model = TextClassifier(out_of_scope="other", **settings).fit(*rows)
    accuracy, recall = rates(model, *new)
    assert accuracy > 0.85
    assert recall > 0.25 + rates(TextClassifier(**settings).fit(*rows), *new)[1] or recall > 0.8
    model.save(tmp_path / "model")
    np.testing.assert_allclose(
        load(tmp_path / "model").predict_proba(new[0]), model.predict_proba(new[0]), atol=1e-6
    )


def test_the_scores_are_the_rates_of_the_answers_and_scikit_learns_area(rows, new):
    model = TextClassifier(out_of_scope="other").fit(*rows)
    scores = model.evaluate(*new, resamples=0).out_of_scope
    assert (scores.in_scope_accuracy, scores.recall) == pytest.approx(rates(model, *new))
    table, other = model.decision_function(new[0]), list(model.classes_).index("other")
    nearness = table[:, other] - np.delete(table, other, 1).max(1)
    assert scores.roc_auc == pytest.approx(roc_auc_score(new[1] == "other", nearness), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_the_commands_report_and_give_the_label(
    train, run, write_csv, scoped, rows, new, streaming
):
    validation = scoped(100, 20, ["tuneda", "tunedb", "tunedc"], 5)
    for name, part in ("train", rows), ("test", new), ("validation", validation):
        write_csv(f"{name}.csv", zip(*part, strict=True))
    sources = [f"data.{name}={name}.csv" for name in ("train", "test", "validation")]
    result = train(*sources, "decision.out_of_scope=other", f"data.streaming={streaming}")
    scores = result.metrics["test"]["out_of_scope"]
    assert scores["recall"] > 0.5 and f"{scores['recall']:.3f}" in result.out
    answers = run("predict", f"model={result.folder}", "input=test.csv").rows
    assert np.mean([row["predicted"] == "other" for row in answers[300:]]) == scores["recall"]


def test_validation_rows_alone_may_have_the_label(rows, new, scoped):
    validation = scoped(100, 20, ["tuneda", "tunedb", "tunedc"], 5)
    model = TextClassifier(out_of_scope="other")
    model.fit(rows[0][:300], rows[1][:300], validation=validation)
    assert sum(rates(model, *new)) > 1.25


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", "c"] * 6, 'out_of_scope.*"?other'),
        (["a", "other"] * 9, "out_of_scope.*`positive`"),
        (["a", "b"] * 8 + ["a", "other"], "out_of_scope.*at least 2"),
        ([["a"], ["a", "b"], ["other"]] * 6, "out_of_scope.*multilabel"),
    ],
)
def test_labels_that_cannot_tune_a_rejection_are_refused(corpus, labels, message):
    with pytest.raises(InputError, match=message):
        TextClassifier(out_of_scope="other").fit(corpus(18)[0], labels)
