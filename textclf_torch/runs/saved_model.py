"""Load a saved model for a command, and read new files as its training file was read."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.files import expand_home
from textclf_torch._core.formatting import listing, warn
from textclf_torch._core.validation import Device, checked
from textclf_torch.data import ReadOptions
from textclf_torch.data.open_files import STDIN
from textclf_torch.data.sources import Paths
from textclf_torch.data.table import Table
from textclf_torch.errors import InputError
from textclf_torch.model.files import DESCRIPTION, find_model
from textclf_torch.runs.run_folder import config_of
from textclf_torch.settings.declaration import settings_of, shown
from textclf_torch.settings.saved_model import SavedModelSettings

if TYPE_CHECKING:
    from textclf_torch.model.model import Model


def load_model(folder: str | Path, device: str) -> "Model":
    """Load a saved model, and put it on a device.

    With `device="auto"`, only the encoder uses a GPU. The linear layer stays on the CPU, because
    starting a GPU would take longer than it saves.
    """
    # Import the numba kernels only now, so that a command can report a bad path without that wait.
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
    """Load the model that a command's settings name, and apply their encoder path and threshold.

    Raises InputError if the model takes a feature matrix and not text.
    """
    folder = find_model(saved.folder)
    model = load_model(folder, saved.device)
    if model.matrix_block:
        raise InputError(
            f"{saved.model} holds a LinearClassifier, which takes a matrix, not text. Load it in "
            "Python with textclf_torch.load, or give a model that was trained on texts."
        )
    if saved.encoder is not None:
        if not (block := model.encoder_block):
            raise InputError(f"{saved.model} was trained without an encoder. Remove `encoder`.")
        block.encoder.copy = expand_home(saved.encoder).resolve(), block.encoder.pin.revision
    if not model.columns and (config := config_of(folder.parent)):
        # A model of format 1 does not store its columns, but its run's config.yaml does.
        model.columns = config.columns
    from textclf_torch.model.model import with_threshold

    return with_threshold(model, saved.threshold, saved.positive)


def model_digest(folder: str | Path) -> str:
    """Return a SHA-256 that identifies a saved model.

    Hashing its JSON description is enough, because that holds the checksums of its other files.
    """
    return hashlib.sha256((find_model(folder) / DESCRIPTION).read_bytes()).hexdigest()


def options_like_training(
    model: "Model", path: Paths | Table, options: ReadOptions, roles: Iterable[str]
) -> ReadOptions:
    """Return `options`, changed to read new files in the way that the training file was read.

    An ambiguous number, such as 1,234, is read with the training file's decimal separator. `roles`
    lists which of the options "text" and "label" the user left unset. Each of those is set to the
    training file's column names, if the new files have such columns.
    """
    table = Table.of(path, options)
    changes: dict[str, Any] = {"trained_decimals": model.decimals}
    for role in roles:
        names = model.columns.get(role, [role])
        if names == [role] or STDIN in table.paths:
            continue
        # If any file has the columns, all must. Reading then reports a file that lacks them.
        if any(file.has_columns(names) for file in table.files):
            changes[role] = names if len(names) > 1 else names[0]
        elif role == "text" and len(names) > 1:
            warn(
                f"The model was trained on the columns {listing(names)} together, and "
                f'{table.paths[0]} does not have them all, so only "text" is read. Name other '
                "columns with `text=`."
            )
    return replace(options, **changes)


@contextmanager
def with_training_hint(model: str, options: ReadOptions, command: str) -> Iterator[None]:
    """If reading a file fails, add a note that lists the reading options that training used.

    For example, the user may have trained with `encoding="cp1252"` and forgotten it in `command`.
    We only suggest such options, because a new file need not look like the training file.
    """
    try:
        yield
    except InputError as error:
        # The model may have been moved away from its run's config.
        config = config_of(find_model(model).parent)
        trained = config.reading if config else options
        if forgotten := [
            shown(trained, setting.name)
            for setting in settings_of(ReadOptions)
            if getattr(options, setting.name) == setting.default != getattr(trained, setting.name)
            and command not in setting.unused_by
        ]:
            error.add_note(f"The model was trained with: {' '.join(forgotten)}")
        raise
