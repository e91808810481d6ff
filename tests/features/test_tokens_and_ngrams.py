"""The kernels against a plain-Python statement of the same rules."""

import unicodedata
from collections import Counter

import numpy as np
import pytest
import regex
from hypothesis import example, given
from hypothesis import strategies as st

from textclf_torch import TextVectorizer
from textclf_torch._kernels import threads
from textclf_torch.errors import DataWarning

MARK = r"[\p{M}\p{Emoji_Modifier}\u200c\U000e0020-\U000e007f]"
EMOJI = r"[\p{Extended_Pictographic}--\p{L}]"
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc]"
TOKEN = regex.compile(
    rf"(?:[[\p{{L}}\p{{N}}_]--{UNSPACED}--{EMOJI}]|{MARK}|\u200d)+"
    rf"|(?:\p{{Regional_Indicator}}{{2}}|[^\p{{Z}}\p{{Cc}}\p{{Cf}}])(?:{MARK}|\u200d{EMOJI}?)*",
    regex.V1,
)
AWKWARD = "abAB_1 \n\t\0.'éİßΣﬁ①\u0301\u200d\u200b\xad\ufe0f\xa0हिน้酒ｶﾞㄱㅏ👩🏽❤🇫🇷\ud800"
any_text = st.one_of(
    st.text(AWKWARD, max_size=40),
    st.text(st.characters(exclude_categories=["Cn"]), max_size=20),
    st.text("ab ", max_size=200),
    st.text("12\u0663 a", max_size=60),
    st.lists(st.sampled_from(["abcdefg", "abcdefgh", "a", "\0", " "])).map("".join),
)
corpora = st.lists(any_text, max_size=6)
ranges = st.tuples(st.integers(1, 4), st.integers(1, 4)).map(sorted)


def normalised(text):
    text = regex.sub(
        "[\u2018-\u201b\u02bc\u00b4\u2032]", "'", regex.sub("[\u201c-\u201f]", '"', text)
    )
    text = unicodedata.normalize("NFKC", regex.sub("[\xad\ufe0f]", "", text)).lower()
    text = regex.sub("i\u0307|\u0131", "i", text)
    return regex.sub(r"\d([ ().\u2010-\u2013-]{0,3}\d){6,}", "0000000", text)


def word_ngrams(text, low, high):
    words = TOKEN.findall(normalised(text))
    sizes = range(low, high + 1)
    return [" ".join(words[i : i + n]) for n in sizes for i in range(len(words) - n + 1)]


def character_ngrams(text, low, high):
    grams = []
    for word in (f" {word} " for word in normalised(text).split()):
        sizes = range(low, high + 1)
        grams += [word[i : i + n] for n in sizes for i in range(len(word) - n + 1)] or [word]
    return [f"char:{gram}" for gram in grams]


def as_counters(matrix, names):
    return [Counter(dict(zip(names[row.indices], row.data, strict=True))) for row in matrix]


def tokens(text, **options):
    vectorizer = TextVectorizer(word_ngrams=(1, 1), **options).fit([text])
    return list(vectorizer.term_names([column for column, _, _ in vectorizer.term_spans(text)]))


@given(corpora, corpora, ranges, ranges)
@example(["0", "x y"], ["0 x y"], (2, 2), (1, 1))
def test_counts_equal_the_reference_on_seen_and_unseen_texts(train, new, words, characters):
    def reference(text):
        return Counter(word_ngrams(text, *words) + character_ngrams(text, *characters))

    train = [*train, "a b a b"]
    vectorizer = TextVectorizer(
        weighting="counts", word_ngrams=words, char_ngrams=characters, min_phrase_df=1
    )
    matrix = vectorizer.fit_transform(train)
    names = vectorizer.get_feature_names_out()
    assert matrix.has_canonical_format
    assert len(set(names)) == len(names)
    assert as_counters(matrix, names) == [reference(text) for text in train]
    known = [Counter({t: n for t, n in reference(text).items() if t in set(names)}) for text in new]
    assert as_counters(vectorizer.transform(new), names) == known


@given(any_text)
def test_spans_agree_with_the_counts_and_cover_their_terms(text):
    text += " end"
    vectorizer = TextVectorizer(weighting="counts", char_ngrams=(2, 3))
    row = vectorizer.fit_transform([text])
    spans = vectorizer.term_spans(text)
    assert Counter(span[0] for span in spans) == dict(zip(row.indices, row.data, strict=True))
    names = vectorizer.term_names()
    for column, start, end in spans:
        term = names[column].removeprefix("char:").replace(" ", "").replace("ς", "σ")
        source = normalised(text[start:end]).replace("ς", "σ")
        assert term in regex.sub(r"[\p{Z}\p{Cc}\p{Cf}]", "", source) or set(term) <= set(source)


def test_spans_are_offsets_in_the_original_text():
    text = "İ ﬁne Cafe\u0301, see http://a.b"
    vectorizer = TextVectorizer(patterns={"url": r"http\S+"}, min_phrase_df=1).fit([text])
    names = vectorizer.term_names()
    matched = {names[column]: text[start:end] for column, start, end in vectorizer.term_spans(text)}
    assert matched["fine café"] == "ﬁne Cafe\u0301"
    assert matched["pattern:url"] == "http://a.b"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("आधुनिक मानक हिन्दी", ["आधुनिक", "मानक", "हिन्दी"]),
        ("I can't!", ["i", "can", "'", "t", "!"]),
        ("ＷｉＦｉ很好，ok", ["wifi", "很", "好", ",", "ok"]),
        ("น้ำดี", ["น้ํ", "า", "ดี"]),
        ("한국어 문장", ["한국어", "문장"]),
        ("Cafe\u0301 \ufeffco\xadop", ["café", "coop"]),
        ("👍🏽👩\u200d💻🇫🇷🇩🇪❤\ufe0f", ["👍🏽", "👩\u200d💻", "🇫🇷", "🇩🇪", "❤"]),
    ],
)
def test_default_tokens(text, expected):
    assert tokens(text) == expected


def test_a_token_pattern_may_name_the_token_with_a_group():
    assert tokens("é #Été b #x", token_pattern=r"#(\w+)", lowercase=False) == ["Été", "x"]


def test_a_stop_word_that_can_never_match_is_reported():
    with pytest.warns(DataWarning, match="don't"):
        assert tokens("The end", stop_words=["THE", "don't"]) == ["end"]


def test_many_long_words_with_one_prefix_stay_distinct_and_sorted():
    words = [f"a_long_shared_prefix_{i}" for i in range(20_000)]
    vectorizer = TextVectorizer(word_ngrams=(1, 1), weighting="counts")
    matrix = vectorizer.fit_transform([" ".join(words * 2)])
    assert list(vectorizer.get_feature_names_out()) == sorted(words)
    assert set(matrix.data) == {2}


@pytest.mark.slow
def test_threads_and_chunks_change_nothing(labelled, options, monkeypatch):
    results = []
    for n_threads, share in [(1, 1 << 30), (2, 64), (7, 64)]:
        monkeypatch.setenv("OMP_NUM_THREADS", str(n_threads))
        monkeypatch.setattr(threads, "MIN_JOB_SIZE", share)
        assert len(threads.text_chunks(labelled[0])) == n_threads
        vectorizer = TextVectorizer(**options)
        train = vectorizer.fit_transform(*labelled)
        results.append((train.toarray(), vectorizer.transform(labelled[0]).toarray()))
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
