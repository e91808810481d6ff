"""An assignment to a fitted attribute changes the model, or raises."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from textclf_torch import LinearClassifier, TextClassifier, load
from textclf_torch.errors import InputError


@pytest.mark.parametrize("settings", [{}, {"max_megabytes": 0.006}], ids=str)
@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, sp.csr_matrix, torch.tensor])
def test_assigned_weights_predict_and_are_saved(corpus, tmp_path, settings, form):
    texts, labels = corpus(60)
    model, random = TextClassifier(**settings).fit(texts, labels), np.random.default_rng(0)
    assert model.linear_.weight.shape == model.coef_.shape
    weights = random.normal(size=model.coef_.shape) * (random.random(model.coef_.shape) < 0.5)
    model.coef_, model.intercept_ = form(weights), [1, 2, 3]
    expected = model.vectorizer_.transform(texts) @ weights.T + [1, 2, 3]
    model.save(tmp_path)
    for same in model, load(tmp_path), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(same.decision_function(texts), expected, atol=1e-5)
    by_layer = model.linear_(model.vectorizer_.to_tensor(texts)).detach()
    np.testing.assert_allclose(by_layer, expected, atol=1e-5)
    assert model.result_.nonzero_weights == np.count_nonzero(weights)


def test_weights_can_be_edited_in_place(problem):
    X, y = problem(2)
    model = LinearClassifier().fit(X, y)
    expected = X[:, 1:] @ (2 * model.coef_[0, 1:]) + 5
    model.coef_ *= 2
    model.coef_[0, 0], model.intercept_ = 0, 5
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-4)


def test_weights_of_the_wrong_shape_or_not_finite_are_refused(problem):
    model = LinearClassifier().fit(*problem())
    before = model.coef_.copy()
    with pytest.raises(InputError, match=r"coef_.*\(3, 40\).*\(40, 3\)"):
        model.coef_ = before.T
    with pytest.raises(InputError, match=r"intercept_.*finite"):
        model.intercept_ = [0, np.nan, 0]
    np.testing.assert_array_equal(model.coef_, before)


def test_an_assigned_decision_decides(problem):
    X, y = problem()
    model = LinearClassifier().fit(X, y)
    model.decision_ = replace(model.decision_, thresholds=np.zeros(1), positive=2)
    assert set(model.predict(X)) == {model.classes_[2]}


def test_every_other_fitted_attribute_refuses_an_assignment(corpus, problem):
    text_model, refused = TextClassifier().fit(*corpus(60)), set()
    for fitted in text_model, text_model.vectorizer_, LinearClassifier().fit(*problem()):
        names = {name for name in dir(type(fitted)) if name[-1] == "_" and name[0] != "_"}
        for name in names - {"coef_", "intercept_", "decision_"}:
            with pytest.raises(AttributeError):
                setattr(fitted, name, None)
            refused.add(name)
    assert {"classes_", "search_", "size_", "idf_", "linear_", "n_features_in_"} <= refused


@pytest.mark.parametrize("kind", [int, bool, str])
def test_labels_keep_their_type_unless_a_row_abstains(problem, kind):
    X, y = problem(2)
    model = LinearClassifier().fit(X, np.asarray(y).astype(kind))
    plain = model.predict(X)
    for min_confidence in 0, 0.5:
        np.testing.assert_array_equal(
            model.predict(X, min_confidence=min_confidence), plain, strict=True
        )
    sure = model.predict_proba(X).max(1) >= 0.9
    assert 0 < sure.sum() < len(sure)
    expected = [label if kept else None for label, kept in zip(plain.tolist(), sure, strict=True)]
    assert model.predict(X, min_confidence=0.9).tolist() == expected
