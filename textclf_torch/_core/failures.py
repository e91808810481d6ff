"""Recognise out-of-memory errors and GPU failures, explain them, and retry the work on the CPU.

This module does not import PyTorch, so that the command line and prediction can use it.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from textclf_torch._core.formatting import shorten, warn
from textclf_torch.errors import InputError, OutOfMemoryError

Result = TypeVar("Result")

# PyTorch, the threading module and the dynamic loader raise general errors such as RuntimeError.
# So only an error's message shows whether memory ran out, and whether a GPU was involved.
_OUT_OF_MEMORY_WORDS = (
    r"(?i)allocate memory|out of memory|bad_alloc|start new thread|failed to map segment"
    r"|not enough memory|STATUS_ALLOC_FAILED"
)
_GPU_LIBRARIES = r"CUDA|\bcuda\b|CUBLAS|CUSPARSE|cuDNN|CUDNN|\bHIP"


class GpuOutOfMemoryError(OutOfMemoryError):
    """A GPU ran out of memory. The CPU may still be able to do the work."""


class GpuInputError(InputError):
    """The user's own code, such as a custom loss, failed on a GPU. It may work on the CPU."""


@contextmanager
def explain_out_of_memory(activity: str, fix: str) -> Iterator[None]:
    """Turn any library's out-of-memory error within the block into our `OutOfMemoryError`.

    The message is "Out of memory while {activity}. {fix}", so `activity` is a phrase such as
    "encoding 40 texts", and `fix` is a sentence of advice.
    """
    try:
        yield
    except OutOfMemoryError:
        raise
    except (MemoryError, RuntimeError, OSError, ImportError) as error:
        if not (isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY_WORDS, str(error))):
            raise
        if is_gpu_failure(error):
            raise GpuOutOfMemoryError(
                f'Out of GPU memory while {activity}. {fix} Or use `device="cpu"`.'
            ) from None
        raise OutOfMemoryError(f"Out of memory while {activity}. {fix}") from None


def with_cpu_fallback(
    work: Callable[[], Result], on_cpu: Callable[[], Result], *, allowed: bool
) -> Result:
    """Return `work()`. If a GPU fails during that call, warn and return `on_cpu()` instead.

    With `allowed=False`, as when the user asked for the GPU by name, the GPU's error is raised.
    """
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
    """Warn that the work moves from the GPU to the CPU. `reason` is a sentence that says why."""
    warn(f"{reason} The CPU is used instead.")


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message. CUDA's later lines are only debugging advice."""
    return shorten(str(error).strip().partition("\n")[0], 600)


def is_gpu_failure(error: BaseException) -> bool:
    if isinstance(error, GpuOutOfMemoryError | GpuInputError):
        return True
    return isinstance(error, RuntimeError) and bool(re.search(_GPU_LIBRARIES, str(error)))
