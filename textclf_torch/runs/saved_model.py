"""A saved model for a job: load it, and read new files by the columns that it was trained on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.formatting import listing, warn
from textclf_torch._core.validation import Device, checked
from textclf_torch.data import ReadOptions
from textclf_torch.data.reading import has_columns
from textclf_torch.data.sources import STDIN, find_files
from textclf_torch.errors import InputError
from textclf_torch.model import storage
from textclf_torch.model.files import find_model
from textclf_torch.model.model import Model
from textclf_torch.runs.config_file import read_config
from textclf_torch.runs.folder import CONFIG
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.settings.commands import Values
from textclf_torch.settings.declaration import pick, settings_of, shown
from textclf_torch.settings.jobs import SavedModelSettings, required

if TYPE_CHECKING:
    from textclf_torch.model.model import Model


def load_text_model(values: Values) -> "Model":
    saved = SavedModelSettings.of(values)
    # A wrong path shows before the kernels are imported.
    folder = find_model(required(saved.model, "model", "DIR"))

    from textclf_torch.runs.saved_model import load_on

    model = load_on(folder, saved.device)
    if model.featurizer("matrix"):
        raise InputError(f"{saved.model} holds a LinearClassifier, which takes a matrix, not text.")
    if saved.encoder is not None:
        if not (block := model.featurizer("encoder")):
            raise InputError(f"{saved.model} has no encoder. Leave `encoder` out.")
        block.encoder.copy = Path(saved.encoder).expanduser().resolve(), block.encoder.pin.revision
    if not model.columns and (trained := _training_options(folder)):
        # A model of format 1 does not have them, but the run round it does.
        model.columns = {"text": list(trained.text_columns), "label": list(trained.label_columns)}
    return model


def training_columns(model: "Model", path: Any, values: Values, roles: Iterable[str]) -> Values:
    """Return, by role, the model's columns that a file has. Other roles keep their defaults."""
    file, found = find_files(path)[0], {}
    for role in roles:
        names = model.columns.get(role, [role])
        if names == [role] or file == STDIN:
            continue
        with collecting_warnings(shown=False):
            present = has_columns(file, pick(ReadOptions, values), names)
        if present:
            found[role] = names if len(names) > 1 else names[0]
        elif role == "text" and len(names) > 1:
            warn(
                f"The model was trained on the columns {listing(names)} together, and {file} does "
                'not have them all, so only "text" is read. Name others with `text=`.'
            )
    return found


@contextmanager
def reminding_of_training(model: str, options: ReadOptions, command: str) -> Iterator[None]:
    """Add to an error the run's reading options that were left unset this time.

    They are only advice: a new file need not look like the training file.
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


def load_on(folder: str | Path, device: str) -> Model:
    """`auto` multiplies on the CPU, where that takes less time than starting a GPU.

    An encoder is worth a GPU, and takes one if there is any.
    """
    device = checked("device", device, Device)
    model = storage.load(Path(folder))
    if block := model.featurizer("encoder"):
        block.encoder.device = device
    if device.startswith("cuda"):
        from textclf_torch._core.device import resolve_device
        from textclf_torch.solvers.linear import SparseLinear

        model.layer = SparseLinear.from_arrays(model.weights, model.bias, resolve_device(device))
    return model
