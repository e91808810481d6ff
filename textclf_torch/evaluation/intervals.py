"""The `Interval` type, the bootstrap's settings, and Wilson's interval for a proportion."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from textclf_torch._core.validation import Size, checked_fields
from textclf_torch.settings.command_settings import Confidence, Resamples


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Bootstrap:
    """The number of bootstrap resamples, the intervals' confidence level, and the random seed.

    With `resamples=0`, no bootstrap intervals are computed.
    """

    resamples: Resamples
    confidence: Confidence
    seed: Size

    def __post_init__(self) -> None:
        checked_fields(self)

    @property
    def level(self) -> str:
        """The confidence level as text, such as "95%"."""
        return f"{100 * self.confidence:g}%"


def wilson(successes: float, trials: float, confidence: float) -> Interval:
    """Return Wilson's interval for the proportion successes / trials, or [0, 1] with no trials."""
    if trials == 0:
        return Interval(0.0, 1.0)
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * (successes * (trials - successes) / trials + z**2 / 4) ** 0.5 / (trials + z**2)
    return Interval(
        0.0 if successes == 0 else centre - half, 1.0 if successes == trials else centre + half
    )
