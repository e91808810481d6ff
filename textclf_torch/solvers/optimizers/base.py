"""The interface between the trainer and an optimizer."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from textclf_torch._kernels.torch_resources import zeros
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.objective import Objective

# Convergence tests divide a gain by the objective, or by this if it is larger. Otherwise a fit
# whose objective tends to 0 would never stop.
SMALLEST_OBJECTIVE = 1e-3


class StepResult(NamedTuple):
    """What an optimizer reports after one epoch or iteration.

    `loss` includes the penalty. For an epoch it is an estimate, because it is summed over the rows
    while the weights are still changing.
    """

    loss: float
    learning_rate: float
    converged: bool
    # None if the optimizer never computes the whole gradient.
    gradient_norm: float | None = None
    # How many iterations this result covers. Some optimizers run several in each call to `advance`.
    iterations: int = 1


class Optimizer(ABC):
    """Minimises an objective, starting from the model's weights.

    Everything that changes between steps must be kept in the model or in `state`, because those
    are what a checkpoint saves.
    """

    name: str
    # How many steps to allow when the user sets no number of epochs.
    max_steps = 1000
    # True if the caller needs only approximate scores, and not the exact minimiser. The optimizer
    # may then stop early, and the trainer skips its final checks.
    approximate = False

    def __init__(self, model: SparseLinear, objective: Objective) -> None:
        self.model = model
        self.objective = objective
        self.state: dict[str, Tensor] = {}

    @abstractmethod
    def advance(self, step: int) -> StepResult:
        """Run epoch or iteration number `step`, counted from 0."""

    def update_model(self) -> None:  # noqa: B027
        """Write the current weights to the model, if the optimizer works on a copy."""

    def continue_from(self, earlier: "Optimizer") -> None:  # noqa: B027
        """Warm-start from a fit of the same model and rows under a stronger penalty."""

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.state)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.state = {name: tensor.to(self.model.bias.device) for name, tensor in state.items()}


def pack(model: SparseLinear) -> Tensor:
    """Return theta: a copy of the weights with the bias as a last row, (features + 1, labels)."""
    theta = zeros(model.in_features + 1, model.out_features, device=model.bias.device)
    return torch.cat([model.table, model.bias.detach()[None]], out=theta)


def unpack(theta: Tensor, model: SparseLinear) -> None:
    """Copy theta's last row into the model's bias, and its other rows into the weights."""
    model.table.copy_(theta[:-1])
    model.bias.detach().copy_(theta[-1])


def is_small(gain: float, value: float, tolerance: float) -> bool:
    """Return whether `gain`, a fall in the objective, is at most `tolerance` times its `value`."""
    return gain <= tolerance * max(value, SMALLEST_OBJECTIVE)
