"""Runs dual coordinate ascent, the fastest solver for an L2 penalty on one machine's CPU.

An epoch costs one product and one gradient, with no pass over the weights, and few are needed.
One-vs-rest labels are solved in groups of up to 16, one thread per group, so the result does not
depend on the number of threads. For the hinge loss, hinge_shrinking.py runs between epochs.

Because the bias is not penalised, each label's duals must sum to zero. The method of multipliers
enforces that: within an epoch the bias is one more feature, and after the epoch the bias moves in
proportion to the remaining sum.
"""

import math

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.intrinsics import LANES, Array
from textclf_torch._kernels.memory import aligned_zeros
from textclf_torch._kernels.threads import map_threads
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import MemorySource
from textclf_torch.solvers.objective.losses import CrossEntropy, SquaredHinge
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import Optimizer, StepResult, is_small
from textclf_torch.solvers.optimizers.dual_kernels import one_vs_rest_epoch, softmax_epoch
from textclf_torch.solvers.optimizers.hinge_shrinking import GAP_LEFT, refine
from textclf_torch.solvers.optimizers.row_kernels import DualProblem

# The bias acts as a feature whose square is this fraction of the mean squared row norm.
_BIAS_SHARE = 0.05
# A score that makes a class certain, or impossible, in float32.
_CERTAIN = 30.0


