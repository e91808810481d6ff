import enum
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import f1_score, precision_score, recall_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer
from textclf_torch.cross_validation import cross_validate
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.training.target_thresholds import for_precision, for_recall

TEXTS = ["red ball", "red", "ball", "nothing"] * 10
LISTS = [["colour", "toy"], ["colour"], ["toy"], []] * 10
MATRIX = np.array([[1, 1], [1, 0], [0, 1], [0, 0]] * 10)
CLASSES = MATRIX[:, 0].tolist()


def test_works_with_sklearns_tools(corpus):
    texts, labels = corpus(lean=0.6)
    search = GridSearchCV(TextClassifier(), {"features__min_df": [1, 2], "C": [1, 10]}, cv=2)
    assert search.fit(texts, labels).best_score_ > 0.85
    assert search.best_estimator_.vectorizer_.min_df == search.best_params_["features__min_df"]
    pipeline = make_pipeline(TextVectorizer(), LinearClassifier())
    np.testing.assert_array_equal(
        cross_val_score(pipeline, texts, labels, cv=2),
        cross_val_score(TextClassifier(), texts, labels, cv=2),
    )
    model = TextClassifier(features=TextVectorizer(min_df=2), class_weight={"food": 2})
    copy = pickle.loads(pickle.dumps(clone(model).fit(texts, labels)))
    expected = model.fit(texts, labels).predict_proba(texts)
    np.testing.assert_array_equal(copy.predict_proba(texts), expected)
    assert not hasattr(model.features, "fitted_")


@pytest.mark.parametrize("classes", [("007", "NA"), (3, 10), (False, True), (0.5, 2.0)])
@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_labels_come_back_in_the_type_they_were_given(classes, container):
    model = TextClassifier().fit(container(["good", "bad"] * 2), container(list(classes) * 2))
    predicted = model.predict(container(["good", "bad"])).tolist()
    assert [(value, type(value)) for value in predicted] == [(c, type(c)) for c in classes]


def test_labels_may_be_enums_categories_or_scalar_tensors():
    answer = enum.Enum("Answer", {"NO": "no", "YES": "yes"}, type=str)
    members = [answer.YES if label else answer.NO for label in CLASSES]
    for given in members, pd.Categorical(CLASSES), list(torch.tensor(CLASSES)):
        model = TextClassifier().fit(TEXTS, given)
        assert len(model.classes_) == 2 and model.predict(TEXTS).tolist() == list(given)


def test_multilabel_rows_may_be_lists_sets_or_arrays():
    for kind in list, set, np.array:
        given = [kind(row) for row in LISTS]
        model = TextClassifier().fit(TEXTS, given)
        assert model.predict(TEXTS) == LISTS and model.score(TEXTS, given) == 1
    assert model.score(["red", "red"], [["colour"], ["colour", "new"]]) == 0.5


@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist, list, pd.DataFrame, torch.tensor])
def test_a_0_1_label_matrix_works_in_any_container(kind):
    model = TextClassifier().fit(TEXTS, kind(MATRIX), validation=(TEXTS, kind(MATRIX)))
    np.testing.assert_array_equal(model.predict(TEXTS), MATRIX)
    assert model.score(TEXTS, kind(MATRIX)) == 1


def test_generators_work_like_lists():
    def pair():
        return iter(TEXTS), iter(LISTS)

    assert TextClassifier().fit(*pair(), validation=pair()).score(*pair()) == 1
    model = TextClassifier(group_duplicates=False)
    assert cross_validate(model, *pair(), 2, validation=pair()).mean("accuracy") == 1


@pytest.mark.slow
def test_a_refit_keeps_nothing_of_the_earlier_fit():
    model = TextClassifier().fit_stream([(TEXTS, CLASSES)])
    model.set_params(model="auto").fit(TEXTS, CLASSES)
    model.set_params(model="svm").fit(TEXTS, CLASSES)
    assert vars(model).keys() == vars(TextClassifier().fit(TEXTS, CLASSES)).keys()


