"""Word n-grams as rows of token ids, and how they are learnt from texts."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from textclf_torch._kernels.threads import kernel, map_threads
from textclf_torch.features.ngrams.lexicon import Lexicon
from textclf_torch.features.ngrams.phrase_index import PhraseIndex, build_index, locate, walk
from textclf_torch.features.ngrams.scanner import Tokens


class Phrases:
    """Term i is the tokens `grams[i]`, shape (n_terms, longest), padded at the end with -1."""

    def __init__(self, tokens: Lexicon, grams: np.ndarray) -> None:
        self.tokens = tokens
        self.grams = grams

    def __len__(self) -> int:
        return len(self.grams)

    def __reduce__(self) -> tuple[Any, ...]:
        return Phrases, (self.tokens, self.grams)

    @cached_property
    def index(self) -> PhraseIndex:
        return build_index(self.grams, len(self.tokens))

    def find_ngrams(self, tokens: Tokens, _ngrams: tuple[int, int]) -> np.ndarray:
        return self.walk(self.tokens.find(tokens.strings), tokens.bounds)

    def walk(self, ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Return an array whose [i, n - 1] is the term of the n-gram at token i, or -1."""
        return walk(ids, bounds, *self.index, self.grams.shape[1])

    def locate(self, other: Self) -> np.ndarray:
        """Return, for each term of `other`, its index in `self`, or -1."""
        ids, index = self.tokens.locate(other.tokens), self.index
        parts = np.array_split(other.grams, len(other) // 100_000 + 1)
        return np.concatenate(map_threads(lambda grams: locate(grams, ids, *index), parts))

    def subset(self, columns: np.ndarray) -> "Phrases":
        grams = self.grams.take(columns, axis=0)
        used = np.zeros(len(self.tokens) + 1, bool)  # The padding, -1, indexes the extra item.
        used[grams] = True
        renumbered = np.cumsum(used, dtype=np.int32) - np.int32(1)
        renumbered[-1] = -1
        return Phrases(self.tokens.subset(np.flatnonzero(used[:-1])), renumbered[grams])

    def names(self, columns: np.ndarray) -> list[str]:
        grams = self.grams[columns]
        used = np.unique(grams[grams >= 0])
        words = dict(zip(used.tolist(), self.tokens.names(used), strict=True))
        return [" ".join([words[token] for token in gram if token >= 0]) for gram in grams.tolist()]

    def arrays(self) -> dict[str, np.ndarray]:
        return {**self.tokens.arrays(), "grams": self.grams}


def learn_phrases(
    tokens: Lexicon, ids: list[np.ndarray], bounds: list[np.ndarray], ngrams: tuple[int, int]
) -> Phrases:
    """Return every n-gram of the chunks of token ids, in dictionary order."""
    shortest, longest = ngrams
    grams = np.full((len(tokens), longest), -1, np.int32)
    grams[:, 0] = np.arange(len(tokens))
    for length in range(1, longest):
        keys = _extensions(Phrases(tokens, np.ascontiguousarray(grams[:, :length])), ids, bounds)
        grams = _insert_extensions(grams, keys, length)
    phrases = Phrases(tokens, grams)
    return phrases.subset(np.flatnonzero(grams[:, shortest - 1] >= 0)) if shortest > 1 else phrases


def _extensions(known: Phrases, ids: list[np.ndarray], bounds: list[np.ndarray]) -> np.ndarray:
    """Return the sorted, distinct `term << 32 | next token` that extend the longest known terms."""
    index, length = known.index, known.grams.shape[1]

    def of_chunk(ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        return _sorted_set(_pair_keys(walk(ids, bounds, *index, length), ids, bounds))

    return _sorted_set(np.concatenate(map_threads(of_chunk, ids, bounds)))


def _sorted_set(keys: np.ndarray) -> np.ndarray:
    keys.sort()
    return keys[: _drop_repeats(keys)].copy()


@kernel
def _drop_repeats(keys: np.ndarray) -> int:
    count, previous = 0, -1
    for key in keys:
        keys[count] = key
        count += key != previous
        previous = key
    return count


@kernel
def _pair_keys(terms: np.ndarray, ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    keys = np.empty(len(ids), np.int64)
    count, length = 0, terms.shape[1]
    for text in range(len(bounds) - 1):
        for i in range(bounds[text], bounds[text + 1] - length):
            keys[count] = (np.int64(terms[i, length - 1]) << 32) | ids[i + length]
            count += 1
    return keys[:count]


@kernel
def _insert_extensions(grams: np.ndarray, keys: np.ndarray, length: int) -> np.ndarray:
    """Put each term's extensions right after it, which keeps dictionary order."""
    merged = np.empty((len(grams) + len(keys), grams.shape[1]), np.int32)
    term, key = -1, 0
    for row in range(len(merged)):
        extends = key < len(keys) and keys[key] >> 32 == term
        term += not extends
        for n in range(grams.shape[1]):
            merged[row, n] = grams[term, n]
        if extends:
            merged[row, length] = keys[key] & 0xFFFFFFFF
            key += 1
    return merged
