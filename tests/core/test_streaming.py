import numpy as np
import pytest

from textclf_torch import TextClassifier, TextVectorizer, streaming
from textclf_torch.errors import InputError
from textclf_torch.objective import disk

HASHED = TextVectorizer(n_buckets=2048)


def sorted_batches(texts, labels):
    texts, labels = zip(*sorted(zip(texts, labels, strict=True), key=lambda r: r[1]), strict=True)
    return ((texts[i : i + 70], labels[i : i + 70]) for i in range(0, len(texts), 70))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"class_weight": "balanced"}, 1e-4),
        ({"model": "svm"}, 1e-4),
        ({"penalty": "l1", "C": 1}, 1e-3),
        ({"optimizer": "sgd"}, 1e-2),
        ({"optimizer": "adam", "lazy": True}, 1e-2),
    ],
    ids=str,
)
def test_a_stream_sorted_by_label_reaches_the_in_memory_objective(
    corpus, tmp_path, monkeypatch, on_disk, options, tolerance
):
    monkeypatch.setattr(streaming, "_BUCKET_NUMBERS", 3000)
    monkeypatch.setattr(disk, "_DEAL_NONZEROS", 2000)
    texts, labels = corpus(400)
    whole = TextClassifier(features=HASHED, **options).fit(texts, labels)
    model = TextClassifier(features=HASHED, **options)
    model.fit_stream(sorted_batches(texts, labels), scratch=tmp_path if on_disk else None)
    assert model.result_.objective == pytest.approx(whole.result_.objective, rel=tolerance)
    np.testing.assert_array_equal(model.vectorizer_.idf_, whole.vectorizer_.idf_)
    assert not list(tmp_path.iterdir())


def test_a_multilabel_stream_equals_the_in_memory_fit(corpus, tmp_path):
    texts, _ = corpus(200)
    labels = [[word for word in ("food1", "sport2") if word in text.split()] for text in texts]
    whole = TextClassifier(features=HASHED).fit(texts, labels)
    model = TextClassifier(features=HASHED)
    model.fit_stream(sorted_batches(texts, labels), scratch=tmp_path)
    np.testing.assert_allclose(model.predict_proba(texts), whole.predict_proba(texts), atol=0.01)


@pytest.mark.parametrize("options", [{"features": TextVectorizer()}, {"model": "auto"}], ids=str)
def test_what_cannot_stream_is_refused_before_reading(options):
    with pytest.raises(InputError, match="Streaming"):
        TextClassifier(**options).fit_stream(1 / 0 for _ in "x")
