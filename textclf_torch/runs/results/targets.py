"""Set the test score that the user chose a target for beside that target."""

from textclf_torch._core.formatting import count_of, shorten
from textclf_torch.evaluation import Evaluation
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.model.model import Model
from textclf_torch.report.records import TargetScore


def target_scores(model: Model, evaluation: Evaluation | None) -> list[TargetScore]:
    """Return a record for each target whose score the test rows define."""
    if evaluation is None:
        return []
    found, target = [_label_target(model, evaluation)], model.settings.targets.accuracy
    answered = evaluation.probabilities.answered if evaluation.probabilities else None
    if target is not None and answered and answered.accuracy is not None:
        title = "exact match" if evaluation.multilabel else "accuracy"
        title += f" on the {answered.coverage:.1%} of rows answered"
        found.append(_judged(title, answered.accuracy, answered.interval, target))
    return [one for one in found if one]


def _label_target(model: Model, evaluation: Evaluation) -> TargetScore | None:
    if model.settings.targets.for_label is None:
        return None
    key, target = model.settings.targets.for_label
    if (label := model.threshold_label) is not None:
        one = evaluation.per_class[label]
        if not (one.support if key == "recall" else one.predicted):
            return None
        title = f'{key} of "{shorten(one.name)}"'
        return _judged(title, getattr(one, key), one.intervals[key], target)
    # The target is for each label, so the pooled score alone cannot meet it.
    known = evaluation.per_class[: len(model.labels)]
    classes = [one for one in known if one.support or (key == "precision" and one.predicted)]
    n_met = sum(getattr(one, key) >= target for one in classes)
    score, interval = evaluation.scores[f"micro_{key}"], evaluation.intervals.get(f"micro_{key}")
    verdict = f"met by {n_met:,} of {count_of(len(classes), 'label')}"
    met = 0 < n_met == len(classes)
    return TargetScore(f"{key} over all labels", score, interval, target, met, verdict)


def _judged(title: str, score: float, interval: Interval, target: float) -> TargetScore:
    if met := score >= target:
        verdict = "met" if interval.low >= target else "met, though the interval reaches below it"
    else:
        verdict = "missed" if interval.high < target else "missed, though the interval reaches it"
    return TargetScore(title, score, interval, target, met, verdict)
