"""Keep the n-gram weights that move the training rows' scores most, rounded to int8.

The importance of a weight w, for a term with values x, is w^2 * sum(x^2): the squared change in
the scores if it is dropped. A category of a categorical column is kept or dropped with all its
weights, and enters the same ranking by its importance per byte. The weights of an encoder and of
numeric columns are never pruned.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch.features.base import Inputs
from textclf_torch.features.ngrams.featurizer import NgramFeaturizer
from textclf_torch.model.model import Model
from textclf_torch.model.packing import LEVELS

# A term's name and IDF take about as many bytes as this many weights.
_TERM_COST = 4
# The same cost for a category: the first number for each output, and the second for its name.
_CATEGORY_COST, _NAME_COST = 2, 8
_PIECE = 1 << 22


class Pruner:
    """Ranks up to `max_weights` of a model's weights by their importance on `inputs`.

    A stream keeps no rows, so its document `frequencies` set the ranking and `inputs` is a sample.
    """

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        max_weights: int,
        frequencies: np.ndarray | None = None,
        row_weights: np.ndarray | None = None,
    ) -> None:
        self.row_weights = row_weights if row_weights is not None and np.ptp(row_weights) else None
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
        self.model, self.ngrams = model, NgramFeaturizer(settings, ngrams.terms, ngrams.idf)
        matrix = self.ngrams.term_matrix(inputs)
        self.inputs, self.mean_scores = inputs, self._column_means(matrix) @ weights
        matrix.data **= 2
        energy = self._column_means(matrix) if frequencies is None else frequencies * ngrams.idf**2
        cells, importance = _most_important(weights, energy.astype(np.float32), max_weights)
        self.terms, self.outputs = np.divmod(cells, weights.shape[1])
        self.values, self.importance = weights[self.terms, self.outputs], importance
        # The categories, the most important first, and their positions in the combined ranking.
        self.categories = self.category_places = np.zeros(0, np.int64)
        if columns := model.column_block:
            block, first = columns.transform(inputs), 2 * len(columns.numeric)
            self.column_means = self._column_means(block)
            effects = np.square(self.other_weights[-1]).sum(1) * self._column_means(block.power(2))
            worth = effects[first:] / (_CATEGORY_COST * len(self.bias) + _NAME_COST)
            order = np.argsort(-worth, kind="stable")
            before = np.searchsorted(-importance, -worth[order]).clip(1)
            self.categories, self.category_places = first + order, before + np.arange(len(order))

    def __len__(self) -> int:
        return len(self.values) + len(self.categories)

    def keeping(self, n: int) -> Model:
        """Return a model with the top n of the ranking, minus any term not worth its own bytes."""
        n_categories = int(np.searchsorted(self.category_places, n))
        n = min(n - n_categories, len(self.values))
        terms, cutoff = self.terms[:n], self.importance[n] if n < len(self.values) else 0.0
        gains = np.bincount(terms, self.importance[:n] - cutoff, self.ngrams.n_features)
        keep = gains > _TERM_COST * cutoff
        keep[terms[0]] = True
        kept = np.flatnonzero(keep[terms])
        terms, outputs = terms[kept], self.outputs[kept]
        step = np.float32(np.abs(self.values[kept]).max() / LEVELS) or np.float32(1)
        values = np.rint(self.values[kept] / step).astype(np.int8) * step
        weights = np.zeros((np.count_nonzero(keep), len(self.bias)), np.float32)
        weights[keep.cumsum()[terms] - 1, outputs] = values
        full = self.ngrams
        ngrams = replace(full, terms=full.terms.subset(keep), idf=full.idf[keep])
        # The bias makes up for the change in the average row's scores.
        lost = self.mean_scores - self._column_means(ngrams.term_matrix(self.inputs)) @ weights
        others, unpruned = self.model.featurizers[1:], list(self.other_weights)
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
    weights: np.ndarray, energy: np.ndarray, max_weights: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `max_weights` positions in weights.ravel(), best first, and their importance."""
    cells, importance, floor = np.zeros(0, np.int64), np.zeros(0, np.float32), 0.0
    width = weights.shape[1]
    rows = max(1, _PIECE // width)
    # Work in pieces, so that there is never a second array as large as the weights.
    for start in range(0, len(weights), rows):
        piece = (weights[start : start + rows] ** 2 * energy[start : start + rows, None]).ravel()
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
