"""Axes and coordinates for the charts that the templates draw."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_MAX_POINTS = 400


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
    rough = max(span / 4, smallest_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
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
