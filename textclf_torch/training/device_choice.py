"""Where `device="auto"` fits the weights: on a GPU only if there is enough work to repay it."""

import math
from typing import NamedTuple

import torch

from textclf_torch._core.device import resolve_device
from textclf_torch._core.settings import Settings, takes_minibatches
from textclf_torch._kernels.intrinsics import LANES
from textclf_torch.models.kinds import kind_of

# In cache lines of weights that a pass over the rows touches. Both are estimates of where the CPU's
# fit takes a few seconds, as starting CUDA does. The dual solver needs a tenth of the passes.
_WORTH_A_GPU, _WORTH_LEAVING_THE_DUAL = 5_000_000, 50_000_000


class Work(NamedTuple):
    """The size of a fit, over all ranks. `whole` says that one process has all rows in memory."""

    rows: int
    features: int
    nonzeros: int
    whole: bool = True


def choose_device(settings: Settings, work: Work | None, n_outputs: int) -> torch.device:
    """Return the device that was asked for or, under `auto`, the one that suits the work."""
    name = str(settings.device)
    if name == "auto" and not (work and _worth_a_gpu(settings, work, n_outputs)):
        name = "cpu"
    return resolve_device(name)


def _worth_a_gpu(settings: Settings, work: Work, n_outputs: int) -> bool:
    # Naive Bayes only counts, and a lazy step is too small to fill a GPU.
    if kind_of(settings).method != "objective" or settings.lazy:
        return False
    lines = work.nonzeros * math.ceil(n_outputs / LANES)
    if takes_minibatches(settings):
        lines += math.ceil(work.rows / settings.batch_size) * work.features * n_outputs // LANES
    dual = work.whole and settings.optimizer == "auto" and settings.loss == "auto"
    dual &= settings.penalty in ("l2", "weight_decay")
    return lines >= (_WORTH_LEAVING_THE_DUAL if dual else _WORTH_A_GPU)
