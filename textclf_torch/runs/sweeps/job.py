"""Sweeps: a training run for each set of settings, ranked by held-out training rows."""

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

from textclf_torch._core.formatting import shorten
from textclf_torch._core.result_table import ResultTable
from textclf_torch.data.writers.safe_csv import open_csv
from textclf_torch.errors import InputError
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.evaluation.summary import aligned
from textclf_torch.runs import folder as names
from textclf_torch.runs.messages import EXPECTED, describe
from textclf_torch.runs.rows.dataset import Workspace
from textclf_torch.runs.rows.in_memory import accepts_tables
from textclf_torch.runs.sweeps.ranking import (
    SEEDS,
    Configuration,
    Job,
    by_data_set,
    ranked,
    with_ranks,
)
from textclf_torch.runs.training.job import run_plan
from textclf_torch.runs.training.plan import make_plan, under_torchrun
from textclf_torch.settings import instantiate
from textclf_torch.settings.commands import Values, with_defaults
from textclf_torch.settings.data import TRAINING_ONLY

# A file for each job, so that the ranking needs nothing from a launcher that may have failed.
_RECORDS = ".jobs"
_MOVING_ROWS = {"data", "folds", "n_folds", "stratified", *TRAINING_ONLY} - {"scratch"}
_MOVING_ROWS |= {"group", "label", "exclude_labels", "skip_unlabelled"}


