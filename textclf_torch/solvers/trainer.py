"""The training loop, which is the same for every optimizer, device and source of batches."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tqdm import tqdm

from textclf_torch.errors import ConvergenceWarning, DivergenceError
from textclf_torch.model.model import FitResult
from textclf_torch.solvers.checkpoints import Checkpoints, Progress, SavedFit
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.optimizers.base import Optimizer, StepResult, pack, unpack
from textclf_torch.solvers.tracking import Tracker

# If a solver needs no gradient, one is computed for the log only up to this many weights. For a
# larger model, that would add a third to the time of the fit.
_MAX_WEIGHTS_FOR_GRADIENT = 200_000
# A function that scores the current layer on the validation rows. Its result includes "loss".
Validator = Callable[[SparseLinear], dict[str, float]]


class Callbacks(NamedTuple):
    """The tracker that logs a fit's progress, and the `Checkpoints` that save and restore it.

    Only the final fit of a run is logged and checkpointed. Temporary fits, such as those of folds,
    use `NO_CALLBACKS`.
    """

    tracker: Tracker | None = None
    checkpoints: Checkpoints | None = None

    @property
    def saved_fit(self) -> SavedFit:
        """The header of the checkpoint that is being resumed, or the defaults if there is none."""
        return self.checkpoints.saved_fit if self.checkpoints else SavedFit()


NO_CALLBACKS = Callbacks()


@dataclass(frozen=True)
class Trainer:
    """Steps an optimizer until it converges, stops early or reaches `max_steps`.

    A step is one epoch of a minibatch optimizer, or one iteration of a full-batch optimizer.
    """

    max_steps: int | None = None
    validate: Validator | None = None
    # Stop after this many steps with no better validation loss, and restore the best weights.
    patience: int | None = None
    tracker: Tracker | None = None
    checkpoints: Checkpoints | None = None
    verbose: bool = False

    def fit(self, optimizer: Optimizer) -> FitResult:
        model, objective = optimizer.model, optimizer.objective
        max_steps = self.max_steps or optimizer.max_steps
        checkpoints = self.checkpoints or Checkpoints(None)
        baseline = objective.loss.at_zero(next(objective.source.chunks()).targets, len(model.bias))
        progress = checkpoints.restore(optimizer) or Progress()
        bar = tqdm(
            desc=optimizer.name,
            initial=progress.steps,
            total=max_steps,
            disable=None if self.verbose else True,
            leave=False,
        )
        with bar, checkpoints.catching_interrupts():
            while not self._stop_reason(progress, max_steps):
                step = optimizer.advance(progress.steps)
                progress.steps += step.iterations
                progress.converged = step.converged
                if not math.isfinite(step.loss):
                    raise divergence(optimizer.name, step.loss)
                self._observe(optimizer, step, progress)
                bar.set_postfix_str(f"loss {step.loss:.5f}", refresh=False)
                bar.update(step.iterations)
                checkpoints.after_step(optimizer, progress)

        name = optimizer.name
        converged = progress.converged
        reason = self._stop_reason(progress, max_steps)
        optimizer.update_model()
        if progress.best_weights is not None:
            unpack(progress.best_weights, model)
            reason += f"; kept the weights of step {progress.best_step}, the best on validation"
        if optimizer.approximate:
            return FitResult(name, None, converged, progress.steps, reason, 0)
        value = objective.value(model.table, model.bias.detach())
        # The optimum is no worse than all-zero weights, so a far worse objective means divergence.
        if not value <= 10 * baseline:
            raise divergence(name, value)
        if not converged and not self._out_of_patience(progress):
            warn_of_no_convergence(name, progress.steps)
        if self.tracker:
            self.tracker.weights(progress.steps, model)
        nonzero = model.count_nonzero()
        return FitResult(name, value, converged, progress.steps, reason, nonzero, progress.curves)

    def _out_of_patience(self, progress: Progress) -> bool:
        return self.patience is not None and progress.steps - progress.best_step >= self.patience

    def _stop_reason(self, progress: Progress, max_steps: int) -> str:
        if progress.converged:
            return "converged"
        if self._out_of_patience(progress):
            return f"stopped early: no better validation loss in {self.patience} steps"
        return "reached the limit of steps" if progress.steps >= max_steps else ""

    def _observe(self, optimizer: Optimizer, step: StepResult, progress: Progress) -> None:
        """After a step, score the validation rows, keep the best weights and log the curves."""
        model = optimizer.model
        number = progress.steps
        scalars = {"train/loss": step.loss}
        # Logging all the weights can cost more than a step, so it happens at steps 1, 4, 16...
        log_weights = self.tracker is not None and math.log2(number) % 2 == 0
        if self.validate or log_weights:
            optimizer.update_model()
        if self.validate:
            scores = self.validate(model)
            scalars |= {f"validation/{name}": score for name, score in scores.items()}
            if self.patience is not None and scores["loss"] < progress.best_loss:
                progress.best_loss, progress.best_step = scores["loss"], number
                progress.best_weights = pack(model)
        for name, value in scalars.items():
            progress.curves.setdefault(name, []).append((number, value))
        if self.tracker is None:
            return
        scalars["train/learning_rate"] = step.learning_rate
        is_small = model.table.numel() <= _MAX_WEIGHTS_FOR_GRADIENT
        if step.gradient_norm is not None:
            scalars["train/gradient_norm"] = step.gradient_norm
        elif log_weights and is_small and optimizer.objective.source.ranks.size == 1:
            # Skipped with several processes: all must help to compute a gradient, but only rank 0
            # has a tracker and would reach this line.
            gradient = optimizer.objective.at(pack(model)).gradient
            scalars["train/gradient_norm"] = float(gradient.norm())
        self.tracker.scalars(number, scalars)
        if log_weights:
            self.tracker.weights(number, model)


def warn_of_no_convergence(solver: str, n_steps: int) -> None:
    warnings.warn(
        f"{solver} had not converged after {n_steps} steps. "
        "Try more `epochs`, or a stronger penalty (a smaller `C`).",
        ConvergenceWarning,
        stacklevel=3,
    )


def divergence(solver: str, loss: float) -> DivergenceError:
    return DivergenceError(
        f"Training diverged: the objective under {solver} reached {loss:.3g}. "
        "Try a smaller `lr` (or leave it unset), or scale the features down."
    )
