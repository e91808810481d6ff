"""Load a saved model onto a device, and recall how its training file was read."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.cache_folder import expand_home
from textclf_torch._core.formatting import listing, warn
from textclf_torch._core.validation import Device, checked
from textclf_torch.data import ReadOptions
from textclf_torch.data.reading import has_columns
from textclf_torch.data.sources import STDIN, Paths, find_files
from textclf_torch.errors import InputError
from textclf_torch.model.files import DESCRIPTION, find_model
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.run_folder import config_of
from textclf_torch.settings.declaration import settings_of, shown
from textclf_torch.settings.saved_model import SavedModelSettings

if TYPE_CHECKING:
    from textclf_torch.model.model import Model


def load_model(folder: str | Path, device: str) -> "Model":
    """Load a model. With `auto`, only an encoder uses a GPU, since a GPU is slow to start."""
    # This import is late, so that a command reports a wrong path before the kernels load.
    from textclf_torch.model import storage

    device = checked("device", device, Device)
    model = storage.load(Path(folder))
    if block := model.encoder_block:
        block.encoder.device = device
    if device.startswith("cuda"):
        from textclf_torch._core.device import resolve_device
        from textclf_torch.solvers.linear import SparseLinear

        model.layer = SparseLinear.from_arrays(model.weights, model.bias, resolve_device(device))
    return model


def load_text_model(saved: SavedModelSettings) -> "Model":
    """Load the model that a command names, with the threshold that the command gives it."""
    folder = find_model(saved.folder)
    model = load_model(folder, saved.device)
    if model.matrix_block:
        raise InputError(f"{saved.model} holds a LinearClassifier, which takes a matrix, not text.")
    if saved.encoder is not None:
        if not (block := model.encoder_block):
            raise InputError(f"{saved.model} has no encoder. Leave `encoder` out.")
        block.encoder.copy = expand_home(saved.encoder).resolve(), block.encoder.pin.revision
    if not model.columns and (config := config_of(folder.parent)):
        # A model of format 1 does not store its columns, but its run's config.yaml does.
        model.columns = config.columns
    from textclf_torch.model.thresholds import with_threshold

    return with_threshold(model, saved.threshold, saved.positive)


def model_digest(folder: str | Path) -> str:
    """Identify a saved model. Its description holds the checksums of its other files."""
    return hashlib.sha256((find_model(folder) / DESCRIPTION).read_bytes()).hexdigest()


def options_like_training(
    model: "Model", path: Paths, options: ReadOptions, roles: Iterable[str]
) -> ReadOptions:
    """Return options that read new files as the model's training file was read.

    They have its decimal marks. For each of `roles`, "text" or "label", they name the training
    file's columns if the new files have those too.
    """
    files = find_files(path)
    found: dict[str, Any] = {"trained_decimals": model.decimals}
    for role in roles:
        names = model.columns.get(role, [role])
        if names == [role] or STDIN in files:
            continue
        with collecting_warnings(shown=False):
            # If one file has the columns, all must. Reading then names any file that lacks them.
            present = any(has_columns(file, options, names) for file in files)
        if present:
            found[role] = names if len(names) > 1 else names[0]
        elif role == "text" and len(names) > 1:
            warn(
                f"The model was trained on the columns {listing(names)} together, and {files[0]} "
                'does not have them all, so only "text" is read. Name other columns with `text=`.'
            )
    return replace(options, **found)


@contextmanager
def with_training_hint(model: str, options: ReadOptions, command: str) -> Iterator[None]:
    """Add a note to an InputError, listing the reading options that only training had set.

    The options are not applied, because a new file need not look like the training file.
    """
    try:
        yield
    except InputError as error:
        # The model may have been moved away from its run's config.
        config = config_of(find_model(model).parent)
        trained = config.reading if config else options
        if forgotten := [
            shown(trained, one.name)
            for one in settings_of(ReadOptions)
            if getattr(options, one.name) == one.default != getattr(trained, one.name)
            and command not in one.unused_by
        ]:
            error.add_note(f"The model was trained with: {' '.join(forgotten)}")
        raise
