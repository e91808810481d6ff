"""The encoder's block, on a real small model from the Hugging Face Hub."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from textclf_torch import TextClassifier, load
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.encoder import source
from textclf_torch.features.encoder.encoding import Encoder
from textclf_torch.features.encoder.source import read_recipe
from textclf_torch.model import storage
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.auto.members import LAST_LAYER, DesignMatrix
from textclf_torch.training.featurizing import prepare
from textclf_torch.training.rows import LabelledRows

pytestmark = pytest.mark.slow

NAME = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER = f"encoder.model={NAME}"
TEXTS = ["Where is my parcel?", "I was charged twice", "The parcel is late", "Refund this charge"]
LABELS = ["delivery", "billing", "delivery", "billing"]
ODD = ["", "  ", "nul\0", "half \ud800 a pair", "酒店很好 😀", "İstanbul's ﬁne café"]


def encoder(name=NAME, **options):
    settings = {f"encoder_{key}": value for key, value in options.items()}
    return Encoder.of(
        TextSettings(encoder=str(name), **{"encoder_precision": "float32"} | settings)
    )


@pytest.fixture(scope="module")
def model():
    return TextClassifier(encoder=NAME).fit(TEXTS, LABELS)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(encoder().folder, tmp_path / "encoder")


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """Start from an empty cache, and collect the texts that reach the network."""
    monkeypatch.setenv("TEXTCLF_CACHE", str(tmp_path / "cache"))
    seen, encode = [], Encoder._encode
    monkeypatch.setattr(Encoder, "_encode", lambda *a: seen.extend(a[1]) or encode(*a))
    return seen


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken", "dense"])
def test_vectors_equal_those_of_sentence_transformers(pooling, tmp_path):
    layers = [modules.Transformer(str(encoder().folder))]
    layers += [modules.Pooling(384, pooling.replace("dense", "mean"))]
    if pooling == "dense":
        layers.append(modules.Dense(384, 16))
    peer = SentenceTransformer(modules=layers, prompts={"a": "topic: "}, default_prompt_name="a")
    peer.save(str(tmp_path / "own"), create_model_card=False)
    texts = [*TEXTS, "", "a much longer text " * 20]
    expected = peer.encode(texts, normalize_embeddings=True)
    np.testing.assert_allclose(encoder(tmp_path / "own").vectors(texts)[:, 0], expected, atol=1e-5)


def test_bfloat16_is_near_float32():
    exact, rounded = (encoder(precision=name).vectors(TEXTS) for name in ("float32", "bfloat16"))
    assert (exact * rounded).sum(2).min() > 0.999 and not np.array_equal(exact, rounded)


def test_e5_gets_its_prefix(folder):
    assert read_recipe(source.PRESETS["small"], folder).prefix == "query: "
    assert read_recipe(NAME, folder).prefix == ""


def test_it_knows_words_that_training_never_saw(model):
    texts = ["shipment never arrived", "unexpected fee on invoice"]
    assert model.predict(texts).tolist() == ["delivery", "billing"]
    assert TextClassifier().fit(TEXTS, LABELS).predict_table(texts).has_known_feature.sum() == 0


def test_a_long_text_is_read_in_windows_up_to_the_limit():
    texts = ["the " * 300 + ending * 100 for ending in ("money ", "truck ")]
    first, second = encoder().vectors(texts)
    assert first[0] @ second[0] < 0.99
    with pytest.warns(DataWarning, match=r"300 tokens.*2 of 3.*`encoder_max_tokens`"):
        first, second, _ = encoder(max_tokens=300).vectors([*texts, "short"])
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_each_distinct_text_is_encoded_once_for_each_setting(encoded):
    first = encoder().vectors(TEXTS * 2)
    np.testing.assert_array_equal(encoder().vectors(TEXTS[::-1]), first[:4][::-1])
    assert sorted(encoded) == sorted(TEXTS)
    for other in {"prefix": "a: "}, {"pooling": "cls"}, {"max_tokens": 9}:
        encoder(**other).vectors(TEXTS)
    assert len(encoded) == 4 * len(TEXTS)


@pytest.mark.parametrize("text", ["Unexpectedly, my parcel is late", "late " * 300, *ODD], ids=len)
def test_an_explanation_adds_up_to_the_score(model, text):
    explanation = model.explain(text, "delivery")
    assert explanation.score == pytest.approx(model.decision_function([text])[0], abs=1e-4)
    rest = dict(explanation.terms)["[encoder]"]
    on_words = sum(share for *_, share in explanation.spans)
    assert explanation.bias + on_words + rest == pytest.approx(explanation.score, abs=1e-4)


def test_most_of_the_encoders_score_is_attributed_to_words(model):
    explanation = model.explain(text := "unexpected shipment", "delivery")
    (word, share), rest = explanation.terms[0], dict(explanation.terms)["[encoder]"]
    assert word == "shipment" and share > abs(rest)
    assert [text[start:end] for start, end, _ in explanation.spans] == text.split()
    parts, _ = encoder().network().token_parts(text, 100)
    np.testing.assert_allclose(parts.sum(0), encoder().vectors([text])[0], atol=1e-5)


def test_cls_pooling_is_explained_as_one_term():
    model = TextClassifier(encoder=NAME, encoder_pooling="cls").fit(TEXTS, LABELS)
    explanation = model.explain("unexpected shipment", "delivery")
    assert [term for term, _ in explanation.terms] == ["[encoder]"]
    assert explanation.score == pytest.approx(
        model.decision_function(["unexpected shipment"])[0], 1e-4
    )


def test_a_saved_model_pins_the_revision_and_is_a_plain_layer(model):
    model.save("saved")
    pinned = json.loads(Path("saved/model.json").read_text("utf-8"))["blocks"]["encoder"]
    assert len(pinned["revision"]) == 40 and pinned["revision"] == encoder().folder.name
    torch.nn.Linear(model.coef_.shape[1], 1).load_state_dict(load_file("saved/weights.safetensors"))
    for again in load("saved"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(again.predict_proba(TEXTS), model.predict_proba(TEXTS))


def test_a_model_with_its_own_copy_loads_offline_and_notices_damage(folder, tmp_path):
    model = TextClassifier(encoder=folder, encoder_copy=True).fit(TEXTS, LABELS)
    model.save("saved")
    shutil.rmtree(folder)
    load("saved").save("saved")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "TEXTCLF_CACHE_MEGABYTES": "0"}
    command = [sys.executable, "-m", "textclf_torch.predict", "model=saved", "input=-"]
    done = subprocess.run(
        command, input=b"lost shipment", capture_output=True, env=os.environ | offline
    )
    assert done.stdout.splitlines()[1].startswith(b"delivery,") and not done.stderr
    Path("saved/encoder/config.json").write_text("{}")
    with pytest.raises(InputError, match=r"saved.encoder.*damaged"):
        load("saved").predict(["a text that no cache has"])


def test_a_changed_folder_is_refused(folder):
    TextClassifier(encoder=folder).fit(TEXTS, LABELS).save("saved")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    with pytest.raises(InputError, match=f"{folder.name}.*changed"):
        load("saved").predict(["another text that no cache has"])


def test_pickled_weights_are_never_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        encoder(folder)


def test_an_encoders_own_code_is_never_run(folder):
    (folder / "own.py").write_text("open('ran', 'w')")
    config = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"custom.*code"):
        encoder(folder).vectors(["a"])
    assert not Path("ran").exists()


def test_auto_blends_the_block_into_one_layer_that_beats_counts(sample):
    texts, labels = zip(*sample, strict=True)
    plain, both = (
        TextClassifier(model="auto", encoder=name).fit(texts[:40], labels[:40])
        for name in (None, NAME)
    )
    assert both.score(texts[40:], labels[40:]) > plain.score(texts[40:], labels[40:]) + 0.1
    shares = [row["share"] for row in both.search_["tried"] if "encoder" in row["features"]]
    assert sum(shares) > 0.3
    assert both.linear_.in_features == both.vectorizer_.n_features_ + 2 * 384


def test_auto_has_a_member_on_the_last_layer_alone(sample):
    settings = TextSettings(encoder=NAME)
    texts, labels = map(list, zip(*sample[:40], strict=True))
    rows = LabelledRows.of(prepare(settings, Inputs(texts)), labels)
    design = DesignMatrix.fit(settings, torch.device("cpu"), None, rows)
    last = design.matrix.take_columns(np.array(design.blocks[LAST_LAYER])).dense.numpy()
    vectors = rows.inputs.prepared["encoder"][:, 0]
    assert np.corrcoef(last.ravel(), (vectors - vectors.mean(0)).ravel())[0, 1] > 0.9999


def test_a_multilabel_sweep_with_folds_encodes_once(train, sample, write_csv, encoded):
    rows = [(text, f"{label}|question" if "?" in text else label) for text, label in sample[:60]]
    data = f"data.train={write_csv('tags.csv', rows)}", "data.label_separator=|"
    sweep = train(
        "-m", *data, ENCODER, "encoder.precision=float32", "model=logistic,svm", "cv.folds=2"
    )
    assert [row["status"] for row in sweep.table("summary.csv")] == ["ok", "ok"]
    assert sorted(encoded) == sorted({text for text, _ in rows})
    assert encoder().pin.revision in sweep.read("0/config.yaml")


@pytest.mark.parametrize(
    ("overrides", "facts"),
    [
        ("encoder=small model=naive_bayes", ["naive_bayes", "encoder=small"]),
        ("encoder=small data.streaming=true", ["encoder=small", "stream"]),
        ("encoder.copy=true", ["encoder.copy", "encoder.model"]),
        ("encoder=large", ["large", "base", "multilingual", "small"]),
        ("encoder.model=./no/such/folder", ["./no/such/folder", "Hugging Face"]),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(train, overrides, facts):
    error = train(*overrides.split(), status=1).err
    assert [fact for fact in facts if fact not in error] == [], error
    assert error.count("\n") == 1


def test_no_network_gives_one_line(train, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    error = train("encoder=base", status=1).err
    assert "network" in error and error.count("\n") == 1


def test_a_missing_extra_gives_the_line_that_installs_it(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install '.[encoders]'" in train("encoder=base", status=1).err


def test_a_small_model_keeps_the_encoders_weights_whole(tmp_path):
    texts = [
        f"{text} {' '.join(f'w{row}x{n}' for n in range(60))}" for row, text in enumerate(TEXTS)
    ]
    whole = TextClassifier(encoder=NAME).fit(texts, LABELS)
    limit = storage.size(whole.model_) / 1e6 - 0.005
    TextClassifier(encoder=NAME, max_megabytes=limit).fit(texts, LABELS).save(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= limit * 1e6
    small = load(tmp_path)
    assert np.array_equal(small.model_.weights_by_block()[1], whole.model_.weights_by_block()[1])
    assert list(small.predict(TEXTS)) == LABELS
    with pytest.raises(InputError, match=r"(?=.*`max_megabytes)(?=.*`encoder_copy)"):
        TextClassifier(encoder=NAME, encoder_copy=True, max_megabytes=1).fit(TEXTS, LABELS)
