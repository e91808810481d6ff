"""The update command: join new and corrected labels to a run's rows, and train a new run on them.

This module works out the new run's settings and its `History`. The training itself is that of the
train command, which applies the history while it reads the rows.
"""

import csv
import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from textclf_torch._core.formatting import count_of, warn
from textclf_torch._core.validation import format_setting
from textclf_torch.data import Corpus
from textclf_torch.data.cells import decimal_marks
from textclf_torch.data.corpus import LabelForm
from textclf_torch.data.row_filter import CHOSEN, HARD, RANDOM
from textclf_torch.data.sources import find_files
from textclf_torch.data.table import Table
from textclf_torch.data.writers.text import unescape_cell
from textclf_torch.errors import InputError
from textclf_torch.model.files import find_model
from textclf_torch.runs import run_folder
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.dataset import Workspace, inputs_of, labelled_rows
from textclf_torch.runs.rows.given_labels import (
    CONFIDENCE,
    PREDICTED,
    SUSPECT_MARK,
    TEXT_HASH,
    fitting_table,
    read_given_labels,
)
from textclf_torch.runs.rows.history import History, RowKey, same_label
from textclf_torch.runs.rows.sources import accepts_tables
from textclf_torch.runs.saved_model import load_model
from textclf_torch.runs.training.command import run_training, training_config
from textclf_torch.runs.updating.merging import Merger
from textclf_torch.settings.command_settings import UpdateSettings, slice_columns
from textclf_torch.settings.declaration import is_in_memory, pick, required
from textclf_torch.settings.run_config import RunConfig, defaults, keys, plain, under_torchrun
from textclf_torch.training.resuming import with_old_defaults

if TYPE_CHECKING:
    from textclf_torch.runs.results.run import Run

# A table of predictions shows confidences to six digits, but a spreadsheet may have rounded them.
_CONFIDENCE_TOLERANCE = 1e-3


@accepts_tables
def update(
    model: Any = None,
    add: Any = None,
    folder: Any = None,
    *,
    verbose: bool = False,
    **settings: Any,
) -> "Run":
    """Train a new run on an earlier run's rows, together with new and corrected labels.

    The earlier run and your files are never changed. The earlier test rows stay test rows, and the
    result's `metrics["rounds"]` has each round's score and its gain over the round before.

    Parameters
    ----------
    model : path
        The folder of the run to update, which train or update wrote.
    add : path, list of paths or table, optional
        Labelled rows. A row that matches an old one, by its id or else its text, corrects that
        row's label. Rows with a blank label are skipped.
    folder : path, optional
        The new run's folder. By default it is a new folder in outputs/.
    verbose : bool
        Show progress bars.
    **settings
        `input` names unlabelled texts, from which the next `to_label` texts to label are chosen.
        `reuse_choices=True` keeps what `model="auto"` chose. Any setting of `train` replaces the
        earlier run's, and `model_name="svm"` changes the kind of model.

    Examples
    --------
    >>> import pyarrow as pa
    >>> more = pa.table({"text": ["Can I pay by cheque?"], "label": ["billing"]})
    >>> update("outputs/tickets", more).metrics["rounds"][-1]["added"]
    1
    """
    own = {name: settings.pop(name) for name in vars(UpdateSettings()) if name in settings}
    request = pick(UpdateSettings, plain(own | {"run": model, "add": add}, _path_or_table))
    if "model_name" in settings:
        settings["model"] = settings.pop("model_name")
    previous = _run_folder(required(request.run, "run", "DIR"))
    if request.add is None and request.input is None and not settings:
        raise InputError("There is nothing to change. Give labelled rows as `add=FILE`.")
    metrics = json.loads((previous / run_folder.METRICS).read_bytes())
    old_settings = run_folder.read_settings("train", previous / run_folder.CONFIG)
    history = _history_of(previous, old_settings, metrics)
    if history.has_test_rows and "test_size" in settings:
        raise InputError("Test rows stay test rows in every round, so remove `test_size`.")
    if request.reuse_choices:
        settings["members"] = _chosen_members(metrics)
    config = _new_config(old_settings, settings, previous, verbose)
    if request.input is not None:
        find_files(request.input)
    folder = run_folder.choose(folder, "update")
    run_folder.refuse_used(folder)
    with collecting_warnings(shown=False) as notes:
        history = _with_added_rows(history, request, config, previous)
    config = replace(
        config,
        data=replace(config.data, history=str(folder / run_folder.HISTORY)),
        update=request,
        notes=(*config.notes, *notes),
    )
    run = run_training(config, folder, Workspace(), history=history.to_json())
    assert run is not None
    return run


def _path_or_table(text: str) -> str:
    return text if is_in_memory(text) else str(text)


def _run_folder(name: str) -> Path:
    folder = find_model(name).resolve().parent
    for needed in run_folder.CONFIG, run_folder.METRICS:
        if not (folder / needed).is_file():
            raise InputError(
                f"{name} is not the folder of a finished run: it has no {needed}. An update needs "
                "the run's settings and rows, so a saved model alone is not enough."
            )
    return folder


