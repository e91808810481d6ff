"""Runs SGD or Adam with steps whose cost follows the batch's non-zeros, not the vocabulary.

A step reads and writes only the weights of the terms in its batch. The clock is the sum of the
learning rates so far. Each term records the clock at its last visit, and gets the penalty of the
missed steps at its next visit or at the end of the epoch. There is no momentum, which would move
every weight at every step. Adam keeps one second moment per term, the largest over its labels, and
updates it when the term occurs. Such steps are too small to fill a GPU, so they run on the CPU.
"""

import math

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.intrinsics import AHEAD, Array, Tail, add_row, prefetch, row_tail
from textclf_torch._kernels.torch_threads import torch_threads
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import Batch
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import StepResult
from textclf_torch.solvers.optimizers.loss_kernels import loss_and_slopes
from textclf_torch.solvers.optimizers.row_kernels import kernel
from textclf_torch.solvers.optimizers.schedule import BETA2, EPSILON, ScheduledOptimizer
from textclf_torch.solvers.optimizers.simd import exp_negative

# Once the decay falls below this, it is multiplied into the table to keep the numbers in range.
MIN_DECAY = 1e-3


class LazySGDOrAdam(ScheduledOptimizer):
    def __init__(self, model: SparseLinear, objective: Objective, settings: FitSettings) -> None:
        super().__init__(model, objective, settings)
        if self.adam:
            # A row per term and one for the bias: a decayed sum of squares, and a decayed count.
            self.state["moments"] = model.table.new_zeros(model.in_features + 1, 2)

    def advance(self, step: int) -> StepResult:
        objective, table, bias = self.objective, self.model.table, self.model.bias.detach()
        total = table.new_zeros((), dtype=torch.float64)
        last_visit = table.new_zeros(len(table), dtype=torch.float64)
        bias_row = table.new_full((1,), len(table), dtype=torch.int64)
        # SGD's step is linear in the entries, so each entry can update its weights directly.
        direct = not self.adam and objective.scale is None
        update = self._update_in_place if direct else self._update_by_term
        # Without L1, SGD decays all weights equally, so they are tracked as `decay * table`.
        uniform = not self.adam and not objective.penalty.l1
        clock, decay = 0.0, 1.0
        with torch_threads(1):
            for batch, factor in self.updates(step):
                rows, rate = batch.features, self.lr * factor
                terms, rows = (rows.used_columns(), rows) if direct else rows.compacted()
                if not uniform:
                    self._catch_up(terms, last_visit, clock)
                elif decay < MIN_DECAY:
                    table, decay = table.mul_(decay), 1.0
                loss, slopes = update(batch, terms, rows, rate, decay)
                if objective.bias:
                    move = self._move(slopes.sum(0, keepdim=True), bias_row)
                    bias.sub_(move[0], alpha=self.bias_lr * factor)
                total += loss
                clock += rate
                decay *= math.exp(-rate * objective.penalty.l2 * uniform)
        if uniform:
            table.mul_(decay)
        else:
            self._catch_up(torch.arange(len(table), device=table.device), last_visit, clock)
        return self.finish(step, total, None, factor)

    def _update_in_place(
        self, batch: Batch, _terms: Tensor, rows: BlockMatrix, rate: float, decay: float
    ) -> tuple[Tensor | float, Tensor]:
        """Step the weights. Return the batch's loss and slopes, as they were before."""
        table = self.model.table
        scores = self.model.bias.detach().add(rows @ table, alpha=decay)
        loss, slopes = loss_and_slopes(self.objective, scores, batch, self.n_updates)
        rows.add_transposed_product(table, slopes * (-rate / decay))
        return loss, slopes

    def _update_by_term(
        self, batch: Batch, terms: Tensor, rows: BlockMatrix, rate: float, decay: float
    ) -> tuple[Tensor | float, Tensor]:
        """Step a copy of the weights of `terms`, the columns of `rows`, and write it back."""
        table, bias = self.model.table, self.model.bias.detach()
        weights = table.index_select(0, terms)
        scale = None if self.objective.scale is None else self.objective.scale[terms]
        scores = bias.add(rows @ (weights if scale is None else weights * scale), alpha=decay)
        loss, slopes = loss_and_slopes(self.objective, scores, batch, self.n_updates)
        gradient = rows.transposed_product(slopes)
        move = self._move(gradient if scale is None else gradient * scale, terms)
        table.index_copy_(0, terms, weights.sub_(move, alpha=rate / decay))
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

    def _catch_up(self, terms: Tensor, last_visit: Tensor, clock: float) -> None:
        """Apply the penalty of the steps since each term's last visit. A term may repeat."""
        table, penalty = self.model.table, self.objective.penalty
        rates = table.new_ones(0)
        if self.adam:
            rates = self._denominator(self.state["moments"][terms])[:, 0].reciprocal_()
        arrays = (tensor.numpy() for tensor in (table, terms, rates, last_visit))
        apply_penalty(*arrays, clock, penalty.l1, penalty.l2, row_tail(table.shape[1]))


@kernel
def apply_penalty(
    table: Array,
    terms: Array,
    rates: Array,
    last_visit: Array,
    clock: float,
    l1: float,
    l2: float,
    tail: Tail,
) -> None:
    """Penalise `terms` for the time since their last visit, scaled by any `rates`."""
    width = table.shape[1]
    for place, term in enumerate(terms):
        later = terms[min(place + AHEAD, len(terms) - 1)]
        prefetch(last_visit, later)
        prefetch(table, later * width)
        prefetch(table, later * width + width - 1)
        pending = (clock - last_visit[term]) * (rates[place] if len(rates) else 1)
        if pending == 0:
            continue
        last_visit[term], amount = clock, np.float32(pending * l1)
        if l1:
            for label in range(width):
                table[term, label] -= min(max(table[term, label], -amount), amount)
        add_row(table, term, exp_negative(-pending * l2) - np.float32(1), table, term, tail)
