"""The audit command: plan as train does, read the rows, run the checks and write the findings."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from textclf_torch._core.atomic import replacing
from textclf_torch._core.formatting import printable
from textclf_torch._core.result_table import ResultTable
from textclf_torch._core.validation import refuse_non_default
from textclf_torch.data.annotations import CHOSEN, HARD, RANDOM
from textclf_torch.data.numbers import decimal_marks
from textclf_torch.data.readers.request import normalize_name
from textclf_torch.data.sources import find_files
from textclf_torch.data.writers.safe_csv import open_csv
from textclf_torch.errors import InputError
from textclf_torch.runs import run_folder
from textclf_torch.runs.config_file import absolute, to_yaml
from textclf_torch.runs.messages import collecting_warnings, respell_settings
from textclf_torch.runs.rows.dataset import Workspace, absolute_paths
from textclf_torch.runs.rows.in_memory import accepts_tables
from textclf_torch.runs.rows.unlabelled import read_unlabelled
from textclf_torch.runs.training.plan import Plan, make_plan, under_torchrun
from textclf_torch.settings.command_settings import AuditSettings, RecoverySettings, ScoringSettings
from textclf_torch.settings.commands import Values, keys, with_defaults
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.declaration import pick
from textclf_torch.settings.fit import TextSettings

Record = dict[str, Any]

_ROW, _ORIGIN = ("line", "text", "label"), ("file", "row")
_COLUMNS = {
    run_folder.SUSPECTS: (
        *(*_ROW, "likelier_label", "likely_wrong", "probability", "likelier_probability"),
        *("words", *_ORIGIN),
    ),
    run_folder.DUPLICATES: ("group", *_ROW, "part", "exact", "conflicting", *_ORIGIN),
    run_folder.TO_LABEL: (*_ROW, "predicted", "alternative", "margin", *_ORIGIN),
    # The sample shows none of the model's answers, which could sway the person who labels it.
    run_folder.SAMPLE: (*_ROW, *_ORIGIN),
}


@dataclass(frozen=True)
class Audit(ResultTable):
    """A finished audit. `findings` is audit.json, and each list has the rows of one CSV file."""

    folder: Path
    findings: Record = field(repr=False)
    suspects: list[Record] = field(repr=False)
    duplicates: list[Record] = field(repr=False)
    to_label: list[Record] = field(repr=False)
    random_sample: list[Record] = field(repr=False)

    def records(self) -> list[Record]:
        return self.suspects

    def to_dict(self) -> Record:
        return self.findings

    def summary(self) -> str:
        """Return the headline and the recommended actions, as the command prints them."""
        steps = enumerate(self.findings["actions"], start=1)
        lines = [printable(f"{number}. {one['do']} {one['why']}") for number, one in steps]
        report = f"Report: {self.folder / run_folder.REPORT}"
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
        The labelled rows, all of which are audited. By default they are the bundled sample.
    folder : path, optional
        The folder to write to. By default it is a new folder in outputs/.
    input : path, list of paths or table, optional
        Unlabelled texts, to choose which to label for training and for testing, and to find drift.
    verbose : bool
        Show progress bars.
    **settings
        The settings of `train`, and three more. `similarity` is the share of words and bigrams
        that near-copies have in common, `to_label` limits the rows of to_label.csv, and
        `significance` is the level of the test for drift.

    Examples
    --------
    >>> result = audit("tickets.csv", "outputs/audit", n_folds=3)
    >>> result.findings["rows"], result.findings["suspects"]["likely_wrong"]
    (300, 0)
    """
    values = with_defaults("audit", settings | {"train": train, "input": input})
    request = AuditSettings.of(values)
    if values["train"] is None and values["data"] == "files":
        fix = "Name the labelled rows to compare these texts with."
        refuse_non_default(request, ["input"], "without `train`", fix)
    plan = _plan(values, run_folder.choose(folder, "audit"), verbose)
    if request.input is not None:
        find_files(request.input)
        values["input"] = absolute(request.input)
    config = to_yaml("audit", values | absolute_paths(plan.data))
    with run_folder.claiming(plan.folder, config, also=_COLUMNS), collecting_warnings() as notes:
        # The check for leaks says more than train's warning does, and counts near-copies too.
        warnings.filterwarnings("ignore", ".* test texts are also training texts")
        workspace, data, other = Workspace(), plan.data, plan.settings.other_columns
        split = workspace.dataset(data, plan.reading, other)
        unsplit = replace(data, test_size=0.0) if data.held_out_share else data
        whole = workspace.dataset(replace(unsplit, validation_size=None), plan.reading, other)
        new = None
        if request.input is not None:
            reading = replace(plan.reading, trained_decimals=decimal_marks(whole.train.columns))
            new = read_unlabelled(request.input, "input", data, reading, other)

        from textclf_torch.runs.auditing.findings import Auditor

        result = Audit(plan.folder, *Auditor(plan, request, whole, split, new).run())
        result.findings["notes"] = list(notes)
        _write(result, plan)
    return result


