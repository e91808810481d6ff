"""The audit command: check the settings, read the rows, run the checks and write the findings."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.files import replacing
from textclf_torch._core.formatting import ResultTable, count_of, printable
from textclf_torch._core.validation import refuse_non_default
from textclf_torch.data.cells import decimal_marks
from textclf_torch.data.sources import find_files
from textclf_torch.data.writers.text import open_csv
from textclf_torch.errors import InputError
from textclf_torch.runs import run_folder
from textclf_torch.runs.messages import collecting_warnings, respell_settings
from textclf_torch.runs.rows.dataset import Workspace
from textclf_torch.runs.rows.sources import accepts_tables, read_unlabelled
from textclf_torch.runs.training.command import training_config
from textclf_torch.settings.run_config import RunConfig, under_torchrun

if TYPE_CHECKING:
    from textclf_torch.runs.auditing.findings import AuditContent

Record = dict[str, Any]

# The columns of each CSV file.
_ROW = ("line", "text", "label")
_ORIGIN = ("file", "row")
_SUSPICION = ("likelier_label", "likely_wrong", "probability", "likelier_probability", "words")
_COLUMNS = {
    run_folder.SUSPECTS: (*_ROW, *_SUSPICION, *_ORIGIN),
    run_folder.DUPLICATES: ("group", *_ROW, "part", "exact", "conflicting", *_ORIGIN),
}
_FILES = *_COLUMNS, run_folder.TO_LABEL, run_folder.SAMPLE


@dataclass(frozen=True)
class Audit(ResultTable):
    """A finished audit.

    `findings` is the content of audit.json. `suspects` (rows whose label may be wrong),
    `duplicates`, `to_label` and `random_sample` each hold the rows of one CSV file.
    """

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
        steps = [
            printable(f"{number}. {action['do']} {action['why']}")
            for number, action in enumerate(self.findings["actions"], start=1)
        ]
        paragraphs = [self.findings["headline"]]
        if steps:
            paragraphs.append("\n".join(steps))
        if self.suspects and not self.findings["suspects"]["likely_wrong"]:
            paragraphs.append(
                f"The model disagrees with {count_of(len(self.suspects), 'label')}, which "
                f"{self.folder / run_folder.SUSPECTS} lists with the most suspect first. Most are "
                "probably the model's own mistakes, but the first few dozen are worth reading."
            )
        paragraphs.append(f"Report: {self.folder / run_folder.REPORT}")
        return "\n\n".join(paragraphs)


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
        Unlabelled texts. The audit chooses which of them to label for training and for testing,
        and tests whether they differ from the training texts (drift). With no `train`, it only
        chooses the first texts to label.
    verbose : bool
        Show progress bars.
    **settings
        The settings of `train`, and three more. Texts are near-copies if their words and bigrams
        have a Jaccard similarity of at least `similarity`. `to_label` limits the rows of
        to_label.csv, and `significance` is the significance level of the test for drift.

    Examples
    --------
    >>> result = audit("tickets.csv", "outputs/audit", n_folds=3)
    >>> result.findings["rows"], result.findings["suspects"]["likely_wrong"]
    (1100, 0)
    """
    settings |= {"train": train, "input": input}
    _refuse_unused_settings(RunConfig.of("audit", settings))
    config = training_config(settings, command="audit", verbose=verbose)
    folder = run_folder.choose(folder, "audit")
    request = config.audit
    if request.input is not None:
        find_files(request.input)
    with (
        run_folder.claiming(folder, run_folder.to_yaml(config), also=_FILES),
        collecting_warnings() as notes,
    ):
        # The audit's own check for leaks replaces this warning, and counts near-copies too.
        warnings.filterwarnings("ignore", ".* test texts are also training texts")
        result = Audit(folder, **_content(config)._asdict())
        result.findings["notes"] = list(notes)
        _write(result, config)
    return result


def _content(config: RunConfig) -> "AuditContent":
    """Read the rows, and run the checks on them."""
    data, other, source = config.data, config.fit.other_columns, config.audit.input
    if source is not None and data.uses_sample:
        texts = read_unlabelled(source, "input", data, config.reading, other)

        from textclf_torch.runs.auditing.findings import first_texts_to_label

        return first_texts_to_label(texts, config)
    workspace = Workspace()
    split = workspace.dataset(data, config.reading, other)
    unsplit = replace(data, test_size=0.0) if data.held_out_share else data
    whole = workspace.dataset(replace(unsplit, validation_size=None), config.reading, other)
    new = None
    if source is not None:
        reading = replace(config.reading, trained_decimals=decimal_marks(whole.train.columns))
        new = read_unlabelled(source, "input", data, reading, other)

    from textclf_torch.runs.auditing.findings import Auditor

    return Auditor(config, whole, split, new).run()


def _refuse_unused_settings(config: RunConfig) -> None:
    """Refuse the settings of `train` that an audit would ignore."""
    if config.data.streaming or under_torchrun():
        raise InputError(
            "An audit needs all rows in memory, in one process. Run it without `streaming=True` "
            "or torchrun, on a sample if the rows are too many."
        )
    refuse_non_default(config.recovery, ["resume"], "in an audit")
    refuse_non_default(config.scoring, ["slices"], "in an audit")
    fix = "An audit checks labelled rows. Give texts with no label as `input`."
    refuse_non_default(config.data, ["label_names", "unlabelled"], "in an audit", fix)
    refuse_non_default(config.fit, ["encoder_distill", "out_of_scope"], "in an audit")


def _write(result: Audit, config: RunConfig) -> None:
    """Write the audit's CSV files, its report and audit.json."""
    from textclf_torch.report.audit_page import write_audit_report
    from textclf_torch.runs.results.texts_to_label import write_files

    tables = {run_folder.SUSPECTS: result.suspects, run_folder.DUPLICATES: result.duplicates}
    for name, records in tables.items() if result.findings["rows"] else ():
        table = {column: [record[column] for record in records] for column in _COLUMNS[name]}
        for column in records[0].get("columns", ()) if records else ():
            table.setdefault(column, [record["columns"][column] for record in records])
        with open_csv(result.folder / name, list(table)) as writer:
            writer.write_rows(zip(*table.values(), strict=True))
    if (source := config.audit.input) is not None:
        write_files(result.folder, result.to_label, result.random_sample, source, config)
    for action in result.findings["actions"]:
        action["why"] = respell_settings(action["why"])
    with replacing(result.folder / run_folder.REPORT) as draft:
        write_audit_report(draft, result.findings)
    run_folder.write_json(result.folder / run_folder.AUDIT, result.findings)
