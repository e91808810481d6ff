"""`out_of_scope`: give a label that means "none of these" when no other label scores high enough.

The label trains as a class. Its score is then halved, and shifted by a level that held-out rows
choose. So a text is rejected if its top score is low, and sooner if it resembles the out-of-scope
rows. The whole score would fit those rows better, but would reject other kinds of text worse. The
model stays one linear layer, so saving, exporting and serving need no rule of their own.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from textclf_torch._core.labels import LabelSet
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.model.model import Model
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.training.rows import LabelledRows

_OWN_SHARE = 0.5
_LEVELS = 400
_MIN_ROWS = 2


def check_out_of_scope(settings: FitSettings, labels: LabelSet) -> None:
    if settings.out_of_scope is None:
        return
    shown = format_setting("out_of_scope", settings.out_of_scope)
    if labels.multilabel:
        raise InputError(
            f"{shown} is for one label a row. With several, a text of no class gets no label."
        )
    labels.index(settings.out_of_scope, "`out_of_scope`")
    if labels.binary:
        raise InputError(
            f"{shown} needs two or more other classes. With one, use `positive` and a target."
        )


def tune_rejection(model: Model, scores: np.ndarray, rows: LabelledRows) -> np.ndarray:
    """Set the model's level from held-out scores, and return those scores under the new model.

    The level maximises the sum of two rates: right answers kept, and out-of-scope rows rejected.
    """
    label = _label_of(model)
    others = np.delete(np.arange(len(model.labels)), label)
    if _has_offset(model):
        scores = scores - scores[:, others].mean(1, keepdims=True)
    own = _OWN_SHARE * scores[:, label]
    top, outside = scores[:, others].max(1) - own, rows.targets == label
    if min(outside.sum(), (~outside).sum()) < _MIN_ROWS:
        raise InputError(
            f"`out_of_scope` is tuned on held-out rows, and needs at least {_MIN_ROWS} with that "
            f"label and {_MIN_ROWS} with others. There are {outside.sum()} and {(~outside).sum()}."
        )
    right = others[scores[:, others].argmax(1)] == rows.targets
    inside = right if right.sum() >= _MIN_ROWS else ~outside
    levels = np.linspace(top.min(), top.max(), _LEVELS)
    rejected, lost = (
        _share_below(levels, top[one], rows.weights[one]) for one in (outside, inside)
    )
    level = float(levels[np.argmax(rejected - lost)])
    _reject_below(model, level)
    return np.where(np.arange(len(model.labels)) == label, own[:, None] + level, scores)


def copy_rejection(source: Model, model: Model) -> None:
    """Give a model of the same kind the rejection that was tuned for `source`, if it has one."""
    if source.settings.out_of_scope is not None:
        model.settings, label = source.settings, _label_of(source)
        _reject_below(model, float(source.bias[label] - _OWN_SHARE * model.bias[label]))


def _share_below(levels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the share of the scores below each level, smoothed so that a few rows are enough."""
    width = max(float(scores.std()), 1e-6) * len(scores) ** -0.2
    return np.array([np.average(ndtr((one - scores) / width), weights=weights) for one in levels])


def _reject_below(model: Model, level: float) -> None:
    label = _label_of(model)
    if _has_offset(model):
        for values in model.weights, model.bias:
            values -= np.delete(values, label, -1).mean(-1, keepdims=True)
    own = _OWN_SHARE * model.weights[:, label]
    if step := model.weight_step:
        # A pruned model's n-gram weights must stay multiples of its step.
        packed = own[: model.featurizers[0].n_features]
        packed[:] = np.rint(packed / step) * np.float32(step)
    model.weights[:, label], model.bias[label] = own, _OWN_SHARE * model.bias[label] + level
    model.result = replace(model.result, nonzero_weights=int(np.count_nonzero(model.weights)))
    if model.layer is not None:
        model.layer = SparseLinear.from_arrays(model.weights, model.bias, model.layer.bias.device)


def _has_offset(model: Model) -> bool:
    """Naive Bayes adds an amount to all of a row's scores, unless pruning has taken that away."""
    return model.settings.model == "naive_bayes" and model.weight_step is None


def _label_of(model: Model) -> int:
    return model.labels.index(model.settings.out_of_scope, "`out_of_scope`")
