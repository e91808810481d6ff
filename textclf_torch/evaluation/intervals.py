"""Percentile bootstrap intervals, and Wilson's interval for a proportion."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.evaluation.cells import Cells
from textclf_torch.evaluation.scores import Counts, f_score

RESAMPLES = 10_000
CONFIDENCE = 0.95
MAX_RESAMPLES = 1_000_000
_CHUNK_NUMBERS = 2**18


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Bootstrap:
    """How to resample. With no resamples there are no bootstrap intervals."""

    resamples: int
    confidence: float
    seed: int

    def __post_init__(self) -> None:
        if not 0 <= self.resamples <= MAX_RESAMPLES:
            raise InputError(
                f"bootstrap.resamples must be from 0 (no intervals) to {MAX_RESAMPLES:,}, "
                f"not {self.resamples}."
            )
        if not 0 < self.confidence < 1:
            raise InputError(
                "bootstrap.confidence must be a fraction between 0 and 1, such as 0.95, "
                f"not {self.confidence}."
            )
        if self.seed < 0:
            raise InputError(f"bootstrap.seed must be 0 or more, not {self.seed}.")

    @property
    def level(self) -> str:
        return f"{100 * self.confidence:g}%"

    def totals(self, cells: Cells) -> Iterator[np.ndarray]:
        """Yield the summed outcomes of the resamples, a chunk (n_resamples, width) at a time."""
        table, sizes = cells.table()
        by_column = table.T.tocsr().astype(np.float64)
        if table.nnz > 0.1 * table.shape[0] * table.shape[1]:
            by_column = by_column.toarray()
        random = np.random.default_rng(self.seed)
        chunk = max(16, _CHUNK_NUMBERS // max(table.shape))
        for start in range(0, self.resamples, chunk):
            draws = _multinomial(sizes, min(chunk, self.resamples - start), random)
            yield (by_column @ np.ascontiguousarray(draws.T, dtype=np.float64)).T

    def interval(self, values: np.ndarray) -> Interval:
        tail = (1 - self.confidence) / 2
        return Interval(*np.quantile(values, [tail, 1 - tail]).tolist())

    def label_f_intervals(self, counts: Counts, beta: float) -> list[dict[str, Interval]]:
        """Return the intervals of each label's F1 and F-beta.

        One label's F score depends only on its own 2 x 2 table, so each table is resampled alone
        and memory does not grow with the number of labels.
        """
        if not self.resamples:
            return [{} for _ in counts.hits]
        random = np.random.default_rng([self.seed, 2])
        errors = counts.predicted - counts.hits, counts.support - counts.hits
        tables, which = np.unique(np.c_[counts.hits, *errors], axis=0, return_inverse=True)
        found = []
        for table in tables:
            shares = np.append(table, counts.rows - table.sum()) / counts.rows
            hits, extra, missed, _ = random.multinomial(counts.rows, shares, self.resamples).T
            found.append(
                {
                    name: self.interval(f_score(hits, hits + extra, hits + missed, weight))
                    for name, weight in (("f1", 1.0), ("fbeta", beta))
                }
            )
        return [found[index] for index in which.ravel()]


def _multinomial(sizes: np.ndarray, n_draws: int, random: np.random.Generator) -> np.ndarray:
    """Return how many rows of each cell a resample takes, shape (n_draws, n_cells)."""
    n_rows = int(sizes.sum())
    if n_rows > 10 * len(sizes) or len(sizes) < 200:
        return random.multinomial(n_rows, sizes / n_rows, n_draws)
    # The same distribution. Picking a row costs about a tenth of a cell's binomial draw.
    cell_of_row = np.repeat(np.arange(len(sizes)), sizes)
    picks = random.integers(n_rows, size=(n_draws, n_rows), dtype=np.int32)
    return np.array([np.bincount(cell_of_row.take(row), minlength=len(sizes)) for row in picks])


def wilson(successes: int, trials: int, confidence: float) -> Interval:
    """Return Wilson's score interval; with no trials, nothing is known and it is [0, 1]."""
    if trials == 0:
        return Interval(0.0, 1.0)
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * (successes * (trials - successes) / trials + z**2 / 4) ** 0.5 / (trials + z**2)
    return Interval(
        0.0 if successes == 0 else centre - half, 1.0 if successes == trials else centre + half
    )
