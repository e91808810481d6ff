"""Identify a run's test rows by their source files, and read their texts again."""

import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from textclf_torch._core.copies import text_hash
from textclf_torch.data import SAMPLE_PATH, iter_texts
from textclf_torch.data.sources import STDIN, find_files
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.dataset import BATCH_ROWS
from textclf_torch.runs.run_folder import MODEL, config_of
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.run_config import RunConfig

# Above this size, reading the files again would take longer than the comparison itself.
_MAX_BYTES = 200_000_000


def source_id(config: RunConfig, positions: int) -> str | None:
    """Identify test rows by checksums of their files and positions, whichever columns were read."""
    total = 0
    with suppress(InputError, OSError):
        for file in (files := _files(config.data)):
            with file.open("rb") as stream:
                for piece in iter(partial(stream.read, 1 << 20), b""):
                    total = zlib.crc32(piece, total)
        if files:
            return f"{zlib.crc32(ascii(config.reading.sheet).encode(), total):08x}{positions:08x}"
    return None


def texts_by_hash(run: Path, hashes: set[str]) -> dict[str, str]:
    """Return texts by hash. A run stores no texts, so only those still in its files are found."""
    by_hash: dict[str, str] = {}
    if (config := config_of(run, "train" if (run / MODEL).is_dir() else "evaluate")) is None:
        return by_hash
    with suppress(InputError, OSError), collecting_warnings(shown=False):
        files = _files(config.data)
        if hashes and 0 < sum(file.stat().st_size for file in files) <= _MAX_BYTES:
            for texts, _ in iter_texts(files, config.reading, batch_size=BATCH_ROWS):
                by_hash |= {key: text for text in texts if (key := text_hash(text)) in hashes}
                if len(by_hash) == len(hashes):
                    break
    return by_hash


def _files(data: DataSettings) -> list[Path]:
    """Return the test rows' files, or [] if any is a folder or can be read only once."""
    if data.newsgroups:
        return []
    files = find_files(data.test or data.train or SAMPLE_PATH)
    return files if all(file != STDIN and file.is_file() for file in files) else []