def test_a_failed_refit_leaves_the_earlier_fit_whole():
    model = TextClassifier().fit(TEXTS, CLASSES)
    other, uneven = (["x", "y"], [0, 1]), (["x"], [0, 1])
    with pytest.raises(InputError):
        model.fit(*other, validation=uneven)
    with pytest.raises(InputError):
        model.fit_stream([other], uneven)
    assert model.predict(TEXTS).tolist() == CLASSES


@pytest.mark.parametrize(
    "options",
    [
        {"features": TextVectorizer(select="chi2", select_k=20)},
        {"positive": "food", "target_recall": 0.9},
        {"resample": "under"},
        {"model": "auto"},
    ],
    ids=str,
)
def test_a_row_of_weight_zero_changes_nothing(corpus, options):
    texts, labels = corpus(90)
    plain = TextClassifier(**options).fit(texts[:60], labels[:60])
    weighted = TextClassifier(**options).fit(texts, labels, [1] * 60 + [0] * 30)
    np.testing.assert_allclose(weighted.predict_proba(texts), plain.predict_proba(texts), atol=1e-4)
    np.testing.assert_array_equal(weighted.predict(texts), plain.predict(texts))


def test_weights_that_leave_one_class_are_refused():
    with pytest.raises(InputError, match=r"`sample_weight`.*class"):
        TextClassifier().fit(TEXTS, CLASSES, sample_weight=CLASSES)


@pytest.mark.parametrize(
    ("labels", "validation", "message"),
    [
        (CLASSES, TEXTS, r"\(X, y\)"),
        (CLASSES, ([], []), "validation.*training"),
        (CLASSES, (["red"], [7]), "validation.*training"),
        (CLASSES, (["red"], ["1"]), "one label.*0"),
        (CLASSES, (TEXTS, LISTS), "one label"),
        (CLASSES, (TEXTS, MATRIX), "one label"),
        (MATRIX, (TEXTS, LISTS), "2 columns"),
        (MATRIX, (TEXTS, np.c_[MATRIX, MATRIX]), "2 columns"),
        (LISTS, (["red"], [["new"]]), "validation.*training"),
    ],
)
def test_validation_rows_that_cannot_be_scored_are_refused(labels, validation, message):
    with pytest.raises(InputError, match=message):
        TextClassifier().fit(TEXTS, labels, validation=validation)


def test_a_validation_matrix_must_have_the_training_columns(problem):
    X, y = problem()
    with pytest.raises(InputError, match=r"30.*40"):
        LinearClassifier().fit(X, y, validation=(X[:, :30], y))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_feature_matrix_may_be_sparse_dense_or_a_tensor(problem):
    X, y = problem()
    tensor = torch.from_numpy(X.toarray())
    expected = LinearClassifier().fit(X, y).predict_proba(X)
    for given in X.tocsc(), X.toarray(), pd.DataFrame(X.toarray()), tensor, tensor.to_sparse_csr():
        probabilities = LinearClassifier().fit(given, y).predict_proba(given)
        np.testing.assert_allclose(probabilities, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["logistic", "ovr", "svm", "nbsvm", "naive_bayes", "auto"])
@pytest.mark.parametrize("topics", [("a", "b"), ("a", "b", "c")])
def test_probabilities_are_valid_and_agree_with_predictions(corpus, model, topics):
    texts, labels = corpus(topics=topics, lean=0.6)
    fitted = TextClassifier(model=model).fit(texts[:200], labels[:200])
    probabilities = fitted.predict_proba([*texts[200:], "", "unknown"])
    assert probabilities.min() >= 0 and np.allclose(probabilities.sum(1), 1)
    assert (fitted.classes_[probabilities[:100].argmax(1)] == fitted.predict(texts[200:])).all()
    assert fitted.score(texts[200:], labels[200:]) > 0.85
    assert fitted.predict_proba([]).shape == (0, len(topics))


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("target", "score"), [("target_precision", precision_score), ("target_recall", recall_score)]
)
def test_a_tuned_threshold_reaches_its_target_on_new_rows(problem, n_classes, target, score):
    X, y = problem(n_classes, n_rows=6000)
    model = LinearClassifier(positive=0, **{target: 0.95}).fit(X[:3000], y[:3000])
    assert 0.94 < score(y[3000:] == 0, model.predict(X[3000:]) == 0) < 0.985


