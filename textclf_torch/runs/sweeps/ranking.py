"""A sweep's jobs, gathered into settings that differ in more than their seeds, and ranked."""

import statistics
from dataclasses import dataclass, field
from typing import Any

# As the command and as Python name them.
SEEDS = ("seed", "data.split_seed", "split_seed")
# Scores on different data do not rank against each other. These are the last parts of the keys.
_OF_THE_DATA = {"data", "train", "train_labels", "label", "exclude_labels", "archive", "strip"}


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
class Configuration:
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

    @property
    def data_set(self) -> tuple[tuple[str, str], ...]:
        """The values that say which rows and labels it was trained on."""
        return tuple(
            one for one in self.values.items() if one[0].rpartition(".")[2] in _OF_THE_DATA
        )

    def mean(self, key: str) -> float:
        return statistics.fmean(job.scores[key] for job in self.jobs)

    def std(self, key: str) -> float | None:
        """Return the sample standard deviation over the seeds, if there are several."""
        return statistics.stdev(job.scores[key] for job in self.jobs) if self.jobs[1:] else None


def ranked(jobs: list[Job]) -> list[Configuration]:
    """Return each data set's settings in turn, by their mean held-out score, the best first."""
    found: dict[Any, Configuration] = {}
    for job in sorted(jobs, key=lambda job: job.number):
        if not job.error:
            values = {key: value for key, value in job.settings.items() if key not in SEEDS}
            found.setdefault(frozenset(values.items()), Configuration(values, [])).jobs.append(job)
    sets = by_data_set(list(found.values()))
    return [one for own in sets for one in sorted(own, key=lambda setting: -setting.score)]


def by_data_set(settings: list[Configuration]) -> list[list[Configuration]]:
    """Return the settings of each data set, in their order."""
    found: dict[Any, list[Configuration]] = {}
    for setting in settings:
        found.setdefault(setting.data_set, []).append(setting)
    return list(found.values())


def with_ranks(settings: list[Configuration]) -> list[tuple[int, Configuration]]:
    """Return ranked settings, each after its place among those of its data set, from 1."""
    return [pair for own in by_data_set(settings) for pair in enumerate(own, start=1)]
