"""Precision at k: the share of each row's k likeliest labels that it truly has."""

import numpy as np

from textclf_torch.evaluation.intervals import Bootstrap

RANKS = (1, 3, 5)


class TopHits:
    """Counts, for each k, the rows with 0 to k hits. With fewer than k labels, all are taken."""

    def __init__(self) -> None:
        self._rows: dict[str, np.ndarray] = {}

    def add(self, gold: np.ndarray, probabilities: np.ndarray) -> None:
        left, rows = probabilities.astype(np.float64), np.arange(len(gold))
        hits, taken = np.zeros(len(gold), np.int64), 0
        for k in RANKS:
            while taken < min(k, left.shape[1]):
                best = left.argmax(1)
                hits += gold[rows, best] != 0
                left[rows, best], taken = -1, taken + 1
            key = f"precision_at_{k}"
            self._rows[key] = self._rows.get(key, 0) + np.bincount(hits, minlength=taken + 1)

    def scores(self) -> dict[str, float]:
        return {key: float(_precision(rows)) for key, rows in self._rows.items()}

    def resampled(self, bootstrap: Bootstrap) -> dict[str, np.ndarray]:
        """Return each score in every bootstrap resample of the rows, shape (resamples,)."""
        draw = np.random.default_rng(bootstrap.seed).multinomial
        return {
            key: _precision(draw(rows.sum(), rows / rows.sum(), bootstrap.resamples))
            for key, rows in self._rows.items()
            if bootstrap.resamples
        }


def _precision(rows: np.ndarray) -> np.ndarray:
    return rows @ np.linspace(0, 1, rows.shape[-1]) / rows.sum(-1)
