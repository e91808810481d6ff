"""Shrink a model to `max_megabytes`, by dropping unimportant n-gram weights and rounding the rest.

`Pruner` ranks the weights, and `shrink` searches for how many of them fit in the limit. The kept
weights are quantized to int8.

The importance of a weight w, for a term with feature values x, is w^2 * sum(x^2): the squared
change in the training rows' scores if the weight is dropped. Each value of a categorical column is
one entry in the same ranking, placed by its weights' total importance per byte, so its weights are
kept or dropped together. The weights of an encoder and of numeric columns are never pruned.
"""

import math
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.ngrams.featurizer import NgramFeaturizer
from textclf_torch.model import storage
from textclf_torch.model.model import Model
from textclf_torch.model.packing import LEVELS

# A compressed weight takes over a byte, but some ranked weights are dropped with their terms.
_CANDIDATES_PER_BYTE = 1.5
# The search for the number of weights stops at this share of the limit, or after this many tries.
_FULL_ENOUGH = 0.98
_TRIES = 16
# No threshold takes more characters in JSON than this number.
_LONGEST = 1.2345678901234567e-100
# Room for longer checksums, and for a bias that compresses less well once it is calibrated.
_SPARE_BYTES = 200
# A term's name and IDF take about as many bytes as this many weights.
_TERM_COST = 4
# In the same unit, a category costs this much for each output, plus this much for its name.
_CATEGORY_COST = 2
_NAME_COST = 8
# Weights are ranked in pieces of this many, so that no second array is as large as the model.
_PIECE = 1 << 22


class PrunedModel(NamedTuple):
    """A pruned model, and the `n` for which `Pruner.keeping(n)` returned it."""

    model: Model
    n_weights: int


def shrink(
    model: Model,
    megabytes: float,
    inputs: Inputs,
    frequencies: np.ndarray | None = None,
    row_weights: np.ndarray | None = None,
) -> PrunedModel | None:
    """Return the largest pruned model whose saved files fit in `megabytes`.

    The result is None if the model is small enough already. InputError is raised if even a model
    with one term is too large. `inputs`, `frequencies` and `row_weights` are passed to `Pruner`.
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
    too_many = len(pruner) + 1
    n = min(len(pruner), max(2, int((limit - min_bytes) / 4)))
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
    """Return an upper bound on the model's saved bytes, with room for tuned thresholds."""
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


