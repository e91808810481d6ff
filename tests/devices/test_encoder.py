"""An encoder on a GPU. Its weights are random, so that these tests need no network."""

import threading

import numpy as np
import pytest
import torch

from textclf_torch import TextClassifier
from textclf_torch.errors import OutOfMemoryError
from textclf_torch.features.encoder import encoding, network
from textclf_torch.features.encoder.encoding import VectorCache
from textclf_torch.features.encoder.windows import WindowTokenizer
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.few_labels import learner, neighbours

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")


@pytest.fixture
def texts(corpus):
    return [" ".join([text] * (1 + row % 4)) for row, text in enumerate(corpus(40)[0])]


@pytest.fixture
def folder(tmp_path, monkeypatch, texts):
    monkeypatch.setenv("TEXTCLF_CACHE_MEGABYTES", "0")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(texts).split()))]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 24}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=3, num_attention_heads=2, **sizes
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(tmp_path)
    return str(tmp_path)


def vectors(folder, texts, device, precision="float32"):
    settings = TextSettings(encoder=folder, encoder_precision=precision, device=device)
    return encoding.Encoder.of(settings).vectors(texts)


def test_vectors_equal_the_cpus_for_any_chunk_size(device, folder, texts, monkeypatch):
    expected = vectors(folder, texts, "cpu")
    assert expected.std(0).mean() > 0.01
    np.testing.assert_allclose(vectors(folder, texts, "cuda"), expected, atol=1e-5)
    np.testing.assert_allclose(vectors(folder, texts, "cuda", "auto"), expected, atol=0.02)
    monkeypatch.setattr(encoding, "_GPU_CHUNK", 1000)
    np.testing.assert_allclose(vectors(folder, texts, "cuda"), expected, atol=1e-5)


def test_a_model_with_the_dense_block_predicts_as_on_the_cpu(device, folder, texts, corpus):
    settings = {"encoder": folder, "encoder_precision": "float32", "tolerance": 1e-8, "C": 1}
    cpu, other = (
        TextClassifier(device=name, **settings).fit(texts, corpus(40)[1]).predict_proba(texts)
        for name in ("cpu", "cuda")
    )
    np.testing.assert_allclose(other, cpu, atol=5e-4)


@pytest.mark.parametrize(("n_rows", "distil"), [(6, True), (12, False)])
def test_names_and_unlabelled_texts_teach_as_on_the_cpu(
    device, folder, corpus, monkeypatch, n_rows, distil
):
    monkeypatch.setattr(neighbours, "_EXACT_ROWS", 30)
    monkeypatch.setattr(neighbours, "_LEAF_ROWS", 30)
    monkeypatch.setattr(learner, "_ROUNDS", 1)
    rows, labels = corpus(60, lean=0.9, seed=1)
    chosen = np.argsort([labels[:row].count(label) for row, label in enumerate(labels)])[:n_rows]
    settings = {"encoder": folder, "encoder_precision": "float32", "encoder_distill": distil}
    settings |= {"optimizer": "cg", "tolerance": 1e-3, "out_of_scope": "travel" if distil else None}
    cpu, other = (
        TextClassifier(device=name, **settings)
        .fit(np.take(rows, chosen), np.take(labels, chosen), unlabelled=corpus(60, lean=0.9)[0])
        .predict(rows)
        for name in ("cpu", "cuda")
    )
    assert np.mean(cpu == labels) > 0.6
    assert np.mean(cpu == other) >= 0.95


def test_batches_shrink_to_fit_the_free_memory(device, folder, texts, monkeypatch):
    sizes, usual, room = [], network.Network._states, [100]

    def limited(self, ids, starts, lengths, longest):
        if len(starts) * longest > room[0]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        sizes.append(len(starts) * longest)
        return usual(self, ids, starts, lengths, longest)

    expected = vectors(folder, texts, "cpu")
    monkeypatch.setattr(network.Network, "_states", limited)
    np.testing.assert_allclose(vectors(folder, texts, "cuda"), expected, atol=1e-5)
    assert max(sizes) > 40
    sizes.clear()
    monkeypatch.setattr(network, "free_memory", lambda _: 80_000)
    vectors(folder, texts, "cuda")
    assert max(sizes) <= 44
    room[0] = 1
    with pytest.raises(OutOfMemoryError, match=r"GPU.*40 texts"):
        TextClassifier(encoder=folder, device="cuda").fit(texts, [0, 1] * 20)


def test_tokenizing_and_storing_go_on_while_the_network_runs(device, folder, texts, monkeypatch):
    """Encoding chunk 2 blocks until chunk 3 is tokenized and chunk 1 is written."""
    tokenized, written, calls = threading.Semaphore(0), threading.Semaphore(0), []
    running, tokenize, run = threading.Event(), WindowTokenizer.windows, network.Network.vectors

    def tokenizing(*arguments, **options):
        tokenized.release()
        return tokenize(*arguments, **options)

    def waiting(self, windows):
        calls.append(windows)
        if len(calls) == 2:
            running.set()
            assert all(signal.acquire(timeout=60) for signal in [*[tokenized] * 3, written])
        return run(self, windows)

    monkeypatch.setattr(encoding, "_GPU_CHUNK", 1000)
    monkeypatch.setattr(WindowTokenizer, "windows", tokenizing)
    monkeypatch.setattr(VectorCache, "write", lambda *_: running.wait(60) and written.release())
    monkeypatch.setattr(network.Network, "vectors", waiting)
    assert len(vectors(folder, texts, "cuda")) == 40 and len(calls) > 2
