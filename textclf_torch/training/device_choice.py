"""Choose whether the CPU or a GPU counts the terms and fits the weights.

`device="auto"` takes a GPU only for a large fit, and only if the GPU works and has enough memory.
If the GPU fails anyway, the work is repeated on the CPU.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch

from textclf_torch._core.device import ALONE, CPU, Ranks, free_memory, resolve_device
from textclf_torch._core.failures import warn_of_cpu, with_cpu_fallback
from textclf_torch._core.formatting import warn
from textclf_torch._core.limits import MAX_SEARCH_WEIGHTS
from textclf_torch._kernels.intrinsics import LANES
from textclf_torch.features.base import Inputs
from textclf_torch.settings.fit import FitSettings, TextSettings, kind_of
from textclf_torch.settings.solver_choice import (
    SOLVERS,
    Storage,
    choose_solver,
    fit_bytes,
    matrix_bytes,
)
from textclf_torch.solvers.objective.disk_batches import CHUNK_NUMBERS
from textclf_torch.training.rows import Batches, LabelledRows

Function = TypeVar("Function", bound=Callable[..., Any])

# For `model="auto"`, this takes the place of a single solver's `min_gpu_size`.
_MIN_SEARCH_SIZE = 20_000_000
# A text's distinct terms per character, for each length of word or character n-gram, in English.
_WORD_TERMS = 0.14
_CHARACTER_TERMS = 0.5
# The typical number of texts in which a term occurs.
_VALUES_PER_FEATURE = 8
# The raw counts stay on the GPU, with a column index and a count for each entry. So do the
# tokenizers' tables, which have a byte for each character of Unicode.
_COUNT_BYTES = 8
_TABLE_BYTES = 2_500_000
# `model="auto"` holds several folds' matrices, and the scores of every model that it blends.
_SEARCH_VALUE_BYTES = 48
_SEARCH_SCORE_COPIES = 40
_GPU_RULED_OUT = ContextVar("gpu_ruled_out", default=False)


class FitSize(NamedTuple):
    """The dimensions of a fit, from which its time and its GPU memory are estimated.

    The counts are totals over all processes. `values` is the number of stored entries in the
    feature matrix, of which `dense_values` come from an encoder. `counted` is false if the terms
    have not been counted yet, so that `features` and `values` are guesses from the texts' length.
    For a stream, `share` is this process's fraction of the rows, and `buckets` is the number of
    hash buckets, including those that no text uses.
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
        """Return the size of a fit on some inputs.

        If the inputs already have their n-gram counts or matrix, pass `counting=None`. Otherwise
        pass the n-gram options, `NgramSettings.counting`, and the size is guessed from those and
        the texts' length.
        """
        if counting is None:
            matrix = inputs.prepared.get("ngrams", inputs.prepared.get("matrix"))
            features = matrix.shape[1]
            values = matrix.nnz
        else:
            ranges = (counting[name] or (1, 0) for name in ("word_ngrams", "char_ngrams"))
            words, characters = (longest - shortest + 1 for shortest, longest in ranges)
            words += counting["word_pairs"] or 0
            rate = _WORD_TERMS * words + _CHARACTER_TERMS * characters
            values = int(rate * sum(map(len, inputs.texts)))
            features = counting["n_buckets"] or values // _VALUES_PER_FEATURE
        dense = inputs.prepared["encoder"].size if "encoder" in inputs.prepared else 0
        return cls(
            len(inputs),
            features,
            values + dense,
            n_outputs,
            dense_values=dense,
            counted=counting is None,
        )

    def size(self, batch_size: int | None = None) -> int:
        """Estimate the work of one epoch, as the number of cache lines of weights that it touches.

        Pass `batch_size` for a minibatch optimizer, which updates every weight at each step.
        """
        steps = math.ceil(self.rows / batch_size) if batch_size else 0
        per_step = self.features * self.outputs // LANES
        return self.values * math.ceil(self.outputs / LANES) + steps * per_step


def gpu_bytes(settings: FitSettings, work: FitSize) -> int:
    """Estimate the memory that a fit needs on this process's GPU."""
    solver = choose_solver(settings, work.storage, on_gpu=True)
    rows = int(work.share * work.rows)
    sparse = int(work.share * (work.values - work.dense_values))
    # Frequency limits may drop most terms, so the weights count only once the terms are known.
    features = work.features if work.counted else 0
    others = 0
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
    """Return the device that `settings.device` names or, for "auto", the best for a fit's size."""
    name = str(settings.device)
    if not SOLVERS[choose_solver(settings, work.storage, on_gpu=True)].on_gpu:
        if name != "auto" and resolve_device(name) != CPU:
            warn(
                "An update with `lazy=True` is too small for a GPU to speed it up, so the weights "
                "are trained on the CPU."
            )
        name = "cpu"
    if name != "auto":
        return resolve_device(name)
    solver = choose_solver(settings, work.storage, on_gpu=False)
    size = work.size(settings.batch_size if solver == "minibatch" else None)
    if size < _min_gpu_size(settings, solver) or _GPU_RULED_OUT.get():
        return resolve_device("cpu")
    device = _with_room(resolve_device("auto"), settings, work)
    # Each rank updates its own copy of the weights, so all must round in the same way.
    return device if all(ranks.gather(device != CPU)) else CPU


def _min_gpu_size(settings: FitSettings, cpu_solver: str) -> float:
    if kind_of(settings).method == "search":
        return _MIN_SEARCH_SIZE
    return SOLVERS[cpu_solver].min_gpu_size


def device_for(
    settings: FitSettings, inputs: Inputs, n_outputs: int, n_features: int | None = None
) -> torch.device:
    """Return the device on which to fit inputs whose terms have been counted.

    With `device="auto"`, terms that were counted on a GPU are fitted there however small the fit
    is, if the GPU has enough memory. `n_features` is the number of features that the model will
    have. By default it is the number of counted terms.
    """
    work = FitSize.of(inputs, n_outputs, None)
    work = work._replace(features=n_features or work.features)
    counted_on = getattr(inputs.prepared.get("ngrams"), "device", CPU)
    if settings.device == "auto" and counted_on != CPU and not settings.lazy:
        return _with_room(counted_on, settings, work)
    return choose_device(settings, work)


def _with_room(device: torch.device, settings: FitSettings, work: FitSize) -> torch.device:
    """Return `device` if it has enough memory for the fit, or else warn and return the CPU."""
    if device == CPU:
        return device
    needed = gpu_bytes(settings, work)
    free = free_memory(device)
    if needed <= free:
        return device
    warn_of_cpu(
        f"This fit needs about {_gigabytes(needed)} of GPU memory, but only {_gigabytes(free)} "
        "is available."
    )
    return CPU


def _gigabytes(n_bytes: int) -> str:
    return f"{float(f'{n_bytes / 1e9:.2g}'):g} GB"


@contextmanager
def gpu_ruled_out() -> Iterator[None]:
    """Make `device="auto"` count terms and fit weights on the CPU, within this context.

    An encoder may still use the GPU.
    """
    token = _GPU_RULED_OUT.set(True)
    try:
        yield
    finally:
        _GPU_RULED_OUT.reset(token)


def repeating_on_cpu(function: Function) -> Function:
    """Decorate `function(settings, ...)` so that it is called again on the CPU if the GPU fails.

    That happens only with `device="auto"`. Any `LabelledRows` among the arguments are first moved
    to the CPU's memory. A call with streamed rows is not repeated, since they cannot be read twice.
    `Shard.fit` instead reruns the solver on the stream's stored counts.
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