def test_thresholds_for_targets_on_a_worked_example():
    scores = np.repeat([0.9, 0.8, 0.7, 0.7, 0.2], 500)
    gold = np.repeat([1, 1, 1, 0, 0], 500) > 0
    weights = np.ones(2500)
    assert for_precision(scores, gold, weights, 0.9).threshold == pytest.approx(0.75)
    assert for_precision(scores, gold, weights, 0.5).threshold == pytest.approx(0.45)
    assert for_recall(scores, gold, weights, 0.6).threshold == pytest.approx(0.75)
    assert for_precision(scores, ~gold, weights, 0.9) == (None, pytest.approx(0.387, 0.01))


def test_tuned_multilabel_thresholds_beat_one_half(problem):
    X, y = problem(6, n_rows=1500, multilabel=True)
    tuned, fixed = (
        f1_score(y[500:], model.fit(X[:500], y[:500]).predict(X[500:]), average="macro")
        for model in (LinearClassifier(C=0.2), LinearClassifier(C=0.2, threshold=0.5))
    )
    assert tuned > fixed + 0.2


def test_aiming_at_micro_f1_finds_the_best_shared_threshold(problem):
    X, y = problem(6, n_rows=1500, multilabel=True)
    model = LinearClassifier(C=0.2, metric="micro_f1")
    model.fit(X[:500], y[:500], validation=(X[500:], y[500:]))
    probabilities = model.predict_proba(X[500:])
    best = max(f1_score(y[500:], probabilities > t / 50, average="micro") for t in range(1, 50))
    assert len(set(model.decision_.thresholds)) == 1
    assert f1_score(y[500:], model.predict(X[500:]), average="micro") > best - 0.02


def test_mostly_missing_texts_get_a_warning():
    with pytest.warns(DataWarning, match="36.*40"):
        TextClassifier().fit(pd.Series(TEXTS[:4] + [None] * 36), CLASSES)


@pytest.mark.parametrize(
    "features",
    [{}, {"select": "chi2", "select_k": 20}, {"reduce": "lsa", "n_components": 5}],
    ids=str,
)
@pytest.mark.parametrize("topics", [("food", "sport"), ("food", "sport", "travel")])
def test_contributions_and_bias_add_up_to_the_score(corpus, features, topics):
    texts, labels = corpus(topics=topics, lean=0.6)
    model = TextClassifier(features=TextVectorizer(**features)).fit(texts, labels)
    explained = model.explain(texts[0], topics[-1])
    score = np.ravel(model.decision_function(texts[:1]))[-1]
    assert explained.bias + sum(share for _, share in explained.terms) == pytest.approx(
        score, abs=1e-4
    )
    assert explained.bias + sum(share for *_, share in explained.spans) == pytest.approx(
        score, abs=1e-4
    )
    assert all(terms[0][0].startswith(name) for name, terms in model.top_terms().items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": 1, "strength": 0.1}, "`C.*`strength|`strength.*`C"),
        ({"C": 0}, "`C=0"),
        ({"C": float("nan")}, "`C=nan"),
        ({"model": "tree"}, "tree.*logistic"),
        ({"lr": 0.1}, "`lr.*`optimizer"),
        ({"model": "naive_bayes", "penalty": "l1"}, "`penalty"),
        ({"l1_ratio": 0.2}, "`l1_ratio.*`penalty"),
        ({"class_weight": {"nope": 2}}, "`class_weight`.*nope"),
        ({"class_weight": np.array([1, 2, 3])}, "`class_weight"),
        ({"positive": ["food"], "threshold": 0.9}, "`positive`.*food"),
        ({"threshold": 0.9}, "`positive=.food.`"),
        ({"patience": 2}, "validation"),
        ({"model": "naive_bayes", "features": TextVectorizer(reduce="lsa", n_components=2)}, "lsa"),
    ],
)
def test_bad_settings_are_refused_by_name(corpus, options, message):
    with pytest.raises(InputError, match=message):
        TextClassifier(**options).fit(*corpus(30))


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        ("one text", ["a", "b"], "list"),
        (["x", "y"], "ab", "list"),
        (["x", "y"], {"a", "b"}, "list"),
        (["x", "y"], 1, "list"),
        (["x"], [["a"]], "one row"),
        (["x", ""], [["a"], ["b"]], r"fold \d.*threshold"),
        (["x", "y"], [[("a", 1)], [("b", 2)]], r"\('a', 1\)"),
        (["x", "y"], pd.DataFrame([[1, None], [0, 1]], dtype="Int64"), "0 and 1"),
        (["x", "y"], ["a", "a"], "one class"),
        (["x", "y", "z"], ["a", "b"], "3 rows.*2 labels"),
        (["x", "y", "z"], ["a", "b", None], "missing"),
        (["x", "y", "z"], [1.0, 2.0, float("nan")], "missing"),
        (["x", "y"], ["a", 1], "mixed"),
        (["x", "y"], [["a"], "b"], "list of labels"),
    ],
)
def test_bad_input_is_refused_with_its_cause(texts, labels, message):
    with pytest.raises(InputError, match=message):
        TextClassifier().fit(texts, labels)


