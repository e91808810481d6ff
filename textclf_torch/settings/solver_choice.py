"""`SOLVERS`: the table of what each solver supports, and of what it costs on a GPU.

The checks of the settings, the choice of solver and the choice of device all read this table. The
module imports neither NumPy nor PyTorch, so it can be used before any data is read.
"""

import math
from typing import Literal, NamedTuple

from textclf_torch.settings.fit import FitSettings, kind_of, takes_minibatches

# Where the training rows are kept: in the memory of one process, divided among the memory of
# several processes (torch.distributed ranks), or on disk.
Storage = Literal["memory", "ranks", "disk"]
_BUILT_IN_LOSSES = "log_loss", "squared_hinge"
# CUDA's radix sort, which transposes the matrix, needs this much scratch space for each entry.
_SORT_BYTES = 16
# Each entry of a dense block is also held in a squared or shuffled copy, and `model="auto"` makes
# another copy of some columns.
_DENSE_BYTES = 12
# The bytes of offsets, norms, means and targets, which do not grow with the number of outputs.
_FEATURE_BYTES = 20
_ROW_BYTES = 48
# L-BFGS remembers at most this many steps, and fewer if they would hold too many numbers.
_HISTORY = 8
_HISTORY_NUMBERS = 100_000_000


class Footprint(NamedTuple):
    """A solver's peak use of GPU memory, with its most demanding settings.

    `value_bytes` is the cost of each non-zero entry of the feature matrix. `weight_copies` counts
    float32 arrays of shape (features, outputs), and `score_copies` those of shape (rows, outputs).
    The figures were measured on the simulated device of tests/devices, whose tests check them.
    """

    value_bytes: int
    weight_copies: int
    score_copies: int


class Solver(NamedTuple):
    """The fits that one solver supports.

    In `penalties`, "l1" stands for any penalty with an L1 term, such as the elastic net, and "l2"
    for a pure L2 penalty. `any_loss` is false if only the built-in losses work. `footprint` is None
    for a solver that cannot run on a GPU.

    `min_gpu_size` applies to a fit that would use this solver on the CPU: `device="auto"` moves it
    to a GPU only if its `FitSize.size` is at least that. At that size the CPU needs a few seconds,
    which is as long as CUDA takes to start. scripts/check_gpu times both.
    """

    penalties: tuple[str, ...] = ("l2", "l1", "none")
    any_loss: bool = True
    storages: tuple[Storage, ...] = ("memory", "ranks", "disk")
    footprint: Footprint | None = None
    min_gpu_size: float = 5_000_000

    @property
    def on_gpu(self) -> bool:
        return self.footprint is not None


# `optimizer="auto"` tries dual, cg, working_set and lbfgs in order, and uses the first that
# supports the penalty, the loss, the storage and the device.
SOLVERS = {
    "dual": Solver(("l2",), any_loss=False, storages=("memory",), min_gpu_size=50_000_000),
    "cg": Solver(("l2",), any_loss=False, storages=("memory",), footprint=Footprint(33, 10, 15)),
    # Its inner L-BFGS covers only some features, and is counted as six copies of all the weights.
    "working_set": Solver(("l1",), storages=("memory", "ranks"), footprint=Footprint(44, 16, 12)),
    # `fit_bytes` adds the history of L-BFGS, whose length depends on the size of the model.
    "lbfgs": Solver(footprint=Footprint(33, 15, 12)),
    "minibatch": Solver(footprint=Footprint(61, 14, 9)),
    "lazy": Solver(storages=("memory", "disk")),
    "naive_bayes": Solver(
        storages=("memory",), footprint=Footprint(29, 9, 3), min_gpu_size=math.inf
    ),
}


def choose_solver(settings: FitSettings, storage: Storage, *, on_gpu: bool) -> str:
    """Return the key in `SOLVERS` of the solver to use.

    That is the solver which the settings ask for or, with `optimizer="auto"`, the fastest solver
    that supports the fit.
    """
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
    """Return why a solver cannot do a fit ("penalty", "loss" or "storage"), or None if it can."""
    solver = SOLVERS[name]
    penalty = "l1" if l1_share(settings) else "l2"
    if settings.penalty == "none":
        penalty = "none"
    built_in = settings.loss == "auto" and kind_of(settings).loss in _BUILT_IN_LOSSES
    if penalty not in solver.penalties:
        return "penalty"
    if not (solver.any_loss or built_in):
        return "loss"
    return None if storage in solver.storages else "storage"


def l1_share(settings: FitSettings) -> float:
    """Return the share of the penalty's strength that goes to its L1 term."""
    return {"l1": 1.0, "elastic_net": settings.l1_ratio}.get(settings.penalty, 0.0)


def lbfgs_history(n_weights: int) -> int:
    """Return the number of past steps that L-BFGS keeps. A large model keeps fewer."""
    return max(2, min(_HISTORY, _HISTORY_NUMBERS // max(2 * n_weights, 1)))


def matrix_bytes(solver: str, n_sparse_values: int, n_dense_values: int) -> int:
    """Estimate the GPU memory of the feature matrix, its transpose and their temporary copies."""
    sparse = (_footprint(solver).value_bytes + _SORT_BYTES) * n_sparse_values
    return sparse + _DENSE_BYTES * n_dense_values


def fit_bytes(solver: str, n_rows: int, n_features: int, n_outputs: int) -> int:
    """Estimate the GPU memory that one fit needs in addition to `matrix_bytes`."""
    _, weight_copies, score_copies = _footprint(solver)
    if solver == "lbfgs":
        weight_copies += 2 * lbfgs_history(n_features * n_outputs)
    per_feature = 4 * n_outputs * weight_copies + _FEATURE_BYTES
    return per_feature * n_features + (4 * n_outputs * score_copies + _ROW_BYTES) * n_rows


def _footprint(solver: str) -> Footprint:
    footprint = SOLVERS[solver].footprint
    assert footprint is not None, f"The {solver} solver does not run on a GPU."
    return footprint
