"""Find the texts that are near-copies of each other, in time that is linear in their length.

A text is first cleaned of what varies between copies: a leading "RT", links, @handles, digits and
punctuation. There are two exceptions. If most of a text's words are letters followed by digits,
such as "w17", the words keep their digits. If cleaning would leave fewer than three words, the text
is not cleaned.

Two cleaned texts are near-copies if the Jaccard similarity of their sets of words and word bigrams
reaches a threshold. MinHash with banding (locality-sensitive hashing) proposes the pairs to
compare, so a pair whose similarity is just at the threshold is occasionally missed.
"""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from textclf_torch._core.copies import TURKISH_I, UNSPACED_SCRIPTS, fold_spelling, replace_all
from textclf_torch._kernels.character_map import CharacterMap
from textclf_torch._kernels.intrinsics import load
from textclf_torch._kernels.packed_texts import PackedTexts, Texts
from textclf_torch._kernels.threads import balanced_slices, kernel, map_threads, text_chunks

# The number of hashes in a band is chosen so that a pair just at the threshold matches in that band
# with probability `_BAND_CHANCE`. About 1 such pair in 1,000 matches in none of the 24 bands.
_BANDS = 24
_BAND_CHANCE = 0.25
_MAX_HASHES = 16
_FEWEST_WORDS = 3
# The kinds of character. In scripts that have no spaces, each letter is a word of its own.
_SPACE, _OTHER, _LETTER, _WHOLE_WORD = range(4)
# The ways to split a text into words: runs of letters, runs of letters and digits that have a
# letter, or runs of anything but spaces.
_LETTERS_ONLY, _WITH_DIGITS, _UNCLEANED = range(3)
# Kernels compare the first bytes of a word with these, as one little-endian number.
_RT, _WWW, _HTTP, _HTTPS = (
    int.from_bytes(start, "little") for start in (b"rt", b"www.", b"http://", b"https://")
)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class CleanedTexts(NamedTuple):
    """Texts that have been cleaned for comparison, with each word replaced by a 32-bit hash.

    Text i has the words `words[bounds[i]:bounds[i + 1]]`. `keys[i]` is a hash of that whole
    sequence, so texts that are equal after cleaning have equal keys. A text without words has the
    key 0. The hashes are the same in every process.
    """

    words: np.ndarray
    bounds: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, texts: Texts) -> "CleanedTexts":
        return cls.joined(map_threads(_clean, text_chunks(texts)))

    @classmethod
    def joined(cls, parts: "list[CleanedTexts]") -> "CleanedTexts":
        words, bounds, keys = zip(*parts, strict=True)
        ends = np.concatenate([np.diff(part) for part in bounds]).cumsum()
        return cls(np.concatenate(words), np.append(0, ends), np.concatenate(keys))

    def group_keys(self, similarity: float) -> np.ndarray:
        """Return a group key for each text, shape (n_texts,), so that near-copies have equal keys.

        `similarity` is the Jaccard threshold. Grouping is transitive: if A is a near-copy of B, and
        B of C, then all three share a key.
        """
        _, firsts, which = np.unique(self.keys, return_index=True, return_inverse=True)
        starts, ends = self.bounds[firsts], self.bounds[firsts + 1]
        left, right = _candidate_pairs(self.words, starts, ends, similarity)
        roots = _join_similar(self.words, starts, ends, left, right, similarity)
        return self.keys[firsts][roots][which]


def _clean(texts: Texts) -> CleanedTexts:
    packed = _spelling_map()(PackedTexts.of(texts))
    ascii_only = packed.data.max() < 0x80
    return CleanedTexts(*_hash_words(packed.data, packed.offsets, _kinds(bool(ascii_only))))


@cache
def _spelling_map() -> CharacterMap:
    def fold(text: str) -> str:
        return replace_all(fold_spelling(text), TURKISH_I.items())

    return CharacterMap(fold, lambda _: False)


@cache
def _kinds(ascii_only: bool) -> np.ndarray:
    """Return a table from code point to kind of character, such as `_SPACE` or `_LETTER`.

    With `ascii_only`, the table covers only ASCII, and is much quicker to build.
    """
    import regex

    kinds = np.full(0x80 if ascii_only else 0x110000, _OTHER, np.uint8)
    # Unicode has no letters above this code point.
    points = np.arange(min(len(kinds), 0x34000), dtype="<u4")
    alphabet = points.tobytes().decode("utf-32-le", "surrogatepass")
    patterns = {
        _SPACE: r"[\s\x1c-\x1f]+",
        _LETTER: r"[\p{L}\p{M}]+",
        _WHOLE_WORD: rf"[\p{{L}}&&[{UNSPACED_SCRIPTS}]]+",
    }
    for kind, pattern in patterns.items():
        for run in regex.finditer(pattern, alphabet, regex.V1, concurrent=False):
            kinds[run.start() : run.end()] = kind
    return kinds


