"""The export command: write a saved model as a folder that ONNX Runtime can run."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch.errors import InputError
from textclf_torch.model.files import find_model
from textclf_torch.runs.run_folder import is_run_output
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.settings.command_settings import ExportSettings, required
from textclf_torch.settings.commands import with_defaults

if TYPE_CHECKING:
    from textclf_torch.serving.export.folder import Exported


def export(
    model: Any = None,
    output: Any = None,
    overwrite: bool = False,
    precision: str = ExportSettings.precision,
) -> "Exported":
    """Write a folder that labels raw text with `onnxruntime` and `tokenizers` alone.

    The folder is kept only if it agrees with the model on sample texts. A model that has no exact
    export raises InputError. Needs the `export` extra. The folder's vocabulary holds words of the
    training texts, and `min_df` drops the rare ones.

    Parameters
    ----------
    model : path
        A run's folder, or its model/.
    output : path
        The folder to write. An earlier export there is replaced.
    overwrite : bool
        Replace an earlier export even if its files were edited.
    precision : {"float32", "int8"}
        With "int8", an encoder is smaller and faster, and a few answers change.

    Examples
    --------
    >>> export("outputs/tickets", "exported").largest_difference < 1e-4
    True
    """
    values = with_defaults(
        "export", {"model": model, "output": output, "overwrite": overwrite, "precision": precision}
    )
    request = ExportSettings.of(values)
    find_model(required(request.model, "model", "DIR"))
    folder = Path(required(request.output, "output", "DIR")).expanduser()
    if is_run_output(folder):
        raise InputError(f"{folder} is part of a model or a run. Choose another `output`.")

    from textclf_torch.serving.export.folder import write_export

    return write_export(load_text_model(values), folder, request.overwrite)
