"""What train and evaluate leave behind: metrics.json, the report, TensorBoard and a summary."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from textclf_torch._core.atomic import replacing
from textclf_torch._core.formatting import count_of, listing, printable
from textclf_torch._core.tables import Table
from textclf_torch.data import Corpus
from textclf_torch.evaluation import METRICS, Evaluation, encode, evaluation_summary, quick_scores
from textclf_torch.evaluation.coverage import NEVER
from textclf_torch.evaluation.formatting import interval_text, score_title
from textclf_torch.features.base import Inputs
from textclf_torch.inference.model import Model
from textclf_torch.inspection.explanation import top_terms
from textclf_torch.report import RunReport, confusion_image, write_run_report
from textclf_torch.runs import config
from textclf_torch.runs import folder as names
from textclf_torch.runs.messages import wording
from textclf_torch.runs.options import Data, Scoring
from textclf_torch.runs.row_columns import weights_of
from textclf_torch.runs.row_sources import source_id
from textclf_torch.runs.scoring import Scorer
from textclf_torch.runs.size_cost import SizeCost, size_facts
from textclf_torch.training.tracking import TensorBoardTracker

if TYPE_CHECKING:
    from textclf_torch.training.cross_validation import CrossValidation

_SPLITS = {"group": 'keep each "{}" whole', "time": 'hold out the latest by "{}"'}
_NOT_HYPERPARAMETERS = ("bootstrap.", "evaluation.", "report.", "sweep.")


@dataclass(frozen=True)
class Trained:
    """A model, its test rows, and what is known of its training: nothing, for a loaded one."""

    model: Model
    test: Iterable[tuple[Corpus, Inputs]] | None
    seconds: dict[str, float]
    train_rows: int | None = None
    train_counts: Mapping[str, int] = field(default_factory=dict)
    validation: tuple[Corpus, Inputs] | None = None
    # As in `Dataset`.
    copied: np.ndarray | None = None
    left_out: int = 0
    too_few: str | None = None
    cv: "CrossValidation | None" = None
    processes: int = 1


@dataclass(frozen=True, repr=False)
class Run(Table):
    """A finished run. `metrics` is its metrics.json, and its table is that of `evaluation`."""

    folder: Path
    metrics: dict[str, Any]
    facts: dict[str, str]
    evaluation: Evaluation | None

    def summary(self) -> str:
        """Return the text that the command prints."""
        lines = self._footnotes()
        if self.evaluation:
            notes = [one for one in self.evaluation.notes if one not in self.metrics["warnings"]]
            lines += ["", evaluation_summary(replace(self.evaluation, notes=notes))]
        place = [f"Run folder: {self.folder}", f"Report:     {self.folder / names.REPORT}"]
        return "\n".join([*lines, "", *place])

    __repr__ = summary

    def to_dict(self) -> dict[str, Any]:
        return self.metrics

    def records(self) -> list[dict[str, Any]]:
        return self.evaluation.records() if self.evaluation else []

    def _footnotes(self) -> list[str]:
        return [printable(f"{name + ':':<18}{value}") for name, value in self.facts.items()]


def tracking(folder: Path, scoring: Scoring) -> AbstractContextManager[TensorBoardTracker | None]:
    return TensorBoardTracker(folder / names.TENSORBOARD) if scoring.tensorboard else nullcontext()


def conclude(
    trained: Trained,
    job: str,
    values: config.Values,
    folder: Path,
    notes: list[str],
    tracker: TensorBoardTracker | None,
) -> Run:
    """Test the model and write the results. metrics.json comes last, and marks a finished run."""
    model, started = trained.model, time.perf_counter()
    scoring = Scoring.of(values)
    scorer = Scorer(model, scoring, streaming=values["streaming"], group=values["group"])
    cost, evaluation = SizeCost(model), None
    if trained.test is not None:
        evaluation = scorer.run(cost.watching(trained.test), folder / names.PREDICTIONS)
    metrics = _metrics(trained, evaluation, Data.of(values))
    metrics["data"]["test_source"] = source_id(values, scorer.positions) if evaluation else None
    if trained.copied is not None and trained.copied.any():
        fresh = scorer.without(trained.copied)
        metrics["test_without_copies"] = fresh and _headline(fresh)
    metrics |= cost.metrics(evaluation, trained.validation)
    metrics |= {"seconds": trained.seconds | {"evaluate": time.perf_counter() - started}}
    metrics |= {"warnings": notes}
    facts = _unsupported(model) | _facts(metrics, values) | _decision(model, evaluation)
    facts |= size_facts(metrics) | _confidence(model, evaluation)
    report = RunReport(
        title=f"{'Training' if trained.train_rows else 'Evaluation'} on {_source(values)}",
        facts=facts,
        evaluation=evaluation,
        train_counts=trained.train_counts,
        curves=model.result.curves,
        folds=trained.cv.folds if trained.cv else (),
        top_terms=top_terms(model, scoring.top_terms) if scoring.top_terms else {},
        mistakes=scorer.mistakes(),
        notes=notes,
        search=metrics.get("search", {}).get("tried", ()),
    )
    with replacing(folder / names.REPORT) as draft:
        write_run_report(draft, report)
    if tracker:
        if evaluation:
            tracker.image("test/confusion_matrix", confusion_image(evaluation))
        tracker.hyperparameters(_hyperparameters(job, values), _final_scores(metrics))
    names.write_json(folder / names.METRICS, metrics)
    return Run(folder, metrics, facts, evaluation)


def _metrics(trained: Trained, evaluation: Evaluation | None, data: Data) -> dict[str, Any]:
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
            "model": model.settings["model"],
            **{key: value for key, value in vars(model.result).items() if key != "curves"},
            "processes": trained.processes,
            "device": model.facts.get("device"),
        },
    }
    if thresholds := model.thresholds:
        metrics["thresholds"] = thresholds
    if model.decision.min_confidence is not None:
        metrics["min_confidence"] = model.decision.min_confidence
    if unsupported := model.facts.get("unsupported"):
        metrics["unsupported_targets"] = [one._asdict() for one in unsupported]
    if "search" in model.facts:
        metrics["search"] = model.facts["search"]
    if trained.cv:
        metrics["cv"] = trained.cv.to_dict()
    if validation:
        gold, predicted, known = encode(validation[0].labels, model.predict(validation[1]).served)
        weights = weights_of(validation[0], data)
        metrics["validation"] = quick_scores(gold, predicted, len(known) or 1, weights)
    if evaluation:
        metrics["test"] = evaluation.to_dict()
    return metrics


def _facts(metrics: dict[str, Any], values: config.Values) -> dict[str, str]:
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
    if data["rows_left_out"]:
        facts["Rows"] += f"; {data['rows_left_out']:,} left out to keep the held-out rows fresh"
    if data["too_few_to_test"] and (
        values["n_folds"] or (values["test_size"] and not data["test_rows"])
    ):
        facts["Not tested"] = f"{data['too_few_to_test']} So none was held out."
    if data["train_rows"]:
        if ways := [way.format(values[role]) for role, way in _SPLITS.items() if values[role]]:
            facts["Splits"] = ", and ".join(ways)
        if values["weight"]:
            facts["Weights"] = f'"{values["weight"]}", in all but the test scores'
        seconds = metrics["seconds"]["features"] + metrics["seconds"]["fit"]
        steps = f", {count_of(fit['steps'], 'step')}" if fit["steps"] else ""
        value = "" if fit["objective"] is None else f", objective {fit['objective']:.5f}"
        took = f"{seconds:.1f} s on {fit['device']}"
        facts["Fit"] = f"{fit['solver']}{steps}{value}, {took}; {fit['stop_reason']}"
    else:
        facts["Loaded from"] = values["model"]
    if search := metrics.get("search"):
        facts["Search"] = f"{count_of(len(search['tried']), 'candidate')}; chose {search['chosen']}"
        if search["cv"]:
            facts["Out of fold"] = _scores(search["cv"], data["multilabel"])
    if cv := metrics.get("cv"):
        facts["Cross-validation"] = f"{_scores(cv, data['multilabel'])} ({len(cv['folds'])} folds)"
    if "validation" in metrics:
        facts["Validation"] = _scores(metrics["validation"], data["multilabel"])
    if "test_without_copies" in metrics:
        fresh, text = metrics["test_without_copies"], "no score, since every test row is a copy"
        if fresh:
            text = f"{_scores(fresh, data['multilabel'])}, on {count_of(fresh['rows'], 'test row')}"
        facts["Without copies"] = text
    return facts


def _headline(evaluation: Evaluation) -> dict[str, Any]:
    scores = {key: evaluation.scores[key] for key in METRICS}
    intervals = {key: evaluation.intervals[key] for key in METRICS if evaluation.intervals}
    return {"rows": evaluation.rows, **scores, "intervals": intervals}


def _unsupported(model: Model) -> dict[str, str]:
    """Say first of all if a target is kept by not answering. A saved model knows only that much."""
    if found := model.facts.get("unsupported"):
        return {"Target not met": wording.get()(" ".join(map(str, found)))}
    never = [f'"{label}"' for label, least in model.thresholds.items() if least == NEVER]
    if model.decision.min_confidence == NEVER or never:
        outcome = f"never gives {listing(never, 10)}" if never else "answers no row"
        return {"Target not met": f"Its rows could not support its target, so the model {outcome}."}
    return {}


def _decision(model: Model, evaluation: Evaluation | None) -> dict[str, str]:
    """Say what the thresholds are and, if they are for one label, how that label fared."""
    thresholds = model.thresholds
    if not thresholds or model.decision.min_confidence == NEVER:
        return {}
    targets = {key: model.settings[f"target_{key}"] for key in ("precision", "recall")}
    positive = model.settings["positive"]
    aim = "".join(f", aiming at {key} {goal:g}" for key, goal in targets.items() if goal)
    if len(thresholds) > 1 and positive is None:
        given = [least for least in thresholds.values() if least != NEVER]
        ends = dict.fromkeys(f"{pick(given, default=0):.3g}" for pick in (min, max))
        which = "each label" if len(given) == len(thresholds) else count_of(len(given), "label")
        return (
            {"Decision": f"{which} from a probability of {' to '.join(ends)}{aim}"} if given else {}
        )
    label = next(iter(thresholds))
    if len(thresholds) > 1:
        label = model.labels.names[model.labels.index(positive, "`positive`")]
    if thresholds[label] == NEVER:
        return {}
    facts = {"Decision": f'"{label}" from a probability of {thresholds[label]:.4g}{aim}'}
    if evaluation:
        scores = evaluation.per_class[evaluation.names.index(label)]
        facts["Its test scores"] = ", ".join(
            f"{key} {getattr(scores, key):.3f} {interval_text(scores.intervals[key])}"
            for key in targets
        )
    return facts


def _confidence(model: Model, evaluation: Evaluation | None) -> dict[str, str]:
    """Say whether the model is calibrated and where it abstains, and how its answers fared."""
    facts, least = {}, model.decision.min_confidence
    if model.settings.get("calibrate"):
        facts["Calibration"] = f"on held-out rows, temperature {model.decision.temperature:.3g}"
    if least in (None, NEVER):
        return facts
    target = model.settings.get("target_accuracy")
    aim = "" if target is None else f", aiming at accuracy {target:g}"
    facts["Abstains"] = f"below a confidence of {least:.4g}{aim}"
    if found := evaluation and evaluation.probabilities and evaluation.probabilities.answered:
        right = (
            f", accuracy {found.accuracy:.3f} {interval_text(found.interval)}" if found.rows else ""
        )
        facts["Answered"] = f"{count_of(found.rows, 'test row')} ({found.coverage:.1%}){right}"
    return facts


def _scores(scores: Mapping[str, Any], multilabel: bool) -> str:
    first = "micro_f1" if multilabel and "micro_f1" in scores else "accuracy"
    return ", ".join(
        f"{score_title(key)} {scores[key]:.3f}"
        + (f" ± {scores['std'][key]:.3f}" if "std" in scores else "")
        for key in (first, "macro_f1")
        if scores.get(key) is not None
    )


def _source(values: config.Values) -> str:
    if values["data"] == "newsgroups":
        return "20 Newsgroups"
    if not (name := values["train"] or values["test"]):
        return "the bundled sample"
    path = Path(name[0] if isinstance(name, list) else name)
    if path.name.endswith(" table.arrow"):
        return "a table in memory"
    # A name such as train.csv does not say which data set this is.
    short = f"{path.parent.name}/{path.name}" if re.match(r"train|test", path.name) else path.name
    return f"{short} and {len(name) - 1} more" if isinstance(name, list) and name[1:] else short


def _hyperparameters(job: str, values: config.Values) -> dict[str, Any]:
    """Return every setting, used or not, so that all runs have the same columns."""
    keys = config.keys(job).items()
    return {
        key.removesuffix(".name"): values[name]
        for name, key in keys
        if not key.startswith(_NOT_HYPERPARAMETERS)
    }


def _final_scores(metrics: dict[str, Any]) -> dict[str, float]:
    return {
        f"score/{part}_{key}": metrics[part][key]
        for part in ("cv", "validation", "test")
        if part in metrics
        for key in METRICS
    }
