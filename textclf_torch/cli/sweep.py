"""Sweeps: Hydra runs the jobs, and their scores on held-out training rows rank them."""

import json
import shlex
import shutil
import traceback
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from textclf_torch.cli import folder as names
from textclf_torch.cli.arguments import as_typed
from textclf_torch.cli.composition import Composer, Invocation
from textclf_torch.cli.dataset import Workspace
from textclf_torch.cli.help import FOR_TRAINING
from textclf_torch.cli.messages import EXPECTED, describe, say
from textclf_torch.cli.plan import Plan, make_plan, under_torchrun
from textclf_torch.cli.train import train
from textclf_torch.data import open_csv
from textclf_torch.errors import InputError
from textclf_torch.evaluation import METRICS
from textclf_torch.evaluation.summary import aligned

# A file for each job, so that the ranking needs nothing from a launcher that may have failed.
_RECORDS = ".jobs"
_MOVING_ROWS = {"data", "cv.folds", "cv.stratified"} | {
    f"data.{name}" for name in ("label", *FOR_TRAINING) if name != "scratch"
}


@dataclass
class Job:
    """`ranked_by` is a key of `scores`, such as validation_accuracy."""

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


def run(composer: Composer) -> None:
    if under_torchrun():
        raise InputError("A sweep cannot run under torchrun. Use hydra/launcher=joblib or slurm.")
    keys = {override.partition("=")[0] for override in composer.overrides}
    if "hydra.run.dir" in keys and "hydra.sweep.dir" not in keys:
        raise InputError("hydra.run.dir has no effect in a sweep. Use hydra.sweep.dir.")
    folder = composer.sweep_folder()
    with names.claiming(folder, "", marker=names.SWEEP_CONFIG, key="hydra.sweep.dir"):
        try:
            composer.sweep(partial(_run_job, folder.resolve()), folder)
        except (InputError, OSError):
            raise
        except Exception as error:
            # A launcher raises errors of its own when a worker is killed.
            raise InputError(f"The launcher stopped: {str(error).strip()}") from error
        finally:
            _workspace.cache_clear()
            jobs = _conclude(folder)
        if failed := sum(job.error is not None for job in jobs):
            raise InputError(f"{failed} of {len(jobs)} jobs failed.")


@lru_cache(maxsize=1)
def _workspace(sweep: Path) -> Workspace:
    """Return what this process has read and counted for a sweep."""
    return Workspace(shared=True)


def _run_job(sweep: Path, config: DictConfig) -> None:
    hydra = HydraConfig.get()
    overrides = cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))  # type: ignore[arg-type]
    job = Job(hydra.job.num, hydra.runtime.output_dir, [as_typed(one) for one in overrides])
    record = sweep / _RECORDS / f"{job.number}.json"
    names.write_json(record, asdict(job))
    say(f"Job {job.number}: {shlex.join(job.overrides)}")
    try:
        plan = make_plan(Invocation.of(config, hydra, job.folder), in_sweep=True)
        if plan.process.resume is not None:
            raise InputError("trainer.resume goes on with one run. Remove -m.")
        _enter_scores(job, plan, train(plan, _workspace(sweep), show_warnings=False).metrics)
    except EXPECTED as error:
        job.error = describe(error)
    except Exception as error:
        # Raised on, it would cost the results of the other jobs.
        traceback.print_exc()
        job.error = f"{type(error).__name__}: {error}"
    names.write_json(record, asdict(job))


def _enter_scores(job: Job, plan: Plan, metrics: dict[str, Any]) -> None:
    metric = plan.sweep.metric or plan.settings.metric
    if plan.sweep.metric is None and metric == "accuracy" and metrics["data"]["multilabel"]:
        metric = "micro_f1"
    parts = [part for part in ("cv", "validation", "test") if part in metrics]
    job.scores = {f"{part}_{key}": metrics[part][key] for part in parts for key in METRICS}
    job.error, job.ranked_by, job.notes = None, f"{parts[0]}_{metric}", metrics["warnings"]


def _conclude(folder: Path) -> list[Job]:
    """Rank the jobs that left a record, print the table and write summary.csv."""
    files = (folder / _RECORDS).glob("*.json")
    jobs = [Job(**json.loads(file.read_text(encoding="utf-8"))) for file in files]
    jobs.sort(key=lambda job: (job.score is None, -(job.score or 0), job.number))
    for job in jobs:
        if job.error and Path(job.folder).is_dir() and not any(Path(job.folder).iterdir()):
            Path(job.folder).rmdir()
    if jobs:
        keys = dict.fromkeys(key for job in jobs for key in job.settings)
        swept = [key for key in keys if len({job.settings.get(key) for job in jobs}) > 1]
        _write_summary(folder / names.SUMMARY, jobs, swept)
        _tell_of_trouble(jobs, swept)
        print(_table(jobs, swept) + f"\n\nSummary: {folder / names.SUMMARY}")
    shutil.rmtree(folder / _RECORDS, ignore_errors=True)
    return jobs


def _write_summary(path: Path, jobs: list[Job], swept: list[str]) -> None:
    scores = list(dict.fromkeys(key for job in jobs for key in job.scores))
    header = ["rank", "job", "status", *swept, "ranked_by", "score", *scores]
    with open_csv(path, [*header, "folder", "overrides", "error"]) as writer:
        writer.write_rows(
            [
                *((None, job.number, "failed") if job.error else (rank, job.number, "ok")),
                *map(job.settings.get, swept),
                *(job.ranked_by, job.score, *map(job.scores.get, scores)),
                *(job.folder, shlex.join(job.overrides), job.error),
            ]
            for rank, job in enumerate(jobs, start=1)
        )


def _tell_of_trouble(jobs: list[Job], swept: list[str]) -> None:
    if moving := [key for key in swept if key in _MOVING_ROWS]:
        say(f"Warning: {moving[0]} changes the held-out rows, so the ranks are not like for like.")
    finished = [job for job in jobs if not job.error]
    for note in dict.fromkeys(note for job in finished for note in job.notes):
        numbers = sorted(job.number for job in finished if note in job.notes)
        which = "" if len(numbers) == len(finished) else f" (job {', '.join(map(str, numbers))})"
        say(f"Warning{which}: {note}")
    for job in jobs[len(finished) :]:
        say(f"Job {job.number} failed ({shlex.join(job.overrides)}): {job.error}")


def _table(jobs: list[Job], swept: list[str]) -> str:
    measures = dict.fromkeys(job.ranked_by for job in jobs if job.ranked_by)
    title = " / ".join(measure.replace("_", " ", 1) for measure in measures) or "score"
    rows = [["rank", "job", *swept, title]]
    for rank, job in enumerate(jobs, start=1):
        values = (job.settings.get(key, "") for key in swept)
        place, score = ("-", "failed") if job.error else (str(rank), f"{job.score:.4f}")
        rows.append([place, str(job.number), *values, score])
    lines = aligned(rows)
    if not (best := jobs[0]).error:
        lines += ["", f"Best: job {best.number}, in {best.folder}"]
        overrides = (one for one in best.overrides if not one.startswith("sweep."))
        lines += [f"Its overrides: {shlex.join(overrides) or '(none)'}"]
    return "\n".join(lines)
