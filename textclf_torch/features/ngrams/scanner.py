"""Find tokens in UTF-8 text with a small state machine that does one table look-up per character.

Every character has a class. LETTER includes digits, MARK is a combining mark, JOINER is the
zero-width joiner, and FLAG is half of a flag emoji. SINGLE is a character that is a token by
itself, such as punctuation or a Chinese character. As regular expressions, the three scanners'
tokens are:

    unicode     (LETTER | MARK | JOINER)+
                | (FLAG FLAG? | EMOJI | SINGLE) (MARK | JOINER EMOJI?)*
    sklearn     two or more of Python's word characters
    whitespace  one or more characters that `str.split` keeps
"""

import re
import threading
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.copies import UNSPACED_SCRIPTS
from textclf_torch._kernels.intrinsics import load
from textclf_torch._kernels.threads import kernel
from textclf_torch.features.ngrams.lexicon import Lexicon, Strings

SPACE, LETTER, MARK, JOINER, SINGLE, EMOJI, FLAG = range(7)
# A "move" is one byte: the next state, plus the flag OPEN if a token starts at this character, and
# CLOSE if a token ends before it. A class's moves from all six states are packed into one int64.
# The states are multiples of 8, so `moves[class] >> state` puts the right move in the lowest byte.
OUTSIDE, IN_WORD, IN_SYMBOL, JOINED, HALF_FLAG, ONE_LETTER = range(0, 48, 8)
OPEN, CLOSE = 64, 128

# A later line overrides an earlier one, and a character that matches none of them is SINGLE.
_UNICODE_CLASSES = (
    (LETTER, rf"[[\p{{L}}\p{{N}}_]--[{UNSPACED_SCRIPTS}\u30fc]]+"),
    (EMOJI, r"[\p{Extended_Pictographic}--\p{L}]+"),
    (FLAG, r"\p{Regional_Indicator}+"),
    (SPACE, r"[\p{Z}\p{Cc}\p{Cf}]+"),
    (MARK, r"[\p{M}\p{Emoji_Modifier}\u200c\U000e0020-\U000e007f]+"),
    (JOINER, r"\u200d"),
)
# Unicode assigns only private-use characters outside these ranges.
ASSIGNED = ((0, 0x34000), (0xE0000, 0xE1000))
_BUILDING = threading.Lock()


class Tokens(NamedTuple):
    """The tokens of several texts. Text i has the `strings` from `bounds[i]` to `bounds[i + 1]`."""

    strings: Strings
    bounds: np.ndarray


def scan(texts: Lexicon, scanner: str) -> Tokens:
    """Split normalised texts into tokens with the scanner "unicode", "sklearn" or "whitespace"."""
    starts, ends, bounds = _scan(texts.data, texts.offsets, *_tables(scanner))
    return Tokens(Strings(texts.data, starts, ends), bounds)


def character_classes(scanner: str) -> np.ndarray:
    """Return a table from each code point to its class in this scanner, such as LETTER or SPACE."""
    return _tables(scanner)[0]


def _tables(scanner: str) -> tuple[np.ndarray, np.ndarray]:
    with _BUILDING:  # Every thread asks at once, and only one needs to build them.
        return _build_tables(scanner)


@cache
def _build_tables(scanner: str) -> tuple[np.ndarray, np.ndarray]:
    """Build a scanner's two tables: each code point's class, and each class's packed moves.

    A class's int64 has one byte for each current state, which holds the result of `_move`.
    """
    moves = np.zeros(7, np.int64)
    for state in range(0, 48, 8):
        for kind in range(7):
            moves[kind] |= _move(state, kind, two_letters=scanner == "sklearn") << state
    if scanner == "sklearn":
        return _classes(SPACE, [(LETTER, re.compile(r"\w+").finditer)]), moves
    if scanner == "whitespace":
        return _classes(LETTER, [(SPACE, re.compile(r"\s+").finditer)]), moves
    import regex

    # By default, regex gives up the GIL for every match, which is slow beside a busy thread.
    find = partial(regex.finditer, flags=regex.V1, concurrent=False)
    patterns = [(kind, partial(find, pattern)) for kind, pattern in _UNICODE_CLASSES]
    return _classes(SINGLE, patterns), moves


