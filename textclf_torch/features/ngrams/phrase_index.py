"""A hash table that finds an n-gram's term by walking from each prefix to the next token.

A bucket fills one cache line, and is searched by one vector comparison. It has five int64 keys,
then their five int32 terms, then an int32 that says whether keys overflow into the next bucket.
A key joins a prefix and a token. A one-token prefix is the token's id, and a longer one is the
number of tokens plus the position of its term. An unknown token, -1, gives a key that has no term.
"""

from typing import NamedTuple

import numpy as np

from textclf_torch._kernels.intrinsics import AHEAD, FAR_AHEAD, find_among_eight, prefetch
from textclf_torch._kernels.threads import kernel

_KEYS_PER_BUCKET, _FREE, _OVERFLOWS = 5, -1, -2


class PhraseIndex(NamedTuple):
    """The term of each single token, and the half-full buckets, both as int64 and as int32."""

    singles: np.ndarray
    keys: np.ndarray
    terms: np.ndarray


def build_index(grams: np.ndarray, n_tokens: int) -> PhraseIndex:
    size = 8 * (2 * _count_pairs(grams) // _KEYS_PER_BUCKET + 1)
    # NumPy allocates these because it asks for huge pages, and numba does not.
    memory = np.full(size + 8, _FREE, np.int64)
    keys = memory[-memory.ctypes.data // 8 % 8 :][:size]
    index = PhraseIndex(np.full(n_tokens, -1, np.int32), keys, keys.view(np.int32))
    _fill(grams, *index)
    return index


@kernel
def _key(prefix: int, token: int) -> np.int64:
    return np.int64(prefix) << 31 | np.int64(token)


@kernel
def _first_bucket(key: int, n_buckets: int) -> np.int64:
    half = np.uint64(32)
    mixed = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> half) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64((mixed >> half) * np.uint64(n_buckets) >> half)


@kernel
def _position_in(keys: np.ndarray, bucket: int, key: int) -> np.uint64:
    """Return the position in `terms` of the key's term, or else of the bucket's overflow mark."""
    lane = min(find_among_eight(keys, 8 * bucket, key), _KEYS_PER_BUCKET)
    return np.uint64(16 * bucket + 2 * _KEYS_PER_BUCKET + lane)


@kernel
def _position(keys: np.ndarray, terms: np.ndarray, bucket: int, key: int) -> np.uint64:
    """Return the position in `terms` of the key's term, or else of a -1."""
    position = _position_in(keys, bucket, key)
    while terms[position] == _OVERFLOWS:
        bucket = bucket + 1 if 8 * (bucket + 1) < len(keys) else 0
        position = _position_in(keys, bucket, key)
    return position


@kernel
def _count_pairs(grams: np.ndarray) -> int:
    """Return the number of keys if the n-grams are in dictionary order, and else at least that."""
    n_pairs = 0
    for term in range(len(grams)):
        shared = term > 0 and grams[term, 0] == grams[term - 1, 0]
        for n in range(1, grams.shape[1]):
            shared = shared and grams[term, n] == grams[term - 1, n]
            n_pairs += grams[term, n] >= 0 and not shared
    return n_pairs


@kernel
def _fill(grams: np.ndarray, singles: np.ndarray, keys: np.ndarray, terms: np.ndarray) -> None:
    n_tokens, n_buckets = len(singles), len(keys) // 8
    for term in range(len(grams)):
        later = min(term + AHEAD, len(grams) - 1)
        key = _key(grams[later, 0], grams[later, 1 % grams.shape[1]])
        prefetch(keys, 8 * _first_bucket(key, n_buckets))
        prefix = np.int64(grams[term, 0])
        for n in range(1, grams.shape[1]):
            if grams[term, n] < 0:
                break
            key = _key(prefix, grams[term, n])
            bucket = _first_bucket(key, n_buckets)
            while True:
                lane = find_among_eight(keys, 8 * bucket, key)
                lane = min(lane, find_among_eight(keys, 8 * bucket, _FREE), _KEYS_PER_BUCKET)
                position = 16 * bucket + 2 * _KEYS_PER_BUCKET + lane
                if lane < _KEYS_PER_BUCKET:
                    break
                terms[position], bucket = _OVERFLOWS, (bucket + 1) % n_buckets
            keys[8 * bucket + lane], prefix = key, n_tokens + position
        if prefix < n_tokens:
            singles[prefix] = term
        else:
            terms[prefix - n_tokens] = term


@kernel
def walk(
    ids: np.ndarray,
    bounds: np.ndarray,
    singles: np.ndarray,
    keys: np.ndarray,
    terms: np.ndarray,
    longest: int,
) -> np.ndarray:
    """Return an array whose [i, n - 1] is the term of the n-gram at token i, or -1."""
    found, wanted = np.empty((len(ids), longest), np.int32), np.empty(len(ids), np.int64)
    buckets = np.zeros(len(ids) + FAR_AHEAD, np.uint32)
    for i in range(len(ids)):
        wanted[i] = ids[i]
        found[i, 0] = singles[np.uint32(ids[i])] if ids[i] >= 0 else -1
    for n in range(1, longest):
        tokens = ids[n:]
        for i in range(len(tokens)):
            wanted[i] = _key(wanted[i], tokens[i])
        for text in range(1, len(bounds)):
            wanted[max(bounds[text] - n, bounds[text - 1]) : bounds[text]] = _FREE
        for i in range(len(ids)):
            buckets[i] = _first_bucket(wanted[i], len(keys) // 8)
        for i in range(len(ids)):
            prefetch(keys, 8 * np.int64(buckets[i + FAR_AHEAD]))
            position = _position(keys, terms, np.int64(buckets[i]), wanted[i])
            found[i, n], wanted[i] = terms[position], len(singles) + np.int64(position)
    return found


@kernel
def locate(
    grams: np.ndarray, ids: np.ndarray, singles: np.ndarray, keys: np.ndarray, terms: np.ndarray
) -> np.ndarray:
    """Return the term of each of another vocabulary's n-grams, whose tokens have these `ids`."""
    found, n_buckets = np.empty(len(grams), np.int32), len(keys) // 8
    for row in range(len(grams)):
        later = min(row + AHEAD, len(grams) - 1)
        key = _key(ids[grams[later, 0]], ids[grams[later, 1 % grams.shape[1]]])
        prefetch(keys, 8 * _first_bucket(key, n_buckets))
        prefix = np.int64(ids[grams[row, 0]])
        found[row] = singles[prefix] if prefix >= 0 else -1
        for n in range(1, grams.shape[1]):
            if grams[row, n] >= 0:
                key = _key(prefix, ids[grams[row, n]])
                position = _position(keys, terms, _first_bucket(key, n_buckets), key)
                found[row], prefix = terms[position], len(singles) + np.int64(position)
    return found