@kernel
def _mix(value: np.uint64) -> np.uint64:
    """Scramble the bits of a 64-bit number, so that it can serve as a hash."""
    value = (value ^ (value >> np.uint64(32))) * _MULTIPLIER
    return (value ^ (value >> np.uint64(29))) * _MULTIPLIER


@partial(kernel, forceinline=True, _nrt=False)
def _noise_length(data: np.ndarray, start: int, end: int, in_word: bool) -> int:
    """Return the length in bytes of the link or @handle at `data[start]`, or 0 if there is none."""
    first, at = load(data, start), start
    if first & 0xFF == ord("@"):
        at += 1
        while at < end and (97 <= data[at] <= 122 or 48 <= data[at] <= 57 or data[at] == 95):
            at += 1
    has_scheme = first == _HTTPS or first & 0xFFFFFFFFFFFFFF == _HTTP
    if (has_scheme or (first & 0xFFFFFFFF == _WWW and not in_word)) and end - start >= 8:
        # A link ends at the first space or, in a script without spaces, at the first letter.
        while at < end and 32 < data[at] < 0x80:
            at += 1
    return at - start


@kernel
def _add_words(
    data: np.ndarray, at: int, end: int, kinds: np.ndarray, way: int, words: np.ndarray
) -> tuple[int, int]:
    """Split the text `data[at:end]` into words, and write their hashes to the start of `words`.

    `way` says what a word is: a run of letters (`_LETTERS_ONLY`), of letters and digits
    (`_WITH_DIGITS`), or of anything but spaces (`_UNCLEANED`). Returns the number of words, and how
    many of them are directly followed by a digit, as in a code such as "w17".
    """
    count = n_codes = word = 0
    has_letter, cleans = False, way != _UNCLEANED
    if cleans and end - at > 2 and load(data, at) & 0xFFFF == _RT and data[at + 2] <= 64:
        at += 2
    while at < end:
        point, size = data[np.uint64(at)], 1
        if point >= 0x80:
            size = 2 + (point >= 0xE0) + (point >= 0xF0)
            point = np.int64(point) & (0x7F >> size)
            for i in range(1, size):
                point = (point << 6) | (data[at + i] & 0x3F)
        kind, noise = np.int64(kinds[np.uint64(point)]), _noise_length(data, at, end, word != 0)
        if not cleans:
            kind = np.int64(_SPACE if kind == _SPACE else _LETTER)
        elif noise:
            kind, size = np.int64(_OTHER), noise
        is_digit = (point >= 48) & (point <= 57)
        in_word = (kind == _LETTER) | (is_digit & (way == _WITH_DIGITS))
        # To avoid a branch, always store the word so far, and advance `count` only at its end.
        words[np.uint64(count)] = word
        count += has_letter & ~in_word
        n_codes += has_letter & is_digit
        has_letter = (has_letter & in_word) | (kind == _LETTER)
        word = ((word ^ point) * 0x01000193 & 0xFFFFFFFF | 0x80000000) * in_word
        if kind == _WHOLE_WORD:
            words[count] = point
            count += 1
        at += size
    words[count] = word
    return count + has_letter, n_codes


