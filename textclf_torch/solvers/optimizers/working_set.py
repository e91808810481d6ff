"""A solver for L1 penalties that optimises only the few terms whose weights may be non-zero."""

from dataclasses import replace

import torch

from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import MemorySource
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import Optimizer, StepResult, is_small, pack, unpack
from textclf_torch.solvers.optimizers.lbfgs import LBFGS

# The size limit of the first working set. Later sets may have twice as many terms as are non-zero.
_FIRST_TERMS = 1000
# The limit on L-BFGS iterations for one working set.
_INNER_STEPS = 200


class WorkingSet(Optimizer):
    """Alternates between choosing a working set of terms and running OWL-QN on only those terms.

    The set has every term with a non-zero weight, and the other terms with the largest gradients.
    """

    name = "working-set OWL-QN"
    max_steps = 100

    def __init__(self, model: SparseLinear, objective: Objective, tolerance: float) -> None:
        super().__init__(model, objective)
        self.tolerance = tolerance
        objective.source.expect_many_gradients()

    def advance(self, step: int) -> StepResult:
        objective = self.objective
        assert isinstance(objective.source, MemorySource)
        theta = pack(self.model)
        point = objective.at(theta)
        subgradient = objective.subgradient(theta, point.gradient)
        active = theta[:-1].abs().amax(1) > 0
        violating = (subgradient[:-1].abs().amax(1) > 0) & ~active
        max_size = max(_FIRST_TERMS, 2 * int(active.sum()))
        # Include terms whose gradient is just under the L1 threshold, as they may soon cross it.
        magnitude = point.gradient[:-1].abs().amax(1)
        near = active | (magnitude > 0.9 * objective.penalty.l1)
        size = max(1, min(max_size, int(near.sum())))
        terms = magnitude.masked_fill_(active, torch.inf).topk(size).indices.sort().values

        # While many zero weights violate optimality, an exact inner solution is wasted work.
        settled = int(violating.sum()) <= 0.05 * int(active.sum())
        tolerance = self.tolerance if settled else max(self.tolerance, 1e-3)
        rows = torch.cat([terms, terms.new_full((1,), -1)])
        small = SparseLinear(size, self.model.out_features, theta.device)
        unpack(theta[rows], small)
        source = objective.source.take_columns(terms.cpu().numpy())
        scale = None if objective.scale is None else objective.scale[terms]
        inner = LBFGS(small, replace(objective, source=source, scale=scale), tolerance)
        for inner_step in range(_INNER_STEPS):
            last = inner.advance(inner_step)
            if last.converged:
                break
        theta[rows] = inner.state["theta"]
        unpack(theta, self.model)
        exact = settled or is_small(point.value - last.loss, last.loss, self.tolerance)
        done = exact and last.converged and self._is_optimal(theta, terms)
        return StepResult(last.loss, last.learning_rate, done, float(subgradient.norm()))

    def _is_optimal(self, theta: torch.Tensor, terms: torch.Tensor) -> bool:
        """Return whether Newton steps on the weights outside `terms` would gain almost nothing."""
        point = self.objective.at(theta)
        outside = self.objective.subgradient(theta, point.gradient)
        outside[terms] = 0
        outside[-1] = 0
        if not outside.any():
            return True
        gain = float((outside.square() / self.objective.curvature(theta)).sum()) / 2
        return is_small(gain, point.value, self.tolerance)
