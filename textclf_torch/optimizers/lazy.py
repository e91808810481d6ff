"""SGD and Adam whose step costs what the batch's non-zeros cost, whatever the vocabulary.

A step reads and writes only the rows of the terms in its batch. A row remembers the sum of the
learning rates at its last visit, and pays the penalty of the steps since then at its next visit
or at the end of the epoch. There is no momentum, which would move every row at every step, and
Adam keeps one second moment a term, the largest of its labels', updated when the term occurs.
"""

import torch
from torch import Tensor

from textclf_torch.models.linear import SparseLinear
from textclf_torch.objective.objective import Objective
from textclf_torch.objective.penalty import soft_threshold
from textclf_torch.optimizers.base import Step
from textclf_torch.optimizers.schedule import Scheduled
from textclf_torch.settings import Settings

_BETA2, _EPSILON = 0.999, 1e-8


class Lazy(Scheduled):
    def __init__(self, model: SparseLinear, objective: Objective, settings: Settings) -> None:
        super().__init__(model, objective, settings)
        if self.adam:
            # Per term, and last for the bias: the second moment and the total weight in its mean.
            self.state["moments"] = model.table.new_zeros(model.in_features + 1, 2)

    def advance(self, step: int) -> Step:
        objective, table, bias = self.objective, self.model.table, self.model.bias.detach()
        total = table.new_zeros((), dtype=torch.float64)
        paid_until = table.new_zeros(len(table), 1, dtype=torch.float64)
        last = table.new_full((1,), len(table), dtype=torch.int64)
        clock = 0.0
        for batch, factor in self.updates(step):
            terms, rows = batch.features.compacted()
            weights = table.index_select(0, terms)
            weights = self._penalised(weights, clock - paid_until[terms], terms)
            scale = None if objective.scale is None else objective.scale[terms]
            scores = (rows @ (weights if scale is None else weights * scale)).add_(bias)
            total += objective.batch_loss(scores, batch)
            slopes = objective.loss.slopes(scores, batch.targets)
            slopes *= batch.weights * self.n_updates
            gradient = rows.transposed_product(slopes)
            if scale is not None:
                gradient *= scale
            weights.sub_(self._move(gradient, terms), alpha=self.lr * factor)
            if objective.bias:
                move = self._move(slopes.sum(0, keepdim=True), last)
                bias.sub_(move[0], alpha=self.bias_lr * factor)
            table.index_copy_(0, terms, weights)
            paid_until.index_fill_(0, terms, clock)
            clock += self.lr * factor
        table.copy_(self._penalised(table, clock - paid_until, slice(-1)))
        return self.finish(step, total, gradient.norm(), factor)

    def _move(self, gradient: Tensor, terms: Tensor) -> Tensor:
        if not self.adam:
            return gradient
        moments = self.state["moments"][terms] * _BETA2
        moments[:, 0] += gradient.abs().amax(1).square()
        moments[:, 1] += 1
        self.state["moments"][terms] = moments
        return gradient / self._denominator(moments)

    def _denominator(self, moments: Tensor) -> Tensor:
        return (moments[:, :1] / moments[:, 1:].clamp(min=1)).sqrt_().add_(_EPSILON)

    def _penalised(self, weights: Tensor, owed: Tensor, terms: Tensor | slice) -> Tensor:
        """Apply the penalty of steps whose learning rates sum to `owed`, (terms, 1)."""
        penalty, owed = self.objective.penalty, owed.float()
        if self.adam:
            owed /= self._denominator(self.state["moments"][terms])
        if penalty.l1:
            weights = soft_threshold(weights, owed * penalty.l1)
        return weights.mul_(torch.exp(-penalty.l2 * owed)) if penalty.l2 else weights
