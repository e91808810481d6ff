"""What each solver supports. The choices of solver and of device read this one table.

It imports nothing heavy, so that both are made before any text is counted.
"""

from typing import Literal, NamedTuple

from textclf_torch.settings.fit import FitSettings, takes_minibatches
from textclf_torch.settings.models import kind_of

# Where the training rows are: in one process's memory, in that of several ranks, or on disk.
Storage = Literal["memory", "ranks", "disk"]
_BUILT_IN_LOSSES = "log_loss", "squared_hinge"


class Solver(NamedTuple):
    """In `penalties`, "l1" is any penalty with an L1 term, and "l2" any other but none."""

    penalties: tuple[str, ...] = ("l2", "l1", "none")
    any_loss: bool = True
    storages: tuple[Storage, ...] = ("memory", "ranks", "disk")
    on_gpu: bool = True


# `optimizer="auto"` takes the first of the first four that supports the fit.
SOLVERS = {
    "dual": Solver(("l2",), any_loss=False, storages=("memory",), on_gpu=False),
    "cg": Solver(("l2",), any_loss=False, storages=("memory",)),
    "working_set": Solver(("l1",), storages=("memory", "ranks")),
    "lbfgs": Solver(),
    "minibatch": Solver(),
    "lazy": Solver(storages=("memory", "disk"), on_gpu=False),
    "naive_bayes": Solver(storages=("memory",)),
}


def choose_solver(settings: FitSettings, storage: Storage, *, on_gpu: bool) -> str:
    """Return the key in `SOLVERS` of the solver that was asked for, or else of the fastest."""
    if kind_of(settings).method == "naive_bayes":
        return "naive_bayes"
    if takes_minibatches(settings):
        return "lazy" if settings.lazy else "minibatch"
    if settings.optimizer != "auto":
        return str(settings.optimizer)
    return next(
        name
        for name, solver in SOLVERS.items()
        if (solver.on_gpu or not on_gpu) and not unsupported(name, settings, storage)
    )


def unsupported(name: str, settings: FitSettings, storage: Storage) -> str | None:
    """Return the first of "penalty", "loss" and "storage" that rules a solver out, or None."""
    solver = SOLVERS[name]
    penalty = "none" if settings.penalty == "none" else "l1" if l1_share(settings) else "l2"
    built_in = settings.loss == "auto" and kind_of(settings).loss in _BUILT_IN_LOSSES
    if penalty not in solver.penalties:
        return "penalty"
    if not (solver.any_loss or built_in):
        return "loss"
    return None if storage in solver.storages else "storage"


def l1_share(settings: FitSettings) -> float:
    """Return the share of the penalty's strength that goes to its L1 term."""
    return {"l1": 1.0, "elastic_net": settings.l1_ratio}.get(settings.penalty, 0.0)
