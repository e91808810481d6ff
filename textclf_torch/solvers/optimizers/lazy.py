"""Lazy SGD and Adam, where a step's cost depends on the batch's size and not the vocabulary's.

A step reads and writes only the weights of the terms (feature columns) in its batch. The penalty on
the other terms is put off. We keep a `clock`, which is the sum of the learning rates so far, and
record its value whenever a term is updated. The penalty that a term has missed is applied when the
term next occurs, or at the end of the epoch.

There is no momentum, because it would move every weight at every step. Adam keeps one second
moment for each term (the largest over the labels), and updates it only when the term occurs.
These steps are too small to keep a GPU busy, so they always run on the CPU.
"""

import math

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.intrinsics import AHEAD, Array, Tail, add_row, prefetch, row_tail
from textclf_torch._kernels.products import gather_rows
from textclf_torch._kernels.sparse import scatter_rows
from textclf_torch._kernels.torch_resources import torch_threads
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import Batch
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import StepResult
from textclf_torch.solvers.optimizers.minibatch import (
    BETA2,
    EPSILON,
    ScheduledOptimizer,
    has_kernel,
    loss_and_slopes,
    sigmoid_slopes,
    softmax_slopes,
)
from textclf_torch.solvers.optimizers.simd import exp_negative, kernel

# SGD stores the weights as `decay * table`, so that L2 decay changes only one number. Once `decay`
# falls below this, it is multiplied into the table, to keep the table's values in range.
_MIN_DECAY = 1e-3


class LazySGDOrAdam(ScheduledOptimizer):
    """Lazy SGD or Adam for any loss and penalty, with the loop over batches in Python."""

    def __init__(self, model: SparseLinear, objective: Objective, settings: FitSettings) -> None:
        super().__init__(model, objective, settings)
        if self.adam:
            # Each term, and then the bias, has a decayed sum of squared gradients and a decayed
            # count of its updates. Their ratio is Adam's second moment.
            self.state["moments"] = model.table.new_zeros(model.in_features + 1, 2)

    def advance(self, step: int) -> StepResult:
        objective, table, bias = self.objective, self.model.table, self.model.bias.detach()
        total = table.new_zeros((), dtype=torch.float64)
        last_visit = table.new_zeros(len(table), dtype=torch.float64)
        bias_row = table.new_full((1,), len(table), dtype=torch.int64)
        # SGD's step is linear in the features, so it can be added straight to the weight table.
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
                elif decay < _MIN_DECAY:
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
        """Take an SGD step directly on the weight table. The true weights are `decay * table`.

        Return the batch's loss and its gradient with respect to the scores, from before the step.
        """
        table = self.model.table
        scores = self.model.bias.detach().add(rows @ table, alpha=decay)
        loss, slopes = loss_and_slopes(self.objective, scores, batch, self.n_updates)
        rows.add_transposed_product(table, slopes * (-rate / decay))
        return loss, slopes

    def _update_by_term(
        self, batch: Batch, terms: Tensor, rows: BlockMatrix, rate: float, decay: float
    ) -> tuple[Tensor | float, Tensor]:
        """Copy out the weights of the batch's `terms`, take a step on them, and write them back.

        `rows` has one column for each of `terms`. Return the same values as `_update_in_place`.
        """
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
        """Return the direction of the step for `terms`. Adam also updates their moments here."""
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
        """Apply the penalty that `terms` have missed since their last update. Terms may repeat."""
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
    """Apply the postponed L1 and L2 penalties to the weights of `terms`, in place.

    A term owes the penalty for a total learning rate of `clock - last_visit[term]`. With Adam,
    that is multiplied by the term's entry in `rates`. With SGD, `rates` is empty.
    """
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


class CompiledLazySGD(ScheduledOptimizer):
    """Lazy SGD with the loop over batches compiled by numba.

    It takes the same steps as `LazySGDOrAdam`, which spends most of a small step in Python.
    """

    @staticmethod
    def supports(objective: Objective) -> bool:
        """Return whether this is a log loss on sparse features, with no L1 or NBSVM scaling."""
        batch = next(objective.source.chunks())
        plain = objective.scale is None and not objective.penalty.l1
        return plain and batch.features.dense is None and has_kernel(objective, batch)

    def advance(self, step: int) -> StepResult:
        objective, table = self.objective, self.model.table
        bias = self.model.bias.detach().numpy()
        total, decay = 0.0, 1.0
        for chunk, factors in self.chunks(step):
            offsets, columns, values = chunk.features.sparse.arrays()
            targets = chunk.targets.contiguous().numpy()
            loss, decay = _steps(
                offsets,
                columns,
                values,
                targets,
                weights=chunk.weights.contiguous().numpy(),
                table=table.numpy(),
                bias=bias,
                rates=np.outer(factors, [self.lr, self.bias_lr * objective.bias]),
                l2=objective.penalty.l2,
                n_updates=self.n_updates,
                decay=decay,
                work=np.empty((len(targets) // len(factors) + 1, table.shape[1]), np.float32),
                tail=row_tail(table.shape[1]),
            )
            total += loss
        table.mul_(decay)
        return self.finish(step, table.new_tensor(total, dtype=torch.float64), None, factors[-1])


@kernel
def _steps(
    offsets: Array,
    columns: Array,
    values: Array,
    targets: Array,
    weights: Array,
    table: Array,
    bias: Array,
    rates: Array,
    l2: float,
    n_updates: int,
    decay: float,
    work: Array,
    tail: Tail,
) -> tuple[float, float]:
    """Split a chunk of CSR rows into minibatches, and take an SGD step on each, in place.

    `rates` has a row for each minibatch, with the learning rates of the weights and of the bias.
    `weights` are the rows' sample weights, and the model's weights are `decay * table`. `n_updates`
    is the number of minibatches in an epoch. Return the sum of the batches' losses, and the new
    decay.
    """
    n_rows, n_steps, total = len(targets), len(rates), 0.0
    factor = np.float32(n_updates)
    for step in range(n_steps):
        start, stop = step * n_rows // n_steps, (step + 1) * n_rows // n_steps
        batch_offsets, scores = offsets[start : stop + 1], work[: stop - start]
        if decay < _MIN_DECAY:
            _scale(table, decay)
            decay = 1.0
        scores[:] = 0
        gather_rows(batch_offsets, columns, values, table, scores, tail)
        for i in range(len(scores)):
            for j in range(len(bias)):
                scores[i, j] = np.float32(decay) * scores[i, j] + bias[j]
        if targets.ndim == 1:
            total += softmax_slopes(scores, targets[start:stop], weights[start:stop], factor)
        else:
            total += sigmoid_slopes(scores, targets[start:stop], weights[start:stop], factor)
        for i in range(len(scores)):
            for j in range(len(bias)):
                bias[j] -= np.float32(rates[step, 1]) * scores[i, j]
        _scale(scores, -rates[step, 0] / decay)
        scatter_rows(batch_offsets, columns, values, scores, table, tail)
        decay *= np.exp(-rates[step, 0] * l2)
    return total, decay


@kernel
def _scale(array: Array, factor: float) -> None:
    for i in range(len(array)):
        for j in range(array.shape[1]):
            array[i, j] *= np.float32(factor)
