"""Group a sweep's jobs that differ only in their seeds into configurations, and rank those."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from textclf_torch.settings.run_config import RunConfig

# The seeds' names, on the command line and in Python.
SEEDS = ("seed", "data.split_seed", "split_seed")
# Any other setting of reading or splitting can change the rows that score a job, or their labels.
_SAME_ROWS = {"text", "test", "test_labels", "unlabelled", "label_names", "split_seed"}
_SAME_ROWS |= {"streaming", "scratch", "decimal"}


def row_settings(config: RunConfig) -> dict[str, str]:
    """Return the settings that decide which rows score a job. Jobs that differ are ranked apart."""
    values = vars(config.data) | vars(config.reading) | vars(config.cv)
    return {name: repr(value) for name, value in values.items() if name not in _SAME_ROWS}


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
    # The result of `row_settings`.
    rows: dict[str, str] = field(default_factory=dict)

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
    # The swept (key, value) pairs that tell this configuration's data set from the others.
    data_set: tuple[tuple[str, str], ...] = ()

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
    _name_data_sets(groups)
    return [one for group in groups for one in sorted(group, key=lambda one: -one.score)]


def _name_data_sets(groups: list[list[Configuration]]) -> None:
    """Set each `data_set` to the overrides that are constant within groups and differ between."""
    everything = [configuration for group in groups for configuration in group]

    def varies(key: str, configurations: list[Configuration]) -> bool:
        return len({configuration.values.get(key) for configuration in configurations}) > 1

    keys = {key for configuration in everything for key in configuration.values}
    keys = {key for key in keys if varies(key, everything)}
    keys = {key for key in keys if not any(varies(key, group) for group in groups)}
    for configuration in everything:
        overrides = configuration.values.items()
        configuration.data_set = tuple((key, value) for key, value in overrides if key in keys)


def by_data_set(configurations: list[Configuration]) -> list[list[Configuration]]:
    """Group the configurations by data set, and keep their order."""
    groups: dict[Any, list[Configuration]] = {}
    for one in configurations:
        groups.setdefault(tuple(one.jobs[0].rows.items()), []).append(one)
    return list(groups.values())


def with_ranks(configurations: list[Configuration]) -> list[tuple[int, Configuration]]:
    """Pair each ranked configuration with its rank within its data set, counting from 1."""
    return [pair for group in by_data_set(configurations) for pair in enumerate(group, start=1)]
