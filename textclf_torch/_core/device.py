"""Where tensors live."""

import os
from functools import cache

import torch

from textclf_torch.errors import InputError

CPU = torch.device("cpu")


def resolve_device(name: str) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`."""
    _prepare_for_forks()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise InputError(
            f"`device={name!r}`, but PyTorch {torch.__version__} finds no CUDA GPU. "
            "Try `device='cpu'`, or install a CUDA build of PyTorch on a machine with a GPU."
        )
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"`device={name!r}`, but the last GPU here is cuda:{torch.cuda.device_count() - 1}."
        )
    return device


@cache
def _prepare_for_forks() -> None:
    """OpenMP's threads do not survive a fork, and a child would wait for them for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
