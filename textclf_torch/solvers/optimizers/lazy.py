"""SGD and Adam whose step costs what the batch's non-zeros cost, whatever the vocabulary.

A step reads and writes only the rows of the terms in its batch. A row remembers the sum of the
learning rates at its last visit, and pays the penalty of the steps since then at its next visit
or at the end of the epoch. There is no momentum, which would move every row at every step, and
Adam keeps one second moment a term, the largest of its labels', updated when the term occurs.
Such a step is too small to fill a GPU, so it runs on the CPU alone.
"""

import math

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.intrinsics import AHEAD, add_row, prefetch, row_tail
from textclf_torch._kernels.torch_threads import torch_threads
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import Batch
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import Step
from textclf_torch.solvers.optimizers.loss_kernels import loss_and_slopes
from textclf_torch.solvers.optimizers.row_kernels import Array, kernel
from textclf_torch.solvers.optimizers.schedule import BETA2, EPSILON, Scheduled
from textclf_torch.solvers.optimizers.simd import exp_negative

# Past this shrinking, the table is brought up to date, so that its numbers stay in range.
LEAST_SHARE = 1e-3


class Lazy(Scheduled):
    def __init__(self, model: SparseLinear, objective: Objective, settings: FitSettings) -> None:
        super().__init__(model, objective, settings)
        if self.adam:
            # Per term, and last for the bias: the second moment and the total weight in its mean.
            self.state["moments"] = model.table.new_zeros(model.in_features + 1, 2)

    def advance(self, step: int) -> Step:
        objective, table, bias = self.objective, self.model.table, self.model.bias.detach()
        total = table.new_zeros((), dtype=torch.float64)
        paid_until = table.new_zeros(len(table), dtype=torch.float64)
        last = table.new_full((1,), len(table), dtype=torch.int64)
        # SGD's step is linear in the entries, so each goes straight to its weights.
        direct = not self.adam and objective.scale is None
        update = self._update_in_place if direct else self._update_by_term
        # Under SGD, L2 shrinks all weights alike: they are `share` of the table, and owe nothing.
        alike = not self.adam and not objective.penalty.l1
        clock, share = 0.0, 1.0
        with torch_threads(1):
            for batch, factor in self.updates(step):
                rows, rate = batch.features, self.lr * factor
                terms, rows = (rows.used_columns(), rows) if direct else rows.compacted()
                if not alike:
                    self._catch_up(terms, paid_until, clock)
                elif share < LEAST_SHARE:
                    table, share = table.mul_(share), 1.0
                loss, slopes = update(batch, terms, rows, rate, share)
                if objective.bias:
                    move = self._move(slopes.sum(0, keepdim=True), last)
                    bias.sub_(move[0], alpha=self.bias_lr * factor)
                total += loss
                clock += rate
                share *= math.exp(-rate * objective.penalty.l2 * alike)
        if alike:
            table.mul_(share)
        else:
            self._catch_up(torch.arange(len(table), device=table.device), paid_until, clock)
        return self.finish(step, total, None, factor)

    def _update_in_place(
        self, batch: Batch, _terms: Tensor, rows: BlockMatrix, rate: float, share: float
    ) -> tuple[Tensor | float, Tensor]:
        """Step the weights. Return the batch's loss and slopes, as they were before."""
        table = self.model.table
        scores = self.model.bias.detach().add(rows @ table, alpha=share)
        loss, slopes = loss_and_slopes(self.objective, scores, batch, self.n_updates)
        rows.add_transposed_product(table, slopes * (-rate / share))
        return loss, slopes

    def _update_by_term(
        self, batch: Batch, terms: Tensor, rows: BlockMatrix, rate: float, share: float
    ) -> tuple[Tensor | float, Tensor]:
        """The same on a copy of the weights of `terms`, which are the columns of `rows`."""
        table, bias = self.model.table, self.model.bias.detach()
        weights = table.index_select(0, terms)
        scale = None if self.objective.scale is None else self.objective.scale[terms]
        scores = bias.add(rows @ (weights if scale is None else weights * scale), alpha=share)
        loss, slopes = loss_and_slopes(self.objective, scores, batch, self.n_updates)
        gradient = rows.transposed_product(slopes)
        move = self._move(gradient if scale is None else gradient * scale, terms)
        table.index_copy_(0, terms, weights.sub_(move, alpha=rate / share))
        return loss, slopes

    def _move(self, gradient: Tensor, terms: Tensor) -> Tensor:
        if not self.adam:
            return gradient
        moments = self.state["moments"][terms] * BETA2
        moments[:, 0] += gradient.abs().amax(1).square()
        moments[:, 1] += 1
        self.state["moments"][terms] = moments
        return gradient / self._denominator(moments)

    def _denominator(self, moments: Tensor) -> Tensor:
        return (moments[:, :1] / moments[:, 1:].clamp(min=1)).sqrt_().add_(EPSILON)

    def _catch_up(self, terms: Tensor, paid_until: Tensor, clock: float) -> None:
        """Make the terms pay the penalty of the steps since their last visit. A term may repeat."""
        table, penalty = self.model.table, self.objective.penalty
        rates = table.new_ones(0)
        if self.adam:
            rates = self._denominator(self.state["moments"][terms])[:, 0].reciprocal_()
        arrays = (tensor.numpy() for tensor in (table, terms, rates, paid_until))
        pay_penalty(*arrays, clock, penalty.l1, penalty.l2, row_tail(table.shape[1]))


@kernel
def pay_penalty(
    table: Array,
    terms: Array,
    rates: Array,
    paid_until: Array,
    clock: float,
    l1: float,
    l2: float,
    tail: tuple[int, ...],
) -> None:
    """Penalise the rows `terms` for the time up to `clock`, times `rates` unless that is empty."""
    width = table.shape[1]
    for place, term in enumerate(terms):
        later = terms[min(place + AHEAD, len(terms) - 1)]
        prefetch(paid_until, later)
        prefetch(table, later * width)
        prefetch(table, later * width + width - 1)
        owed = (clock - paid_until[term]) * (rates[place] if len(rates) else 1)
        if owed == 0:
            continue
        paid_until[term], amount = clock, np.float32(owed * l1)
        if l1:
            for label in range(width):
                table[term, label] -= min(max(table[term, label], -amount), amount)
        add_row(table, term, exp_negative(-owed * l2) - np.float32(1), table, term, tail)
