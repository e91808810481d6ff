"""Recognise a GPU's failures, and repeat the work on the CPU. This does not import PyTorch."""

import re
from collections.abc import Callable
from typing import TypeVar

from textclf_torch._core.formatting import shorten, warn
from textclf_torch.errors import InputError, OutOfMemoryError

Result = TypeVar("Result")

# Most of PyTorch's errors are a plain RuntimeError, so only the message shows the device.
_GPU_LIBRARIES = r"CUDA|\bcuda\b|CUBLAS|CUSPARSE|cuDNN|CUDNN|\bHIP"


class GpuOutOfMemoryError(OutOfMemoryError):
    """The memory that ran out is a GPU's, so the CPU may still be able to do the work."""


class GpuInputError(InputError):
    """The user's own code failed on a GPU, and may work on the CPU."""


def is_gpu_failure(error: BaseException) -> bool:
    if isinstance(error, GpuOutOfMemoryError | GpuInputError):
        return True
    return isinstance(error, RuntimeError) and bool(re.search(_GPU_LIBRARIES, str(error)))


def with_cpu_fallback(
    work: Callable[[], Result], on_cpu: Callable[[], Result], *, allowed: bool
) -> Result:
    """Return `work()`. If a GPU fails in it and that is `allowed`, warn and return `on_cpu()`."""
    try:
        return work()
    except Exception as error:
        if not (allowed and is_gpu_failure(error)):
            raise
        if isinstance(error, GpuOutOfMemoryError) or "out of memory" in str(error):
            warn_of_cpu("The GPU ran out of memory.")
        else:
            warn_of_cpu(f"The GPU failed ({first_line(error)}).")
    # This is outside the `except` block, whose traceback keeps the GPU's tensors alive.
    return on_cpu()


def warn_of_cpu(reason: str) -> None:
    warn(f"{reason} The CPU is used instead.")


def first_line(error: BaseException) -> str:
    """Return the cause of a CUDA error, without the advice on debugging that follows it."""
    return shorten(str(error).strip().partition("\n")[0], 600)
