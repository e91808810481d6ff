import numpy as np
import pytest


@pytest.fixture(scope="session")
def labelled():
    """300 seeded texts over a skewed vocabulary in several scripts, and 3 labels they depend on."""
    random = np.random.default_rng(0)
    stems = ["the", "and", "a", "Card", "café", "naïve", "привет", "酒店", "x_1", "internationalis"]
    words = stems + [f"{stem}{i}" for i in range(25) for stem in stems]
    odds = 1 / np.arange(1, len(words) + 1)
    labels = random.choice(["red", "green", "blue"], 300)
    texts = []
    for label in labels:
        chosen = list(random.choice(words, random.integers(0, 60), p=odds / odds.sum()))
        chosen += [label] * random.integers(0, 3)
        texts.append("".join(word + random.choice([" ", " ", ", ", "!\n"]) for word in chosen))
    return texts, labels


@pytest.fixture(scope="session")
def texts(labelled):
    return labelled[0]


@pytest.fixture(
    params=[
        {},
        {"word_ngrams": (2, 3), "char_ngrams": (2, 4), "patterns": {"shout": "!", "comma": ","}},
        {"word_pairs": 3, "first_words": 2, "min_df": 2},
        {"word_pairs": 1, "first_words": 5, "stop_words": "english"},
        {"min_df": 2, "max_df": 0.5, "max_features": 400, "stop_words": "english"},
        {"idf": "textbook", "norm": None, "min_df": 3},
        {"weighting": "binary", "vocabulary": ["red", "the card", "unseen"]},
        {"n_buckets": 512, "char_ngrams": (3, 3), "min_df": 2},
        {"n_buckets": 512, "select": "mutual_info", "select_k": 40},
        {"char_ngrams": (2, 2), "patterns": {"digit": r"\d"}, "select": "chi2", "select_k": 3},
        {"reduce": "lsa", "n_components": 4, "token_pattern": r"\w+"},
        {"select": "chi2", "select_k": 90, "reduce": "pca", "n_components": 4},
    ],
    ids="+".join,
)
def options(request):
    """Settings that between them reach every kind of block and every fitted step."""
    return request.param
