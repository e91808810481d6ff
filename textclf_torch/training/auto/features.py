"""Choose the n-gram features of `model=auto` from the texts' length and writing system."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from textclf_torch._core.limits import MAX_SEARCH_WEIGHTS
from textclf_torch._kernels.products import take_columns
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.features.ngrams.featurizer import count
from textclf_torch.settings.ngrams import NgramSettings, check_ngrams

# The L2 norm that each optional block (word pairs, or a text's first words) has in a row. The main
# blocks, of words and of characters, have norm 1.
OPTIONAL_LENGTH = 0.6

# The lengths are measured on at most this many texts.
_SAMPLE = 2000
# Texts count as long if they have more than this many tokens on average.
_LONG_TOKENS = 60
# Texts with fewer characters per token than this are in a script without spaces, such as Chinese.
# Tokens there have about 1 character, against 4 or 5 in other scripts.
_UNSPACED_CHARACTERS = 2
# Past this many characters in all, character n-grams and pairs would take several gigabytes.
_LARGE_CORPUS = 40_000_000
# From this many rows on, terms that occur in only one text cost time and add no accuracy.
_MANY_ROWS = 2000


def features_for(texts: list[str]) -> NgramSettings:
    """Return n-gram settings for these texts, including the blocks that the search may drop.

    Those optional blocks of features are word pairs and each text's first words.
    """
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
    """Return the n-gram settings of a distilled model under `model=auto`.

    That model has to predict quickly, so it uses only words and a narrow range of characters.
    """
    characters = features_for(texts).char_ngrams
    # Scripts without spaces keep their range, which starts at single characters.
    if characters and characters[0] > 1:
        characters = 3, 4
    return NgramSettings(
        char_ngrams=characters,
        min_df=2 if len(texts) >= _MANY_ROWS else 1,
        max_features=MAX_SEARCH_WEIGHTS // n_outputs,
    )


def without_single_terms(counts: Counts) -> Counts:
    """Drop the terms of only one text from the counts of a large training set.

    They are most of the vocabulary, and `pruned_features` would drop them again in every fold.
    To save memory, this overwrites `counts`.
    """
    if len(counts) < 4 * _MANY_ROWS:
        return counts
    keep = counts.document_frequencies() > 1
    if not keep.any():
        return counts
    matrix = take_columns(counts.matrix, np.flatnonzero(keep), overwrite=True)
    return replace(counts, source=matrix, terms=counts.terms.subset(keep))


def pruned_features(counts: Counts, n_outputs: int, without: Collection[str]) -> NgramSettings:
    """Return the n-gram settings that produced `counts`, with limits on the vocabulary added.

    The optional blocks in `without` are left out. Rare terms are dropped from a large corpus, and
    the number of terms is capped so that one candidate model has at most `MAX_SEARCH_WEIGHTS`
    weights.
    """
    max_terms = MAX_SEARCH_WEIGHTS // n_outputs
    return check_ngrams(
        **counts.settings | dict.fromkeys(without),
        min_df=2 if len(counts) >= _MANY_ROWS else 1,
        max_features=max_terms if len(counts.terms) > max_terms else None,
    )
