"""Select the part of a confusion matrix that is small enough to draw."""

from typing import NamedTuple

import numpy as np

from textclf_torch.evaluation import Evaluation

READABLE_LABELS = 30
_EXCERPT_LABELS = 20


class Heatmap(NamedTuple):
    labels: list[int]  # positions in the evaluation's names
    names: list[str]
    counts: np.ndarray
    shares: np.ndarray  # counts, divided by the true label's rows
    caption: str


def heatmap(evaluation: Evaluation, max_labels: int = READABLE_LABELS) -> Heatmap:
    """Return the whole matrix or, past `max_labels`, the part for the most confused labels."""
    support = np.array([one.support for one in evaluation.per_class])
    labels = np.flatnonzero(support + [one.predicted for one in evaluation.per_class])
    caption = "All labels"
    if len(labels) > max_labels:
        matrix = evaluation.confusion
        confused = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
        caption = f"The {_EXCERPT_LABELS} most confused of {len(labels):,} labels"
        labels = labels[np.lexsort((-support[labels], -confused[labels]))[:_EXCERPT_LABELS]]
    counts = evaluation.confusion[labels][:, labels].toarray()
    shares = counts / np.maximum(support[labels], 1)[:, None]
    names = evaluation.names
    return Heatmap(labels.tolist(), [names[label] for label in labels], counts, shares, caption)