def _plan(values: Values, folder: Path, verbose: bool) -> Plan:
    if values["streaming"] or under_torchrun():
        raise InputError(
            "An audit needs all rows in memory, in one process. Run it without `streaming=True` "
            "or torchrun, on a sample if the rows are too many."
        )
    refuse_non_default(RecoverySettings.of(values), ["resume"], "in an audit")
    refuse_non_default(ScoringSettings.of(values), ["slices"], "in an audit")
    fix = "An audit checks labelled rows. Give texts with no label as `input`."
    refuse_non_default(DataSettings.of(values), ["label_names", "unlabelled"], "in an audit", fix)
    refuse_non_default(
        pick(TextSettings, values), ["encoder_distill", "out_of_scope"], "in an audit"
    )
    settings = {name: values[name] for name in keys("train")}
    return make_plan(settings | {"checkpoint_seconds": None}, folder, verbose=verbose)


def _write(result: Audit, plan: Plan) -> None:
    from textclf_torch.report.audit_page import write_audit_report

    tables = {run_folder.SUSPECTS: result.suspects, run_folder.DUPLICATES: result.duplicates}
    to_fill = {run_folder.TO_LABEL: result.to_label, run_folder.SAMPLE: result.random_sample}
    if result.findings["to_label"] is not None:
        tables |= to_fill
    for name, records in tables.items():
        table = {column: [one[column] for one in records] for column in _COLUMNS[name]}
        if name in to_fill:
            table = _with_training_columns(table, records, plan)
            table[CHOSEN] = [HARD if name == run_folder.TO_LABEL else RANDOM] * len(records)
        with open_csv(result.folder / name, list(table)) as writer:
            writer.write_rows(zip(*table.values(), strict=True))
    for action in result.findings["actions"]:
        action["why"] = respell_settings.get()(action["why"])
    with replacing(result.folder / run_folder.REPORT) as draft:
        write_audit_report(draft, result.findings)
    run_folder.write_json(result.folder / run_folder.AUDIT, result.findings)


def _with_training_columns(table: Record, records: list[Record], plan: Plan) -> Record:
    """Give a table the training file's columns, so that labelled rows can be added to that file.

    If an audit column has the same name as a training column, it gets the prefix `audit_`.
    """

    def cells(name: str, otherwise: Any = "") -> list[Any]:
        return [one["columns"].get(name, otherwise) for one in records]

    first, *others = plan.reading.text_columns
    # If the input has a single text column, the whole text goes in the first training column.
    texts = [one["columns"].get(first, one["text"]) for one in records]
    by_role: dict[str, Record] = {
        "text": {first: texts} | {name: cells(name) for name in others},
        "label": dict.fromkeys(plan.reading.label_columns, table["label"]),
    }
    extra = {name: cells(name) for name in plan.settings.other_columns}
    extra |= {
        name: cells(name, 1 if role == "weight" else "")
        for name, role in plan.data.row_columns.items()
    }
    taken = set(map(normalize_name, [*by_role["text"], *by_role["label"], *extra]))
    merged: Record = {}
    for name, column in table.items():
        merged |= by_role.get(name) or {f"audit_{name}" if name in taken else name: column}
    return merged | {name: extra[name] for name in extra if name not in merged}
