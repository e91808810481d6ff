"""The features that the search starts from. They follow from the texts' shape, not their labels."""

from typing import Any

import numpy as np

from textclf_torch.features import Counts, TextVectorizer

# Blocks that help some tasks and harm others, so the search tries each.
OPTIONAL_BLOCKS = ("word_pairs", "first_words")
# Their length in a row, beside the 1 of words and of characters.
OPTIONAL_LENGTH = 0.6

_SAMPLE = 2000
_LONG_TOKENS = 60
# Scripts without spaces have a token for each character; those with spaces, one for every 4 or 5.
_UNSPACED_CHARACTERS = 2
# Past this many characters in all, character n-grams and pairs would take several gigabytes.
_LARGE_CORPUS = 40_000_000
# From this many rows on, terms of a single text cost time and bring nothing.
_MANY_ROWS = 2000
_MAX_WEIGHTS = 40_000_000


def features_for(texts: list[str]) -> TextVectorizer:
    """Return a vectorizer that counts every block that the search may want."""
    sample = texts[:: len(texts) // _SAMPLE + 1]
    lengths = TextVectorizer(word_ngrams=(1, 1)).count(sample).lengths
    first_words = int(np.clip(np.median(lengths) / 2.5, 4, 40))
    if sum(map(len, texts)) > _LARGE_CORPUS:
        return TextVectorizer(first_words=first_words)
    long = lengths.mean() > _LONG_TOKENS
    unspaced = sum(map(len, sample)) < _UNSPACED_CHARACTERS * lengths.sum()
    return TextVectorizer(
        char_ngrams=(1, 3) if unspaced else (3, 5) if long else (2, 5),
        word_pairs=3 if long else 6,
        first_words=first_words,
    )


def pruning_for(counts: Counts, n_outputs: int) -> dict[str, Any]:
    """Return the limits that keep one member's weights within 160 MB."""
    most = _MAX_WEIGHTS // n_outputs
    return {
        "min_df": 2 if len(counts) >= _MANY_ROWS else 1,
        "max_features": most if len(counts.terms) > most else None,
    }


def without_unused(counts: Counts, vectorizer: TextVectorizer) -> Counts:
    """Drop the optional blocks that a search has left out of its vectorizer."""
    return counts.without([name for name in OPTIONAL_BLOCKS if not getattr(vectorizer, name)])
