"""Any `torch.optim` optimizer, on the gradient that autograd gives for the whole objective."""

import io
import pickle
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from textclf_torch._core import targets
from textclf_torch._core.settings import Settings
from textclf_torch._kernels.sparse import product
from textclf_torch.errors import InputError
from textclf_torch.models.linear import SparseLinear
from textclf_torch.objective.batches import Batch
from textclf_torch.objective.objective import Objective
from textclf_torch.optimizers.base import Step, is_small, pack, unpack
from textclf_torch.optimizers.schedule import Scheduled

# These compare one step's gradient with the last, so the noise of a minibatch misleads them.
_FULL_BATCH = (torch.optim.LBFGS, torch.optim.Rprop)
_WINDOW = 4


def build_torch_optimizer(settings: Settings, parameters: list[nn.Parameter]) -> Any:
    target, arguments = targets.resolve("optimizer", settings.optimizer)
    arguments |= {} if settings.lr is None else {"lr": settings.lr}
    try:
        optimizer = target(parameters, **arguments)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError("it is not a torch.optim.Optimizer")
    except Exception as error:  # A user's class may raise anything.
        raise InputError(
            f"Cannot make the optimizer {targets.describe(settings.optimizer)}: "
            f"{str(error).rstrip('.')}. Check its name and its arguments."
        ) from None
    return optimizer


def check_optimizer(settings: Settings) -> None:
    build_torch_optimizer(settings, [nn.Parameter(torch.zeros(2, 2))])


class Custom(Scheduled):
    """The parameters are contiguous, 2-D views of the model's: some optimizers take no others."""

    def __init__(self, model: SparseLinear, objective: Objective, settings: Settings) -> None:
        self.weights = nn.Parameter(model.table)
        self.bias = nn.Parameter(model.bias.detach()[None], objective.bias)
        self.parameters = [self.weights, self.bias][: 1 + objective.bias]
        self.optimizer = build_torch_optimizer(settings, self.parameters)
        self.rates = [group.get("lr") for group in self.optimizer.param_groups]
        super().__init__(model, objective, settings)
        self.name = type(self.optimizer).__name__
        self.full_batch = isinstance(self.optimizer, _FULL_BATCH)
        if self.full_batch:
            self.max_steps = settings.epochs or Scheduled.max_steps
            objective.source.expect_many_gradients()

    def _learning_rates(self) -> tuple[float, float]:
        return (float(self.rates[0] or 0),) * 2

    def advance(self, step: int) -> Step:
        if self.full_batch:
            return self._advance_on_all_rows()
        total = self.weights.new_zeros((), dtype=torch.float64)
        for batch, factor in self.updates(step):
            for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
                if rate is not None and self.settings.schedule != "constant":
                    group["lr"] = rate * factor
            # Weights sum to 1 over the whole set, so a batch stands for n_updates like it.
            self.optimizer.step(partial(self._closure, [batch], self.n_updates))
            total += self.loss
        if step + 1 == self.max_steps:
            self._round_to_zero()
        return self.finish(step, total, self._gradient_norm(), factor)

    def _advance_on_all_rows(self) -> Step:
        self.optimizer.step(lambda: self._closure(self.objective.source.chunks(), 1))
        value = self.objective.value(self.model.table, self.model.bias.detach())
        values = [*self.state.get("values", torch.empty(0)).tolist(), value][-_WINDOW:]
        self.state["values"] = torch.tensor(values, dtype=torch.float64)
        spread = max(values) - min(values)
        if done := len(values) == _WINDOW and is_small(spread, value, self.settings.tolerance):
            self._round_to_zero()
        return Step(value, self.lr, done, float(self._gradient_norm()))

    @torch.enable_grad()
    def _closure(self, batches: Iterable[Batch], scale: int) -> Tensor:
        """Set the gradients of the objective as these rows estimate it, and return its value."""
        objective, penalty, weights = self.objective, self.objective.penalty, self.weights.detach()
        self.optimizer.zero_grad()
        self.loss = weights.new_zeros((), dtype=torch.float64)
        for batch in batches:
            table = self.weights if objective.scale is None else self.weights * objective.scale
            loss = objective.batch_loss(product(batch.features, table) + self.bias, batch)
            (loss * scale).backward()
            self.loss += loss.detach()
        for parameter in self.parameters:
            assert parameter.grad is not None
            gradient = objective.source.ranks.sum(parameter.grad)
            if parameter is self.weights:
                gradient.add_(weights, alpha=penalty.l2)
                if penalty.l1:
                    gradient.add_(weights.sign(), alpha=penalty.l1)
            if isinstance(self.optimizer, torch.optim.SparseAdam):
                parameter.grad = gradient.to_sparse(1)
        return objective.source.ranks.sum(self.loss * scale) + penalty.value(weights)

    def _gradient_norm(self) -> Tensor:
        gradient = self.weights.grad
        return self.weights.new_zeros(()) if gradient is None else gradient.norm()

    def _round_to_zero(self) -> None:
        """Zero the weights that a Newton step on each would zero, unless the objective rises.

        Subgradient steps leave them hovering, and a proximal step would need the optimizer's
        own step size for each weight.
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
