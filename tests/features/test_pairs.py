from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from textclf_torch import TextVectorizer
from textclf_torch.errors import InputError

TEXTS = st.lists(
    st.lists(st.sampled_from(["a", "b", "zoo", "é", "酒", "!"]), max_size=9).map(" ".join),
    max_size=5,
)


def plain_terms(text, window, opening):
    words = text.split()
    terms = Counter(words) + Counter(f"first:{word}" for word in words[:opening])
    for place, word in enumerate(words):
        near = words[place + 1 : place + 1 + window]
        terms.update("pair:" + " ".join(sorted((word, other))) for other in near)
    return terms


def named(vectorizer, matrix):
    names = vectorizer.get_feature_names_out()
    return [dict(zip(names[row.indices], row.data, strict=True)) for row in matrix]


@given(TEXTS, TEXTS, st.integers(1, 4), st.integers(1, 4))
def test_pairs_and_first_words_equal_a_plain_count(train, new, window, opening):
    train, new = [*train, "lone"], [*new, "a unseen b"]
    vectorizer = TextVectorizer(
        weighting="counts",
        word_ngrams=(1, 1),
        word_pairs=window,
        first_words=opening,
        min_phrase_df=1,
    )
    expected = [plain_terms(text, window, opening) for text in train]
    assert named(vectorizer, vectorizer.fit_transform(train)) == expected
    known = set().union(*expected)
    assert named(vectorizer, vectorizer.transform(new)) == [
        {term: n for term, n in plain_terms(text, window, opening).items() if term in known}
        for text in new
    ]


def test_a_pair_spans_both_of_its_words():
    text = "Lost my card"
    vectorizer = TextVectorizer(word_pairs=2, min_phrase_df=1).fit([text])
    names = vectorizer.get_feature_names_out()
    spans = vectorizer.term_spans(text)
    assert [text[a:b] for c, a, b in spans if names[c] == "pair:card lost"] == ["Lost", "card"]


def test_counts_without_a_block_equal_counting_without_it(texts):
    counts = TextVectorizer(word_pairs=2, first_words=3).count(texts).take(slice(10, 90))
    fewer = TextVectorizer(first_words=3)
    assert (fewer.fit_counts(counts) != fewer.transform(texts[10:90])).nnz == 0


def test_pairs_cannot_be_hashed():
    with pytest.raises(InputError, match=r"`word_pairs`.*`n_buckets`"):
        TextVectorizer(word_pairs=2, n_buckets=64).fit(["a b"])
