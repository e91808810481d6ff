"""What to label next: the texts that a model is least sure of, one from each group of copies."""

from dataclasses import dataclass

import numpy as np

from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model


@dataclass(frozen=True)
class UncertainText:
    """`margin` is the gap between the probabilities of `predicted` and `alternative`.

    For a multilabel row, it is the smallest gap between a label's probability and the threshold,
    and `alternative` is the list of labels with that one flipped.
    """

    index: int
    predicted: str | list[str]
    alternative: str | list[str]
    margin: float


def least_certain(
    model: Model, inputs: Inputs, groups: np.ndarray, most: int, threshold: float | None = None
) -> list[UncertainText]:
    """Return up to `most` rows, the smallest margin first. Rows of group -1 are left out.

    A multilabel model needs `threshold`, which applies to every label.
    """
    eligible, margins = np.flatnonzero(groups >= 0), np.zeros(len(groups))
    if not len(eligible):
        return []
    for start in range(0, len(eligible), model.batch_rows):
        batch = eligible[start : start + model.batch_rows]
        probabilities = model.probabilities(inputs.take(batch))
        if threshold is None:
            second, first = np.partition(probabilities, -2)[:, -2:].T
            margins[batch] = first - second
        else:
            margins[batch] = np.abs(probabilities - threshold).min(1)
    order = eligible[np.argsort(margins[eligible], kind="stable")]
    chosen = order[np.sort(np.unique(groups[order], return_index=True)[1])[:most]]
    names, texts = np.array(model.labels.names, dtype=object), []
    for row, chances in zip(chosen.tolist(), model.probabilities(inputs.take(chosen)), strict=True):
        if threshold is None:
            predicted, alternative = names[np.argsort(-chances, kind="stable")[:2]]
        else:
            reached = chances >= threshold
            changed = reached ^ (np.arange(len(names)) == np.abs(chances - threshold).argmin())
            predicted, alternative = names[reached].tolist(), names[changed].tolist()
        texts.append(UncertainText(row, predicted, alternative, float(margins[row])))
    return texts
