"""A large model's weights are rounded within a bound, and saved as exactly what was tested."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fixtures.exports import assert_same
from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer, load, runs
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.model import packing
from textclf_torch.serving.export.predict import Classifier
from textclf_torch.training import rounding

TOPICS = tuple(f"topic{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")


@pytest.fixture(scope="module", autouse=True)
def _every_model_is_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounding, "MIN_WEIGHTS", 1000)
        yield


@pytest.fixture(scope="module")
def rows(corpus):
    return corpus(1500, TOPICS, 0.5)


@pytest.fixture(scope="module")
def rounded(rows):
    return TextClassifier().fit(*rows)


def weights_bytes(model, folder):
    model.save(folder)
    return next(folder.glob("weights.*")).stat().st_size


@pytest.mark.parametrize("model", ["logistic", "svm"])
def test_new_texts_log_odds_stay_within_the_bound_and_the_file_shrinks(
    corpus, rows, model, tmp_path
):
    small, exact = (TextClassifier(model=model, exact_weights=x).fit(*rows) for x in (False, True))
    texts = corpus(500, TOPICS, 0.5, seed=1)[0]
    change = small.decision_function(texts) - exact.decision_function(texts)
    change /= exact.model_.decision.temperature
    assert 0 < np.sqrt(np.mean(change**2)) < 1.2 * rounding.MAX_CHANGE
    assert weights_bytes(exact, tmp_path / "exact") > 5 * weights_bytes(small, tmp_path / "small")
    assert small.result_.nonzero_weights == np.count_nonzero(small.coef_)


def test_the_saved_model_is_the_tested_one(rounded, tmp_path):
    rounded.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.coef_, rounded.coef_)
    np.testing.assert_array_equal(loaded.intercept_, rounded.intercept_)


def test_weights_that_were_edited_are_saved_exactly(rows, tmp_path):
    model = TextClassifier().fit(*rows)
    model.coef_ = model.coef_ * np.float32(1.0001)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").coef_, model.coef_)


def test_a_matrix_model_keeps_the_true_minimiser(rows):
    texts, labels = rows
    from_matrix = LinearClassifier(C=10).fit(TextVectorizer().fit_transform(texts), labels)
    exact = TextClassifier(C=10, exact_weights=True).fit(texts, labels)
    np.testing.assert_allclose(from_matrix.coef_, exact.coef_, atol=1e-5)


def test_a_stream_is_rounded_too(rows):
    texts, labels = rows
    model = TextClassifier(features=TextVectorizer(n_buckets=4096)).fit_stream([(texts, labels)])
    levels = model.coef_ / np.float32(model.model_.weight_step)
    np.testing.assert_allclose(levels, levels.round(), atol=1e-3)


def test_a_damaged_file_is_refused(rounded, tmp_path):
    rounded.save(tmp_path / "model")
    file = tmp_path / "model" / "weights.safetensors.zst"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        load(tmp_path / "model")


@pytest.mark.slow
def test_the_export_gives_the_rounded_models_answers(rounded, rows, tmp_path):
    rounded.save(tmp_path / "model")
    done = runs.export(tmp_path / "model", tmp_path / "export")
    texts = rows[0][:30]
    answers = Classifier(done.folder).predict_batch(texts, True)
    assert_same(answers, rounded.model_.predict(Inputs(texts)))


@given(st.lists(st.integers(-70_000, 70_000), min_size=1, max_size=40), st.integers(0, 9))
def test_packing_keeps_multiples_of_any_size(rounded, levels, seed):
    model = rounded.model_
    weights = np.zeros_like(model.weights)
    places = np.random.default_rng(seed).choice(weights.size, len(levels), replace=False)
    weights.ravel()[places] = np.float32(levels) * np.float32(model.weight_step)
    arrays = packing.pack(replace(model, weights=weights))
    np.testing.assert_array_equal(packing.unpack(arrays), weights)
