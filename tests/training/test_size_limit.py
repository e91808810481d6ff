import gzip
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from safetensors.numpy import load as from_bytes

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer, load
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.matrix import MatrixFeaturizer
from textclf_torch.model import storage
from textclf_torch.training.pruning import Pruner, shrink

LIMIT = 0.006


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.fixture(scope="module")
def rows(corpus):
    return corpus(600, lean=0.5), corpus(400, lean=0.5, seed=1)


@pytest.fixture(scope="module")
def small(rows):
    return TextClassifier(max_megabytes=LIMIT).fit(*rows[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": "svm", "calibrate": True, "target_accuracy": 0.95},
        {"model": "naive_bayes"},
        {"model": "ovr"},
        {"model": "auto", "target_accuracy": 0.95},
        {"features": TextVectorizer(n_buckets=2**14)},
        {"features": TextVectorizer(reduce="pca", n_components=8)},
        {"features": TextVectorizer(char_ngrams=(2, 4), patterns={"never": "@"}, word_pairs=2)},
    ],
    ids=lambda settings: ",".join(settings) or "default",
)
def test_the_folder_fits_and_loads_as_the_model_that_was_fitted(rows, settings, tmp_path):
    train, test = rows
    model = TextClassifier(max_megabytes=LIMIT, **settings).fit(*train)
    model.save(tmp_path)
    assert size_of(tmp_path) == round(model.size_["megabytes"] * 1e6) <= LIMIT * 1e6
    assert model.size_["unlimited"]["megabytes"] > 3 * LIMIT
    loaded = load(tmp_path)
    assert loaded.coef_.dtype == np.float32
    assert np.array_equal(loaded.predict_proba(test[0]), model.predict_proba(test[0]))
    assert loaded.score(*test) > TextClassifier(**settings).fit(*train).score(*test) - 0.03
    explanation = loaded.explain(test[0][0])
    parts = explanation.bias + sum(share for _, share in explanation.terms)
    assert parts == pytest.approx(explanation.score, abs=1e-4)
    loaded.save(tmp_path)
    assert size_of(tmp_path) <= LIMIT * 1e6


def test_thresholds_and_long_labels_count_towards_the_size(rows, tmp_path):
    texts = rows[0][0]
    tags = [[f"étiquette {word}" for word in set(text.split()[:3])] for text in texts]
    TextClassifier(max_megabytes=0.012, calibrate=True).fit(texts, tags).save(tmp_path)
    assert 10_000 < size_of(tmp_path) <= 12_000


def test_a_model_that_fits_is_left_alone(rows, tmp_path):
    model = TextClassifier(max_megabytes=5).fit(*rows[0])
    assert np.array_equal(model.coef_, TextClassifier().fit(*rows[0]).coef_)
    model.save(tmp_path)
    assert (tmp_path / "weights.safetensors").exists()


def test_a_size_that_cannot_be_met_is_refused_with_the_least_that_can(rows):
    with pytest.raises(InputError, match="`max_megabytes=1e-06`") as caught:
        TextClassifier(max_megabytes=1e-6).fit(*rows[0])
    least = float(re.search(r"([\d.]+) MB", str(caught.value))[1])
    assert TextClassifier(max_megabytes=least).fit(*rows[0]).size_["megabytes"] <= least


def test_the_weights_that_move_the_scores_most_are_kept(rows, monkeypatch):
    monkeypatch.setattr("textclf_torch.training.pruning._PIECE", 500)
    texts, labels = rows[0]
    model = TextClassifier(model="ovr").fit(texts, labels)
    change = model.vectorizer_.transform(texts).power(2).sum(0).A.T * model.coef_.T**2
    pruner = Pruner(model.model_, Inputs(texts), 50)
    assert np.array_equal(pruner.terms * 3 + pruner.outputs, np.argsort(-change.ravel())[:50])
    before, after = (
        version.scores(Inputs(texts)) for version in (model.model_, pruner.keeping(50))
    )
    assert after.mean(0) == pytest.approx(before.mean(0), abs=1e-3)


def test_to_the_pruner_a_weight_of_three_is_a_row_three_times(rows):
    texts, model = rows[0][0], TextClassifier().fit(*rows[0]).model_
    weights = np.where(np.arange(len(texts)) < 30, 3.0, 1.0)
    weighted = Pruner(model, Inputs(texts), 50, None, weights).keeping(50)
    repeated = Pruner(model, Inputs([*texts, *texts[:30], *texts[:30]]), 50).keeping(50)
    assert weighted.scores(Inputs(texts)) == pytest.approx(repeated.scores(Inputs(texts)), abs=1e-4)


def test_another_block_stays_whole(rows, tmp_path):
    texts, random = rows[0][0], np.random.default_rng(0)
    model = TextClassifier().fit(*rows[0]).model_
    dense = random.normal(size=(20, 3)).astype(np.float32)
    featurizers = [*model.featurizers, MatrixFeaturizer(20)]
    model = replace(model, featurizers=featurizers, weights=np.vstack([model.weights, dense]))
    inputs = Inputs(texts, {"matrix": sp.random(len(texts), 20, 0.5, "csr", np.float32)})
    storage.save(shrink(model, LIMIT, inputs).model, tmp_path)
    assert size_of(tmp_path) <= LIMIT * 1e6
    assert np.array_equal(storage.load(tmp_path).weights_by_block()[1], dense)


def test_a_stream_shrinks_with_validation_rows(rows, corpus):
    train, test = rows
    model = TextClassifier(max_megabytes=LIMIT, calibrate=True)
    with pytest.raises(InputError, match=r"validation.*`calibrate`.*`max_megabytes`"):
        model.fit_stream([train])
    model.fit_stream([train], corpus(100, lean=0.5, seed=2))
    assert model.size_["megabytes"] <= LIMIT and model.score(*test) > 0.85


def test_the_file_holds_what_the_docs_say(small, tmp_path):
    small.save(tmp_path)
    arrays = from_bytes(gzip.decompress((tmp_path / "weights.safetensors.gz").read_bytes()))
    entries = zip(arrays["gaps"].tolist(), arrays["values"], strict=True)
    weights = np.zeros_like(small.coef_.T)
    for term, count in enumerate(arrays["counts"]):
        output = 0
        for _ in range(count):
            gap, value = next(entries)
            output += gap
            weights[term, output] = value * arrays["step"][0]
    assert arrays["values"].dtype == np.int8 and np.array_equal(weights, small.coef_.T)


@pytest.mark.parametrize("name", ["weights.safetensors.gz", "features.safetensors.gz"])
def test_a_damaged_file_is_refused(small, tmp_path, name):
    small.save(tmp_path)
    whole = (tmp_path / name).read_bytes()
    for damaged in b"", b"not gzip", whole[:-20], whole[:60] + bytes(20) + whole[80:]:
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load(tmp_path)


def test_edited_weights_are_saved_as_they_are(small, tmp_path):
    small.save(tmp_path)
    edited = load(tmp_path)
    edited.coef_[0, 0] += 1e-3
    edited.save(tmp_path)
    assert np.array_equal(load(tmp_path).coef_, edited.coef_)


def test_the_estimator_does_not_hold_the_unlimited_model(small):
    assert pickle.loads(pickle.dumps(small)).model_.details.unlimited is None


def test_a_matrix_has_no_vocabulary_to_prune(problem):
    with pytest.raises(InputError, match=r"`max_megabytes`.*TextClassifier"):
        LinearClassifier(max_megabytes=1).fit(*problem())
