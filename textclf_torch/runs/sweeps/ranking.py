"""Group a sweep's jobs that differ only in their seeds into configurations, and rank those."""

import statistics
from dataclasses import dataclass, field
from typing import Any

# The seeds' names, on the command line and in Python.
SEEDS = ("seed", "data.split_seed", "split_seed")
# Keys that end in these names choose the data set. Different data sets are ranked separately.
_DATA_KEYS = {"data", "train", "train_labels", "label", "exclude_labels", "archive", "strip"}


@dataclass
class Job:
    """One run of a sweep. `overrides` are key=value texts, and `ranked_by` is a key of `scores`."""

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
    # Whether one file is both the validation and the test rows, so that no test would be fair.
    ranked_on_test: bool = False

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

    `p` is the corrected p-value of the test score against the best configuration's. `worse` and
    `better` say whether the score is significantly lower or higher. All are None with no test.
    """

    values: dict[str, str]
    jobs: list[Job]
    intervals: dict[str, Any] = field(default_factory=dict)
    p: float | None = None
    worse: bool | None = None
    better: bool | None = None

    @property
    def ranked_by(self) -> str:
        return self.jobs[0].ranked_by or ""

    @property
    def score(self) -> float:
        return self.mean(self.ranked_by)

    @property
    def tested(self) -> str:
        """The key of the test score in the metric that ranks."""
        return f"test_{self.ranked_by.partition('_')[2]}"

    @property
    def data_set(self) -> tuple[tuple[str, str], ...]:
        """The (key, value) pairs that choose the training rows and their labels."""
        return tuple(one for one in self.values.items() if one[0].rpartition(".")[2] in _DATA_KEYS)

    def mean(self, key: str) -> float:
        return statistics.fmean(job.scores[key] for job in self.jobs)

    def std(self, key: str) -> float | None:
        """Return the sample standard deviation over the seeds, if there are several."""
        return statistics.stdev(job.scores[key] for job in self.jobs) if self.jobs[1:] else None


def ranked(jobs: list[Job]) -> list[Configuration]:
    """Return the configurations, one data set after another, best mean held-out score first."""
    by_values: dict[Any, Configuration] = {}
    for job in sorted(jobs, key=lambda job: job.number):
        if not job.error:
            values = {key: value for key, value in job.settings.items() if key not in SEEDS}
            one = by_values.setdefault(frozenset(values.items()), Configuration(values, []))
            one.jobs.append(job)
    groups = by_data_set(list(by_values.values()))
    return [one for group in groups for one in sorted(group, key=lambda one: -one.score)]


def by_data_set(configurations: list[Configuration]) -> list[list[Configuration]]:
    """Group the configurations by data set, and keep their order."""
    groups: dict[Any, list[Configuration]] = {}
    for one in configurations:
        groups.setdefault(one.data_set, []).append(one)
    return list(groups.values())


def with_ranks(configurations: list[Configuration]) -> list[tuple[int, Configuration]]:
    """Pair each ranked configuration with its rank within its data set, counting from 1."""
    return [pair for group in by_data_set(configurations) for pair in enumerate(group, start=1)]
