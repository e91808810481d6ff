"""Choose a PyTorch device, and estimate its free memory."""

import os
from functools import cache

import torch

from textclf_torch.errors import InputError

CPU = torch.device("cpu")
# The most host memory that tensor operations plan to use, since other programs share it.
_HOST_BYTES = 2_000_000_000
# Fragmentation keeps a GPU's allocator from using all of the free memory.
_USABLE_SHARE = 0.8


def resolve_device(name: str) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`."""
    _prepare_for_forks()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    return _gpu(name) if device.type == "cuda" else device


def free_memory(device: torch.device) -> int:
    """Return the bytes that the next piece of work may plan to use."""
    if device.type != "cuda":
        return _HOST_BYTES
    # PyTorch caches the memory of freed tensors, and the driver counts that as used.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(_USABLE_SHARE * (torch.cuda.mem_get_info(device)[0] + cached))


def _gpu(name: str) -> torch.device:
    """Return a CUDA device with an explicit index, since the current device differs by thread."""
    device = torch.device(name)
    if not torch.cuda.is_available():
        raise InputError(
            f"`device={name!r}`, but PyTorch {torch.__version__} finds no CUDA GPU. "
            "Try `device='cpu'`, or install a CUDA build of PyTorch on a machine with a GPU."
        )
    if (device.index or 0) > (last := torch.cuda.device_count() - 1):
        raise InputError(f"`device={name!r}`, but the last GPU here is cuda:{last}.")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@cache
def _prepare_for_forks() -> None:
    """Give a forked child one thread, or it would wait for ever on its parent's OpenMP threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