@dataclass
class Sweep(ResultTable):
    """A sweep's jobs, those of each data set's best setting first, and the failed ones last.

    Its table is summary.csv. `settings` are the rows of settings.csv, each with its seeds' jobs.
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
        return {"jobs": self.records(), "trouble": self.trouble()}

    def trouble(self) -> list[str]:
        """Return a line for each warning, and for each job that failed."""
        # Settings that all have the same splits are like for like, however many those are.
        alike = len({frozenset(job.seeds for job in one.jobs) for one in self.settings}) < 2
        keys = self.swept_but_seeds if alike else self.swept
        apart = {key for one in self.settings for key, _ in one.data_set}
        moving = [
            key for key in keys if key.rpartition(".")[2] in _MOVING_ROWS and key not in apart
        ]
        lines = [
            f"Warning: {key} changes the held-out rows, so the ranks are not like for like."
            for key in moving[:1]
        ]
        finished = [job for job in self.jobs if not job.error]
        for note in dict.fromkeys(note for job in finished for note in job.notes):
            numbers = sorted(job.number for job in finished if note in job.notes)
            which = (
                "" if len(numbers) == len(finished) else f" (job {', '.join(map(str, numbers))})"
            )
            lines.append(f"Warning{which}: {note}")
        failed = self.jobs[len(finished) :]
        return lines + [
            f"Job {job.number} failed ({shlex.join(job.overrides)}): {job.error}" for job in failed
        ]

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
        lines, files = aligned(rows), [f"Summary: {self.folder / names.SUMMARY}"]
        sets = by_data_set(self.settings)
        for own in sets if len(sets) < len(self.settings) or len(sets) == 1 else ():
            best, first = own[0].jobs[0], " (the first seed of the best setting)" * seeded
            data = " ".join(f"{key}={value}" for key, value in own[0].data_set if key in keys)
            lines += [
                "",
                f"Best{data and ' on '}{data}: job {best.number}{first}, in {best.folder}",
            ]
            overrides = (one for one in best.overrides if not one.startswith("sweep"))
            lines += [f"Its overrides: {shlex.join(overrides) or '(none)'}"]
        if len(sets) > 1:
            lines += ["", "Each data set is ranked apart, since its scores are on its own rows."]
        if sets:
            files += [f"Report:  {self.folder / names.REPORT}"]
        return "\n".join([*lines, "", *files])

    _footnotes = trouble


@accepts_tables
def sweep(grid: Mapping[str, Iterable[Any]], folder: Any = None, **settings: Any) -> Sweep:
    """Train with every combination of some settings, and rank them on held-out training rows.

    Parameters
    ----------
    grid : dict
        The values to try, by the name of the setting. Scores are averaged over those of `seed`
        and `split_seed`.
    folder : path, optional
        Gets a run's folder for each job. By default a new one in outputs/.
    **settings
        The settings that all jobs share, as for `train`.

    Examples
    --------
    >>> sweep({"C": [0.01, 10]}, train="tickets.csv").jobs[0].overrides
    ['C=10']
    """
    folder, values = names.chosen(folder, "sweep"), {name: list(grid[name]) for name in grid}
    with_defaults("train", settings | values)
    with claiming_sweep(folder):
        try:
            for number, chosen in enumerate(product(*map(_named, values, values.values()))):
                own = dict(zip(values, (value for _, value in chosen), strict=True))
                job = Job(number, str(folder / str(number)), [text for text, _ in chosen])
                run_job(folder, job, partial(dict, settings, **own), verbose=False)
        finally:
            result = write_summary(folder)
    return result


def _named(name: str, values: list[Any]) -> list[tuple[str, Any]]:
    """Return each value after its override. Two objects that read alike are still two settings."""
    found, seen = [], Counter[str]()
    for value in values:
        custom = name in instantiate.NAMES and instantiate.is_custom(value)
        seen[text := f"{name}={instantiate.describe(value) if custom else value}"] += 1
        found.append((f"{text} ({seen[text]})" if custom and seen[text] > 1 else text, value))
    return found


def claiming_sweep(folder: Path) -> Any:
    if under_torchrun():
        raise InputError("A sweep cannot run under torchrun. Use hydra/launcher=joblib or slurm.")
    return names.claiming(folder, "", marker=names.SWEEP_CONFIG, also=names.SWEEP_TABLES)


def run_job(sweep: Path, job: Job, settings: Callable[[], Values], *, verbose: bool) -> None:
    """Train, and leave a record of the job in the sweep's folder whether or not that works."""
    record = sweep / _RECORDS / f"{job.number}.json"
    names.write_json(record, asdict(job))
    try:
        plan = make_plan(settings(), Path(job.folder), in_sweep=True, verbose=verbose)
        if plan.process.resume is not None:
            raise InputError("`resume` goes on with one run, not with a sweep. Remove it.")
        metrics = run_plan(plan, _workspace(sweep), show_warnings=False).metrics
        metric = plan.ranking.sweep_metric or plan.settings.metric
        if not plan.ranking.sweep_metric and metric == "accuracy" and metrics["data"]["multilabel"]:
            metric = "micro_f1"
        parts = [part for part in ("cv", "validation", "test") if part in metrics]
        if not {"cv", "validation"} & set(parts):
            raise InputError(f"{metrics['data']['too_few_to_test']} So nothing can rank this job.")
        job.scores = {f"{part}_{key}": metrics[part][key] for part in parts for key in METRICS}
        job.error, job.ranked_by, job.notes = None, f"{parts[0]}_{metric}", metrics["warnings"]
        intervals = metrics.get("test", {}).get("intervals") or {}
        job.intervals = {key: intervals[key] for key in METRICS if key in intervals}
        job.bootstrap = plan.scoring.arguments
    except EXPECTED as error:
        job.error = describe(error)
    except Exception as error:
        # Raised on, it would cost the results of the other jobs.
        traceback.print_exc()
        job.error = f"{type(error).__name__}: {error}"
    names.write_json(record, asdict(job))


def write_summary(folder: Path) -> Sweep:
    """Rank the jobs that left a record, and write summary.csv, the tables and the report."""
    _workspace.cache_clear()
    files = (folder / _RECORDS).glob("*.json")
    jobs = [Job(**json.loads(file.read_text(encoding="utf-8"))) for file in files]
    settings = ranked(jobs)
    failed = sorted((job for job in jobs if job.error), key=lambda job: job.number)
    for job in failed:
        if Path(job.folder).is_dir() and not any(Path(job.folder).iterdir()):
            Path(job.folder).rmdir()
    result = Sweep(folder, [job for one in settings for job in one.jobs] + failed, settings)
    if rows := result.records():
        with open_csv(folder / names.SUMMARY, list(rows[0])) as writer:
            writer.write_rows(row.values() for row in rows)
    shutil.rmtree(folder / _RECORDS, ignore_errors=True)
    if settings:
        from textclf_torch.runs.sweeps.tables import write_tables

        write_tables(folder, settings, result.swept_but_seeds, result.trouble())
    return result


@lru_cache(maxsize=1)
def _workspace(sweep: Path) -> Workspace:
    """Return what this process has read and counted for a sweep."""
    return Workspace(shared=True)
