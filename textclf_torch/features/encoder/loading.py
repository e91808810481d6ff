"""Load an encoder's tokenizer and weights, and refuse a folder that lacks any of them."""

import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from textclf_torch._core.formatting import listing
from textclf_torch._core.imports import require
from textclf_torch.errors import InputError
from textclf_torch.features.encoder.recipe import DenseLayer
from textclf_torch.features.encoder.source import read_json

# The tokens in a batch on a CPU, with padding. A larger batch would not fit the CPU's cache.
CPU_TOKENS = 1024
DEFAULT_WINDOW = 512
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"Tanh": torch.tanh, "Identity": torch.clone}
_VOCABULARIES = "tokenizer.json", "vocab.*", "*.model"
_LOAD_ERRORS = OSError, ValueError, AttributeError, ImportError, RuntimeError, SafetensorError


class LoadedEncoder(NamedTuple):
    tokenizer: Any
    model: Any
    config: Any
    max_window: int


@lru_cache(maxsize=1)
def load(
    folder: Path,
    _revision: str,
    static: bool,
    device: torch.device,
    dtype: torch.dtype,
    packed: bool,
) -> LoadedEncoder:
    """`_revision` is in the cache key because new weights may be saved into the same folder."""
    if not any(file for pattern in _VOCABULARIES for file in folder.glob(pattern)):
        raise InputError(
            f"The encoder in {folder} has no tokenizer files. Save its tokenizer there."
        )
    # Building a model draws random weights, which must not advance the user's generator.
    with torch.random.fork_rng(devices=[]):
        found = _static(folder, dtype) if static else _transformer(folder, dtype)
    found.tokenizer.no_padding()
    found.tokenizer.no_truncation()
    if packed and device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64"):
        _pack_linear_layers(found.model)
    found.model.to(device).eval()
    return found


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hide the bars of transformers. Its switch is for the whole process, and the Hub's too."""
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
            (hub.disable_progress_bars if hidden_by_hub else hub.enable_progress_bars)()


@_without_progress_bars()
def _transformer(folder: Path, dtype: torch.dtype) -> LoadedEncoder:
    transformers = require("transformers", "encoders")
    safe = {"trust_remote_code": False, "local_files_only": True}
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **safe)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **safe)
        kind = transformers.AutoModel
        if config.is_encoder_decoder or "T5EncoderModel" in (config.architectures or ()):
            kind = transformers.AutoModelForTextEncoding
        model, report = kind.from_pretrained(
            folder, use_safetensors=True, dtype=dtype, output_loading_info=True, **safe
        )
        backend = tokenizer.backend_tokenizer
    except _LOAD_ERRORS as error:
        cause = str(error).strip().partition("\n")[0]
        if "custom code" in cause:
            cause = "It needs code of its own, which is never run."
        elif "tiktoken" in str(error).lower() or "sentencepiece" in str(error).lower():
            cause = "Its tokenizer needs `pip install sentencepiece protobuf`."
        raise InputError(f"Cannot load the encoder in {folder}. {cause}") from None
    # The pooler is never run. Any other weight that is missing would be initialised randomly.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise InputError(f"The encoder in {folder} lacks some weights: {listing(missing, 3)}.")
    # A model of images and texts has a tower for each.
    model, config = getattr(model, "text_model", model), getattr(config, "text_config", config)
    positions = getattr(config, "max_position_embeddings", None) or DEFAULT_WINDOW
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa starts its positions after the padding index.
    return LoadedEncoder(backend, model, config, min(tokenizer.model_max_length, positions))


class _StaticEmbeddings(torch.nn.Embedding):
    """Static embeddings, such as model2vec's, with the interface of a transformer."""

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


def dense_layer(layer: DenseLayer, device: torch.device, rules: int) -> Callable[[Tensor], Tensor]:
    config, file = read_json(layer.folder / "config.json"), layer.folder / "model.safetensors"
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
        found = activation(F.linear(rows, state["linear.weight"], state.get("linear.bias")))
        if config.get("use_residual") and rules > 1:
            residual = state.get("residual.weight")
            found += rows if residual is None else F.linear(rows, residual)
        return found

    return forward


def _pack_linear_layers(model: torch.nn.Module) -> None:
    """Lay each weight out once for oneDNN, as torch.compile does. That is up to twice as fast."""
    ops = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available():
        return
    if next(model.parameters()).dtype == torch.bfloat16 and not ops._is_mkldnn_bf16_supported():
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            packed = ops._reorder_linear_weight(layer.weight.detach(), CPU_TOKENS)
            layer.forward = partial(_packed_product, packed, layer.bias)  # type: ignore[method-assign]


def _packed_product(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
