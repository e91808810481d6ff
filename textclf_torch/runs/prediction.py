"""The predict job: a row of CSV for each input row, written as it is ready."""

import os
import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._core.formatting import warn
from textclf_torch._core.model_files import find_model
from textclf_torch._core.validation import argument
from textclf_torch.data import Corpus, ReadOptions, find_files, open_csv
from textclf_torch.data.corpus import joined
from textclf_torch.data.reading import iter_unlabelled
from textclf_torch.data.sources import STDIN
from textclf_torch.errors import InputError
from textclf_torch.runs import IDLE_IN_PREDICT, config
from textclf_torch.runs.folder import is_run_output
from textclf_torch.runs.options import Prediction, pick, required
from textclf_torch.runs.saved import load_text_model, reminding_of_training, training_columns


class Written(NamedTuple):
    """How many rows were labelled, and on how many the model abstained below `min_confidence`."""

    rows: int
    abstained: int
    min_confidence: float | None


def predict(model: Any = None, input: Any = None, output: Any = None, **settings: Any) -> Written:
    """Label a file of any size with a saved model. For rows in memory, see `predict_table`.

    Parameters
    ----------
    model : path
        A run's folder, or its model/.
    input : path or list of paths
        The texts. "-" reads lines from standard input.
    output : path, optional
        The file to write. By default standard output.
    **settings
        The command's settings, as in `id_column="ticket", top_k=3, min_confidence=0.8`.

    Examples
    --------
    >>> predict("outputs/tickets", "tickets.csv", "labelled.csv").rows
    300
    """
    values = config.completed(
        "predict", settings | {"model": model, "input": input, "output": output}
    )
    request, options = Prediction.of(values), pick(ReadOptions, values)
    find_model(required(values["model"], "model", "DIR"))
    source = required(request.input, "input", "FILE")
    target = None if request.output in (None, "-") else Path(values["output"]).expanduser()
    if target is not None:
        _refuse_overwriting(find_files(source), target)
    loaded = load_text_model(values)

    from textclf_torch.features.base import Inputs

    if "text" not in settings:
        options = pick(ReadOptions, values | training_columns(loaded, source, values, ["text"]))
    id_column = None if request.id_column is None else str(request.id_column)
    other = ({} if id_column is None else {id_column: "id_column"}) | loaded.other_columns
    batches = _batches(source, options, other, loaded.batch_rows)
    # A file that cannot be read should fail before a header is written.
    with reminding_of_training(values["model"], options, IDLE_IN_PREDICT):
        first = list(islice(batches, 1))
    wanted = {
        "top_k": request.top_k,
        "with_probabilities": request.probabilities,
        "min_confidence": request.min_confidence,
    }
    header = list(loaded.predict(Inputs(), **wanted).to_dict())
    if id_column is not None:
        header.insert(0, f"input_{id_column}" if id_column in header else id_column)
    n_rows = n_unknown = n_abstained = 0
    with open_csv(target, header) as writer:
        for rows in chain(first, batches):
            found = loaded.predict(Inputs(rows.texts, columns=rows.columns), **wanted)
            ids = [] if id_column is None else [rows.columns[id_column]]
            writer.write_rows(zip(*ids, *found.to_dict().values(), strict=True))
            n_rows += len(rows)
            n_unknown += int((~found.has_known_feature).sum())
            n_abstained += int((~found.answered).sum())
    if n_unknown:
        warn(
            f"{n_unknown:,} of {n_rows:,} texts have no feature that the model knows, so their "
            "label rests on the bias alone. The column no_known_feature marks them."
        )
    return Written(n_rows, n_abstained, request.min_confidence)


def _refuse_overwriting(inputs: list[Path], target: Path) -> None:
    output = argument("output", str(target))
    if target.is_dir():
        raise InputError(f"{output} is a folder. Give a file, such as predictions.csv.")
    if target.is_file():
        found = [file.stat() for file in inputs if file.exists()]
        if STDIN in inputs:
            with suppress(OSError):  # A test or a notebook may have a stream with no descriptor.
                found.append(os.fstat(sys.stdin.fileno()))
        if any(os.path.samestat(one, target.stat()) for one in found):
            raise InputError(f"{output} would overwrite the input. Choose another file.")
    if is_run_output(target):
        raise InputError(
            f"{output} is part of a model, or a run's own test results. Choose another file."
        )
    if target.suffix.lower() in (".xlsx", ".parquet", ".json", ".jsonl", ".tsv", ".gz"):
        raise InputError(f"predict writes CSV, so {output} should end in .csv.")


def _batches(
    source: Any, options: ReadOptions, other: dict[str, str], size: int
) -> Iterator[Corpus]:
    """Yield full batches or, from standard input, whatever has come when no more is waiting."""
    if source != "-":
        yield from iter_unlabelled(source, options, other, size)
        return
    rows: list[Corpus] = []
    for row in iter_unlabelled(source, options, other, 1):
        rows.append(row)
        if len(rows) == size or os.name != "posix" or not select.select([sys.stdin], [], [], 0)[0]:
            yield joined(rows)
            rows = []
    if rows:
        yield joined(rows)
