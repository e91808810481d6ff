"""Run a transformer on batches of token windows, and pool its token states into vectors."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from textclf_torch._core.device import free_memory
from textclf_torch._kernels.torch_threads import torch_threads
from textclf_torch.features.encoder import loading
from textclf_torch.features.encoder.recipe import Recipe
from textclf_torch.features.encoder.windows import Windows, WindowTokenizer

# The tokens in a batch, with padding. A larger batch would add padding and no speed.
_MAX_GPU_TOKENS = 65_536
# cuDNN's attention is left out: it plans anew for each batch shape, and shapes rarely repeat.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# In a model with one of these, such as ModernBERT, a few tokens' states dwarf the others until the
# last layer. The mean of a middle layer then mostly reflects the text's length.
_FINAL_NORMS = "final_norm", "final_layer_norm", "ln_f", "norm"


class Network:
    """A text's vector has one part of unit length for each pooled layer.

    With mean pooling those are the last layer and the one at two thirds of the depth, which holds
    more syntax and sentiment. Other poolings were trained on the last layer, so they use only that.
    `packed` weights are faster on a CPU, but cannot be traced.
    """

    def __init__(
        self,
        folder: Path,
        revision: str,
        recipe: Recipe,
        device: torch.device,
        precision: str,
        packed: bool = True,
    ) -> None:
        self.recipe, self.device, self.dtype = recipe, device, getattr(torch, precision)
        tokenizer, self.model, self.config, limit = loading.load(
            recipe.static or folder, revision, bool(recipe.static), device, self.dtype, packed
        )
        size = min(recipe.window or (limit if recipe.rules > 1 else loading.DEFAULT_WINDOW), limit)
        self.tokenizer = WindowTokenizer(tokenizer, recipe, size)
        self.dense = [loading.dense_layer(layer, device, recipe.rules) for layer in recipe.dense]
        unnormalised = recipe.rules > 1 and any(hasattr(self.model, name) for name in _FINAL_NORMS)
        last_only = self.dense or recipe.static or unnormalised
        self.pools_middle = recipe.pooling == "mean" and not last_only
        self.batch_tokens = loading.CPU_TOKENS
        if device.type != "cpu":
            self.batch_tokens = min(_MAX_GPU_TOKENS, free_memory(device) // self._bytes_per_token())

    @torch_threads()
    @torch.inference_mode()
    def vectors(self, windows: Windows) -> np.ndarray:
        """Return the texts' vectors, (texts, layers, width).

        All windows are uploaded together, and are then read in batches of similar length.
        """
        order = np.argsort(-windows.lengths, kind="stable")
        starts = (windows.lengths.cumsum() - windows.lengths)[order]
        lengths = windows.lengths[order]
        ids, table = map(self._upload, (windows.ids, np.stack([starts, lengths, order])))
        parts, done = [], 0
        while done < len(order):
            longest = int(lengths[done])
            batch = table[:2, done : done + max(1, self.batch_tokens // longest)]
            try:
                layers = self._states(ids, batch[0], batch[1], longest)
                parts.append(torch.stack([self._pool(*layer) for layer in layers], 1))
            except torch.OutOfMemoryError:
                # The memory per token was only an estimate, so halve the batch and try again.
                if batch.shape[1] == 1:
                    raise
                self.batch_tokens = batch.shape[1] // 2 * longest
                continue
            done += batch.shape[1]
            del layers
        pooled = torch.cat(parts)
        pooled = torch.empty_like(pooled).index_copy_(0, table[2], pooled)
        counts = self._upload(np.bincount(windows.rows))
        sums = torch.segment_reduce(pooled, "sum", lengths=counts, unsafe=True)
        return F.normalize(sums, dim=2).cpu().numpy()

    @torch.inference_mode()
    def token_parts(self, text: str, max_tokens: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """Return each token's part of a mean-pooled vector, (tokens, layers, width), and its span.

        The parts sum to the vector. Prefix tokens and special tokens have an empty span.
        """
        windows, states = self.tokenizer.windows([text], max_tokens), []
        for ids in self._upload(windows.ids).split(windows.lengths.tolist()):
            layers = self._states(ids, ids.new_zeros(1), ids.new_full((1,), len(ids)), len(ids))
            states.append(torch.stack([x[0] * mask.T for x, mask in layers], 1).float())
        parts = torch.cat(states)
        parts /= parts.sum(0).norm(dim=1, keepdim=True)
        return parts.cpu().numpy(), self.tokenizer.spans(text, max_tokens)

    def pool_unpadded(self, ids: Tensor) -> Tensor:
        """Pool windows of one length, (windows, tokens), into (windows, layers, width).

        Each vector is multiplied by its number of pooled tokens. The export traces this method.
        """
        if skipped := self.tokenizer.n_unpooled:
            steps = torch.ones_like(ids).cumsum(1) - 1
            mask = steps >= steps[:, -1:].clamp(max=skipped)
        else:
            mask = torch.ones_like(ids, dtype=torch.bool)
        return torch.stack([self._pool(layer, mask) for layer in self._layers(ids, None)], 1)

    def _bytes_per_token(self) -> int:
        """Estimate the memory of all layers' states, plus one layer's temporaries and attention."""
        width = getattr(self.config, "hidden_size", 1024)
        layers = getattr(self.config, "num_hidden_layers", 12)
        heads = getattr(self.config, "num_attention_heads", 12)
        return int((width * (layers + 16) + 3 * heads * self.tokenizer.size) * self.dtype.itemsize)

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _states(
        self, ids: Tensor, starts: Tensor, lengths: Tensor, longest: int
    ) -> list[tuple[Tensor, Tensor]]:
        """Return (states, mask) for each pooled layer. The states are (windows, tokens, width)."""
        steps = torch.arange(longest, device=self.device)
        mask = steps < lengths[:, None]
        padded = ids[(starts[:, None] + steps).clamp_(max=len(ids) - 1)]
        padded.masked_fill_(~mask, getattr(self.config, "pad_token_id", None) or 0)
        layers = self._layers(padded, mask)
        if skipped := self.tokenizer.n_unpooled:
            mask = mask & (steps >= (lengths[:, None] - 1).clamp(max=skipped))
        return [(layer, mask) for layer in layers]

    def _layers(self, ids: Tensor, mask: Tensor | None) -> list[Tensor]:
        both = self.pools_middle
        with sdpa_kernel(_ATTENTION) if ids.is_cuda else nullcontext():
            found = self.model(input_ids=ids, attention_mask=mask, output_hidden_states=both)
        layers = [found.last_hidden_state]
        if both:
            middle = found.hidden_states[2 * (len(found.hidden_states) - 1) // 3]
            layers += [middle] * (middle.shape == layers[0].shape)
        return layers

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        """Return each window's vector times its length, so that a text's windows can be summed."""
        states, lengths = states.float(), mask.sum(1, keepdim=True)
        first = mask.int().argmax(1, keepdim=True)
        match self.recipe.pooling:
            case "mean":
                pooled = (mask[:, None].float() @ states)[:, 0] / lengths
            case "max":
                pooled = states.masked_fill(~mask[..., None], -torch.inf).amax(1)
            case "cls":
                pooled = _states_at(states, first)
            case _:
                pooled = _states_at(states, first + lengths - 1)
        for layer in self.dense:
            pooled = layer(pooled)
        return pooled * lengths


def _states_at(states: Tensor, positions: Tensor) -> Tensor:
    """Return each window's state at its position. Tracing `take_along_dim` would fix the shapes."""
    return states.gather(1, positions[..., None].expand(-1, -1, states.shape[2]))[:, 0]


def resolve_precision(precision: str, device: torch.device) -> str:
    """Resolve `auto` to bfloat16 if the hardware supports it natively, and else to float32."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        fast = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return "bfloat16" if fast else "float32"
