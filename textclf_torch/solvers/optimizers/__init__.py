"""Builds the optimizer that implements each solver of `settings/solver_choice.py`."""

from textclf_torch.settings.fit import FitSettings
from textclf_torch.settings.instantiate import is_custom
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.optimizers.base import Optimizer
from textclf_torch.solvers.optimizers.compiled_sgd import CompiledLazySGD
from textclf_torch.solvers.optimizers.conjugate_gradients import ConjugateGradients
from textclf_torch.solvers.optimizers.custom import CustomOptimizer
from textclf_torch.solvers.optimizers.dual import DualAscent
from textclf_torch.solvers.optimizers.fused import FusedSGDOrAdam
from textclf_torch.solvers.optimizers.lazy import LazySGDOrAdam
from textclf_torch.solvers.optimizers.lbfgs import LBFGS
from textclf_torch.solvers.optimizers.minibatch import TorchSGDOrAdam
from textclf_torch.solvers.optimizers.working_set import WorkingSet

# The dual solver's epochs grow with C |x|^2 times the loss's curvature. Past this, L-BFGS wins.
_MAX_DUAL_CONDITION = 50


def build_optimizer(
    solver: str,
    settings: FitSettings,
    model: SparseLinear,
    objective: Objective,
    resumed: str | None = None,
) -> Optimizer:
    """`resumed` names a checkpoint's optimizer, which is used again if it runs on every device."""
    if solver in ("dual", "cg"):
        solver = {LBFGS.name: "lbfgs", ConjugateGradients.name: "cg"}.get(resumed or "", solver)
    match solver:
        case "minibatch" if is_custom(settings.optimizer):
            return CustomOptimizer(model, objective, settings)
        case "minibatch":
            kind = FusedSGDOrAdam if model.bias.is_cpu else TorchSGDOrAdam
            return kind(model, objective, settings)
        case "lazy":
            compiled = settings.optimizer == "sgd" and CompiledLazySGD.supports(objective)
            return (CompiledLazySGD if compiled else LazySGDOrAdam)(model, objective, settings)
        case "working_set":
            return WorkingSet(model, objective, settings.tolerance)
        case "cg":
            return ConjugateGradients(model, objective, settings.tolerance, settings.epochs)
        case "dual" if _dual_condition(objective) <= _MAX_DUAL_CONDITION:
            return DualAscent(model, objective, settings.tolerance, settings.seed)
    return LBFGS(model, objective, settings.tolerance)


def _dual_condition(objective: Objective) -> float:
    batch = next(objective.source.chunks())
    mean_norm = float((batch.weights * batch.features.squared_norms).mean())
    return objective.loss.max_curvature * mean_norm / objective.penalty.l2
