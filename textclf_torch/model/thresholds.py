"""Move a fitted model's threshold, without training it again."""

from dataclasses import replace
from typing import Any

import numpy as np

from textclf_torch._core.formatting import warn
from textclf_torch._core.labels import LabelSet, infer_positive_class
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.evaluation.coverage import NEVER
from textclf_torch.model.model import Model


def with_threshold(model: Model, threshold: float | None, positive: Any) -> Model:
    """Return a model that decides as if it had been trained with these two settings.

    `positive` is by default the one of training. A multilabel model's other labels keep their
    thresholds. The targets of training no longer hold, so the result's settings have none.
    """
    labels, decision, own = model.labels, model.decision, model.threshold_label
    label = own if positive is None else labels.index(positive, "`positive`")
    if threshold is None:
        if label == own:
            return model
        if not labels.binary or model.thresholds:
            raise InputError("This `positive` has no threshold of its own. Give `threshold` too.")
        decision = replace(decision, positive=label)
        return replace(
            model, decision=decision, settings=replace(model.settings, positive=positive)
        )
    if labels.multilabel:
        thresholds = np.array([model.thresholds.get(name, 0.5) for name in labels.names])
        thresholds[slice(None) if label is None else label] = threshold
        decision = replace(decision, thresholds=thresholds)
    else:
        label = _evident_class(labels) if label is None else label
        decision = replace(decision, thresholds=np.array([float(threshold)]), positive=label)
    if (accuracy := model.settings.target_accuracy) is not None:
        warn(
            "The model still abstains at the confidence that was tuned with its own threshold, "
            f"so it may miss the accuracy of {accuracy:g} that it was trained for."
        )
    elif decision.min_confidence == NEVER:
        # The model answered no row only because its rows could not support a target for recall.
        decision = replace(decision, min_confidence=None)
    settings = replace(
        model.settings,
        threshold=threshold,
        positive=None if label is None else labels.names[label],
        target_precision=None,
        target_recall=None,
        target_accuracy=None,
    )
    return replace(model, decision=decision, settings=settings)


def _evident_class(labels: LabelSet) -> int:
    if labels.binary and (label := infer_positive_class(labels.names)) is not None:
        return label
    choices = " or ".join(format_setting("positive", name) for name in labels.names[:2])
    raise InputError(
        f"With these {len(labels)} classes, a threshold needs its class. Add it, as in {choices}."
    )
