"""Wraps a user's `loss(scores, targets)` as a `Loss`, so that every optimizer can minimise it."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from textclf_torch._core.gpu_failures import GpuInputError
from textclf_torch.errors import InputError
from textclf_torch.settings import instantiate as custom
from textclf_torch.solvers.objective.losses import CrossEntropy, Loss

Function = Callable[[Tensor, Tensor], Tensor]


def build_loss(setting: Any) -> Function:
    """Return the loss as a function of scores and targets, with PyTorch's reduction off."""
    target, arguments = custom.resolve("loss", setting)
    try:
        if (signature := _signature(target)) and "reduction" in signature.parameters:
            arguments["reduction"] = "none"
        if inspect.isclass(target):
            target, arguments = target(**arguments), {}
        elif isinstance(target, nn.Module):
            # Work on a copy, so that the user's object keeps its device and its reduction.
            target = copy.deepcopy(target)
            if hasattr(target, "reduction"):
                vars(target)["reduction"] = "none"
        if not callable(target):
            raise TypeError("it cannot be called")
        if signature := _signature(getattr(target, "forward", target)):
            signature.bind("scores", "targets", **arguments)
    except Exception as error:  # A user's class may raise anything.
        raise InputError(
            f"Cannot make the loss {custom.describe(setting)}: {str(error).rstrip('.')}. "
            "Check its arguments, and that it takes (scores, targets)."
        ) from None
    return partial(target, **arguments) if arguments else target


def _signature(target: Any) -> inspect.Signature | None:
    with suppress(TypeError, ValueError):  # A compiled function has none.
        return inspect.signature(target)
    return None


