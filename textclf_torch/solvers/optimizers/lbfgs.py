"""L-BFGS, preconditioned by the Hessian's diagonal.

With an L1 penalty it becomes OWL-QN (orthant-wise L-BFGS), which gives exact zeros.
"""

import torch
from torch import Tensor

from textclf_torch._kernels.torch_resources import zeros
from textclf_torch.settings.solver_choice import lbfgs_history
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.objective import Objective, ValueAndGradient
from textclf_torch.solvers.optimizers.base import Optimizer, StepResult, is_small, pack, unpack

# Convergence is judged by how much the objective fell over this many iterations.
_WINDOW = 4


class LBFGS(Optimizer):
    """Minimises any objective, with one full-batch iteration for each call to `advance`.

    The history is kept in `state`. "move0" is the latest change in the parameters, "change0" is
    the matching change in the gradient, and higher numbers are older.
    """

    name = "L-BFGS"

    def __init__(self, model: SparseLinear, objective: Objective, tolerance: float) -> None:
        super().__init__(model, objective)
        self.tolerance = tolerance
        objective.source.expect_many_gradients()
        self.history = lbfgs_history(model.weight.numel())

    def advance(self, step: int) -> StepResult:
        state, objective = self.state, self.objective
        if not state:
            state["theta"] = self._centred(pack(self.model))
            self._record(objective.at(state["theta"]))
        theta, gradient = state["theta"], state["gradient"]
        # The preconditioner is recomputed at steps 0, 1, 2, 4, 8 and so on.
        if step & (step - 1) == 0 or "inverse_curvature" not in state:
            state["inverse_curvature"] = objective.curvature(theta).reciprocal_()
        subgradient = objective.subgradient(theta, gradient)
        values = state["values"].tolist()
        norm = float(subgradient.norm())

        accepted = self._line_search(theta, values[-1], subgradient, self._direction(subgradient))
        if accepted is None:
            # The line search failed, so clear the history and try again. Without a history the
            # direction is always downhill, so a failure then means that only rounding is left.
            stuck = not self._ages()
            for age in self._ages():
                del state[f"move{age}"], state[f"change{age}"]
            return StepResult(values[-1], 0.0, stuck, norm)
        state["theta"], point, length = accepted
        self._remember(state["theta"] - theta, point.gradient - gradient)
        self._record(point)
        value = point.value
        done = len(values) >= _WINDOW and is_small(values[-_WINDOW] - value, value, self.tolerance)
        return StepResult(value, length, done, norm)

    def update_model(self) -> None:
        unpack(self.state["theta"], self.model)

    def _record(self, point: ValueAndGradient) -> None:
        """Store the new gradient, and add the objective's value to the list of recent values."""
        earlier = self.state["values"].tolist()[-_WINDOW:] if "values" in self.state else []
        values = torch.tensor([*earlier, point.value], dtype=torch.float64, device="cpu")
        self.state.update(values=values, gradient=point.gradient)

    def _ages(self) -> list[int]:
        """Return the indices of the steps that are in the history, where 0 is the newest."""
        return [age for age in range(self.history) if f"move{age}" in self.state]

    def _remember(self, move: Tensor, change: Tensor) -> None:
        """Add a step's `move` in the parameters and `change` in the gradient to the history.

        Both are scaled so that their dot product is 1, which simplifies the two-loop recursion.
        """
        product = float(_dot(move, change))
        if product <= 1e-30:
            return
        for name, newest in ("move", move), ("change", change):
            older = [self.state.get(f"{name}{age}") for age in range(self.history - 1)]
            for age, tensor in enumerate([newest.mul_(product**-0.5), *older]):
                if tensor is not None:
                    self.state[f"{name}{age}"] = tensor

    def _direction(self, subgradient: Tensor) -> Tensor:
        """Return the search direction, by L-BFGS's two-loop recursion.

        Weights that the L1 penalty holds at zero are left out of the preconditioner. In a
        distributed run, each process computes the direction for its own slice of the features.
        """
        ranks = self.objective.source.ranks
        n_terms = len(subgradient)
        part = slice(n_terms * ranks.rank // ranks.size, n_terms * (ranks.rank + 1) // ranks.size)
        state = {name: tensor[part] for name, tensor in self.state.items()}

        def dot(left: Tensor, right: Tensor) -> Tensor:
            return ranks.sum(_dot(left, right))

        pairs = [(state[f"move{age}"], state[f"change{age}"]) for age in self._ages()]
        scaling = state["inverse_curvature"]
        if self.objective.penalty.l1:
            scaling = scaling * ((state["theta"] != 0) | (subgradient[part] != 0))
        whole = zeros(*subgradient.shape, device=subgradient.device)
        direction = torch.neg(subgradient[part], out=whole[part])
        alphas = []
        for move, change in pairs:
            alphas.append(dot(move, direction))
            direction.addcmul_(change, alphas[-1], value=-1)
        direction *= scaling
        if pairs:
            direction /= dot(pairs[0][1], pairs[0][1] * scaling).clamp_(min=1e-6)
        for (move, change), alpha in zip(reversed(pairs), reversed(alphas), strict=True):
            direction.addcmul_(move, alpha - dot(change, direction))
        self._centred(direction)
        return ranks.sum(whole)

    def _centred(self, theta: Tensor) -> Tensor:
        """For a softmax without L1, subtract each feature's mean weight over the labels, in place.

        Adding a constant to all of a feature's weights does not change a softmax, so under an L2
        penalty their mean is zero at the optimum. The preconditioner would move the mean away from
        zero, and undoing that takes many steps.
        """
        objective = self.objective
        free = objective.scale is None and not objective.penalty.l1
        if free and objective.loss.ignores_shift:
            theta -= theta.mean(1, keepdim=True)
        return theta

    def _line_search(
        self, theta: Tensor, value: float, subgradient: Tensor, direction: Tensor
    ) -> tuple[Tensor, ValueAndGradient, float] | None:
        """Backtrack along `direction` until the objective falls enough, by Armijo's rule.

        Return the new parameters, the objective and gradient there, and the step's length. Return
        None if no step is good enough. Under L1, a weight that would change sign stops at zero.
        """
        orthant = None
        if self.objective.penalty.l1:
            orthant = torch.where(theta[:-1] == 0, -subgradient[:-1], theta[:-1]).sign_()
        length = 1.0
        for _ in range(25):
            trial = theta.add(direction, alpha=length)
            if orthant is not None:
                trial[:-1] *= trial[:-1] * orthant > 0
            slope = float(_dot(subgradient, trial - theta))
            if abs(slope) <= 1e-10 * value:
                return None
            shrink = 0.5
            if slope < 0:
                point = self.objective.at(trial)
                if point.value <= value + 1e-4 * slope:
                    return trial, point, length
                # Try the minimum of the parabola through both values, with the initial slope.
                shrink = -slope / (2 * (point.value - value - slope))
            length *= min(0.5, max(0.1, shrink))
        return None


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.dot(left.view(-1), right.view(-1))
