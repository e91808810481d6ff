"""Dual coordinate ascent, the fastest solver for an L2 penalty on one machine's CPU.

An epoch costs about as much as one gradient, needs no pass over the weights, and few epochs are
needed. One-vs-rest labels are solved in groups of up to 16, with one thread for each group, so the
result does not depend on the number of threads. dual_kernels.py has the formulas and the loops.

Because the bias is not penalised, each label's dual variables must sum to zero. The method of
multipliers enforces that constraint: within an epoch the bias is treated as one more feature, and
after the epoch it is moved in proportion to the duals' remaining sum.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.intrinsics import LANES, Array
from textclf_torch._kernels.threads import map_threads
from textclf_torch._kernels.torch_resources import aligned_zeros
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import MemorySource
from textclf_torch.solvers.objective.losses import CrossEntropy, SquaredHinge
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import Optimizer, StepResult, is_small
from textclf_torch.solvers.optimizers.dual_kernels import (
    GAP_LEFT,
    DualProblem,
    one_vs_rest_epoch,
    refine,
    scaled_norms,
    softmax_epoch,
)

# The bias acts as a feature whose square is this fraction of the mean squared row norm.
_BIAS_SHARE = 0.05
# In float32, a score this large gives a probability of 1, and its negative gives about 0.
_CERTAIN = 30.0


def label_groups(n_labels: int, width: int = LANES) -> list[range]:
    """Split the labels into the fewest groups of at most `width`, which are about equally large."""
    n_groups = math.ceil(n_labels / width)
    edges = [n_labels * group // n_groups for group in range(n_groups + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


class DualAscent(Optimizer):
    """Minimises a log loss or a squared hinge loss with an L2 penalty, on rows held in memory."""

    name = "dual coordinate ascent"

    def __init__(
        self, model: SparseLinear, objective: Objective, tolerance: float, seed: int
    ) -> None:
        super().__init__(model, objective)
        assert isinstance(objective.source, MemorySource)
        self.tolerance, self.seed = tolerance, seed
        self.hinge = isinstance(objective.loss, SquaredHinge)
        batch = objective.source.batch
        n_labels = model.out_features
        features = batch.features
        self.softmax = softmax = isinstance(objective.loss, CrossEntropy)
        # `width` is the number of labels in a group, with padding. A softmax is a single group.
        if n_labels == 1:
            self.width = 1
        elif softmax:
            self.width = LANES * math.ceil(n_labels / LANES)
        else:
            self.width = LANES
        self.labels = label_groups(n_labels, self.width)
        n_groups = len(self.labels)

        if softmax:
            targets = torch.from_numpy(aligned_zeros(1, len(features), self.width))
            targets[0].scatter_(1, batch.targets[:, None], 1.0)
        else:
            targets = self._grouped(batch.targets)
        offsets, columns, values = features.sparse.arrays()
        if objective.scale is None:
            factors, norms = targets[:, :0], features.squared_norms
        else:
            factors = self._grouped(objective.scale).square_()
            norms = self._scaled_norms(offsets, columns, values, factors)
        bias_norm = np.float32(_BIAS_SHARE * (float(norms.mean()) or 1.0) * objective.bias)
        costs, row_norms = (
            part[None, :, 0] if softmax else self._by_group(part)
            for part in (batch.weights / objective.penalty.l2, norms)
        )
        no_dense = aligned_zeros(len(features), 0)
        dense = no_dense if features.dense is None else features.dense.numpy()
        self.problems = [
            DualProblem(
                offsets=offsets,
                columns=columns,
                values=values,
                dense=dense,
                first_dense=features.start,
                targets=targets[group].numpy(),
                costs=costs[group].numpy(),
                norms=row_norms[group].numpy(),
                factors=factors[group].numpy(),
                bias_norm=bias_norm,
            )
            for group in range(n_groups)
        ]
        # A very low bias gives the padding of a softmax a probability of zero.
        padding_bias = -1e3 if softmax else 0.0
        self.state = {
            "table": torch.from_numpy(aligned_zeros(n_groups, model.in_features, self.width)),
            "bias": self._grouped(model.bias.detach()[None], padding_bias)[:, 0],
            "duals": torch.from_numpy(aligned_zeros(*targets.shape)),
            "solved": (targets[:, :0] if self.hinge else targets).mul(2 * _CERTAIN).sub_(_CERTAIN),
            "values": targets.new_zeros(n_groups, dtype=torch.float64),
            "done": targets.new_zeros(n_groups, dtype=torch.bool),
        }

    def continue_from(self, earlier: Optimizer) -> None:
        """Warm-start an SVM from the `earlier` fit, which had a stronger L2 penalty.

        The weights are proportional to duals / l2, so we scale the duals by the same ratio as l2 to
        keep the weights unchanged.
        """
        if isinstance(earlier, DualAscent) and self.hinge:
            ratio = self.objective.penalty.l2 / earlier.objective.penalty.l2
            self.state |= {name: earlier.state[name] for name in ("table", "bias", "duals")}
            self.state["duals"] *= ratio

    def advance(self, step: int) -> StepResult:
        groups = np.flatnonzero(~self.state["done"].numpy()).tolist()
        map_threads(lambda group: self._advance_group(group, step), groups)
        return StepResult(float(self.state["values"].sum()), 1.0, bool(self.state["done"].all()))

    def _advance_group(self, group: int, step: int) -> None:
        """Run one epoch for one group of labels, and record whether the group has converged."""
        random = np.random.default_rng([self.seed, step])
        l2 = self.objective.penalty.l2
        problem = self.problems[group]
        names = "table", "bias", "duals", "solved"
        table, bias, duals, solved = (self.state[name][group].numpy() for name in names)
        epoch = _softmax_epoch if self.softmax else _one_vs_rest_epoch
        value, gap = epoch(random.permutation(len(duals)), problem, table, bias, duals, solved)
        dual_sum = np.einsum("i,ij->j" if self.softmax else "ij,ij->j", problem.costs, duals)
        bias += problem.bias_norm * dual_sum
        gap += float(problem.bias_norm * (dual_sum @ dual_sum))
        done = is_small(l2 * gap, l2 * value, self.tolerance)
        # After the first epoch most non-zero duals are about to return to zero, so refining is
        # only worth its time from the second epoch on.
        if self.hinge and step > 0 and not done:
            n_labels = len(self.labels[group])
            goal = self.tolerance * value / (2 * n_labels)
            refine(int(random.integers(2**32)), goal, problem, table, bias, duals, n_labels)
            # Another epoch would change little, so stop if approximate scores are enough.
            done = self.approximate and is_small(l2 * gap * GAP_LEFT, l2 * value, self.tolerance)
        self.state["values"][group] = l2 * value
        self.state["done"][group] = done

    def update_model(self) -> None:
        table, bias = self.model.table, self.model.bias.detach()
        for group, labels in enumerate(self.labels):
            table[:, labels.start : labels.stop] = self.state["table"][group, :, : len(labels)]
            bias[labels.start : labels.stop] = self.state["bias"][group, : len(labels)]
        if self.objective.scale is not None:
            table.div_(self.objective.scale).nan_to_num_(0, 0, 0)

    def _scaled_norms(
        self, offsets: Array, columns: Array, values: Array, factors: Tensor
    ) -> Tensor:
        """Return each row's squared norm under each label's NBSVM scales, shape (rows, labels)."""

        def of_group(group: int) -> np.ndarray:
            norms = aligned_zeros(len(offsets) - 1, self.width)
            arrays = factors[group].numpy(), norms
            if self.width == 1:
                arrays = arrays[0].ravel(), norms.ravel()
            scaled_norms(offsets, columns, values, *arrays)
            return norms[:, : len(self.labels[group])]

        return torch.from_numpy(np.hstack(map_threads(of_group, range(len(self.labels)))))

    def _by_group(self, columns: Tensor) -> list[Tensor]:
        """Return the groups of `_grouped`, for an (n, labels) tensor or one column for all labels.

        With one column, groups of equal size share a tensor, which then stays in the CPU's cache.
        """
        if columns.shape[1] > 1:
            return list(self._grouped(columns))
        by_size = {}
        for size in set(map(len, self.labels)):
            by_size[size] = torch.from_numpy(aligned_zeros(len(columns), self.width))
            by_size[size][:, :size] = columns
        return [by_size[len(labels)] for labels in self.labels]

    def _grouped(self, columns: Tensor, fill: float = 0.0) -> Tensor:
        """Split an (n, labels) tensor into (groups, n, width), padding each group with `fill`."""
        grouped = torch.from_numpy(aligned_zeros(len(self.labels), len(columns), self.width))
        for group, labels in zip(grouped, self.labels, strict=True):
            group[:, : len(labels)] = columns[:, labels.start : labels.stop]
            if fill:
                group[:, len(labels) :] = fill
        return grouped


def _one_vs_rest_epoch(
    order: Array, problem: DualProblem, table: Array, bias: Array, duals: Array, solved: Array
) -> tuple[float, float]:
    """Call `one_vs_rest_epoch`, first flattening the arrays to 1-D if there is only one label."""
    state = [table, bias[None], duals, solved]
    if len(bias) == 1:
        names = "targets", "costs", "norms", "factors"
        problem = problem._replace(**{name: getattr(problem, name).ravel() for name in names})
        state = [array.ravel() for array in state]
    return one_vs_rest_epoch(order, problem, *state)


def _softmax_epoch(
    order: Array, problem: DualProblem, table: Array, bias: Array, duals: Array, solved: Array
) -> tuple[float, float]:
    """Call `softmax_epoch`, first reshaping each row's labels into SIMD vectors of 16."""
    n_parts = len(bias) // LANES
    shape = len(duals), n_parts, LANES
    targets, duals, solved = (array.reshape(shape) for array in (problem.targets, duals, solved))
    problem = problem._replace(targets=targets)
    work = aligned_zeros(3, n_parts, LANES)
    return softmax_epoch(order, problem, table, bias[None], duals, solved, work)