def test_predicting_before_fitting_is_refused():
    with pytest.raises(NotFittedError):
        TextClassifier().predict(["text"])
    with pytest.raises(NotFittedError):
        TextClassifier().explain("text")


@pytest.mark.parametrize(
    "labels", [LISTS, MATRIX, np.arange(40) % 12], ids=["lists", "bits", "ints"]
)
def test_evaluate_gives_the_scores_of_the_predictions(labels):
    texts = [f"{text} n{number % 12}" for number, text in enumerate(TEXTS)]
    model = TextClassifier().fit(texts, labels)
    scores = model.evaluate(texts, labels, resamples=0).to_dict()
    assert scores["accuracy"] == model.score(texts, labels) and scores["roc_auc"] > 0.99


def test_top_k_and_abstaining_follow_the_probabilities(corpus):
    model, texts = TextClassifier().fit(*corpus()), corpus(40, seed=1)[0]
    probabilities = model.predict_proba(texts)
    for row, top in zip(probabilities, model.predict_top_k(texts, 2), strict=True):
        assert top == sorted(zip(model.classes_, row, strict=True), key=lambda p: -p[1])[:2]
    sure = probabilities.max(1) >= 0.7
    predicted = model.predict(texts, min_confidence=0.7)
    assert 0 < sure.sum() < 40
    assert predicted.tolist() == np.where(sure, model.predict(texts), None).tolist()
    table = model.predict_table(texts, min_confidence=0.7).to_frame()
    assert table.predicted.isna().tolist() == list(~sure)


@pytest.mark.parametrize(("labels", "unsure"), [(LISTS, None), (MATRIX, [-1, -1])])
def test_a_multilabel_model_abstains_on_whole_rows(labels, unsure):
    model = TextClassifier().fit(TEXTS, labels)
    assert np.array_equal(model.predict(["red"], min_confidence=1)[0], unsure)


def test_results_show_users_text_as_text_in_a_notebook():
    model = TextClassifier().fit(["<b>", "plain"], ["<i>", "other"])
    for result in model.explain("<b>"), model.top_terms(), model.predict_table(["<b>"]):
        assert "&lt;i&gt;" in result._repr_html_() and "<i>" not in result._repr_html_()
        assert len(result.to_frame()) and result.to_dict()


def test_changing_the_layer_changes_the_predictions():
    model = TextClassifier().fit(TEXTS, CLASSES)
    assert isinstance(model.linear_, torch.nn.Linear)
    model = pickle.loads(pickle.dumps(model))
    model.linear_.weight.data *= -1
    model.linear_.bias.data *= -1
    assert model.score(TEXTS, CLASSES) == 0
