"""Hashed terms: a term's column follows from its bytes alone, so there is no vocabulary."""

from typing import Self

import numpy as np

from textclf_torch._kernels.threads import kernel
from textclf_torch.features.ngrams.lexicon import Strings, string_hashes
from textclf_torch.features.ngrams.scanner import Tokens

MULTIPLIER = 0xD6E8FEB86659FD93


class Buckets:
    """Column i is bucket `kept[i]`, or bucket i if selection has dropped no bucket."""

    def __init__(self, n_buckets: int, kept: np.ndarray | None = None) -> None:
        self.n_buckets = n_buckets
        self.kept = kept
        self._columns = None
        if kept is not None:
            self._columns = np.full(n_buckets + 1, -1, np.int32)  # The extra item maps -1 to -1.
            self._columns[kept] = np.arange(len(kept))

    def __len__(self) -> int:
        return self.n_buckets if self.kept is None else len(self.kept)

    def find(self, strings: Strings) -> np.ndarray:
        hashes = string_hashes(*strings)
        buckets = _hash_ngrams(hashes, np.array([0, len(hashes)]), 1, 1, self.n_buckets)
        return self._column_of(buckets)[:, 0]

    def find_ngrams(self, tokens: Tokens, ngrams: tuple[int, int]) -> np.ndarray:
        hashes = string_hashes(*tokens.strings)
        return self._column_of(_hash_ngrams(hashes, tokens.bounds, *ngrams, self.n_buckets))

    def locate(self, other: Self) -> np.ndarray:
        return self._column_of(other._bucket_of(np.arange(len(other), dtype=np.int32)))

    def subset(self, columns: np.ndarray) -> "Buckets":
        return Buckets(self.n_buckets, self._bucket_of(columns).astype(np.int32))

    def names(self, columns: np.ndarray) -> list[str]:
        return [f"bucket:{bucket}" for bucket in self._bucket_of(columns).tolist()]

    def arrays(self) -> dict[str, np.ndarray]:
        return {} if self.kept is None else {"kept": self.kept}

    def _column_of(self, buckets: np.ndarray) -> np.ndarray:
        return buckets if self._columns is None else self._columns[buckets]

    def _bucket_of(self, columns: np.ndarray) -> np.ndarray:
        return columns if self.kept is None else self.kept[columns]


@kernel
def _hash_ngrams(
    hashes: np.ndarray, bounds: np.ndarray, shortest: int, longest: int, n_buckets: int
) -> np.ndarray:
    """Return an array whose [i, n - 1] is the bucket of the n-gram that starts at token i, or -1.

    Saved models depend on this arithmetic: it must never change.
    """
    buckets = np.empty((len(hashes), longest), np.int32)
    buckets.reshape(-1)[:] = -1
    half = np.uint64(32)
    for text in range(len(bounds) - 1):
        for i in range(bounds[text], bounds[text + 1]):
            state = np.uint64(0)
            for n in range(min(longest, bounds[text + 1] - i)):
                state = (state ^ (state >> half) ^ hashes[i + n]) * np.uint64(MULTIPLIER)
                if n + 1 >= shortest:
                    buckets[i, n] = ((state >> half) * np.uint64(n_buckets)) >> half
    return buckets
