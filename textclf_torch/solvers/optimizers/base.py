"""Defines the interface between the trainer and an optimizer."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from textclf_torch._kernels.memory import zeros
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.objective import Objective

# Relative gains use at least this objective, so that a fit ends even if its objective tends to 0.
SMALLEST_OBJECTIVE = 1e-3


class StepResult(NamedTuple):
    """The result of an epoch or iteration. An epoch's loss is summed while the weights change."""

    loss: float
    learning_rate: float
    converged: bool
    # None where the optimizer never forms the gradient.
    gradient_norm: float | None = None
    # More than 1 for an optimizer that runs several iterations before it waits for the device.
    iterations: int = 1


class Optimizer(ABC):
    """Minimises an objective, starting from the model's weights.

    Whatever changes between steps is in the model or in `state`, so a checkpoint saves those two.
    """

    name: str
    # How many steps to allow when the user sets no number of epochs.
    max_steps = 1000
    # True if only the labels' ranking matters. The trainer then skips its final checks.
    ranking_only = False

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
    """Return theta: a copy of the (features, labels) weights with the bias as a last row."""
    theta = zeros(model.in_features + 1, model.out_features, device=model.bias.device)
    return torch.cat([model.table, model.bias.detach()[None]], out=theta)


def unpack(theta: Tensor, model: SparseLinear) -> None:
    model.table.copy_(theta[:-1])
    model.bias.detach().copy_(theta[-1])


def is_small(gain: float, value: float, tolerance: float) -> bool:
    return gain <= tolerance * max(value, SMALLEST_OBJECTIVE)
