"""Row weights apply to everything that is tuned or scored."""

import numpy as np
import pytest
from sklearn.metrics import f1_score, precision_score, recall_score

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer
from textclf_torch.cross_validation import cross_validate


@pytest.mark.slow
@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize(
    ("target", "score"), [("target_precision", precision_score), ("target_recall", recall_score)]
)
def test_a_target_is_met_on_weighted_rows(problem, target, score, validated):
    X, y = problem(2, n_rows=12_000)
    weights = np.where(y == 0, 8.0, 1.0 + 4 * (X[:, :5].sum(1).A1 > 0))
    train, held, test = ((X[i::3], y[i::3], weights[i::3]) for i in range(3))
    model = LinearClassifier(**{target: 0.8}).fit(*train, validation=held if validated else None)
    reached = score(test[1], model.predict(test[0]), sample_weight=test[2])
    assert 0.78 < reached < 0.87


def test_multilabel_thresholds_follow_the_weights(problem):
    rows, labels = problem(4, n_rows=6000, multilabel=True)
    X, y = rows[3000:], labels[3000:]
    weights = np.where(y[:, 0] == 1, 1, 10)
    plain, weighted = (
        LinearClassifier().fit(rows[:3000], labels[:3000], validation=(X, y, given)).predict(X)
        for given in (None, weights)
    )
    plain, weighted = (
        f1_score(y[:, 0], predicted[:, 0], sample_weight=weights) for predicted in (plain, weighted)
    )
    assert weighted > plain + 0.05


@pytest.mark.parametrize("select", ["chi2", "mutual_info"])
def test_selection_counts_a_weight_as_repeated_rows(corpus, select):
    texts, labels = corpus(120)
    weights = np.random.default_rng(0).choice([1, 9], 120)
    model = TextClassifier(
        features=TextVectorizer(weighting="counts", word_ngrams=(1, 1), select=select, select_k=9)
    )
    repeated = model.fit(np.repeat(texts, weights), np.repeat(labels, weights)).vectorizer_
    weighted = model.fit(texts, labels, weights).vectorizer_
    assert list(weighted.term_names()) == list(repeated.term_names())


def test_out_of_fold_scores_follow_the_weights(corpus):
    clear, noise = corpus(150, lean=0.9), corpus(150, lean=0, seed=1)
    texts, labels, weights = clear[0] + noise[0], clear[1] + noise[1], [50] * 150 + [1] * 150
    assert cross_validate(TextClassifier(), texts, labels, 3).mean("accuracy") < 0.75
    assert (
        cross_validate(TextClassifier(), texts, labels, 3, sample_weight=weights).mean("accuracy")
        > 0.95
    )
    assert TextClassifier(model="auto").fit(texts, labels, weights).search_["cv"]["accuracy"] > 0.95
