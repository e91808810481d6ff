"""The hardware that PyTorch runs on: one process's device, and the processes of a distributed fit.

The functions choose a device, check that it works, and estimate its free memory. `Ranks` combines
values across the processes.
"""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from textclf_torch._core.failures import first_line, warn_of_cpu
from textclf_torch.errors import InputError

T = TypeVar("T")

CPU = torch.device("cpu")
# On a CPU, work is sized to this fixed budget, because other programs share the machine's RAM.
_HOST_BYTES = 2_000_000_000
# Fragmentation keeps a GPU's allocator from using all of the free memory.
_USABLE_SHARE = 0.8


def resolve_device(name: str) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`.

    If the GPU does not work, `cuda` raises InputError, while `auto` warns and returns the CPU.
    """
    _prepare_for_forks()
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    gpu_name = "cuda" if name == "auto" else name
    problem = gpu_problem(gpu_name)
    if problem is None:
        return _gpu(gpu_name)
    if name != "auto":
        raise InputError(f"`device={name!r}` cannot be used. {problem} Try `device='cpu'`.")
    warn_of_cpu(problem)
    return CPU


def check_device(name: str) -> None:
    """Raise InputError early if the user asked for a GPU that does not work.

    `auto` is not checked, because starting CUDA is slow and the run may never need the GPU.
    """
    resolve_device("cpu" if name == "auto" else name)


def gpu_problem(name: str) -> str | None:
    """Test a GPU with a small calculation. Return None if it works, or a sentence on why it failed.

    `torch.cuda.is_available()` is not enough. It also returns True for a GPU that this PyTorch has
    no kernels for, for a GPU that another program has filled or locked, and in a forked process.
    """
    try:
        ones = torch.ones(2, 2, device=_gpu(name))
        (ones @ ones).sum().item()
    except InputError:
        raise
    except Exception as error:  # CUDA's start-up errors have no more specific base class.
        return f"PyTorch {torch.__version__} cannot run on the GPU ({first_line(error)})."
    return None


def free_memory(device: torch.device) -> int:
    """Return a memory budget in bytes: most of a GPU's free memory, or a fixed amount on a CPU."""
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
            f"`device={name!r}` cannot be used: PyTorch {torch.__version__} finds no CUDA GPU. "
            "Try `device='cpu'`, or install a CUDA build of PyTorch on a machine with a GPU."
        )
    last = torch.cuda.device_count() - 1
    if (device.index or 0) > last:
        raise InputError(
            f"`device={name!r}` does not exist: the last GPU on this machine is cuda:{last}. "
            "Choose a lower number."
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@cache
def _prepare_for_forks() -> None:
    """Limit PyTorch to one thread in any child process that is forked later.

    A fork does not copy the parent's OpenMP threads, so the child would wait for them for ever.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@dataclass(frozen=True)
class Ranks:
    """The processes of a distributed fit: this process's `rank`, and their number, `size`.

    The methods are collective: unless `size` is 1, every process must call them in the same order.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def world(cls) -> "Ranks":
        """Return the ranks of PyTorch's default process group, or a single rank if none exists."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor elementwise over all ranks, in place (an all-reduce), and return it."""
        if self.size == 1:
            return tensor
        # NCCL needs a tensor on a GPU, and every backend needs a contiguous one.
        placed = tensor.to("cuda" if dist.get_backend() == "nccl" else tensor.device).contiguous()
        dist.all_reduce(placed)
        return tensor if placed is tensor else tensor.copy_(placed)

    def sum_array(self, array: np.ndarray) -> np.ndarray:
        return self.sum(torch.from_numpy(array)).numpy()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values


ALONE = Ranks()
