"""Choose the search's first features from the texts' length and script, without their labels."""

from typing import Any

import numpy as np

from textclf_torch._core.limits import MAX_SEARCH_WEIGHTS
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.features.ngrams.featurizer import count
from textclf_torch.settings.ngrams import NgramSettings

# The L2 norm of each optional block in a row. The blocks of words and characters have norm 1.
OPTIONAL_LENGTH = 0.6

_SAMPLE = 2000
_LONG_TOKENS = 60
# A token is about 1 character long in a script without spaces, and 4 or 5 in a script with them.
_UNSPACED_CHARACTERS = 2
# Past this many characters in all, character n-grams and pairs would take several gigabytes.
_LARGE_CORPUS = 40_000_000
# From this many rows on, terms that occur in only one text cost time and add no accuracy.
_MANY_ROWS = 2000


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


def student_features(texts: list[str], n_outputs: int) -> NgramSettings:
    """Return the words and characters of a distilled model, which has to be quick to run."""
    characters = features_for(texts).char_ngrams
    return NgramSettings(
        char_ngrams=characters and (characters if characters[0] == 1 else (3, 4)),
        min_df=2 if len(texts) >= _MANY_ROWS else 1,
        max_features=MAX_SEARCH_WEIGHTS // n_outputs,
    )


def pruning_for(counts: Counts, n_outputs: int) -> dict[str, Any]:
    """Return the limits that keep one member's weights within 160 MB."""
    max_terms = MAX_SEARCH_WEIGHTS // n_outputs
    return {
        "min_df": 2 if len(counts) >= _MANY_ROWS else 1,
        "max_features": max_terms if len(counts.terms) > max_terms else None,
    }
