"""Run a sweep: train one job for each combination of settings, and rank them on held-out rows."""

import json
import shlex
import shutil
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import printable, shorten
from textclf_torch._core.result_table import ResultTable
from textclf_torch.data.writers.safe_csv import open_csv
from textclf_torch.errors import InputError
from textclf_torch.evaluation.comparing.data_sets import DataSetTable
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.evaluation.summary import data_set_lines, table_lines
from textclf_torch.runs import run_folder
from textclf_torch.runs.messages import USER_ERRORS, describe_error
from textclf_torch.runs.rows.dataset import Workspace
from textclf_torch.runs.rows.in_memory import accepts_tables
from textclf_torch.runs.sweeps import ranking, verdicts
from textclf_torch.runs.sweeps.ranking import SEEDS, Configuration, Job, by_data_set, with_ranks
from textclf_torch.runs.training.command import run_training
from textclf_torch.runs.training.configuring import training_config
from textclf_torch.settings import instantiate
from textclf_torch.settings.run_config import refuse_unknown_settings, under_torchrun

# Each job leaves a file in this folder, so the ranking does not depend on the launcher's success.
_RECORDS = ".jobs"


@dataclass
class Sweep(ResultTable):
    """A finished sweep. `jobs` are in order of rank within each data set, with failed jobs last.

    `to_frame` gives summary.csv. `settings` has a `Configuration` for each row of settings.csv.
    """

    folder: Path
    jobs: list[Job]
    settings: list[Configuration]

    @cached_property
    def swept(self) -> list[str]:
        """The settings that differ between the jobs."""
        keys = dict.fromkeys(key for job in self.jobs for key in job.settings)
        return [key for key in keys if len({job.settings.get(key) for job in self.jobs}) > 1]

    @property
    def swept_but_seeds(self) -> list[str]:
        return [key for key in self.swept if key not in SEEDS]

    @property
    def data_sets(self) -> DataSetTable | None:
        """The table of settings by data sets, if the sweep has several of each."""
        return verdicts.over_data_sets(self.settings, self.swept_but_seeds)

    def records(self) -> list[dict[str, Any]]:
        ranks = {job.number: rank for rank, one in with_ranks(self.settings) for job in one.jobs}
        scores = dict.fromkeys(key for job in self.jobs for key in job.scores)
        return [
            {"rank": ranks.get(job.number), "job": job.number}
            | {"status": "failed" if job.error else "ok"}
            | {key: job.settings.get(key) for key in self.swept}
            | {"ranked_by": job.ranked_by, "score": job.score}
            | {key: job.scores.get(key) for key in scores}
            | {"folder": job.folder, "overrides": shlex.join(job.overrides), "error": job.error}
            for job in self.jobs
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"jobs": self.records(), "trouble": self.problems()}

    def problems(self) -> list[str]:
        """Return a line for each warning, and for each job that failed."""
        # Sweeping the seeds is fair if every configuration ran with the same set of seeds.
        same_seeds = len({frozenset(job.seeds for job in one.jobs) for one in self.settings}) < 2
        lines = [
            f"Warning: {key} changes the held-out rows, and some settings lack one of its values, "
            "so the ranks are not like for like."
            for key in self.swept
            if key.endswith("split_seed") and not same_seeds
        ]
        finished = [job for job in self.jobs if not job.error]
        for note in dict.fromkeys(note for job in finished for note in job.notes):
            numbers = sorted(job.number for job in finished if note in job.notes)
            which = f" (job {', '.join(map(str, numbers))})" if len(numbers) < len(finished) else ""
            lines.append(f"Warning{which}: {note}")
        for job in self.jobs[len(finished) :]:
            lines.append(f"Job {job.number} failed ({shlex.join(job.overrides)}): {job.error}")
        return lines

    def summary(self) -> str:
        measures = dict.fromkeys(job.ranked_by for job in self.jobs if job.ranked_by)
        title = " / ".join(measure.replace("_", " ", 1) for measure in measures) or "score"
        keys, seeded = self.swept_but_seeds, any(one.jobs[1:] for one in self.settings)
        rows = [["rank", "jobs" if seeded else "job", *keys, title]]
        for rank, one in with_ranks(self.settings):
            std = one.std(one.ranked_by)
            score = f"{one.score:.4f}" + ("" if std is None else f" ± {std:.4f}")
            numbers = shorten(",".join(str(job.number) for job in one.jobs), 20)
            rows.append([str(rank), numbers, *(one.values.get(key, "") for key in keys), score])
        for job in (job for job in self.jobs if job.error):
            values = (job.settings.get(key, "") for key in keys)
            rows.append(["-", str(job.number), *values, "failed"])
        lines, files = table_lines(rows), [f"Summary: {self.folder / run_folder.SUMMARY}"]
        for best in verdicts.winners(self.settings, keys):
            lines += ["", printable(f"{best.heading}, in {best.folder}")]
            lines += [f"Its overrides: {best.overrides}", *filter(None, [printable(best.verdict)])]
        if len(sets := by_data_set(self.settings)) > 1:
            lines += ["", "Each data set is ranked separately, since it has its own rows."]
        if self.data_sets:
            lines += ["", *data_set_lines(self.data_sets)]
        if sets:
            files += [f"Report:  {self.folder / run_folder.REPORT}"]
        return "\n".join([*lines, "", *files])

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
    folder, values = run_folder.choose(folder, "sweep"), {name: list(grid[name]) for name in grid}
    refuse_unknown_settings("train", settings | values)
    choices = map(_with_overrides, values, values.values())
    with claiming_sweep(folder):
        try:
            for number, chosen in enumerate(product(*choices)):
                varied = dict(zip(values, (value for _, value in chosen), strict=True))
                job = Job(number, str(folder / str(number)), [text for text, _ in chosen])
                run_job(folder, job, partial(dict, settings, **varied), verbose=False)
        finally:
            result = write_summary(folder)
    return result


