"""A sweep's jobs, gathered into settings that differ in more than their seeds, and ranked."""

import statistics
from dataclasses import dataclass, field
from typing import Any

# As the command and as Python name them.
SEEDS = ("seed", "data.split_seed", "split_seed")


@dataclass
class Job:
    """`overrides` are its settings as key=value, and `ranked_by` is a key of `scores`."""

    number: int
    folder: str
    overrides: list[str]
    error: str | None = "It did not finish."
    ranked_by: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The test scores' intervals, and the arguments of the `Bootstrap` that gave them.
    intervals: dict[str, list[float]] = field(default_factory=dict)
    bootstrap: dict[str, Any] = field(default_factory=dict)

    @property
    def score(self) -> float | None:
        return self.scores.get(self.ranked_by or "")

    @property
    def settings(self) -> dict[str, str]:
        pairs = (override.partition("=") for override in self.overrides)
        return {key.lstrip("+"): value for key, _, value in pairs}

    @property
    def seeds(self) -> tuple[str | None, ...]:
        return tuple(map(self.settings.get, SEEDS))


@dataclass
class Setting:
    """The finished jobs that differ only in their seeds.

    `p` is the corrected p-value of its test score against the chosen setting's, and `worse` says
    whether that is significantly lower. Both are None if the two could not be tested.
    """

    values: dict[str, str]
    jobs: list[Job]
    intervals: dict[str, Any] = field(default_factory=dict)
    p: float | None = None
    worse: bool | None = None

    @property
    def ranked_by(self) -> str:
        return self.jobs[0].ranked_by or ""

    @property
    def score(self) -> float:
        return self.mean(self.ranked_by)

    def mean(self, key: str) -> float:
        return statistics.fmean(job.scores[key] for job in self.jobs)

    def std(self, key: str) -> float | None:
        """Return the sample standard deviation over the seeds, if there are several."""
        return statistics.stdev(job.scores[key] for job in self.jobs) if self.jobs[1:] else None


def ranked(jobs: list[Job]) -> list[Setting]:
    """Return the settings by their mean held-out score, the best first."""
    found: dict[Any, Setting] = {}
    for job in sorted(jobs, key=lambda job: job.number):
        if not job.error:
            values = {key: value for key, value in job.settings.items() if key not in SEEDS}
            found.setdefault(frozenset(values.items()), Setting(values, [])).jobs.append(job)
    return sorted(found.values(), key=lambda setting: -setting.score)