class Pruner:
    """Ranks a model's n-gram weights by importance, and builds models that keep only the top ones.

    Importance is measured on `inputs`, which are normally the training rows. The ranking ends after
    the `max_weights` most important weights. A stream keeps no training rows, so it passes its
    terms' document `frequencies` for the ranking, and its validation rows as `inputs`.
    """

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        max_weights: int,
        frequencies: np.ndarray | None = None,
        row_weights: np.ndarray | None = None,
    ) -> None:
        weights_differ = row_weights is not None and np.ptp(row_weights) > 0
        self.row_weights = row_weights if weights_differ else None
        assert model.ngram_block
        ngrams = model.ngram_block
        weights, *self.other_weights = model.weights_by_block()
        # LSA and PCA are linear, so they fold into the terms' weights.
        self.bias = model.bias + (ngrams.reduction.offset @ weights if ngrams.reduction else 0)
        weights = ngrams.term_weights(weights)
        if model.decision.link == "softmax":
            # Only differences between labels count, so each term's median weight can become zero.
            weights = weights - np.median(weights, axis=1, keepdims=True)
        settings = replace(ngrams.settings, reduce=None, n_components=None)
        self.model = model
        self.ngrams = NgramFeaturizer(settings, ngrams.terms, ngrams.idf)
        matrix = self.ngrams.term_matrix(inputs)
        self.inputs = inputs
        self.mean_scores = self._column_means(matrix) @ weights
        matrix.data **= 2
        mean_squares = (
            self._column_means(matrix) if frequencies is None else frequencies * ngrams.idf**2
        )
        cells, importance = _most_important(weights, mean_squares.astype(np.float32), max_weights)
        self.terms, self.outputs = np.divmod(cells, weights.shape[1])
        self.values = weights[self.terms, self.outputs]
        self.importance = importance
        # The categories, the most important first, and their positions in the combined ranking.
        self.categories = self.category_places = np.zeros(0, np.int64)
        if columns := model.column_block:
            block = columns.transform(inputs)
            # Each numeric column has two features, which come before the categories.
            first = 2 * len(columns.numeric)
            self.column_means = self._column_means(block)
            effects = np.square(self.other_weights[-1]).sum(1) * self._column_means(block.power(2))
            worth = effects[first:] / (_CATEGORY_COST * len(self.bias) + _NAME_COST)
            order = np.argsort(-worth, kind="stable")
            before = np.searchsorted(-importance, -worth[order]).clip(1)
            self.categories = first + order
            self.category_places = before + np.arange(len(order))

    def __len__(self) -> int:
        return len(self.values) + len(self.categories)

    def keeping(self, n: int) -> Model:
        """Return a copy of the model with only the top n entries of the ranking.

        Storing a term's name and IDF takes as much space as `_TERM_COST` weights. So with c the
        importance of the best dropped weight, a term is kept only if the sum of (importance - c)
        over its kept weights exceeds `_TERM_COST` * c. The bias is adjusted so that the mean
        scores on `inputs` stay the same.
        """
        n_categories = int(np.searchsorted(self.category_places, n))
        n = min(n - n_categories, len(self.values))
        terms = self.terms[:n]
        cutoff = self.importance[n] if n < len(self.values) else 0.0
        gains = np.bincount(terms, self.importance[:n] - cutoff, self.ngrams.n_features)
        keep = gains > _TERM_COST * cutoff
        keep[terms[0]] = True
        kept = np.flatnonzero(keep[terms])
        terms = terms[kept]
        outputs = self.outputs[kept]
        step = np.float32(np.abs(self.values[kept]).max() / LEVELS) or np.float32(1)
        values = np.rint(self.values[kept] / step).astype(np.int8) * step
        weights = np.zeros((np.count_nonzero(keep), len(self.bias)), np.float32)
        weights[keep.cumsum()[terms] - 1, outputs] = values
        full = self.ngrams
        ngrams = replace(full, terms=full.terms.subset(keep), idf=full.idf[keep])
        # The bias makes up for the change in the average row's scores.
        lost = self.mean_scores - self._column_means(ngrams.term_matrix(self.inputs)) @ weights
        others = self.model.featurizers[1:]
        unpruned = list(self.other_weights)
        if len(dropped := self.categories[n_categories:]):
            lost = lost + self.column_means[dropped] @ unpruned[-1][dropped]
            assert self.model.column_block
            others[-1] = self.model.column_block.without(dropped)
            unpruned[-1] = np.delete(unpruned[-1], dropped, 0)
        nonzero = sum(int(np.count_nonzero(part)) for part in (values, *unpruned))
        return replace(
            self.model,
            featurizers=[ngrams, *others],
            weights=np.vstack([weights, *unpruned]) if unpruned else weights,
            bias=(self.bias + lost).astype(np.float32),
            result=replace(self.model.result, nonzero_weights=nonzero),
            details=replace(self.model.details),
            layer=None,
            weight_step=float(step),
        )

    def _column_means(self, matrix: csr_matrix) -> np.ndarray:
        if self.row_weights is not None:
            return (self.row_weights @ matrix / self.row_weights.sum()).astype(np.float32)
        sums = np.bincount(matrix.indices, matrix.data, matrix.shape[1])
        return (sums / matrix.shape[0]).astype(np.float32)


def _most_important(
    weights: np.ndarray, mean_squares: np.ndarray, max_weights: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of the `max_weights` most important weights, and their importance.

    `weights` is (terms, outputs), and `mean_squares` has each term's mean squared feature value.
    The most important weight comes first.
    """
    cells = np.zeros(0, np.int64)
    importance = np.zeros(0, np.float32)
    floor = 0.0
    width = weights.shape[1]
    rows = max(1, _PIECE // width)
    for start in range(0, len(weights), rows):
        piece = (
            weights[start : start + rows] ** 2 * mean_squares[start : start + rows, None]
        ).ravel()
        above = np.flatnonzero(piece > floor)
        cells = np.concatenate([cells, above + start * width])
        importance = np.concatenate([importance, piece[above]])
        if len(cells) > max_weights:
            best = np.argpartition(importance, -max_weights)[-max_weights:]
            cells, importance = cells[best], importance[best]
            floor = importance.min()
    if not len(cells):
        return np.zeros(1, np.int64), np.zeros(1, np.float32)
    order = np.argsort(-importance)
    return cells[order], importance[order]
