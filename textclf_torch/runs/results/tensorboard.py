"""Log a run's settings and final scores to TensorBoard."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.report.image import confusion_image
from textclf_torch.runs import run_folder
from textclf_torch.settings.command_settings import ScoringSettings
from textclf_torch.settings.commands import Values, keys
from textclf_torch.solvers.tracking import TensorBoardTracker

_NOT_HYPERPARAMETERS = ("bootstrap.", "evaluation.", "report.", "sweep.")


def tracking(
    folder: Path, scoring: ScoringSettings
) -> AbstractContextManager[TensorBoardTracker | None]:
    logs = folder / run_folder.TENSORBOARD
    return TensorBoardTracker(logs) if scoring.tensorboard else nullcontext()


def log_results(
    tracker: TensorBoardTracker,
    command: str,
    values: Values,
    metrics: dict[str, Any],
    evaluation: Evaluation | None,
) -> None:
    if evaluation:
        tracker.image("test/confusion_matrix", confusion_image(evaluation))
    tracker.hyperparameters(_hyperparameters(command, values), _final_scores(metrics))


def _hyperparameters(command: str, values: Values) -> dict[str, Any]:
    """Return every setting, used or not, so that all runs have the same columns."""
    return {
        key.removesuffix(".name"): values[name]
        for name, key in keys(command).items()
        if not key.startswith(_NOT_HYPERPARAMETERS)
    }


def _final_scores(metrics: dict[str, Any]) -> dict[str, float]:
    return {
        f"score/{part}_{key}": metrics[part][key]
        for part in ("cv", "validation", "test")
        if part in metrics
        for key in METRICS
    }
