"""Run a sweep: train one job for each combination of settings, and rank them on held-out rows."""

import json
import shutil
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import ResultTable, printable, shell_join, shorten
from textclf_torch.data.writers.text import open_csv
from textclf_torch.errors import InputError
from textclf_torch.evaluation.comparing.results import DataSetTable
from textclf_torch.evaluation.ordinal import ORDINAL_METRICS
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.evaluation.sections import table_lines
from textclf_torch.evaluation.summary import data_set_lines
from textclf_torch.model.files import BEST
from textclf_torch.runs import run_folder
from textclf_torch.runs.comparison import SEEDS
from textclf_torch.runs.messages import USER_ERRORS, describe_error
from textclf_torch.runs.rows.dataset import Workspace
from textclf_torch.runs.rows.sources import accepts_tables
from textclf_torch.runs.sweeps import ranking
from textclf_torch.runs.sweeps.ranking import Configuration, Job, by_data_set, with_ranks
from textclf_torch.runs.training.command import run_training, training_config
from textclf_torch.settings import instantiate
from textclf_torch.settings.run_config import (
    RunConfig,
    defaults,
    refuse_unknown_settings,
    under_torchrun,
)

# Each job writes its result to a JSON file in this subfolder. So the finished jobs can be ranked
# even if they ran in other processes, or if Hydra's launcher crashed.
_RECORDS = ".jobs"
SettingsOf = Callable[[Job], dict[str, Any]]


@dataclass
class Sweep(ResultTable):
    """A finished sweep. `jobs` are in order of rank within each data set, with failed jobs last.

    `to_frame` gives summary.csv, which has a row for each job. `settings` has the rows of
    settings.csv: one `Configuration` for each group of jobs that differ only in their seeds.
    """

    folder: Path
    jobs: list[Job]
    settings: list[Configuration]

    @cached_property
    def swept(self) -> list[str]:
        """The keys of the settings that differ between the jobs."""
        keys = dict.fromkeys(key for job in self.jobs for key in job.settings)
        return [key for key in keys if len({job.settings.get(key) for job in self.jobs}) > 1]

    @property
    def best_folder(self) -> Path | None:
        """The run to use: the winner as it was trained again on all its rows, or else its job."""
        if not self.settings:
            return None
        winner = self.settings[0].jobs[0]
        return Path(winner.refit_folder or winner.folder)

    @property
    def swept_but_seeds(self) -> list[str]:
        return [key for key in self.swept if key not in SEEDS]

    @property
    def data_sets(self) -> DataSetTable | None:
        """Each configuration's score on each data set, or None unless there are several of both."""
        return ranking.over_data_sets(self.settings, self.swept_but_seeds)

    def records(self) -> list[dict[str, Any]]:
        ranks = {
            job.number: rank for rank, setting in with_ranks(self.settings) for job in setting.jobs
        }
        scores = dict.fromkeys(key for job in self.jobs for key in job.scores)
        return [
            {"rank": ranks.get(job.number), "job": job.number}
            | {"status": "failed" if job.error else "ok"}
            | {key: job.settings.get(key) for key in self.swept}
            | {"ranked_by": job.ranked_by, "score": job.score}
            | {key: job.scores.get(key) for key in scores}
            | {"folder": job.folder, "overrides": shell_join(*job.overrides), "error": job.error}
            for job in self.jobs
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"jobs": self.records(), "trouble": self.problems()}

    def problems(self) -> list[str]:
        """Return a line for each warning, and for each job that failed."""
        # Ranking over several seeds is fair only if every configuration ran with the same seeds.
        seeds = {frozenset(job.seeds for job in setting.jobs) for setting in self.settings}
        lines = [
            f"Warning: {key} changes the held-out rows, but not every setting was run with all of "
            "its values, so the ranks are not like for like."
            for key in self.swept
            if key.endswith("split_seed") and len(seeds) > 1
        ]
        finished = [job for job in self.jobs if not job.error]
        for note in dict.fromkeys(note for job in finished for note in job.notes):
            numbers = sorted(job.number for job in finished if note in job.notes)
            which = f" (job {', '.join(map(str, numbers))})" if len(numbers) < len(finished) else ""
            lines.append(f"Warning{which}: {note}")
        for job in self.jobs[len(finished) :]:
            lines.append(f"Job {job.number} failed ({shell_join(*job.overrides)}): {job.error}")
        return lines

    def summary(self) -> str:
        """Return the ranking, the winners and the files' paths, as the command prints them."""
        lines = table_lines(self._ranking_rows())
        for best in ranking.winners(self.settings, self.swept_but_seeds):
            lines += ["", printable(f"{best.heading}, in {best.folder}")]
            lines.append(f"Its overrides: {best.overrides}")
            if best.verdict:
                lines.append(printable(best.verdict))
            if best.refit:
                lines.append(printable(best.refit))
        if len(by_data_set(self.settings)) > 1:
            lines += ["", "Each data set is ranked separately, since it has its own rows."]
        if self.data_sets:
            lines += ["", *data_set_lines(self.data_sets)]
        lines += ["", f"Summary: {self.folder / run_folder.SUMMARY}"]
        if self.settings:
            lines.append(f"Report:  {self.folder / run_folder.REPORT}")
        return "\n".join(lines)

    def _ranking_rows(self) -> list[list[str]]:
        """Return the cells of the printed ranking: a header, the settings, then the failed jobs."""
        measures = dict.fromkeys(job.ranked_by for job in self.jobs if job.ranked_by)
        title = " / ".join(measure.replace("_", " ", 1) for measure in measures) or "score"
        keys = self.swept_but_seeds
        has_seeds = any(len(setting.jobs) > 1 for setting in self.settings)
        rows = [["rank", "jobs" if has_seeds else "job", *keys, title]]
        for rank, setting in with_ranks(self.settings):
            std = setting.std(setting.ranked_by)
            score = f"{setting.score:.4f}" + ("" if std is None else f" ± {std:.4f}")
            numbers = shorten(",".join(str(job.number) for job in setting.jobs), 20)
            rows.append([str(rank), numbers, *(setting.values.get(key, "") for key in keys), score])
        for job in self.jobs:
            if job.error:
                values = (job.settings.get(key, "") for key in keys)
                rows.append(["-", str(job.number), *values, "failed"])
        return rows

    _footnotes = problems


