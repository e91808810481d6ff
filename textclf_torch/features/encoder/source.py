"""Find an encoder's files, on the Hugging Face Hub or in a folder, and read how to run it."""

import atexit
import hashlib
import json
import os
import re
import shutil
import tempfile
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tqdm import tqdm

from textclf_torch._core.files import expand_home
from textclf_torch._core.formatting import warn
from textclf_torch._core.imports import require
from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError

PRESETS = {
    "small": "intfloat/e5-small-v2",
    "base": "sentence-transformers/all-mpnet-base-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
# Neither code nor pickles are ever fetched or copied.
_ALLOWED = ["*.json", "*.txt", "*.model", "*.safetensors"]
_OTHER_RUNTIMES = ("onnx", "openvino")
_DESCRIPTIONS = "config.json", "modules.json"
_HUB_SECONDS = 10

# The version of how we interpret an encoder's config files. Version 1 ignored some options, such as
# `include_prompt` and `use_residual`. A saved model records its version and is always run by it, so
# that upgrading this package does not change the model's vectors.
RULES = 2
_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "last"}
_E5 = re.compile(r"\be5-(small|base|large)")
_E5_PREFIX = "query: "


class Source(NamedTuple):
    """Where an encoder's files are on this machine, and exactly which version they are.

    `name` is a Hub id or an absolute path. `revision` is the Hub's commit or the folder's `digest`.
    """

    name: str
    revision: str
    folder: Path


class _Bar(tqdm):
    """A progress bar that appears only on a terminal, and only after a second."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*arguments, **options | {"delay": 1, "leave": False, "disable": None})


def locate(name: str, revision: str | None) -> Source:
    """Find the files of the encoder `name`, and download them if necessary.

    `name` is a preset such as "small", a folder, or a Hub id. If `revision` is given, a Hub model
    is fetched at that commit, and a folder is refused unless its files still have that hash.
    """
    folder = expand_home(name)
    if folder.is_absolute() and not folder.is_dir():
        raise InputError(
            f"The encoder's folder {folder} is missing. If it has moved, name its new place with "
            "`encoder=DIR`."
        )
    if name in PRESETS or not folder.is_dir():
        source = _from_hub(PRESETS.get(name, name), revision)
    else:
        source = Source(str(folder.resolve()), digest(folder), folder)
        if revision not in (None, source.revision):
            raise InputError(
                f"The encoder in {folder} has changed since the model was trained. Restore its "
                "original files, or train the model again."
            )
    described = any((source.folder / file).is_file() for file in _DESCRIPTIONS)
    if not described or not any(file.suffix == ".safetensors" for file in files(source.folder)):
        raise InputError(
            f"{format_setting('encoder', name)} is not a transformer with a config.json and "
            "safetensors weights. Weights in other formats can run code, and are never loaded."
        )
    return source


@cache
def _from_hub(name: str, revision: str | None) -> Source:
    """Download a model from the Hub. If the Hub cannot be reached, use an earlier download."""
    hub = require("huggingface_hub", "encoders")
    ignored = [f"{runtime}/*" for runtime in _OTHER_RUNTIMES]
    options = {"allow_patterns": _ALLOWED, "ignore_patterns": ignored}
    downloads = _download_folder(import_module("huggingface_hub.constants").HF_HUB_CACHE)
    download = partial(hub.snapshot_download, name, cache_dir=downloads, tqdm_class=_Bar, **options)
    commit = revision
    try:
        # The download's own first request would wait for ever on a Hub that does not answer.
        listed = hub.HfApi().model_info(name, revision=revision, timeout=_HUB_SECONDS).siblings
        # Take the commit from a downloaded file, as transformers does, because a mirror's listing
        # may name a commit that the mirror cannot serve.
        for description in {entry.rfilename for entry in listed or ()} & set(_DESCRIPTIONS):
            file = hub.hf_hub_download(name, description, revision=commit, cache_dir=downloads)
            commit = Path(file).parent.name
        folder = Path(download(revision=commit))
    except Exception as error:  # The network's errors have no base class in common.
        try:
            folder = Path(download(revision=revision, local_files_only=True))
        except (OSError, ValueError):
            raise InputError(_download_failure(hub.errors, error, name, revision)) from None
    return Source(name, folder.name, folder)


@cache
def _download_folder(usual: str) -> Path:
    """Return the folder to download into, creating it if necessary.

    The result is `usual`, the Hub's cache, or if that cannot be created, a temporary folder that is
    deleted when the process exits.
    """
    try:
        (folder := expand_home(usual)).mkdir(parents=True, exist_ok=True)
    except (InputError, OSError):
        warn(
            f"The download folder {usual} cannot be created, so every run downloads the encoder "
            "again. Set the environment variable HF_HOME to a writable folder."
        )
        folder = Path(tempfile.mkdtemp(prefix="textclf_torch-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _download_failure(errors: ModuleType, error: Exception, name: str, revision: str | None) -> str:
    """Return the message for a failed download. `errors` is the module `huggingface_hub.errors`."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"The encoder {name} is gated. Accept its terms on its Hugging Face page, and then log "
            "in with `hf auth login`, or set HF_TOKEN."
        )
    if isinstance(error, errors.HFValidationError) or status in (400, 401, 403, 404):
        at = f" at revision {revision}" if revision else ""
        return (
            f"{format_setting('encoder', name)} is not a folder, or a model that you can access "
            f"on the Hugging Face Hub{at}. Check its spelling, or choose from {', '.join(PRESETS)}."
        )
    reason = getattr(error, "strerror", None) or type(error).__name__
    cause = f"status {status}" if status else reason
    return (
        f"The encoder {name} has not been downloaded, and the Hugging Face Hub request failed "
        f"({cause}). Check the network, and try again. To work offline, set `encoder` to a local "
        "folder, or train with `encoder_copy=True`, which saves the encoder inside the model."
    )