@kernel
def _hash_words(
    data: np.ndarray, offsets: np.ndarray, kinds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Clean and hash packed texts. Return the `words`, `bounds` and `keys` of `CleanedTexts`."""
    words = np.empty(len(data), np.uint32)
    bounds, keys = np.zeros(len(offsets), np.int64), np.zeros(len(offsets) - 1, np.uint64)
    for text in range(len(keys)):
        hashes, count, n_codes = words[bounds[text] :], 0, 0
        for way in (_LETTERS_ONLY, _WITH_DIGITS, _UNCLEANED):
            if 2 * n_codes > count if way == _WITH_DIGITS else count < _FEWEST_WORDS:
                count, n_codes = _add_words(
                    data, offsets[text], offsets[text + 1], kinds, way, hashes
                )
        key = np.uint64(0)
        for i in range(count):
            key = (key ^ (key >> np.uint64(32)) ^ np.uint64(hashes[i])) * _MULTIPLIER
        bounds[text + 1], keys[text] = bounds[text] + count, key
    return words[: bounds[-1]].copy(), bounds, keys


def _candidate_pairs(
    words: np.ndarray, starts: np.ndarray, ends: np.ndarray, similarity: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of texts that are worth comparing exactly, as two arrays of text indices.

    Text i is `words[starts[i]:ends[i]]`. Texts are candidates if their MinHash keys match in some
    band. In each band, a text is paired only with the first and the previous text that have its
    key, so n copies give O(n) pairs and not O(n^2).
    """
    n_hashes = round(math.log(_BAND_CHANCE) / math.log(min(similarity, 0.99)))
    n_hashes = min(max(n_hashes, 1), _MAX_HASHES)
    texts = np.arange(len(starts), dtype=np.uint64)

    def band_keys(part: slice) -> np.ndarray:
        return _band_keys(words, starts[part], ends[part], n_hashes)

    def pairs_in(band: np.ndarray) -> np.ndarray:
        ordered = np.sort(band.astype(np.uint64) << np.uint64(32) | texts)
        keys, rows = ordered >> np.uint64(32), ordered.astype(np.uint32).astype(np.int64)
        same = keys[1:] == keys[:-1]
        later = np.flatnonzero(same) + 1
        firsts = np.maximum.accumulate(np.where(same, 0, np.arange(1, len(rows))))[later - 1]
        return (rows[np.stack([later - 1, firsts])] << 32 | rows[later]).ravel()

    # A short text takes about as long as one of 300 words, since it needs more rounds of hashing.
    bands = np.hstack(map_threads(band_keys, balanced_slices(ends - starts + 300)))
    pairs = np.unique(np.concatenate(list(map(pairs_in, bands))))
    return pairs >> 32, pairs & 0xFFFFFFFF


@kernel
def _terms(words: np.ndarray) -> np.ndarray:
    """Return a 64-bit code for each word and each bigram of one text, from its words' hashes."""
    terms = np.empty(max(2 * len(words) - 1, 0), np.uint64)
    for i in range(len(words)):
        terms[i] = words[i]
    for i in range(len(words) - 1):
        terms[len(words) + i] = np.uint64(words[i]) << np.uint64(32) | np.uint64(words[i + 1])
    return terms


@kernel
def _band_keys(
    words: np.ndarray, starts: np.ndarray, ends: np.ndarray, n_hashes: int
) -> np.ndarray:
    """Return each text's MinHash key in each band, as uint32 of shape (bands, texts).

    A text's MinHash signature is an array of `_BANDS * n_hashes` bins, and a band's key is a hash
    of its `n_hashes` bins. In one round, each word and bigram is hashed to one bin, and a bin that
    was empty keeps the lowest hash that it receives. Rounds repeat with new hashes until no bin is
    empty. As in classic MinHash, two texts agree in a bin with a probability that equals their
    Jaccard similarity, but a long text needs only one or two hashes for each term.
    """
    keys = np.zeros((_BANDS, len(starts)), np.uint32)
    bins, empty = np.empty(_BANDS * n_hashes, np.uint64), np.uint64(2**64 - 1)
    half, low_half = np.uint64(32), np.uint64(0xFFFFFFFF)
    for text in range(len(starts)):
        terms, turn = _terms(words[starts[text] : ends[text]]), np.uint64(0)
        bins[:] = empty
        n_empty = len(bins) if len(terms) else 0
        while n_empty:
            for i in range(len(terms)):
                terms[i] = hashed = _mix(terms[i])
                place = ((hashed >> half) * np.uint64(len(bins))) >> half
                n_empty -= bins[place] == empty
                bins[place] = min(bins[place], turn << half | hashed & low_half)
            turn += np.uint64(1)
        for band in range(_BANDS):
            key = np.uint64(0)
            for place in range(band * n_hashes, (band + 1) * n_hashes):
                key = (key + bins[place]) * _MULTIPLIER
            keys[band, text] = key >> half
    return keys


@kernel
def _jaccard(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Jaccard similarity of two texts' sets of words and bigrams.

    Each argument is the array of one text's word hashes.
    """
    # This is a hash table of the terms. A term's mark has one bit for each text that has it.
    size = 4
    while size < 4 * (len(first) + len(second)):
        size *= 2
    table, marks = np.empty(size, np.uint64), np.zeros(size, np.uint8)
    either = both = 0
    for bit, words in ((1, first), (2, second)):
        for term in _terms(words):
            place = np.int64(_mix(term) >> np.uint64(32)) & (size - 1)
            while marks[place] and table[place] != term:
                place = (place + 1) & (size - 1)
            either += marks[place] == 0
            both += marks[place] == 1 and bit == 2
            table[place], marks[place] = term, marks[place] | bit
    return both / max(either, 1)


@kernel
def _root(parents: np.ndarray, text: int) -> int:
    """Return the root of a text's group in the union-find forest `parents`, shortening its path."""
    while parents[text] != text:
        parents[text] = parents[parents[text]]
        text = parents[text]
    return text


@kernel
def _join_similar(
    words: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    similarity: float,
) -> np.ndarray:
    """Group the texts by union-find, and return for each text the lowest index in its group.

    The candidate pair (`left[i]`, `right[i]`) is joined if its Jaccard similarity is at least
    `similarity`. Text i has the word hashes `words[starts[i]:ends[i]]`.
    """
    parents = np.arange(len(starts))
    for pair in range(len(left)):
        a, b = left[pair], right[pair]
        root_a, root_b = _root(parents, a), _root(parents, b)
        if root_a == root_b:
            continue
        if _jaccard(words[starts[a] : ends[a]], words[starts[b] : ends[b]]) >= similarity:
            parents[max(root_a, root_b)] = min(root_a, root_b)
    for text in range(len(parents)):
        parents[text] = parents[parents[text]]
    return parents
