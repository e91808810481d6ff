"""Select the part of a confusion matrix that is small enough to draw."""

from typing import NamedTuple

import numpy as np

from textclf_torch.evaluation import Evaluation

READABLE_LABELS = 30
_EXCERPT_LABELS = 20
OTHER = -1


class Heatmap(NamedTuple):
    labels: list[int]  # positions in the evaluation's names; an excerpt ends with OTHER
    names: list[str]
    counts: np.ndarray
    shares: np.ndarray  # counts, divided by the true label's rows
    caption: str

    @property
    def is_excerpt(self) -> bool:
        return OTHER in self.labels


def heatmap(evaluation: Evaluation, max_labels: int = READABLE_LABELS) -> Heatmap:
    """Return the whole matrix or, past `max_labels`, the part for the most confused labels.

    That part has a last row and column for all other labels, so it keeps every error. The cell
    where they meet counts only the errors among those labels.
    """
    support = np.array([one.support for one in evaluation.per_class])
    labels = np.flatnonzero(support + [one.predicted for one in evaluation.per_class])
    matrix, caption, rest = evaluation.confusion, "All labels", labels[:0]
    if len(labels) > max_labels:
        confused = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
        caption = f"The {_EXCERPT_LABELS} most confused of {len(labels):,} labels"
        ranked = labels[np.lexsort((-support[labels], -confused[labels]))]
        labels, rest = np.split(ranked, [_EXCERPT_LABELS])
    counts, rows = matrix[labels][:, labels].toarray(), support[labels]
    positions, names = labels.tolist(), [evaluation.per_class[label].name for label in labels]
    if len(rest):
        among = matrix[rest][:, rest]
        last_row = [*matrix[rest][:, labels].sum(axis=0), among.sum() - among.diagonal().sum()]
        counts = np.vstack([np.c_[counts, matrix[labels][:, rest].sum(axis=1)], last_row])
        rows = np.append(rows, support[rest].sum())
        positions, names = [*positions, OTHER], [*names, f"other ({len(rest):,} labels)"]
    shares = (counts / np.maximum(rows, 1)[:, None]).clip(max=1)
    return Heatmap(positions, names, counts, shares, caption)
