"""Run a transformer: texts to windows of tokens, windows to batches, token states to vectors."""

import platform
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from textclf_torch._core.extras import require
from textclf_torch._kernels.torch_threads import torch_threads
from textclf_torch.errors import InputError
from textclf_torch.features.encoder.source import Recipe, read_json

# Padded tokens in a batch. On a CPU, more would no longer fit its cache.
_TOKEN_BUDGET = {"cpu": 1024, "cuda": 32_768}
# Far more than any tokenizer needs, so that a huge text is not tokenized only to be cut.
_CHARACTERS_A_TOKEN = 32
_DEFAULT_WINDOW = 512
_ACTIVATIONS = {"Tanh": torch.tanh, "Identity": torch.clone}


class Window(NamedTuple):
    """Some of a text's tokens. Those from `first` on lie at `places` in the text."""

    row: int
    ids: list[int]
    first: int
    places: list[tuple[int, int]]


class Network:
    """A text's vector has one part of unit length for each pooled layer.

    With mean pooling those are the last layer and the one at two thirds of the depth, which knows
    more of syntax and sentiment. Other poolings were trained for the last alone.
    """

    def __init__(self, folder: Path, recipe: Recipe, device: torch.device, precision: str) -> None:
        self.recipe, self.device = recipe, device
        self.tokenizer, self.model, most = _load(folder, device, getattr(torch, precision))
        self.window = min(recipe.window or _DEFAULT_WINDOW, most)
        self.dense = [_dense_layer(place, device) for place in recipe.dense]
        probe = self.tokenizer.encode("a")
        first = probe.special_tokens_mask.index(0)
        last = len(probe.ids) - probe.special_tokens_mask[::-1].index(0)
        self.head, self.tail = probe.ids[:first], probe.ids[last:]

    @torch_threads()
    @torch.inference_mode()
    def vectors(self, texts: list[str], max_tokens: int) -> tuple[np.ndarray, list[bool]]:
        """Return the vectors, (texts, layers, width), and whether each text was cut."""
        windows, cut = self._windows(texts, max_tokens)
        sums = None
        for batch in self._batches(windows):
            pooled = torch.stack([self._pool(*layer) for layer in self._states(batch)], 1)
            sums = pooled.new_zeros(len(texts), *pooled.shape[1:]) if sums is None else sums
            sums.index_add_(0, torch.tensor([one.row for one in batch]).to(self.device), pooled)
        assert sums is not None
        return F.normalize(sums, dim=2).cpu().numpy(), cut

    @torch.inference_mode()
    def tokens(self, text: str, max_tokens: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """Return each token's part in a mean-pooled vector, (tokens, layers, width), and place.

        The parts sum to the vector. A token of the prefix or a special one has an empty place.
        """
        states, places = [], []
        for window in self._windows([text], max_tokens)[0]:
            states.append(torch.stack([layer[0] for layer, _ in self._states([window])], 1).float())
            places += [(0, 0)] * window.first + window.places + [(0, 0)] * len(self.tail)
        parts = torch.cat(states)
        return (parts / parts.sum(0).norm(dim=1, keepdim=True)).cpu().numpy(), places

    def _windows(self, texts: list[str], max_tokens: int) -> tuple[list[Window], list[bool]]:
        prefix, most = self.recipe.prefix, max_tokens * _CHARACTERS_A_TOKEN
        # Half a surrogate pair becomes a question mark, which keeps the places.
        whole = [(prefix + text[:most]).encode(errors="replace").decode() for text in texts]
        whole = [text.lower() for text in whole] if self.recipe.lowercase else whole
        windows, cut, shift = [], [], len(prefix)
        for row, found in enumerate(self.tokenizer.encode_batch(whole, add_special_tokens=False)):
            ids, offsets = found.ids, found.offsets
            own = next((n for n, (_, end) in enumerate(offsets) if end > shift), len(ids))
            head, size = self.head + ids[:own], min(len(ids) - own, max_tokens)
            if (room := self.window - len(head) - len(self.tail)) < 1:
                raise InputError(f"`encoder_prefix` fills all {self.window} tokens of the window.")
            cut.append(size < len(ids) - own or len(texts[row]) > most)
            n_windows = max(1, -(-size // room))
            for n in range(n_windows):
                part = slice(own + size * n // n_windows, own + size * (n + 1) // n_windows)
                places = [(max(start - shift, 0), end - shift) for start, end in offsets[part]]
                windows.append(Window(row, head + ids[part] + self.tail or [0], len(head), places))
        return windows, cut

    def _batches(self, windows: list[Window]) -> Iterator[list[Window]]:
        """Yield windows of like length, as many as the budget of tokens allows."""
        windows, start = sorted(windows, key=lambda window: -len(window.ids)), 0
        while start < len(windows):
            size = max(1, _TOKEN_BUDGET.get(self.device.type, 1) // len(windows[start].ids))
            yield windows[start : start + size]
            start += size

    def _states(self, batch: list[Window]) -> list[tuple[Tensor, Tensor]]:
        """Return each pooled layer's states, (windows, tokens, width), with the mask."""
        lengths = np.array([len(window.ids) for window in batch])
        present = np.arange(lengths[0]) < lengths[:, None]
        ids = np.full(present.shape, self.model.config.pad_token_id or 0)
        ids[present] = np.concatenate([window.ids for window in batch])
        mask = torch.from_numpy(present).to(self.device)
        two = self.recipe.pooling == "mean" and not self.dense
        found = self.model(
            input_ids=torch.from_numpy(ids).to(self.device),
            attention_mask=mask,
            output_hidden_states=two,
        )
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
            packed = ops._reorder_linear_weight(layer.weight.detach(), _TOKEN_BUDGET["cpu"])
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
