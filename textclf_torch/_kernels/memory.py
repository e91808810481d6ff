"""Allocates large arrays of float32 zeros through NumPy.

NumPy asks the system for huge pages and torch does not. Huge pages make the first touch of an
array, and every random read from it, several times cheaper.
"""

import math

import numpy as np
import torch

from textclf_torch._kernels.intrinsics import LANES


def aligned_zeros(*shape: int) -> np.ndarray:
    """Return zeros that start on a cache line."""
    size = math.prod(shape)
    memory = np.zeros(size + LANES, np.float32)
    start = -memory.ctypes.data // 4 % LANES
    return memory[start : start + size].reshape(shape)


def zeros(*shape: int, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.from_numpy(aligned_zeros(*shape))
    return torch.zeros(shape, dtype=torch.float32, device=device)
