"""Counting by tensor operations gives the host's terms and values."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.devices.conftest import ON_CUDA
from textclf_torch._kernels.packed_texts import PackedTexts
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.features.base import Inputs
from textclf_torch.features.device import blocks, chunks, counting
from textclf_torch.features.ngrams import featurizer
from textclf_torch.settings.ngrams import check_ngrams

pytestmark = pytest.mark.parametrize(
    "device", ["cpu", "simulated", pytest.param("cuda", marks=ON_CUDA)], indirect=True
)
AWKWARD = "abAB_1 \n\t\0\x1c\x85.'\u2019éİßΣﬁ①\u0301\u200c"
AWKWARD += "\u200d\u200b\xad\ufe0f\xa0हिน้酒ｶﾞㄱㅏ👩🏽❤🇫🇷\ud800\U0010ffff"
any_text = st.one_of(
    st.text(AWKWARD, max_size=40),
    # Every class of the scanner, so that every pair of classes occurs in every state.
    st.text("a \u0301\u200d.👩🇫", max_size=30),
    st.text(st.characters(), max_size=20),
    st.text("ab ", max_size=100),
    st.lists(st.sampled_from(["abcdefg", "abcdefgh", "a", "\0", " "])).map("".join),
)
corpora = st.lists(any_text, max_size=6)
ranges = st.tuples(st.integers(1, 4), st.integers(1, 4)).map(sorted)
any_counting = st.fixed_dictionaries(
    {"word_ngrams": ranges, "tokenizer": st.sampled_from(["unicode", "unicode", "sklearn"])},
    optional={
        "char_ngrams": ranges,
        "lowercase": st.booleans(),
        "stop_words": st.just(["a", "ab"]),
        "patterns": st.just({"run": "a+", "dot": r"\."}),
    },
).flatmap(
    lambda base: st.sampled_from(
        [{}, {"n_buckets": 2**20}, {"word_pairs": 3, "first_words": 2}, {"token_pattern": r"\S+"}]
    ).map(base.__or__)
)


def assert_same_counts(actual, expected):
    """Compare the saved arrays of the terms, every count, and the lengths."""
    for ours, theirs in zip(actual.terms.blocks, expected.terms.blocks, strict=True):
        np.testing.assert_equal(ours.terms.arrays(), theirs.terms.arrays())
    assert_same_matrix(actual.matrix, expected.matrix)
    np.testing.assert_array_equal(actual.lengths, expected.lengths)


def assert_same_matrix(actual, expected, rtol=0):
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual.indptr, expected.indptr)
    np.testing.assert_array_equal(actual.indices, expected.indices)
    np.testing.assert_allclose(actual.data, expected.data, rtol=rtol)


def check(device, ngram_settings, texts, new=()):
    expected = featurizer.count(ngram_settings, texts)
    assert_same_counts(counting.count(ngram_settings, texts, device), expected)
    known = counting.count_known(ngram_settings, expected.terms, [*new], device)
    rows, lengths = expected.terms.count([*new])
    assert_same_matrix(known.matrix, rows.to_csr(len(expected.terms)))
    np.testing.assert_array_equal(known.lengths, lengths)


@pytest.mark.slow
def test_counts_of_any_text_equal_the_hosts(device):
    # Every operation on the simulated device goes through Python.
    n_examples = 150 if device.type == "cpu" else 12

    @settings(max_examples=n_examples, suppress_health_check=list(HealthCheck))
    @given(corpora, corpora, any_counting, st.sampled_from([40, 10**6]))
    @example([], [], {"char_ngrams": (2, 3), "word_pairs": 2}, 40)
    @example(["🇫🇫🇫 🇫", "🇫\u200d👩\u200d👩a\u200d👩", "\u200d👩\u0301a"], ["🇫"], {}, 40)
    def holds(texts, new, options, chunk):
        with patch.object(chunks, "_MAX_CHUNK_CHARACTERS", chunk):
            check(device, check_ngrams(**options), texts, new + texts[:2])

    holds()


def test_words_never_merge_though_all_their_hashes_clash(device, monkeypatch):
    monkeypatch.setattr(chunks, "_mix", torch.zeros_like)
    words = [
        "abcdefgh1",
        "abcdefgh2",
        "1bcdefgh1",
        "ab",
        "ba",
        "é",
        "abcdefgh1",
        "x" * 40,
        "x" * 39 + "y",
    ]
    check(device, check_ngrams(char_ngrams=(9, 9)), [" ".join(words), " ".join(words[::-1])])


def test_a_very_long_word_is_one_term(device):
    texts = ["a" * 200_000 + " b", "a" * 199_999 + "b " + "a" * 200_000]
    check(device, check_ngrams(), texts, texts)


@pytest.mark.slow
def test_a_folds_features_equal_the_hosts(device, labelled, options, monkeypatch):
    monkeypatch.setattr(counting, "free_memory", lambda _: 300_000)
    texts, ngram_settings = labelled[0], check_ngrams(**options)
    y = np.unique(labelled[1], return_inverse=True)[1]
    train, held = np.flatnonzero(np.arange(300) % 3), np.arange(0, 300, 3)
    on_host, on_device = (
        featurizer.count(ngram_settings, texts),
        counting.count(ngram_settings, texts, device),
    )
    (expected, theirs), (fitted, ours) = (
        featurizer.fit_counts(counts[train], y[train], ngram_settings)
        for counts in (on_host, on_device)
    )
    np.testing.assert_array_equal(fitted.idf, expected.idf)
    every = np.arange(len(fitted.idf))
    assert fitted.term_names(every) == expected.term_names(every)
    if not ngram_settings.reduce:
        assert ours.device == device
        assert_same_matrix(ours.to_scipy(), theirs, rtol=2e-7)
    new = [texts[row] for row in held]
    for counted in on_device[held], counting.count_known(ngram_settings, fitted.terms, new, device):
        matrix = fitted.weighted(counted).to_scipy()
        assert_same_matrix(matrix.sorted_indices(), expected.term_matrix(Inputs(new)), rtol=2e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hotel_reviews_zh/test.csv", "imdb/test.parquet"])
def test_counts_of_real_texts_equal_the_hosts(device, shared_data, name):
    texts = read_corpus(shared_data / name, ReadOptions(), training=False).texts[:600]
    ngram_settings = check_ngrams(char_ngrams=(1, 3), word_pairs=3, first_words=10)
    check(device, ngram_settings, texts[:400], texts[400:])


def test_a_model_counts_packed_texts_on_its_device(device, labelled, monkeypatch):
    texts = [*labelled[0][:40], "CAFE\u0301 12345678", ""]
    ngrams = check_ngrams(char_ngrams=(2, 3), patterns={"shout": "!"})
    fitted = featurizer.fit_counts(featurizer.count(ngrams, texts), None, ngrams)[0]
    monkeypatch.setattr(blocks, "_MIN_DEVICE_CHARACTERS", 0)
    (block,) = blocks.blocks_of([fitted], Inputs(packed=PackedTexts.of(texts)[1:]), device)
    block = block if device.type == "cpu" else block.to_scipy()
    assert_same_matrix(block, fitted.transform(Inputs(texts[1:])), 1e-6)
