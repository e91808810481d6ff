"""The many layouts of encoder folders, and failures of the Hub."""

import json
import shutil
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from textclf_torch import TextClassifier, load
from textclf_torch.errors import InputError
from textclf_torch.features.encoder import network, source
from textclf_torch.features.encoder.encoding import Encoder, VectorCache
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training import featurizing

pytestmark = pytest.mark.slow

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Where is my parcel?", "I was charged twice", "The parcel is late", "Refund this charge"]
LABELS = ["delivery", "billing"] * 2
TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
TINY |= {"vocab_size": 30522, "pad_token_id": 0, "initializer_range": 0.5}


def encoder(name):
    return Encoder.of(TextSettings(encoder=str(name), encoder_precision="float32"))


@pytest.fixture
def tiny(tmp_path):
    """Save a small random model beside a real tokenizer."""

    def tiny(kind="bert", seed=0, window=10**30, config=None, **more):
        torch.manual_seed(seed)
        config = config or transformers.AutoConfig.for_model(kind, **TINY | more)
        transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "tiny")
        tokenizer = transformers.AutoTokenizer.from_pretrained(encoder(NAME).folder)
        tokenizer.model_max_length = window
        tokenizer.save_pretrained(tmp_path / "tiny")
        return tmp_path / "tiny"

    return tiny


def assert_matches(peer, folder, texts=TEXTS):
    peer.save(str(folder), create_model_card=False)
    cosines = encoder(folder).vectors(texts)[:, 0] * peer.encode(texts, normalize_embeddings=True)
    assert cosines.sum(1).min() > 0.9999


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
def test_a_prompt_in_capitals_that_is_not_pooled(tiny, tmp_path, pooling):
    layers = [modules.Transformer(str(tiny())), modules.Pooling(16, pooling, include_prompt=False)]
    prompts = {"prompts": {"Topic": "the topic of: "}, "default_prompt_name": "Topic"}
    assert_matches(SentenceTransformer(modules=layers, **prompts), tmp_path / "own")


@pytest.mark.parametrize("width", [8, 16])
def test_a_residual_dense_layer_after_normalizing(tiny, tmp_path, width):
    layers = [modules.Transformer(str(tiny())), modules.Pooling(16), modules.Normalize()]
    layers += [modules.Dense(16, width, use_residual=True)]
    assert_matches(SentenceTransformer(modules=layers), tmp_path / "own")
    now = encoder(tmp_path / "own")
    saved_earlier = replace(now, pin=replace(now.pin, rules=1))
    assert not np.allclose(saved_earlier.vectors(TEXTS), now.vectors(TEXTS), atol=0.01)


def test_the_window_size_can_come_from_the_tokenizer(tiny, tmp_path):
    peer = SentenceTransformer(str(tiny(window=800, max_position_embeddings=1024)))
    assert_matches(peer, tmp_path / "own", ["late " * 350 + "fee " * 350])


def test_static_embeddings(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder(NAME).folder)
    peer = SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer, embedding_dim=8)])
    assert_matches(peer, tmp_path / "own")
    model = TextClassifier(encoder=str(tmp_path / "own")).fit(TEXTS, LABELS)
    assert model.predict(TEXTS).tolist() == LABELS and model.explain(TEXTS[0])


@pytest.mark.parametrize(
    ("kind", "more", "layers"),
    [
        ("roberta", {"max_position_embeddings": 34}, 2),
        ("modernbert", {}, 1),
        ("opt", {"word_embed_proj_dim": 8, "ffn_dim": 16}, 1),
    ],
)
def test_other_architectures_read_a_text_past_their_window(tiny, kind, more, layers):
    vectors = encoder(tiny(kind, **more)).vectors([*TEXTS, "late " * 100])
    assert vectors.shape[:2] == (5, layers)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=2), 1, atol=1e-5)


def test_a_model_of_images_and_texts_gives_its_text_tower(tiny):
    config = transformers.CLIPConfig(text_config=TINY, vision_config=TINY)
    assert encoder(tiny(config=config)).vectors([*TEXTS, "late " * 100]).shape == (5, 1, 16)


def test_a_folder_that_lacks_its_tokenizer_or_a_weight_is_refused(tiny):
    file = tiny() / "model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(file).items()}
    del weights["encoder.layer.1.output.dense.weight"]
    save_file(weights, file)
    with pytest.raises(InputError, match=r"encoder\.layer\.1\.output\.dense\.weight"):
        encoder(file.parent).vectors(TEXTS)
    for tokenizer_file in [*tiny().glob("token*"), *file.parent.glob("vocab*")]:
        tokenizer_file.unlink()
    with pytest.raises(InputError, match=r"tiny.*tokenizer"):
        encoder(file.parent).vectors(TEXTS)


