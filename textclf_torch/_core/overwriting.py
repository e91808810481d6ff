"""The one rule for replacing an output: it must be exactly what this package wrote.

An output may hold the only copy of someone's corrections, and a corrected label looks like any
other. So each writer stores a checksum in or beside its output, where it survives a move.
"""

import zlib
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from textclf_torch.errors import InputError


def file_checksum(file: Path) -> int:
    total = 0
    with file.open("rb") as stream:
        for piece in iter(partial(stream.read, 1 << 22), b""):
            total = zlib.crc32(piece, total)
    return total


def require_replaceable(
    path: Path,
    recorded: Collection[int],
    advice: str,
    checksum: Callable[[Path], int] = file_checksum,
) -> None:
    """Refuse a file or folder unless it is absent, is empty, or has a `recorded` checksum.

    `recorded` is empty if nothing shows that this package wrote it. `advice` ends the message.
    """
    if not path.exists() or not (any(path.iterdir()) if path.is_dir() else path.stat().st_size):
        return
    if not recorded:
        raise InputError(
            f"{path} has no checksum that marks it as an earlier output, so it may be your own "
            f"work, which would be lost. {advice}"
        )
    if checksum(path) not in recorded:
        raise InputError(
            f"{path} was edited after it was written, and the edits would be lost. {advice}"
        )
