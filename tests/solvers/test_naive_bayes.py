import numpy as np
import pytest
from sklearn.naive_bayes import BernoulliNB, ComplementNB, MultinomialNB

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer
from textclf_torch.errors import InputError

PEERS = {
    "multinomial": MultinomialNB,
    "binarized": MultinomialNB,
    "bernoulli": BernoulliNB,
    "complement": ComplementNB,
}


@pytest.mark.parametrize("variant", PEERS)
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_each_variant_equals_sklearn(problem, variant, task):
    X, y = problem(2 if task == "binary" else 4, multilabel=task == "multilabel")
    X, weights = (X * 5).ceil(), np.linspace(0.5, 2, 300)
    ours = LinearClassifier(model="naive_bayes", variant=variant, alpha=0.5).fit(X, y, weights)
    seen = X > 0 if variant == "binarized" else X
    peer = PEERS[variant](alpha=0.5).fit(seen, y[:, 1] if y.ndim == 2 else y, weights)
    probabilities = ours.predict_proba(X)
    np.testing.assert_allclose(probabilities[:, 1], peer.predict_proba(seen)[:, 1], atol=1e-4)


def test_worked_example_with_add_one_smoothing():
    terms = ["close", "memorable", "match", "great", "election", "was", "over"]
    features = TextVectorizer(weighting="counts", word_ngrams=(1, 1), vocabulary=terms)
    # With a third class the scores are joint log-likelihoods; with two, their difference.
    texts, labels = ["great match match", "close election was over", "over"], ["a", "b", "c"]
    model = TextClassifier(model="naive_bayes", features=features)
    scores = model.fit(texts, labels).decision_function(["close memorable match"])[0]
    assert np.exp(scores[:2]) * 3 == pytest.approx([0.003, 0.0015], abs=5e-6)
    odds = model.fit(texts[:2], labels[:2]).decision_function(["close memorable match"])
    assert odds[0] == pytest.approx(np.log(2 / 11**3 / 0.003), abs=1e-5)


def test_text_is_counted_unless_told_otherwise(corpus):
    model = TextClassifier(model="naive_bayes").fit(*corpus())
    assert model.vectorizer_.transform(["food1 food1 food1"]).max() == 3


def test_negative_features_are_refused(problem):
    X, y = problem()
    with pytest.raises(InputError, match="negative"):
        LinearClassifier(model="naive_bayes").fit(-X, y)


def test_bernoulli_survives_a_term_in_every_row_with_hardly_any_smoothing(problem):
    X, y = problem()
    X, weights = np.c_[X.toarray(), np.ones(300)], np.random.default_rng(0).random(300)
    ours = LinearClassifier(model="naive_bayes", variant="bernoulli", alpha=1e-10)
    expected = BernoulliNB(alpha=1e-10).fit(X, y, weights).predict_proba(X)
    np.testing.assert_allclose(ours.fit(X, y, weights).predict_proba(X), expected, atol=1e-3)
