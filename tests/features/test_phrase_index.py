"""The table of n-grams, against a dictionary."""

import numpy as np
import pytest

from textclf_torch.features.ngrams.phrase_index import build_index, locate, walk


def random_grams(rng, n_tokens, n_draws, longest):
    """Return distinct n-grams in no order. Many lack their prefixes, as in a pruned vocabulary."""
    drawn = {tuple(rng.integers(n_tokens, size=rng.integers(longest) + 1)) for _ in range(n_draws)}
    grams = [tuple(map(int, gram)) for gram in drawn]
    return grams, np.array([[*gram, *[-1] * (longest - len(gram))] for gram in grams], np.int32)


@pytest.mark.parametrize(
    ("n_tokens", "n_draws", "longest"), [(1, 1, 1), (3, 9, 4), (5, 14, 2), (30, 9000, 3)]
)
def test_each_n_gram_of_each_text_gets_its_own_term_or_none(n_tokens, n_draws, longest):
    rng = np.random.default_rng(n_draws)
    grams, array = random_grams(rng, n_tokens, n_draws, longest)
    terms, index = {gram: term for term, gram in enumerate(grams)}, build_index(array, n_tokens)
    texts = [rng.integers(-1, n_tokens, size=rng.integers(9)).tolist() for _ in range(2000)]
    ids = np.array([token for text in texts for token in text], np.int32)
    expected = [
        [terms.get(tuple([*text, *[-1] * longest][i : i + n]), -1) for n in range(1, longest + 1)]
        for text in texts
        for i in range(len(text))
    ]
    assert walk(ids, np.cumsum([0, *map(len, texts)]), *index, longest).tolist() == expected

    others, other_array = random_grams(rng, n_tokens + 1, 500, longest + 1)
    known = np.array([*range(n_tokens), -1], np.int32)
    assert locate(other_array, known, *index).tolist() == [terms.get(other, -1) for other in others]


def test_keys_that_overflow_the_last_bucket_are_found_in_the_first():
    wrapped = 0
    for seed in range(300):
        rng = np.random.default_rng(seed)
        pairs = np.unique(rng.integers(1000, size=(12, 2), dtype=np.int32), axis=0)
        index = build_index(pairs, 1000)
        wrapped += index.terms[-1] != -1
        columns = locate(pairs, np.arange(1000, dtype=np.int32), *index)
        assert columns.tolist() == list(range(len(pairs)))
    assert wrapped
