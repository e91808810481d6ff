"""Counting once, and hashed batches."""

import numpy as np
import pytest
from scipy.sparse import vstack

from textclf_torch import TextVectorizer
from textclf_torch.errors import InputError
from textclf_torch.features.ngrams.counts import restore_counts


def test_fitting_some_rows_of_counts_equals_fitting_their_texts(labelled, options):
    texts, labels = np.array(labelled[0], object), labelled[1]
    train, held = np.r_[200:50:-1, 60, 60], np.r_[0:50, 250:300]
    direct, reused = TextVectorizer(**options), TextVectorizer(**options)
    counts = reused.count(texts)
    expected = direct.fit_transform(texts[train], labels[train])
    assert (reused.fit_counts(counts.take(train), labels[train]) != expected).nnz == 0
    np.testing.assert_equal(reused.state(), direct.state())
    assert (reused.transform_counts(counts.take(held)) != direct.transform(texts[held])).nnz == 0
    recounted = reused.transform_counts(reused.count(texts[held]))
    assert (recounted != direct.transform(texts[held])).nnz == 0


def test_counts_are_raw_and_know_their_blocks():
    vectorizer = TextVectorizer(word_ngrams=(1, 1), patterns={"bs": "b+"}, min_df=2)
    counts = vectorizer.count(["a a b", "c", "bb b"])
    assert counts.take([2, 0]).matrix.toarray().tolist() == [[0, 1, 1, 0, 2], [2, 1, 0, 0, 1]]
    assert [counts.block_names[block] for block in counts.blocks] == 4 * ["words"] + ["patterns"]
    assert counts.document_frequencies().tolist() == [1, 2, 1, 1, 2]


def test_counts_made_with_other_settings_are_refused(texts):
    with pytest.raises(InputError, match="`word_ngrams`"):
        TextVectorizer(word_ngrams=(1, 1)).fit_counts(TextVectorizer().count(texts))


@pytest.mark.parametrize("extra", [{"min_df": 3}, {"idf": "textbook", "norm": None}])
def test_stored_hashed_batches_equal_one_fit_in_memory(texts, extra):
    options = {"n_buckets": 4096, "char_ngrams": (2, 3), "patterns": {"shout": "!"}, **extra}
    streamed = TextVectorizer(**options)
    batches = [streamed.count(texts[start : start + 70]) for start in range(0, 300, 70)]
    streamed.fit_document_frequencies(sum(b.document_frequencies() for b in batches), 300)
    restored = [restore_counts(batch.matrix, batch.terms, batch.settings) for batch in batches]
    matrix = vstack([streamed.transform_counts(counts) for counts in restored])
    assert matrix.shape == (300, 2 * 4096 + 1)
    assert (matrix != TextVectorizer(**options).fit_transform(texts)).nnz == 0


def test_a_damaged_stored_matrix_is_refused(texts):
    counts = TextVectorizer(n_buckets=64).count(texts)
    matrix = counts.matrix
    with pytest.raises(InputError, match="columns"):
        restore_counts(matrix[:, :10], counts.terms, counts.settings)
    matrix.indices[5] = 64
    with pytest.raises(InputError, match="damaged"):
        restore_counts(matrix, counts.terms, counts.settings)


def test_hashing_collides_about_as_often_as_chance():
    text, n_buckets = " ".join(f"w{i}" for i in range(30_000)), 100_000
    used = TextVectorizer(n_buckets=n_buckets).count([text]).matrix.nnz
    assert used == pytest.approx(n_buckets * (1 - np.exp(-59_999 / n_buckets)), rel=0.01)


def test_buckets_follow_the_hash_that_saved_models_depend_on():
    def mix(value):
        product = value * 0x9E3779B97F4A7C15 % 2**64
        return product ^ product >> 32

    def word_hash(word):
        data = word.encode()
        if len(data) < 8:
            return mix(mix(int.from_bytes(data, "little") | len(data) << 56))
        key = len(data)
        for start in [*range(0, len(data) - 8, 8), len(data) - 8]:
            key = mix(key ^ int.from_bytes(data[start : start + 8], "little"))
        return mix(mix(key | 1 << 63))

    def bucket(*words):
        state = 0
        for word in words:
            state = (state ^ state >> 32 ^ word_hash(word)) * 0xD6E8FEB86659FD93 % 2**64
        return (state >> 32) * 1_000_003 >> 32

    words = ["été", "internationalisation"]
    columns = TextVectorizer(n_buckets=1_000_003).count([" ".join(words)]).matrix.indices
    assert list(columns) == sorted([*map(bucket, words), bucket(*words)])
