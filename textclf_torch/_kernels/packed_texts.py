"""Many texts in one UTF-8 buffer, laid out as Arrow does, so that no Python strings are needed."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

# Kernels read eight bytes at a time, so a buffer that they search ends with this many spare bytes.
PADDING = 8


class PackedTexts:
    """A sequence of texts stored end to end: text i is the bytes `data[offsets[i]:offsets[i + 1]]`.

    The bytes are valid UTF-8, except that they may encode lone surrogates, as a Python string can.
    """

    def __init__(self, data: np.ndarray, offsets: np.ndarray) -> None:
        self.data = data
        self.offsets = offsets

    @classmethod
    def of(cls, texts: "Iterable[str] | PackedTexts") -> "PackedTexts":
        """Copy strings into a new, padded buffer. Texts that are already packed are not copied."""
        if isinstance(texts, PackedTexts):
            return texts
        parts = [text.encode("utf-8", "surrogatepass") for text in texts]
        offsets = np.add.accumulate([0, *map(len, parts)])
        return cls(np.frombuffer(bytearray().join([*parts, bytes(PADDING)]), np.uint8), offsets)

    @classmethod
    def from_arrow(cls, column: Any) -> "PackedTexts | None":
        """Wrap the buffers of a PyArrow string array, reading each null as an empty text.

        Returns None if the array has no rows, is not of a text type, or is not valid UTF-8.
        """
        import pyarrow as pa

        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if str(column.type) in ("binary", "large_binary", "string_view"):
            try:
                column = column.cast(pa.large_string())
            except pa.ArrowException:
                return None
        if str(column.type) not in ("string", "large_string") or not len(column):
            return None
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            return None
        if column.null_count:
            column = column.fill_null("")
        _, offsets, data = column.buffers()
        width = np.int32 if column.type == pa.string() else np.int64
        edges = np.frombuffer(offsets, width, column.offset + len(column) + 1)[column.offset :]
        return cls(np.frombuffer(data or b"", np.uint8), edges.astype(np.int64))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> "PackedTexts":
        start, stop, _ = rows.indices(len(self))
        return PackedTexts(self.data, self.offsets[start : stop + 1])

    def __iter__(self) -> Iterator[str]:
        view = self.data.data
        for start, end in pairwise(self.offsets.tolist()):
            yield str(view[start:end], "utf-8", "surrogatepass")


Texts: TypeAlias = list[str] | PackedTexts


def sizes_of(texts: Texts) -> np.ndarray:
    """Return each text's length: in characters for a list of strings, in bytes for packed texts."""
    if isinstance(texts, PackedTexts):
        return np.diff(texts.offsets)
    return np.fromiter(map(len, texts), np.int64, len(texts))
