"""Solves many L2 fits on one matrix at once by nonlinear conjugate gradients, on any device.

The fits are columns of one weight tensor, so an iteration is two products however many there
are. Tensors have the shape (rows or features, fits, labels). Each fit has its own step length and
stops by itself, so it ends where it would have ended alone. Under one-vs-rest losses, each
label has its own step length too.

The step length comes from Newton's method on the scores, which needs no further product. The host
reads no value during an iteration, so it waits for the device only once in `WINDOW` iterations.
"""

import math

import torch
from torch import Tensor

from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import SMALLEST_OBJECTIVE, Optimizer, StepResult

# Convergence is judged on the total gain of this many iterations.
WINDOW = 4
_NEWTON_STEPS = 2
# The first limit on how far a Newton step moves a score, since curvature can be near zero.
_FIRST_REACH = 8.0
# A relative rise of the objective up to this size counts as rounding error.
_ROUNDING = 1e-6
# The bias is scaled like a feature whose sum of squares is this many times the mean row's.
_BIAS_ROWS = 20
# A row counts as long above this many times the median row's squared norm.
_LONG_ROW = 4
# The preconditioner uses this fraction of the loss's Hessian diagonal. With 0, columns of unequal
# scale converge slowly. With 1, TF-IDF features do.
_DIAGONAL_SHARE = 0.02


