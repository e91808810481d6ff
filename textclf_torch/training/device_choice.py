"""Choose the device that counts and fits. `device="auto"` takes a GPU only for a large fit."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from textclf_torch._core.device import CPU, resolve_device
from textclf_torch._core.formatting import warn
from textclf_torch._kernels.intrinsics import LANES
from textclf_torch.features.base import Inputs
from textclf_torch.settings.fit import FitSettings
from textclf_torch.settings.models import kind_of
from textclf_torch.settings.solver_choice import SOLVERS, Storage, choose_solver

# The smallest `FitSize.size` that gets a GPU, for each solver that a CPU might use. At these sizes,
# a CPU needs a few seconds, which is as long as CUDA takes to start. scripts/check_gpu times both.
_WORTH_A_GPU = {"dual": 50_000_000, "search": 20_000_000, "naive_bayes": math.inf}
_WORTH_A_GPU_OTHERWISE = 5_000_000
# A text's distinct terms per character, for each length of n-gram, in English prose.
_WORD_TERMS, _CHARACTER_TERMS = 0.14, 0.5
_VALUES_PER_FEATURE = 8


class FitSize(NamedTuple):
    """The size of a fit, over all ranks. `values` counts the entries that its matrix stores."""

    rows: int
    features: int
    values: int
    outputs: int
    storage: Storage = "memory"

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
        if (vectors := inputs.prepared.get("encoder")) is not None:
            values += vectors.size
        return cls(len(inputs), features, values, n_outputs)

    def size(self, batch_size: int | None = None) -> int:
        """Count the cache lines of weights that a pass touches. Each minibatch touches them all."""
        steps = math.ceil(self.rows / batch_size) if batch_size else 0
        per_step = self.features * self.outputs // LANES
        return self.values * math.ceil(self.outputs / LANES) + steps * per_step


def choose_device(settings: FitSettings, work: FitSize) -> torch.device:
    """Return the device that was asked for or, under `auto`, the one that suits the work."""
    name = str(settings.device)
    if not SOLVERS[choose_solver(settings, work.storage, on_gpu=True)].on_gpu:
        if name != "auto" and resolve_device(name) != CPU:
            warn("A step of `lazy=True` is too small for a GPU, so the CPU fits the weights.")
        name = "cpu"
    solver = choose_solver(settings, work.storage, on_gpu=False)
    searching = kind_of(settings).method == "search"
    min_size = _WORTH_A_GPU.get("search" if searching else solver, _WORTH_A_GPU_OTHERWISE)
    size = work.size(settings.batch_size if solver == "minibatch" else None)
    return resolve_device("cpu" if name == "auto" and size < min_size else name)


def device_for(settings: FitSettings, inputs: Inputs, n_outputs: int) -> torch.device:
    """Return where to fit prepared inputs. A fold stays on the GPU that counted all the rows."""
    counted_on = getattr(inputs.prepared.get("ngrams"), "device", CPU)
    if settings.device == "auto" and counted_on != CPU and not settings.lazy:
        return counted_on
    return choose_device(settings, FitSize.of(inputs, n_outputs, None))
