"""The optimizers, and `build_optimizer`, which creates one from the name of a solver."""

from textclf_torch.settings.fit import FitSettings
from textclf_torch.settings.instantiate import is_custom
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import Optimizer
from textclf_torch.solvers.optimizers.conjugate_gradients import ConjugateGradients
from textclf_torch.solvers.optimizers.dual import DualAscent
from textclf_torch.solvers.optimizers.lazy import CompiledLazySGD, LazySGDOrAdam
from textclf_torch.solvers.optimizers.lbfgs import LBFGS
from textclf_torch.solvers.optimizers.minibatch import FusedSGDOrAdam
from textclf_torch.solvers.optimizers.torch_optim import CustomOptimizer, TorchSGDOrAdam
from textclf_torch.solvers.optimizers.working_set import WorkingSet

# The dual solver needs more epochs as `_dual_condition` grows. Above this, L-BFGS is faster.
_MAX_DUAL_CONDITION = 50


def build_optimizer(
    solver: str,
    settings: FitSettings,
    model: SparseLinear,
    objective: Objective,
    resumed: str | None = None,
) -> Optimizer:
    """Create the optimizer that implements `solver`, such as "dual", "cg" or "minibatch".

    When training resumes, `resumed` is the name of the optimizer that wrote the checkpoint. L-BFGS
    and conjugate gradients run on any device, so their checkpoints are continued by the same
    optimizer, even where a new fit would use "dual" or "cg".
    """
    if solver in ("dual", "cg"):
        if resumed == LBFGS.name:
            solver = "lbfgs"
        elif resumed == ConjugateGradients.name:
            solver = "cg"
    match solver:
        case "minibatch" if is_custom(settings.optimizer):
            return CustomOptimizer(model, objective, settings)
        case "minibatch" if model.bias.is_cpu:
            return FusedSGDOrAdam(model, objective, settings)
        case "minibatch":
            return TorchSGDOrAdam(model, objective, settings)
        case "lazy" if settings.optimizer == "sgd" and CompiledLazySGD.supports(objective):
            return CompiledLazySGD(model, objective, settings)
        case "lazy":
            return LazySGDOrAdam(model, objective, settings)
        case "working_set":
            return WorkingSet(model, objective, settings.tolerance)
        case "cg":
            return ConjugateGradients(model, objective, settings.tolerance, settings.epochs)
        case "dual" if _dual_condition(objective) <= _MAX_DUAL_CONDITION:
            return DualAscent(model, objective, settings.tolerance, settings.seed)
    return LBFGS(model, objective, settings.tolerance)


def _dual_condition(objective: Objective) -> float:
    """Estimate the dual problem's condition number: max loss curvature * mean |x|^2 / l2."""
    batch = next(objective.source.chunks())
    mean_norm = float((batch.weights * batch.features.squared_norms).mean())
    return objective.loss.max_curvature * mean_norm / objective.penalty.l2
