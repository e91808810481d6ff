"""Runs a user's `torch.optim` optimizer on the gradient of the whole objective."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from textclf_torch.errors import InputError
from textclf_torch.settings import instantiate
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import Batch
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import StepResult, is_small, pack, unpack
from textclf_torch.solvers.optimizers.minibatch import AutogradOptimizer

# These compare one step's gradient with the last, so the noise of a minibatch misleads them.
_FULL_BATCH = (torch.optim.LBFGS, torch.optim.Rprop)
_WINDOW = 4


def build_torch_optimizer(settings: FitSettings, parameters: list[nn.Parameter]) -> Any:
    target, arguments = instantiate.resolve("optimizer", settings.optimizer)
    arguments |= {} if settings.lr is None else {"lr": settings.lr}
    try:
        optimizer = target(parameters, **arguments)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError("it is not a torch.optim.Optimizer")
    except Exception as error:  # A user's class may raise anything.
        raise InputError(
            f"Cannot make the optimizer {instantiate.describe(settings.optimizer)}: "
            f"{str(error).rstrip('.')}. Check its name and its arguments."
        ) from None
    return optimizer


def check_optimizer(settings: FitSettings) -> None:
    build_torch_optimizer(settings, [nn.Parameter(torch.zeros(2, 2))])


class CustomOptimizer(AutogradOptimizer):
    def __init__(self, model: SparseLinear, objective: Objective, settings: FitSettings) -> None:
        super().__init__(model, objective, settings)
        self.name = type(self.optimizer).__name__
        self.full_batch = isinstance(self.optimizer, _FULL_BATCH)
        if self.full_batch:
            self.max_steps = settings.epochs or AutogradOptimizer.max_steps
            objective.source.expect_many_gradients()

    def make_optimizer(self, objective: Objective, settings: FitSettings) -> torch.optim.Optimizer:
        self.bias.requires_grad_(objective.bias)
        self.parameters = [self.weights, self.bias][: 1 + objective.bias]
        optimizer = build_torch_optimizer(settings, self.parameters)
        self.rates = [group.get("lr") for group in optimizer.param_groups]
        return optimizer

    def _learning_rates(self) -> tuple[float, float]:
        return (float(self.rates[0] or 0),) * 2

    def set_rates(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            if rate is not None and self.settings.schedule != "constant":
                group["lr"] = rate * factor

    def loss_and_gradient(self, batches: Iterable[Batch], scale: int) -> Tensor:
        """Add the penalty to the loss and its gradient, and return the whole objective."""
        penalty, weights = self.objective.penalty, self.weights.detach()
        loss = super().loss_and_gradient(batches, scale)
        assert self.weights.grad is not None
        self.weights.grad.add_(weights, alpha=penalty.l2)
        if penalty.l1:
            self.weights.grad.add_(weights.sign(), alpha=penalty.l1)
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            for parameter in self.parameters:
                assert parameter.grad is not None
                parameter.grad = parameter.grad.to_sparse(1)
        return self.objective.source.ranks.sum(loss * scale) + penalty.value(weights)

    def advance(self, step: int) -> StepResult:
        if not self.full_batch:
            return super().advance(step)
        self.optimizer.step(lambda: self.loss_and_gradient(self.objective.source.chunks(), 1))  # type: ignore[arg-type,return-value]
        value = self.objective.value(self.model.table, self.model.bias.detach())
        values = [*self.state.get("values", torch.empty(0)).tolist(), value][-_WINDOW:]
        self.state["values"] = torch.tensor(values, dtype=torch.float64)
        spread = max(values) - min(values)
        if done := len(values) == _WINDOW and is_small(spread, value, self.settings.tolerance):
            self.after_last_epoch()
        return StepResult(value, self.lr, done, float(self.gradient_norm()))

    def after_last_epoch(self) -> None:
        """Zero each weight that a Newton step on it alone would zero, unless the objective rises.

        Subgradient steps leave such weights near zero but not at it. A proximal step would fix
        that, but needs the optimizer's step size for each weight.
        """
        objective, theta = self.objective, pack(self.model)
        if not objective.penalty.l1:
            return
        point = objective.at(theta)
        pull = (theta * objective.curvature(theta) - point.gradient)[:-1].abs_()
        theta[:-1] *= pull > objective.penalty.l1
        if objective.value(theta[:-1], theta[-1]) <= point.value:
            unpack(theta, self.model)

    def state_dict(self) -> dict[str, Tensor]:
        # The state may nest numbers and lists, which safetensors can hold only as bytes.
        on_host = tree_map_only(Tensor, Tensor.cpu, self.optimizer.state_dict())
        torch.save(on_host, buffer := io.BytesIO())
        return self.state | {"torch": torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        buffer = io.BytesIO(state.pop("torch").numpy().tobytes())
        try:
            saved = torch.load(buffer, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"Cannot resume {self.name}: its state holds more than tensors and plain values."
            ) from None
        self.optimizer.load_state_dict(saved)
        self.state = state