def test_new_weights_in_the_same_folder_give_new_vectors(tiny):
    before = (old := encoder(tiny(seed=0))).vectors(TEXTS)
    assert not np.allclose(encoder(tiny(seed=1)).vectors(TEXTS), before, atol=0.01)
    with pytest.raises(InputError, match="has changed"):
        old.vectors(["a text that is not cached"])


def test_a_saved_model_keeps_its_prefix_though_the_encoders_files_name_none(tiny, monkeypatch):
    monkeypatch.setenv("TEXTCLF_CACHE_MEGABYTES", "0")
    options = {"encoder": str(tiny()), "encoder_precision": "float32"}
    model = TextClassifier(encoder_prefix="query: ", **options).fit(TEXTS, LABELS)
    model.save("saved")
    saved = load("saved").model_.encoder_block.encoder
    np.testing.assert_array_equal(
        saved.vectors(TEXTS), model.model_.encoder_block.encoder.vectors(TEXTS)
    )
    assert not np.allclose(
        saved.vectors(TEXTS), encoder(options["encoder"]).vectors(TEXTS), atol=0.01
    )


def test_a_folder_gets_e5s_prefix_if_its_model_card_asks_for_it(tiny):
    assert encoder(tiny()).pin.prefix == ""
    (tiny() / "README.md").write_text('# E5-base-v2\nEach text starts with "query: ".')
    assert encoder(tiny()).pin.prefix == "query: "


def test_predict_can_be_told_where_an_encoder_moved(run, tiny, tmp_path, write_csv, monkeypatch):
    monkeypatch.setenv("TEXTCLF_CACHE_MEGABYTES", "0")
    rows = write_csv("rows.csv", zip(TEXTS, LABELS, strict=True))
    run("train", f"data.train={rows}", f"encoder={tiny()}", folder="run")
    moved = shutil.move(tmp_path / "tiny", tmp_path / "moved")
    request = "model=run", f"input={rows}"
    assert "encoder.model=DIR" in run("predict", *request, status=1).err
    assert len(run("predict", *request, f"encoder.model={moved}").rows) == 4
    other = tiny(seed=1)
    assert str(other) in run("predict", *request, f"encoder={other}", status=1).err


@pytest.mark.parametrize(("allowed", "saved"), [(1e-9, "float32"), (1.0, "auto")])
def test_bfloat16_is_kept_only_if_the_answers_stay_the_same(monkeypatch, tmp_path, allowed, saved):
    monkeypatch.setattr(
        network, "resolve_precision", lambda name, _: name.replace("auto", "bfloat16")
    )
    monkeypatch.setattr(featurizing, "_MAX_PROBABILITY_CHANGE", allowed)
    TextClassifier(encoder=NAME).fit(TEXTS, LABELS).save(tmp_path / "model")
    assert load(tmp_path / "model").model_.encoder_block.encoder.precision == saved


def test_reading_the_cache_does_not_wait_for_a_writer(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXTCLF_CACHE", str(tmp_path))
    monkeypatch.setattr("textclf_torch.features.encoder.encoding._WAIT_SECONDS", 0)
    (cache := VectorCache()).write({b"key": b"value"})
    with closing(sqlite3.connect(cache.file)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert cache.read([b"key"]) == {b"key": b"value"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [("silent", "Timeout"), ("dropped", "try again"), (503, "status 503"), (403, "is gated")],
)
def test_a_failing_hub_is_named_and_a_downloaded_encoder_still_works(monkeypatch, fault, message):
    expected, over = encoder(NAME).folder, threading.Event()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            if fault == "silent":
                over.wait()
            elif fault != "dropped":
                self.send_response(fault)
                self.send_header("X-Error-Code", "GatedRepo" if fault == 403 else "")
                self.end_headers()
                self.wfile.write(json.dumps({"error": "no"}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(
            huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setattr(source, "_HUB_SECONDS", 0.3 if fault == "silent" else 60)
        try:
            assert source._from_hub.__wrapped__(NAME, None).folder == expected
            with pytest.raises(InputError, match=message):
                source._from_hub.__wrapped__("someone/new", None)
        finally:
            over.set()
            server.shutdown()
