"""The paired permutation test: swap two systems' predictions on random rows."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from textclf_torch.evaluation.cells import Cells, as_counts
from textclf_torch.evaluation.scores import overall_scores

_CHUNK_NUMBERS = 2**18
_ROUNDING = 1e-12


def permutation_p(
    a: sparse.csr_array, b: sparse.csr_array, metric: str, resamples: int, seed: int
) -> float:
    """Return the share of swaps whose difference in `metric` is as far from 0 as the observed one.

    `a` and `b` are outcomes, a row each. If they differ on d rows and 2^d <= resamples, every swap
    is tried. Otherwise `resamples` are drawn, and the observed one counts as one more.
    """
    differing = np.flatnonzero(np.diff((a != b).indptr))
    if not len(differing):
        return 1.0
    cells = Cells(seed)
    cells.add(sparse.hstack([a, b], format="csr")[differing], np.ones_like(differing))
    table, sizes = cells.table()
    change = (table[:, a.shape[1] :] - table[:, : a.shape[1]]).astype(np.float64)
    total_a, total_b = a.sum(axis=0), b.sum(axis=0)

    def distance(moved: np.ndarray) -> np.ndarray:
        one, other = (overall_scores(as_counts(t)) for t in (total_a + moved, total_b - moved))
        return np.abs(one[metric] - other[metric])

    observed = distance(np.zeros(a.shape[1])) - _ROUNDING
    if sizes.sum() < int(resamples).bit_length():
        rows = change[np.repeat(np.arange(len(sizes)), sizes)]
        return float(np.concatenate([distance(s @ rows) >= observed for s in _all(rows)]).mean())
    random = np.random.default_rng([seed, 3])
    chunk, extreme = max(16, _CHUNK_NUMBERS // max(change.shape)), 1
    for start in range(0, resamples, chunk):
        shape = min(chunk, resamples - start), len(sizes)
        # How many of each cell's rows are swapped. A coin is much faster than a binomial draw.
        swaps = random.integers(2, size=shape, dtype=bool).astype(np.float64)
        swaps[:, sizes > 1] = random.binomial(sizes[sizes > 1], 0.5, (shape[0], (sizes > 1).sum()))
        extreme += int(np.count_nonzero(distance(swaps @ change) >= observed))
    return extreme / (resamples + 1)


def _all(rows: sparse.csr_array) -> Iterator[np.ndarray]:
    """Yield every choice of rows to swap, in chunks of shape (n_choices, n_rows)."""
    n_rows, width = rows.shape
    chunk = max(16, _CHUNK_NUMBERS // width)
    for start in range(0, 2**n_rows, chunk):
        yield np.arange(start, min(start + chunk, 2**n_rows))[:, None] >> np.arange(n_rows) & 1
