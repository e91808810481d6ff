"""The predict command: check the request, then label into one table or a folder of them."""

import os
from functools import partial
from typing import Any

from textclf_torch.data.remote import as_path
from textclf_torch.data.sources import find_files
from textclf_torch.data.writers import format_of
from textclf_torch.model.files import find_model
from textclf_torch.runs.prediction.labeller import Labeller, RowCounts
from textclf_torch.runs.prediction.overwriting import (
    refuse_protected,
    remember_output,
    require_earlier_output,
)
from textclf_torch.runs.prediction.shards import label_shards
from textclf_torch.runs.prediction.table import write_table
from textclf_torch.runs.rows.in_memory import accepts_tables
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.settings.command_settings import required
from textclf_torch.settings.commands import with_defaults
from textclf_torch.settings.declaration import pick
from textclf_torch.settings.reading import ReadOptions
from textclf_torch.settings.saved_model import PredictSettings


@accepts_tables
def predict(model: Any = None, input: Any = None, output: Any = None, **settings: Any) -> RowCounts:
    """Label files of any size with a saved model. For rows in memory, see `predict_table`.

    Parameters
    ----------
    model : path
        A run's folder, or its model/.
    input : path, URL, list of them, or table
        The texts. "-" reads lines from standard input.
    output : path or URL, optional
        A .csv, .tsv, .jsonl, .parquet or .xlsx file. By default, CSV goes to standard output. A
        folder, which exists or ends in "/", gets a file for each input file, and a second call
        skips those that are done. A file that is not an earlier output is replaced only with
        `overwrite=True`.
    **settings
        The command's settings, as in `keep_columns=True, top_k=3, min_confidence=0.8`.

    Examples
    --------
    >>> predict("outputs/tickets", "tickets.csv", "labelled.csv").rows
    300
    >>> predict("outputs/tickets", "tick*.csv", "billing/", keep="billing").shards
    1
    """
    values = with_defaults("predict", settings | {"model": model, "input": input, "output": output})
    request = PredictSettings.of(values)
    pick(ReadOptions, values)  # A wrong option is reported before the model loads.
    find_model(required(values["model"], "model", "DIR"))
    source = required(request.input, "input", "FILE")
    target = None if request.output in (None, "-") else as_path(values["output"])
    if target is not None and (values["output"].endswith(("/", os.sep)) or target.is_dir()):
        return label_shards(source, target, values, "text" in settings)
    files = find_files(source)
    if target is not None:
        refuse_protected(files, target)
        format_of(target)
    labeller = Labeller(load_text_model(values), values, "text" in settings)
    check = partial(require_earlier_output, labeller) if target and not request.overwrite else None
    write_table(labeller, files, target, check=check)
    if target:
        remember_output(target)
    return labeller.report()
