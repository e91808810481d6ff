"""`torch.optim`'s SGD and Adam, through autograd: for GPUs, and the reference."""

import torch
from torch import Tensor

from textclf_torch._core.settings import Settings
from textclf_torch.models.linear import SparseLinear
from textclf_torch.objective.objective import Objective
from textclf_torch.objective.penalty import soft_threshold
from textclf_torch.optimizers.base import Step
from textclf_torch.optimizers.schedule import Scheduled


class Minibatch(Scheduled):
    def __init__(self, model: SparseLinear, objective: Objective, settings: Settings) -> None:
        super().__init__(model, objective, settings)
        groups: list[dict] = [
            {"params": [model.weight], "weight_decay": objective.penalty.l2},
            {"params": [model.bias]},
        ]
        self.optimizer: torch.optim.Optimizer
        if self.adam:
            self.optimizer = torch.optim.Adam(groups, fused=True)
        else:
            # Dampening makes momentum an average, so that changing it does not change the rate.
            self.optimizer = torch.optim.SGD(
                groups, momentum=self.momentum, dampening=self.momentum
            )
            # PyTorch would start the average at the first gradient, undampened.
            for parameter in model.parameters():
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    @torch.enable_grad()
    def advance(self, step: int) -> Step:
        model, objective = self.model, self.objective
        weights, bias = self.optimizer.param_groups
        total = model.table.new_zeros((), dtype=torch.float64)
        for batch, factor in self.updates(step):
            weights["lr"], bias["lr"] = self.lr * factor, self.bias_lr * factor * objective.bias
            self.optimizer.zero_grad()
            loss = objective.batch_loss(model(batch.features), batch)
            # Weights sum to 1 over the whole set, not the batch, where they would cancel out.
            (loss * self.n_updates).backward()
            assert model.weight.grad is not None and model.bias.grad is not None
            gradient = objective.source.ranks.sum(model.weight.grad.t())
            objective.source.ranks.sum(model.bias.grad)
            self.optimizer.step()
            if objective.penalty.l1:
                model.table.copy_(soft_threshold(model.table, self._l1_step(weights)))
            total += loss.detach()
        self.optimizer.zero_grad()
        return self.finish(step, total, gradient.norm(), factor)

    def _l1_step(self, group: dict) -> Tensor | float:
        """lr * l1, over Adam's own denominator: without it the steps solve another problem."""
        amount = group["lr"] * self.objective.penalty.l1
        if not self.adam:
            return amount
        state = self.optimizer.state[self.model.weight]
        correction = 1 - group["betas"][1] ** state["step"]
        denominator = (state["exp_avg_sq"].t() / correction).sqrt_().add_(group["eps"])
        return denominator.reciprocal_().mul_(amount)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{owner}.{name}": tensor
            for owner, parameter in self.model.named_parameters()
            for name, tensor in self.optimizer.state[parameter].items()
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for key, tensor in state.items():
            owner, name = key.split(".")
            parameter = getattr(self.model, owner)
            # The fused step needs its state laid out in memory as the parameter is.
            like = torch.empty_like(parameter) if tensor.ndim else parameter.new_empty(())
            self.optimizer.state[parameter][name] = like.detach().copy_(tensor)
