"""What every part of the benchmark uses: the data sets, the device and the table's rows."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from textclf_torch._core.device import resolve_device
from textclf_torch._kernels.threads import thread_count
from textclf_torch.data import Corpus, ReadOptions, read_corpus
from textclf_torch.data.newsgroups import load_newsgroups

_PACKAGES = "torch", "numba", "scikit-learn", "liblinear-official", "fasttext-numpy2"
HEADER = "| work | ours | peer | ratio | notes |\n" + "| --- " * 5 + "|"


class Sets(NamedTuple):
    train: Corpus
    test: Corpus


class Bench:
    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.device = folder.resolve(), str(resolve_device(device))
        self.archive = self.folder / "newsgroups" / "20news-bydate.tar.gz"

    def describe(self, packages: Sequence[str] = _PACKAGES) -> str:
        card = f", {torch.cuda.get_device_name(self.device)}" if self.device != "cpu" else ""
        versions = ", ".join(f"{name} {version(name)}" for name in packages)
        machine = f"{platform.system()} {platform.machine()}, {thread_count()} threads{card}"
        return f"{machine}; Python {platform.python_version()}, {versions}."

    @cached_property
    def newsgroups(self) -> Sets:
        return Sets(*load_newsgroups(self.archive))

    @cached_property
    def imdb(self) -> Sets:
        return self._read("imdb", "parquet", "label")

    @cached_property
    def banking77(self) -> Sets:
        return self._read("banking77", "csv", "category")

    @cached_property
    def trec(self) -> Sets:
        return self._read("trec", "csv", "label")

    @cached_property
    def reuters(self) -> Sets:
        return self._read("reuters", "jsonl.gz", "labels")

    @cached_property
    def cooking(self) -> Sets:
        return self._read("cooking", "txt", "label")

    def _read(self, name: str, suffix: str, label: str) -> Sets:
        paths = (self.folder / name / f"{part}.{suffix}" for part in Sets._fields)
        return Sets(
            *(read_corpus(path, ReadOptions(label=label), training=False) for path in paths)
        )


@dataclass(frozen=True)
class Row:
    """Two costs, in seconds or megabytes. The ratio is the peer's over ours."""

    work: str
    ours: float
    peer_name: str
    peer: float
    notes: str = ""
    unit: str = "s"

    def __str__(self) -> str:
        ratio = self.peer / self.ours
        peer = f"{self.peer_name}: {amount(self.peer, self.unit)}"
        ratio_text = f"{ratio:.{2 if ratio < 2 else 1 if ratio < 100 else 0}f}x"
        return line(self.work, amount(self.ours, self.unit), peer, ratio_text, self.notes)


Rows = Iterator[Row | str]


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def amount(value: float, unit: str = "s") -> str:
    if unit == "s" and value < 0.1:
        value, unit = 1000 * value, "ms"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
