"""Load a pretrained transformer, run it on batches of tokens, and pool its states into vectors.

A text that is longer than the transformer's maximum length is read as several "windows" of tokens.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from textclf_torch._core.device import free_memory
from textclf_torch._core.formatting import listing
from textclf_torch._core.imports import require
from textclf_torch._kernels.torch_resources import map_torch, torch_threads
from textclf_torch.errors import InputError
from textclf_torch.features.encoder import linear_layers
from textclf_torch.features.encoder.source import DenseLayer, Recipe, read_json
from textclf_torch.features.encoder.windows import Windows, WindowTokenizer

# The most tokens in a GPU's batch, with padding. A larger batch would add padding and no speed.
_MAX_GPU_TOKENS = 65_536
# cuDNN's attention is left out: it plans anew for each batch shape, and shapes rarely repeat.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# A model with a module of one of these names, such as ModernBERT, normalises its states only after
# the last layer. Its middle layer is not pooled: a few tokens' states are huge there, so the mean
# over the tokens mostly reflects the text's length.
_FINAL_NORMS = "final_norm", "final_layer_norm", "ln_f", "norm"

# The most batches that a CPU encodes at once. More threads would only wait for Python's GIL.
_MAX_THREADS = 32
# The type of the token states. With int8, only the linear layers round them.
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.float32}
# The maximum length in tokens that is assumed for a model that does not state its own.
_DEFAULT_WINDOW = 512
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"Tanh": torch.tanh, "Identity": torch.clone}
_VOCABULARIES = "tokenizer.json", "vocab.*", "*.model"
_LOAD_ERRORS = OSError, ValueError, AttributeError, ImportError, RuntimeError, SafetensorError


class Network:
    """A loaded encoder on one device, which turns tokenized texts into vectors.

    Pooling reduces one layer's token states to one vector, which is scaled to unit length. Mean
    pooling is usually applied to two layers: the last, and the one at two thirds of the depth,
    which holds more syntax and sentiment. CLS, max and last-token pooling use only the last layer,
    where the encoder was trained to apply them.

    With `packed`, the weights are reordered to run faster on a CPU, but cannot be exported to ONNX.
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
        self.recipe = recipe
        self.device = device
        self.precision = precision
        is_static = recipe.static is not None
        loaded = _load(recipe.static or folder, revision, is_static, device, precision, packed)
        self.model = loaded.model
        self.config = loaded.config

        default_window = loaded.max_window if recipe.rules > 1 else _DEFAULT_WINDOW
        window = min(recipe.window or default_window, loaded.max_window)
        self.tokenizer = WindowTokenizer(loaded.tokenizer, recipe, window)

        self.dense = [_dense_layer(layer, device, recipe.rules) for layer in recipe.dense]
        unnormalised = recipe.rules > 1 and any(hasattr(self.model, name) for name in _FINAL_NORMS)
        last_layer_only = bool(self.dense) or is_static or unnormalised
        self.pools_middle = recipe.pooling == "mean" and not last_layer_only

        self.batch_tokens = linear_layers.BATCH_TOKENS
        if device.type != "cpu":
            self.batch_tokens = min(_MAX_GPU_TOKENS, free_memory(device) // self._bytes_per_token())

    @torch_threads()
    @torch.inference_mode()
    def vectors(self, windows: Windows) -> np.ndarray:
        """Return the vectors of the texts that `windows` came from, shape (texts, layers, width).

        All windows are copied to the device together, and are encoded in batches of similar length.
        A text's vector is the mean of its windows' vectors, weighted by their lengths, and
        normalised.
        """
        order = np.argsort(-windows.lengths, kind="stable")
        starts = (windows.lengths.cumsum() - windows.lengths)[order]
        lengths = windows.lengths[order]
        ids, table = map(self._upload, (windows.ids, np.stack([starts, lengths, order])))

        @torch.inference_mode()
        def encode(batch: slice) -> Tensor:
            layers = self._states(ids, table[0, batch], table[1, batch], int(lengths[batch.start]))
            return torch.stack([self._pool(*layer) for layer in layers], 1)

        if self.device.type == "cpu":
            # A batch for each core is faster than all cores sharing every small operation.
            parts = list(map_torch(encode, list(self._batches(lengths)), _MAX_THREADS))
        else:
            parts = self._within_memory(encode, lengths)
        pooled = torch.cat(parts)
        pooled = torch.empty_like(pooled).index_copy_(0, table[2], pooled)
        counts = self._upload(np.bincount(windows.rows))
        sums = torch.segment_reduce(pooled, "sum", lengths=counts, unsafe=True)
        return F.normalize(sums, dim=2).cpu().numpy()

    def _batches(self, lengths: np.ndarray, done: int = 0) -> Iterator[slice]:
        """Split windows, whose `lengths` are in descending order, into batches from `done` on.

        With int8, a batch has windows of only one length. Padding changes the states' last digits,
        and rounding them to 8 bits would magnify that into a dependence on the batch.
        """
        while done < len(lengths):
            batch = lengths[done : done + max(1, self.batch_tokens // int(lengths[done]))]
            size = int((batch == batch[0]).sum()) if self.precision == "int8" else len(batch)
            yield slice(done, done + size)
            done += size

    def _within_memory(
        self, encode: Callable[[slice], Tensor], lengths: np.ndarray
    ) -> list[Tensor]:
        """Encode every batch on a GPU, and halve the batches whenever its memory runs out."""
        parts, done = [], 0
        while batch := next(self._batches(lengths, done), None):
            try:
                parts.append(encode(batch))
                done = batch.stop
            except torch.OutOfMemoryError:
                if batch.stop - done == 1:
                    raise
                self.batch_tokens = (batch.stop - done) // 2 * int(lengths[done])
        return parts

    @torch.inference_mode()
    def token_parts(self, text: str, max_tokens: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """Split a text's mean-pooled vector into one contribution for each token.

        Returns the contributions, shape (tokens, layers, width), which sum to the vector, and each
        token's (start, end) in the text. Prefix tokens and special tokens have an empty span.
        """
        windows = self.tokenizer.windows([text], max_tokens)
        states = []
        for ids in self._upload(windows.ids).split(windows.lengths.tolist()):
            layers = self._states(ids, ids.new_zeros(1), ids.new_full((1,), len(ids)), len(ids))
            states.append(torch.stack([layer[0] * mask.T for layer, mask in layers], 1).float())
        parts = torch.cat(states)
        parts /= parts.sum(0).norm(dim=1, keepdim=True)
        return parts.cpu().numpy(), self.tokenizer.spans(text, max_tokens)

    def pool_unpadded(self, ids: Tensor) -> Tensor:
        """Encode windows of equal length, with no padding. The ONNX export traces this method.

        `ids` has shape (windows, tokens), and the result has shape (windows, layers, width). The
        vectors are weighted by their windows' lengths, as in `_pool`.
        """
        if skipped := self.tokenizer.n_unpooled:
            steps = torch.ones_like(ids).cumsum(1) - 1
            mask = steps >= steps[:, -1:].clamp(max=skipped)
        else:
            mask = torch.ones_like(ids, dtype=torch.bool)
        return torch.stack([self._pool(layer, mask) for layer in self._layers(ids, None)], 1)

    def _bytes_per_token(self) -> int:
        """Estimate the GPU memory that a batch needs for each token, to choose the batch size.

        It counts every layer's states, and one layer's temporary tensors and attention scores.
        """
        width = getattr(self.config, "hidden_size", 1024)
        layers = getattr(self.config, "num_hidden_layers", 12)
        heads = getattr(self.config, "num_attention_heads", 12)
        return int(
            (width * (layers + 16) + 3 * heads * self.tokenizer.size)
            * _DTYPES[self.precision].itemsize
        )

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _states(
        self, ids: Tensor, starts: Tensor, lengths: Tensor, longest: int
    ) -> list[tuple[Tensor, Tensor]]:
        """Pad a batch of windows to `longest` tokens, and run the transformer on it.

        Window i is `ids[starts[i] : starts[i] + lengths[i]]`. For each pooled layer, the result has
        the token states, shape (windows, tokens, width), and a mask of the tokens to pool.
        """
        steps = torch.arange(longest, device=self.device)
        mask = steps < lengths[:, None]
        padded = ids[(starts[:, None] + steps).clamp_(max=len(ids) - 1)]
        padded.masked_fill_(~mask, getattr(self.config, "pad_token_id", None) or 0)
        layers = self._layers(padded, mask)
        if skipped := self.tokenizer.n_unpooled:
            mask = mask & (steps >= (lengths[:, None] - 1).clamp(max=skipped))
        return [(layer, mask) for layer in layers]

    def _layers(self, ids: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Return the last layer's token states, followed by the middle layer's if it is pooled."""
        with sdpa_kernel(_ATTENTION) if ids.is_cuda else nullcontext():
            output = self.model(
                input_ids=ids, attention_mask=mask, output_hidden_states=self.pools_middle
            )
        layers = [output.last_hidden_state]
        if self.pools_middle:
            middle = output.hidden_states[2 * (len(output.hidden_states) - 1) // 3]
            if middle.shape == layers[0].shape:
                layers.append(middle)
        return layers

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        """Pool each window's token states into one vector, shape (windows, width).

        Each vector is multiplied by the number of tokens in its `mask`. Summing a text's windows
        and normalising then gives their length-weighted mean, scaled to unit length.
        """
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
    """Pick one token's state from each window: row i of the result is `states[i, positions[i]]`.

    It uses `gather`, because `take_along_dim` would freeze the input's shape in an ONNX export.
    """
    return states.gather(1, positions[..., None].expand(-1, -1, states.shape[2]))[:, 0]


def resolve_precision(precision: str, device: torch.device) -> str:
    """Resolve `auto` to bfloat16 if the hardware supports it natively, and else to float32.

    Only an x86 CPU runs int8, so it becomes float32 on any other device.
    """
    if precision == "int8" and not linear_layers.has_onednn(device):
        return "float32"
    if precision != "auto":
        return precision
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        fast = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return "bfloat16" if fast else "float32"


class LoadedEncoder(NamedTuple):
    """An encoder's Hugging Face objects, and the most tokens that its model can read at once."""

    tokenizer: Any
    model: Any
    config: Any
    max_window: int


@lru_cache(maxsize=1)
def _load(
    folder: Path,
    _revision: str,
    static: bool,
    device: torch.device,
    precision: str,
    packed: bool,
) -> LoadedEncoder:
    """Load an encoder's tokenizer and weights onto a device. The last result is cached.

    `static` means that the encoder is a table of token embeddings and not a transformer. `packed`
    prepares the weights for fast CPU inference. `_revision` is only part of the cache key, so that
    new weights in the same folder are loaded afresh.
    """
    if not any(file for pattern in _VOCABULARIES for file in folder.glob(pattern)):
        raise InputError(
            f"The encoder in {folder} has no tokenizer files. Save its tokenizer there."
        )
    dtype = _DTYPES[precision]
    # Building a model draws random weights, which must not advance the user's generator.
    with torch.random.fork_rng(devices=[]):
        loaded = _static(folder, dtype) if static else _transformer(folder, dtype)
    loaded.tokenizer.no_padding()
    loaded.tokenizer.no_truncation()
    if packed and linear_layers.has_onednn(device):
        linear_layers.speed_up(loaded.model, precision)
    loaded.model.to(device).eval()
    return loaded


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide the progress bars of transformers inside the block, and then restore their setting.

    Turning them off also turns off huggingface_hub's bars, so both libraries' settings are
    restored.
    """
    logging = require("transformers", "encoders").logging
    hub = require("huggingface_hub.utils", "encoders")
    shown, hidden_by_hub = logging.is_progress_bar_enabled(), hub.are_progress_bars_disabled()
    # The Hub warns of any switch that contradicts HF_HUB_DISABLE_PROGRESS_BARS.
    with warnings.catch_warnings(action="ignore"):
        logging.disable_progress_bar()
    try:
        yield
    finally:
        with warnings.catch_warnings(action="ignore"):
            if shown:
                logging.enable_progress_bar()
            if hidden_by_hub:
                hub.disable_progress_bars()
            else:
                hub.enable_progress_bars()


@_without_progress_bars()
def _transformer(folder: Path, dtype: torch.dtype) -> LoadedEncoder:
    """Load a transformer and its tokenizer from safetensors, never running code from the folder."""
    transformers = require("transformers", "encoders")
    safe = {"trust_remote_code": False, "local_files_only": True}
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **safe)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **safe)
        auto_class = transformers.AutoModel
        if config.is_encoder_decoder or "T5EncoderModel" in (config.architectures or ()):
            auto_class = transformers.AutoModelForTextEncoding
        model, report = auto_class.from_pretrained(
            folder, use_safetensors=True, dtype=dtype, output_loading_info=True, **safe
        )
        backend = tokenizer.backend_tokenizer
    except _LOAD_ERRORS as error:
        cause = str(error).strip().partition("\n")[0]
        if "custom code" in cause:
            cause = "It needs custom Python code, which is never run. Choose another encoder."
        elif "tiktoken" in str(error).lower() or "sentencepiece" in str(error).lower():
            cause = "Its tokenizer needs `pip install sentencepiece protobuf`."
        raise InputError(f"Cannot load the encoder in {folder}. {cause}") from None
    # The pooler is never run. Any other weight that is missing would be initialised randomly.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise InputError(
            f"The encoder in {folder} lacks some weights: {listing(missing, 3)}. Download or "
            "save it again."
        )
    # Of a model for both images and texts, such as CLIP, only the text part is used.
    model = getattr(model, "text_model", model)
    config = getattr(config, "text_config", config)
    positions = getattr(config, "max_position_embeddings", None) or _DEFAULT_WINDOW
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa starts its positions after the padding index.
    return LoadedEncoder(backend, model, config, min(tokenizer.model_max_length, positions))


class _StaticEmbeddings(torch.nn.Embedding):
    """A plain table of token embeddings, such as model2vec's, that is called like a transformer."""

    def forward(self, input_ids: Tensor, **_: Any) -> Any:  # type: ignore[override]
        return SimpleNamespace(last_hidden_state=super().forward(input_ids))


def _static(folder: Path, dtype: torch.dtype) -> LoadedEncoder:
    tokenizers = require("tokenizers", "encoders")
    try:
        (vectors,) = load_file(folder / "model.safetensors").values()
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The tokenizers package raises the base class.
        raise InputError(
            f"The static encoder in {folder} needs a tokenizer.json, and a model.safetensors with "
            f"one table of vectors ({error})."
        ) from None
    tokenizer.post_processor = tokenizers.processors.Sequence([])
    width = vectors.shape[1]
    config = SimpleNamespace(hidden_size=width, num_hidden_layers=0, num_attention_heads=0)
    model = _StaticEmbeddings.from_pretrained(vectors.to(dtype))
    return LoadedEncoder(tokenizer, model, config, 2**20)


def _dense_layer(layer: DenseLayer, device: torch.device, rules: int) -> Callable[[Tensor], Tensor]:
    """Load a sentence-transformers Dense module, as a function of pooled vectors (rows, width).

    `rules` is a version of `source.RULES`. Version 1 ignores the module's `use_residual`.
    """
    config = read_json(layer.folder / "config.json")
    file = layer.folder / "model.safetensors"
    activation = _ACTIVATIONS.get(config.get("activation_function", "").rpartition(".")[2])
    ends = {config.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
    if not activation or not file.is_file() or ends != {"sentence_embedding"}:
        raise InputError(
            f"The dense layer in {layer.folder} is not supported. It needs safetensors weights, "
            "a tanh or identity activation, and the pooled vector as its input."
        )
    state = {key: part.to(device).float() for key, part in load_file(file).items()}

    def forward(rows: Tensor) -> Tensor:
        rows = F.normalize(rows) if layer.normalized else rows
        output = activation(F.linear(rows, state["linear.weight"], state.get("linear.bias")))
        if config.get("use_residual") and rules > 1:
            residual = state.get("residual.weight")
            output += rows if residual is None else F.linear(rows, residual)
        return output

    return forward