class DualAscent(Optimizer):
    name = "dual coordinate ascent"

    def __init__(
        self, model: SparseLinear, objective: Objective, tolerance: float, seed: int
    ) -> None:
        super().__init__(model, objective)
        assert isinstance(objective.source, MemorySource)
        self.tolerance, self.seed = tolerance, seed
        self.hinge = isinstance(objective.loss, SquaredHinge)
        batch, k = objective.source.batch, model.out_features
        features = batch.features
        self.softmax = softmax = isinstance(objective.loss, CrossEntropy)
        self.width = 1 if k == 1 else LANES * math.ceil(k / LANES) if softmax else LANES
        n_groups = math.ceil(k / self.width)
        self.labels = [range(k * i // n_groups, k * (i + 1) // n_groups) for i in range(n_groups)]

        if softmax:
            targets = torch.from_numpy(aligned_zeros(1, len(features), self.width))
            targets[0].scatter_(1, batch.targets[:, None], 1.0)
        else:
            targets = self._grouped(batch.targets)
        if objective.scale is None:
            factors, norms = targets[:, :0], features.squared_norms
        else:
            squares = objective.scale.square()
            factors, norms = self._grouped(squares), features.squared() @ squares
        bias_norm = np.float32(_BIAS_SHARE * (float(norms.mean()) or 1.0) * objective.bias)
        costs, norms = (
            part[None, :, 0] if softmax else self._grouped(part.expand(-1, k))
            for part in (batch.weights / objective.penalty.l2, norms)
        )
        no_dense = aligned_zeros(len(features), 0)
        dense = no_dense if features.dense is None else features.dense.numpy()
        rows = *features.sparse.arrays(), dense, features.start
        by_group = (part.numpy() for part in (targets, costs, norms, factors))
        groups = zip(*by_group, strict=True)
        self.problems = [DualProblem._make([*rows, *group, bias_norm]) for group in groups]
        self.state = {
            "table": torch.from_numpy(aligned_zeros(n_groups, model.in_features, self.width)),
            "bias": self._grouped(model.bias.detach()[None], -1e3 * softmax)[:, 0],
            "duals": torch.from_numpy(aligned_zeros(*targets.shape)),
            "solved": (targets[:, :0] if self.hinge else targets).mul(2 * _CERTAIN).sub_(_CERTAIN),
            "values": targets.new_zeros(n_groups, dtype=torch.float64),
            "done": targets.new_zeros(n_groups, dtype=torch.bool),
        }

    def continue_from(self, earlier: Optimizer) -> None:
        """Keep the earlier weights, by shrinking the duals as much as the costs have risen."""
        if isinstance(earlier, DualAscent) and self.hinge:
            ratio = self.objective.penalty.l2 / earlier.objective.penalty.l2
            self.state |= {name: earlier.state[name] for name in ("table", "bias", "duals")}
            self.state["duals"] *= ratio

    def advance(self, step: int) -> StepResult:
        groups = np.flatnonzero(~self.state["done"].numpy()).tolist()
        map_threads(lambda group: self._advance_group(group, step), groups)
        return StepResult(float(self.state["values"].sum()), 1.0, bool(self.state["done"].all()))

    def _advance_group(self, group: int, step: int) -> None:
        random, l2 = np.random.default_rng([self.seed, step]), self.objective.penalty.l2
        problem, names = self.problems[group], ("table", "bias", "duals", "solved")
        table, bias, duals, solved = (self.state[name][group].numpy() for name in names)
        epoch = _softmax_epoch if self.softmax else _one_vs_rest_epoch
        value, gap = epoch(random.permutation(len(duals)), problem, table, bias, duals, solved)
        dual_sum = np.einsum("i,ij->j" if self.softmax else "ij,ij->j", problem.costs, duals)
        bias += problem.bias_norm * dual_sum
        gap += float(problem.bias_norm * (dual_sum @ dual_sum))
        done = is_small(l2 * gap, l2 * value, self.tolerance)
        # Skip the first epoch, after which most non-zero duals are about to return to zero.
        if self.hinge and step > 0 and not done:
            n_labels = len(self.labels[group])
            goal = self.tolerance * value / (2 * n_labels)
            refine(int(random.integers(2**32)), goal, problem, table, bias, duals, n_labels)
            # Another epoch would mostly confirm the refined solution, so a ranking can stop here.
            done = self.ranking_only and is_small(l2 * gap * GAP_LEFT, l2 * value, self.tolerance)
        self.state["values"][group], self.state["done"][group] = l2 * value, done

    def update_model(self) -> None:
        table, bias = self.model.table, self.model.bias.detach()
        for group, labels in enumerate(self.labels):
            table[:, labels.start : labels.stop] = self.state["table"][group, :, : len(labels)]
            bias[labels.start : labels.stop] = self.state["bias"][group, : len(labels)]
        if self.objective.scale is not None:
            table.div_(self.objective.scale).nan_to_num_(0, 0, 0)

    def _grouped(self, columns: Tensor, fill: float = 0.0) -> Tensor:
        """Lay (n, k) out as (groups, n, width)."""
        grouped = torch.from_numpy(aligned_zeros(len(self.labels), len(columns), self.width))
        for group, labels in zip(grouped, self.labels, strict=True):
            group[:, : len(labels)] = columns[:, labels.start : labels.stop]
            if fill:
                group[:, len(labels) :] = fill
        return grouped


def _one_vs_rest_epoch(
    order: Array, problem: DualProblem, table: Array, bias: Array, duals: Array, solved: Array
) -> tuple[float, float]:
    """Run the kernel, which takes flat arrays if there is only one label."""
    state = [table, bias[None], duals, solved]
    if len(bias) == 1:
        names = "targets", "costs", "norms", "factors"
        problem = problem._replace(**{name: getattr(problem, name).ravel() for name in names})
        state = [array.ravel() for array in state]
    return one_vs_rest_epoch(order, problem, *state)


def _softmax_epoch(
    order: Array, problem: DualProblem, table: Array, bias: Array, duals: Array, solved: Array
) -> tuple[float, float]:
    """Run the kernel, which takes each row's labels as vectors of 16."""
    n_parts = len(bias) // LANES
    shape = len(duals), n_parts, LANES
    targets, duals, solved = (array.reshape(shape) for array in (problem.targets, duals, solved))
    problem, work = problem._replace(targets=targets), aligned_zeros(3, n_parts, LANES)
    return softmax_epoch(order, problem, table, bias[None], duals, solved, work)
