"""Nonlinear conjugate gradients, which solves many L2 fits on one matrix at once, on any device.

The fits are stacked in one weight tensor, so an iteration takes two matrix products however many
fits there are. Tensors have the shape (rows or features, fits, labels). Each fit has its own step
length and its own stopping test, so its result is the same as if it had been solved alone. Under a
one-vs-rest loss, each label has its own step length too.

The line search applies Newton's method to the scores, so it needs no further matrix product. The
host reads no value during an iteration, and waits for a GPU only once in `WINDOW` iterations.
"""

import math

import torch
from torch import Tensor

from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import SMALLEST_OBJECTIVE, Optimizer, StepResult

# Convergence is judged by how much the objective fell over this many iterations.
WINDOW = 4
_NEWTON_STEPS = 2
# A Newton step can be huge where the curvature is near zero, so we limit how far it may move any
# score. That limit is called the reach. It starts at this value, and adapts like a trust region.
_FIRST_REACH = 8.0
# A relative rise of the objective up to this size counts as rounding error.
_ROUNDING = 1e-6
# The preconditioner treats the bias like a feature whose sum of squares over all rows is this many
# times the mean squared norm of a row.
_BIAS_ROWS = 20
# A row counts as long above this many times the median row's squared norm.
_LONG_ROW = 4
# The preconditioner uses this fraction of the diagonal of the loss's Hessian. With 0, features of
# very different scales converge slowly, and with 1, TF-IDF features converge slowly.
_DIAGONAL_SHARE = 0.02


class BatchedFits:
    """Minimises several objectives that have the same matrix, loss and `bias` flag.

    `weights` has shape (features, fits, labels), and `bias` has shape (1, fits, labels). They hold
    the starting point, and are updated in place.
    """

    def __init__(
        self, objectives: list[Objective], weights: Tensor, bias: Tensor, tolerances: list[float]
    ) -> None:
        batches = [next(objective.source.chunks()) for objective in objectives]
        self.features = batches[0].features
        self.loss = objectives[0].loss
        self.features.expect_many_gradients()
        self.weights, self.bias = weights, bias
        n_rows, n_fits = len(self.features), len(objectives)
        self.targets = batches[0].targets.repeat_interleave(n_fits, 0, output_size=n_rows * n_fits)
        row_weights = torch.broadcast_tensors(*(batch.weights for batch in batches))
        self.row_weights = torch.stack(row_weights, 1)
        strengths = [objective.penalty.l2 for objective in objectives]
        l2, self.tolerances = torch.tensor([strengths, tolerances], device="cpu").to(weights)
        self.l2 = l2.view(1, -1, 1)
        self.scale = None
        scales = [objective.scale for objective in objectives]
        if any(scale is not None for scale in scales):
            ones = weights.new_ones(()).expand_as(weights[:, 0])
            self.scale = torch.stack([ones if scale is None else scale for scale in scales], 1)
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
        """Set `rates` and `bias_rates`, the diagonal preconditioner that multiplies gradients."""
        n_rows = len(self.features)
        curvature = self.loss.max_curvature
        # Rows with a large norm count for less here. They are fitted within a few iterations, so
        # they should not decide the scaling for all other rows.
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
        """Run `n_iterations`, freeze the fits that have converged, and return each fit's result."""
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
        """Take one step in every fit. Return the steps' lengths and the predicted fall in loss."""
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
        """Return the Polak-Ribiere search directions of the weights and of the bias.

        The bias here is that of the centred model, (X - self.mean) W + b. `_iterate` converts its
        direction back for the uncentred features.
        """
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
        """Return how far to step along `direction`, and how much the objective should fall.

        `move` is the change in the scores for a step of length 1. If a fit's step would raise its
        objective, the length is 0, and that fit's next step is limited to a shorter distance.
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
        """Sum `values` over the weighted rows, from (rows * fits, k) to (1, fits, k)."""
        return (values.unflatten(0, self.row_weights.shape[:2]) * self.row_weights).sum(0, True)

    def _scaled(self, weights: Tensor) -> Tensor:
        return weights if self.scale is None else weights * self.scale

    def _product(self, weights: Tensor) -> Tensor:
        return (self.features @ weights.flatten(1)).unflatten(1, weights.shape[1:])


class ConjugateGradients(Optimizer):
    """Wraps `BatchedFits` for a single fit, so that it gets early stopping and checkpoints."""

    name = "conjugate gradients"

    def __init__(
        self, model: SparseLinear, objective: Objective, tolerance: float, max_steps: int | None
    ) -> None:
        super().__init__(model, objective)
        self.tolerance = tolerance
        self.max_steps = max_steps or self.max_steps
        self.batch: BatchedFits | None = None

    def advance(self, step: int) -> StepResult:
        # Create this at the first step, after any checkpoint has replaced the model's weights.
        if self.batch is None:
            weights, bias = self.model.table[:, None], self.model.bias.detach()[None, None]
            self.batch = BatchedFits([self.objective], weights, bias, [self.tolerance])
            self.batch.state |= self.state
            self.state = self.batch.state
        return self.batch.advance(min(WINDOW, self.max_steps - step))[0]