def _classes(default: int, patterns: list[tuple[int, Any]]) -> np.ndarray:
    classes = np.full(0x110000, default, np.uint8)
    for first, last in ASSIGNED:
        characters = np.arange(first, last, dtype="<u4").tobytes()
        alphabet = characters.decode("utf-32-le", "surrogatepass")
        for kind, find_runs in patterns:
            for run in find_runs(alphabet):
                classes[first + run.start() : first + run.end()] = kind
    return classes


def _move(state: int, kind: int, two_letters: bool) -> int:
    """Return the state after a character of class `kind`, ORed with OPEN and CLOSE if they apply.

    OPEN means that a token starts at this character, and CLOSE that a token ends before it. With
    `two_letters`, a word of one letter is not a token, as in scikit-learn.
    """
    if state in (IN_WORD, ONE_LETTER) and kind in (LETTER, MARK, JOINER):
        return IN_WORD
    if state in (IN_SYMBOL, JOINED, HALF_FLAG):
        if kind == JOINER:
            return JOINED
        if kind == MARK or (state, kind) in ((JOINED, EMOJI), (HALF_FLAG, FLAG)):
            return IN_SYMBOL
    close = 0 if state in (OUTSIDE, ONE_LETTER) else CLOSE
    if kind == SPACE:
        return close | OUTSIDE
    word = ONE_LETTER if two_letters else IN_WORD
    return close | OPEN | {SINGLE: IN_SYMBOL, EMOJI: IN_SYMBOL, FLAG: HALF_FLAG}.get(kind, word)


@kernel
def _scan(
    data: np.ndarray, offsets: np.ndarray, classes: np.ndarray, moves: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run the state machine over the UTF-8 texts `data[offsets[i]:offsets[i + 1]]`.

    Returns each token's start and end in `data`, and `bounds`: text i has the tokens from
    `bounds[i]` to `bounds[i + 1]`. `classes` and `moves` are the tables from `_tables`.
    """
    # Unsigned indices skip numba's check for negative ones.
    starts, ends = np.empty(len(data), np.int64), np.empty(len(data), np.int64)
    bounds, ascii_moves = np.empty(len(offsets), np.int64), moves[classes[:0x80]]

    def step(move: int, position: int, count: int, start: int) -> tuple[int, int, int]:
        # To avoid a branch, every character writes a token's edges, and only CLOSE keeps them.
        starts[np.uint64(count)], ends[np.uint64(count)] = start, position
        return move & (OPEN - 1), count + (move >> 7 & 1), position if move & OPEN else start

    bounds[0] = count = start = 0
    for text in range(len(offsets) - 1):
        position, end, state = offsets[text], offsets[text + 1], OUTSIDE
        while position < end:
            if position + 8 <= end and load(data, position) & ~0x7F7F7F7F7F7F7F7F == 0:
                for i in range(8):
                    move = ascii_moves[data[np.uint64(position + i)]] >> state
                    state, count, start = step(move, position + i, count, start)
                position += 8
                continue
            point, size = data[np.uint64(position)], 1
            if point >= 0x80:
                size = 2 + (point >= 0xE0) + (point >= 0xF0)
                point = np.int64(point) & (0x7F >> size)
                for i in range(1, size):
                    point = (point << 6) | (data[position + i] & 0x3F)
            move = moves[classes[np.uint64(point)]] >> state
            state, count, start = step(move, position, count, start)
            position += size
        starts[count], ends[count] = start, end
        count += moves[SPACE] >> state + 7 & 1
        bounds[text + 1] = count
    return starts[:count], ends[:count], bounds
