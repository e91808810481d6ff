"""Texts with their labels, in memory."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

Labels = list[str] | list[list[str]]


@dataclass(frozen=True)
class Corpus:
    """One label for each text or, in a multilabel corpus, one list of labels."""

    texts: list[str]
    labels: Labels

    def __post_init__(self) -> None:
        if len(self.texts) != len(self.labels):
            raise ValueError(f"{len(self.texts)} texts, but {len(self.labels)} labels")

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def multilabel(self) -> bool:
        return bool(self.labels) and isinstance(self.labels[0], list)

    def take(self, indices: Iterable[int]) -> "Corpus":
        """Return the rows at `indices`, in that order."""
        rows = list(indices)
        labels: list[Any] = [self.labels[row] for row in rows]
        return Corpus([self.texts[row] for row in rows], labels)


class TextBatch(NamedTuple):
    """Texts to classify. `ids` is None unless an id column was asked for."""

    texts: list[str]
    ids: list[str] | None


def text_hash(text: str) -> str:
    """Return 16 hex digits that identify a text on any machine, whatever spaces surround it."""
    return hashlib.blake2b(text.strip().encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()
