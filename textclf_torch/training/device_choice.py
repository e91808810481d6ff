"""Choose the device that counts and fits.

`device="auto"` takes a GPU only for a large fit, and only if the card works and has room. If the
card fails all the same, the work is repeated on the CPU.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch

from textclf_torch._core.device import CPU, free_memory, resolve_device
from textclf_torch._core.formatting import warn
from textclf_torch._core.gpu_failures import warn_of_cpu, with_cpu_fallback
from textclf_torch._core.limits import MAX_SEARCH_WEIGHTS
from textclf_torch._core.ranks import ALONE, Ranks
from textclf_torch._kernels.intrinsics import LANES
from textclf_torch.features.base import Inputs
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.settings.models import kind_of
from textclf_torch.settings.solver_choice import SOLVERS, Storage, choose_solver
from textclf_torch.solvers.gpu_memory import fit_bytes, matrix_bytes
from textclf_torch.solvers.objective.disk_batches import CHUNK_NUMBERS
from textclf_torch.training.rows import Batches, LabelledRows

Function = TypeVar("Function", bound=Callable[..., Any])

# The smallest `FitSize.size` that gets a GPU, for each solver that a CPU might use. At these sizes,
# a CPU needs a few seconds, which is as long as CUDA takes to start. scripts/check_gpu times both.
_WORTH_A_GPU = {"dual": 50_000_000, "search": 20_000_000, "naive_bayes": math.inf}
_WORTH_A_GPU_OTHERWISE = 5_000_000
# A text's distinct terms per character, for each length of n-gram, in English prose.
_WORD_TERMS, _CHARACTER_TERMS = 0.14, 0.5
_VALUES_PER_FEATURE = 8
# The raw counts stay on the GPU, with a column and a count for each value. So do the tokenizers'
# tables, with a byte for each character of Unicode.
_COUNT_BYTES, _TABLE_BYTES = 8, 2_500_000
# A search limits its weights, but holds several folds' matrices and every member's scores.
_SEARCH_VALUE_BYTES, _SEARCH_SCORE_COPIES = 48, 40
_GPU_RULED_OUT = ContextVar("gpu_ruled_out", default=False)


class FitSize(NamedTuple):
    """The size of a fit, over all ranks. `values` counts the entries that its matrix stores.

    `dense_values` of those are an encoder's. `counted` is false for a guess from the texts' length.
    For a stream, `share` is this rank's part of the rows, and `buckets` the finished model's width.
    """

    rows: int
    features: int
    values: int
    outputs: int
    storage: Storage = "memory"
    dense_values: int = 0
    counted: bool = True
    share: float = 1.0
    buckets: int = 0

    @classmethod
    def of(cls, inputs: Inputs, n_outputs: int, counting: Mapping[str, Any] | None) -> "FitSize":
        """Measure prepared inputs or, given `counting` settings, estimate from the raw texts."""
        if counting is None:
            matrix = inputs.prepared.get("ngrams", inputs.prepared.get("matrix"))
            features, values = matrix.shape[1], matrix.nnz
        else:
            ranges = (counting[name] or (1, 0) for name in ("word_ngrams", "char_ngrams"))
            words, characters = (longest - shortest + 1 for shortest, longest in ranges)
            words += counting["word_pairs"] or 0
            rate = _WORD_TERMS * words + _CHARACTER_TERMS * characters
            values = int(rate * sum(map(len, inputs.texts)))
            features = counting["n_buckets"] or values // _VALUES_PER_FEATURE
        dense = inputs.prepared["encoder"].size if "encoder" in inputs.prepared else 0
        size = cls(len(inputs), features, values + dense, n_outputs)
        return size._replace(dense_values=dense, counted=counting is None)

    def size(self, batch_size: int | None = None) -> int:
        """Count the cache lines of weights that a pass touches. Each minibatch touches them all."""
        steps = math.ceil(self.rows / batch_size) if batch_size else 0
        per_step = self.features * self.outputs // LANES
        return self.values * math.ceil(self.outputs / LANES) + steps * per_step


def gpu_bytes(settings: FitSettings, work: FitSize) -> int:
    """Estimate the memory that a fit needs on this rank's GPU."""
    solver = choose_solver(settings, work.storage, on_gpu=True)
    rows, sparse = int(work.share * work.rows), int(work.share * (work.values - work.dense_values))
    # Frequency limits may drop most terms, so the weights count only once the terms are known.
    features, others = work.features if work.counted else 0, 0
    if work.storage == "disk":
        # The solver holds the last chunk while it reads the next.
        rows = min(rows, 2 * CHUNK_NUMBERS // (4 * work.outputs))
        sparse = min(sparse, 2 * CHUNK_NUMBERS)
    if isinstance(settings, TextSettings):
        others += _COUNT_BYTES * sparse + _TABLE_BYTES
    if kind_of(settings).method == "search":
        features = min(features, MAX_SEARCH_WEIGHTS // work.outputs)
        others += _SEARCH_VALUE_BYTES * sparse + 4 * _SEARCH_SCORE_COPIES * rows * work.outputs
    return (
        matrix_bytes(solver, sparse, work.dense_values)
        + fit_bytes(solver, rows, features, work.outputs)
        + 4 * work.buckets * work.outputs
        + others
    )


def choose_device(settings: FitSettings, work: FitSize, ranks: Ranks = ALONE) -> torch.device:
    """Return the device that was asked for or, under `auto`, the one that suits the work."""
    name = str(settings.device)
    if not SOLVERS[choose_solver(settings, work.storage, on_gpu=True)].on_gpu:
        if name != "auto" and resolve_device(name) != CPU:
            warn("A step of `lazy=True` is too small for a GPU, so the CPU fits the weights.")
        name = "cpu"
    if name != "auto":
        return resolve_device(name)
    solver = choose_solver(settings, work.storage, on_gpu=False)
    searching = kind_of(settings).method == "search"
    min_size = _WORTH_A_GPU.get("search" if searching else solver, _WORTH_A_GPU_OTHERWISE)
    size = work.size(settings.batch_size if solver == "minibatch" else None)
    if size < min_size or _GPU_RULED_OUT.get():
        return resolve_device("cpu")
    device = _with_room(resolve_device("auto"), settings, work)
    # Each rank updates its own copy of the weights, so all must round in the same way.
    return device if all(ranks.gather(device != CPU)) else CPU


def device_for(
    settings: FitSettings, inputs: Inputs, n_outputs: int, n_features: int | None = None
) -> torch.device:
    """Return where to fit prepared inputs. A fold stays on the GPU that counted all the rows.

    `n_features` is the width of the fitted features. By default, every counted term is one.
    """
    work = FitSize.of(inputs, n_outputs, None)
    work = work._replace(features=n_features or work.features)
    counted_on = getattr(inputs.prepared.get("ngrams"), "device", CPU)
    if settings.device == "auto" and counted_on != CPU and not settings.lazy:
        return _with_room(counted_on, settings, work)
    return choose_device(settings, work)


def _with_room(device: torch.device, settings: FitSettings, work: FitSize) -> torch.device:
    """Return the device if the fit is expected to have enough memory there, and else the CPU."""
    if device == CPU or (needed := gpu_bytes(settings, work)) <= (free := free_memory(device)):
        return device
    warn_of_cpu(
        f"This fit needs about {_gigabytes(needed)} of GPU memory, and {_gigabytes(free)} "
        "can be used."
    )
    return CPU


def _gigabytes(n_bytes: int) -> str:
    return f"{float(f'{n_bytes / 1e9:.2g}'):g} GB"


@contextmanager
def gpu_ruled_out() -> Iterator[None]:
    """Make `device="auto"` count and fit on the CPU. An encoder may still use the GPU."""
    token = _GPU_RULED_OUT.set(True)
    try:
        yield
    finally:
        _GPU_RULED_OUT.reset(token)


def repeating_on_cpu(function: Function) -> Function:
    """Under `device="auto"`, call `function(settings, ...)` again on the CPU if the GPU fails.

    The rows among the arguments are moved to the host first. A stream cannot be read twice, so it
    repeats only its solver, in `Shard.fit`.
    """

    @wraps(function)
    def call(settings: FitSettings, *arguments: Any, **options: Any) -> Any:
        def on_cpu() -> Any:
            on_host = {name: _on_host(option) for name, option in options.items()}
            with gpu_ruled_out():
                return function(settings, *map(_on_host, arguments), **on_host)

        streamed = any(isinstance(argument, Batches) for argument in arguments)
        return with_cpu_fallback(
            lambda: function(settings, *arguments, **options),
            on_cpu,
            allowed=settings.device == "auto" and not streamed,
        )

    return cast(Function, call)


def _on_host(argument: Any) -> Any:
    if isinstance(argument, LabelledRows):
        return replace(argument, inputs=argument.inputs.on_host())
    return argument
