"""Log a run's settings, final scores, folds and members to TensorBoard."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.report.image import confusion_image
from textclf_torch.runs import run_folder
from textclf_torch.settings.command_settings import ScoringSettings
from textclf_torch.settings.run_config import RunConfig, keys
from textclf_torch.solvers.tracking import TensorBoardTracker

_NOT_HYPERPARAMETERS = ("bootstrap.", "evaluation.", "report.", "sweep.")
# The HParams tab opens on the first five scalars by name, so these must sort after "score/".
_CV_FOLDS, _SEARCH_FOLDS = "score_by_fold", "search_by_fold"


def tracking(
    folder: Path, scoring: ScoringSettings
) -> AbstractContextManager[TensorBoardTracker | None]:
    logs = folder / run_folder.TENSORBOARD
    return TensorBoardTracker(logs) if scoring.tensorboard else nullcontext()


def log_results(
    tracker: TensorBoardTracker,
    config: RunConfig,
    metrics: dict[str, Any],
    evaluation: Evaluation | None,
) -> None:
    if evaluation:
        tracker.image("test/confusion_matrix", confusion_image(evaluation))
    if "cv" in metrics:
        _log_folds(tracker, _CV_FOLDS, metrics["cv"]["folds"])
    if "search" in metrics:
        _log_search(tracker, metrics["search"])
    tracker.hyperparameters(_hyperparameters(config), _final_scores(metrics))


def _log_folds(tracker: TensorBoardTracker, group: str, folds: list[dict[str, float]]) -> None:
    for number, fold in enumerate(folds, start=1):
        tracker.scalars(number, {f"{group}/{key}": fold[key] for key in fold if key != "rows"})


def _log_search(tracker: TensorBoardTracker, search: dict[str, Any]) -> None:
    """Log the blend's folds, each member's folds as a run of its own, and a table of them all."""
    _log_folds(tracker, _SEARCH_FOLDS, search["folds"]["blend"] or [])
    members = [one for one in search["tried"] if one["stage"] == "blend"]
    for number, (member, folds) in enumerate(zip(members, search["folds"]["members"], strict=True)):
        with tracker.child(f"{number + 1:02} {member['model']} on {member['features']}") as child:
            _log_folds(child, _SEARCH_FOLDS, folds)
    names = list(members[0])
    rows = [names, ["---"] * len(names)]
    for one in search["tried"]:
        cells = (one.get(name, "") for name in names)
        rows.append([cell if isinstance(cell, str) else f"{cell:.4f}" for cell in cells])
    tracker.text("search", "\n".join(f"| {' | '.join(row)} |" for row in rows))


def _hyperparameters(config: RunConfig) -> dict[str, Any]:
    """Return every setting, used or not, so that all runs have the same columns."""
    values = config.by_name()
    return {
        key.removesuffix(".name"): values[name]
        for name, key in keys(config.command).items()
        if not key.startswith(_NOT_HYPERPARAMETERS)
    }


def _final_scores(metrics: dict[str, Any]) -> dict[str, float]:
    return {
        f"score/{part}_{key}": metrics[part][key]
        for part in ("cv", "validation", "test")
        if part in metrics
        for key in METRICS
    }
