"""L-BFGS scaled by the Hessian's diagonal. With an L1 term it is OWL-QN, and gives exact zeros."""

import torch
from torch import Tensor

from textclf_torch._kernels.memory import zeros
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.objective import Objective, Point
from textclf_torch.solvers.optimizers.base import Optimizer, Step, is_small, pack, unpack

_HISTORY = 8
# Large models keep a shorter history, so that it holds about this many numbers.
_HISTORY_NUMBERS = 100_000_000
# Convergence is judged on the gain of this many iterations together.
_WINDOW = 4


class LBFGS(Optimizer):
    name = "L-BFGS"

    def __init__(self, model: SparseLinear, objective: Objective, tolerance: float) -> None:
        super().__init__(model, objective)
        self.tolerance = tolerance
        objective.source.expect_many_gradients()
        self.history = max(2, min(_HISTORY, _HISTORY_NUMBERS // (2 * model.weight.numel())))

    def advance(self, step: int) -> Step:
        state, objective = self.state, self.objective
        if not state:
            state["theta"] = self._centred(pack(self.model))
            self._record(objective.at(state["theta"]))
        theta, gradient = state["theta"], state["gradient"]
        if step & (step - 1) == 0 or "inverse_curvature" not in state:
            state["inverse_curvature"] = objective.curvature(theta).reciprocal_()
        steepest = objective.steepest(theta, gradient)
        values = state["values"].tolist()
        norm = float(steepest.norm())

        found = self._search(theta, values[-1], steepest, self._direction(steepest))
        if found is None:
            # With no history the direction is downhill, so only rounding can have stopped it.
            stuck = not self._pairs()
            for age in self._pairs():
                del state[f"move{age}"], state[f"change{age}"]
            return Step(values[-1], 0.0, stuck, norm)
        state["theta"], point, length = found
        self._remember(state["theta"] - theta, point.gradient - gradient)
        self._record(point)
        done = len(values) >= _WINDOW and is_small(
            values[-_WINDOW] - point.value, point.value, self.tolerance
        )
        return Step(point.value, length, done, norm)

    def update_model(self) -> None:
        unpack(self.state["theta"], self.model)

    def _record(self, point: Point) -> None:
        earlier = self.state["values"].tolist()[-_WINDOW:] if "values" in self.state else []
        values = torch.tensor([*earlier, point.value], dtype=torch.float64, device="cpu")
        self.state.update(values=values, gradient=point.gradient)

    def _pairs(self) -> list[int]:
        """The ages of the remembered steps, newest first."""
        return [age for age in range(self.history) if f"move{age}" in self.state]

    def _remember(self, move: Tensor, change: Tensor) -> None:
        """Keep a step and its change of gradient, both divided by the root of their product."""
        product = float(_dot(move, change))
        if product <= 1e-30:
            return
        for name, newest in ("move", move), ("change", change):
            older = [self.state.get(f"{name}{age}") for age in range(self.history - 1)]
            for age, tensor in enumerate([newest.mul_(product**-0.5), *older]):
                if tensor is not None:
                    self.state[f"{name}{age}"] = tensor

    def _direction(self, steepest: Tensor) -> Tensor:
        """The two-loop recursion, over the weights that L1 leaves free to move.

        Each rank works out the direction for its own share of the terms.
        """
        ranks, n_terms = self.objective.source.ranks, len(steepest)
        own = slice(n_terms * ranks.rank // ranks.size, n_terms * (ranks.rank + 1) // ranks.size)
        state = {name: tensor[own] for name, tensor in self.state.items()}

        def dot(left: Tensor, right: Tensor) -> Tensor:
            return ranks.sum(_dot(left, right))

        pairs = [(state[f"move{age}"], state[f"change{age}"]) for age in self._pairs()]
        scaling = state["inverse_curvature"]
        if self.objective.penalty.l1:
            scaling = scaling * ((state["theta"] != 0) | (steepest[own] != 0))
        whole = zeros(*steepest.shape, device=steepest.device)
        direction = torch.neg(steepest[own], out=whole[own])
        shares = []
        for move, change in pairs:
            shares.append(dot(move, direction))
            direction.addcmul_(change, shares[-1], value=-1)
        direction *= scaling
        if pairs:
            direction /= dot(pairs[0][1], pairs[0][1] * scaling).clamp_(min=1e-6)
        for (move, change), share in zip(reversed(pairs), reversed(shares), strict=True):
            direction.addcmul_(move, share - dot(change, direction))
        self._centred(direction)
        return ranks.sum(whole)

    def _centred(self, theta: Tensor) -> Tensor:
        """Softmax ignores the mean of a term's weights, so without L1 the best mean is zero.

        The diagonal scaling would stray from that, into a valley that takes many steps to leave.
        """
        objective = self.objective
        free = objective.scale is None and not objective.penalty.l1
        if free and objective.loss.ignores_shift:
            theta -= theta.mean(1, keepdim=True)
        return theta

    def _search(
        self, theta: Tensor, value: float, steepest: Tensor, direction: Tensor
    ) -> tuple[Tensor, Point, float] | None:
        """Shorten the step until it gains enough (Armijo's rule). None if no length does."""
        orthant = None
        if self.objective.penalty.l1:
            orthant = torch.where(theta[:-1] == 0, -steepest[:-1], theta[:-1]).sign_()
        length = 1.0
        for _ in range(25):
            trial = theta.add(direction, alpha=length)
            if orthant is not None:
                trial[:-1] *= trial[:-1] * orthant > 0
            slope = float(_dot(steepest, trial - theta))
            if abs(slope) <= 1e-10 * value:
                return None
            shrink = 0.5
            if slope < 0:
                point = self.objective.at(trial)
                if point.value <= value + 1e-4 * slope:
                    return trial, point, length
                # The lowest point of the parabola through what is known.
                shrink = -slope / (2 * (point.value - value - slope))
            length *= min(0.5, max(0.1, shrink))
        return None


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.dot(left.view(-1), right.view(-1))
