"""Turn texts into vectors with a pretrained encoder, caching each text's vector on disk.

PyTorch is imported only when texts are encoded, so that checking an encoder's settings is quick.
"""

from __future__ import annotations

import hashlib
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from tqdm import tqdm

from textclf_torch._core.compiling import clock
from textclf_torch._core.failures import with_cpu_fallback
from textclf_torch._core.files import cache_folder
from textclf_torch._core.formatting import warn
from textclf_torch._core.validation import format_setting
from textclf_torch._kernels.threads import in_background, map_prefetched, slices_of_size
from textclf_torch.errors import InputError
from textclf_torch.features.encoder import source
from textclf_torch.features.encoder.source import RULES, Recipe, read_recipe
from textclf_torch.settings.fit import TextSettings

if TYPE_CHECKING:
    import torch

    from textclf_torch.features.encoder.network import Network
    from textclf_torch.features.encoder.windows import Windows

Result = TypeVar("Result")

# This is part of every cache key. Raise it whenever the same settings give different vectors.
_VERSION = 2
# The characters encoded between two writes to the cache. A killed run loses at most two chunks.
_CPU_CHUNK = 200_000
_GPU_CHUNK = 4_000_000
# Encoding is timed on this many characters, and is announced if all texts take this many seconds.
_TIMED_CHARACTERS = 30_000
_BRIEF_SECONDS = 15

