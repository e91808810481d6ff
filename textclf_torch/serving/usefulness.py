"""Refuse to export or serve a model that would give the same answer whatever the text."""

import numpy as np

from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.model.model import Model

_LABELS_LISTED = 10


def require_answers(model: Model) -> None:
    """Raise InputError if the model would abstain on every text, or give all texts one answer.

    A model that can never predict some of its labels, but still chooses among the others, gets only
    a warning.
    """
    if not (np.isfinite(model.weights).all() and np.isfinite(model.bias).all()):
        raise InputError(
            "This model cannot label any text, because some of its weights are not finite numbers "
            "(NaN or infinity). Train it again."
        )
    if (model.decision.min_confidence or 0) > 1:
        raise InputError(f"This model abstains on every text. {_explain_missed_target(model)}")
    # Where the classes compete, a feature with the same weight for every class changes nothing.
    neutral = model.weights[:, :1] if model.decision.link in ("softmax", "ovr") else 0
    if (model.weights == neutral).all():
        raise InputError(
            "This model gives every text the same answer, because no weight favours any label. "
            "Train it again with a weaker penalty (a larger `C`), or with more rows."
        )
    _check_thresholds(model)


def _check_thresholds(model: Model) -> None:
    """Warn of thresholds that are always or never reached. Raise if all texts get one answer."""
    thresholds = model.thresholds
    never = [label for label, threshold in thresholds.items() if threshold >= 1]
    always = [label for label, threshold in thresholds.items() if threshold <= 0]
    if not never and not always:
        return
    outcomes = []
    if never:
        outcomes.append(f"never gives {_quoted(never)}")
    if always:
        outcomes.append(f"always gives {_quoted(always)}")
    problem = f"This model {' and '.join(outcomes)} as a label"
    # Only training sets a threshold above 1, and it does so when it cannot meet a target.
    if any(threshold > 1 for threshold in thresholds.values()):
        advice = _explain_missed_target(model)
    else:
        advice = "The cause is a threshold of exactly 0 or 1. Give a `threshold` between 0 and 1."
    if model.labels.multilabel:
        has_choice = len(never) + len(always) < len(model.labels)
    else:
        has_choice = not always and len(model.labels) > 2
    if not has_choice:
        raise InputError(f"{problem}, so every text gets the same answer. {advice}")
    warn(f"{problem}. {advice}")


def _explain_missed_target(model: Model) -> str:
    """Return sentences that name the targets that training could not meet, and say what to do."""
    targets = [
        format_setting(f"target_{metric}", value)
        for metric, value in model.settings.targets.by_metric().items()
    ]
    missed = " with ".join(targets) or "its target"
    advice = "Train it again with a lower target or more rows"
    if model.settings.target_accuracy is None and model.settings.threshold is None:
        advice += ", or give a `threshold`"
    return f"That is because it could not reach {missed} on held-out rows in training. {advice}."


def _quoted(labels: list[str]) -> str:
    return listing([f'"{shorten(label)}"' for label in labels], _LABELS_LISTED)
