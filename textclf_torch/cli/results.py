"""What train and evaluate leave behind: metrics.json, the report, TensorBoard and a summary."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from textclf_torch.atomic import replacing
from textclf_torch.cli import folder as names
from textclf_torch.cli.answers import thresholds_of
from textclf_torch.cli.composition import Config
from textclf_torch.cli.sections import Scoring
from textclf_torch.cli.testing import Tester
from textclf_torch.cross_validation import CrossValidation
from textclf_torch.data import Corpus
from textclf_torch.estimator import TextClassifier
from textclf_torch.evaluation import METRICS, Evaluation, encode, evaluation_summary, quick_scores
from textclf_torch.evaluation.formatting import interval_text, score_title
from textclf_torch.explanation import Explainer
from textclf_torch.features import Counts
from textclf_torch.phrasing import count_of, printable
from textclf_torch.report import RunReport, confusion_image, write_run_report
from textclf_torch.training.tracking import TensorBoardTracker

_NOT_HYPERPARAMETERS = ("bootstrap", "evaluation", "report", "sweep")


@dataclass(frozen=True)
class Trained:
    """A model, its test rows, and what is known of its training: nothing, for a loaded one."""

    model: TextClassifier
    test: Iterable[Corpus] | None
    seconds: dict[str, float]
    streaming: bool = False
    train_rows: int | None = None
    train_counts: Mapping[str, int] = field(default_factory=dict)
    validation: tuple[Any, Any] | None = None
    test_counts: Counts | None = None
    overlap: int | None = None
    cv: CrossValidation | None = None
    processes: int = 1


@dataclass(frozen=True)
class Outcome:
    folder: Path
    metrics: dict[str, Any]
    facts: dict[str, str]
    evaluation: Evaluation | None

    def summary(self) -> str:
        lines = [printable(f"{name + ':':<18}{value}") for name, value in self.facts.items()]
        if self.evaluation:
            notes = [one for one in self.evaluation.notes if one not in self.metrics["warnings"]]
            lines += ["", evaluation_summary(replace(self.evaluation, notes=notes))]
        place = [f"Run folder: {self.folder}", f"Report:     {self.folder / names.REPORT}"]
        return "\n".join([*lines, "", *place])


def tracking(folder: Path, scoring: Scoring) -> AbstractContextManager[TensorBoardTracker | None]:
    wanted = scoring.report.tensorboard
    return TensorBoardTracker(folder / names.TENSORBOARD) if wanted else nullcontext()


def conclude(
    trained: Trained,
    config: Config,
    folder: Path,
    scoring: Scoring,
    notes: list[str],
    tracker: TensorBoardTracker | None,
) -> Outcome:
    """Test the model and write the results. metrics.json comes last, and marks a finished run."""
    model, started = trained.model, time.perf_counter()
    tester = Tester(model, scoring, trained.test_counts, streaming=trained.streaming)
    evaluation = (
        None if trained.test is None else tester.run(trained.test, folder / names.PREDICTIONS)
    )
    metrics = _metrics(trained, evaluation)
    metrics |= {"seconds": trained.seconds | {"evaluate": time.perf_counter() - started}}
    metrics |= {"warnings": notes}
    facts, explainer = _facts(metrics, config) | _decision(model, evaluation), Explainer(model)
    report = RunReport(
        title=f"{'Training' if trained.train_rows else 'Evaluation'} on {_source(config)}",
        facts=facts,
        evaluation=evaluation,
        train_counts=trained.train_counts,
        curves=model.result_.curves,
        folds=trained.cv.folds if trained.cv else (),
        top_terms=explainer.top_terms(n) if (n := scoring.report.top_terms) else {},
        mistakes=tester.mistakes(explainer),
        notes=notes,
        search=metrics.get("search", {}).get("tried", ()),
    )
    with replacing(folder / names.REPORT) as draft:
        write_run_report(draft, report)
    if tracker:
        if evaluation:
            tracker.image("test/confusion_matrix", confusion_image(evaluation))
        tracker.hyperparameters(_hyperparameters(config), _final_scores(metrics))
    names.write_json(folder / names.METRICS, metrics)
    return Outcome(folder, metrics, facts, evaluation)


def _metrics(trained: Trained, evaluation: Evaluation | None) -> dict[str, Any]:
    model, validation = trained.model, trained.validation
    metrics: dict[str, Any] = {
        "data": {
            "train_rows": trained.train_rows,
            "validation_rows": len(validation[1]) if validation else 0,
            "test_rows": evaluation.rows if evaluation else 0,
            "test_rows_in_train": trained.overlap,
            "labels": model.labels_.names,
            "multilabel": model.labels_.multilabel,
            "features": model.linear_.in_features,
        },
        "fit": {
            "model": model.model,
            **{key: value for key, value in vars(model.result_).items() if key != "curves"},
            "processes": trained.processes,
        },
    }
    if thresholds := thresholds_of(model):
        metrics["thresholds"] = thresholds
    if hasattr(model, "search_"):
        metrics["search"] = model.search_
    if trained.cv:
        metrics["cv"] = trained.cv.to_dict()
    if validation:
        gold, predicted, known = encode(validation[1], model.predict(validation[0]))
        metrics["validation"] = quick_scores(gold, predicted, len(known) or 1)
    if evaluation:
        metrics["test"] = evaluation.to_dict()
    return metrics


def _facts(metrics: dict[str, Any], config: Config) -> dict[str, str]:
    """Return a few lines about the run, for the terminal and the top of the report."""
    data, fit = metrics["data"], metrics["fit"]
    rows = [
        f"{n:,} {part}" for part in ("train", "validation", "test") if (n := data[f"{part}_rows"])
    ]
    facts = {
        "Rows": ", ".join(rows),
        "Model": f"{fit['model']}, {count_of(len(data['labels']), 'label')}, "
        f"{count_of(data['features'], 'feature')}, "
        f"{count_of(fit['nonzero_weights'], 'non-zero weight')}",
    }
    if data["train_rows"]:
        seconds = metrics["seconds"]["features"] + metrics["seconds"]["fit"]
        steps = f", {count_of(fit['steps'], 'step')}" if fit["steps"] else ""
        value = "" if fit["objective"] is None else f", objective {fit['objective']:.5f}"
        facts["Fit"] = f"{fit['solver']}{steps}{value}, {seconds:.1f} s; {fit['stop_reason']}"
    else:
        facts["Loaded from"] = config["model"]
    if search := metrics.get("search"):
        facts["Search"] = f"{count_of(len(search['tried']), 'candidate')}; chose {search['chosen']}"
        facts["Out of fold"] = _scores(search["cv"], data["multilabel"])
    if cv := metrics.get("cv"):
        facts["Cross-validation"] = f"{_scores(cv, data['multilabel'])} ({len(cv['folds'])} folds)"
    if "validation" in metrics:
        facts["Validation"] = _scores(metrics["validation"], data["multilabel"])
    return facts


def _decision(model: TextClassifier, evaluation: Evaluation | None) -> dict[str, str]:
    """Say what the thresholds are and, if they are for one label, how that label fared."""
    thresholds = thresholds_of(model)
    if not thresholds:
        return {}
    targets = {"precision": model.target_precision, "recall": model.target_recall}
    aim = "".join(f", aiming at {key} {goal:g}" for key, goal in targets.items() if goal)
    if len(thresholds) > 1 and model.positive is None:
        ends = dict.fromkeys(f"{pick(thresholds.values()):.3g}" for pick in (min, max))
        return {"Decision": f"each label from a probability of {' to '.join(ends)}{aim}"}
    label = next(iter(thresholds))
    if len(thresholds) > 1:
        label = model.labels_.names[model.labels_.index(model.positive, "decision.positive")]
    facts = {"Decision": f'"{label}" from a probability of {thresholds[label]:.4g}{aim}'}
    if evaluation:
        scores = evaluation.per_class[evaluation.names.index(label)]
        facts["Its test scores"] = ", ".join(
            f"{key} {getattr(scores, key):.3f} {interval_text(scores.intervals[key])}"
            for key in targets
        )
    return facts


def _scores(scores: Mapping[str, Any], multilabel: bool) -> str:
    first = "micro_f1" if multilabel and "micro_f1" in scores else "accuracy"
    return ", ".join(
        f"{score_title(key)} {scores[key]:.3f}"
        + (f" ± {scores['std'][key]:.3f}" if "std" in scores else "")
        for key in (first, "macro_f1")
        if scores.get(key) is not None
    )


def _source(config: Config) -> str:
    data = config["data"]
    if data.get("name") == "newsgroups":
        return "20 Newsgroups"
    if not (name := data.get("train") or data.get("test")):
        return "the bundled sample"
    path = Path(name[0] if isinstance(name, list) else name)
    # A name such as train.csv does not say which data set this is.
    short = f"{path.parent.name}/{path.name}" if re.match(r"train|test", path.name) else path.name
    return f"{short} and {len(name) - 1} more" if isinstance(name, list) and name[1:] else short


def _hyperparameters(config: Config) -> dict[str, Any]:
    """Return every setting, used or not, so that all runs have the same columns."""
    flat = {}
    for name, value in config.items():
        if not isinstance(value, dict):
            flat[name] = value
        elif name not in _NOT_HYPERPARAMETERS:
            flat |= {name if key == "name" else f"{name}.{key}": value[key] for key in value}
    return flat


def _final_scores(metrics: dict[str, Any]) -> dict[str, float]:
    return {
        f"score/{part}_{key}": metrics[part][key]
        for part in ("cv", "validation", "test")
        if part in metrics
        for key in METRICS
    }