@accepts_tables
def sweep(grid: Mapping[str, Iterable[Any]], folder: Any = None, **settings: Any) -> Sweep:
    """Train with every combination of some settings, and rank them on held-out training rows.

    Parameters
    ----------
    grid : dict
        The values to try, by the name of the setting. Scores are averaged over the values of
        `seed` and `split_seed`.
    folder : path, optional
        The folder that holds each job's run folder. By default it is a new folder in outputs/.
    **settings
        The settings that all jobs share, as for `train`.

    Examples
    --------
    >>> sweep({"C": [0.01, 10]}, train="tickets.csv").jobs[0].overrides
    ['C=10']
    """
    folder = run_folder.choose(folder, "sweep")
    values = {name: list(grid[name]) for name in grid}
    refuse_unknown_settings("train", settings | values)
    choices = map(_with_overrides, values, values.values())
    by_job: list[dict[str, Any]] = []
    with claiming_sweep(folder):
        settings_of: SettingsOf | None = None
        try:
            for number, chosen in enumerate(product(*choices)):
                varied = dict(zip(values, (value for _, value in chosen), strict=True))
                job = Job(number, str(folder / str(number)), [text for text, _ in chosen])
                by_job.append(settings | varied)
                run_job(folder, job, partial(dict, by_job[-1]), verbose=False)
            settings_of = lambda job: by_job[job.number]  # noqa: E731
        finally:
            result = write_summary(folder, settings_of)
    return result


def _with_overrides(name: str, values: list[Any]) -> list[tuple[str, Any]]:
    """Return ("name=value", value) for each value of a swept setting.

    Custom objects, such as two lambdas, can have the same text. Repeats get a suffix like " (2)".
    """
    pairs = []
    seen: Counter[str] = Counter()
    for value in values:
        custom = name in instantiate.NAMES and instantiate.is_custom(value)
        text = f"{name}={instantiate.describe(value) if custom else value}"
        seen[text] += 1
        pairs.append((f"{text} ({seen[text]})" if custom and seen[text] > 1 else text, value))
    return pairs


def claiming_sweep(folder: Path) -> AbstractContextManager[Any]:
    """Return a context manager that reserves the folder for a sweep, or refuses a used one."""
    if under_torchrun():
        raise InputError("A sweep cannot run under torchrun. Use hydra/launcher=joblib or slurm.")
    marker = run_folder.SWEEP_CONFIG
    return run_folder.claiming(folder, "", marker=marker, also=run_folder.SWEEP_TABLES)


def run_job(
    sweep: Path, job: Job, settings: Callable[[], dict[str, Any]], *, verbose: bool
) -> None:
    """Train one job, and write its result or its error to a record in the `sweep` folder.

    `settings` is a function that returns the job's settings, so that an error in composing them
    fails only this job.
    """
    record = sweep / _RECORDS / f"{job.number}.json"
    run_folder.write_json(record, asdict(job))
    try:
        config = training_config(settings(), in_sweep=True, verbose=verbose)
        if config.recovery.resume is not None:
            raise InputError("`resume` continues a single run, not a sweep. Remove it.")
        run = run_training(config, Path(job.folder), _workspace(sweep), show_warnings=False)
        assert run is not None
        _fill_in(job, run.metrics, config.with_absolute_paths())
    except USER_ERRORS as error:
        job.error = describe_error(error)
    except Exception as error:
        # An unexpected error fails only this job, so that the other jobs' results are kept.
        traceback.print_exc()
        job.error = f"{type(error).__name__}: {error}"
    run_folder.write_json(record, asdict(job))


