"""The built-in losses, and `CustomLoss`, which gives a user's loss the same interface.

Scores have the shape (n, k), for n rows and k outputs. A loss's "slopes" are its first derivatives
with respect to the scores, and its "curvatures" are its second derivatives.
"""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from textclf_torch._core.failures import GpuInputError
from textclf_torch.errors import InputError
from textclf_torch.settings import instantiate

_Function = Callable[[Tensor, Tensor], Tensor]


class Loss(ABC):
    # The largest second derivative that the loss has in any one score.
    max_curvature: float
    # Whether targets are class indices, (n,). Otherwise they are 0 or 1 for each output, (n, k).
    takes_indices = False
    # Whether adding a constant to all of a row's scores leaves the loss unchanged.
    ignores_shift = False

    @abstractmethod
    def values(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each row, (n, 1), or of each row and label, (n, k)."""

    @abstractmethod
    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return d loss / d score, (n, k)."""

    def values_and_slopes(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.values(scores, targets), self.slopes(scores, targets)

    @abstractmethod
    def curvatures(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Return d2 loss / d score2, (n, k)."""

    def derivatives_along(
        self, scores: Tensor, targets: Tensor, move: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the first and second derivatives in t of loss(scores + t * move), at t = 0."""
        second = self.curvatures(scores, targets).mul_(move).mul_(move)
        return self.slopes(scores, targets).mul_(move), second

    @abstractmethod
    def best_bias(self, shares: Tensor) -> Tensor:
        """Return the bias that minimises the loss when all weights are zero, (k,).

        `shares` has the fraction of the rows that have each label.
        """

    def at_zero(self, targets: Tensor, n_outputs: int) -> float:
        """Return the largest loss that a row can have when all its scores are zero.

        The built-in losses have the same value there for every target, so one row is enough.
        """
        scores = torch.zeros(1, n_outputs, device=targets.device)
        return float(self.values(scores, targets.new_zeros(1, *targets.shape[1:])).sum())


class CrossEntropy(Loss):
    max_curvature = 0.25
    takes_indices = ignores_shift = True

    def values(self, scores: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(scores, targets, reduction="none")[:, None]

    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        return self.values_and_slopes(scores, targets)[1]

    def values_and_slopes(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logs = scores.log_softmax(1)
        gold = targets[:, None]
        values = -logs.gather(1, gold)
        return values, logs.exp_().scatter_add_(1, gold, -torch.ones_like(values))

    def curvatures(self, scores: Tensor, targets: Tensor) -> Tensor:
        probabilities = scores.softmax(1)
        return probabilities * (1 - probabilities)

    def derivatives_along(
        self, scores: Tensor, targets: Tensor, move: Tensor
    ) -> tuple[Tensor, Tensor]:
        probabilities = scores.softmax(1)
        centred = move - (probabilities * move).sum(1, keepdim=True)
        first = -centred.gather(1, targets[:, None])
        return first, centred.square_().mul_(probabilities).sum(1, keepdim=True)

    def best_bias(self, shares: Tensor) -> Tensor:
        return shares.log() - shares.log().mean()


class BinaryCrossEntropy(Loss):
    max_curvature = 0.25

    def values(self, scores: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(scores, targets, reduction="none")

    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        return scores.sigmoid().sub_(targets)

    def curvatures(self, scores: Tensor, targets: Tensor) -> Tensor:
        probabilities = scores.sigmoid()
        return probabilities * (1 - probabilities)

    def best_bias(self, shares: Tensor) -> Tensor:
        return shares.logit()


class SquaredHinge(Loss):
    """max(0, 1 - y score)^2 with y = 2 target - 1."""

    max_curvature = 2.0

    def values(self, scores: Tensor, targets: Tensor) -> Tensor:
        return F.relu(1 - (2 * targets - 1) * scores).square()

    def slopes(self, scores: Tensor, targets: Tensor) -> Tensor:
        signs = 2 * targets - 1
        return -2 * signs * F.relu(1 - signs * scores)

    def curvatures(self, scores: Tensor, targets: Tensor) -> Tensor:
        return 2 * ((2 * targets - 1) * scores <= 1).to(scores.dtype)

    def best_bias(self, shares: Tensor) -> Tensor:
        return 2 * shares - 1


LOSSES: dict[str, Loss] = {"log_loss": BinaryCrossEntropy(), "squared_hinge": SquaredHinge()}


def build_loss(setting: Any) -> _Function:
    """Turn the `loss` setting into a function of (scores, targets).

    A loss that has a `reduction` option gets `reduction="none"`, so that rows can be weighted.
    """
    target, arguments = instantiate.resolve("loss", setting)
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
            f"Cannot make the loss {instantiate.describe(setting)}: {str(error).rstrip('.')}. "
            "Check its arguments, and that it takes (scores, targets)."
        ) from None
    return partial(target, **arguments) if arguments else target


def _signature(target: Any) -> inspect.Signature | None:
    with suppress(TypeError, ValueError):  # A compiled function has no signature.
        return inspect.signature(target)
    return None


class CustomLoss(Loss):
    """A user's loss function as a `Loss`, with slopes from autograd.

    `built_in` is the loss that the model would use otherwise. It decides the form of the targets,
    and supplies the curvatures, which only scale the steps and do not move the optimum. The
    constructor tries the usual calling conventions on random scores, such as targets of 0/1 or of
    -1/1. It keeps the first convention in which right answers have a lower loss than wrong ones.
    """

    def __init__(
        self, setting: Any, built_in: Loss, n_outputs: int, binary: bool, device: torch.device
    ) -> None:
        self.built_in = built_in
        self.max_curvature = built_in.max_curvature
        self.takes_indices = built_in.takes_indices
        function = build_loss(setting)
        if isinstance(function, nn.Module):
            function.to(device)
        # Test with more rows than labels, so that a wrong shape cannot pass by broadcasting.
        n_rows = n_outputs + 4
        random = torch.Generator().manual_seed(0)
        scores = torch.randn(n_rows, n_outputs, generator=random).to(device)
        targets = torch.arange(n_rows, device=device) % (n_outputs + binary)
        if not self.takes_indices:
            targets = F.one_hot(targets, n_outputs + binary)[:, -n_outputs:].float()
        forms: list[_Function] = [function]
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
        errors = []
        misleading = False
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
                f"The loss {instantiate.describe(setting)} is not lower for the right answer than "
                "for a wrong one, so it would train a bad model. A higher score must mean that a "
                "row has the label. Check the loss's sign, and the form of targets that it takes."
            )
        given = "class indices, (rows,)" if self.takes_indices or binary else "0 or 1 in that shape"
        hint = ""
        if isinstance(built_in, CrossEntropy):
            hint = ' For 0/1 targets, use `model="ovr"`.'
        error_type = InputError if device.type == "cpu" else GpuInputError
        raise error_type(
            f"The loss {instantiate.describe(setting)} failed on trial scores: {errors[0]}. "
            f"It is called with scores of shape (rows, labels), and targets that are {given}. "
            f"It must return a value for each row, or for each row and label.{hint}"
        )

    def _adopt(self, function: _Function, scores: Tensor, targets: Tensor) -> None:
        """Use `function` as the loss. Raise an error unless its values and gradient are usable."""
        self.function = function
        output = function(scores, targets)
        if not output.ndim:
            # It reduces over rows, but row weights need a value per row, so call it on each row.
            self.function = torch.vmap(lambda row, target: function(row[None], target[None]))
        elif output.shape not in (scores.shape, (len(scores),), (len(scores), 1)):
            raise ValueError(
                f"it gave shape {tuple(output.shape)} for scores of shape {tuple(scores.shape)}"
            )
        values, slopes = self.values_and_slopes(scores, targets)
        if not (values.isfinite().all() and slopes.isfinite().all() and slopes.any()):
            raise ValueError("its values or its gradient are not finite, or the gradient is zero")
        reductions = torch.stack([values.mean(), values.sum()])
        if not output.ndim and not reductions.isclose(output.float(), rtol=1e-3).any():
            raise ValueError("it returns one number, which is not a mean or a sum over the rows")
        self.by_label = values.shape == scores.shape
        self.ignores_shift = bool(slopes.sum(1).abs().max() < 1e-5 * slopes.abs().max())

    def _prefers_right_answers(self, targets: Tensor, n_outputs: int) -> bool:
        """Whether scores for a wrong label give a higher loss than scores for the true label.

        With 0/1 targets, that must hold both for a positive row and for a negative row.
        """
        if self.takes_indices:
            right = F.one_hot(targets, n_outputs).float()
            wrong = right.roll(1, 1)
            kinds = [targets >= 0]
        else:
            right = targets - 0.5
            wrong = torch.cat([-right[:, :1], right[:, 1:]], 1)
            positive = targets[:, 0] > 0
            kinds = [positive, ~positive]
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


def _with_two_scores(function: _Function, scores: Tensor, targets: Tensor) -> Tensor:
    """Call a softmax loss for a binary model, by turning each score s into (-s / 2, s / 2)."""
    values = function(torch.cat([-scores, scores], 1) / 2, targets[:, 0].long())
    return values.sum(1) if values.shape == (len(scores), 2) else values


def _with_signs(function: _Function, scores: Tensor, targets: Tensor) -> Tensor:
    """Call a loss whose targets are -1 and 1, such as `SoftMarginLoss`."""
    return function(scores, 2 * targets - 1)


def _with_margins(function: _Function, scores: Tensor, targets: Tensor) -> Tensor:
    """Call `HingeEmbeddingLoss` so that it gives the hinge loss of y * score, for y = -1 or 1."""
    return function(scores * (2 * targets - 1), -torch.ones_like(targets))
