"""A hash table from strings to integer ids, which works on UTF-8 bytes and not on Python strings.

Each string has a 64-bit key. A string of up to seven bytes is packed into its key, which is then
non-negative and unique. A longer string's key is a negative hash, so its bytes are compared too.
Two different strings therefore never share an id.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from textclf_torch._kernels.intrinsics import AHEAD, FAR_AHEAD, load, prefetch
from textclf_torch._kernels.packed_texts import PADDING as PADDING
from textclf_torch._kernels.packed_texts import PackedTexts
from textclf_torch._kernels.threads import kernel


class Strings(NamedTuple):
    """Strings as ranges of one buffer of UTF-8 bytes: string i is `data[starts[i]:ends[i]]`."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def take(self, rows: np.ndarray) -> "Strings":
        return Strings(self.data, self.starts[rows], self.ends[rows])

    def to_bytes(self) -> list[bytes]:
        view = self.data.data
        edges = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [view[start:end].tobytes() for start, end in edges]

    def decode(self) -> list[str]:
        return [string.decode("utf-8", "surrogatepass") for string in self.to_bytes()]


def encode(strings: Iterable[str]) -> "Lexicon":
    """Encode Python strings as a `Lexicon`, in which each string's id is its position."""
    packed = PackedTexts.of(strings)
    return Lexicon(packed.data, packed.offsets)


class Lexicon:
    """A list of strings in one UTF-8 buffer, which can look up the id (the index) of any string.

    String i is `data[offsets[i]:offsets[i + 1]]`. The hash table is built at the first look-up, so
    the class also serves as a plain container for a batch of normalised texts.
    """

    def __init__(self, data: np.ndarray, offsets: np.ndarray) -> None:
        self.data = data
        self.offsets = offsets
        self.strings = Strings(data, offsets[:-1], offsets[1:])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Lexicon, (self.data, self.offsets)

    @cached_property
    def _table(self) -> np.ndarray:
        return _build_table(_keys(*self.strings), 2 * len(self))

    def find(self, strings: Strings) -> np.ndarray:
        """Return each string's id, or -1 for a string that is not in the lexicon."""
        keys = _keys(*strings)
        ids = _find_keys(keys, self._table)
        if not _all_equal(keys, *strings, self.data, self.offsets, ids):
            _probe(keys, *strings, self._table, *self.strings, ids, -1)
        return ids

    def locate(self, other: Self) -> np.ndarray:
        """Return, for each string of `other`, its id in this lexicon, or -1."""
        return self.find(other.strings)

    def subset(self, columns: np.ndarray) -> "Lexicon":
        return pack(self.strings.take(columns))

    def names(self, columns: np.ndarray) -> list[str]:
        return self.strings.take(columns).decode()

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a saved model stores for this lexicon."""
        return {"utf8": self.data[:-PADDING], "offsets": self.offsets}


def pack(strings: Strings, margin: int = 0) -> Lexicon:
    """Copy the strings into a new `Lexicon`, with `margin` spaces on both sides of each."""
    return Lexicon(*_pack(*strings, margin))


def distinct(strings: Strings) -> tuple[Strings, np.ndarray]:
    """Return the distinct strings in order of appearance, and each string's id among them."""
    data, starts, ends = strings
    keys, ids = _keys(*strings), np.empty(len(starts), np.int32)
    firsts, lasts = np.empty_like(starts), np.empty_like(ends)
    done = count = 0
    while done < len(starts):
        room = min(8 * count, 2 * (count + len(starts) - done)) or len(starts) // 4
        table = _build_table(_keys(data, firsts[:count], lasts[:count]), room)
        rest = keys[done:], data, starts[done:], ends[done:]
        step, count = _probe(*rest, table, data, firsts, lasts, ids[done:], count)
        done += step
    return Strings(data, firsts[:count], lasts[:count]), ids


def merge(parts: Sequence[Lexicon]) -> tuple[Lexicon, list[np.ndarray]]:
    """Merge lexicons into one without duplicates, sorted by code point.

    Also returns, for each part, an array that maps its ids to the ids in the merged lexicon.
    """
    data = np.concatenate([part.data[:-PADDING] for part in parts] + [np.zeros(PADDING, np.uint8)])
    offsets = np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]))
    union, ids = distinct(Lexicon(data, offsets).strings)
    order = _sorted_order(union)
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    cuts = np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64)
    return pack(union.take(order)), np.split(rank[ids], cuts)


