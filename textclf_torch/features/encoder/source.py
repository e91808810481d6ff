"""Find an encoder's files, on the Hugging Face Hub or in a folder."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from textclf_torch._core.cache_folder import expand_home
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


class Source(NamedTuple):
    """`revision` is a commit of the Hub or, for a folder, its `digest`."""

    name: str
    revision: str
    folder: Path


class _Bar(tqdm):
    """A progress bar that appears only on a terminal, and only after a second."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*arguments, **options | {"delay": 1, "leave": False, "disable": None})


def locate(name: str, revision: str | None) -> Source:
    """Find the files of a preset, a folder or a Hub id, and download them if necessary."""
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
            raise InputError(f"The encoder in {folder} has changed since the model was trained.")
    described = any((source.folder / name).is_file() for name in _DESCRIPTIONS)
    if not described or not any(file.suffix == ".safetensors" for file in files(source.folder)):
        raise InputError(
            f"{format_setting('encoder', name)} is not a transformer with a config.json and "
            "safetensors weights. Weights in other formats can run code, and are never loaded."
        )
    return source


@cache
def _from_hub(name: str, revision: str | None) -> Source:
    hub = require("huggingface_hub", "encoders")
    options = {"allow_patterns": _ALLOWED, "ignore_patterns": [f"{n}/*" for n in _OTHER_RUNTIMES]}
    downloads = _download_folder(import_module("huggingface_hub.constants").HF_HUB_CACHE)
    download = partial(hub.snapshot_download, name, cache_dir=downloads, tqdm_class=_Bar, **options)
    commit = revision
    try:
        # The download's own first request would wait for ever on a Hub that does not answer.
        listed = hub.HfApi().model_info(name, revision=revision, timeout=_HUB_SECONDS).siblings
        # As in transformers, a file decides the commit. A mirror's listing may name one it lacks.
        for first in {one.rfilename for one in listed or ()} & set(_DESCRIPTIONS):
            file = hub.hf_hub_download(name, first, revision=commit, cache_dir=downloads)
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
    """Return the Hub's usual cache or, if that cannot be made, a folder that lasts until exit."""
    try:
        (folder := expand_home(usual)).mkdir(parents=True, exist_ok=True)
    except (InputError, OSError):
        warn(f"The folder {usual} cannot be made, so each run downloads its encoder. Set HF_HOME.")
        folder = Path(tempfile.mkdtemp(prefix="textclf_torch-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _download_failure(errors: Any, error: Exception, name: str, revision: str | None) -> str:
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
        f"({cause}). Check the network, and try again. To work offline, name a folder, or train "
        "with `encoder_copy=True`."
    )


def files(folder: Path) -> list[Path]:
    """Return the files that running an encoder may read, relative to its folder."""
    places = {Path(), *(Path(one["path"]) for one in modules_of(folder))}
    found = (file for place in places for end in _ALLOWED for file in (folder / place).glob(end))
    return sorted(file.relative_to(folder) for file in found)


def digest(folder: Path) -> str:
    """Return a hash of an encoder's files, which changes if any file does."""
    pairs = [(file.as_posix(), file_hash(folder / file)) for file in files(folder)]
    hashes = [part for pair in pairs for part in pair]
    return hashlib.sha256(ascii(hashes).encode()).hexdigest()


def file_hash(file: Path) -> str:
    status = file.stat()
    return _file_hash(file, status.st_mtime_ns, status.st_ctime_ns, status.st_size)


@cache
def _file_hash(file: Path, *_version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def modules_of(folder: Path) -> list[dict[str, str]]:
    modules = read_json(folder / "modules.json") or []
    if any(os.path.isabs(one["path"]) or ".." in Path(one["path"]).parts for one in modules):
        raise InputError(f"{folder / 'modules.json'} names a path outside the encoder's folder.")
    return modules


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise InputError(f"Cannot read {file}: {error}") from None