_DEFAULT_CACHE_MEGABYTES = 2000
_WAIT_SECONDS = 60
_KEYS_PER_QUERY = 500
_USED_BYTES = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()
"""


@dataclass(frozen=True)
class Pin:
    """The exact encoder and options that a model was trained with, which its saved file records.

    These fields and the floating-point precision together determine a text's vector. `name` is a
    Hub id or an absolute folder, and `revision` is the Hub's commit or a hash of the folder's
    files. `prefix` is put before every text. `rules` is the value that `source.RULES` had at
    training: it says which options in the encoder's config files are obeyed. Of the `max_tokens`
    that are read from a longer text, `end_tokens` come from its end.
    """

    name: str
    revision: str
    pooling: str
    prefix: str
    max_tokens: int
    rules: int = 1
    end_tokens: int = 0


@dataclass(eq=False)
class Encoder:
    """A pretrained text encoder, which is loaded on demand and encodes each distinct text once.

    If a saved model holds its own copy of the encoder's files, `copy` is (their folder, their
    expected hash). If `cached` is false, the disk cache is not used. `second_column` is the setting
    `text_pair`, under which `vectors_of` compares the vectors of two texts.
    """

    pin: Pin
    precision: str = "auto"
    device: str = "cpu"
    verbose: bool = False
    copy: tuple[Path, str] | None = None
    cached: bool = True
    second_column: str | None = None
    _folder: Path | None = field(default=None, repr=False)

    @classmethod
    def of(cls, settings: TextSettings) -> Self:
        """Find or download the encoder that the settings name. Its weights are not loaded yet."""
        assert settings.encoder is not None
        located = source.locate(settings.encoder, settings.encoder_revision)
        recipe = read_recipe(located.name, located.folder)
        pooling = settings.encoder_pooling or recipe.pooling
        if not pooling:
            raise InputError(
                f"{format_setting('encoder', settings.encoder)} pools its tokens in a way that is "
                'not supported. Choose a supported pooling, such as `encoder_pooling="mean"`.'
            )
        pin = Pin(
            name=located.name,
            revision=located.revision,
            pooling=pooling,
            prefix=recipe.prefix if settings.encoder_prefix is None else settings.encoder_prefix,
            max_tokens=settings.encoder_max_tokens,
            rules=RULES,
        )
        options = settings.encoder_precision, str(settings.device), settings.verbose
        return cls(pin, *options, second_column=settings.text_pair)

    def __getstate__(self) -> dict[str, Any]:
        # A pickle may be opened on a machine that has no GPU, and keeps its downloads elsewhere.
        return vars(self) | {"device": "cpu" if self.device == "cpu" else "auto", "_folder": None}

    @property
    def folder(self) -> Path:
        """The folder of the encoder's files: the saved model's copy, or else the pinned source."""
        if self._folder is not None:
            return self._folder
        if self.copy:
            folder, expected_digest = self.copy
            if source.digest(folder) != expected_digest:
                raise InputError(
                    f"The model's encoder in {folder} is missing or damaged, or is not the folder "
                    "that the model was trained with. Restore the encoder's original files."
                )
        else:
            folder = source.locate(self.pin.name, self.pin.revision).folder
        self._folder = folder
        return folder

    @property
    def is_sum_of_tokens(self) -> bool:
        """Whether a text's vector is a sum over its tokens, so it can be explained by word."""
        return self.pin.pooling == "mean" and not (self.recipe().dense or self.second_column)

    def vectors(self, texts: list[str]) -> np.ndarray:
        """Return the float32 vectors of one or more texts, shape (texts, layers, width).

        A text has a unit-length vector from each of one or two transformer layers. See `Network`.
        """
        return self._with_cpu_fallback(lambda: self._vectors(texts))

    def token_parts(self, text: str) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """Split a text's vector into each token's contribution. See `Network.token_parts`."""
        return self._with_cpu_fallback(
            lambda: self.network().token_parts(text, self.pin.max_tokens)
        )

    def _with_cpu_fallback(self, work: Callable[[], Result]) -> Result:
        """Call `work`. If the GPU fails under `device="auto"`, switch to the CPU and retry."""

        def on_cpu() -> Result:
            self.device = "cpu"
            return work()

        return with_cpu_fallback(work, on_cpu, allowed=self.device == "auto")

    def _vectors(self, texts: list[str]) -> np.ndarray:
        # A cache key covers all that affects the vector. That leaves out the pin's first field, its
        # name, since the revision already identifies the weights.
        _, precision = self.device_and_precision()
        settings = ascii((_VERSION, *astuple(self.pin)[1:], precision)).encode()
        salt = hashlib.sha256(settings).digest()
        keys = {
            text: hashlib.blake2b(
                text.encode(errors="surrogatepass"), digest_size=16, key=salt
            ).digest()
            for text in dict.fromkeys(texts)
        }
        cache = VectorCache(self.cached)
        entries = cache.read(list(keys.values()))
        if uncached := sorted((text for text in keys if keys[text] not in entries), key=len):
            entries |= self._encode(uncached, keys, cache)
        rows = [entries[keys[text]] for text in texts]
        # An entry's bytes are: whether the text was cut, the number of layers, and the vector.
        # Reading the start and the end was the search's own choice, so it needs no warning.
        if not self.pin.end_tokens and (n_cut := sum(row[0] for row in rows)):
            warn(
                f"The encoder read only the first {self.pin.max_tokens:,} tokens of {n_cut:,} of "
                f"{len(texts):,} texts. To read more, train with a higher `encoder_max_tokens`."
            )
        values = np.frombuffer(b"".join(memoryview(row)[2:] for row in rows), np.float32)
        return values.reshape(len(rows), rows[0][1], -1)

    def network(self) -> Network:
        """Load the transformer on this encoder's device, or reuse the one that was loaded last."""
        from textclf_torch.features.encoder.network import Network

        if not self.copy and Path(self.pin.name).is_absolute():
            # This raises InputError if the local folder's files have changed since the last use.
            source.locate(self.pin.name, self.pin.revision)
        return Network(self.folder, self.pin.revision, self.recipe(), *self.device_and_precision())

    def recipe(self) -> Recipe:
        """Return how to run the encoder. The pooling and prefix come from `pin`, not its files."""
        pin = self.pin
        recipe = read_recipe(pin.name, self.folder, pin.rules)
        return recipe._replace(pooling=pin.pooling, prefix=pin.prefix, end_tokens=pin.end_tokens)

    def device_and_precision(self) -> tuple[torch.device, str]:
        """Return the device and the precision to run with, after resolving "auto" in each."""
        from textclf_torch._core.device import resolve_device
        from textclf_torch.features.encoder.network import resolve_precision

        device = resolve_device(self.device)
        if device.type == "cpu":
            self.device = "cpu"  # A GPU that does not work is not tried again for every batch.
        return device, resolve_precision(self.precision, device)

    def _encode(
        self, texts: list[str], keys: dict[str, bytes], cache: VectorCache
    ) -> dict[bytes, bytes]:
        """Encode the texts, and write them to the cache. Return the new cache entries by key.

        `keys` has each text's cache key. While the network encodes one chunk of texts, other
        threads tokenize the next chunk and store the previous one.
        """
        network = self.network()
        entries: dict[bytes, bytes] = {}

        def store(chunk: list[str], vectors: np.ndarray, cut: list[bool]) -> None:
            # An entry has a byte for truncation, a byte for the number of layers, and the vector.
            new = {
                keys[text]: bytes([was_cut, len(vector)]) + vector.tobytes()
                for text, vector, was_cut in zip(chunk, vectors, cut, strict=True)
            }
            cache.write(new)
            entries.update(new)

        # Estimate each text's work in characters: at most 5 for each token that is read, plus 20
        # for the special tokens.
        sizes = np.array([min(len(text), 5 * self.pin.max_tokens) + 20 for text in texts])
        parts = slices_of_size(sizes, _CPU_CHUNK if network.device.type == "cpu" else _GPU_CHUNK)
        chunks = [texts[part] for part in parts]
        tokenize = partial(network.tokenizer.windows, max_tokens=self.pin.max_tokens)
        if self.verbose and network.device.type == "cpu" and sizes.sum() > 10 * _TIMED_CHARACTERS:
            _announce_time(network, tokenize, texts, sizes)
        bar = tqdm(
            desc=f"encoding {len(texts):,} texts",
            total=sizes.sum(),
            leave=False,
            disable=None if self.verbose else True,  # None shows the bar only on a terminal.
            bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
        )
        with bar, in_background(store) as start_storing:
            for part, windows in zip(parts, map_prefetched(tokenize, chunks), strict=True):
                start_storing(texts[part], network.vectors(windows), windows.cut)
                bar.update(sizes[part].sum())
        return entries


