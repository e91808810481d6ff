"""A user's `loss(scores, targets)` as a `Loss`, so that every optimizer can minimise it."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
            # The user's own object keeps its device and its reduction.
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
    """Takes the place of `usual`, and its form of targets. Slopes come from autograd.

    The curvatures stay those of `usual`: they only scale the steps, and do not move the optimum.
    """

    def __init__(
        self, setting: Any, usual: Loss, n_outputs: int, binary: bool, device: torch.device
    ) -> None:
        self.usual, self.max_curvature = usual, usual.max_curvature
        self.takes_indices = usual.takes_indices
        function = build_loss(setting)
        if isinstance(function, nn.Module):
            function.to(device)
        # More rows than labels, so that a loss of the wrong form cannot pass by broadcasting.
        n_rows, random = n_outputs + 4, torch.Generator().manual_seed(0)
        scores = torch.randn(n_rows, n_outputs, generator=random).to(device)
        targets = torch.arange(n_rows, device=device) % (n_outputs + binary)
        if not self.takes_indices:
            targets = F.one_hot(targets, n_outputs + binary)[:, -n_outputs:].float()
        forms: list[Function] = [function]
        if not self.takes_indices:
            embedding = getattr(function, "func", function) is F.hinge_embedding_loss
            embedding |= isinstance(function, nn.HingeEmbeddingLoss)
            forms = (
                [partial(_of_margins, function)]
                if embedding
                else [function, partial(_of_signs, function)]
            )
        if binary:
            # One score for two classes suits a softmax's loss as well as a sigmoid's.
            forms.insert(0, partial(_of_two_classes, function))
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
        hint = ' For 0/1 targets, use `model="ovr"`.' * isinstance(usual, CrossEntropy)
        raise InputError(
            f"The loss {custom.describe(setting)} failed on trial scores: {errors[0]}. It gets "
            f"scores, (rows, labels), and targets that are {given}. It must return a value for "
            f"each row, or for each row and label.{hint}"
        )

    def _adopt(self, function: Function, scores: Tensor, targets: Tensor) -> None:
        """Use a function if it gives finite values by row, with a gradient. Otherwise raise."""
        self.function, whole = function, function(scores, targets)
        if not whole.ndim:
            # It has reduced over the rows, which have weights. So each row is a batch of its own.
            self.function = torch.vmap(lambda row, target: function(row[None], target[None]))
        elif whole.shape not in (scores.shape, (len(scores),), (len(scores), 1)):
            raise ValueError(f"it gave shape {tuple(whole.shape)} for {tuple(scores.shape)}")
        values, slopes = self.values_and_slopes(scores, targets)
        if not (values.isfinite().all() and slopes.isfinite().all() and slopes.any()):
            raise ValueError("its values or its gradient are not finite, or the gradient is zero")
        reductions = torch.stack([values.mean(), values.sum()])
        if not whole.ndim and not reductions.isclose(whole.float(), rtol=1e-3).any():
            raise ValueError("it is not a mean or a sum over the rows")
        self.by_label = values.shape == scores.shape
        self.ignores_shift = bool(slopes.sum(1).abs().max() < 1e-5 * slopes.abs().max())

    def _prefers_right_answers(self, targets: Tensor, n_outputs: int) -> bool:
        """Whether a wrong score never loses less than a right one, and each target's loses more."""
        if self.takes_indices:
            right = F.one_hot(targets, n_outputs).float()
            wrong, kinds = right.roll(1, 1), [targets >= 0]
        else:
            right, own = targets - 0.5, targets[:, 0] > 0
            wrong, kinds = torch.cat([-right[:, :1], right[:, 1:]], 1), [own, ~own]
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
        return self.usual.curvatures(scores, targets)

    def best_bias(self, shares: Tensor) -> Tensor:
        return self.usual.best_bias(shares)

    def untrained(self, targets: Tensor, n_outputs: int) -> float:
        scores = torch.zeros(len(targets), n_outputs, device=targets.device)
        return float(self.values(scores, targets).sum(1).abs().max()) if len(scores) else torch.inf


def _of_two_classes(function: Function, scores: Tensor, targets: Tensor) -> Tensor:
    values = function(torch.cat([-scores, scores], 1) / 2, targets[:, 0].long())
    return values.sum(1) if values.shape == (len(scores), 2) else values


def _of_signs(function: Function, scores: Tensor, targets: Tensor) -> Tensor:
    """For a loss such as `SoftMarginLoss`, whose targets are -1 and 1."""
    return function(scores, 2 * targets - 1)


def _of_margins(function: Function, scores: Tensor, targets: Tensor) -> Tensor:
    """`HingeEmbeddingLoss` takes distances, and is the hinge of those whose target is -1."""
    return function(scores * (2 * targets - 1), -torch.ones_like(targets))
