"""Word n-grams as rows of token ids, found by walking a table of (prefix, token) pairs."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from textclf_torch._kernels.intrinsics import AHEAD, FAR_AHEAD, prefetch
from textclf_torch._kernels.threads import kernel, map_threads
from textclf_torch.features.ngrams.lexicon import Lexicon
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
    def index(self) -> tuple[np.ndarray, np.ndarray]:
        """The term of each single token, and a half-full hash table of (prefix, token, term).

        A one-token prefix is stored as the token's id, and a longer one as n_tokens plus its slot.
        """
        # NumPy allocates these because it asks for huge pages, and numba does not.
        singles = np.full(len(self.tokens), -1, np.int32)
        pairs = np.full((2 * _count_pairs(self.grams) + 1, 3), -1, np.int32)
        _fill_index(self.grams, singles, pairs)
        return singles, pairs

    def find_ngrams(self, tokens: Tokens, _ngrams: tuple[int, int]) -> np.ndarray:
        return self.walk(self.tokens.find(tokens.strings), tokens.bounds)

    def walk(self, ids: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Return an array whose [i, n - 1] is the term of the n-gram at token i, or -1."""
        return _walk(ids, bounds, *self.index, self.grams.shape[1])

    def locate(self, other: Self) -> np.ndarray:
        """Return, for each term of `other`, its index in `self`, or -1."""
        ids, index = self.tokens.locate(other.tokens), self.index
        parts = np.array_split(other.grams, len(other) // 100_000 + 1)
        return np.concatenate(map_threads(lambda grams: _locate(grams, ids, *index), parts))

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
        return _sorted_set(_pair_keys(_walk(ids, bounds, *index, length), ids, bounds))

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


@kernel
def _first_slot(prefix: int, token: int, n_slots: int) -> int:
    key = np.uint64(prefix) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(token)
    mixed = (key * np.uint64(0xD6E8FEB86659FD93)) >> np.uint64(32)
    return int(np.int64((mixed * np.uint64(n_slots)) >> np.uint64(32)))


@kernel
def _slot(pairs: np.ndarray, prefix: int, token: int) -> int:
    """Return the slot that holds the pair, or else the free slot where it belongs."""
    slot = _first_slot(prefix, token, len(pairs))
    while pairs[slot, 0] >= 0 and (pairs[slot, 0] != prefix or pairs[slot, 1] != token):
        slot = slot + 1 if slot + 1 < len(pairs) else 0
    return slot


@kernel
def _count_pairs(grams: np.ndarray) -> int:
    n_pairs = 0
    for term in range(len(grams)):
        shared = term > 0 and grams[term, 0] == grams[term - 1, 0]
        for n in range(1, grams.shape[1]):
            shared = shared and grams[term, n] == grams[term - 1, n]
            n_pairs += grams[term, n] >= 0 and not shared
    return n_pairs


@kernel
def _fill_index(grams: np.ndarray, singles: np.ndarray, pairs: np.ndarray) -> None:
    n_tokens = len(singles)
    for term in range(len(grams)):
        later = min(term + AHEAD, len(grams) - 1)
        second = grams[later, 1 % grams.shape[1]]
        prefetch(pairs, 3 * _first_slot(grams[later, 0], second, len(pairs)))
        prefix = np.int64(grams[term, 0])
        for n in range(1, grams.shape[1]):
            if grams[term, n] < 0:
                break
            slot = _slot(pairs, prefix, grams[term, n])
            pairs[slot, 0], pairs[slot, 1] = prefix, grams[term, n]
            prefix = n_tokens + slot
        if prefix < n_tokens:
            singles[prefix] = term
        else:
            pairs[prefix - n_tokens, 2] = term


@kernel
def _walk(
    ids: np.ndarray, bounds: np.ndarray, singles: np.ndarray, pairs: np.ndarray, longest: int
) -> np.ndarray:
    terms, prefixes = np.empty((len(ids), longest), np.int32), np.empty(len(ids), np.int64)
    terms.reshape(-1)[:] = -1
    for i in range(len(ids)):
        prefixes[i] = ids[i]
        if ids[i] >= 0:
            terms[i, 0] = singles[np.uint32(ids[i])]
    pending, slots = np.empty(len(ids), np.uint32), np.empty(len(ids), np.uint32)
    for n in range(1, longest):
        n_pending, tokens = 0, ids[n:]
        for text in range(len(bounds) - 1):
            for at in range(np.uint64(bounds[text]), np.uint64(max(bounds[text + 1] - n, 0))):
                slot = _first_slot(prefixes[at], tokens[at], len(pairs))
                pending[np.uint64(n_pending)], slots[np.uint64(n_pending)] = at, slot
                n_pending += 1
        # This is `_slot` in rounds, for the reason that `lexicon._find_keys` gives.
        while n_pending:
            n_tried, n_pending = n_pending, 0
            for j in range(n_tried):
                later = 3 * slots[np.uint64(min(j + FAR_AHEAD, n_tried - 1))]
                prefetch(pairs, later)
                prefetch(pairs, later + 2)
                at, tried, prefix = pending[j], slots[j], prefixes[pending[j]]
                differs = (pairs[tried, 0] != prefix) | (pairs[tried, 1] != tokens[at])
                goes_on = differs & (pairs[tried, 0] >= 0)
                terms[at, n] = pairs[tried, 2]
                prefixes[at] = prefix + (len(singles) + tried - prefix) * (not goes_on)
                pending[np.uint64(n_pending)] = at
                slots[np.uint64(n_pending)] = tried + 1 if tried + 1 < len(pairs) else 0
                n_pending += goes_on
    return terms


@kernel
def _locate(
    grams: np.ndarray, ids: np.ndarray, singles: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    terms = np.empty(len(grams), np.int32)
    for row in range(len(grams)):
        later = min(row + AHEAD, len(grams) - 1)
        second = ids[grams[later, 1 % grams.shape[1]]]
        prefetch(pairs, 3 * _first_slot(ids[grams[later, 0]], second, len(pairs)))
        prefix = np.int64(ids[grams[row, 0]])
        terms[row] = singles[prefix] if prefix >= 0 else -1
        for n in range(1, grams.shape[1]):
            if prefix >= 0 and grams[row, n] >= 0:
                slot = _slot(pairs, prefix, ids[grams[row, n]])
                terms[row] = pairs[slot, 2]
                prefix = len(singles) + slot
    return terms