def _sorted_order(strings: Strings) -> np.ndarray:
    """Return the indices that sort the strings by their bytes, as `argsort` would.

    NumPy sorts by the first eight bytes, read as one number, and Python sorts only the ties.
    """
    words = np.ndarray(len(strings.data) - 7, ">u8", strings.data.data, strides=(1,))
    excess = (8 * np.maximum(8 - (strings.ends - strings.starts), 0)).astype(np.uint64)
    prefixes = words[strings.starts] >> excess << excess
    order = np.argsort(prefixes)
    same = np.diff(prefixes[order]) == 0
    tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
    whole = strings.take(order[tied]).to_bytes()
    order[tied] = order[tied][sorted(range(len(whole)), key=whole.__getitem__)]
    return order


@kernel
def _mix(value: int) -> np.int64:
    """Scramble the bits of a 64-bit number. Saved hashed models rely on this exact formula."""
    product = np.uint64(value) * np.uint64(0x9E3779B97F4A7C15)
    return np.int64(product ^ (product >> np.uint64(32)))


@kernel
def _keys(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the int64 key of each string `data[starts[i]:ends[i]]`.

    A string of up to seven bytes is packed into a non-negative key, and a longer one is hashed to a
    negative key. Saved hashed models depend on these keys, so they must never change.
    """
    keys = np.empty(len(starts), np.int64)
    for i in range(len(starts)):
        key = size = ends[i] - starts[i]
        if size < 8:
            keys[i] = (load(data, starts[i]) & ((1 << 8 * size) - 1)) | (size << 56)
            continue
        for position in range(starts[i], ends[i] - 8, 8):
            key = _mix(key ^ load(data, position))
        keys[i] = _mix(key ^ load(data, ends[i] - 8)) | (-1 << 63)
    return keys


@kernel
def string_hashes(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return a well-mixed 64-bit hash of each string, the same in every process."""
    hashes = _keys(data, starts, ends)
    for i in range(len(hashes)):
        hashes[i] = _mix(_mix(hashes[i]))
    return hashes.view(np.uint64)


@kernel
def _first_slot(key: int, mask: int) -> int:
    """Return the slot at which the search for a key starts, in a hash table of `mask + 1` slots."""
    return (_mix(key ^ (key >> 29)) >> 24) & mask


@kernel
def _equal(data: np.ndarray, start: int, end: int, other: np.ndarray, at: int, stop: int) -> bool:
    """Tell whether `data[start:end]` equals `other[at:stop]`. Both must have at least 8 bytes."""
    if end - start != stop - at:
        return False
    difference = load(data, end - 8) ^ load(other, stop - 8)
    while start < end - 8:
        difference |= load(data, start) ^ load(other, at)
        start += 8
        at += 8
    return difference == 0


def _build_table(keys: np.ndarray, room: int) -> np.ndarray:
    """Return a hash table with linear probing that maps `keys[i]` to the id i.

    It has more than `room` slots, each a row of (key, id). A free slot has the id -1.
    """
    # NumPy allocates the table because it asks for huge pages, and numba does not.
    return _fill_table(keys, np.full((max(256, 1 << room.bit_length()), 2), -1, np.int64))


@kernel
def _fill_table(keys: np.ndarray, table: np.ndarray) -> np.ndarray:
    size = len(table)
    for i in range(len(keys)):
        prefetch(table, 2 * _first_slot(keys[min(i + AHEAD, len(keys) - 1)], size - 1))
        slot = _first_slot(keys[i], size - 1)
        while table[slot, 1] >= 0:
            slot = (slot + 1) & (size - 1)
        table[slot, 0], table[slot, 1] = keys[i], i
    return table


@kernel
def _find_keys(keys: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Look up each key in the hash table, and return its id, or -1. Only keys are compared.

    All keys are probed together: each round reads one slot for every key that is still unresolved.
    The inner loop then has no `if` to mispredict, so the CPU can overlap many cache misses.
    """
    ids, mask, n_pending = np.empty(len(keys), np.int32), len(table) - 1, len(keys)
    pending, slots = np.empty(len(keys), np.uint32), np.empty(len(keys), np.uint32)
    for i in range(len(keys)):
        pending[i], slots[i] = i, _first_slot(keys[i], mask)
    while n_pending:
        n_tried, n_pending = n_pending, 0
        for j in range(n_tried):
            prefetch(table, 2 * slots[np.uint64(min(j + FAR_AHEAD, n_tried - 1))])
            i, slot = pending[j], slots[j]
            ids[i] = stored_id = table[slot, 1]
            pending[np.uint64(n_pending)], slots[np.uint64(n_pending)] = i, (slot + 1) & mask
            n_pending += (stored_id >= 0) & (table[slot, 0] != keys[i])
    return ids


@kernel
def _all_equal(
    keys: np.ndarray,
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    known: np.ndarray,
    offsets: np.ndarray,
    ids: np.ndarray,
) -> bool:
    """Verify the `ids` that `_find_keys` returned, and return False if any is a hash collision.

    Each long string `data[starts[i]:ends[i]]` is compared with the lexicon's string `ids[i]`.
    `known` and `offsets` are the lexicon's bytes and offsets.
    """
    hashed, count, equal = np.empty(len(keys), np.uint32), 0, True
    for i in range(len(keys)):
        hashed[np.uint64(count)] = i
        count += (keys[i] < 0) & (ids[i] >= 0)
    for j in range(count):
        prefetch(offsets, ids[hashed[min(j + 2 * AHEAD, count - 1)]])
        prefetch(known, offsets[ids[hashed[min(j + AHEAD, count - 1)]]])
        at, match = hashed[j], np.uint32(ids[hashed[j]])
        equal &= _equal(data, starts[at], ends[at], known, offsets[match], offsets[match + 1])
    return equal


@kernel
def _probe(
    keys: np.ndarray,
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    table: np.ndarray,
    known: np.ndarray,
    known_starts: np.ndarray,
    known_ends: np.ndarray,
    ids: np.ndarray,
    count: int,
) -> tuple[int, int]:
    """Look up each string `data[starts[i]:ends[i]]` in the table, and write its id to `ids[i]`.

    The table's string j is `known[known_starts[j]:known_ends[j]]`. If `count` is -1, an unknown
    string gets the id -1. Otherwise `count` is the number of strings in the table, `known` must be
    `data`, and unknown strings are added. Adding stops once the table is half full, so that the
    caller can build a larger table and continue.

    Returns the number of ids written, and the new `count`.
    """
    mask = len(table) - 1
    for i in range(len(starts)):
        prefetch(table, 2 * _first_slot(keys[min(i + AHEAD, len(keys) - 1)], mask))
        key, start, end = keys[i], starts[i], ends[i]
        slot = _first_slot(key, mask)
        match = table[slot, 1]
        while match >= 0:
            if table[slot, 0] == key and (
                key >= 0 or _equal(data, start, end, known, known_starts[match], known_ends[match])
            ):
                break
            slot = (slot + 1) & mask
            match = table[slot, 1]
        if match < 0 <= count:
            if 2 * count > mask:
                return i, count
            match = table[slot, 1] = count
            table[slot, 0] = key
            known_starts[count], known_ends[count] = start, end
            count += 1
        ids[i] = match
    return len(starts), count


@kernel
def _pack(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, margin: int
) -> tuple[np.ndarray, np.ndarray]:
    """Copy strings end to end with `margin` spaces around each. Return the bytes and offsets."""
    offsets = np.empty(len(starts) + 1, np.int64)
    offsets[0] = 0
    for i in range(len(starts)):
        offsets[i + 1] = offsets[i] + ends[i] - starts[i] + 2 * margin
    packed = np.empty(offsets[-1] + PADDING, np.uint8)
    packed[:] = ord(" ")
    for i in range(len(starts)):
        prefetch(data, starts[min(i + AHEAD, len(starts) - 1)])
        source, target = np.uint64(starts[i]), np.uint64(offsets[i] + margin)
        for j in range(np.uint64(ends[i] - starts[i])):
            packed[target + j] = data[source + j]
    return packed, offsets
