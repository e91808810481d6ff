"""Fold each long run of digits into one token, so that no term holds a phone or card number."""

import re

import numpy as np

from textclf_torch._kernels.threads import kernel
from textclf_torch.features.ngrams.lexicon import PADDING, Lexicon

DIGITS = 7
FOLDED = "0" * DIGITS
LONG_NUMBER = re.compile(rf"\d{{{DIGITS},}}")


def fold_numbers(texts: Lexicon) -> Lexicon:
    """Do a much faster `LONG_NUMBER.sub(FOLDED, text)` for ASCII digits. Overwrites `texts`."""
    offsets = texts.offsets.copy()
    if not _fold(texts.data, offsets):
        return texts
    texts.data[offsets[-1] :] = 0
    return Lexicon(texts.data[: offsets[-1] + PADDING], offsets)


@kernel
def _fold(data: np.ndarray, offsets: np.ndarray) -> bool:
    """Fold numbers in place and close the gaps. Return whether there was any long number."""
    # The bytes before `moved` are in place. Later ones still have to move back by `shift`.
    start = moved = shift = 0
    found = False
    for text in range(1, len(offsets)):
        end, probe = offsets[text], start + DIGITS - 1
        # A long number spans at least DIGITS bytes, so it is enough to test every DIGITS-th byte.
        while probe < end:
            if 48 <= data[probe] <= 57:
                first, last = probe, probe + 1
                while first > max(start, moved) and 48 <= data[first - 1] <= 57:
                    first -= 1
                while last < end and 48 <= data[last] <= 57:
                    last += 1
                if last - first >= DIGITS:
                    for at in range(moved, first if shift else moved):
                        data[at - shift] = data[at]
                    for at in range(first, first + DIGITS):
                        data[at - shift] = 48
                    found, moved, shift = True, last, shift + last - first - DIGITS
                probe = last
            probe += DIGITS
        start, offsets[text] = end, end - shift
    for at in range(moved, start if shift else moved):
        data[at - shift] = data[at]
    return found
