"""Speed up an encoder's linear layers on an x86 CPU, where they take most of its time.

Floating-point weights are reordered once into the layout that oneDNN prefers, as torch.compile
does, which is up to twice as fast. With int8, the weights and each layer's input are also rounded
to 8-bit integers. Each output of a layer has its own scale, and so has each token, so a text's
vector does not depend on the other texts in its batch.
"""

import platform
from functools import partial

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.threads import kernel

# The tokens in a batch on a CPU, with padding. A larger batch would not fit the CPU's cache.
BATCH_TOKENS = 1024
# A token's state is rounded to whole numbers from -127 to 127, and stored as uint8 with 128 for 0.
_STATE_LEVELS = 127
_ZERO = 128
# A CPU without VNNI adds pairs of products in 16 bits. With weights from -64 to 64, those sums
# cannot overflow.
_WEIGHT_LEVELS = 64
# The least scale, so that a row of zeros does not cause a division by zero.
_TINY = 1e-30


def has_onednn(device: torch.device) -> bool:
    """Return whether the layers can be sped up on this device."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def speed_up(model: torch.nn.Module, precision: str) -> None:
    """Replace the forward pass of each linear layer of a model on the CPU, in place."""
    ops = torch.ops.mkldnn
    if precision == "bfloat16" and not ops._is_mkldnn_bf16_supported():
        return
    for layer in model.modules():
        if type(layer) is not torch.nn.Linear:
            continue
        weight = layer.weight.detach()
        if precision == "int8":
            layer.forward = _Int8Product(weight, layer.bias)  # type: ignore[method-assign,assignment]
        else:
            packed = ops._reorder_linear_weight(weight, BATCH_TOKENS)
            layer.forward = partial(_packed_product, packed, layer.bias)  # type: ignore[method-assign]


def _packed_product(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _Int8Product:
    """Computes `states @ weight.T + bias` in 8-bit integers, with float32 input and output."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.scales = (weight.abs().amax(1) / _WEIGHT_LEVELS).clamp_(min=_TINY)
        levels = (weight / self.scales[:, None]).round_().to(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(levels, [BATCH_TOKENS, weight.shape[1]])
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.bias = np.zeros(len(weight), np.float32) if bias is None else bias.detach().numpy()

    def __call__(self, states: Tensor) -> Tensor:
        tokens = states.reshape(-1, states.shape[-1]).contiguous().numpy()
        levels, scales = _round_tokens(tokens)
        rounded = torch.from_numpy(levels), 1.0, _ZERO
        weight = self.weight, self.scales, self.zero_points
        as_floats: tuple[object, ...] = 1.0, 0, torch.float32, "none", [], ""
        products = torch.ops.onednn.qlinear_pointwise(*rounded, *weight, None, *as_floats)
        _rescale(products.numpy(), scales, self.bias)
        return products.view(*states.shape[:-1], -1)


@kernel
def _round_tokens(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round each row of float32 to uint8. Return the levels, and each row's scale."""
    levels = np.empty(tokens.shape, np.uint8)
    scales = np.empty(len(tokens), np.float32)
    # Without their sign bit, floats are ordered like integers, whose maximum is found with SIMD.
    bits, scale_bits = tokens.view(np.int32), scales.view(np.int32)
    for row in range(len(tokens)):
        largest = np.int32(0)
        for column in range(tokens.shape[1]):
            largest = max(largest, np.int32(bits[row, column] & 0x7FFFFFFF))
        scale_bits[row] = largest
        scales[row] = max(scales[row] / _STATE_LEVELS, _TINY)
        factor = np.float32(1) / scales[row]
        for column in range(tokens.shape[1]):
            levels[row, column] = np.int32(tokens[row, column] * factor + np.float32(_ZERO + 0.5))
    return levels, scales


@kernel
def _rescale(products: np.ndarray, scales: np.ndarray, bias: np.ndarray) -> None:
    """Multiply each row of `products` by its scale and add the bias, in place."""
    for row in range(len(products)):
        scale = scales[row]
        for column in range(products.shape[1]):
            products[row, column] = products[row, column] * scale + bias[column]
