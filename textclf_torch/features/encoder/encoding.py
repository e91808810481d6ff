"""`Encoder`: a pinned pretrained model that turns each distinct text into a vector once."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from tqdm import tqdm

from textclf_torch._core.formatting import warn
from textclf_torch._core.gpu_failures import with_cpu_fallback
from textclf_torch._core.validation import format_setting
from textclf_torch._kernels.threads import map_prefetched, slices_of_size
from textclf_torch.errors import InputError
from textclf_torch.features.encoder import source
from textclf_torch.features.encoder.cache import VectorCache
from textclf_torch.features.encoder.recipe import RULES, Recipe, read_recipe

if TYPE_CHECKING:
    from textclf_torch.features.encoder.network import Network

Result = TypeVar("Result")

# This is part of every cache key. Raise it whenever the same settings give different vectors.
_VERSION = 2
# The characters encoded between two writes to the cache. A killed run loses at most two chunks.
_CPU_CHUNK, _GPU_CHUNK = 200_000, 4_000_000


@dataclass(frozen=True)
class Pin:
    """Everything that determines a text's vector, except the precision. A saved model pins it."""

    name: str
    revision: str
    pooling: str
    prefix: str
    max_tokens: int
    rules: int = 1


@dataclass(eq=False)
class Encoder:
    """`copy` is (folder, digest) if a saved model has its own copy of the encoder's files.

    If `cached` is false, the cache on disk is neither read nor written.
    """

    pin: Pin
    precision: str = "auto"
    device: str = "cpu"
    verbose: bool = False
    copy: tuple[Path, str] | None = None
    cached: bool = True
    _folder: Path | None = field(default=None, repr=False)

    @classmethod
    def of(cls, settings: Any) -> Self:
        """Find or download the encoder that a `TextSettings` names."""
        found = source.locate(settings.encoder, settings.encoder_revision)
        recipe = read_recipe(found.name, found.folder)
        if not (pooling := settings.encoder_pooling or recipe.pooling):
            raise InputError(
                f"{format_setting('encoder', settings.encoder)} uses an unsupported pooling. "
                'Choose another, as with `encoder_pooling="mean"`.'
            )
        prefix = recipe.prefix if settings.encoder_prefix is None else settings.encoder_prefix
        pin = Pin(found.name, found.revision, pooling, prefix, settings.encoder_max_tokens, RULES)
        return cls(pin, settings.encoder_precision, str(settings.device), settings.verbose)

    def __getstate__(self) -> dict[str, Any]:
        # A pickle may be opened on a machine that has no GPU, and keeps its downloads elsewhere.
        return vars(self) | {"device": "cpu" if self.device == "cpu" else "auto", "_folder": None}

    @property
    def folder(self) -> Path:
        if self._folder is None and self.copy:
            if source.digest(self.copy[0]) != self.copy[1]:
                raise InputError(
                    f"The model's encoder in {self.copy[0]} is missing or damaged, or is not the "
                    "folder that it was trained with."
                )
            self._folder = self.copy[0]
        self._folder = self._folder or source.locate(self.pin.name, self.pin.revision).folder
        return self._folder

    @property
    def is_sum_of_tokens(self) -> bool:
        return self.pin.pooling == "mean" and not self._recipe().dense

    def vectors(self, texts: list[str]) -> np.ndarray:
        """Return float32 vectors, (texts, layers, width), for one or more texts."""
        return self._with_cpu_fallback(lambda: self._vectors(texts))

    def token_parts(self, text: str) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """Return each token's part of the text's vector, and the token's span in the text."""
        return self._with_cpu_fallback(
            lambda: self.network().token_parts(text, self.pin.max_tokens)
        )

    def _with_cpu_fallback(self, work: Callable[[], Result]) -> Result:
        """Under `device="auto"`, a failure of the GPU moves this encoder to the CPU for good."""

        def on_cpu() -> Result:
            self.device = "cpu"
            return work()

        return with_cpu_fallback(work, on_cpu, allowed=self.device == "auto")

    def _vectors(self, texts: list[str]) -> np.ndarray:
        settings = ascii(
            (_VERSION, *astuple(self.pin)[1:], self.device_and_precision()[1])
        ).encode()
        salt = hashlib.sha256(settings).digest()
        keys = {
            text: hashlib.blake2b(
                text.encode(errors="surrogatepass"), digest_size=16, key=salt
            ).digest()
            for text in dict.fromkeys(texts)
        }
        cache = VectorCache(self.cached)
        found = cache.read(list(keys.values()))
        if new := sorted((text for text in keys if keys[text] not in found), key=len):
            found |= self._encode(new, keys, cache)
        rows = [found[keys[text]] for text in texts]
        if n_cut := sum(row[0] for row in rows):
            warn(
                f"The encoder read only the first {self.pin.max_tokens:,} tokens of {n_cut:,} of "
                f"{len(texts):,} texts. To read more, train with a higher `encoder_max_tokens`."
            )
        values = np.frombuffer(b"".join(memoryview(row)[2:] for row in rows), np.float32)
        return values.reshape(len(rows), rows[0][1], -1)

    def network(self) -> "Network":
        from textclf_torch.features.encoder.network import Network

        if not self.copy and Path(self.pin.name).is_absolute():
            source.locate(self.pin.name, self.pin.revision)  # It may have changed since last time.
        return Network(self.folder, self.pin.revision, self._recipe(), *self.device_and_precision())

    def _recipe(self) -> Recipe:
        recipe = read_recipe(self.pin.name, self.folder, self.pin.rules)
        return recipe._replace(pooling=self.pin.pooling, prefix=self.pin.prefix)

    def device_and_precision(self) -> tuple[Any, str]:
        from textclf_torch._core.device import resolve_device
        from textclf_torch.features.encoder.network import resolve_precision

        device = resolve_device(self.device)
        if device.type == "cpu":
            self.device = "cpu"  # A GPU that does not work is not tried again for every batch.
        return device, resolve_precision(self.precision, device)

    def _encode(
        self, texts: list[str], keys: dict[str, bytes], cache: VectorCache
    ) -> dict[bytes, bytes]:
        """Encode the texts, and return their cache entries after writing them.

        While the network reads a chunk, threads tokenize the next and store the previous one.
        """
        network, entries = self.network(), {}

        def store(chunk: list[str], vectors: np.ndarray, cut: list[bool]) -> None:
            # An entry has a byte for truncation, a byte for the number of layers, and the vector.
            new = {
                keys[text]: bytes([was_cut, len(vector)]) + vector.tobytes()
                for text, vector, was_cut in zip(chunk, vectors, cut, strict=True)
            }
            cache.write(new)
            entries.update(new)

        # A text's cost includes its special tokens, and excludes what is past `max_tokens`.
        sizes = np.array([min(len(text), 5 * self.pin.max_tokens) + 20 for text in texts])
        parts = slices_of_size(sizes, _CPU_CHUNK if network.device.type == "cpu" else _GPU_CHUNK)
        chunks = [texts[part] for part in parts]
        tokenize = partial(network.tokenizer.windows, max_tokens=self.pin.max_tokens)
        hidden = None if self.verbose else True
        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        title = f"encoding {len(texts):,} texts"
        bar = tqdm(None, title, sizes.sum(), False, disable=hidden, bar_format=shape)
        with bar, ThreadPoolExecutor(1) as writer:
            storing = writer.submit(lambda: None)
            for part, windows in zip(parts, map_prefetched(tokenize, chunks), strict=True):
                vectors = network.vectors(windows)
                storing.result()
                storing = writer.submit(store, texts[part], vectors, windows.cut)
                bar.update(sizes[part].sum())
            storing.result()
        return entries
