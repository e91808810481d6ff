"""Choose which unlabelled texts to label next.

A random sample makes an unbiased test set. The texts that a model is least sure of make the most
useful training rows.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # These are slow to import, and `random_sample` is used without them.
    from textclf_torch.features.base import Inputs
    from textclf_torch.model.model import Model

# The largest random sample. A test set of this size measures accuracy to within about 7 points.
_MOST_ROWS = 200


def random_sample(rows: np.ndarray, seed: int) -> np.ndarray:
    """Draw a fifth of the row indices in `rows`, but at most 200, in random order."""
    return np.random.default_rng(seed).choice(rows, min(_MOST_ROWS, len(rows) // 5), replace=False)


@dataclass(frozen=True)
class UncertainText:
    """A text that the model is unsure of. `index` is its position among the unlabelled texts.

    `margin` is the gap between the probabilities of the two likeliest labels, `predicted` and
    `alternative`. For a multilabel model, `margin` is the smallest distance of any label's
    probability from the threshold, and `alternative` is `predicted` with that label added or
    removed.
    """

    index: int
    predicted: str | list[str]
    alternative: str | list[str]
    margin: float


def least_certain(
    model: "Model", inputs: "Inputs", groups: np.ndarray, most: int, threshold: float | None = None
) -> list[UncertainText]:
    """Return up to `most` texts that the model is least sure of, smallest margin first.

    Copies of a text have the same number in `groups`, and at most one of them is returned. The
    number -1 excludes a text. A multilabel model needs `threshold`, which applies to every label.
    """
    eligible = np.flatnonzero(groups >= 0)
    margins = np.zeros(len(groups))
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
    names = np.array(model.labels.names, dtype=object)
    texts = []
    for row, chances in zip(chosen.tolist(), model.probabilities(inputs.take(chosen)), strict=True):
        if threshold is None:
            predicted, alternative = names[np.argsort(-chances, kind="stable")[:2]]
        else:
            reached = chances >= threshold
            changed = reached ^ (np.arange(len(names)) == np.abs(chances - threshold).argmin())
            predicted, alternative = names[reached].tolist(), names[changed].tolist()
        texts.append(UncertainText(row, predicted, alternative, float(margins[row])))
    return texts
