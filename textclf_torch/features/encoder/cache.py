"""Vectors on disk. SQLite keeps the file whole through a kill, and through two runs at once."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from textclf_torch._core.formatting import warn
from textclf_torch.errors import InputError

DEFAULT_MEGABYTES = 2000
_WAIT_SECONDS = 60
_KEYS_A_QUERY = 500
_USED_BYTES = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()
"""


class VectorCache:
    """Bytes by key, in TEXTCLF_CACHE. Past TEXTCLF_CACHE_MEGABYTES the oldest entries go."""

    def __init__(self, enabled: bool = True) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "textclf_torch")
        self.file = Path(os.environ.get("TEXTCLF_CACHE") or home, "vectors.sqlite").expanduser()
        megabytes = os.environ.get("TEXTCLF_CACHE_MEGABYTES") or str(DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise InputError(f"TEXTCLF_CACHE_MEGABYTES is {megabytes}. Give a whole number.")
        self.limit = int(megabytes) * 1_000_000 if enabled else 0

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        if self.limit and os.path.isfile(self.file):
            # This mode falls back to reading alone, and can undo what a killed writer left.
            reading = partial(sqlite3.connect, f"{self.file.absolute().as_uri()}?mode=rw", uri=True)
            with self._warning_of_faults(), closing(reading(timeout=_WAIT_SECONDS)) as database:
                # Another run may have made the file, and not yet its table.
                if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    return found
                for start in range(0, len(keys), _KEYS_A_QUERY):
                    some = keys[start : start + _KEYS_A_QUERY]
                    marks = ",".join("?" * len(some))
                    query = f"SELECT key, value FROM vectors WHERE key IN ({marks})"
                    found.update(database.execute(query, some))
        return found

    def write(self, entries: Mapping[bytes, bytes]) -> None:
        if not self.limit:
            return
        with self._warning_of_faults(), closing(self._connect()) as database, database:
            database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", entries.items())
            while (over := database.execute(_USED_BYTES).fetchone()[0] - self.limit) > 0:
                oldest = "SELECT rowid FROM vectors ORDER BY rowid LIMIT ?"
                delete = f"DELETE FROM vectors WHERE rowid IN ({oldest})"
                if not database.execute(delete, [over // 16_000 + 1]).rowcount:
                    break

    def _connect(self) -> sqlite3.Connection:
        self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(self.file, _WAIT_SECONDS)
        # So that the file shrinks when entries go, and holds several vectors to a page.
        database.executescript("""
            PRAGMA page_size = 32768;
            PRAGMA auto_vacuum = FULL;
            CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, value BLOB);
        """)
        return database

    @contextmanager
    def _warning_of_faults(self) -> Iterator[None]:
        """A cache only saves time, so a run goes on without one that is full or damaged."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self.limit = 0
            warn(
                f"The cache {self.file} is not used: {error}. Delete it, or name another folder "
                "in TEXTCLF_CACHE."
            )
