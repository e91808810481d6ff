"""Replace every long number with "0000000", so that no term holds a phone or card number.

A long number has seven or more digits, which spaces, dashes, dots or brackets may separate. The
replacement is called "folding". `long_numbers` is the rule as a regular expression, and
`fold_numbers` applies the same rule to UTF-8 bytes with a kernel.
"""

import re
from functools import cache

import numpy as np

from textclf_torch._kernels.intrinsics import load
from textclf_torch._kernels.packed_texts import PADDING
from textclf_torch._kernels.threads import kernel
from textclf_torch.features.ngrams.lexicon import Lexicon

DIGITS = 7
FOLDED = "0" * DIGITS
# Up to `MAX_GAP` of these may stand between two digits of one number, as in (555) 010-9999.
SEPARATORS = " ().-\u2010\u2011\u2012\u2013"
MAX_GAP = 3
_EVERY_BYTE = 0x0101010101010101


def long_number_pattern(gap: int, digit: str = r"\d") -> str:
    """Return a regular expression for a long number, with up to `gap` separators between digits."""
    separators = SEPARATORS.replace("-", r"\-")
    return f"{digit}(?:[{separators}]{{0,{gap}}}{digit}){{{DIGITS - 1},}}"


@cache
def long_numbers(gap: int) -> re.Pattern[str]:
    return re.compile(long_number_pattern(gap))


def fold_numbers(texts: Lexicon, gap: int) -> Lexicon:
    """Replace each long number of ASCII digits with "0000000", overwriting the texts' buffer.

    The result equals `long_numbers(gap).sub(FOLDED, text)` for each text, but is much faster.
    """
    offsets = texts.offsets.copy()
    if not _fold(texts.data, offsets, gap):
        return texts
    texts.data[offsets[-1] :] = 0
    return Lexicon(texts.data[: offsets[-1] + PADDING], offsets)


@kernel
def _number_at(data: np.ndarray, at: int, end: int, gap: int) -> tuple[int, int]:
    """Read the number that starts at `data[at]`, allowing up to `gap` separators between digits.

    Returns its count of digits, and the position just after its last digit.
    """
    n_digits, last, n_separators = 0, at, 0
    while at < end and n_separators <= gap:
        byte = data[at]
        if 48 <= byte <= 57:
            n_digits, last, n_separators = n_digits + 1, at + 1, 0
        elif byte == 32 or byte == 40 or byte == 41 or byte == 45 or byte == 46:
            n_separators += 1
        elif byte == 0xE2 and data[at + 1] == 0x80 and 0x90 <= data[at + 2] <= 0x93:
            n_separators, at = n_separators + 1, at + 2
        else:
            break
        at += 1
    return n_digits, last


@kernel
def _fold(data: np.ndarray, offsets: np.ndarray, gap: int) -> bool:
    """Replace each long number in the packed texts with seven zeros, in place.

    Later bytes move back to fill the space that is freed, and `offsets` is updated to match.
    Returns whether any number was replaced.
    """
    # The bytes before `moved` are in place. Later ones still have to move back by `shift`.
    position = moved = shift = 0
    any_folded = False
    for text in range(1, len(offsets)):
        end = offsets[text]
        while position < end:
            # This turns digits into bytes below 10, and tests eight bytes for those at once.
            eight = load(data, position) ^ 48 * _EVERY_BYTE
            if not (eight - 10 * _EVERY_BYTE) & ~eight & ~(0x7F * _EVERY_BYTE):
                position += 8
                continue
            while position < end and not 48 <= data[position] <= 57:
                position += 1
            n_digits, last = _number_at(data, position, end, gap)
            if n_digits >= DIGITS:
                for at in range(moved, position if shift else moved):
                    data[at - shift] = data[at]
                for at in range(position, position + DIGITS):
                    data[at - shift] = 48
                any_folded, moved, shift = True, last, shift + last - position - DIGITS
            position = last
        position, offsets[text] = end, end - shift
    for at in range(moved, position if shift else moved):
        data[at - shift] = data[at]
    return any_folded
