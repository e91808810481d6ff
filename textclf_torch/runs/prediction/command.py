"""The predict command: check the request, then label into one table or a folder of them."""

import os
from contextlib import nullcontext
from typing import Any

from textclf_torch.data.remote import as_path
from textclf_torch.data.sources import find_files
from textclf_torch.data.writers import TableFormat, format_of
from textclf_torch.model.files import find_model
from textclf_torch.runs.prediction.labeller import Labeller, RowCounts
from textclf_torch.runs.prediction.output_file import refuse_protected, writing_alone
from textclf_torch.runs.prediction.shards import label_shards
from textclf_torch.runs.prediction.table import write_table
from textclf_torch.runs.rows.in_memory import accepts_tables
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.settings.declaration import required
from textclf_torch.settings.run_config import RunConfig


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
        A .csv, .tsv, .jsonl, .parquet, .arrow or .xlsx file. By default, CSV goes to standard
        output. A folder, which exists or ends in "/", gets a file for each input file, and a second
        call skips those that are done. Only an earlier output that nobody has edited is replaced,
        unless `overwrite=True`.
    **settings
        The command's settings, as in `keep_columns=True, top_k=3, min_confidence=0.8`.

    Examples
    --------
    >>> predict("outputs/tickets", "tickets.csv", "labelled.csv").rows
    300
    >>> predict("outputs/tickets", "tick*.csv", "billing/", keep="billing").shards
    1
    """
    config = RunConfig.of("predict", settings | {"model": model, "input": input, "output": output})
    request = config.predict
    find_model(config.saved.folder)
    source, output = required(request.input, "input", "FILE"), request.output
    target = None if output in (None, "-") else as_path(output)
    if target is not None and (output.endswith(("/", os.sep)) or target.is_dir()):
        return label_shards(source, target, config)
    files = find_files(source)
    if target is not None:
        refuse_protected(files, target)
    format = format_of(target) if target else TableFormat()
    labeller = Labeller(load_text_model(config.saved), config)
    with writing_alone(target, request.overwrite) if target else nullcontext() as draft:
        write_table(labeller, files, draft, format)
    return labeller.report()
