"""Log a run's settings, final scores and scores by fold to TensorBoard."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from textclf_torch.evaluation.scores import METRICS
from textclf_torch.model.run_result import RunResult, SearchResult
from textclf_torch.report.image import confusion_image
from textclf_torch.runs import run_folder
from textclf_torch.settings.command_settings import ScoringSettings
from textclf_torch.settings.run_config import RunConfig, keys
from textclf_torch.solvers.tracking import TensorBoardTracker

_NOT_HYPERPARAMETERS = ("bootstrap.", "evaluation.", "report.", "sweep.")
# TensorBoard's HParams tab opens on the first five scalars in alphabetical order. Those should be
# the final scores, so these two groups of scalars must sort after "score/".
_CV_FOLDS = "score_by_fold"
_SEARCH_FOLDS = "search_by_fold"


def tracking(
    folder: Path, scoring: ScoringSettings
) -> AbstractContextManager[TensorBoardTracker | None]:
    """Return a context that gives the run's TensorBoard tracker, or None if logging is off."""
    logs = folder / run_folder.TENSORBOARD
    return TensorBoardTracker(logs) if scoring.tensorboard else nullcontext()


def log_results(tracker: TensorBoardTracker, config: RunConfig, result: RunResult) -> None:
    """Log what is known once a run ends. The trainer has already logged the learning curves."""
    if result.test:
        tracker.image("test/confusion_matrix", confusion_image(result.test))
    if result.cv:
        _log_folds(tracker, _CV_FOLDS, result.cv.folds)
    if result.search:
        _log_search(tracker, result.search)
    tracker.hyperparameters(_hyperparameters(config), _final_scores(result))


def _log_folds(
    tracker: TensorBoardTracker, group: str, folds: Sequence[Mapping[str, float]]
) -> None:
    """Log each fold's scores as scalars, with the fold's number as the step."""
    for number, fold in enumerate(folds, start=1):
        tracker.scalars(number, {f"{group}/{key}": fold[key] for key in fold if key != "rows"})


def _log_search(tracker: TensorBoardTracker, search: SearchResult) -> None:
    """Log what `model="auto"` tried: its scores by fold, and a Markdown table of the candidates.

    The search ends with an ensemble, called the blend. The blend's scores go in this run's log, and
    each of its members is logged as a nested TensorBoard run.
    """
    _log_folds(tracker, _SEARCH_FOLDS, search.blend_folds)
    members = [candidate for candidate in search.tried if candidate["stage"] == "blend"]
    for number, (member, folds) in enumerate(zip(members, search.member_folds, strict=True), 1):
        with tracker.child(f"{number:02} {member['model']} on {member['features']}") as child:
            _log_folds(child, _SEARCH_FOLDS, folds)
    names = list(members[0])
    rows = [names, ["---"] * len(names)]
    for candidate in search.tried:
        cells = (candidate.get(name, "") for name in names)
        rows.append([cell if isinstance(cell, str) else f"{cell:.4f}" for cell in cells])
    tracker.text("search", "\n".join(f"| {' | '.join(row)} |" for row in rows))


def _hyperparameters(config: RunConfig) -> dict[str, Any]:
    """Return the settings for TensorBoard's HParams table.

    Unused settings are included, so that all runs have the same columns.
    """
    values = config.by_name()
    return {
        key.removesuffix(".name"): values[name]
        for name, key in keys(config.command).items()
        if not key.startswith(_NOT_HYPERPARAMETERS)
    }


def _final_scores(result: RunResult) -> dict[str, float]:
    scores: dict[str, float] = {}
    if result.cv:
        scores |= {f"score/cv_{key}": result.cv.mean(key) for key in METRICS}
    if result.validation:
        scores |= {f"score/validation_{key}": result.validation[key] for key in METRICS}
    if result.test:
        scores |= {f"score/test_{key}": result.test.scores[key] for key in METRICS}
    return scores
