"""Intervals and their settings. Checking a config imports this, so it needs no NumPy."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from textclf_torch.errors import InputError

RESAMPLES = 10_000
CONFIDENCE = 0.95
BETA = 2.0


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Bootstrap:
    """The bootstrap's settings. With no resamples there are no bootstrap intervals."""

    resamples: int
    confidence: float
    seed: int

    def __post_init__(self) -> None:
        if not 0 <= self.resamples <= 1_000_000:
            raise InputError(f"`resamples` must be from 0 to 1,000,000, not {self.resamples}.")
        if not 0 < self.confidence < 1:
            raise InputError(
                f"`confidence` must be a fraction such as 0.95, not {self.confidence}."
            )
        if self.seed < 0:
            raise InputError(f"The bootstrap's seed must be 0 or more, not {self.seed}.")

    @property
    def level(self) -> str:
        return f"{100 * self.confidence:g}%"


def check_beta(beta: float) -> float:
    if not 0 < beta < 1e6:
        raise InputError(f"`beta` must be a positive number, such as 2, not {beta}.")
    return float(beta)


def wilson(successes: float, trials: float, confidence: float) -> Interval:
    """Return Wilson's score interval; with no trials, nothing is known and it is [0, 1]."""
    if trials == 0:
        return Interval(0.0, 1.0)
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * (successes * (trials - successes) / trials + z**2 / 4) ** 0.5 / (trials + z**2)
    return Interval(
        0.0 if successes == 0 else centre - half, 1.0 if successes == trials else centre + half
    )
