"""Training with `torch.optim` and autograd: SGD and Adam on a GPU, and a user's own optimizer.

Within an epoch, the loop reads no value back from the device, so the host never waits for a GPU.
"""

import io
import pickle
from abc import abstractmethod
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from textclf_torch._kernels.sparse import product
from textclf_torch.errors import InputError
from textclf_torch.settings import instantiate
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import Batch
from textclf_torch.solvers.objective.objective import Objective, soft_threshold
from textclf_torch.solvers.optimizers.base import StepResult, is_small, pack, unpack
from textclf_torch.solvers.optimizers.minibatch import ScheduledOptimizer

# These optimizers compare each gradient with the previous one. The noise of minibatches would
# mislead them, so they get the gradient over all rows.
_FULL_BATCH = (torch.optim.LBFGS, torch.optim.Rprop)
# A full-batch optimizer has converged once the objective is nearly equal over this many steps.
_WINDOW = 4


class AutogradOptimizer(ScheduledOptimizer):
    """The base of the optimizers that drive a `torch.optim` optimizer with autograd's gradients.

    That optimizer gets contiguous 2-D views of the model's weights and bias, because some of
    PyTorch's optimizers accept nothing else.
    """

    def __init__(self, model: SparseLinear, objective: Objective, settings: FitSettings) -> None:
        self.weights = nn.Parameter(model.table)
        self.bias = nn.Parameter(model.bias.detach()[None])
        self.optimizer = self.make_optimizer(objective, settings)
        super().__init__(model, objective, settings)

    @abstractmethod
    def make_optimizer(self, objective: Objective, settings: FitSettings) -> torch.optim.Optimizer:
        """Create the `torch.optim` optimizer that updates `self.weights` and `self.bias`."""

    @abstractmethod
    def set_rates(self, factor: float) -> None:
        """Set the learning rates to `factor` times their initial values."""

    def after_step(self) -> None:
        """A hook that runs after every update, for example to apply the L1 penalty."""

    def after_last_epoch(self) -> None:
        """A hook that runs once when training ends, to adjust the final weights."""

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
        """Return this process's loss on `batches`, and keep it in `self.loss`.

        The parameters' `.grad` is set to `scale` times the loss's gradient, summed over all the
        processes of a distributed run.
        """
        objective = self.objective
        losses = []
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
    """PyTorch's own SGD or Adam, which is what runs on a GPU.

    The L2 penalty is passed as `weight_decay`. The L1 penalty is a proximal step after each update.
    """

    def make_optimizer(self, objective: Objective, settings: FitSettings) -> torch.optim.Optimizer:
        groups: list[dict] = [
            {"params": [self.weights], "weight_decay": objective.penalty.l2},
            {"params": [self.bias]},
        ]
        if settings.optimizer == "adam":
            return torch.optim.Adam(groups, fused=True)
        # Dampening makes the momentum a moving average, so its value does not change the step size.
        optimizer = torch.optim.SGD(groups, momentum=settings.momentum, dampening=settings.momentum)
        # Start that average at zero. PyTorch would start it at the whole first gradient.
        for parameter in self.weights, self.bias:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def set_rates(self, factor: float) -> None:
        weights, bias = self.optimizer.param_groups
        weights["lr"], bias["lr"] = self.lr * factor, self.bias_lr * factor * self.objective.bias

    def after_step(self) -> None:
        """Apply the L1 penalty, by soft-thresholding the weights by lr * l1.

        Adam scales each weight's step, so the threshold is scaled in the same way. Otherwise the
        fit would converge to the optimum of a different objective.
        """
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
        """Return the optimizer's state for a checkpoint, shaped like `nn.Linear`'s parameters."""
        weights, bias = self.optimizer.state[self.weights], self.optimizer.state[self.bias]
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


def build_torch_optimizer(
    settings: FitSettings, parameters: list[nn.Parameter]
) -> torch.optim.Optimizer:
    """Create the custom optimizer that `settings.optimizer` names, for these parameters."""
    target, arguments = instantiate.resolve("optimizer", settings.optimizer)
    if settings.lr is not None:
        arguments["lr"] = settings.lr
    try:
        optimizer = target(parameters, **arguments)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError("the object that it creates is not a torch.optim.Optimizer")
    except Exception as error:  # A user's class may raise anything.
        raise InputError(
            f"Cannot make the optimizer {instantiate.describe(settings.optimizer)}: "
            f"{str(error).rstrip('.')}. Check its name and its arguments."
        ) from None
    return optimizer


def check_optimizer(settings: FitSettings) -> None:
    """Raise InputError if the custom optimizer cannot be created with the given arguments."""
    build_torch_optimizer(settings, [nn.Parameter(torch.zeros(2, 2))])


class CustomOptimizer(AutogradOptimizer):
    """A user's `torch.optim` optimizer, which gets the gradient of the loss plus the penalty."""

    def __init__(self, model: SparseLinear, objective: Objective, settings: FitSettings) -> None:
        super().__init__(model, objective, settings)
        self.name = type(self.optimizer).__name__
        self.full_batch = isinstance(self.optimizer, _FULL_BATCH)
        if self.full_batch:
            self.max_steps = settings.epochs or AutogradOptimizer.max_steps
            objective.source.expect_many_gradients()

    def make_optimizer(self, objective: Objective, settings: FitSettings) -> torch.optim.Optimizer:
        self.bias.requires_grad_(objective.bias)
        self.parameters = [self.weights, self.bias] if objective.bias else [self.weights]
        optimizer = build_torch_optimizer(settings, self.parameters)
        self.rates = [group.get("lr") for group in optimizer.param_groups]
        return optimizer

    def _learning_rates(self) -> tuple[float, float]:
        rate = float(self.rates[0] or 0)
        return rate, rate

    def set_rates(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            if rate is not None and self.settings.schedule != "constant":
                group["lr"] = rate * factor

    def loss_and_gradient(self, batches: Iterable[Batch], scale: int) -> Tensor:
        """Set `.grad` to the gradient of the loss plus the penalty, and return that objective."""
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
        done = len(values) == _WINDOW and is_small(spread, value, self.settings.tolerance)
        if done:
            self.after_last_epoch()
        return StepResult(value, self.lr, done, float(self.gradient_norm()))

    def after_last_epoch(self) -> None:
        """Under an L1 penalty, zero the weights whose optimal value appears to be zero.

        Subgradient steps leave those weights small but not zero, and a proximal step is not
        possible without knowing the optimizer's step sizes. So we zero each weight that a Newton
        step on that weight alone would zero, and keep the result unless the objective rose.
        """
        objective = self.objective
        if not objective.penalty.l1:
            return
        theta = pack(self.model)
        point = objective.at(theta)
        pull = (theta * objective.curvature(theta) - point.gradient)[:-1].abs_()
        theta[:-1] *= pull > objective.penalty.l1
        if objective.value(theta[:-1], theta[-1]) <= point.value:
            unpack(theta, self.model)

    def state_dict(self) -> dict[str, Tensor]:
        # The state may nest numbers and lists, which safetensors can hold only as bytes.
        on_host = tree_map_only(Tensor, Tensor.cpu, self.optimizer.state_dict())
        buffer = io.BytesIO()
        torch.save(on_host, buffer)
        return self.state | {"torch": torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        buffer = io.BytesIO(state.pop("torch").numpy().tobytes())
        try:
            saved = torch.load(buffer, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"Cannot resume the optimizer {self.name} from its checkpoint. Its saved state has "
                "objects other than tensors and plain values, which are not safe to load. Train "
                "again without resuming."
            ) from None
        self.optimizer.load_state_dict(saved)
        self.state = state
