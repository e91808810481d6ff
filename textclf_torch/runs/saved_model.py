"""Load a saved model onto a device, and recall how its training file was read."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.cache_folder import expand_home
from textclf_torch._core.formatting import listing, warn
from textclf_torch._core.validation import Device, checked
from textclf_torch.data import ReadOptions
from textclf_torch.data.reading import has_columns
from textclf_torch.data.sources import STDIN, find_files
from textclf_torch.errors import InputError
from textclf_torch.model.files import DESCRIPTION, find_model
from textclf_torch.runs.config_file import read_config
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.run_folder import CONFIG
from textclf_torch.settings.command_settings import required
from textclf_torch.settings.commands import Values
from textclf_torch.settings.declaration import pick, settings_of, shown
from textclf_torch.settings.saved_model import SavedModelSettings

if TYPE_CHECKING:
    from textclf_torch.model.model import Model


def load_model(folder: str | Path, device: str) -> "Model":
    """Load a model. With `auto`, only an encoder uses a GPU, since a GPU is slow to start."""
    # This import is late, so that a command reports a wrong path before the kernels load.
    from textclf_torch.model import storage

    device = checked("device", device, Device)
    model = storage.load(Path(folder))
    if block := model.featurizer("encoder"):
        block.encoder.device = device
    if device.startswith("cuda"):
        from textclf_torch._core.device import resolve_device
        from textclf_torch.solvers.linear import SparseLinear

        model.layer = SparseLinear.from_arrays(model.weights, model.bias, resolve_device(device))
    return model


def load_text_model(values: Values) -> "Model":
    """Load the model that a command names, with the threshold that the command gives it."""
    saved = SavedModelSettings.of(values)
    folder = find_model(required(saved.model, "model", "DIR"))
    model = load_model(folder, saved.device)
    if model.featurizer("matrix"):
        raise InputError(f"{saved.model} holds a LinearClassifier, which takes a matrix, not text.")
    if saved.encoder is not None:
        if not (block := model.featurizer("encoder")):
            raise InputError(f"{saved.model} has no encoder. Leave `encoder` out.")
        block.encoder.copy = expand_home(saved.encoder).resolve(), block.encoder.pin.revision
    if not model.columns and (trained := _training_options(folder)):
        # A model of format 1 does not store its columns, but its run's config.yaml does.
        model.columns = {"text": list(trained.text_columns), "label": list(trained.label_columns)}
    from textclf_torch.model.thresholds import with_threshold

    return with_threshold(model, saved.threshold, saved.positive)


def model_digest(folder: str | Path) -> str:
    """Identify a saved model. Its description holds the checksums of its other files."""
    return hashlib.sha256((find_model(folder) / DESCRIPTION).read_bytes()).hexdigest()


def training_columns(model: "Model", path: Any, values: Values, roles: Iterable[str]) -> Values:
    """Return the training columns of each role, such as text or label, that the files have too."""
    files, found = find_files(path), {}
    for role in roles:
        names = model.columns.get(role, [role])
        if names == [role] or STDIN in files:
            continue
        with collecting_warnings(shown=False):
            options = pick(ReadOptions, values)
            # If one file has the columns, all must. Reading then names any file that lacks them.
            present = any(has_columns(file, options, names) for file in files)
        if present:
            found[role] = names if len(names) > 1 else names[0]
        elif role == "text" and len(names) > 1:
            warn(
                f"The model was trained on the columns {listing(names)} together, and {files[0]} "
                'does not have them all, so only "text" is read. Name other columns with `text=`.'
            )
    return found


@contextmanager
def with_training_hint(model: str, options: ReadOptions, command: str) -> Iterator[None]:
    """Add a note to an InputError, listing the reading options that only training had set.

    The options are not applied, because a new file need not look like the training file.
    """
    try:
        yield
    except InputError as error:
        trained = _training_options(find_model(model)) or options
        if forgotten := [
            shown(trained, one.name)
            for one in settings_of(ReadOptions)
            if getattr(options, one.name) == one.default != getattr(trained, one.name)
            and command not in one.unused_by
        ]:
            error.add_note(f"The model was trained with: {' '.join(forgotten)}")
        raise


def _training_options(model: Path) -> ReadOptions | None:
    # A model may have been moved away from its run's config.
    with suppress(InputError, OSError, AttributeError):
        return pick(ReadOptions, read_config("train", model.parent / CONFIG))
    return None
