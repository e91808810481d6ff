"""Make the lines that describe a run, for the terminal and for the top of its report."""

from collections.abc import Mapping
from typing import Any

from textclf_torch._core.formatting import count_of, listing
from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.coverage import NEVER
from textclf_torch.evaluation.formatting import interval_text, score_title
from textclf_torch.model.model import Model
from textclf_torch.runs.messages import respell_settings
from textclf_torch.runs.results.targets import target_scores
from textclf_torch.runs.run_folder import SAMPLE, TO_LABEL
from textclf_torch.settings.run_config import RunConfig

TARGET = "Target"
_SPLITS = {
    "group": 'keep rows with the same "{}" together',
    "time": 'hold out the latest rows by "{}"',
}


def summary_lines(
    model: Model, evaluation: Evaluation | None, metrics: dict[str, Any], config: RunConfig
) -> dict[str, str]:
    """Return each line's text by its title."""
    lines = _unsupported(model) | _targets(model, evaluation) | _unscored(metrics)
    lines |= _rows_and_fit(metrics, config)
    lines |= _few_labels(metrics) | _decision(model, evaluation) | _rejection(evaluation)
    return lines | _size(metrics) | _confidence(model, evaluation)


def _targets(model: Model, evaluation: Evaluation | None) -> dict[str, str]:
    sentences = [
        f"Test {one.title}: {one.score:.3f} {interval_text(one.interval)}".rstrip()
        + f". The target of {one.target:g} is {one.verdict}."
        for one in target_scores(model, evaluation)
    ]
    return {TARGET: " ".join(sentences)} if sentences else {}


def _rows_and_fit(metrics: dict[str, Any], config: RunConfig) -> dict[str, str]:
    data, fit, multilabel = metrics["data"], metrics["fit"], metrics["data"]["multilabel"]
    rows = [
        f"{n:,} {part}" for part in ("train", "validation", "test") if (n := data[f"{part}_rows"])
    ]
    if n_texts := metrics.get("few_labels", {}).get("unlabelled_texts"):
        rows.append(f"{n_texts:,} unlabelled")
    facts = {
        "Rows": ", ".join(rows) or "none",
        "Model": f"{fit['model']}, {count_of(len(data['labels']), 'label')}, "
        f"{count_of(data['features'], 'feature')}, "
        f"{count_of(fit['nonzero_weights'], 'non-zero weight')}",
    }
    if config.fit.encoder and not config.fit.encoder_distill:
        facts["Model"] += f", with the encoder {config.fit.encoder}"
    if data["rows_left_out"]:
        facts["Rows"] += f"; {data['rows_left_out']:,} left out to avoid leaks and repeats"
    too_few = data["train_rows"] and data["too_few_to_test"]
    if too_few and (config.cv.n_folds or (config.data.test_size and not data["test_rows"])):
        facts["Not tested"] = respell_settings.get()(f"No rows were held out. {too_few}")
    if data["train_rows"] is not None:
        columns = {way: getattr(config.data, role) for role, way in _SPLITS.items()}
        if ways := [way.format(column) for way, column in columns.items() if column]:
            facts["Splits"] = ", and ".join(ways)
        if config.data.weight:
            facts["Weights"] = f'"{config.data.weight}", used everywhere except the test scores'
        seconds = metrics["seconds"]["features"] + metrics["seconds"]["fit"]
        steps = f", {count_of(fit['steps'], 'step')}" if fit["steps"] else ""
        value = "" if fit["objective"] is None else f", objective {fit['objective']:.5f}"
        took = f"{seconds:.1f} s on {fit['device']}"
        facts["Fit"] = f"{fit['solver']}{steps}{value}, {took}; {fit['stop_reason']}"
    else:
        facts["Loaded from"] = config.saved.folder
    if search := metrics.get("search"):
        facts["Search"] = f"{count_of(len(search['tried']), 'candidate')}; chose {search['chosen']}"
        if search["cv"]:
            facts["Out of fold"] = _scores(search["cv"], multilabel)
    if cv := metrics.get("cv"):
        facts["Cross-validation"] = f"{_scores(cv, multilabel)} ({len(cv['folds'])} folds)"
    if "validation" in metrics:
        facts["Validation"] = _scores(metrics["validation"], multilabel)
    if "test_without_copies" in metrics:
        unseen, text = metrics["test_without_copies"], "no score, since every test row is a copy"
        if unseen:
            text = f"{_scores(unseen, multilabel)}, on {count_of(unseen['rows'], 'test row')}"
        facts["Without copies"] = text
    return facts


def _unscored(metrics: dict[str, Any]) -> dict[str, str]:
    """Say that a model of few labels has no score, and how to get one."""
    few, data, facts = metrics.get("few_labels", {}), metrics["data"], {}
    if data["train_rows"] == 0 and not (data["test_rows"] or data["validation_rows"]):
        facts["No score"] = "No labelled row has checked this model, and it may be poor."
        facts["Next"] = (
            "Add `unlabelled=FILE` to see what it says of your texts, and to improve it."
        )
    if few.get("unlabelled_texts") and not data["multilabel"]:
        facts["Next"] = f"To teach the model most, label {TO_LABEL} and add it with `train=FILE`."
    if n_rows := few.get("sample_rows"):
        facts["Next"] = (
            f"For a first score, label all {count_of(n_rows, 'text')} in {SAMPLE} and add it with "
            f"`test=FILE`. {facts['Next']} If a text fits no category, label it other, "
            'and set `out_of_scope="other"`.'
        )
    return {title: respell_settings.get()(text) for title, text in facts.items()}


