"""The kernels that find near-copies agree with a plain version that compares every pair."""

import re
import unicodedata
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from textclf_torch._core.copies import first_copies, unicode_form
from textclf_torch._kernels.near_copies import CleanedTexts, _candidate_pairs
from textclf_torch.data.copies import copy_keys, stream_keys

TWEET = "my flight was cancelled again and nobody at the desk could help"


def cleaned_words(text):
    text = re.sub(r"^rt\b|https?://\S+|\bwww\.\S+|@\w*", " ", text.lower())
    return re.findall("[a-z]+", text)


def plain_groups(texts, similarity):
    terms = [{*words, *pairwise(words)} for words in map(cleaned_words, texts)]
    similar = np.zeros((len(texts),) * 2, bool)
    for (i, first), (j, second) in combinations(enumerate(terms), 2):
        similar[i, j] = len(first & second) / len(first | second) >= similarity
    return first_copies(connected_components(similar, directed=False)[1] + 1)


@pytest.mark.slow
@pytest.mark.parametrize("similarity", [0.6, 0.8, 1])
def test_groups_equal_those_of_comparing_every_pair(similarity):
    random = np.random.default_rng(0)
    vocabulary = ["".join(random.choice(list("abcdefgh"), 4)) for _ in range(300)]
    texts = []
    for length in random.integers(4, 60, 60):
        words = random.choice(vocabulary, length)
        for changed in 0, 0, 0.03, 0.1, 0.5:
            edited = np.where(random.random(length) < changed, random.choice(vocabulary), words)
            texts.append(" ".join(edited) + random.choice(["", " 42!", " http://t.co/a", " @bo"]))
    expected = plain_groups(texts, similarity)
    assert 60 <= len(set(expected)) < 240
    np.testing.assert_array_equal(first_copies(copy_keys(texts, similarity=similarity)), expected)


@pytest.mark.parametrize("keys_of", [copy_keys, stream_keys])
def test_links_handles_numbers_and_punctuation_make_no_difference(keys_of):
    copies = [TWEET, f"RT @someone_1: {TWEET}", f"{TWEET} https://t.co/x1Y", f"{TWEET}!!! #4471"]
    keys = keys_of([*copies, "the crew on my flight was kind and helpful", ""])
    assert len(set(keys[:4])) == 1 and keys[4] not in (0, keys[0]) and keys[5] == 0
    assert len(set(keys_of(copies, near=False))) == 4


def test_short_texts_keep_the_details_that_tell_them_apart():
    texts = ["error 404", "error 500", ":)", ":(", "https://a.org/x", "https://b.org/y", "5", "1"]
    assert len(set(copy_keys(texts))) == len(texts)


def test_scripts_without_spaces_are_compared_by_characters():
    review = "这家酒店的房间很干净服务员态度也很好早餐种类丰富下次还会再来住的"
    keys = copy_keys([review, review + "啊", "房间太小了而且晚上很吵根本睡不着"])
    assert keys[0] == keys[1] != keys[2]


def test_a_streams_keys_do_not_depend_on_the_batch():
    texts = [TWEET, "café au lait, s'il vous plaît", "a"]
    assert stream_keys(texts).tolist() == [stream_keys([text])[0] for text in texts]


@given(
    st.lists(st.sampled_from(["a", "é", "\u0301", "\u0316", "\u0f73", "\uff9e", " "]), max_size=9)
)
@pytest.mark.parametrize("form", ["NFC", "NFKC"])
def test_long_runs_of_marks_are_normalized_as_python_does(form, characters):
    text = "a" + "".join(characters) * 130
    assert unicode_form(form, text) == unicodedata.normalize(form, text)


def test_a_text_that_is_mostly_codes_keeps_their_digits():
    codes = "w17 w302 w5 w88 w9"
    keys = copy_keys([codes, f"RT @bo: {codes} #12 https://t.co/a", "w18 w301 w6 w87 w10"])
    assert keys[0] == keys[1] != keys[2]
    assert len(set(copy_keys(["order ab12 has now shipped", "order ab34 has now shipped"]))) == 1


def test_comparisons_do_not_grow_with_the_square_of_a_group():
    template = " ".join(f"w{n}" for n in range(30))
    texts = [f"{template} x{number}" for number in range(3000)]
    words, bounds, _ = CleanedTexts.of(texts)
    assert len(set(copy_keys(texts))) == 1
    assert len(_candidate_pairs(words, bounds[:-1], bounds[1:], 0.8)[0]) < 50 * 3000
