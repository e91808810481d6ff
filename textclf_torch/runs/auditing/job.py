"""The audit job: plan as train does, read the rows, run the checks and write what they found."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from textclf_torch._core.atomic import replacing
from textclf_torch._core.formatting import printable
from textclf_torch._core.result_table import ResultTable
from textclf_torch._core.validation import refuse_changed
from textclf_torch.data import Corpus, ReadOptions
from textclf_torch.data.corpus import joined
from textclf_torch.data.readers.request import fold
from textclf_torch.data.reading import has_columns, iter_unlabelled
from textclf_torch.data.sources import STDIN, find_files, name_of
from textclf_torch.data.writers.safe_csv import open_csv
from textclf_torch.errors import InputError
from textclf_torch.runs import folder as names
from textclf_torch.runs.config_file import absolute, to_yaml
from textclf_torch.runs.messages import collecting_warnings, respell_settings
from textclf_torch.runs.rows.dataset import BATCH_ROWS, Workspace, located_files
from textclf_torch.runs.rows.in_memory import accepts_tables
from textclf_torch.runs.rows.row_columns import found_in
from textclf_torch.runs.training.plan import Plan, make_plan, under_torchrun
from textclf_torch.settings.commands import Values, keys, with_defaults
from textclf_torch.settings.jobs import AuditSettings, RecoverySettings

Record = dict[str, Any]

_PLACE = ("row", "text", "label")
_COLUMNS = {
    names.SUSPECTS: (
        *(*_PLACE, "likelier_label", "likely_wrong", "probability", "likelier_probability"),
        *("words", "file"),
    ),
    names.DUPLICATES: ("group", *_PLACE, "part", "exact", "conflicting", "file"),
    names.TO_LABEL: (*_PLACE, "predicted", "alternative", "margin", "file"),
}


@dataclass(frozen=True)
class Audit(ResultTable):
    """`findings` is audit.json. The lists are the rows of the CSV files; `records` the suspects."""

    folder: Path
    findings: Record = field(repr=False)
    suspects: list[Record] = field(repr=False)
    duplicates: list[Record] = field(repr=False)
    to_label: list[Record] = field(repr=False)

    def records(self) -> list[Record]:
        return self.suspects

    def to_dict(self) -> Record:
        return self.findings

    def summary(self) -> str:
        """Return what to do first, as the command prints it."""
        steps = enumerate(self.findings["actions"], start=1)
        lines = [printable(f"{number}. {one['do']} {one['why']}") for number, one in steps]
        report = f"Report: {self.folder / names.REPORT}"
        return "\n\n".join([self.findings["headline"], *["\n".join(lines)] * bool(lines), report])


@accepts_tables
def audit(
    train: Any = None,
    folder: Any = None,
    *,
    input: Any = None,
    verbose: bool = False,
    **settings: Any,
) -> Audit:
    """Look for wrong labels, duplicates, leaks and confused classes, and write a report.

    Parameters
    ----------
    train : path, list of paths or table, optional
        The labelled rows, all of which are audited. By default the bundled sample.
    folder : path, optional
        Where to write. By default a new folder in outputs/.
    input : path, list of paths or table, optional
        Unlabelled texts, to choose what to label next and to test for drift.
    verbose : bool
        Show progress bars.
    **settings
        Those of `train`, and three more. `similarity` is the share of words and bigrams that
        near-duplicates have in common, `to_label` the most rows of to_label.csv, and
        `significance` the level of the test of drift.

    Examples
    --------
    >>> found = audit("tickets.csv", "outputs/audit", n_folds=3)
    >>> found.findings["rows"], found.findings["suspects"]["likely_wrong"]
    (300, 0)
    """
    values = with_defaults("audit", settings | {"train": train, "input": input})
    request = AuditSettings.of(values)
    if values["train"] is None and values["data"] == "files":
        fix = "Name the labelled rows that these texts are to be set beside."
        refuse_changed(request, ["input"], "without `train`", fix)
    plan = _plan(values, names.chosen(folder, "audit"), verbose)
    if request.input is not None:
        find_files(request.input)
        values["input"] = absolute(request.input)
    saved = to_yaml("audit", values | located_files(plan.data))
    with names.claiming(plan.folder, saved, also=_COLUMNS), collecting_warnings() as notes:
        # The check for leaks says more than train's warning does, and counts near-copies too.
        warnings.filterwarnings("ignore", ".* test texts are also training texts")
        workspace, data = Workspace(), plan.data
        dataset = workspace.dataset(data, plan.reading, plan.settings.other_columns)
        unsplit = replace(data, test_size=0.0) if data.held_out_share else data
        whole = workspace.dataset(
            replace(unsplit, validation_size=None), plan.reading, plan.settings.other_columns
        )
        new = None if request.input is None else _read_input(request.input, plan)

        from textclf_torch.runs.auditing.findings import Checks

        checks = Checks(plan, request, whole, dataset, new)
        found = Audit(plan.folder, *checks.run())
        found.findings["notes"] = list(notes)
        _write(found, plan)
    return found


def _plan(values: Values, folder: Path, verbose: bool) -> Plan:
    if values["streaming"] or under_torchrun():
        raise InputError(
            "An audit needs all rows in memory, in one process. Run it without `streaming=True` "
            "or torchrun, on a sample if the rows are too many."
        )
    refuse_changed(RecoverySettings.of(values), ["resume"], "in an audit")
    given = {name: values[name] for name in keys("train")}
    return make_plan(given | {"checkpoint_seconds": None}, folder, verbose=verbose)


def _read_input(path: Any, plan: Plan) -> Corpus:
    reading = _input_options(find_files(path)[0], plan)
    texts = dict.fromkeys(plan.reading.text_columns[1:] and plan.reading.text_columns, "text")
    other = found_in(path, reading, plan.data.row_columns | texts) | plan.settings.other_columns
    new = joined(iter_unlabelled(path, reading, other, BATCH_ROWS))
    if not any(map(str.strip, new.texts)):
        raise InputError(f"{name_of(path)} has no text. Check `input=`.")
    return new


def _input_options(file: Path, plan: Plan) -> ReadOptions:
    """Return the first way to read a file that finds its texts: as in training, or plainly."""
    trained, text = plan.reading, plan.reading.text
    plain = ReadOptions(encoding=trained.encoding, encoding_errors=trained.encoding_errors)
    ways = [replace(plain, text=text), plain]
    if plan.data.train and file.suffix == find_files(plan.data.train)[0].suffix:
        if trained.format != "auto" and not trained.columns:
            return trained
        # Names for a file with no header would fit one with a header too, so they come last.
        ways.insert(len(ways) if trained.columns else 0, trained)
    if file != STDIN and file.is_file():
        with collecting_warnings(shown=False):
            for way in ways:
                if has_columns(file, way, list(way.text_columns)):
                    return way
    return replace(plain, text=text) if len(trained.text_columns) == 1 else plain


def _write(found: Audit, plan: Plan) -> None:
    from textclf_torch.report.pages import write_audit_report

    tables = {names.SUSPECTS: found.suspects, names.DUPLICATES: found.duplicates}
    if found.findings["to_label"] is not None:
        tables[names.TO_LABEL] = found.to_label
    for name, records in tables.items():
        columns = list(_COLUMNS[name])
        table = {column: [one[column] for one in records] for column in columns}
        if name == names.TO_LABEL:
            table = _as_in_training(table, records, plan)
        with open_csv(found.folder / name, list(table)) as writer:
            writer.write_rows(zip(*table.values(), strict=True))
    for action in found.findings["actions"]:
        action["why"] = respell_settings.get()(action["why"])
    with replacing(found.folder / names.REPORT) as draft:
        write_audit_report(draft, found.findings)
    names.write_json(found.folder / names.AUDIT, found.findings)


def _as_in_training(ours: dict[str, list[Any]], records: list[Record], plan: Plan) -> Record:
    """Return a table with the training file's columns, so that its rows can join it once labelled.

    A column of ours makes way for one of the user's that has its name.
    """

    def cells(name: str, otherwise: Any = "") -> list[Any]:
        return [one["columns"].get(name, otherwise) for one in records]

    first, *others = plan.reading.text_columns
    # An input with one column of text has all of it in the first.
    whole = [one["columns"].get(first, one["text"]) for one in records]
    theirs = {
        "text": {first: whole} | {name: cells(name) for name in others},
        "label": dict.fromkeys(plan.reading.label_columns, ours["label"]),
    }
    last = {name: cells(name) for name in plan.settings.other_columns}
    last |= {
        name: cells(name, 1 if role == "weight" else "")
        for name, role in plan.data.row_columns.items()
    }
    taken = set(map(fold, [*theirs["text"], *theirs["label"], *last]))
    table: dict[str, Any] = {}
    for name, column in ours.items():
        table |= theirs.get(name) or {"audit_" * (name in taken) + name: column}
    return table | {name: last[name] for name in last if name not in table}