def _few_labels(metrics: dict[str, Any]) -> dict[str, str]:
    """Report the weight of the label names, and set a distilled model beside its teacher."""
    if not (few := metrics.get("few_labels")):
        return {}
    weight = few["name_weight"]
    unused = "not used, since they do not predict the labels of the rows"
    facts = {
        "Label names": f"each name weighs as much as {weight:.2g} training rows"
        if weight
        else unused
    }
    if few["unlabelled_texts"] and not few["unlabelled_used"]:
        facts["Unlabelled texts"] = "not used, since held-out rows scored better without them"
    if distilled := metrics.get("distillation"):
        for title in "Student", "Teacher":
            one = distilled[title.lower()]
            scores = [
                f"{part} {_scores(one[part], metrics['data']['multilabel'])}"
                for part in one.keys() & {"test", "validation"}
            ]
            facts[title] = "; ".join([*scores, f"{one['texts_per_second']:,.0f} texts a second"])
        facts["Student"] += "; it is the saved model"
        if distilled["agreement"] is not None:
            facts["Teacher"] += f"; the two agree on {distilled['agreement']:.0%} of the sample"
    return facts


def _rejection(evaluation: Evaluation | None) -> dict[str, str]:
    if not (scores := evaluation and evaluation.out_of_scope):
        return {}
    titles = {"in_scope_accuracy": "in-scope accuracy", "recall": f'recall of "{scores.label}"'}
    parts = [
        f"{title} {getattr(scores, key):.3f} {interval_text(scores.intervals[key])}"
        for key, title in titles.items()
        if key in scores.intervals
    ]
    area = [] if scores.roc_auc is None else [f"ROC area {scores.roc_auc:.3f}"]
    return {"Out of scope": ", ".join(parts + area)}


def _unsupported(model: Model) -> dict[str, str]:
    """Report a target that the rows could not support. A loaded model knows only the effect."""
    if targets := model.details.unsupported_targets:
        return {"Target not met": respell_settings.get()(" ".join(map(str, targets)))}
    never = [f'"{label}"' for label, threshold in model.thresholds.items() if threshold == NEVER]
    if model.decision.min_confidence == NEVER or never:
        outcome = f"never gives {listing(never, 10)}" if never else "answers no row"
        return {"Target not met": f"The rows could not support the target, so the model {outcome}."}
    return {}


def _decision(model: Model, evaluation: Evaluation | None) -> dict[str, str]:
    """Report the thresholds and, if they are for one label, that label's test scores."""
    thresholds = model.thresholds
    if not thresholds or model.decision.min_confidence == NEVER:
        return {}
    positive, target = model.threshold_label, model.settings.targets.for_label
    aim = f", aiming at {target.metric} {target.value:g}" if target else ""
    if positive is None:
        usable = [threshold for threshold in thresholds.values() if threshold != NEVER]
        ends = " to ".join(dict.fromkeys(f"{end(usable, default=0):.3g}" for end in (min, max)))
        which = "each label" if len(usable) == len(thresholds) else count_of(len(usable), "label")
        return {"Decision": f"{which} from a probability of {ends}{aim}"} if usable else {}
    label = model.labels.names[positive]
    if thresholds[label] == NEVER:
        return {}
    facts = {"Decision": f'"{label}" from a probability of {thresholds[label]:.4g}{aim}'}
    if evaluation:
        scores = evaluation.per_class[evaluation.names.index(label)]
        facts["On the test rows"] = ", ".join(
            f"{key} {getattr(scores, key):.3f} {interval_text(scores.intervals[key])}"
            for key in ("precision", "recall")
        )
    return facts


def _confidence(model: Model, evaluation: Evaluation | None) -> dict[str, str]:
    """Report the calibration, the level for abstaining, and the accuracy of the answered rows."""
    facts, threshold = {}, model.decision.min_confidence
    if model.settings.calibrate:
        facts["Calibration"] = f"on held-out rows, temperature {model.decision.temperature:.3g}"
    if threshold in (None, NEVER):
        return facts
    target = model.settings.targets.accuracy
    aim = "" if target is None else f", aiming at accuracy {target:g}"
    facts["Abstains"] = f"below a confidence of {threshold:.4g}{aim}"
    if answered := evaluation and evaluation.probabilities and evaluation.probabilities.answered:
        text = f"{count_of(answered.rows, 'test row')} ({answered.coverage:.1%})"
        if answered.rows:
            text += f", accuracy {answered.accuracy:.3f} {interval_text(answered.interval)}"
        facts["Answered"] = text
    return facts


def _scores(scores: Mapping[str, Any], multilabel: bool) -> str:
    first = "micro_f1" if multilabel and "micro_f1" in scores else "accuracy"
    return ", ".join(
        f"{score_title(key)} {scores[key]:.3f}"
        + (f" ± {scores['std'][key]:.3f}" if "std" in scores else "")
        for key in (first, "macro_f1")
        if scores.get(key) is not None
    )


def _size(metrics: dict[str, Any]) -> dict[str, str]:
    if not (size := metrics.get("size")):
        return {}
    large, after = size["unlimited"], f"{size['megabytes']:.3g} MB"
    if large["megabytes"] == size["megabytes"]:
        return {"Size": f"{after}; nothing was pruned"}
    before = f"{large['megabytes']:.4g} MB with {large['features']:,} features"
    cost = "unknown, with no test or validation rows"
    for part in size.keys() & {"test", "validation"}:
        changes = (
            f"{score_title(key)} {large[part][key]:.3f} to {value:.3f}"
            for key, value in size[part].items()
        )
        cost = f"{', '.join(changes)}, on the {part} rows"
    return {"Size": f"{after}, pruned from {before}", "Cost of pruning": cost}
