"""Runs `torch.optim`'s steps on autograd's gradient, for GPUs and as a reference for fused.py.

Within an epoch, the loop reads nothing back from the device.
"""

from abc import abstractmethod
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from textclf_torch._kernels.sparse import product
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import Batch
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.objective.penalty import soft_threshold
from textclf_torch.solvers.optimizers.base import StepResult
from textclf_torch.solvers.optimizers.schedule import ScheduledOptimizer


class AutogradOptimizer(ScheduledOptimizer):
    """Optimises contiguous 2-D views of the model's parameters, as some optimizers require."""

    def __init__(self, model: SparseLinear, objective: Objective, settings: FitSettings) -> None:
        self.weights = nn.Parameter(model.table)
        self.bias = nn.Parameter(model.bias.detach()[None])
        self.optimizer = self.make_optimizer(objective, settings)
        super().__init__(model, objective, settings)

    @abstractmethod
    def make_optimizer(self, objective: Objective, settings: FitSettings) -> torch.optim.Optimizer:
        """Return the optimizer of `self.weights` and `self.bias`."""

    @abstractmethod
    def set_rates(self, factor: float) -> None:
        """Set the learning rates to `factor` times their initial values."""

    def after_step(self) -> None:
        """Change the weights in a way that the optimizer's own step cannot."""

    def after_last_epoch(self) -> None:
        """Make a last change to the weights."""

    def advance(self, step: int) -> StepResult:
        total = self.weights.new_zeros((), dtype=torch.float64)
        for batch, factor in self.updates(step):
            self.set_rates(factor)
            # Row weights sum to 1 over all rows, so a batch's loss is scaled by `n_updates`.
            self.optimizer.step(partial(self.loss_and_gradient, [batch], self.n_updates))  # type: ignore[arg-type]
            self.after_step()
            total += self.loss
        if step + 1 == self.max_steps:
            self.after_last_epoch()
        return self.finish(step, total, self.gradient_norm(), factor)

    @torch.enable_grad()
    def loss_and_gradient(self, batches: Iterable[Batch], scale: int) -> Tensor:
        """Store and return this rank's loss. Set `.grad` for `scale` times all ranks' loss."""
        objective, losses = self.objective, []
        self.weights.grad = self.bias.grad = None
        for batch in batches:
            table = self.weights if objective.scale is None else self.weights * objective.scale
            loss = objective.batch_loss(product(batch.features, table) + self.bias, batch)
            (loss * scale).backward()
            losses.append(loss.detach())
        for parameter in self.weights, self.bias:
            if parameter.grad is not None:
                objective.source.ranks.sum(parameter.grad)
        self.loss = sum(losses[1:], losses[0])
        return self.loss

    def gradient_norm(self) -> Tensor:
        gradient = self.weights.grad
        return self.weights.new_zeros(()) if gradient is None else gradient.norm()


class TorchSGDOrAdam(AutogradOptimizer):
    """L2 is the optimizer's weight decay, and L1 a proximal step after the optimizer's."""

    def make_optimizer(self, objective: Objective, settings: FitSettings) -> torch.optim.Optimizer:
        groups: list[dict] = [
            {"params": [self.weights], "weight_decay": objective.penalty.l2},
            {"params": [self.bias]},
        ]
        if settings.optimizer == "adam":
            return torch.optim.Adam(groups, fused=True)
        # Dampening makes momentum an average, so that changing it does not change the rate.
        optimizer = torch.optim.SGD(groups, momentum=settings.momentum, dampening=settings.momentum)
        # PyTorch would start the average at the first gradient, undampened.
        for parameter in self.weights, self.bias:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def set_rates(self, factor: float) -> None:
        weights, bias = self.optimizer.param_groups
        weights["lr"], bias["lr"] = self.lr * factor, self.bias_lr * factor * self.objective.bias

    def after_step(self) -> None:
        """Soft-threshold by lr * l1. Adam divides that by its denominator, to keep the optimum."""
        if not self.objective.penalty.l1:
            return
        group, table = self.optimizer.param_groups[0], self.model.table
        amount = group["lr"] * self.objective.penalty.l1
        if self.adam:
            state = self.optimizer.state[self.weights]
            correction = 1 - group["betas"][1] ** state["step"]
            denominator = (state["exp_avg_sq"] / correction).sqrt_().add_(group["eps"])
            amount = denominator.reciprocal_().mul_(amount)
        table.copy_(soft_threshold(table, amount))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state in the shapes of `nn.Linear`'s parameters, as checkpoints hold it."""
        weights, bias = (self.optimizer.state[one] for one in (self.weights, self.bias))
        return {f"weight.{name}": part.t() for name, part in weights.items()} | {
            f"bias.{name}": part.squeeze(0) for name, part in bias.items()
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for key, tensor in state.items():
            owner, name = key.split(".")
            parameter = self.weights if owner == "weight" else self.bias
            # The fused step needs its state laid out in memory as the parameter is.
            like = torch.empty_like(parameter) if tensor.ndim else parameter.new_empty(())
            self.optimizer.state[parameter][name] = like.detach().copy_(tensor.t())
