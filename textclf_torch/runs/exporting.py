"""The export command: write a saved model as a folder that ONNX Runtime can run."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.cache_folder import expand_home
from textclf_torch.data import ReadOptions
from textclf_torch.data.reading import iter_unlabelled
from textclf_torch.data.sources import find_files
from textclf_torch.errors import InputError
from textclf_torch.model.files import find_model
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.run_folder import config_of, is_run_output
from textclf_torch.runs.saved_model import load_text_model, options_like_training
from textclf_torch.settings.declaration import required
from textclf_torch.settings.run_config import RunConfig
from textclf_torch.settings.saved_model import ExportSettings

if TYPE_CHECKING:
    from textclf_torch.model.model import Model
    from textclf_torch.serving.export.folder import RealRows
    from textclf_torch.serving.export.result import Exported

# The agreement is measured on this many rows, drawn from at most the first `_READ_ROWS` of a file.
_AGREEMENT_ROWS, _READ_ROWS = 500, 50_000


def export(
    model: Any = None,
    output: Any = None,
    overwrite: bool = False,
    precision: str = ExportSettings.precision,
    input: Any = None,
    encoder: Any = None,
    threshold: float | None = None,
    positive: Any = None,
) -> "Exported":
    """Write a folder that labels raw text with `onnxruntime` and `tokenizers` alone.

    The folder is kept only if it agrees with the model on sample texts. A model that has no exact
    export raises InputError, as does one that would give every text the same answer, or none.
    Needs the `export` extra. The folder's vocabulary holds words of the training texts, and
    `min_df` drops the rare ones.

    Parameters
    ----------
    model : path
        A run's folder, or its model/.
    output : path
        The folder to write. An earlier export there is replaced.
    overwrite : bool
        Replace an earlier export even if its files were edited.
    precision : {"float32", "int8"}
        With "int8", an encoder is smaller and faster, and a few answers change. The result's
        `agreement` gives the share that stay the same.
    input : path, optional
        With "int8", a file of texts to measure the agreement on. Up to 500 are used. By default
        they come from the run's test, validation or training file, or else are made up.
    encoder : path, optional
        The new place of an encoder's folder that has moved since training.
    threshold : float, optional
        Predict the `positive` label from this probability, in place of the model's own threshold.
    positive : label, optional
        The label that `threshold` is for. By default it is the one of training.

    Examples
    --------
    >>> export("outputs/tickets", "exported").largest_difference < 1e-4
    True
    """
    given = {"model": model, "output": output, "overwrite": overwrite, "precision": precision}
    given |= {"input": input, "encoder": encoder, "threshold": threshold, "positive": positive}
    config = RunConfig.of("export", given)
    request, saved = config.export, find_model(config.saved.folder)
    folder = expand_home(required(request.output, "output", "DIR"))
    if is_run_output(folder):
        raise InputError(f"{folder} is part of a model or a run. Choose another `output`.")
    if input is not None and request.precision != "int8":
        raise InputError('`input` is used only with `precision="int8"`. Leave it out.')

    from textclf_torch.serving.export.folder import write_export
    from textclf_torch.serving.usefulness import require_answers

    loaded, rows = load_text_model(config.saved), None
    require_answers(loaded)
    if input is not None:
        options = options_like_training(loaded, input, config.reading, ["text"])
        rows = _draw_rows(loaded, input, options)
    elif request.precision == "int8" and loaded.encoder_block:
        rows = _rows_of_run(loaded, saved.parent)
    return write_export(loaded, folder, request.overwrite, request.precision, rows)


def _rows_of_run(model: "Model", run: Path) -> "RealRows | None":
    """Return rows of the first file of the run's config.yaml that is still on this machine."""
    # A model may have been moved away from its run, and a run away from its files.
    if (config := config_of(run)) is None:
        return None
    for path in filter(None, (config.data.test, config.data.validation, config.data.train)):
        with suppress(InputError, OSError), collecting_warnings(shown=False):
            if _is_on_disk(path):
                return _draw_rows(model, path, config.reading)
    return None


def _is_on_disk(path: Any) -> bool:
    """Reading a pipe or a URL that the user did not ask for could wait for ever."""
    return "://" not in str(path) and all(one.is_file() or one.is_dir() for one in find_files(path))


def _draw_rows(model: "Model", path: Any, options: ReadOptions) -> "RealRows":
    """Draw rows at even steps, since a file may be sorted by label."""
    import numpy as np

    from textclf_torch.features.base import Inputs
    from textclf_torch.serving.export.folder import RealRows

    name = ", ".join(map(str, path)) if isinstance(path, list) else str(path)
    options = replace(options, trained_decimals=model.decimals)
    rows = next(iter_unlabelled(path, options, model.other_columns, _READ_ROWS), None)
    if not rows:
        raise InputError(f"{name} has no texts to measure the agreement on. Give another `input`.")
    drawn = np.unique(np.linspace(0, len(rows) - 1, _AGREEMENT_ROWS).round().astype(int))
    return RealRows(Inputs(rows.texts, columns=rows.columns).take(drawn), name)
