"""Pairs of classes that out-of-fold predictions take for each other."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix, triu

from textclf_torch._core.labels import indicator
from textclf_torch.auditing.cross_validator import FEW_ROWS, class_sizes

_MIN_MISTAKES, _MIN_SHARE, _MOST, _EXAMPLES = 10, 0.08, 10, 2


@dataclass(frozen=True)
class ConfusedPair:
    """Each field but `share` goes by `labels`: its rows, those taken for the other, and examples.

    `share` is the mean of the two classes' shares of such rows. For two classes, 0.5 is chance.
    """

    labels: tuple[int, int]
    rows: list[int]
    mistaken: list[int]
    share: float
    examples: list[list[int]]


def confused_pairs(
    targets: np.ndarray, decided: np.ndarray, probabilities: np.ndarray
) -> list[ConfusedPair]:
    """Return the worst pairs. A row is taken for b if it misses its label a, and wrongly gets b."""
    n_labels = probabilities.shape[1]
    sizes = class_sizes(targets, n_labels)
    given, got = indicator(targets, n_labels), indicator(decided, n_labels)
    missed, extra = given & ~got, got & ~given
    taken = (csr_matrix(missed, dtype=np.int64).T @ csr_matrix(extra, dtype=np.int64)).tocsr()
    both = triu(taken + taken.T).tocoo()
    often = (both.data >= _MIN_MISTAKES) & (
        np.minimum(sizes[both.row], sizes[both.col]) >= FEW_ROWS
    )
    found = []
    for a, b in zip(both.row[often].tolist(), both.col[often].tolist(), strict=True):
        share = float(taken[a, b] / sizes[a] + taken[b, a] / sizes[b]) / 2
        if share >= _MIN_SHARE:
            found.append((share, a, b))

    def examples(a: int, b: int) -> list[int]:
        """The closest calls show the border. The surest mistakes are among the suspects."""
        rows = np.flatnonzero(missed[:, a] & extra[:, b])
        return rows[np.argsort(-probabilities[rows, a], kind="stable")[:_EXAMPLES]].tolist()

    return [
        ConfusedPair(
            (a, b),
            sizes[[a, b]].tolist(),
            [int(taken[a, b]), int(taken[b, a])],
            share,
            [examples(a, b), examples(b, a)],
        )
        for share, a, b in sorted(found, reverse=True)[:_MOST]
    ]
