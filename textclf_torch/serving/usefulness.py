"""Refuse to export or serve a model whose answer cannot depend on the text."""

import numpy as np

from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.model.model import Model

_LABELS_LISTED = 10


def require_answers(model: Model) -> None:
    """Raise InputError if no text gets an answer, or if every text gets the same one.

    A model that can never give some of its labels is still of use, and gets a warning.
    """
    if not (np.isfinite(model.weights).all() and np.isfinite(model.bias).all()):
        raise InputError("This model can never answer, since some weights are not finite numbers.")
    if (model.decision.min_confidence or 0) > 1:
        raise InputError(f"This model abstains on every text. {_missed_target(model)}")
    # Where classes compete, only the differences between their weights count.
    compete = model.decision.link in ("softmax", "ovr")
    if (model.weights == (model.weights[:, :1] if compete else 0)).all():
        raise InputError(
            "This model gives every text the same answer, since no weight favours a label. "
            "Train it again with a weaker penalty (a larger `C`), or with more rows."
        )
    thresholds = model.thresholds
    never = [label for label, threshold in thresholds.items() if threshold >= 1]
    always = [label for label, threshold in thresholds.items() if threshold <= 0]
    if not never and not always:
        return
    outcome = " and ".join(
        f"{how} gives {_quoted(labels)}"
        for how, labels in (("never", never), ("always", always))
        if labels
    )
    missed = any(threshold > 1 for threshold in thresholds.values())
    fix = _missed_target(model) if missed else "Give a `threshold` between 0 and 1."
    if model.labels.multilabel:
        has_choice = len(never) + len(always) < len(model.labels)
    else:
        has_choice = not always and len(model.labels) > 2
    if not has_choice:
        raise InputError(f"This model {outcome}, so every text gets the same answer. {fix}")
    warn(f"This model {outcome}. {fix}")


def _missed_target(model: Model) -> str:
    targets = [
        format_setting(f"target_{metric}", value)
        for metric, value in model.settings.targets.by_metric().items()
    ]
    fix = "Train it again with a lower target or more rows"
    if model.settings.target_accuracy is None:
        fix += ", or give a `threshold`"
    return f"Its held-out rows could not support {' with '.join(targets) or 'its target'}. {fix}."


def _quoted(labels: list[str]) -> str:
    return listing([f'"{shorten(label)}"' for label in labels], _LABELS_LISTED)
