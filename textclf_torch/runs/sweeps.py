"""Sweeps: a training run for each set of settings, ranked by held-out training rows."""

import json
import shlex
import shutil
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from textclf_torch._core.tables import Table
from textclf_torch.data import open_csv
from textclf_torch.errors import InputError
from textclf_torch.evaluation import METRICS
from textclf_torch.evaluation.summary import aligned
from textclf_torch.runs import FOR_TRAINING, config
from textclf_torch.runs import folder as names
from textclf_torch.runs.dataset import Workspace
from textclf_torch.runs.messages import EXPECTED, describe
from textclf_torch.runs.plan import make_plan, under_torchrun
from textclf_torch.runs.training import carry_out

# A file for each job, so that the ranking needs nothing from a launcher that may have failed.
_RECORDS = ".jobs"
_MOVING_ROWS = {"data", "folds", "n_folds", "stratified", *FOR_TRAINING} - {"scratch"}
_MOVING_ROWS |= {"label", "exclude_labels", "skip_unlabelled"}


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

    @property
    def score(self) -> float | None:
        return self.scores.get(self.ranked_by or "")

    @property
    def settings(self) -> dict[str, str]:
        pairs = (override.partition("=") for override in self.overrides)
        return {key.lstrip("+"): value for key, _, value in pairs}


@dataclass
class Sweep(Table):
    """A sweep's jobs, the best first and the failed ones last. Its table is summary.csv."""

    folder: Path
    jobs: list[Job]

    @cached_property
    def swept(self) -> list[str]:
        """The settings that differ between the jobs."""
        keys = dict.fromkeys(key for job in self.jobs for key in job.settings)
        return [key for key in keys if len({job.settings.get(key) for job in self.jobs}) > 1]

    def records(self) -> list[dict[str, Any]]:
        scores = dict.fromkeys(key for job in self.jobs for key in job.scores)
        return [
            {"rank": None if job.error else rank, "job": job.number}
            | {"status": "failed" if job.error else "ok"}
            | {key: job.settings.get(key) for key in self.swept}
            | {"ranked_by": job.ranked_by, "score": job.score}
            | {key: job.scores.get(key) for key in scores}
            | {"folder": job.folder, "overrides": shlex.join(job.overrides), "error": job.error}
            for rank, job in enumerate(self.jobs, start=1)
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"jobs": self.records(), "trouble": self.trouble()}

    def trouble(self) -> list[str]:
        """Return a line for each warning, and for each job that failed."""
        moving = [key for key in self.swept if key.rpartition(".")[2] in _MOVING_ROWS]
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
        rows = [["rank", "job", *self.swept, title]]
        for rank, job in enumerate(self.jobs, start=1):
            values = (job.settings.get(key, "") for key in self.swept)
            place, score = ("-", "failed") if job.error else (str(rank), f"{job.score:.4f}")
            rows.append([place, str(job.number), *values, score])
        lines = aligned(rows)
        if not (best := self.jobs[0]).error:
            lines += ["", f"Best: job {best.number}, in {best.folder}"]
            overrides = (one for one in best.overrides if not one.startswith("sweep"))
            lines += [f"Its overrides: {shlex.join(overrides) or '(none)'}"]
        return "\n".join([*lines, "", f"Summary: {self.folder / names.SUMMARY}"])

    _footnotes = trouble


def sweep(grid: Mapping[str, Iterable[Any]], folder: Any = None, **settings: Any) -> Sweep:
    """Train with every combination of some settings, and rank them on held-out training rows.

    Parameters
    ----------
    grid : dict
        The values to try, by the name of the setting.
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
    config.completed("train", settings | values)
    with claiming_sweep(folder):
        try:
            for number, chosen in enumerate(product(*values.values())):
                own = dict(zip(values, chosen, strict=True))
                job = Job(number, str(folder / str(number)), [f"{k}={v}" for k, v in own.items()])
                run_job(folder, job, partial(dict, settings, **own), verbose=False)
        finally:
            result = conclude(folder)
    return result


def claiming_sweep(folder: Path) -> Any:
    if under_torchrun():
        raise InputError("A sweep cannot run under torchrun. Use hydra/launcher=joblib or slurm.")
    return names.claiming(folder, "", marker=names.SWEEP_CONFIG)


def run_job(sweep: Path, job: Job, settings: Callable[[], config.Values], *, verbose: bool) -> None:
    """Train, and leave a record of the job in the sweep's folder whether or not that works."""
    record = sweep / _RECORDS / f"{job.number}.json"
    names.write_json(record, asdict(job))
    try:
        plan = make_plan(settings(), Path(job.folder), in_sweep=True, verbose=verbose)
        if plan.process.resume is not None:
            raise InputError("`resume` goes on with one run, not with a sweep. Remove it.")
        metrics = carry_out(plan, _workspace(sweep), show_warnings=False).metrics
        metric = plan.ranking.sweep_metric or plan.settings.metric
        if not plan.ranking.sweep_metric and metric == "accuracy" and metrics["data"]["multilabel"]:
            metric = "micro_f1"
        parts = [part for part in ("cv", "validation", "test") if part in metrics]
        job.scores = {f"{part}_{key}": metrics[part][key] for part in parts for key in METRICS}
        job.error, job.ranked_by, job.notes = None, f"{parts[0]}_{metric}", metrics["warnings"]
    except EXPECTED as error:
        job.error = describe(error)
    except Exception as error:
        # Raised on, it would cost the results of the other jobs.
        traceback.print_exc()
        job.error = f"{type(error).__name__}: {error}"
    names.write_json(record, asdict(job))


def conclude(folder: Path) -> Sweep:
    """Rank the jobs that left a record, and write summary.csv."""
    _workspace.cache_clear()
    files = (folder / _RECORDS).glob("*.json")
    jobs = [Job(**json.loads(file.read_text(encoding="utf-8"))) for file in files]
    jobs.sort(key=lambda job: (job.score is None, -(job.score or 0), job.number))
    for job in jobs:
        if job.error and Path(job.folder).is_dir() and not any(Path(job.folder).iterdir()):
            Path(job.folder).rmdir()
    result = Sweep(folder, jobs)
    if rows := result.records():
        with open_csv(folder / names.SUMMARY, list(rows[0])) as writer:
            writer.write_rows(row.values() for row in rows)
    shutil.rmtree(folder / _RECORDS, ignore_errors=True)
    return result


@lru_cache(maxsize=1)
def _workspace(sweep: Path) -> Workspace:
    """Return what this process has read and counted for a sweep."""
    return Workspace(shared=True)
