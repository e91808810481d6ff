"""Work out what the reports' charts show: axes, points, heat maps and shaded words.

The templates draw the results as SVG or HTML.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from textclf_torch._core.formatting import display_width, shorten
from textclf_torch.evaluation import Evaluation

_MAX_POINTS = 400
# The number of characters that fit under a chart's x axis.
_TICK_CHARACTERS = 44

# A confusion matrix with more labels than this is cut to the `_EXCERPT_LABELS` most confused.
READABLE_LABELS = 30
_EXCERPT_LABELS = 20
# In a cut confusion matrix, this position stands for all the labels that were left out.
OTHER = -1

# A misclassified text's words have this many shades each for and against the prediction.
SHADES = 4
# The report shows at most this many characters of a mistake's text.
EXCERPT = 500


class Axis(NamedTuple):
    """A linear axis that runs from its first tick to its last."""

    ticks: list[float]

    def at(self, value: float) -> float:
        """Return how far along the axis a value lies, in percent."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


UNIT = Axis([0, 0.25, 0.5, 0.75, 1])


class Line(NamedTuple):
    """A line chart: its two axes and its (x, y) points."""

    x: Axis
    y: Axis
    points: list[tuple[float, float]]


def axis(values: Iterable[float], smallest_step: float = 0.0) -> Axis:
    """Return an axis that spans the values in round ticks, `smallest_step` apart or more."""
    values = list(values)
    low, high = float(min(values)), float(max(values))
    span = high - low
    if span <= 1e-4 * abs(high):  # The values are all equal, or nearly so.
        span = abs(high) / 10 or 1
    least_step = max(span / 4, smallest_step)
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    if first == last:
        first -= 1
    return Axis([step * index for index in range(first, last + 1)])


def learning_curve(points: Sequence[tuple[float, float]]) -> Line | None:
    """Chart up to 400 evenly spaced (step, value) points. Return None if no value is finite."""
    finite = [(float(step), float(value)) for step, value in points if math.isfinite(value)]
    if not finite:
        return None
    kept = np.unique(np.linspace(0, len(finite) - 1, _MAX_POINTS).round().astype(int))
    steps, values = zip(*finite, strict=True)
    return Line(axis([0, 1, *steps], 1), axis(values), [finite[index] for index in kept])


class ScorePlot(NamedTuple):
    """A sweep's plot of scores against the values of one setting. x runs from 0 to 1."""

    y: Axis
    ticks: list[tuple[float, str, str]]  # x, value, shortened value
    points: list[tuple[float, str, float, float]]  # x, value, mean, standard deviation
    line: list[tuple[float, float]]  # x, best mean; empty unless the values are numbers
    logarithmic: bool


def score_plot(scores: Sequence[tuple[str, float, float]]) -> ScorePlot:
    """Plot a sweep's (setting's value, mean score, standard deviation over seeds) triples.

    Numbers that span a factor of 20 or more get a logarithmic axis. Values that are not numbers are
    spaced evenly, in the order in which they first occur.
    """
    values = list(dict.fromkeys(value for value, _, _ in scores))
    try:
        along = np.array(values, float)
    except ValueError:
        along = np.full(len(values), np.nan)
    numeric = bool(np.isfinite(along).all())
    logarithmic = numeric and 0 < 20 * along.min() <= along.max()
    if logarithmic:
        along = np.log(along)
    elif not numeric:
        along = np.arange(len(values))
    margin = 0.06 if numeric else 0.5 / len(values)
    along = margin + (1 - 2 * margin) * (along - along.min()) / (np.ptp(along) or 1)
    places = dict(sorted(zip(values, along.tolist(), strict=True), key=lambda pair: pair[1]))
    best = [
        (place, max(mean for other, mean, _ in scores if other == value))
        for value, place in places.items()
    ]
    return ScorePlot(
        y=axis((mean + side * std for _, mean, std in scores for side in (-1, 1)), 0.001),
        ticks=_ticks_that_fit(places, numeric),
        points=[(places[value], value, mean, std) for value, mean, std in scores],
        line=best if numeric else [],
        logarithmic=logarithmic,
    )


