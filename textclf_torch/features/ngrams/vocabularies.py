"""Two vocabularies that map word n-grams to columns: the exact `Phrases` and the hashed `Buckets`.

They have the same methods for finding, naming, selecting and saving terms, so that a block of terms
can use either. An exact vocabulary of character n-grams is a `Lexicon`.
"""

from functools import cached_property
from typing import Any, Self

import numpy as np

from textclf_torch._kernels.threads import kernel, map_threads
from textclf_torch.features.ngrams.lexicon import Lexicon, Strings, string_hashes
from textclf_torch.features.ngrams.phrase_index import PhraseIndex, build_index, locate, walk
from textclf_torch.features.ngrams.scanner import Tokens

MULTIPLIER = 0xD6E8FEB86659FD93


class Phrases:
    """A vocabulary of word n-grams, each stored as a row of token ids.

    Column i is the n-gram `grams[i]`, whose ids index `tokens`. `grams` has shape
    (n_terms, longest), and a shorter n-gram is padded at the end with -1.
    """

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
        """Return an array whose [i, n - 1] is the column of the n-gram from token i on, or -1."""
        return self.walk(self.tokens.find(tokens.strings), tokens.bounds)

    def walk(self, ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Do the same as `find_ngrams` for tokens that have already been converted to ids.

        Text t has the ids `ids[bounds[t]:bounds[t + 1]]`.
        """
        return walk(ids, bounds, *self.index, self.grams.shape[1])

    def locate(self, other: Self) -> np.ndarray:
        """Return, for each term of `other`, its index in `self`, or -1."""
        ids, index = self.tokens.locate(other.tokens), self.index
        parts = np.array_split(other.grams, len(other) // 100_000 + 1)
        return np.concatenate(map_threads(lambda grams: locate(grams, ids, *index), parts))

    def subset(self, columns: np.ndarray) -> "Phrases":
        """Return a vocabulary of only these columns, without the tokens that they do not use."""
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
    """Return the vocabulary of all the n-grams that occur in the texts, in dictionary order.

    `ids` and `bounds` have one array for each chunk of texts, as `number_tokens` returns them.
    `ngrams` is the shortest and the longest length. Each pass extends the n-grams by one token.
    """
    shortest, longest = ngrams
    grams = np.full((len(tokens), longest), -1, np.int32)
    grams[:, 0] = np.arange(len(tokens))
    for length in range(1, longest):
        keys = _extensions(Phrases(tokens, np.ascontiguousarray(grams[:, :length])), ids, bounds)
        grams = _insert_extensions(grams, keys, length)
    phrases = Phrases(tokens, grams)
    return phrases.subset(np.flatnonzero(grams[:, shortest - 1] >= 0)) if shortest > 1 else phrases


def _extensions(known: Phrases, ids: list[np.ndarray], bounds: list[np.ndarray]) -> np.ndarray:
    """Find the n-grams in the texts that are one token longer than the longest in `known`.

    Each is coded as `prefix's column << 32 | last token's id`. The codes are sorted and distinct.
    """
    index, length = known.index, known.grams.shape[1]

    def of_chunk(ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        return _sorted_set(_pair_keys(walk(ids, bounds, *index, length), ids, bounds))

    return _sorted_set(np.concatenate(map_threads(of_chunk, ids, bounds)))


def _sorted_set(keys: np.ndarray) -> np.ndarray:
    keys.sort()
    return keys[: _drop_repeats(keys)].copy()


@kernel
def _drop_repeats(keys: np.ndarray) -> int:
    """Move the distinct values of a sorted array to its front, and return how many there are."""
    count, previous = 0, -1
    for key in keys:
        keys[count] = key
        count += key != previous
        previous = key
    return count


@kernel
def _pair_keys(terms: np.ndarray, ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return `prefix's column << 32 | last token's id` for each run of n + 1 tokens in a text.

    `terms` is the result of `walk` for the token `ids`, shape (tokens, n). The prefix is the run's
    first n tokens. Repeats are kept.
    """
    keys = np.empty(len(ids), np.int64)
    count, length = 0, terms.shape[1]
    for text in range(len(bounds) - 1):
        for i in range(bounds[text], bounds[text + 1] - length):
            keys[count] = (np.int64(terms[i, length - 1]) << 32) | ids[i + length]
            count += 1
    return keys[:count]


@kernel
def _insert_extensions(grams: np.ndarray, keys: np.ndarray, length: int) -> np.ndarray:
    """Return `grams` with a new row for each of the longer n-grams that `_extensions` found.

    `keys` are the codes from `_extensions`. Each new row is a prefix of `length` tokens plus one
    more token, and is inserted after the prefix's own row, which keeps the rows in dictionary
    order.
    """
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


class Buckets:
    """The vocabulary of the hashing trick: a term's column is computed from a hash of its bytes.

    Column i is bucket i. If feature selection has dropped some buckets, column i is bucket
    `kept[i]`.
    """

    def __init__(self, n_buckets: int, kept: np.ndarray | None = None) -> None:
        self.n_buckets = n_buckets
        self.kept = kept
        self._columns = None
        if kept is not None:
            self._columns = np.full(n_buckets + 1, -1, np.int32)  # The extra item maps -1 to -1.
            self._columns[kept] = np.arange(len(kept))

    def __len__(self) -> int:
        return self.n_buckets if self.kept is None else len(self.kept)

    def find(self, strings: Strings) -> np.ndarray:
        """Return the column of each string, or -1 if its bucket has been dropped."""
        hashes = string_hashes(*strings)
        buckets = _hash_ngrams(hashes, np.array([0, len(hashes)]), 1, 1, self.n_buckets)
        return self._column_of(buckets)[:, 0]

    def find_ngrams(self, tokens: Tokens, ngrams: tuple[int, int]) -> np.ndarray:
        """Return an array whose [i, n - 1] is the column of the n-gram from token i on, or -1."""
        hashes = string_hashes(*tokens.strings)
        return self._column_of(_hash_ngrams(hashes, tokens.bounds, *ngrams, self.n_buckets))

    def locate(self, other: Self) -> np.ndarray:
        """Return, for each column of `other`, the column of the same bucket in `self`, or -1."""
        return self._column_of(other._bucket_of(np.arange(len(other), dtype=np.int32)))

    def subset(self, columns: np.ndarray) -> "Buckets":
        return Buckets(self.n_buckets, self._bucket_of(columns).astype(np.int32))

    def names(self, columns: np.ndarray) -> list[str]:
        return [f"bucket:{bucket}" for bucket in self._bucket_of(columns).tolist()]

    def arrays(self) -> dict[str, np.ndarray]:
        return {} if self.kept is None else {"kept": self.kept}

    def _column_of(self, buckets: np.ndarray) -> np.ndarray:
        return buckets if self._columns is None else self._columns[buckets]

    def _bucket_of(self, columns: np.ndarray) -> np.ndarray:
        return columns if self.kept is None else self.kept[columns]


@kernel
def _hash_ngrams(
    hashes: np.ndarray, bounds: np.ndarray, shortest: int, longest: int, n_buckets: int
) -> np.ndarray:
    """Hash every word n-gram to a bucket, from the 64-bit `hashes` of the tokens.

    Text t has the tokens from `bounds[t]` to `bounds[t + 1]`. The result has shape
    (tokens, longest), and its [i, n - 1] is the bucket of the n-gram that starts at token i. It is
    -1 if that n-gram is too short or would run past the end of its text.

    Saved models depend on this arithmetic, so it must never change.
    """
    buckets = np.empty((len(hashes), longest), np.int32)
    buckets.reshape(-1)[:] = -1
    half = np.uint64(32)
    for text in range(len(bounds) - 1):
        for i in range(bounds[text], bounds[text + 1]):
            state = np.uint64(0)
            for n in range(min(longest, bounds[text + 1] - i)):
                state = (state ^ (state >> half) ^ hashes[i + n]) * np.uint64(MULTIPLIER)
                if n + 1 >= shortest:
                    buckets[i, n] = ((state >> half) * np.uint64(n_buckets)) >> half
    return buckets