def files(folder: Path) -> list[Path]:
    """Return the files that running an encoder may read, relative to its folder."""
    places = {Path(), *(Path(module["path"]) for module in modules_of(folder))}
    matches = (
        file for place in places for pattern in _ALLOWED for file in (folder / place).glob(pattern)
    )
    # Paths themselves would sort without regard to case on Windows, which would change `digest`.
    return sorted((file.relative_to(folder) for file in matches), key=lambda file: file.parts)


def digest(folder: Path) -> str:
    """Return a hash of an encoder's files, which changes if any file does."""
    pairs = [(file.as_posix(), _file_hash(folder / file)) for file in files(folder)]
    hashes = [part for pair in pairs for part in pair]
    return hashlib.sha256(ascii(hashes).encode()).hexdigest()


def _file_hash(file: Path) -> str:
    """Return a file's SHA-256. It is computed again only if the file's size or times change."""
    status = file.stat()
    return _cached_hash(file, status.st_mtime_ns, status.st_ctime_ns, status.st_size)


@cache
def _cached_hash(file: Path, *_version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def modules_of(folder: Path) -> list[dict[str, str]]:
    """Return the sentence-transformers modules listed in a folder's modules.json, if it has one."""
    modules = read_json(folder / "modules.json") or []
    paths = [module["path"] for module in modules]
    if any(os.path.isabs(path) or ".." in Path(path).parts for path in paths):
        raise InputError(
            f"{folder / 'modules.json'} names a path outside the encoder's folder. For safety, "
            "only files inside that folder are read."
        )
    return modules


def read_json(file: Path) -> Any:
    """Return the contents of a JSON file, or an empty dict if the file does not exist."""
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise InputError(f"Cannot read {file}: {error}") from None


class DenseLayer(NamedTuple):
    """A sentence-transformers Dense module, which is applied to the pooled vector.

    `folder` holds its weights. If `normalized` is true, its input is first scaled to unit length.
    """

    folder: Path
    normalized: bool


class Recipe(NamedTuple):
    """How to run an encoder, according to the sentence-transformers files in its folder.

    pooling       "mean", "cls", "max" or "last", or None for an unsupported pooling.
    prefix        the prompt to put before each text.
    window        the encoder's maximum sequence length, or None if the files do not say.
    lowercase     whether texts are lowercased first.
    dense         the layers that follow the pooling.
    pools_prefix  whether the prefix's tokens are included in the pooling.
    static        the folder of a static encoder's embedding table, or None for a transformer.
    rules         the version of `RULES`, which decides which of the files' options are obeyed.
    end_tokens    how many of the tokens that are read from a long text come from its end.
    """

    pooling: str | None
    prefix: str
    window: int | None
    lowercase: bool
    dense: list[DenseLayer]
    pools_prefix: bool
    static: Path | None
    rules: int
    end_tokens: int = 0


def read_recipe(name: str, folder: Path, rules: int = RULES) -> Recipe:
    """Read how to run the encoder `name` from the sentence-transformers files in `folder`.

    A plain transformer has no such files, and gets mean pooling.
    """
    pooling = {"pooling_mode": "mean"}
    static = None
    previous_kind = ""
    dense: list[DenseLayer] = []
    for module in modules_of(folder):
        kind = module["type"].rpartition(".")[2]
        place = folder / module["path"]
        if kind == "Pooling" and not dense:
            pooling = read_json(place / "config.json")
        elif kind == "Dense":
            dense.append(DenseLayer(place, normalized=previous_kind == "Normalize" and rules > 1))
        elif kind == "StaticEmbedding":
            static = place
        elif kind not in ("Transformer", "Normalize"):
            raise InputError(
                f"The encoder {name} has a sentence-transformers module of the type {kind}, which "
                "is not supported. Choose another `encoder`."
            )
        previous_kind = kind
    options = read_json(folder / "sentence_bert_config.json")
    return Recipe(
        pooling=_pooling(pooling),
        prefix=_prefix(name, folder),
        window=options.get("max_seq_length"),
        lowercase=bool(options.get("do_lower_case")),
        dense=dense,
        pools_prefix=bool(pooling.get("include_prompt", True)) or rules == 1,
        static=static,
        rules=rules,
    )


def _prefix(name: str, folder: Path) -> str:
    """Return the prompt to put before each text: the encoder's prompt for classification, if any.

    Failing that, it is the encoder's default prompt, or "query: " for an E5 model, or nothing.
    """
    prompting = read_json(folder / "config_sentence_transformers.json")
    prompts = prompting.get("prompts") or {}
    task = next((text for key, text in prompts.items() if key.lower() == "classification"), None)
    if prefix := task or prompts.get(prompting.get("default_prompt_name")):
        return str(prefix)
    return _E5_PREFIX if _is_e5(name, folder) else ""


def _is_e5(name: str, folder: Path) -> bool:
    """Tell whether an encoder is of the E5 family, whose config files omit the prefix it needs.

    We look for a name such as "e5-small" in the Hub id or path, in config.json, and in a local
    folder's model card.
    """
    original_name = read_json(folder / "config.json").get("_name_or_path")
    if _E5.search(f"{name} {original_name}"):
        return True
    card = folder / "README.md"
    if not Path(name).is_absolute() or not card.is_file():
        return False
    text = card.read_text("utf-8", "replace").lower()
    return bool(_E5.search(text)) and _E5_PREFIX in text


def _pooling(config: dict[str, Any]) -> str | None:
    """Return our name for the pooling in a Pooling module's config, or None if it is unsupported.

    The config names the mode in `pooling_mode`, or has a flag such as `pooling_mode_cls_token`.
    """
    flags = [key.removeprefix("pooling_mode_") for key, value in config.items() if value is True]
    modes = config.get("pooling_mode") or [mode for mode in flags if mode != "include_prompt"]
    modes = [modes] if isinstance(modes, str) else modes
    mode = _POOLINGS.get(modes[0], modes[0]) if len(modes) == 1 else None
    return mode if mode in _POOLINGS.values() else None