def _ticks_that_fit(places: dict[str, float], numeric: bool) -> list[tuple[float, str, str]]:
    """Label each value's place on the x axis, unless that label would overlap the one before."""
    ticks, previous_end = [], -1.0
    for value, place in places.items():
        shown = shorten(value, max(6, _TICK_CHARACTERS // len(places) - 1))
        if numeric and shown != value:
            shown = f"{float(value):.3g}"
        half_width = (display_width(shown) + 1) / _TICK_CHARACTERS / 2
        if place - half_width >= previous_end - 1e-9:
            ticks.append((place, value, shown))
            previous_end = place + half_width
    return ticks


class Heatmap(NamedTuple):
    """A confusion matrix to draw, with true labels in the rows and predictions in the columns."""

    labels: list[int]  # positions in the evaluation's names; an excerpt ends with OTHER
    names: list[str]
    counts: np.ndarray
    shares: np.ndarray  # counts, divided by the true label's number of rows
    caption: str

    @property
    def is_excerpt(self) -> bool:
        return OTHER in self.labels


def heatmap(evaluation: Evaluation, max_labels: int = READABLE_LABELS) -> Heatmap:
    """Return the confusion matrix, cut to the 20 most confused labels if it has over `max_labels`.

    A cut matrix has a last row and a last column for all the other labels, so that it keeps every
    error. The cell where those two meet counts only the errors among the other labels.
    """
    support = np.array([label.support for label in evaluation.per_class])
    labels = np.flatnonzero(support + [label.predicted for label in evaluation.per_class])
    matrix = evaluation.confusion
    caption, rest = "All labels", labels[:0]
    if len(labels) > max_labels:
        confused = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
        caption = f"The {_EXCERPT_LABELS} most confused of {len(labels):,} labels"
        ranked = labels[np.lexsort((-support[labels], -confused[labels]))]
        labels, rest = np.split(ranked, [_EXCERPT_LABELS])
    counts = matrix[labels][:, labels].toarray()
    rows = support[labels]
    positions = labels.tolist()
    names = [evaluation.per_class[label].name for label in labels]
    if len(rest):
        among = matrix[rest][:, rest]
        last_row = [*matrix[rest][:, labels].sum(axis=0), among.sum() - among.diagonal().sum()]
        counts = np.vstack([np.c_[counts, matrix[labels][:, rest].sum(axis=1)], last_row])
        rows = np.append(rows, support[rest].sum())
        positions.append(OTHER)
        names.append(f"other ({len(rest):,} labels)")
    shares = (counts / np.maximum(rows, 1)[:, None]).clip(max=1)
    return Heatmap(positions, names, counts, shares, caption)


class Piece(NamedTuple):
    """A stretch of a text whose characters all have the same shade."""

    text: str
    shade: int  # from -SHADES (against the prediction) to SHADES (for it)


def highlight(text: str, spans: Sequence[tuple[int, int, float]]) -> list[Piece]:
    """Cut a text into pieces, shaded by how much each contributed to a prediction.

    A span is (start, end, contribution), and a character gets the sum of the spans that cover it.
    Of a long text, only the stretch with the largest absolute contributions is kept.
    """
    weights = np.zeros(len(text))
    for start, end, contribution in spans:
        weights[start:end] += contribution
    first = _excerpt_start(np.abs(weights))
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


def _excerpt_start(evidence: np.ndarray) -> int:
    """Return the start of the window of `EXCERPT` characters with the largest sum of `evidence`."""
    if len(evidence) <= EXCERPT or not evidence.any():
        return 0
    running = np.concatenate([[0], np.cumsum(evidence)])
    within = running[EXCERPT:] - running[:-EXCERPT]
    # Among equally good stretches, the middle one has context on both sides.
    best = np.flatnonzero(within >= within.max() * (1 - 1e-9))
    return int(best[len(best) // 2])