def _new_config(
    old: dict[str, Any], overrides: dict[str, Any], previous: Path, verbose: bool
) -> RunConfig:
    """Return the earlier run's settings with the overrides, and check that its files exist."""
    usual = defaults("train")
    inherited = {
        name: value
        for name, value in with_old_defaults(old).items()
        if repr(value) != repr(usual[name]) and name not in ("history", "members")
    }
    if overrides.get("model", old["model"]) != old["model"]:
        # A saved config has the n-grams and the penalty that suited the old kind of model.
        automatic = RunConfig.of("train", {"model": old["model"]}).by_name()
        inherited = {
            name: value
            for name, value in inherited.items()
            if repr(value) != repr(automatic[name]) and not _suits_one_model(name)
        }
    if "encoder" in overrides:
        inherited.pop("encoder_revision", None)
    if "test" in overrides:
        inherited.pop("test_size", None)
    if "validation" in overrides:
        inherited.pop("validation_size", None)
    settings = inherited | overrides
    if settings.get("streaming") or under_torchrun():
        raise InputError(
            "An update needs all rows in memory, in one process. Add `streaming=False`, or give "
            "all the files to the train command."
        )
    for name, source in RunConfig.of("train", settings).data.sources.items():
        if name not in overrides:
            _require_earlier_source(name, source, previous)
    return training_config(settings, verbose=verbose)


def _suits_one_model(name: str) -> bool:
    section = keys("train")[name].partition(".")[0]
    is_shared = name in ("metric", "max_megabytes", "bias")
    return section in ("model", "penalty", "optimizer", "loss") and not is_shared


def _require_earlier_source(name: str, source: Any, previous: Path) -> None:
    for path in source if isinstance(source, list) else [source]:
        if is_in_memory(path):
            raise InputError(
                f"The run in {previous} got `{name}` as a table in memory, which was not saved. "
                f"Give that table again, as `{name}=`."
            )
        try:
            find_files(path)
        except InputError:
            raise InputError(
                f"{path} is missing, and the run in {previous} needs it as `{name}`. Put the file "
                f"back, or give its new place with `{name}=FILE`."
            ) from None


def _chosen_members(metrics: Mapping[str, Any]) -> list[str]:
    """Return the members of the earlier run's blend, in the form of the setting `members`."""
    tried = metrics.get("search", {}).get("tried", ())
    members = [
        f"{member['model']} on {member['features'].replace(', ', '+')}"
        for member in tried
        if member["stage"] == "blend" and member.get("share")
    ]
    if not members:
        raise InputError(
            '`reuse_choices` needs a run in which `model="auto"` chose among models, and this run '
            "made no such choice. Remove `reuse_choices`."
        )
    return members


def _history_of(previous: Path, settings: dict[str, Any], metrics: dict[str, Any]) -> History:
    """Return the history up to the end of the earlier run. After train, it has no added rows."""
    from textclf_torch.runs.results.rounds import first_round

    history = History()
    if settings.get("history"):
        own = previous / run_folder.HISTORY
        path = own if own.is_file() else Path(settings["history"])
        if not path.is_file():
            raise InputError(
                f"{own} is missing. It has the rows that the earlier rounds added, so put it back."
            )
        history = History.read(path)
    was_split = not settings.get("test") and settings.get("data") != "newsgroups"
    if not history.has_test_rows:
        columns = list(RunConfig.of("train", settings).fit.other_columns)
        history = replace(history, columns=columns)
        if was_split and metrics["data"]["test_rows"]:
            history = replace(history, held_out=_test_keys(previous, metrics["data"]["multilabel"]))
    rounds = metrics.get("rounds") or [first_round(metrics)]
    return replace(history, rounds=rounds, previous=str(previous))


def _test_keys(run: Path, multilabel: bool) -> list[RowKey]:
    path = run / run_folder.PREDICTIONS
    if not path.is_file():
        raise InputError(f"{path} is missing. It says which rows are test rows, so put it back.")
    with path.open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    try:
        return [
            RowKey(
                text_hash=row[TEXT_HASH],
                columns_hash=row.get("columns_hash", ""),
                id=unescape_cell(row.get("id", "")),
                label=json.loads(row["label"]) if multilabel else unescape_cell(row["label"]),
                group=unescape_cell(row.get("group", "")),
            )
            for row in rows
        ]
    except (KeyError, ValueError):
        raise InputError(f"{path} is no longer as the run wrote it. Restore it.") from None