def _fill_in(job: Job, metrics: dict[str, Any], config: RunConfig) -> None:
    """Copy into `job` what the ranking needs from its run's metrics.json and settings."""
    if "cv" not in metrics and "validation" not in metrics:
        raise InputError(f"{metrics['data']['too_few_to_test']} So this job cannot be ranked.")
    metric: str = config.sweep.sweep_metric or config.fit.metric
    if not config.sweep.sweep_metric and metric == "accuracy" and metrics["data"]["multilabel"]:
        metric = "micro_f1"
    keys = [*METRICS, *ORDINAL_METRICS] if metrics["data"]["ordered"] else list(METRICS)
    if not config.sweep.sweep_metric and metric == "accuracy" and metrics["data"]["ordered"]:
        metric = "quadratic_kappa"
    parts = [part for part in ("cv", "validation", "test") if part in metrics]
    job.error = None
    job.scores = {f"{part}_{key}": metrics[part][key] for part in parts for key in keys}
    job.ranked_by = f"{parts[0]}_{metric}"
    job.notes = metrics["warnings"]
    if parts[0] == "validation" and config.data.test is not None:
        job.ranked_on_test = config.data.test == config.data.validation
    intervals = metrics.get("test", {}).get("intervals") or {}
    job.intervals = {key: intervals[key] for key in METRICS if key in intervals}
    job.bootstrap = config.scoring.arguments
    job.rows = ranking.row_settings(config)


def saved_settings(job: Job) -> dict[str, Any]:
    """Return the settings in a finished job's config.yaml that differ from their defaults."""
    saved = run_folder.read_settings("train", Path(job.folder) / run_folder.CONFIG)
    usual = defaults("train")
    return {name: value for name, value in saved.items() if repr(value) != repr(usual[name])}


def _refit(winner: Configuration, settings: dict[str, Any], folder: Path) -> None:
    """Train the winner's first job again with its validation rows, and record that in the job.

    Nothing is done if the job had no such rows to spare, or if adding a validation file to the
    training file would change which rows are test rows.
    """
    job = winner.jobs[0]
    swept = training_config(settings, in_sweep=True)
    data = swept.data
    if not swept.sweep.refit or not job.ranked_by or not job.ranked_by.startswith("validation"):
        return
    dropped = {"validation_size", "validation", "sweep_metric"}
    settings = {name: value for name, value in settings.items() if name not in dropped}
    if data.validation is not None:
        is_separate = data.train and data.test and not job.ranked_on_test
        if not is_separate or data.train_labels or data.validation_labels or swept.fit.patience:
            return
        sources = data.train, data.validation
        settings["train"] = [
            path
            for source in sources
            for path in (source if isinstance(source, list) else [source])
        ]
    try:
        run = run_training(training_config(settings), folder, Workspace(), show_warnings=False)
    except USER_ERRORS as error:
        job.notes.append(f"The winner could not be trained again. {describe_error(error)}")
        return
    assert run is not None
    job.refit_folder = str(folder)
    job.refit_score = run.metrics.get("test", {}).get(winner.tested.removeprefix("test_"))


def write_summary(folder: Path, settings_of: SettingsOf | None) -> Sweep:
    """Rank the jobs from their records, and write summary.csv, the tables and the report.

    Each data set's winner is then refitted, with the settings that `settings_of` gives for its job.
    That is None if the sweep was cut short.
    """
    _workspace.cache_clear()
    files = (folder / _RECORDS).glob("*.json")
    jobs = [Job(**json.loads(file.read_text(encoding="utf-8"))) for file in files]
    settings = ranking.ranked(jobs)
    failed = sorted((job for job in jobs if job.error), key=lambda job: job.number)
    for job in failed:
        if Path(job.folder).is_dir() and not any(Path(job.folder).iterdir()):
            Path(job.folder).rmdir()
    finished = [job for configuration in settings for job in configuration.jobs]
    result = Sweep(folder, finished + failed, settings)
    if rows := result.records():
        with open_csv(folder / run_folder.SUMMARY, list(rows[0])) as writer:
            writer.write_rows(row.values() for row in rows)
    shutil.rmtree(folder / _RECORDS, ignore_errors=True)
    if settings:
        from textclf_torch.runs.sweeps.tables import write_tables

        ranking.add_tests(settings)
        groups = by_data_set(settings)
        for winner, *others in groups:
            if settings_of and (others or len(groups) == 1):
                name = BEST if len(groups) == 1 else f"{BEST}-{winner.jobs[0].number}"
                _refit(winner, settings_of(winner.jobs[0]), folder / name)
        write_tables(folder, settings, result.swept_but_seeds, result.problems())
    return result


@lru_cache(maxsize=1)
def _workspace(sweep: Path) -> Workspace:
    """Return the cache of rows and counts that a sweep's jobs share within this process."""
    return Workspace(shared=True)