class BatchedFits:
    """Minimises several objectives that have the same matrix, loss and `bias` flag.

    `weights` and `bias` hold the starting point, and are updated in place.
    """

    def __init__(
        self, objectives: list[Objective], weights: Tensor, bias: Tensor, tolerances: list[float]
    ) -> None:
        batches = [next(one.source.chunks()) for one in objectives]
        self.features, self.loss = batches[0].features, objectives[0].loss
        self.features.expect_many_gradients()
        self.weights, self.bias = weights, bias
        n_rows, n_fits = len(self.features), len(objectives)
        self.targets = batches[0].targets.repeat_interleave(n_fits, 0, output_size=n_rows * n_fits)
        self.row_weights = torch.stack(torch.broadcast_tensors(*(b.weights for b in batches)), 1)
        numbers = torch.tensor([[one.penalty.l2 for one in objectives], tolerances], device="cpu")
        l2, self.tolerances = numbers.to(weights)
        self.l2 = l2.view(1, -1, 1)
        self.scale = None
        if any(one.scale is not None for one in objectives):
            ones = weights.new_ones(()).expand_as(weights[:, 0])
            self.scale = torch.stack([ones if o.scale is None else o.scale for o in objectives], 1)
        self._precondition(objectives[0].bias)
        scores = self._product(self._scaled(weights)).add_(bias)
        loss = self._loss(scores)
        self.state = {
            "scores": scores,
            "loss": loss,
            "direction": torch.zeros_like(weights),
            "gradient": torch.zeros_like(weights),
            "bias_direction": torch.zeros_like(bias),
            "bias_gradient": torch.zeros_like(bias),
            # The last gradient's squared, preconditioned norm. Infinity restarts the method.
            "size": torch.full_like(loss, math.inf),
            "reach": torch.full_like(loss, _FIRST_REACH),
            "active": torch.ones_like(self.l2, dtype=torch.bool),
        }

    def _precondition(self, has_bias: bool) -> None:
        """Set `rates` and `bias_rates`, the factors that scale the gradients."""
        n_rows, curvature = len(self.features), self.loss.max_curvature
        # Weight long rows down: they are soon fitted, and must not set the scales for the rest.
        norms = self.features.squared_norms
        median = norms.masked_fill(norms == 0, math.nan).nanmedian()
        fractions = (_LONG_ROW * median / norms).nan_to_num_(1).clamp_(max=1)
        fractions /= fractions.sum()
        # With a bias the features can be centred, which removes the most ill-conditioned direction.
        self.mean = self.features.transposed_product(fractions * has_bias)
        squares = self.features.squared().transposed_product(fractions).sub_(self.mean.square())
        variances = squares.clamp_(min=0)[:, :, None]
        if self.scale is not None:
            variances = self.scale.square().mul_(variances)
        self.rates = (variances * (_DIAGONAL_SHARE * curvature / self.l2)).add_(1).reciprocal_()
        mean_norm = (variances * self.rates).sum(0, True)
        self.bias_rates = has_bias * (self.l2 / curvature + _BIAS_ROWS * mean_norm / n_rows)

    def advance(self, n_iterations: int) -> list[StepResult]:
        """Iterate, and stop the fits that had too little to gain. Return each fit's result."""
        state = self.state
        lengths, gains = zip(*(self._iterate() for _ in range(n_iterations)), strict=True)
        values = (state["loss"] + self.l2 / 2 * self._dot(self.weights, self.weights)).sum((0, 2))
        if n_iterations == WINDOW:
            min_gain = self.tolerances * values.clamp(min=SMALLEST_OBJECTIVE)
            state["active"] &= (torch.cat(gains).sum((0, 2)) > min_gain).view(1, -1, 1)
        norms = torch.linalg.vector_norm(state["gradient"], dim=(0, 2))
        statistics = values, lengths[-1].mean((0, 2)), state["active"].flatten().float(), norms
        return [
            StepResult(value, length, not active, norm, n_iterations)
            for value, length, active, norm in torch.stack(statistics, 1).tolist()
        ]

    def _iterate(self) -> tuple[Tensor, Tensor]:
        """Take a step. Return its length, and the gain that Newton's method predicted."""
        state = self.state
        direction, bias_direction = self._direction()
        scaled = self._scaled(direction)
        bias_move = bias_direction - (self.mean.T @ scaled.flatten(1)).view_as(self.bias)
        move = self._product(scaled).add_(bias_move)
        del scaled
        length, gain = self._line_search(direction, move)
        self.weights.addcmul_(length, direction)
        self.bias.addcmul_(length, bias_move)
        state["scores"].addcmul_(length, move)
        return length, gain

    def _direction(self) -> tuple[Tensor, Tensor]:
        """Return Polak and Ribiere's direction for the weights, and for the centred bias."""
        state = self.state
        slopes = self.loss.slopes(state["scores"].flatten(0, 1), self.targets)
        slopes = slopes.view_as(state["scores"]).mul_(self.row_weights).flatten(1)
        totals = slopes.sum(0, True)
        gradient = self.features.transposed_product(slopes).addcmul_(self.mean, totals, value=-1)
        gradient, bias_gradient = gradient.view_as(self.weights), totals.view_as(self.bias)
        if self.scale is not None:
            gradient *= self.scale
        gradient.addcmul_(self.weights, self.l2)
        ascent, bias_ascent = gradient * self.rates, bias_gradient * self.bias_rates
        size = self._dot(ascent, gradient) + self._dot(bias_ascent, bias_gradient)
        overlap = self._dot(ascent, state["gradient"])
        overlap += self._dot(bias_ascent, state["bias_gradient"])
        beta = ((size - overlap) / state["size"]).nan_to_num_(0, 0, 0).relu_()
        state.update(gradient=gradient, bias_gradient=bias_gradient, size=size)
        direction = state["direction"].mul_(beta).sub_(ascent)
        return direction, state["bias_direction"].mul_(beta).sub_(bias_ascent)

    def _line_search(self, direction: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
        """Return the length of a step that changes the scores by `move`, and the expected gain.

        No step raises the objective. Where one would, none is taken, and the next is shorter.
        """
        state, scores = self.state, self.state["scores"]
        penalty_slope = self.l2 * self._dot(self.weights, direction)
        penalty_curvature = self.l2 * self._dot(direction, direction)
        largest = move.abs().amax(self._shared_dims, True)
        longest, length = state["reach"] / largest, torch.zeros_like(largest)
        for step in range(_NEWTON_STEPS):
            at = scores.addcmul(length, move) if step else scores
            parts = self.loss.derivatives_along(at.flatten(0, 1), self.targets, move.flatten(0, 1))
            slope, curvature = map(self._sum_over_rows, parts)
            slope += penalty_slope + length * penalty_curvature
            newton = (-slope / (curvature + penalty_curvature)).nan_to_num_(0, 0, 0)
            if step == 0:
                gain = -slope * newton / 2
            else:
                # After an overshoot, the minimum lies between this point and the start.
                newton = newton.where(newton * length > -0.9 * length * length, -length / 2)
            length = length + newton.clamp(-longest, longest)
        loss = self._loss(scores.addcmul(length, move))
        rise = loss - state["loss"] + length * (penalty_slope + length * penalty_curvature / 2)
        good = rise <= _ROUNDING * state["loss"]
        wider = state["reach"].where(newton.abs() < longest, 4 * state["reach"])
        state["reach"] = wider.where(good, length.abs() * largest / 4)
        state["size"].masked_fill_(~good, math.inf)
        taken = good & state["active"]
        state["loss"] = loss.where(taken, state["loss"])
        return length.masked_fill_(~taken, 0), gain

    def _loss(self, scores: Tensor) -> Tensor:
        return self._sum_over_rows(self.loss.values(scores.flatten(0, 1), self.targets))

    @property
    def _shared_dims(self) -> tuple[int, ...]:
        """The dimensions that share a step length: the rows and, under a softmax, the labels."""
        return (0, 2) if self.loss.takes_indices else (0,)

    def _dot(self, left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(self._shared_dims, True)

    def _sum_over_rows(self, values: Tensor) -> Tensor:
        """Return the weighted sum of a loss's values, which come as (rows x fits, 1 or labels)."""
        return (values.unflatten(0, self.row_weights.shape[:2]) * self.row_weights).sum(0, True)

    def _scaled(self, weights: Tensor) -> Tensor:
        return weights if self.scale is None else weights * self.scale

    def _product(self, weights: Tensor) -> Tensor:
        return (self.features @ weights.flatten(1)).unflatten(1, weights.shape[1:])


class ConjugateGradients(Optimizer):
    """Runs a single fit under the trainer, which adds curves, early stopping and checkpoints."""

    name = "conjugate gradients"

    def __init__(
        self, model: SparseLinear, objective: Objective, tolerance: float, max_steps: int | None
    ) -> None:
        super().__init__(model, objective)
        self.tolerance, self.max_steps = tolerance, max_steps or self.max_steps
        self.batch: BatchedFits | None = None

    def advance(self, step: int) -> StepResult:
        # Create this at the first step, after any checkpoint has replaced the model's weights.
        if self.batch is None:
            weights, bias = self.model.table[:, None], self.model.bias.detach()[None, None]
            self.batch = BatchedFits([self.objective], weights, bias, [self.tolerance])
            self.batch.state |= self.state
            self.state = self.batch.state
        return self.batch.advance(min(WINDOW, self.max_steps - step))[0]
