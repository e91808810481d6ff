"""Write the results of train and evaluate: metrics.json, the report and TensorBoard's scores."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import printable
from textclf_torch._core.result_table import ResultTable
from textclf_torch.evaluation import Evaluation, encode, evaluation_summary, quick_scores
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.report.records import ClassShare
from textclf_torch.runs import run_folder
from textclf_torch.runs.results import unscored
from textclf_torch.runs.results.larger_model import LargerModel, distillation_metrics, size_metrics
from textclf_torch.runs.results.pages import write_pages
from textclf_torch.runs.results.scoring import Scorer
from textclf_torch.runs.results.summary import summary_lines
from textclf_torch.runs.results.tensorboard import log_results
from textclf_torch.runs.results.trained import Trained
from textclf_torch.runs.rows.row_columns import weights_of
from textclf_torch.runs.rows.sources import source_id
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.run_config import RunConfig
from textclf_torch.solvers.tracking import TensorBoardTracker


@dataclass(frozen=True, repr=False)
class Run(ResultTable):
    """A finished run. `metrics` is its metrics.json, and `to_frame` tabulates its `evaluation`."""

    folder: Path
    metrics: dict[str, Any]
    facts: dict[str, str]
    evaluation: Evaluation | None
    shares: list[ClassShare] = field(default_factory=list)

    def summary(self) -> str:
        """Return the text that the command prints."""
        lines = self._footnotes()
        if self.evaluation:
            notes = [one for one in self.evaluation.notes if one not in self.metrics["warnings"]]
            lines += ["", evaluation_summary(replace(self.evaluation, notes=notes))]
        if self.shares:
            lines += ["", *unscored.share_lines(self.shares)]
        paths = [f"Run folder: {self.folder}", f"Report:     {self.folder / run_folder.REPORT}"]
        return "\n".join([*lines, "", *paths])

    __repr__ = summary

    def to_dict(self) -> dict[str, Any]:
        return self.metrics

    def records(self) -> list[dict[str, Any]]:
        return self.evaluation.records() if self.evaluation else []

    def _footnotes(self) -> list[str]:
        return [printable(f"{name + ':':<18}{value}") for name, value in self.facts.items()]


def write_results(
    trained: Trained,
    config: RunConfig,
    folder: Path,
    notes: list[str],
    tracker: TensorBoardTracker | None,
) -> Run:
    """Test the model and write the results. metrics.json comes last, and marks a finished run."""
    model, details, started = trained.model, trained.model.details, time.perf_counter()
    config = config.with_absolute_paths()
    scorer = Scorer(model, config.scoring, config.data)
    unpruned = LargerModel(model, details.unlimited)
    teacher = LargerModel.of_student(model, details.teacher)
    details.unlimited = details.teacher = evaluation = None
    if trained.test is not None:
        batches = teacher.also_scoring(unpruned.also_scoring(trained.test))
        evaluation = scorer.run(batches, folder / run_folder.PREDICTIONS)
    metrics = _metrics(trained, evaluation, config.data)
    metrics["data"]["test_source"] = source_id(config, scorer.positions) if evaluation else None
    if trained.copied is not None and trained.copied.any():
        unseen = None if trained.copied.all() else scorer.evaluation(~trained.copied)
        metrics["test_without_copies"] = unseen and _main_scores(unseen)
    metrics |= size_metrics(model, *unpruned.scores(evaluation, trained.validation))
    texts, shares = trained.unlabelled, []
    if texts and not model.labels.multilabel:
        unscored.write_texts_to_label(
            model, texts, trained.unlabelled_lines, trained.sample, folder
        )
    if texts and trained.sample:
        shares = unscored.class_shares(model, texts, config.data.split_seed)
        metrics["few_labels"]["shares"] = {one.label: one.share for one in shares}
        metrics["few_labels"]["sample_rows"] = len(trained.sample)
    if texts and teacher.larger:
        scores = teacher.scores(evaluation, trained.validation)
        metrics |= distillation_metrics(model, teacher.larger, scores, texts.texts, trained.sample)
    metrics["seconds"] = trained.seconds | {"evaluate": time.perf_counter() - started}
    metrics["warnings"] = notes
    facts = summary_lines(model, evaluation, metrics, config)
    run = Run(folder, metrics, facts, evaluation, shares)
    write_pages(trained, config, run, scorer.worst)
    if tracker:
        log_results(tracker, config, metrics, evaluation)
    run_folder.write_json(folder / run_folder.METRICS, metrics)
    return run


def _metrics(trained: Trained, evaluation: Evaluation | None, data: DataSettings) -> dict[str, Any]:
    model, validation = trained.model, trained.validation
    metrics: dict[str, Any] = {
        "data": {
            "train_rows": trained.train_rows,
            "validation_rows": len(validation[0]) if validation else 0,
            "test_rows": evaluation.rows if evaluation else 0,
            "test_rows_in_train": None if trained.copied is None else int(trained.copied.sum()),
            "rows_left_out": trained.left_out,
            "too_few_to_test": trained.too_few,
            "labels": model.labels.names,
            "multilabel": model.labels.multilabel,
            "features": len(model.weights),
        },
        "fit": {
            "model": model.settings.model,
            **{key: value for key, value in vars(model.result).items() if key != "curves"},
            "processes": trained.processes,
            "device": model.details.device,
        },
    }
    if thresholds := model.thresholds:
        metrics["thresholds"] = thresholds
    if target := model.settings.targets.for_label:
        label = None if model.threshold_label is None else model.labels.names[model.threshold_label]
        metric = f"micro_{target.metric}" if label is None else target.metric
        metrics["target"] = {"metric": metric, "label": label, "value": target.value}
    if model.decision.min_confidence is not None:
        metrics["min_confidence"] = model.decision.min_confidence
    if unsupported := model.details.unsupported_targets:
        metrics["unsupported_targets"] = [one._asdict() for one in unsupported]
    if model.details.search:
        metrics["search"] = model.details.search
    if model.details.few_labels:
        metrics["few_labels"] = dict(model.details.few_labels)
    if trained.cv:
        metrics["cv"] = trained.cv.to_dict()
    if validation:
        gold, predicted, known = encode(validation[0].labels, model.predict(validation[1]).served)
        weights = weights_of(validation[0], data)
        metrics["validation"] = quick_scores(gold, predicted, len(known) or 1, weights)
    if evaluation:
        metrics["test"] = evaluation.to_dict()
    return metrics


def _main_scores(evaluation: Evaluation) -> dict[str, Any]:
    scores = {key: evaluation.scores[key] for key in METRICS}
    intervals = {key: evaluation.intervals[key] for key in METRICS if evaluation.intervals}
    return {"rows": evaluation.rows, **scores, "intervals": intervals}
