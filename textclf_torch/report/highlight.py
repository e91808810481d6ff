"""Cut a text into pieces shaded by how much they contributed to a prediction."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

SHADES = 4
EXCERPT = 500


class Piece(NamedTuple):
    text: str
    shade: int  # from -SHADES (against the prediction) to SHADES (for it)


def highlight(text: str, spans: Sequence[tuple[int, int, float]]) -> list[Piece]:
    """Shade each character by the sum of the spans that cover it.

    A long text is cut to the stretch with the largest absolute contributions.
    """
    weights = np.zeros(len(text))
    for start, end, contribution in spans:
        weights[start:end] += contribution
    first = _best_start(np.abs(weights))
    weights = weights[first : first + EXCERPT]
    shades = np.rint(SHADES * weights / (np.abs(weights).max(initial=0) or 1)).astype(int).tolist()
    characters = zip(text[first : first + EXCERPT], shades, strict=True)
    pieces = [
        Piece("".join(char for char, _ in run), shade)
        for shade, run in groupby(characters, key=lambda pair: pair[1])
    ]
    before = [Piece("… ", 0)] if first else []
    after = [Piece(" …", 0)] if first + EXCERPT < len(text) else []
    return before + pieces + after


def _best_start(evidence: np.ndarray) -> int:
    if len(evidence) <= EXCERPT or not evidence.any():
        return 0
    running = np.concatenate([[0], np.cumsum(evidence)])
    within = running[EXCERPT:] - running[:-EXCERPT]
    # Among equally good stretches, the middle one has context on both sides.
    best = np.flatnonzero(within >= within.max() * (1 - 1e-9))
    return int(best[len(best) // 2])