def _with_added_rows(
    history: History, request: UpdateSettings, config: RunConfig, previous: Path
) -> History:
    """Return the history with the rows of `request.add`, and with this round's counts."""
    roles = slice_columns(config.scoring.slices) | config.data.row_columns
    roles |= config.fit.other_columns
    files = [] if request.add is None else find_files(request.add)
    _warn_of_changed_files(history, files)
    counts = dict.fromkeys(("added", "added_to_test", "corrected", "unchanged"), 0)
    new_labels: list[str] = []
    for file in files:
        with collecting_warnings(shown=False):  # The training will give these warnings.
            old = labelled_rows(config, history)
        given = _read_added(file, old, roles, request, config, previous)
        merger = Merger(old, history, roles, trusts_ids=config.data.id_column is not None)
        changes = merger.changes(given, str(file))
        history = replace(
            history,
            rows=history.rows + changes.rows,
            corrections=history.corrections + changes.corrections,
            files=history.files | _checksums([file]),
        )
        counts["added"] += len(changes.rows)
        counts["added_to_test"] += sum(row.chosen == RANDOM for row in changes.rows)
        counts["corrected"] += len(changes.corrections)
        counts["unchanged"] += changes.unchanged
        if old:
            new_labels += sorted(_names_in(given) - _names_in(old))
    if files and not any(counts.values()):
        raise InputError(
            f"No row of {', '.join(map(str, files))} has a label to add. Fill in the column "
            f'"{config.reading.label_columns[0]}". A prediction that nobody has changed is never '
            "taken for a label: to confirm one, copy it to that column."
        )
    return replace(history, rounds=[*history.rounds, counts | {"new_labels": new_labels}])


def _read_added(
    file: Path,
    old: Corpus,
    roles: dict[str, str],
    request: UpdateSettings,
    config: RunConfig,
    previous: Path,
) -> Corpus:
    """Read the labelled rows of one added file. Their texts are empty if the file has only ids."""
    id_column = config.data.id_column or "id"
    trained = replace(config.reading, trained_decimals=decimal_marks(old.columns))
    table = fitting_table(file, trained, id_column, request.add_encoding)
    like = old.form or LabelForm(False)
    wanted = dict.fromkeys(("file", "row", TEXT_HASH, CONFIDENCE, SUSPECT_MARK), "add") | roles

    def read(table: Table) -> Corpus:
        try:
            rows = read_given_labels(table, like, wanted, id_column)
        except InputError as error:
            message = str(error).replace("`encoding", "`add_encoding")
            raise InputError(message) from None
        has_texts = table.options.text not in (TEXT_HASH, id_column)
        return rows if has_texts else replace(rows, texts=[""] * len(rows))

    given = Corpus([], []) if table.options.label == PREDICTED else read(table)
    has_predictions = table.files[0].has_columns([PREDICTED, CONFIDENCE])
    if given or not has_predictions:
        return given
    options = replace(table.options, label=PREDICTED, votes=False)
    return _edited_predictions(read(Table.of(table, options)), previous, str(file))


def _edited_predictions(rows: Corpus, run: Path, name: str) -> Corpus:
    """Keep the rows of a table of predictions in which a person has changed the predicted label.

    Such a row still has the confidence that the run's model gives, but not its label. A row with
    another confidence came from another model or threshold, so its label is only a prediction.
    """
    model = load_model(find_model(run), "auto")
    if not any(rows.texts) or not rows.columns.keys() >= model.other_columns.keys():
        return Corpus([], [])
    predictions = model.predict(inputs_of(rows, model.other_columns))
    answers, confidences = predictions.answers()
    written = np.array([_number(cell) for cell in rows.columns[CONFIDENCE]])
    is_ours = np.abs(written - confidences) <= _CONFIDENCE_TOLERANCE
    if 2 * is_ours.sum() <= len(rows):
        raise InputError(
            f"The predictions in {name} were not made by the run in {run}, so we cannot tell which "
            'of them you have corrected. Put the labels that you checked in a column "label".'
        )
    labels: list[Any] = rows.labels
    edited = [
        row
        for row, label in enumerate(labels)
        if is_ours[row] and label != answers[row] and not same_label(label, predictions.names[row])
    ]
    warn(
        f"{name}: took {count_of(len(edited), 'corrected prediction')} as labels, and skipped the "
        f'other {len(rows) - len(edited):,}. To confirm a prediction, copy it to a column "label".'
    )
    rows = rows.take(edited)
    # These rows were picked for being the model's mistakes, so they must never be test rows.
    return replace(rows, columns=rows.columns | {CHOSEN: [HARD] * len(rows)})


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return float("nan")


def _names_in(rows: Corpus) -> set[str]:
    return set(map(str, chain.from_iterable(rows.labels) if rows.multilabel else rows.labels))


def _checksums(files: list[Path]) -> dict[str, int]:
    local = (file for file in files if type(file) is type(Path()) and file.is_file())
    return {str(file.resolve()): zlib.crc32(file.read_bytes()) for file in local}


def _warn_of_changed_files(history: History, adding: list[Path]) -> None:
    """Name each file of an earlier round that is gone or changed. The history has its rows."""
    again = _checksums(adding)
    for name, checksum in history.files.items():
        now = _checksums([Path(name)]).get(name)
        if now is None:
            warn(
                f"{name}, which an earlier round added, is missing. Its rows are still used, "
                f"since the run keeps them in {run_folder.HISTORY}."
            )
        elif now != checksum and name not in again:
            warn(
                f"{name} has changed since an earlier round added it. To use the changes, add it "
                f"again with {format_setting('add', name)}."
            )
