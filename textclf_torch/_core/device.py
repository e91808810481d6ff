"""Choose a PyTorch device, check that it works, and estimate its free memory."""

import os
from functools import cache

import torch

from textclf_torch._core.gpu_failures import first_line, warn_of_cpu
from textclf_torch.errors import InputError

CPU = torch.device("cpu")
# The most host memory that tensor operations plan to use, since other programs share it.
_HOST_BYTES = 2_000_000_000
# Fragmentation keeps a GPU's allocator from using all of the free memory.
_USABLE_SHARE = 0.8


def resolve_device(name: str) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`.

    A GPU that does not work is refused if it was named. Under `auto`, the CPU takes its place.
    """
    _prepare_for_forks()
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    if (problem := gpu_problem("cuda" if name == "auto" else name)) is None:
        return _gpu("cuda" if name == "auto" else name)
    if name != "auto":
        raise InputError(f"`device={name!r}` cannot be used. {problem} Try `device='cpu'`.")
    warn_of_cpu(problem)
    return CPU


def check_device(name: str) -> None:
    """Refuse a GPU that was named and does not work. `auto` starts no GPU until one is needed."""
    resolve_device("cpu" if name == "auto" else name)


def gpu_problem(name: str) -> str | None:
    """Run a small calculation on `cuda` or `cuda:N`. If it fails, return a sentence that says why.

    `torch.cuda.is_available()` only counts the cards. It is also true of a card that this PyTorch
    has no kernels for, of one that another program has filled or locked, and in a forked process.
    """
    try:
        ones = torch.ones(2, 2, device=_gpu(name))
        (ones @ ones).sum().item()
    except InputError:
        raise
    except Exception as error:  # The errors of starting CUDA have no base class in common.
        return f"PyTorch {torch.__version__} cannot run on the GPU ({first_line(error)})."
    return None


def free_memory(device: torch.device) -> int:
    """Return the bytes that the next piece of work may plan to use."""
    if device.type == "cpu":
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
