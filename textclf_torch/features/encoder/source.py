"""Find an encoder's files, on the Hugging Face Hub or in a folder, and read how it is to be run."""

import hashlib
import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from textclf_torch._core.extras import require
from textclf_torch._core.validation import argument
from textclf_torch.errors import InputError

PRESETS = {
    "small": "intfloat/e5-small-v2",
    "base": "sentence-transformers/all-mpnet-base-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
# Neither code nor pickles are ever fetched or copied.
_WANTED = ["*.json", "*.txt", "*.model", "*.safetensors"]
_OTHER_RUNTIMES = ("onnx", "openvino")
_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "last"}


class Source(NamedTuple):
    """`revision` is a commit of the Hub or, for a folder, its `digest`."""

    name: str
    revision: str
    folder: Path


class Recipe(NamedTuple):
    """`window` is the tokens that it was trained on. `dense` has the layers after pooling."""

    pooling: str | None
    prefix: str
    window: int | None
    lowercase: bool
    dense: list[Path]


class _Bar(tqdm):
    """Shows on a terminal, and only if there is something to wait for."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*arguments, **options | {"delay": 1, "leave": False, "disable": None})


def locate(name: str, revision: str | None) -> Source:
    """Return the files of a preset, a folder or a Hub id, which are downloaded once."""
    folder = Path(name).expanduser()
    if name in PRESETS or not folder.is_dir():
        source = _from_hub(PRESETS.get(name, name), revision)
    else:
        source = Source(str(folder.resolve()), digest(folder), folder)
        if revision not in (None, source.revision):
            raise InputError(f"The encoder in {folder} has changed since the model was trained.")
    if not (any(source.folder.glob("*.safetensors")) and (source.folder / "config.json").is_file()):
        raise InputError(
            f"{argument('encoder', name)} is not a transformer with a config.json and safetensors "
            "weights. Weights in other formats can run code, and are never loaded."
        )
    return source


@cache
def _from_hub(name: str, revision: str | None) -> Source:
    hub = require("huggingface_hub", "encoders")
    options = {"allow_patterns": _WANTED, "ignore_patterns": [f"{n}/*" for n in _OTHER_RUNTIMES]}
    try:
        folder = Path(hub.snapshot_download(name, revision=revision, tqdm_class=_Bar, **options))
    except (hub.errors.HfHubHTTPError, hub.errors.HFValidationError):
        at = f" at revision {revision}" if revision else ""
        raise InputError(
            f"{argument('encoder', name)} is not a folder, or a model that the Hugging Face Hub "
            f"gives you{at}. Check its spelling, or choose from {', '.join(PRESETS)}."
        ) from None
    except hub.errors.LocalEntryNotFoundError:
        raise InputError(
            f"The encoder {name} has not been downloaded, and the Hugging Face Hub did not give "
            "it. Check the network and the name. To work offline, name a folder, or train with "
            "`encoder_copy=True`."
        ) from None
    return Source(name, folder.name, folder)


def files(folder: Path) -> list[Path]:
    """Return the files that running an encoder may read, relative to its folder."""
    places = {Path(), *(Path(one["path"]) for one in _modules(folder))}
    found = (file for place in places for end in _WANTED for file in (folder / place).glob(end))
    return sorted(file.relative_to(folder) for file in found)


def digest(folder: Path) -> str:
    """Return a hash of an encoder's files, which changes if any does."""
    hashes = []
    for file in files(folder):
        status = (folder / file).stat()
        hashes += [file.as_posix(), _file_hash(folder / file, status.st_mtime_ns, status.st_size)]
    return hashlib.sha256(ascii(hashes).encode()).hexdigest()


@cache
def _file_hash(file: Path, *_version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def recipe(name: str, folder: Path) -> Recipe:
    """Read sentence-transformers' files. A plain transformer has none, and gets mean pooling."""
    pooling: str | None = "mean"
    dense = []
    for module in _modules(folder):
        kind, place = module["type"].rpartition(".")[2], folder / module["path"]
        if kind == "Pooling":
            pooling = _pooling(read_json(place / "config.json"))
        elif kind == "Dense":
            dense.append(place)
        elif kind not in ("Transformer", "Normalize"):
            raise InputError(f"The encoder {name} has a {kind} module, which cannot be run here.")
    options = read_json(folder / "sentence_bert_config.json")
    prompting = read_json(folder / "config_sentence_transformers.json")
    prompts = {key.lower(): text for key, text in prompting.get("prompts", {}).items()}
    prefix = prompts.get("classification") or prompts.get(prompting.get("default_prompt_name"))
    # The E5 family says so only in its model cards.
    prefix = prefix or ("query: " if re.search(r"\be5-(small|base|large)", name) else "")
    lowercase = bool(options.get("do_lower_case"))
    return Recipe(pooling, prefix, options.get("max_seq_length"), lowercase, dense)


def _pooling(config: dict[str, Any]) -> str | None:
    on = [key.removeprefix("pooling_mode_") for key, value in config.items() if value is True]
    modes = config.get("pooling_mode") or [mode for mode in on if mode != "include_prompt"]
    modes = [modes] if isinstance(modes, str) else modes
    mode = _POOLINGS.get(modes[0], modes[0]) if len(modes) == 1 else None
    return mode if mode in _POOLINGS.values() else None


def _modules(folder: Path) -> list[dict[str, str]]:
    modules = read_json(folder / "modules.json") or []
    if any(os.path.isabs(one["path"]) or ".." in Path(one["path"]).parts for one in modules):
        raise InputError(f"{folder / 'modules.json'} names a folder outside its own.")
    return modules


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise InputError(f"Cannot read {file}: {error}") from None