def _with_overrides(name: str, values: list[Any]) -> list[tuple[str, Any]]:
    """Return (override, value) pairs. Custom objects with the same description are numbered."""
    pairs, seen = [], Counter[str]()
    for value in values:
        custom = name in instantiate.NAMES and instantiate.is_custom(value)
        seen[text := f"{name}={instantiate.describe(value) if custom else value}"] += 1
        pairs.append((f"{text} ({seen[text]})" if custom and seen[text] > 1 else text, value))
    return pairs


def claiming_sweep(folder: Path) -> Any:
    if under_torchrun():
        raise InputError("A sweep cannot run under torchrun. Use hydra/launcher=joblib or slurm.")
    marker = run_folder.SWEEP_CONFIG
    return run_folder.claiming(folder, "", marker=marker, also=run_folder.SWEEP_TABLES)


def run_job(
    sweep: Path, job: Job, settings: Callable[[], dict[str, Any]], *, verbose: bool
) -> None:
    """Train, and leave a record of the job in the sweep's folder whether or not that works."""
    record = sweep / _RECORDS / f"{job.number}.json"
    run_folder.write_json(record, asdict(job))
    try:
        config = training_config(settings(), in_sweep=True, verbose=verbose)
        if config.recovery.resume is not None:
            raise InputError("`resume` continues a single run, not a sweep. Remove it.")
        run = run_training(config, Path(job.folder), _workspace(sweep), show_warnings=False)
        assert run is not None
        metrics, config = run.metrics, config.with_absolute_paths()
        metric = config.sweep.sweep_metric or config.fit.metric
        if not config.sweep.sweep_metric and metric == "accuracy" and metrics["data"]["multilabel"]:
            metric = "micro_f1"
        parts = [part for part in ("cv", "validation", "test") if part in metrics]
        if not {"cv", "validation"} & set(parts):
            raise InputError(f"{metrics['data']['too_few_to_test']} So this job cannot be ranked.")
        job.scores = {f"{part}_{key}": metrics[part][key] for part in parts for key in METRICS}
        job.error, job.ranked_by, job.notes = None, f"{parts[0]}_{metric}", metrics["warnings"]
        if parts[0] == "validation" and config.data.test is not None:
            job.ranked_on_test = config.data.test == config.data.validation
        intervals = metrics.get("test", {}).get("intervals") or {}
        job.intervals = {key: intervals[key] for key in METRICS if key in intervals}
        job.bootstrap, job.rows = config.scoring.arguments, ranking.row_settings(config)
    except USER_ERRORS as error:
        job.error = describe_error(error)
    except Exception as error:
        # Raising this would lose the results of the other jobs.
        traceback.print_exc()
        job.error = f"{type(error).__name__}: {error}"
    run_folder.write_json(record, asdict(job))


def write_summary(folder: Path) -> Sweep:
    """Rank the jobs that left a record, and write summary.csv, the tables and the report."""
    _workspace.cache_clear()
    files = (folder / _RECORDS).glob("*.json")
    jobs = [Job(**json.loads(file.read_text(encoding="utf-8"))) for file in files]
    settings = ranking.ranked(jobs)
    failed = sorted((job for job in jobs if job.error), key=lambda job: job.number)
    for job in failed:
        if Path(job.folder).is_dir() and not any(Path(job.folder).iterdir()):
            Path(job.folder).rmdir()
    result = Sweep(folder, [job for one in settings for job in one.jobs] + failed, settings)
    if rows := result.records():
        with open_csv(folder / run_folder.SUMMARY, list(rows[0])) as writer:
            writer.write_rows(row.values() for row in rows)
    shutil.rmtree(folder / _RECORDS, ignore_errors=True)
    if settings:
        from textclf_torch.runs.sweeps.tables import write_tables

        verdicts.add_tests(settings)
        write_tables(folder, settings, result.swept_but_seeds, result.problems())
    return result


@lru_cache(maxsize=1)
def _workspace(sweep: Path) -> Workspace:
    """Return the cache that this process shares among a sweep's jobs."""
    return Workspace(shared=True)
