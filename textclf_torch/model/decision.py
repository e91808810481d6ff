"""How scores become probabilities, and probabilities become labels."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

Link = Literal["binary", "softmax", "ovr", "multilabel"]
LINKS = get_args(Link)


@dataclass(frozen=True, eq=False)
class Decision:
    """The rule that turns scores into labels. With z = score / temperature, the links are:

    binary      one score; (1 - sigmoid(z), sigmoid(z))
    softmax     softmax(z)
    ovr         sigmoid(z), scaled to sum to one
    multilabel  sigmoid(z) for each label

    A multilabel model predicts every label that reaches its entry in `thresholds`. Other models
    predict the likeliest class, but with a threshold they predict `positive` exactly when it is
    reached. The model abstains on a row whose confidence is below `min_confidence`. A threshold or
    a `min_confidence` above 1 is never reached, and marks a target that could not be supported.
    """

    link: Link
    temperature: float = 1.0
    thresholds: np.ndarray | None = None
    positive: int | None = None
    min_confidence: float | None = None

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Return (n, classes) probabilities."""
        z = scores.astype(np.float64) / self.temperature
        if self.link == "multilabel":
            return _sigmoid(z)
        if self.link == "binary":
            return _sigmoid(z * (-1.0, 1.0))
        if self.link == "ovr":
            z = -np.logaddexp(0, -z)
        odds = np.exp(z - z.max(1, keepdims=True))
        return odds / odds.sum(1, keepdims=True)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return class indices, (n,), or for a multilabel model a (n, k) bool matrix."""
        if self.link == "multilabel":
            return probabilities >= (0.5 if self.thresholds is None else self.thresholds)
        if self.thresholds is None:
            return probabilities.argmax(1)
        forced = probabilities.copy()
        reached = probabilities[:, self.positive] >= self.thresholds[0]
        forced[:, self.positive] = np.where(reached, 2, -1)
        return forced.argmax(1)


def _sigmoid(z: np.ndarray) -> np.ndarray:
    """Return SciPy's `expit`, without the time that importing it would add to every `predict`."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-z))
