"""L1 on a working set: solve over the few terms that can be non-zero, then look for more."""

from dataclasses import replace

import torch

from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import MemorySource
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import Optimizer, Step, is_small, pack, unpack
from textclf_torch.solvers.optimizers.lbfgs import LBFGS

_FIRST_TERMS = 1000
_INNER_STEPS = 200


class WorkingSet(Optimizer):
    name = "working-set OWL-QN"
    max_steps = 100

    def __init__(self, model: SparseLinear, objective: Objective, tolerance: float) -> None:
        super().__init__(model, objective)
        self.tolerance = tolerance
        objective.source.expect_many_gradients()

    def advance(self, step: int) -> Step:
        objective = self.objective
        assert isinstance(objective.source, MemorySource)
        theta = pack(self.model)
        point = objective.at(theta)
        steepest = objective.steepest(theta, point.gradient)
        active = theta[:-1].abs().amax(1) > 0
        wanting = (steepest[:-1].abs().amax(1) > 0) & ~active
        room = max(_FIRST_TERMS, 2 * int(active.sum()))
        # Terms just short of entering come too: they are the likeliest to enter next.
        pull = point.gradient[:-1].abs().amax(1)
        near = active | (pull > 0.9 * objective.penalty.l1)
        size = max(1, min(room, int(near.sum())))
        terms = pull.masked_fill_(active, torch.inf).topk(size).indices.sort().values

        # While many terms wait outside, an exact solution for those inside is wasted.
        settled = int(wanting.sum()) <= 0.05 * int(active.sum())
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
        done = exact and last.converged and self._nothing_waits(theta, terms)
        return Step(last.loss, last.learning_rate, done, float(steepest.norm()))

    def _nothing_waits(self, theta: torch.Tensor, terms: torch.Tensor) -> bool:
        """Whether the terms outside the set have nothing to gain, by a Newton step on each."""
        point = self.objective.at(theta)
        outside = self.objective.steepest(theta, point.gradient)
        outside[terms] = 0
        outside[-1] = 0
        if not outside.any():
            return True
        gain = float((outside.square() / self.objective.curvature(theta)).sum()) / 2
        return is_small(gain, point.value, self.tolerance)