def _announce_time(
    network: Network, tokenize: Callable[[list[str]], Windows], texts: list[str], sizes: np.ndarray
) -> None:
    """Time a sample of the texts, and say how long all of them will take if that is not brief."""
    sample = np.arange(0, len(texts), int(sizes.sum()) // _TIMED_CHARACTERS)
    # The texts are sorted by length, and runs of them make batches as full as the real ones.
    sample = np.unique((sample[::8, None] + np.arange(8)).clip(max=len(texts) - 1))
    network.vectors(tokenize(texts[:1]))  # The first call loads and plans the kernels.
    started = clock()
    network.vectors(tokenize([texts[row] for row in sample]))
    seconds = (clock() - started) * sizes.sum() / sizes[sample].sum()
    if seconds >= _BRIEF_SECONDS:
        time = (
            f"{seconds / 60:.0f} minutes" if seconds >= 100 else f"{round(seconds, -1):.0f} seconds"
        )
        tqdm.write(f"Encoding {len(texts):,} texts will take about {time}.", file=sys.stderr)


class VectorCache:
    """An SQLite file of encoded vectors, in the folder that TEXTCLF_CACHE names.

    Keys and values are bytes. When the file outgrows TEXTCLF_CACHE_MEGABYTES, the oldest entries
    are evicted. SQLite keeps the file intact if a run is killed or two runs use it at once.
    """

    def __init__(self, enabled: bool = True) -> None:
        megabytes = os.environ.get("TEXTCLF_CACHE_MEGABYTES") or str(_DEFAULT_CACHE_MEGABYTES)
        if not megabytes.isdecimal():
            raise InputError(
                f'The environment variable TEXTCLF_CACHE_MEGABYTES is "{megabytes}". Set it to a '
                "whole number of megabytes, or to 0 to turn the cache off."
            )
        self.limit = int(megabytes) * 1_000_000 if enabled else 0
        try:
            self.file = cache_folder() / "vectors.sqlite"
        except RuntimeError:
            if self.limit:
                warn(
                    "The encoder's vectors are not cached, because there is no home folder. Set "
                    "the environment variable TEXTCLF_CACHE to a writable folder."
                )
            self.limit = 0

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the cached value of each key that the cache has. Other keys are left out."""
        entries: dict[bytes, bytes] = {}
        if self.limit and os.path.isfile(self.file):
            # Mode rw can roll back a killed writer's changes, and falls back to read-only.
            connect = partial(sqlite3.connect, f"{self.file.absolute().as_uri()}?mode=rw", uri=True)
            with self._warn_on_error(), closing(connect(timeout=_WAIT_SECONDS)) as database:
                # Another run may have created the file but not yet its table.
                if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    return entries
                for start in range(0, len(keys), _KEYS_PER_QUERY):
                    batch = keys[start : start + _KEYS_PER_QUERY]
                    marks = ",".join("?" * len(batch))
                    query = f"SELECT key, value FROM vectors WHERE key IN ({marks})"
                    entries.update(database.execute(query, batch))
        return entries

    def write(self, entries: Mapping[bytes, bytes]) -> None:
        if not self.limit:
            return
        with self._warn_on_error(), closing(self._connect()) as database, database:
            database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", entries.items())
            while (excess_bytes := database.execute(_USED_BYTES).fetchone()[0] - self.limit) > 0:
                oldest = "SELECT rowid FROM vectors ORDER BY rowid LIMIT ?"
                delete = f"DELETE FROM vectors WHERE rowid IN ({oldest})"
                if not database.execute(delete, [excess_bytes // 16_000 + 1]).rowcount:
                    break

    def _connect(self) -> sqlite3.Connection:
        self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(self.file, timeout=_WAIT_SECONDS)
        # A large page holds several vectors, and vacuuming shrinks the file after evictions.
        database.executescript("""
            PRAGMA page_size = 32768;
            PRAGMA auto_vacuum = FULL;
            CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, value BLOB);
        """)
        return database

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        """Turn a database or disk error into a warning, and stop using the cache.

        The cache only saves time, so a full disk or a damaged file should not end the run.
        """
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self.limit = 0
            warn(
                f"The cache of encoder vectors in {self.file} is not used: {error}. Delete that "
                "file, or set the environment variable TEXTCLF_CACHE to another folder."
            )
