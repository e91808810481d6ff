"""Axes and coordinates for the charts that the templates draw."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from textclf_torch._core.formatting import display_width, shorten

_MAX_POINTS = 400
# The number of characters that fit under a chart's x axis.
_TICK_CHARACTERS = 44


class Axis(NamedTuple):
    ticks: list[float]

    def at(self, value: float) -> float:
        """Return how far along the axis a value lies, in percent."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


UNIT = Axis([0, 0.25, 0.5, 0.75, 1])


class Line(NamedTuple):
    x: Axis
    y: Axis
    points: list[tuple[float, float]]


def axis(values: Iterable[float], smallest_step: float = 0.0) -> Axis:
    """Return an axis of a few round ticks that spans the values."""
    values = list(values)
    low, high = float(min(values)), float(max(values))
    span = high - low if high - low > 1e-4 * abs(high) else abs(high) / 10 or 1
    least_step = max(span / 4, smallest_step)
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    if first == last:
        first -= 1
    return Axis([step * index for index in range(first, last + 1)])


def learning_curve(points: Sequence[tuple[float, float]]) -> Line | None:
    """Return a curve's finite points, thinned, on axes that fit them."""
    finite = [(float(step), float(value)) for step, value in points if math.isfinite(value)]
    if not finite:
        return None
    kept = np.unique(np.linspace(0, len(finite) - 1, _MAX_POINTS).round().astype(int))
    steps, values = zip(*finite, strict=True)
    return Line(axis([0, 1, *steps], 1), axis(values), [finite[index] for index in kept])


class ScorePlot(NamedTuple):
    """A plot of scores against the values of one setting. x runs from 0 to 1."""

    y: Axis
    ticks: list[tuple[float, str, str]]  # x, value, shortened value
    points: list[tuple[float, str, float, float]]  # x, value, mean, standard deviation
    line: list[tuple[float, float]]  # x, best mean; empty unless the values are numbers
    logarithmic: bool


def score_plot(scores: Sequence[tuple[str, float, float]]) -> ScorePlot:
    """Plot (value, mean, standard deviation). Values that are not numbers keep their order."""
    values = list(dict.fromkeys(value for value, _, _ in scores))
    try:
        along = np.array(values, float)
    except ValueError:
        along = np.full(len(values), np.nan)
    numeric = bool(np.isfinite(along).all())
    logarithmic = numeric and 0 < 20 * along.min() <= along.max()
    along = np.log(along) if logarithmic else along if numeric else np.arange(len(values))
    margin = 0.06 if numeric else 0.5 / len(values)
    along = margin + (1 - 2 * margin) * (along - along.min()) / (np.ptp(along) or 1)
    places = dict(sorted(zip(values, along.tolist(), strict=True), key=lambda pair: pair[1]))
    ticks, end = [], -1.0
    for value, place in places.items():
        shown = shorten(value, max(6, _TICK_CHARACTERS // len(values) - 1))
        shown = f"{float(value):.3g}" if numeric and shown != value else shown
        half = (display_width(shown) + 1) / _TICK_CHARACTERS / 2
        if place - half >= end - 1e-9:
            ticks.append((place, value, shown))
            end = place + half
    best = [(places[one], max(mean for value, mean, _ in scores if value == one)) for one in places]
    y = axis((mean + side * std for _, mean, std in scores for side in (-1, 1)), 0.001)
    points = [(places[value], value, mean, std) for value, mean, std in scores]
    return ScorePlot(y, ticks, points, best if numeric else [], logarithmic)
