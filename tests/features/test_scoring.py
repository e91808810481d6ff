"""Packed texts, and scoring without a matrix, give the answers of strings and of the matrix."""

import re
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from textclf_torch._kernels.character_map import joins_previous
from textclf_torch._kernels.packed_texts import PackedTexts
from textclf_torch.data.cells import packed_texts_of, texts_of
from textclf_torch.features.base import Inputs
from textclf_torch.features.ngrams import featurizer, lexicon
from textclf_torch.features.ngrams.tokenizer import Tokenizer
from textclf_torch.settings.ngrams import check_ngrams

AWKWARD = "aeAZ@[ 12\r\n\0\x85\u2019\u00b4\u1ffdéÅ\u212bİßΣ\U0001d6baﬁ…½①１٣\u0301\u0323\xad\ufe0f"
AWKWARD += "हि\u09c7\u09beน้ำ酒ｶﾞㄱㅏ가\u11a8👩🏽\u200d\ud800"
any_texts = st.lists(
    st.text(AWKWARD, max_size=12) | st.text("1１٣\xad a", max_size=20) | st.text(max_size=70),
    max_size=6,
)
tokenizing = st.fixed_dictionaries(
    {"tokenizer": st.sampled_from(["unicode", "unicode", "sklearn"])}
    | dict.fromkeys(["lowercase", "straight_quotes", "fold_numbers"], st.booleans())
)


def plainly_normalised(text, tokenizer):
    replacements, lowercase, joins_turkish_i, number_gap = tokenizer.normalizer
    if tokenizer.name == "unicode":
        text = unicodedata.normalize("NFKC", text.translate(str.maketrans(dict(replacements))))
    text = text.lower() if lowercase else text
    text = text.replace("i\u0307", "i").replace("\u0131", "i") if joins_turkish_i else text
    if number_gap is None:
        return text
    return re.sub(rf"\d([ ().\u2010-\u2013-]{{0,{number_gap}}}\d){{6,}}", "0000000", text)


@pytest.mark.slow
@settings(max_examples=200)
@given(any_texts, tokenizing)
@example(["ΟΔΟΣ ΣΑΣ", "e\xad\u0301", "123４５６7", "12345٣7", "ㄱㅏ", ""], {})
def test_packed_texts_are_normalised_as_strings_are(texts, options):
    tokenizer = Tokenizer(check_ngrams(**options), [])
    packed = PackedTexts.of(["before", *texts])[1:]
    expected = [plainly_normalised(text, tokenizer) for text in texts]
    assert tokenizer.encode(packed).strings.decode() == expected
    if texts:
        assert list(packed_texts_of({"t": packed}, ["t"])) == texts_of({"t": texts}, ["t"])


@pytest.mark.slow
def test_every_character_is_normalised_as_in_a_string():
    tokenizer = Tokenizer(check_ngrams(), [])
    texts = [f"E{chr(point)}{chr(point)}" for point in (*range(0x3400), *range(0xF900, 0x20000))]
    expected = [plainly_normalised(text, tokenizer) for text in texts]
    assert tokenizer.encode(texts).strings.decode() == expected


def test_every_character_that_can_merge_or_swap_with_the_one_before_is_known():
    characters = list(map(chr, range(sys.maxunicode + 1)))
    parts = (unicodedata.decomposition(character).split() for character in characters)
    seconds = {chr(int(pair[1], 16)) for pair in parts if len(pair) == 2 and pair[0][0] != "<"}
    assert all(map(joins_previous, {*seconds, *filter(unicodedata.combining, characters)}))


def check_scores(fitted, texts, width):
    weights = np.random.default_rng(0).normal(size=(fitted.n_features, width)).astype(np.float32)
    block = fitted.transform(Inputs(texts))
    packed = PackedTexts.from_arrow(pa.array(["before", *texts])[1:])
    scores, known = fitted.score(packed, weights)
    expected = block @ weights.astype(np.float64)
    np.testing.assert_allclose(scores, expected, atol=5e-6 * max(abs(expected).max(), 1))
    np.testing.assert_array_equal(known, fitted.is_known(Inputs(texts), block))
    np.testing.assert_array_equal(fitted.score(texts, weights)[0], scores)


def fit(labelled, **options):
    ngrams = check_ngrams(**options)
    targets = np.unique(labelled[1][:200], return_inverse=True)[1]
    return featurizer.fit_counts(featurizer.count(ngrams, labelled[0][:200]), targets, ngrams)[0]


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 19])
def test_scores_equal_the_matrix_times_the_weights(labelled, options, width):
    long = [" ".join(labelled[0] * 2), "the " * 300]
    check_scores(fit(labelled, **options), [*labelled[0][150:], "", "zzz", *long], width)


@pytest.mark.parametrize(
    "weighting",
    [
        {"weighting": "counts"},
        {"weighting": "binary"},
        {"sublinear_tf": False},
        {"idf": None},
        {"idf": "textbook"},
        {"norm": None},
    ],
    ids=str,
)
def test_scores_of_any_text_under_each_weighting(labelled, weighting):
    fitted = fit(labelled, char_ngrams=(1, 3), word_pairs=2, **weighting)
    words = st.sampled_from(["the ", "CAFE\u0301 ", "酒店", "Привет, ", "12345678", "ﬁ", "\r\n"])

    @settings(max_examples=25)
    @given(st.lists(st.lists(words | st.text(max_size=3)).map("".join), min_size=1, max_size=4))
    def holds(texts):
        check_scores(fitted, texts, 3)

    holds()


def test_a_score_does_not_depend_on_its_batch(labelled):
    fitted, texts = fit(labelled), labelled[0] * 12
    weights = np.random.default_rng(0).normal(size=(fitted.n_features, 3)).astype(np.float32)
    alone = [fitted.score([text], weights)[0][0] for text in texts[-20:]]
    np.testing.assert_array_equal(fitted.score(texts, weights)[0][-20:], alone)


def test_words_with_one_hash_keep_their_own_ids(monkeypatch):
    monkeypatch.setattr(lexicon, "_keys", lambda data, starts, ends: np.full(len(starts), -5))
    known = lexicon.encode(["abcdefgh1", "abcdefgh2", "abcdefgh22"])
    asked = lexicon.encode(["abcdefgh22", "abcdefgh3", "abcdefgh1", "abcdefgh2"])
    assert known.find(asked.strings).tolist() == [2, -1, 0, 1]
