"""Texts to TF-IDF, vocabulary included. Both sides must give the same matrix."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from speed.bench import Bench, Row, Rows
from speed.timing import median, warm_median
from textclf_torch import TextVectorizer


def words(bench: Bench) -> Rows:
    return _race(bench, "words", {"word_ngrams": (1, 1)}, {})


def bigrams(bench: Bench) -> Rows:
    return _race(bench, "words and bigrams", {"word_ngrams": (1, 2)}, {"ngram_range": (1, 2)})


def characters(bench: Bench) -> Rows:
    ours = {"word_ngrams": None, "char_ngrams": (2, 5)}
    theirs = {"analyzer": "char_wb", "ngram_range": (2, 5)}
    return _race(bench, "character 2-5-grams", ours, theirs)


def _race(bench: Bench, terms: str, options: dict[str, Any], theirs: dict[str, Any]) -> Rows:
    vectorizer = TextVectorizer(tokenizer="sklearn", sublinear_tf=False, min_phrase_df=1, **options)
    for name, sets in ("20 Newsgroups", bench.newsgroups), ("IMDB", bench.imdb):
        texts = sets.train.texts
        ours = warm_median(partial(vectorizer.fit_transform, texts))
        peer = median(partial(TfidfVectorizer(dtype=np.float32, **theirs).fit_transform, texts))
        assert ours.result.shape == peer.result.shape and ours.result.nnz == peer.result.nnz
        probe = np.random.default_rng(0).normal(size=ours.result.shape[1])
        np.testing.assert_allclose(ours.result @ probe, peer.result @ probe, atol=1e-4)
        work, notes = f"TF-IDF of {terms}, {name}", f"{ours.result.shape[1]:,} terms"
        yield Row(work, ours.seconds, "`TfidfVectorizer`", peer.seconds, notes)
