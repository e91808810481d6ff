"""Rank a sweep's jobs on held-out rows, and check the winner's lead on the test rows.

Here "held-out" means validation rows or cross-validation folds. Jobs that differ only in their
seeds form one configuration, which the output calls a "setting". Configurations that were scored on
different held-out rows count as different data sets, and each data set is ranked separately.
"""

import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import count_of, listing, shell_join
from textclf_torch.evaluation import System
from textclf_torch.evaluation.comparing.comparison import compare_means, mean_intervals
from textclf_torch.evaluation.comparing.data_sets import Cell, data_set_names, data_set_table
from textclf_torch.evaluation.comparing.results import DataSetTable
from textclf_torch.evaluation.formatting import p_text, score_title
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.evaluation.significance import adjust_p_values
from textclf_torch.report.comparison_pages import Winner
from textclf_torch.runs.comparison import SEEDS, read_system
from textclf_torch.settings.run_config import RunConfig

# Jobs that differ in these data settings can still be ranked against each other. Any other setting
# of reading or splitting can change which held-out rows score a job, or the labels of those rows.
_SAME_ROWS = {"text", "test", "test_labels", "unlabelled", "label_names", "split_seed"}
_SAME_ROWS |= {"streaming", "scratch", "decimal"}


def row_settings(config: RunConfig) -> dict[str, str]:
    """Return the settings that decide which held-out rows score a job, as text.

    Jobs that differ in any of these belong to different data sets, and are ranked separately.
    """
    values = vars(config.data) | vars(config.reading) | vars(config.cv)
    return {name: repr(value) for name, value in values.items() if name not in _SAME_ROWS}


@dataclass
class Job:
    """One training run of a sweep. `overrides` are its settings as "key=value" texts.

    `scores` has keys such as "validation_accuracy" and "test_macro_f1", and `ranked_by` is the key
    to rank by. `error` is None once the job has succeeded.
    """

    number: int
    folder: str
    overrides: list[str]
    error: str | None = "The job did not finish."
    ranked_by: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The intervals of the test scores, and the arguments of the `Bootstrap` that computed them.
    intervals: dict[str, list[float]] = field(default_factory=dict)
    bootstrap: dict[str, Any] = field(default_factory=dict)
    # Whether the validation file is also the test file. The test rows have then chosen the winner,
    # so they cannot also test it.
    ranked_on_test: bool = False
    # The result of `row_settings`.
    rows: dict[str, str] = field(default_factory=dict)
    # For a winner that was trained again with the validation rows: that run's folder and test
    # score.
    refit_folder: str | None = None
    refit_score: float | None = None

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
    """The finished jobs of a sweep that differ only in their seeds. Its scores are their means.

    `p` is the corrected p-value of the difference between its test score and the winner's. `worse`
    and `better` say whether its score is significantly lower or higher than the winner's. All three
    are None for the winner itself, and if no test was possible.
    """

    values: dict[str, str]
    jobs: list[Job]
    intervals: dict[str, Interval] = field(default_factory=dict)
    p: float | None = None
    worse: bool | None = None
    better: bool | None = None
    # In a sweep over several data sets, the (key, value) overrides that choose this one.
    data_set: tuple[tuple[str, str], ...] = ()

    @property
    def ranked_by(self) -> str:
        return self.jobs[0].ranked_by or ""

    @property
    def score(self) -> float:
        return self.mean(self.ranked_by)

    @property
    def tested(self) -> str:
        """The test-set version of the ranking score, such as "test_accuracy" for "cv_accuracy"."""
        return f"test_{self.ranked_by.partition('_')[2]}"

    def mean(self, key: str) -> float:
        return statistics.fmean(job.scores[key] for job in self.jobs)

    def std(self, key: str) -> float | None:
        """Return the sample standard deviation over the seeds, if there are several."""
        if len(self.jobs) < 2:
            return None
        return statistics.stdev(job.scores[key] for job in self.jobs)


def ranked(jobs: list[Job]) -> list[Configuration]:
    """Group the successful jobs into configurations, and return those in order of rank.

    The data sets come one after another, each with its best mean held-out score first.
    """
    by_values: dict[frozenset[tuple[str, str]], Configuration] = {}
    for job in sorted(jobs, key=lambda job: job.number):
        if not job.error:
            values = {key: value for key, value in job.settings.items() if key not in SEEDS}
            key = frozenset(values.items())
            by_values.setdefault(key, Configuration(values, [])).jobs.append(job)
    groups = by_data_set(list(by_values.values()))
    _name_data_sets(groups)
    for group in groups:
        group.sort(key=lambda configuration: -configuration.score)
    return [configuration for group in groups for configuration in group]


