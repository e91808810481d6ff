"""Labels in levels, such as a topic and a subtopic.

Each class is a whole path that training saw, such as "billing > refund", so the model can give no
other path. A parent's probability is the sum over the paths below it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from textclf_torch._core.labels import label_key

# What joins the cells of several columns into a path.
SEPARATOR = " > "


def split_path(path: str, separator: str) -> list[str]:
    """Return the names in a path. The spaces around a separator do not matter."""
    return [name.strip() for name in path.split(separator.strip() or separator)]


class Level(NamedTuple):
    """The nodes at one depth. Class i lies at or below the node `names[nodes[i]]`.

    A path that ends above this depth is a node of its own.
    """

    names: list[str]
    nodes: np.ndarray

    def likeliest(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's likeliest node and its probability, from the classes' probabilities."""
        order = np.argsort(self.nodes, kind="stable")
        starts = np.searchsorted(self.nodes[order], np.arange(len(self.names)))
        sums = np.add.reduceat(probabilities[:, order], starts, axis=1)
        return sums.argmax(1), sums.max(1)


def levels_of(paths: Sequence[str], separator: str) -> list[Level]:
    """Return the levels of these classes, from the top down. The last has the classes themselves.

    Parents that are spelt differently, such as "Billing" and "billing", are one node.
    """
    parts = [split_path(path, separator) for path in paths]
    levels = []
    for depth in range(1, max(map(len, parts))):
        keys = [tuple(map(label_key, names[:depth])) for names in parts]
        spelt: dict[tuple[str, ...], str] = {}
        for key, names in zip(keys, parts, strict=True):
            spelt.setdefault(key, separator.join(names[:depth]))
        numbers = {key: number for number, key in enumerate(spelt)}
        levels.append(Level(list(spelt.values()), np.array([numbers[key] for key in keys])))
    return [*levels, Level(list(paths), np.arange(len(paths)))]


class Parents(NamedTuple):
    """The levels above the classes, from the top down, and the probability that each one needs."""

    levels: list[Level]
    min_confidences: Sequence[float]

    def answers(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's deepest parent that is sure enough, or None, and its probability."""
        names = np.full(len(probabilities), None, object)
        confidences = np.zeros(len(probabilities))
        for level, least in zip(self.levels, self.min_confidences, strict=True):
            nodes, confidence = level.likeliest(probabilities)
            sure = confidence >= least
            names[sure] = np.array(level.names, object)[nodes[sure]]
            confidences[sure] = confidence[sure]
        return names, confidences
