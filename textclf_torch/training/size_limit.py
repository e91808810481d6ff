"""`max_megabytes`: find how many weights a model can keep, by measuring its files."""

import math
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np

from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.model import storage
from textclf_torch.model.model import Model
from textclf_torch.training.pruning import Pruner

# A compressed weight takes over a byte, but some ranked weights are dropped with their terms.
_CANDIDATES_PER_BYTE = 1.5
_FULL_ENOUGH, _TRIES = 0.98, 16
# No threshold takes more characters in JSON than this number.
_LONGEST = 1.2345678901234567e-100
# Room for longer checksums, and for a bias that compresses less well once it is calibrated.
_SPARE_BYTES = 200


class PrunedModel(NamedTuple):
    """A pruned model, and the argument of `Pruner.keeping` that gave it."""

    model: Model
    n_weights: int


def shrink(
    model: Model,
    megabytes: float,
    inputs: Inputs,
    frequencies: np.ndarray | None = None,
    row_weights: np.ndarray | None = None,
) -> PrunedModel | None:
    """Return the largest pruned model within the limit. Raise InputError if there is none.

    None means that the model is small enough already. The last arguments are those of `Pruner`.
    """
    limit = megabytes * 1e6
    if model.weights.nbytes <= limit and _size_once_tuned(model) <= limit:
        return None
    if model.ngram_block is None:
        _refuse(megabytes, _size_once_tuned(model))
    n_candidates = math.ceil(_CANDIDATES_PER_BYTE * limit) + 1
    pruner = Pruner(model, inputs, n_candidates, frequencies, row_weights)
    best = PrunedModel(pruner.keeping(1), 1)
    if (min_bytes := _size_once_tuned(best.model)) > limit:
        _refuse(megabytes, min_bytes)
    too_many, n = len(pruner) + 1, min(len(pruner), max(2, int((limit - min_bytes) / 4)))
    for _ in range(_TRIES):
        if not best.n_weights < n < too_many:
            break
        trial = pruner.keeping(n)
        filled = (_size_once_tuned(trial) - min_bytes) / max(limit - min_bytes, 1)
        if filled > 1:
            too_many = n
        else:
            best = PrunedModel(trial, n)
            if filled >= _FULL_ENOUGH:
                break
        # Size grows about in proportion to the weights. Where that misleads, bisect.
        n = min(len(pruner), int(n * (1 + _FULL_ENOUGH) / 2 / max(filled, 0.01)))
        if not best.n_weights < n < too_many:
            n = (best.n_weights + too_many) // 2
    return best


def _size_once_tuned(model: Model) -> int:
    """Return the most bytes that the model can take when its decision has been tuned."""
    thresholds = np.full(len(model.labels) if model.labels.multilabel else 1, _LONGEST)
    decision = replace(
        model.decision, temperature=_LONGEST, thresholds=thresholds, min_confidence=_LONGEST
    )
    return storage.size(replace(model, decision=decision)) + _SPARE_BYTES + len(model.bias)


def _refuse(megabytes: float, min_bytes: int) -> NoReturn:
    raise InputError(
        f"{format_setting('max_megabytes', megabytes)} cannot be met: the labels, the settings "
        f"and the weights that are never pruned need {math.ceil(min_bytes / 1e3) / 1e3:g} MB, "
        "which leaves no room for any term. Set a limit well above that."
    )
