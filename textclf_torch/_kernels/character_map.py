"""Normalise many UTF-8 texts quickly, with exactly the results of a Python string function.

Most characters normalise to the same result wherever they stand. Python computes that result once
for each distinct character and stores it in a table, and a kernel rewrites the texts from the
table. A few characters, such as combining accents, are "contextual": their result depends on their
neighbours. A text that has one is decoded and passed to the Python function instead.
"""

import unicodedata
from collections.abc import Callable

import numpy as np

from textclf_torch._kernels.packed_texts import PADDING, PackedTexts
from textclf_torch._kernels.threads import kernel

# The table has one int64 entry for each code point. An entry is 0 if the character has not been
# seen yet, and `_CONTEXTUAL` if Python must handle its text. Otherwise its lowest byte is the
# length of the UTF-8 result plus 1, and its higher bytes are the result.
_CONTEXTUAL = -1
_RETURN = ord("\r")


class CharacterMap:
    """A fast version, for `PackedTexts`, of a function that normalises one string.

    `function` is allowed to apply a Unicode normal form, lowercase and replace characters. It must
    leave ASCII unchanged, except for lowercasing A to Z and replacing carriage returns.
    `is_contextual(character)` must be true if the character's result depends on its neighbours, as
    a Greek capital sigma's does. Combining characters always count as contextual, whatever
    `is_contextual` returns.
    """

    def __init__(
        self, function: Callable[[str], str], is_contextual: Callable[[str], bool]
    ) -> None:
        self._function = function
        self._is_contextual = is_contextual
        self._lowers = function("A") == "a"
        # The table is large but cheap, since the system allocates only the pages that are written.
        self._table = np.zeros(0x110000, np.int64)

    def __call__(self, texts: PackedTexts) -> PackedTexts:
        """Return the normalised texts in a new buffer, which ends with `PADDING` spare bytes."""
        source = texts.data.view()
        # Numba compiles a separate kernel for read-only arrays, such as Arrow's. Making every input
        # read-only saves compiling a second one.
        source.flags.writeable = False
        data = np.empty(texts.offsets[-1] - texts.offsets[0] + PADDING, np.uint8)
        while True:
            offsets, python_rows, unseen = _map(
                source, texts.offsets, self._table, self._lowers, data
            )
            if not len(unseen):
                break
            for point in set(unseen.tolist()):
                self._table[point] = self._entry(chr(point))
        data = data[: offsets[-1] + PADDING]
        data[-PADDING:] = 0
        if not len(python_rows):
            return PackedTexts(data, offsets)
        # The kernel left the texts with contextual characters empty. Insert Python's results.
        strings = (text for row in python_rows.tolist() for text in texts[row : row + 1])
        results = [self._function(text).encode("utf-8", "surrogatepass") for text in strings]
        between = np.split(data, offsets[python_rows])
        pieces = [piece for pair in zip(between, [*results, b""], strict=True) for piece in pair]
        added = np.zeros(len(offsets), np.int64)
        added[python_rows + 1] = list(map(len, results))
        joined = np.frombuffer(bytearray().join(pieces), np.uint8)  # type: ignore[arg-type]
        return PackedTexts(joined, offsets + added.cumsum())

    def _entry(self, character: str) -> int:
        """Return a character's table entry: its result packed into an int64, or `_CONTEXTUAL`."""
        result = self._function(character).encode("utf-8", "surrogatepass")
        # The kernel has no room for a result that is longer than its character.
        grows = len(result) > len(character.encode("utf-8", "surrogatepass"))
        if grows or joins_previous(character) or self._is_contextual(character):
            return _CONTEXTUAL
        return int.from_bytes(result, "little") << 8 | len(result) + 1


def joins_previous(character: str) -> bool:
    """Tell whether normalisation might merge or reorder a character with the previous one."""
    first = unicodedata.normalize("NFKD", character)[0]
    is_mark = unicodedata.category(first)[0] == "M" and not "\ufe00" <= first <= "\ufe0f"
    # The other letters that merge are Korean's vowels and final consonants, and a Kirat Rai vowel.
    return is_mark or "\u1160" <= first <= "\u11ff" or first == "\U00016d67"


@kernel
def _map(
    data: np.ndarray, offsets: np.ndarray, table: np.ndarray, lowers: bool, out: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rewrite the UTF-8 texts in `data` into the byte buffer `out`, using the character table.

    `lowers` says whether to lowercase A to Z. Returns three arrays: the offsets of the results in
    `out`; the indices of the texts that were left empty because they have a contextual character;
    and code points that the table lacks. If the last array is not empty, the caller must add those
    code points to the table and call again.
    """
    ends, python_rows = np.empty(len(offsets), np.int64), np.empty(len(offsets), np.int64)
    unseen = np.empty(1 << 14, np.int64)
    ends[0] = at = n_python_rows = n_unseen = 0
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
                python_rows[n_python_rows], written = row, 0
                n_python_rows += 1
                break
            elif n_unseen < len(unseen):
                unseen[n_unseen] = point
                n_unseen += 1
        at += written
        ends[row + 1] = at
    return ends, python_rows[:n_python_rows], unseen[:n_unseen]