def _name_data_sets(groups: list[list[Configuration]]) -> None:
    """Set each configuration's `data_set` to the overrides that choose its data set.

    Those are the overrides that differ between the groups, but not within any group.
    """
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
    groups: dict[tuple[tuple[str, str], ...], list[Configuration]] = {}
    for configuration in configurations:
        groups.setdefault(tuple(configuration.jobs[0].rows.items()), []).append(configuration)
    return list(groups.values())


def with_ranks(configurations: list[Configuration]) -> list[tuple[int, Configuration]]:
    """Pair each ranked configuration with its rank within its data set, counting from 1."""
    return [pair for group in by_data_set(configurations) for pair in enumerate(group, start=1)]


def add_tests(configurations: list[Configuration]) -> None:
    """Test each configuration against its data set's winner, and set its confidence intervals.

    The winner was chosen on held-out rows, and is tested on the test rows. Holm's correction covers
    the tests of all data sets together.
    """
    tests = [test for group in by_data_set(configurations) for test in _tests_against_winner(group)]
    p_values = adjust_p_values([p for *_, p in tests], "holm")
    for (configuration, winners_lead, _), p in zip(tests, p_values, strict=True):
        significant = p < _alpha(configuration)
        configuration.p = p
        configuration.worse = significant and winners_lead > 0
        configuration.better = significant and winners_lead < 0


def _tests_against_winner(group: list[Configuration]) -> list[tuple[Configuration, float, float]]:
    """Return (configuration, the winner's lead over it, p-value) for each that can be tested.

    The winner is the first of `group`. Two configurations are compared on the seeds that both ran
    with. This also sets each configuration's `intervals`, while its predictions are in memory.
    """
    winner = group[0]
    bootstrap = Bootstrap(**winner.jobs[0].bootstrap)
    metric = winner.tested.removeprefix("test_")
    winners_runs = _runs_by_seeds(winner)
    tests = []
    for configuration in group:
        runs = winners_runs if configuration is winner else _runs_by_seeds(configuration)
        saved = configuration.jobs[0].intervals
        if len(runs) > 1 and saved:
            configuration.intervals = mean_intervals(list(runs.values()), bootstrap)
        else:
            configuration.intervals = {key: Interval(*ends) for key, ends in saved.items()}
        shared = [seeds for seeds in winners_runs if seeds in runs]
        if configuration is winner or not shared or winner.jobs[0].ranked_on_test:
            continue
        first = [winners_runs[seeds] for seeds in shared]
        second = [runs[seeds] for seeds in shared]
        if result := compare_means(first, second, metric, bootstrap):
            lead, p = result
            tests.append((configuration, lead, p))
    return tests


def _runs_by_seeds(configuration: Configuration) -> dict[tuple[str | None, ...], System]:
    """Read the test predictions of a configuration's jobs, and return them by the jobs' seeds."""
    tested = (job for job in configuration.jobs if "test_accuracy" in job.scores)
    return {job.seeds: read_system(str(job.number), Path(job.folder)) for job in tested}


def winners(configurations: list[Configuration], swept: list[str]) -> list[Winner]:
    """Return the best job of each data set, with a verdict on whether its lead is significant.

    If the sweep varied only the data set, there is nothing to rank and the result is empty.
    """
    groups = by_data_set(configurations)
    if len(groups) > 1 and len(groups) == len(configurations):
        return []
    best = []
    for winner, *others in groups:
        job = winner.jobs[0]
        data_set = " ".join(f"{key}={value}" for key, value in winner.data_set if key in swept)
        heading = f"Best on {data_set}: job {job.number}" if data_set else f"Best: job {job.number}"
        if len(winner.jobs) > 1:
            heading += " (the first seed of the best setting)"
        overrides = shell_join(*(text for text in job.overrides if not text.startswith("sweep")))
        verdict = _verdict(winner, others, swept)
        clear = all(other.worse for other in others)
        best.append(
            Winner(heading, job.folder, overrides or "(none)", verdict, clear, _refit(winner))
        )
    return best


