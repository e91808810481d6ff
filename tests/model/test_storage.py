import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer, load
from textclf_torch.errors import InputError
from textclf_torch.model import storage


@pytest.fixture
def saved(corpus, tmp_path):
    model = TextClassifier().fit(*corpus())
    model.save(tmp_path / "model")
    return model, tmp_path / "model"


@pytest.mark.parametrize(
    "options",
    [
        {"model": "ovr", "positive": "food", "threshold": 0.7},
        {"model": "naive_bayes", "variant": "bernoulli"},
        {"model": "nbsvm", "features": TextVectorizer(n_buckets=256, char_ngrams=(2, 3))},
        {"features": TextVectorizer(reduce="pca", n_components=4)},
        {"model": "auto"},
    ],
    ids=str,
)
def test_a_reloaded_model_predicts_the_same(corpus, tmp_path, options):
    texts, labels = corpus()
    model = TextClassifier(**options).fit(texts, labels)
    model.save(tmp_path)
    np.testing.assert_array_equal(load(tmp_path).predict_proba(texts), model.predict_proba(texts))
    np.testing.assert_array_equal(load(tmp_path).predict(texts), model.predict(texts))


def test_a_loaded_model_is_quiet(problem, tmp_path):
    LinearClassifier(verbose=True).fit(*problem()).save(tmp_path)
    assert not load(tmp_path).verbose


def test_numeric_labels_class_weights_and_thresholds_survive(problem, tmp_path):
    X, y = problem(multilabel=True)
    model = LinearClassifier(class_weight={1: 3}, C=np.float64(2)).fit(X, y)
    model.save(tmp_path)
    assert load(tmp_path).get_params() == model.get_params()
    np.testing.assert_array_equal(load(tmp_path).predict(X), model.predict(X))


def test_the_weights_load_into_a_plain_linear(saved):
    model, folder = saved
    plain = torch.nn.Linear(model.vectorizer_.n_features_, 3)
    plain.load_state_dict(load_file(folder / "weights.safetensors"))
    dense = torch.from_numpy(model.vectorizer_.transform(["food1 sport2"]).toarray())
    expected = model.decision_function(["food1 sport2"])
    np.testing.assert_allclose(plain(dense).detach(), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors", "features.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "cut", "changed"])
def test_a_damaged_folder_is_refused(saved, name, damage):
    file = saved[1] / name
    content = file.read_bytes()
    # Still valid as JSON or safetensors, so that only a checksum can tell.
    changed = (
        content.replace(b'"food"', b'"fool"')
        if name == "model.json"
        else content[:-1] + bytes([content[-1] ^ 1])
    )
    assert changed != content
    file.write_bytes(content[:-40] if damage == "cut" else changed)
    if damage == "missing":
        file.unlink()
    with pytest.raises(InputError, match=r"damaged|no model"):
        load(saved[1])


def test_a_newer_format_is_refused(saved):
    (saved[1] / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="version 99"):
        load(saved[1])


def test_a_failed_save_leaves_the_earlier_model_whole(saved, corpus, monkeypatch):
    model, folder = saved

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(storage, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        TextClassifier(C=0.1).fit(*corpus()).save(folder)
    np.testing.assert_array_equal(load(folder).coef_, model.coef_)
    assert [path.name for path in folder.parent.iterdir()] == ["model"]


def test_saving_replaces_a_model_but_never_other_files(saved, corpus):
    model, folder = saved
    model.set_params(C=0.1).fit(*corpus()).save(folder)
    assert load(folder).C == 0.1
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=re.escape(str(folder))):
        model.save(folder)


def test_an_unknown_device_is_refused(saved):
    with pytest.raises(InputError, match=r"gpu.*cuda"):
        load(saved[1], device="gpu")


def test_other_line_ends_and_indents_are_no_damage(saved):
    file = saved[1] / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text("utf-8")), indent=4), newline="\r\n")
    np.testing.assert_array_equal(load(saved[1]).coef_, saved[0].coef_)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.json", '{"format": "layers-model"}'),
        ("model.json", "[]"),
        ("weights.safetensors", ""),
    ],
)
def test_another_programs_model_is_not_replaced(saved, tmp_path, name, content):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / name).write_text(content)
    with pytest.raises(InputError, match="theirs"):
        saved[0].save(tmp_path / "theirs")
    assert (tmp_path / "theirs" / name).read_text("utf-8") == content


@pytest.mark.slow
@pytest.mark.parametrize("model", ["auto", "naive_bayes"])
@pytest.mark.parametrize("given", [False, True])
def test_a_loaded_model_fits_again_as_it_first_did(corpus, tmp_path, model, given):
    features = TextVectorizer(char_ngrams=(2, 3), max_features=40) if given else None
    first = TextClassifier(model=model, features=features).fit(*corpus(60))
    first.save(tmp_path)
    assert repr(load(tmp_path)) == repr(first)
    np.testing.assert_array_equal(load(tmp_path).fit(*corpus(60)).coef_, first.coef_)
