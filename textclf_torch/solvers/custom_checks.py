"""Checks a custom optimizer and loss before training. It imports PyTorch only if one is set."""

from textclf_torch.settings import instantiate
from textclf_torch.settings.fit import FitSettings


def check_custom(settings: FitSettings) -> None:
    """Import a custom optimizer and loss, and refuse them if their arguments are wrong."""
    if instantiate.is_custom(settings.optimizer):
        from textclf_torch.solvers.optimizers.custom import check_optimizer

        check_optimizer(settings)
    if settings.loss != "auto":
        from textclf_torch.solvers.objective.custom_loss import build_loss

        build_loss(settings.loss)
