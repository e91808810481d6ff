"""Run a transformer: windows of tokens to batches, and token states to vectors."""

import platform
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from textclf_torch._core.device import free_memory
from textclf_torch._core.extras import require
from textclf_torch._kernels.torch_threads import torch_threads
from textclf_torch.errors import InputError
from textclf_torch.features.encoder.source import Recipe, read_json
from textclf_torch.features.encoder.windows import Windows, WindowTokenizer

# Padded tokens in a batch. On a CPU, more would no longer fit its cache. On a GPU, more would add
# padding and no speed, and a card with little free memory takes fewer.
_CPU_TOKENS, _MOST_GPU_TOKENS = 1024, 65_536
_DEFAULT_WINDOW = 512
# All but cuDNN's, which makes a plan for each shape of batch, and hardly two batches share one.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ACTIVATIONS = {"Tanh": torch.tanh, "Identity": torch.clone}


class Network:
    """A text's vector has one part of unit length for each pooled layer.

    With mean pooling those are the last layer and the one at two thirds of the depth, which knows
    more of syntax and sentiment. Other poolings were trained for the last alone.
    """

    def __init__(self, folder: Path, recipe: Recipe, device: torch.device, precision: str) -> None:
        self.recipe, self.device = recipe, device
        tokenizer, self.model, most = _load(folder, device, getattr(torch, precision))
        size = min(recipe.window or _DEFAULT_WINDOW, most)
        self.tokenizer = WindowTokenizer(tokenizer, recipe, size)
        self.dense = [_dense_layer(place, device) for place in recipe.dense]
        self.batch_tokens = _CPU_TOKENS
        if device.type != "cpu":
            self.batch_tokens = min(_MOST_GPU_TOKENS, free_memory(device) // self._bytes_a_token())

    @torch_threads()
    @torch.inference_mode()
    def vectors(self, windows: Windows) -> np.ndarray:
        """Return the texts' vectors, (texts, layers, width).

        The windows go to the device at once, and are read in batches of like length.
        """
        order = np.argsort(-windows.lengths, kind="stable")
        starts, lengths = (
            (windows.lengths.cumsum() - windows.lengths)[order],
            windows.lengths[order],
        )
        ids, facts = map(self._placed, (windows.ids, np.stack([starts, lengths, order])))
        parts, done = [], 0
        while done < len(order):
            longest = int(lengths[done])
            batch = facts[:2, done : done + max(1, self.batch_tokens // longest)]
            try:
                layers = self._states(ids, batch[0], batch[1], longest)
                parts.append(torch.stack([self._pool(*layer) for layer in layers], 1))
            except torch.OutOfMemoryError:
                # What a token needs is an estimate.
                if batch.shape[1] == 1:
                    raise
                self.batch_tokens = batch.shape[1] // 2 * longest
                continue
            done += batch.shape[1]
            del layers
        pooled = torch.cat(parts)
        pooled = torch.empty_like(pooled).index_copy_(0, facts[2], pooled)
        counts = self._placed(np.bincount(windows.rows))
        sums = torch.segment_reduce(pooled, "sum", lengths=counts, unsafe=True)
        return F.normalize(sums, dim=2).cpu().numpy()

    @torch.inference_mode()
    def tokens(self, text: str, max_tokens: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """Return each token's part in a mean-pooled vector, (tokens, layers, width), and place.

        The parts sum to the vector. A token of the prefix or a special one has an empty place.
        """
        windows, states = self.tokenizer.windows([text], max_tokens), []
        for ids in self._placed(windows.ids).split(windows.lengths.tolist()):
            layers = self._states(ids, ids.new_zeros(1), ids.new_full((1,), len(ids)), len(ids))
            states.append(torch.stack([layer[0] for layer, _ in layers], 1).float())
        parts = torch.cat(states)
        parts /= parts.sum(0).norm(dim=1, keepdim=True)
        return parts.cpu().numpy(), self.tokenizer.places(text, max_tokens)

    def _bytes_a_token(self) -> int:
        """Estimate every layer's kept state, one layer's temporaries, and its attention weights."""
        config = self.model.config
        layers, heads = (
            getattr(config, f"num_{n}", 12) for n in ("hidden_layers", "attention_heads")
        )
        numbers = (
            getattr(config, "hidden_size", 1024) * (layers + 16) + 3 * heads * self.tokenizer.size
        )
        return int(numbers * self.model.dtype.itemsize)

    def _placed(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _states(
        self, ids: Tensor, starts: Tensor, lengths: Tensor, longest: int
    ) -> list[tuple[Tensor, Tensor]]:
        """Return each pooled layer's states of some windows, (windows, tokens, width), and mask."""
        steps = torch.arange(longest, device=self.device)
        mask = steps < lengths[:, None]
        padded = ids[(starts[:, None] + steps).clamp_(max=len(ids) - 1)]
        two = self.recipe.pooling == "mean" and not self.dense
        padded.masked_fill_(~mask, self.model.config.pad_token_id or 0)
        with sdpa_kernel(_ATTENTION) if ids.is_cuda else nullcontext():
            found = self.model(input_ids=padded, attention_mask=mask, output_hidden_states=two)
        layers = [found.last_hidden_state]
        if two:
            layers.append(found.hidden_states[2 * (len(found.hidden_states) - 1) // 3])
        return [(layer, mask) for layer in layers]

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        """Return each window's vector times its tokens, so that a text's windows can be summed."""
        states, lengths = states.float(), mask.sum(1, keepdim=True)
        match self.recipe.pooling:
            case "mean":
                pooled = (mask[:, None].float() @ states)[:, 0] / lengths
            case "max":
                pooled = states.masked_fill(~mask[..., None], -torch.inf).amax(1)
            case "cls":
                pooled = states[:, 0]
            case _:
                pooled = states.take_along_dim(lengths[..., None] - 1, 1)[:, 0]
        for weight, bias, activation in self.dense:
            pooled = activation(F.linear(pooled, weight, bias))
        return pooled * lengths


@lru_cache(maxsize=1)
def _load(folder: Path, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any, int]:
    """Return the tokenizer, the transformer, and the most tokens that it takes."""
    transformers = require("transformers", "encoders")
    transformers.logging.disable_progress_bar()
    safe = {"trust_remote_code": False, "local_files_only": True}
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **safe)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **safe)
        kind = transformers.AutoModel
        if config.is_encoder_decoder or "T5EncoderModel" in (config.architectures or ()):
            kind = transformers.AutoModelForTextEncoding
        model = kind.from_pretrained(folder, use_safetensors=True, dtype=dtype, **safe)
        backend = tokenizer.backend_tokenizer
    except (OSError, ValueError, AttributeError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        if "custom code" in cause:
            cause = "It needs code of its own, which is never run."
        raise InputError(f"Cannot load the encoder in {folder}. {cause}") from None
    backend.no_padding()
    backend.no_truncation()
    positions = getattr(config, "max_position_embeddings", None) or _DEFAULT_WINDOW
    if device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64"):
        _pack_linear_layers(model)
    return backend, model.to(device).eval(), min(tokenizer.model_max_length, positions)


def _pack_linear_layers(model: torch.nn.Module) -> None:
    """Lay each weight out once for oneDNN, as torch.compile does. That is up to twice as fast."""
    ops = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available():
        return
    if model.dtype == torch.bfloat16 and not ops._is_mkldnn_bf16_supported():
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            packed = ops._reorder_linear_weight(layer.weight.detach(), _CPU_TOKENS)
            layer.forward = partial(_packed_product, packed, layer.bias)  # type: ignore[method-assign]


def _packed_product(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _dense_layer(folder: Path, device: torch.device) -> tuple[Tensor, Tensor | None, Any]:
    name = read_json(folder / "config.json").get("activation_function", "").rpartition(".")[2]
    if name not in _ACTIVATIONS or not (folder / "model.safetensors").is_file():
        raise InputError(f"The layer in {folder} needs safetensors weights, and tanh or nothing.")
    state = {
        key: part.to(device).float()
        for key, part in load_file(folder / "model.safetensors").items()
    }
    return state["linear.weight"], state.get("linear.bias"), _ACTIVATIONS[name]


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return bfloat16 for `auto` where the hardware multiplies in it."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        able = torch.cpu.get_capabilities()
        fast = bool(able.get("avx512_bf16") or able.get("amx_bf16"))
    return "bfloat16" if fast else "float32"
