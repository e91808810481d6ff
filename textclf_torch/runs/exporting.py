"""The export command: write a saved model as a folder that ONNX Runtime can run."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.files import expand_home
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
    from textclf_torch.serving.export.folder import Exported, RealRows

# An int8 export is compared with the float32 model on this many rows, which are drawn from the
# first `_READ_ROWS` rows of a file.
_AGREEMENT_ROWS = 500
_READ_ROWS = 50_000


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

    The folder is kept only if it gives the model's answers on sample texts. InputError is raised
    for a model that ONNX cannot reproduce, such as one with hashed features, and for a model that
    would give every text the same answer or abstain on all. This needs the `export` extra.

    The folder's vocabulary holds words from the training texts. To leave out the rare words, train
    with a higher `min_df`.

    Parameters
    ----------
    model : path
        The folder that `train` wrote, or the model/ folder inside it.
    output : path
        The folder to write. An earlier export there is replaced.
    overwrite : bool
        Replace an earlier export even if its files were edited.
    precision : {"float32", "int8"}
        With "int8", the model's encoder is quantized. It is then smaller and faster, but a few
        answers change. The result's `agreement` gives the share of answers that stay the same.
    input : path, optional
        With "int8", a file of texts on which to measure that agreement. Up to 500 are used. By
        default they come from the run's test, validation or training file, or else are made up.
    encoder : path, optional
        Where the encoder's local folder is, if it has been moved since training.
    threshold : float, optional
        Predict the `positive` label when its probability reaches this value. This replaces the
        threshold that the model was trained with.
    positive : label, optional
        The label that `threshold` applies to. The default is the positive label from training.

    Returns
    -------
    Exported
        The folder, its size, and how far its probabilities are from the model's.

    Examples
    --------
    >>> export("outputs/tickets", "exported").largest_difference < 1e-4
    True
    """
    given = {
        "model": model,
        "output": output,
        "overwrite": overwrite,
        "precision": precision,
        "input": input,
        "encoder": encoder,
        "threshold": threshold,
        "positive": positive,
    }
    config = RunConfig.of("export", given)
    request = config.export
    model_folder = find_model(config.saved.folder)
    folder = expand_home(required(request.output, "output", "DIR"))
    if is_run_output(folder):
        raise InputError(
            f"{folder} belongs to a saved model or a training run, so the export cannot go there. "
            "Choose another `output`."
        )
    if input is not None and request.precision != "int8":
        raise InputError(
            '`input` is used only with `precision="int8"`, to measure how many answers quantizing '
            "changes. Leave `input` out, or set that precision."
        )

    from textclf_torch.serving.export.folder import write_export
    from textclf_torch.serving.usefulness import require_answers

    loaded = load_text_model(config.saved)
    require_answers(loaded)
    rows = None
    if input is not None:
        options = options_like_training(loaded, input, config.reading, ["text"])
        rows = _draw_rows(loaded, input, options)
    elif request.precision == "int8" and loaded.encoder_block:
        rows = _rows_of_run(loaded, model_folder.parent)
    return write_export(loaded, folder, request.overwrite, request.precision, rows)


def _rows_of_run(model: "Model", run: Path) -> "RealRows | None":
    """Return rows for measuring int8 agreement, from the data files that the model's run used.

    The test, validation and training files are tried in that order. The result is None if none of
    them can still be read.
    """
    # The model may have been moved out of its run's folder, and the data files may be gone.
    if (config := config_of(run)) is None:
        return None
    for path in filter(None, (config.data.test, config.data.validation, config.data.train)):
        with suppress(InputError, OSError), collecting_warnings(shown=False):
            if _is_on_disk(path):
                return _draw_rows(model, path, config.reading)
    return None


def _is_on_disk(path: Any) -> bool:
    """Return whether a path names only local files. Reading a pipe or a URL could hang."""
    if "://" in str(path):
        return False
    return all(file.is_file() or file.is_dir() for file in find_files(path))


def _draw_rows(model: "Model", path: Any, options: ReadOptions) -> "RealRows":
    """Pick rows for measuring int8 agreement, evenly spaced in case the file is sorted by label."""
    import numpy as np

    from textclf_torch.features.base import Inputs
    from textclf_torch.serving.export.folder import RealRows

    name = ", ".join(map(str, path)) if isinstance(path, list) else str(path)
    options = replace(options, trained_decimals=model.decimals)
    rows = next(iter_unlabelled(path, options, model.other_columns, _READ_ROWS), None)
    if not rows:
        raise InputError(
            f"{name} has no texts on which to compare the int8 export with the float32 model. Give "
            "an `input` file that has some."
        )
    drawn = np.unique(np.linspace(0, len(rows) - 1, _AGREEMENT_ROWS).round().astype(int))
    return RealRows(Inputs(rows.texts, columns=rows.columns).take(drawn), name)
