"""Apply a normalising function to packed texts, with exactly the results that Python gives.

Most characters have the same result wherever they stand. Python computes that once for each
character, and a kernel copies it from a table. Only a text with a character that depends on its
neighbours, such as a combining accent, becomes a Python string.
"""

import unicodedata
from collections.abc import Callable

import numpy as np

from textclf_torch._kernels.packed_texts import PADDING, PackedTexts
from textclf_torch._kernels.threads import kernel

# An entry of the table is 0 for a character not yet seen, or else this, or else the bytes of its
# result, shifted above a byte that holds their number plus 1.
_CONTEXTUAL = -1
_RETURN = ord("\r")


class CharacterMap:
    """`function` may apply a Unicode normal form, lower the case, and replace characters.

    `is_contextual` names any characters, besides the combining ones, whose result depends on their
    neighbours. In ASCII, `function` may change only the case and carriage returns.
    """

    def __init__(
        self, function: Callable[[str], str], is_contextual: Callable[[str], bool]
    ) -> None:
        self._function, self._is_contextual = function, is_contextual
        self._lowers = function("A") == "a"
        # The system gives memory only to the pages that are used.
        self._table = np.zeros(0x110000, np.int64)

    def __call__(self, texts: PackedTexts) -> PackedTexts:
        """Return the results in a new, padded buffer."""
        source = texts.data.view()
        source.flags.writeable = False  # Arrow's buffers are read-only, and one kernel serves all.
        data = np.empty(texts.offsets[-1] - texts.offsets[0] + PADDING, np.uint8)
        while True:
            offsets, left, unseen = _map(source, texts.offsets, self._table, self._lowers, data)
            if not len(unseen):
                break
            for point in set(unseen.tolist()):
                self._table[point] = self._entry(chr(point))
        data = data[: offsets[-1] + PADDING]
        data[-PADDING:] = 0
        if not len(left):
            return PackedTexts(data, offsets)
        strings = (text for row in left.tolist() for text in texts[row : row + 1])
        results = [self._function(text).encode("utf-8", "surrogatepass") for text in strings]
        between = np.split(data, offsets[left])
        pieces = [piece for pair in zip(between, [*results, b""], strict=True) for piece in pair]
        added = np.zeros(len(offsets), np.int64)
        added[left + 1] = list(map(len, results))
        joined = np.frombuffer(bytearray().join(pieces), np.uint8)  # type: ignore[arg-type]
        return PackedTexts(joined, offsets + added.cumsum())

    def _entry(self, character: str) -> int:
        result = self._function(character).encode("utf-8", "surrogatepass")
        # The kernel has no room for a result that is longer than its character.
        grows = len(result) > len(character.encode("utf-8", "surrogatepass"))
        if grows or joins_previous(character) or self._is_contextual(character):
            return _CONTEXTUAL
        return int.from_bytes(result, "little") << 8 | len(result) + 1


def joins_previous(character: str) -> bool:
    """Tell whether a normal form might merge or swap a character with the one before it."""
    first = unicodedata.normalize("NFKD", character)[0]
    is_mark = unicodedata.category(first)[0] == "M" and not "\ufe00" <= first <= "\ufe0f"
    # These are the vowels and final consonants of Korean syllables.
    return is_mark or "\u1160" <= first <= "\u11ff"


@kernel
def _map(
    data: np.ndarray, offsets: np.ndarray, table: np.ndarray, lowers: bool, out: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the results' offsets, the rows left empty for Python, and some unseen code points."""
    ends, left = np.empty(len(offsets), np.int64), np.empty(len(offsets), np.int64)
    unseen = np.empty(1 << 14, np.int64)
    ends[0] = at = n_left = n_unseen = 0
    shift = np.uint8(32 * lowers)
    for row in range(len(offsets) - 1):
        text, target, special = data[offsets[row] : offsets[row + 1]], out[at:], np.uint8(0)
        # This loop has no branch, so it compiles to vector instructions. It is enough for ASCII.
        for i in range(len(text)):
            byte = text[i]
            target[i] = byte + shift if np.uint8(byte - 65) < 26 else byte
            special = np.uint8(special | np.uint8((byte >= 0x80) | (byte == _RETURN)))
        position = written = 0 if special else len(text)
        while position < len(text):
            point, size = text[np.uint64(position)], 1
            if point >= 0x80:
                size = 2 + (point >= 0xE0) + (point >= 0xF0)
                point = np.int64(point) & (0x7F >> size)
                for i in range(1, size):
                    point = (point << 6) | (text[np.uint64(position + i)] & 0x3F)
            position += size
            entry = table[np.uint64(point)]
            if entry & 0xFF == 2:
                target[np.uint64(written)] = entry >> 8
                written += 1
            elif entry > 0:
                for i in range(1, entry & 0xFF):
                    target[np.uint64(written)] = entry >> 8 * i
                    written += 1
            elif entry == _CONTEXTUAL:
                left[n_left], written = row, 0
                n_left += 1
                break
            elif n_unseen < len(unseen):
                unseen[n_unseen] = point
                n_unseen += 1
        at += written
        ends[row + 1] = at
    return ends, left[:n_left], unseen[:n_unseen]
