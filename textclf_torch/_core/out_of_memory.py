"""Turn any library's failure to allocate into one error that names the cause and a fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from textclf_torch._core.gpu_failures import GpuOutOfMemoryError, is_gpu_failure
from textclf_torch.errors import OutOfMemoryError

# PyTorch, threads and the dynamic loader raise general errors, so only the message shows the cause.
_MESSAGES = (
    r"(?i)allocate memory|out of memory|bad_alloc|start new thread|failed to map segment"
    r"|STATUS_ALLOC_FAILED"
)


@contextmanager
def explain_out_of_memory(activity: str, fix: str) -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError:
        raise
    except (MemoryError, RuntimeError, OSError, ImportError) as error:
        if not (isinstance(error, MemoryError) or re.search(_MESSAGES, str(error))):
            raise
        if is_gpu_failure(error):
            raise GpuOutOfMemoryError(
                f'Out of GPU memory while {activity}. {fix} Or use `device="cpu"`.'
            ) from None
        raise OutOfMemoryError(f"Out of memory while {activity}. {fix}") from None
