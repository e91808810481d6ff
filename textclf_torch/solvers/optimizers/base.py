"""What the trainer asks of an optimizer."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from textclf_torch._kernels.memory import zeros
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.objective import Objective

# A gain is measured against at least this, which ends a fit whose objective falls towards zero.
SMALLEST_OBJECTIVE = 1e-3


class Step(NamedTuple):
    """One epoch or iteration. Optimizers that pass over rows report the loss met on the way."""

    loss: float
    learning_rate: float
    converged: bool
    # None where the optimizer never forms the gradient.
    gradient_norm: float | None = None
    # More than one where the host waits for a device only after several.
    iterations: int = 1


class Optimizer(ABC):
    """Minimises an objective, starting from the model's weights.

    All that changes between steps lives in the model and in `state`, so the two are a checkpoint.
    """

    name: str
    # How many steps to allow when the user sets no number of epochs.
    max_steps = 1000
    # Set where only a ranking of the labels is wanted: the result is neither checked nor measured.
    ranking_only = False

    def __init__(self, model: SparseLinear, objective: Objective) -> None:
        self.model = model
        self.objective = objective
        self.state: dict[str, Tensor] = {}

    @abstractmethod
    def advance(self, step: int) -> Step:
        """Run epoch or iteration number `step`, counted from 0."""

    def update_model(self) -> None:  # noqa: B027
        """Write the current weights to the model, where the optimizer works on its own copy."""

    def continue_from(self, earlier: "Optimizer") -> None:  # noqa: B027
        """Take over what helps from a fit of the same model and rows under a stronger penalty."""

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.state)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.state = {name: tensor.to(self.model.bias.device) for name, tensor in state.items()}


def pack(model: SparseLinear) -> Tensor:
    """Return theta: a copy of the (features, labels) weights with the bias as a last row."""
    theta = zeros(model.in_features + 1, model.out_features, device=model.bias.device)
    return torch.cat([model.table, model.bias.detach()[None]], out=theta)


def unpack(theta: Tensor, model: SparseLinear) -> None:
    model.table.copy_(theta[:-1])
    model.bias.detach().copy_(theta[-1])


def is_small(gain: float, value: float, tolerance: float) -> bool:
    """Whether a gain is negligible."""
    return gain <= tolerance * max(value, SMALLEST_OBJECTIVE)
