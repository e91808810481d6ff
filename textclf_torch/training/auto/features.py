"""The features that the search starts from. They follow from the texts' shape, not their labels."""

from typing import Any

import numpy as np

from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.features.ngrams.featurizer import count
from textclf_torch.settings.ngrams import NgramSettings

# The length of an optional block in a row, beside the 1 of words and of characters.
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


def features_for(texts: list[str]) -> NgramSettings:
    """Return settings that count every block that the search may want."""
    sample = texts[:: len(texts) // _SAMPLE + 1]
    lengths = count(NgramSettings(word_ngrams=(1, 1)), sample).lengths
    first_words = int(np.clip(np.median(lengths) / 2.5, 4, 40))
    if sum(map(len, texts)) > _LARGE_CORPUS:
        return NgramSettings(first_words=first_words)
    long = lengths.mean() > _LONG_TOKENS
    unspaced = sum(map(len, sample)) < _UNSPACED_CHARACTERS * lengths.sum()
    return NgramSettings(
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
