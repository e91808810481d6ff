"""Each recipe of docs/architecture.md needs nothing but its one table."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from textclf_torch import LinearClassifier, TextVectorizer
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.data.readers import formats
from textclf_torch.features import weighting
from textclf_torch.settings.fit import MODELS, ModelKind
from textclf_torch.solvers.objective import losses


class Squared(losses.Loss):
    max_curvature = 2.0

    def values(self, scores, targets):
        return (scores - (2 * targets - 1)).square()

    def slopes(self, scores, targets):
        return 2 * (scores - (2 * targets - 1))

    def curvatures(self, scores, targets):
        return scores.new_full(scores.shape, 2.0)

    def best_bias(self, shares):
        return 2 * shares - 1


@pytest.mark.parametrize("options", [{}, {"optimizer": "sgd"}, {"optimizer": "sgd", "lazy": True}])
def test_a_new_loss(monkeypatch, options):
    monkeypatch.setitem(MODELS, "ridge", ModelKind(Squared(), 1, margins=True))
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 5))
    y = X[:, 0] + random.normal(size=200) > 0
    model = LinearClassifier(model="ridge", **options).fit(X, y)
    np.testing.assert_allclose(model.coef_[0], Ridge(0.5).fit(X, 2.0 * y - 1).coef_, atol=0.01)


def test_a_new_weighting(monkeypatch):
    monkeypatch.setitem(weighting.SCHEMES, "shares", lambda _: weighting.Scheme(per_length=True))
    matrix = TextVectorizer(weighting="shares", word_ngrams=(1, 1)).fit_transform(["a a a b"])
    assert matrix.toarray().tolist() == [[0.75, 0.25]]


def test_a_new_reader(monkeypatch, tmp_path):
    def read_arrows(path, options, request):
        labels, texts = zip(
            *(line.split(" -> ") for line in path.read_text("utf-8").splitlines()), strict=True
        )
        yield {"text": list(texts), "label": list(labels)}

    monkeypatch.setitem(formats.READERS, "arrows", read_arrows)
    (tmp_path / "a.arrows").write_text("spam -> win now\nham -> see you\n")
    corpus = read_corpus(tmp_path / "a.arrows", ReadOptions(), training=True)
    assert (corpus.texts, corpus.labels) == (["win now", "see you"], ["spam", "ham"])
