"""Find the pairs of classes that out-of-fold predictions confuse with each other."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix, triu

from textclf_torch._core.labels import indicator
from textclf_torch.auditing.cross_validator import FEW_ROWS, class_sizes

_MIN_MISTAKES, _MIN_SHARE, _MAX_PAIRS, _EXAMPLES = 10, 0.08, 10, 2


@dataclass(frozen=True)
class ConfusedPair:
    """For each of two `labels`: its `rows`, how many were `mistaken` for the other, and `examples`.

    `share` is mistaken / rows, averaged over the pair. With only two classes, chance gives 0.5.
    """

    labels: tuple[int, int]
    rows: list[int]
    mistaken: list[int]
    share: float
    examples: list[list[int]]


def confused_pairs(
    targets: np.ndarray, decided: np.ndarray, probabilities: np.ndarray
) -> list[ConfusedPair]:
    """Return the worst pairs. A row is confused if it misses its label a and wrongly gets b."""
    n_labels = probabilities.shape[1]
    sizes = class_sizes(targets, n_labels)
    gold, predicted = indicator(targets, n_labels), indicator(decided, n_labels)
    missed, extra = gold & ~predicted, predicted & ~gold
    taken = (csr_matrix(missed, dtype=np.int64).T @ csr_matrix(extra, dtype=np.int64)).tocsr()
    both = triu(taken + taken.T).tocoo()
    large_enough = np.minimum(sizes[both.row], sizes[both.col]) >= FEW_ROWS
    often = (both.data >= _MIN_MISTAKES) & large_enough
    pairs = []
    for a, b in zip(both.row[often].tolist(), both.col[often].tolist(), strict=True):
        share = float(taken[a, b] / sizes[a] + taken[b, a] / sizes[b]) / 2
        if share >= _MIN_SHARE:
            pairs.append((share, a, b))

    def examples(a: int, b: int) -> list[int]:
        """Return the closest calls. The confident mistakes are listed as suspects instead."""
        rows = np.flatnonzero(missed[:, a] & extra[:, b])
        return rows[np.argsort(-probabilities[rows, a], kind="stable")[:_EXAMPLES]].tolist()

    def pair(share: float, a: int, b: int) -> ConfusedPair:
        rows, mistaken = sizes[[a, b]].tolist(), [int(taken[a, b]), int(taken[b, a])]
        return ConfusedPair((a, b), rows, mistaken, share, [examples(a, b), examples(b, a)])

    return [pair(*one) for one in sorted(pairs, reverse=True)[:_MAX_PAIRS]]
