"""The optimizers, and which of them a setting and an objective call for."""

from textclf_torch._core.settings import Settings
from textclf_torch._core.targets import is_custom
from textclf_torch.models.linear import SparseLinear
from textclf_torch.objective.batches import MemorySource
from textclf_torch.objective.objective import Objective
from textclf_torch.optimizers.base import Optimizer
from textclf_torch.optimizers.compiled_sgd import CompiledSGD
from textclf_torch.optimizers.custom import Custom
from textclf_torch.optimizers.dual import LOSSES, DualAscent
from textclf_torch.optimizers.fused import Fused
from textclf_torch.optimizers.lazy import Lazy
from textclf_torch.optimizers.lbfgs import LBFGS
from textclf_torch.optimizers.minibatch import Minibatch
from textclf_torch.optimizers.working_set import WorkingSet

# The dual solver's epochs grow with C |x|^2 times the loss's curvature. Past this, L-BFGS wins.
_MAX_DUAL_CONDITION = 50


def build_optimizer(
    settings: Settings, model: SparseLinear, objective: Objective, resumed: str | None = None
) -> Optimizer:
    """`resumed` names a checkpoint's optimizer. The dual solver cannot start from weights alone."""
    if is_custom(settings.optimizer):
        return Custom(model, objective, settings)
    if settings.optimizer == "sgd" and settings.lazy and CompiledSGD.suits(objective):
        return CompiledSGD(model, objective, settings)
    if settings.optimizer in ("sgd", "adam"):
        dense = Fused if model.bias.is_cpu else Minibatch
        return (Lazy if settings.lazy else dense)(model, objective, settings)
    source = objective.source
    if settings.optimizer == "auto" and isinstance(source, MemorySource):
        if objective.penalty.l1:
            return WorkingSet(model, objective, settings.tolerance)
        if resumed != LBFGS.name and _suits_dual(objective, source):
            return DualAscent(model, objective, settings.tolerance, settings.seed)
    return LBFGS(model, objective, settings.tolerance)


def _suits_dual(objective: Objective, source: MemorySource) -> bool:
    batch, l2 = source.batch, objective.penalty.l2
    if not (l2 and type(objective.loss) in LOSSES and source.ranks.size == 1):
        return False
    if not batch.weights.is_cpu:
        return False
    mean_norm = float((batch.weights * batch.features.squared_norms).mean())
    return objective.loss.max_curvature * mean_norm / l2 <= _MAX_DUAL_CONDITION