def _refit(winner: Configuration) -> str:
    job = winner.jobs[0]
    if job.refit_folder is None:
        return ""
    text = f"Of this sweep's models, use the one in {job.refit_folder}. It has the winner's "
    text += "settings, and was trained again on the training and validation rows together."
    if job.refit_score is not None:
        text += f" That took its {title_of(winner.tested)} from "
        text += f"{job.scores[winner.tested]:.3f} to {job.refit_score:.3f}."
    return text


def _verdict(winner: Configuration, others: list[Configuration], swept: list[str]) -> str:
    """Say in words whether the test rows confirm the lead that the winner had on held-out rows."""
    if not others:
        return ""
    if winner.tested not in winner.jobs[0].scores:
        return "There are no test rows to confirm that the winner is really better than the others."
    if winner.jobs[0].ranked_on_test:
        return (
            "The winner was chosen on the test rows, which are also the validation rows, so those "
            "rows cannot test its lead."
        )
    score = title_of(winner.tested)
    n_worse = sum(bool(other.worse) for other in others)
    if n_worse == len(others):
        return (
            f"The winner's lead is real: its {score} is significantly higher than that of every "
            "other setting."
        )

    def names(configurations: list[Configuration]) -> str:
        shown = [
            _name(other, swept) + (f" ({p_text(other.p)})" if other.p else "")
            for other in configurations
        ]
        return listing(shown, 3)

    sentences = []
    if better := [other for other in others if other.better]:
        sentences.append(
            f"The winner's lead did not hold on the test rows: {score} is significantly higher "
            f"with {names(better)}."
        )
    if close := [other for other in others if other.worse is False and not other.better]:
        sentences.append(
            f"The test rows cannot tell the winner from {names(close)}: a difference in {score} of "
            "that size could arise by chance, so those settings may be just as good."
        )
    if n_worse:
        sentences.append(
            f"The winner is significantly better than {count_of(n_worse, 'other setting')}."
        )
    if untested := [other for other in others if other.p is None]:
        sentences.append(
            f"The winner could not be tested against {names(untested)}, because their test rows "
            "differ or there are too few resamples."
        )
    return " ".join(sentences)


def over_data_sets(configurations: list[Configuration], swept: list[str]) -> DataSetTable | None:
    """Tabulate each configuration's score on each data set, if there are several of both."""
    groups = by_data_set(configurations)
    if not 1 < len(groups) < len(configurations):
        return None
    columns, keys = [], []
    for group in groups:
        winner, *others = group
        has_test = all(winner.tested in member.jobs[0].scores for member in group)
        key = winner.tested if has_test else winner.ranked_by
        keys.append(key)
        tested = [other for other in others if other.p is not None]
        winner_is_beaten = any(other.better for other in tested) if tested else None
        column = {}
        for member in group:
            if key in member.jobs[0].scores:
                worse = winner_is_beaten if member is winner else member.worse
                column[_name(member, swept)] = Cell(member.mean(key), worse)
        columns.append(column)
    names = data_set_names([dict(group[0].data_set) for group in groups])
    if len(set(keys)) > 1:
        names = [f"{name} ({title_of(key)})" for name, key in zip(names, keys, strict=True)]
    caption = (
        f"Scores are {' or '.join(dict.fromkeys(map(title_of, keys)))}. ↓ Significantly worse, "
        "in two-sided paired tests between each data set's chosen setting and its other settings, "
        f"at {_alpha(configurations[0]):.3g} with Holm's correction over all data sets."
    )
    return data_set_table(names, columns, caption)


def title_of(key: str) -> str:
    """Return the title of a job's score, as in "cross-validated macro F1" for "cv_macro_f1"."""
    return score_title(key).replace("cv ", "cross-validated ")


def _name(configuration: Configuration, swept: list[str]) -> str:
    """Name a configuration by its swept overrides, leaving out those that choose the data set."""
    overrides = [
        f"{key}={value}"
        for key, value in configuration.values.items()
        if key in swept and (key, value) not in configuration.data_set
    ]
    return " ".join(overrides) or "(defaults)"


def _alpha(configuration: Configuration) -> float:
    """Return the significance level, which is 1 minus the intervals' confidence level."""
    return float(1 - configuration.jobs[0].bootstrap["confidence"])
