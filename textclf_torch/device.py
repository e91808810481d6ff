"""Where tensors live."""

import torch

from textclf_torch.errors import InputError

CPU = torch.device("cpu")


def resolve_device(name: str) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise InputError(
            f"trainer.device={name}, but PyTorch {torch.__version__} finds no CUDA GPU. "
            "Try trainer.device=cpu, or install a CUDA build of PyTorch on a machine with a GPU."
        )
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"trainer.device={name}, but the last GPU here is cuda:{torch.cuda.device_count() - 1}."
        )
    return device
