"""Cache vectors on disk. SQLite keeps the file intact if a run is killed or two run at once."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial

from textclf_torch._core.cache_folder import cache_folder
from textclf_torch._core.formatting import warn
from textclf_torch.errors import InputError

DEFAULT_MEGABYTES = 2000
_WAIT_SECONDS = 60
_KEYS_PER_QUERY = 500
_USED_BYTES = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()
"""


class VectorCache:
    """A key-value store in TEXTCLF_CACHE. Above TEXTCLF_CACHE_MEGABYTES it evicts the oldest."""

    def __init__(self, enabled: bool = True) -> None:
        megabytes = os.environ.get("TEXTCLF_CACHE_MEGABYTES") or str(DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise InputError(f"TEXTCLF_CACHE_MEGABYTES is {megabytes}. Give a whole number.")
        self.limit = int(megabytes) * 1_000_000 if enabled else 0
        try:
            self.file = cache_folder() / "vectors.sqlite"
        except RuntimeError:
            if self.limit:
                warn("Vectors are not cached, since there is no home folder. Set TEXTCLF_CACHE.")
            self.limit = 0

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        if self.limit and os.path.isfile(self.file):
            # Mode rw can roll back a killed writer's changes, and falls back to read-only.
            connect = partial(sqlite3.connect, f"{self.file.absolute().as_uri()}?mode=rw", uri=True)
            with self._warn_on_error(), closing(connect(timeout=_WAIT_SECONDS)) as database:
                # Another run may have created the file but not yet its table.
                if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    return found
                for start in range(0, len(keys), _KEYS_PER_QUERY):
                    batch = keys[start : start + _KEYS_PER_QUERY]
                    marks = ",".join("?" * len(batch))
                    query = f"SELECT key, value FROM vectors WHERE key IN ({marks})"
                    found.update(database.execute(query, batch))
        return found

    def write(self, entries: Mapping[bytes, bytes]) -> None:
        if not self.limit:
            return
        with self._warn_on_error(), closing(self._connect()) as database, database:
            database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", entries.items())
            while (over := database.execute(_USED_BYTES).fetchone()[0] - self.limit) > 0:
                oldest = "SELECT rowid FROM vectors ORDER BY rowid LIMIT ?"
                delete = f"DELETE FROM vectors WHERE rowid IN ({oldest})"
                if not database.execute(delete, [over // 16_000 + 1]).rowcount:
                    break

    def _connect(self) -> sqlite3.Connection:
        self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(self.file, _WAIT_SECONDS)
        # A large page holds several vectors, and vacuuming shrinks the file after evictions.
        database.executescript("""
            PRAGMA page_size = 32768;
            PRAGMA auto_vacuum = FULL;
            CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, value BLOB);
        """)
        return database

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        """A cache only saves time, so if it is full or damaged the run goes on without it."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self.limit = 0
            warn(
                f"The cache {self.file} is not used: {error}. Delete it, or name another folder "
                "in TEXTCLF_CACHE."
            )
