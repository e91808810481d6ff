"""A hash table that finds the column of a word n-gram from the ids of its tokens.

It works like a trie: an n-gram is found by extending its prefix one token at a time. Each step
looks up a 64-bit key that joins the prefix's id and the next token's id. The id of a one-token
prefix is the token's id. The id of a longer prefix is `n_tokens + i`, where `n_tokens` is the
number of distinct tokens and `PhraseIndex.terms[i]` is where the prefix's column is stored. An
unknown token has the id -1, which gives a key that matches no n-gram.

A bucket of the table fills one cache line, and is searched by one SIMD comparison. It holds five
int64 keys, their five int32 columns, and an int32 overflow flag, which says that the bucket was
full and a search must continue in the next one.
"""

from typing import NamedTuple

import numpy as np

from textclf_torch._kernels.intrinsics import AHEAD, FAR_AHEAD, find_among_eight, prefetch
from textclf_torch._kernels.threads import kernel

_KEYS_PER_BUCKET = 5
_FREE = -1
_OVERFLOWS = -2


class PhraseIndex(NamedTuple):
    """The arrays of the hash table from word n-grams to columns.

    `singles[token]` is the column of that token as a unigram, or -1. `keys` and `terms` are the
    same memory, the buckets, viewed as int64, to read the keys, and as int32, to read the columns.
    """

    singles: np.ndarray
    keys: np.ndarray
    terms: np.ndarray


def build_index(grams: np.ndarray, n_tokens: int) -> PhraseIndex:
    """Build the table that maps the n-gram `grams[i]` to column i.

    `grams` has shape (n_terms, longest), and holds token ids below `n_tokens`, padded with -1.
    """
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
    """Hash a key to the index of the bucket in which its search starts."""
    half = np.uint64(32)
    mixed = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> half) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64((mixed >> half) * np.uint64(n_buckets) >> half)


@kernel
def _position_in(keys: np.ndarray, bucket: int, key: int) -> np.uint64:
    """Search one bucket for a key, and return the index in `terms` of the key's column.

    If the bucket lacks the key, return the index of the bucket's overflow flag.
    """
    lane = min(find_among_eight(keys, 8 * bucket, key), _KEYS_PER_BUCKET)
    return np.uint64(16 * bucket + 2 * _KEYS_PER_BUCKET + lane)


@kernel
def _position(keys: np.ndarray, terms: np.ndarray, bucket: int, key: int) -> np.uint64:
    """Search for a key from `bucket` on, and return the index in `terms` of the key's column.

    If the table lacks the key, return an index at which `terms` holds -1.
    """
    position = _position_in(keys, bucket, key)
    while terms[position] == _OVERFLOWS:
        bucket = bucket + 1 if 8 * (bucket + 1) < len(keys) else 0
        position = _position_in(keys, bucket, key)
    return position


@kernel
def _count_pairs(grams: np.ndarray) -> int:
    """Count the keys that the table needs: the n-grams' distinct prefixes of two or more tokens.

    The count is exact if `grams` is in dictionary order, and is an upper bound otherwise.
    """
    n_pairs = 0
    for term in range(len(grams)):
        shared = term > 0 and grams[term, 0] == grams[term - 1, 0]
        for n in range(1, grams.shape[1]):
            shared = shared and grams[term, n] == grams[term - 1, n]
            n_pairs += grams[term, n] >= 0 and not shared
    return n_pairs


@kernel
def _fill(grams: np.ndarray, singles: np.ndarray, keys: np.ndarray, terms: np.ndarray) -> None:
    """Insert each n-gram `grams[i]`, as column i, into the arrays of an empty `PhraseIndex`."""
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
    """Look up every n-gram of up to `longest` tokens in some texts, using a `PhraseIndex`'s arrays.

    Text t has the token ids `ids[bounds[t]:bounds[t + 1]]`. The result has shape (tokens, longest).
    Its [i, n - 1] is the column of the n-gram that starts at token i, or -1 if that n-gram is not
    in the vocabulary or would run past the end of its text.
    """
    columns, wanted = np.empty((len(ids), longest), np.int32), np.empty(len(ids), np.int64)
    buckets = np.zeros(len(ids) + FAR_AHEAD, np.uint32)
    for i in range(len(ids)):
        wanted[i] = ids[i]
        columns[i, 0] = singles[np.uint32(ids[i])] if ids[i] >= 0 else -1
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
            columns[i, n], wanted[i] = terms[position], len(singles) + np.int64(position)
    return columns


@kernel
def locate(
    grams: np.ndarray, ids: np.ndarray, singles: np.ndarray, keys: np.ndarray, terms: np.ndarray
) -> np.ndarray:
    """Look up another vocabulary's n-grams, and return each one's column in this table, or -1.

    `grams` has the other vocabulary's token ids, shape (n_terms, longest), padded with -1. `ids`
    maps those token ids to this table's token ids, with -1 for a token that this table lacks.
    """
    columns, n_buckets = np.empty(len(grams), np.int32), len(keys) // 8
    for row in range(len(grams)):
        later = min(row + AHEAD, len(grams) - 1)
        key = _key(ids[grams[later, 0]], ids[grams[later, 1 % grams.shape[1]]])
        prefetch(keys, 8 * _first_bucket(key, n_buckets))
        prefix = np.int64(ids[grams[row, 0]])
        columns[row] = singles[prefix] if prefix >= 0 else -1
        for n in range(1, grams.shape[1]):
            if grams[row, n] >= 0:
                key = _key(prefix, ids[grams[row, n]])
                position = _position(keys, terms, _first_bucket(key, n_buckets), key)
                columns[row], prefix = terms[position], len(singles) + np.int64(position)
    return columns