class CustomLoss(Loss):
    """Replaces the loss `built_in`, and takes the same form of targets. Slopes come from autograd.

    Curvatures still come from `built_in`: they only scale the steps, and do not move the optimum.
    """

    def __init__(
        self, setting: Any, built_in: Loss, n_outputs: int, binary: bool, device: torch.device
    ) -> None:
        self.built_in, self.max_curvature = built_in, built_in.max_curvature
        self.takes_indices = built_in.takes_indices
        function = build_loss(setting)
        if isinstance(function, nn.Module):
            function.to(device)
        # Test with more rows than labels, so that a wrong shape cannot pass by broadcasting.
        n_rows, random = n_outputs + 4, torch.Generator().manual_seed(0)
        scores = torch.randn(n_rows, n_outputs, generator=random).to(device)
        targets = torch.arange(n_rows, device=device) % (n_outputs + binary)
        if not self.takes_indices:
            targets = F.one_hot(targets, n_outputs + binary)[:, -n_outputs:].float()
        forms: list[Function] = [function]
        if not self.takes_indices:
            embedding = getattr(function, "func", function) is F.hinge_embedding_loss
            embedding |= isinstance(function, nn.HingeEmbeddingLoss)
            if embedding:
                forms = [partial(_with_margins, function)]
            else:
                forms.append(partial(_with_signs, function))
        if binary:
            # A binary model has one score, which can feed a softmax loss or a sigmoid loss.
            forms.insert(0, partial(_with_two_scores, function))
        errors, misleading = [], False
        for form in forms:
            try:
                self._adopt(form, scores, targets)
            except Exception as error:  # A user's function may raise anything.
                errors.append(str(error).rstrip("."))
                continue
            if self._prefers_right_answers(targets, n_outputs):
                return
            misleading = True
        if misleading:
            raise InputError(
                f"The loss {custom.describe(setting)} is not lower for the right answer than for "
                "a wrong one, so it would train a model that is wrong. A higher score must mean "
                "that a row has the label. Check its sign, and the form of targets that it takes."
            )
        given = "class indices, (rows,)" if self.takes_indices or binary else "0 or 1 in that shape"
        hint = ' For 0/1 targets, use `model="ovr"`.' * isinstance(built_in, CrossEntropy)
        raise (InputError if device.type == "cpu" else GpuInputError)(
            f"The loss {custom.describe(setting)} failed on trial scores: {errors[0]}. It gets "
            f"scores, (rows, labels), and targets that are {given}. It must return a value for "
            f"each row, or for each row and label.{hint}"
        )

    def _adopt(self, function: Function, scores: Tensor, targets: Tensor) -> None:
        """Use `function` as the loss. Raise unless it gives finite row values and a gradient."""
        self.function, output = function, function(scores, targets)
        if not output.ndim:
            # It reduces over rows, but row weights need a value per row, so call it on each row.
            self.function = torch.vmap(lambda row, target: function(row[None], target[None]))
        elif output.shape not in (scores.shape, (len(scores),), (len(scores), 1)):
            raise ValueError(f"it gave shape {tuple(output.shape)} for {tuple(scores.shape)}")
        values, slopes = self.values_and_slopes(scores, targets)
        if not (values.isfinite().all() and slopes.isfinite().all() and slopes.any()):
            raise ValueError("its values or its gradient are not finite, or the gradient is zero")
        reductions = torch.stack([values.mean(), values.sum()])
        if not output.ndim and not reductions.isclose(output.float(), rtol=1e-3).any():
            raise ValueError("it is not a mean or a sum over the rows")
        self.by_label = values.shape == scores.shape
        self.ignores_shift = bool(slopes.sum(1).abs().max() < 1e-5 * slopes.abs().max())

    def _prefers_right_answers(self, targets: Tensor, n_outputs: int) -> bool:
        """Whether wrong scores never lower the loss, and raise it for each kind of target."""
        if self.takes_indices:
            right = F.one_hot(targets, n_outputs).float()
            wrong, kinds = right.roll(1, 1), [targets >= 0]
        else:
            right, positive = targets - 0.5, targets[:, 0] > 0
            wrong, kinds = torch.cat([-right[:, :1], right[:, 1:]], 1), [positive, ~positive]
        rise = (self.values(wrong, targets) - self.values(right, targets)).sum(1)
        return bool((rise >= -1e-6).all()) and all((rise[rows] > 1e-6).any() for rows in kinds)

    def values(self, scores: Tensor, targets: Tensor) -> Tensor:
        if not len(scores):  # A rank may have no rows.
            return scores[:, :1]
        return self.function(scores, targets).reshape(len(scores), -1).to(scores.dtype)

    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        return self.values_and_slopes(scores, targets)[1]

    @torch.enable_grad()
    def values_and_slopes(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores.detach().requires_grad_()
        values = self.values(scores, targets)
        return values.detach(), torch.autograd.grad(values.sum(), scores)[0].contiguous()

    def curvatures(self, scores: Tensor, targets: Tensor) -> Tensor:
        return self.built_in.curvatures(scores, targets)

    def best_bias(self, shares: Tensor) -> Tensor:
        return self.built_in.best_bias(shares)

    def at_zero(self, targets: Tensor, n_outputs: int) -> float:
        scores = torch.zeros(len(targets), n_outputs, device=targets.device)
        return float(self.values(scores, targets).sum(1).abs().max()) if len(scores) else torch.inf


def _with_two_scores(function: Function, scores: Tensor, targets: Tensor) -> Tensor:
    values = function(torch.cat([-scores, scores], 1) / 2, targets[:, 0].long())
    return values.sum(1) if values.shape == (len(scores), 2) else values


def _with_signs(function: Function, scores: Tensor, targets: Tensor) -> Tensor:
    """Call a loss whose targets are -1 and 1, such as `SoftMarginLoss`."""
    return function(scores, 2 * targets - 1)


def _with_margins(function: Function, scores: Tensor, targets: Tensor) -> Tensor:
    """Call `HingeEmbeddingLoss` on the margins. With every target -1, it is the hinge loss."""
    return function(scores * (2 * targets - 1), -torch.ones_like(targets))
