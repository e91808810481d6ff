import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import hstack
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import chi2
from sklearn.metrics import mutual_info_score
from sklearn.preprocessing import normalize

from textclf_torch import TextVectorizer
from textclf_torch.features.reduction import relevance


def assert_same(ours, theirs, texts):
    """Fit both on most of the texts; compare the names and both matrices, column for column."""
    train = texts[: len(texts) * 2 // 3 + 1]
    ours.set_params(min_phrase_df=1)
    assert abs(ours.fit_transform(train) - theirs.fit_transform(train)).max() < 1e-5
    assert abs(ours.transform(texts) - theirs.transform(texts)).max() < 1e-5
    names = [name.removeprefix("char:") for name in ours.get_feature_names_out()]
    assert names == list(theirs.get_feature_names_out())


@pytest.mark.parametrize("ngrams", [(1, 1), (1, 3), (2, 2)])
@pytest.mark.parametrize(
    "shared",
    [
        {"sublinear_tf": False},
        {"sublinear_tf": True, "stop_words": "english", "min_df": 2, "max_df": 0.3},
        {"sublinear_tf": True, "lowercase": False, "min_df": 0.02, "max_df": 50, "norm": None},
        {"sublinear_tf": False, "token_pattern": r"[^\s,]+"},
    ],
)
def test_words_equal_tfidf_vectorizer(texts, ngrams, shared):
    ours = TextVectorizer(tokenizer="sklearn", word_ngrams=ngrams, **shared)
    assert_same(ours, TfidfVectorizer(ngram_range=ngrams, **shared), texts)


@given(st.lists(st.text(max_size=30), max_size=5), st.sampled_from([(1, 2), (2, 5), (5, 6)]))
def test_any_text_gives_sklearns_words_and_characters(texts, ngrams):
    texts = ["two words", *texts]
    common = {"tokenizer": "sklearn", "weighting": "counts"}
    assert_same(TextVectorizer(**common), CountVectorizer(ngram_range=(1, 2)), texts)
    ours = TextVectorizer(word_ngrams=None, char_ngrams=ngrams, **common)
    assert_same(ours, CountVectorizer(analyzer="char_wb", ngram_range=ngrams), texts)


def test_real_reviews_equal_tfidf_vectorizer(shared_data):
    with open(shared_data / "sst2" / "train.csv", encoding="utf-8", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    ours = TextVectorizer(tokenizer="sklearn", sublinear_tf=False)
    assert_same(ours, TfidfVectorizer(ngram_range=(1, 2)), texts)


def test_binary_and_plain_frequencies(texts):
    common = {"tokenizer": "sklearn", "word_ngrams": (1, 1)}
    assert_same(TextVectorizer(weighting="binary", **common), CountVectorizer(binary=True), texts)
    theirs = TfidfVectorizer(use_idf=False, sublinear_tf=True)
    assert_same(TextVectorizer(idf=None, **common), theirs, [" ".join(texts), *texts])


def test_a_fixed_vocabulary_keeps_its_order_and_its_unseen_terms(texts):
    shared = {"vocabulary": ["the", "never", "card the", "and"], "sublinear_tf": True}
    ours = TextVectorizer(tokenizer="sklearn", **shared)
    assert_same(ours, TfidfVectorizer(ngram_range=(1, 2), **shared), texts)


def test_max_features_keeps_the_most_frequent_and_breaks_ties_by_column(texts):
    theirs = CountVectorizer()
    totals = np.ravel(theirs.fit_transform(texts).sum(axis=0))
    expected = theirs.get_feature_names_out()[np.sort(np.argsort(-totals, kind="stable")[:150])]
    ours = TextVectorizer(tokenizer="sklearn", word_ngrams=(1, 1), max_features=150).fit(texts)
    assert list(ours.get_feature_names_out()) == list(expected)


def test_each_block_has_its_own_unit_norm(texts):
    ours = TextVectorizer(
        tokenizer="sklearn",
        char_ngrams=(2, 3),
        patterns={"b": "!", "a": "C"},
        idf=None,
        min_phrase_df=1,
    )
    shared = {"use_idf": False, "sublinear_tf": True}
    theirs = [
        TfidfVectorizer(ngram_range=(1, 2), **shared),
        TfidfVectorizer(ngram_range=(2, 3), analyzer="char_wb", **shared),
        TfidfVectorizer(analyzer=list, vocabulary=["!", "C"], lowercase=False, **shared),
    ]
    expected = hstack([block.fit_transform(texts) for block in theirs])
    assert abs(ours.fit_transform(texts) - expected).max() < 1e-6
    assert list(ours.get_feature_names_out()[-2:]) == ["pattern:b", "pattern:a"]


def test_textbook_tfidf_is_count_over_length_times_log_ratio():
    vectorizer = TextVectorizer(word_ngrams=(1, 1), idf="textbook", sublinear_tf=False, norm=None)
    matrix = vectorizer.fit_transform(["a b b c", "a c", "a"]).toarray()
    np.testing.assert_allclose(matrix[0], [0, 2 / 4 * np.log(3), 1 / 4 * np.log(3 / 2)], 1e-6)
    with_unknown_words = vectorizer.transform(["b x y z z"]).toarray()
    np.testing.assert_allclose(with_unknown_words[0], [0, np.log(3) / 5, 0], 1e-6)


def test_relevance_scores_equal_sklearns(labelled):
    texts, labels = labelled
    matrix = TextVectorizer(max_features=25).fit_transform(texts)
    present = (matrix > 0).toarray().T
    several = np.column_stack([labels == "red", labels != "blue", np.arange(300) % 5 == 0])
    for targets in np.unique(labels, return_inverse=True)[1], several:
        columns = targets.reshape(300, -1).T
        gain = [sum(mutual_info_score(term, column) for column in columns) for term in present[:6]]
        np.testing.assert_allclose(relevance(matrix, targets, "mutual_info")[:6], gain, atol=1e-10)
        expected = chi2(matrix.astype(float), targets)[0]
        np.testing.assert_allclose(relevance(matrix, targets, "chi2"), expected, atol=1e-8)


def test_selection_keeps_the_best_terms_and_normalises_over_them(labelled):
    full = TextVectorizer().fit_transform(*labelled)
    best = np.sort(np.argsort(-chi2(full, labelled[1])[0])[:10])
    selected = TextVectorizer(select="chi2", select_k=10).fit_transform(*labelled)
    assert abs(selected - normalize(full[:, best])).max() < 1e-6


@pytest.mark.parametrize(
    ("method", "theirs"),
    [("lsa", TruncatedSVD(3, random_state=0)), ("pca", PCA(3, svd_solver="full"))],
)
def test_reduction_equals_sklearns_on_the_dense_matrix(texts, method, theirs):
    dense = TextVectorizer(min_df=3).fit_transform(texts).toarray()
    ours = TextVectorizer(min_df=3, reduce=method, n_components=3).fit(texts)
    expected = theirs.fit(dense).transform(dense)
    np.testing.assert_allclose(ours.transform(texts).toarray(), expected, atol=1e-3)
    assert list(ours.get_feature_names_out()) == [f"{method}:{i}" for i in range(3)]
