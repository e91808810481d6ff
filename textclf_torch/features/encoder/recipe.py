"""Read how to run an encoder from the sentence-transformers files in its folder."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch.errors import InputError
from textclf_torch.features.encoder.source import file_hash, modules_of, read_json

# The version of how a folder is read, which a saved model pins. Version 1 read fewer settings.
RULES = 2
_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "last"}
_E5 = re.compile(r"\be5-(small|base|large)")
_E5_SMALL_WEIGHTS = "45bfa60070649aae2244fbc9d508537779b93b6f353c17b0f95ceccb1c5116c1"


class DenseLayer(NamedTuple):
    """A layer after pooling. With `normalized`, its input is first scaled to unit length."""

    folder: Path
    normalized: bool


class Recipe(NamedTuple):
    """`window` is the encoder's maximum length in tokens. `static` is a static model's folder."""

    pooling: str | None
    prefix: str
    window: int | None
    lowercase: bool
    dense: list[DenseLayer]
    pools_prefix: bool
    static: Path | None
    rules: int


def read_recipe(name: str, folder: Path, rules: int = RULES) -> Recipe:
    """A plain transformer has none of these files, and gets mean pooling."""
    pooling, static, previous = {"pooling_mode": "mean"}, None, ""
    dense: list[DenseLayer] = []
    for module in modules_of(folder):
        kind, place = module["type"].rpartition(".")[2], folder / module["path"]
        if kind == "Pooling" and not dense:
            pooling = read_json(place / "config.json")
        elif kind == "Dense":
            dense.append(DenseLayer(place, previous == "Normalize" and rules > 1))
        elif kind == "StaticEmbedding":
            static = place
        elif kind not in ("Transformer", "Normalize"):
            raise InputError(f"The encoder {name} has a {kind} module, which is not supported.")
        previous = kind
    options = read_json(folder / "sentence_bert_config.json")
    return Recipe(
        _pooling(pooling),
        _prefix(name, folder),
        options.get("max_seq_length"),
        bool(options.get("do_lower_case")),
        dense,
        bool(pooling.get("include_prompt", True)) or rules == 1,
        static,
        rules,
    )


def _prefix(name: str, folder: Path) -> str:
    prompting = read_json(folder / "config_sentence_transformers.json")
    prompts = prompting.get("prompts") or {}
    task = next((text for key, text in prompts.items() if key.lower() == "classification"), None)
    prefix = task or prompts.get(prompting.get("default_prompt_name"))
    return str(prefix or ("query: " if _is_e5(name, folder) else ""))


def _is_e5(name: str, folder: Path) -> bool:
    """The E5 family gives its prefix only in its model cards, and a folder may have any name."""
    if _E5.search(f"{name} {read_json(folder / 'config.json').get('_name_or_path')}"):
        return True
    if not Path(name).is_absolute():
        return False
    card, weights = folder / "README.md", folder / "model.safetensors"
    text = card.read_text("utf-8", "replace").lower() if card.is_file() else ""
    in_card = bool(_E5.search(text)) and "query: " in text
    return in_card or (weights.is_file() and file_hash(weights) == _E5_SMALL_WEIGHTS)


def _pooling(config: dict[str, Any]) -> str | None:
    on = [key.removeprefix("pooling_mode_") for key, value in config.items() if value is True]
    modes = config.get("pooling_mode") or [mode for mode in on if mode != "include_prompt"]
    modes = [modes] if isinstance(modes, str) else modes
    mode = _POOLINGS.get(modes[0], modes[0]) if len(modes) == 1 else None
    return mode if mode in _POOLINGS.values() else None
