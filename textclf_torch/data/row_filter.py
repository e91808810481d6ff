"""Decide which of a file's labelled rows are used, and report how many were skipped and why.

There are two steps. Before the labels are parsed, `select_rows` applies the setting `where` and the
status columns that labelling tools export. Afterwards, `RowFilter` drops rows with no text, no
label or an excluded label.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from textclf_torch._core.formatting import count_of, listing, shorten, warn
from textclf_torch._core.groups_and_times import normalize_category
from textclf_torch._core.label_cells import unpack
from textclf_torch.data.cells import as_label, as_text, is_blank
from textclf_torch.data.corpus import Corpus, LabelForm
from textclf_torch.data.label_forms import Missing
from textclf_torch.data.label_names import LabelSpellings
from textclf_torch.data.readers.request import Chunk
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

# In multilabel data, a blank label may mean "no label applies" or "not labelled yet". Training
# stops to ask which, if over half of the rows are blank and there are at least this many of them.
_MIN_DOUBTFUL_ROWS = 10

# The files that we write for the user to label, such as to_label.csv, have the column CHOSEN. It is
# HARD in a row that was picked to train on, and RANDOM in a row of a random sample. In such rows,
# a blank label always means that the row has not been labelled yet.
CHOSEN, HARD, RANDOM = "textclf_chosen", "hard", "random"
_PRODIGY_COLUMNS = "answer", "_view_id"
_STYLE = "config.choice_style"


def marker_columns(options: ReadOptions) -> tuple[str, ...]:
    """Return the optional columns by which `select_rows` recognises a labelling tool's export.

    The recognised exports are Prodigy's, Argilla's and our own to_label.csv.
    """
    return CHOSEN, *_PRODIGY_COLUMNS, _STYLE, f"{options.label_columns[0]}.status"


def select_rows(chunk: Chunk, options: ReadOptions, skipped: Counter[str]) -> Chunk:
    """Keep the rows that match the setting `where`, and that a labelling tool marked as done.

    Each dropped row is counted in `skipped`, under a reason that completes "3 rows with ...".
    """
    label = options.label_columns[0]

    def keep(reason: str, flags: Iterable[bool]) -> Chunk:
        rows = [row for row, flag in enumerate(flags) if flag]
        skipped[reason] += len(chunk[label]) - len(rows)
        return _take_rows(chunk, rows)

    for name, wanted in options.conditions.items():
        values = {normalize_category(as_text(value)) for value in wanted}
        flags = [normalize_category(as_text(cell)) in values for cell in chunk[name]]
        chunk = keep(f'another value of "{name}"', flags)
    if CHOSEN in chunk:
        rows = zip(chunk[CHOSEN], *(chunk[name] for name in options.label_columns), strict=True)
        chunk = keep(
            "no label yet", (is_blank(how) or not all(map(is_blank, row)) for how, *row in rows)
        )
    if chunk.keys() >= set(_PRODIGY_COLUMNS) and "answer" not in (label, *options.conditions):
        chunk = keep("an answer other than accept", (cell == "accept" for cell in chunk["answer"]))
        if set(chunk.get(_STYLE, ())) == {"single"}:
            chunk[label] = [_single_choice(cell) for cell in chunk[label]]
    if statuses := chunk.get(f"{label}.status"):
        # This is an Argilla export. Each distinct answer to a text becomes a row of its own.
        per_row = list(map(_submitted_answers, chunk[label], statuses))
        chunk = _take_rows(chunk, [row for row, answers in enumerate(per_row) for _ in answers])
        chunk[label] = [answer for answers in per_row for answer in answers]
    return chunk


def hard_rows(chunk: Chunk) -> list[bool]:
    """Return whether each row was picked for labelling for being hard, or typical of a cluster.

    The result is [] if the table has no column that says so.
    """
    return [as_text(cell).strip().lower() == HARD for cell in chunk.get(CHOSEN, ())]


def _take_rows(chunk: Chunk, rows: list[int]) -> Chunk:
    return {name: [cells[row] for row in rows] for name, cells in chunk.items()}


def _single_choice(cell: Any) -> Any:
    return next(iter(cell), None) if isinstance(cell, list) and len(cell) < 2 else cell


def _submitted_answers(responses: Any, statuses: Any) -> list[Any]:
    """Return a row's distinct Argilla responses with the status "submitted", or [None] if none."""
    if isinstance(responses, str) and isinstance(statuses, str) and statuses.startswith("["):
        responses, statuses = unpack(responses), unpack(statuses)
    if not (isinstance(responses, list) and isinstance(statuses, list)):
        return [responses]
    pairs = zip(responses, statuses, strict=False)
    kept = [answer for answer, status in pairs if status == "submitted"]
    return [answer for n, answer in enumerate(kept) if answer not in kept[:n]] or [None]


class NoRowsError(InputError):
    """The input has no row to use."""


class EmptyFileError(NoRowsError):
    """The input has no rows at all, as opposed to having only rows that were skipped."""


class RowFilter:
    """Drops the unusable rows from each batch of one source, and at the end warns about them all.

    It also gives each label one spelling. `other` maps each extra column to the setting that named
    it, as in {"price": "numeric"}. Rows with no text are dropped only in training, and only if
    there is no numeric or categorical column to learn from.
    """

    def __init__(self, options: ReadOptions, training: bool, other: Mapping[str, str]) -> None:
        self.options = options
        self.training = training
        self.needs_text = training and not {"numeric", "categorical"} & set(other.values())
        self.spellings: LabelSpellings | None = None
        # The labels in `exclude_labels` that no row has had so far.
        self.unmatched = set(map(as_label, options.excluded))
        self.kept = 0
        # The number of multilabel rows that were kept although their label cell is blank.
        self.blank = 0
        self.skipped: Counter[str] = Counter()
        # The number of rows with each label, if the labels are 0/1 columns or vectors.
        self.label_counts: dict[str, int] = {}

    def keep(self, rows: Corpus) -> Corpus:
        """Return a batch's usable rows. Its labels must be the output of `labels_of`."""
        if self.spellings is None:
            known = rows.form.classes if rows.form else ()
            self.spellings = LabelSpellings(known, self.options.merge_labels)
        if self.needs_text and not all(map(str.strip, rows.texts)):
            rows = self._skip(rows, "no text", [not text.strip() for text in rows.texts])
        reason = "no label but a spreadsheet error such as #N/A"
        rows = self._skip_labels(rows, reason, [Missing.ERROR])
        no_tags = [Missing.BLANK, []] if self.options.skip_unlabelled else []
        rows = self._skip_labels(rows, "no label", ["", *no_tags])
        labels: list[Any] = rows.labels
        if n_blank := labels.count(Missing.BLANK):
            self.blank += n_blank
            rows = replace(rows, labels=[[] if row is Missing.BLANK else row for row in labels])
        # A label made only of invisible marks becomes empty here.
        rows = self._skip_labels(self.spellings.respell(rows), "no label", [""])
        if self.options.excluded:
            rows = self._exclude(rows, self.spellings)
        if rows.multilabel:
            self._count(rows, self.spellings)
        self.kept += len(rows)
        return rows

    def _skip_labels(self, rows: Corpus, reason: str, unusable: list[Any]) -> Corpus:
        if not any(label in rows.labels for label in unusable):
            return rows
        return self._skip(rows, reason, [label in unusable for label in rows.labels])

    def _skip(self, rows: Corpus, reason: str, skipped: list[bool]) -> Corpus:
        self.skipped[reason] += sum(skipped)
        return rows.take(row for row, skip in enumerate(skipped) if not skip)

    def _excluded_among(self, labels: set[str], spellings: LabelSpellings) -> set[str]:
        keys = {spellings.key(as_label(label)) for label in self.options.excluded}
        return {label for label in labels if spellings.key(label) in keys}

    def _exclude(self, rows: Corpus, spellings: LabelSpellings) -> Corpus:
        """Remove the labels in `exclude_labels`, and drop each row that had no other label."""
        sets = [set(row) if isinstance(row, list) else {row} for row in rows.labels]
        excluded = self._excluded_among(set().union(*sets), spellings)
        matched = set(map(spellings.key, excluded))
        self.unmatched = {label for label in self.unmatched if spellings.key(label) not in matched}
        all_excluded = [bool(row) and row <= excluded for row in sets]
        rows = self._skip(rows, "an excluded label", all_excluded)
        if not rows.multilabel:
            return rows
        labels = [[label for label in row if label not in excluded] for row in rows.labels]
        return replace(rows, labels=labels)

    def _count(self, rows: Corpus, spellings: LabelSpellings) -> None:
        """Count the rows of each label, if the labels are 0/1 columns or 0/1 vectors.

        In those forms a label can exist without any rows, as a column of zeros. `report` uses the
        counts to warn of a label that no row has, or that every row has.
        """
        form = rows.form or LabelForm(multilabel=True)
        if len(self.options.label_columns) > 1 and not form.named:
            names = list(map(as_label, self.options.label_columns))
        else:
            names = list(map(str, range(form.width or 0)))
        if names:
            counts = Counter(chain.from_iterable(rows.labels))
            excluded = self._excluded_among(set(names), spellings)
            for name in dict.fromkeys(names):
                if name not in excluded:
                    n_rows = counts[spellings.chosen.get(name, name)]
                    self.label_counts[name] = self.label_counts.get(name, 0) + n_rows

    def report(self, name: str) -> None:
        """Warn about all that was skipped or looks wrong. Raises NoRowsError if no row was kept."""
        reasons = sorted((+self.skipped).items(), reverse=True)
        skipped = " and ".join(f"{count_of(n, 'row')} with {reason}" for reason, n in reasons)
        if not self.kept and not skipped:
            raise EmptyFileError(f"{name} is empty: it has no rows of data. Add one for each text.")
        if not self.kept:
            raise NoRowsError(f"{name} has no usable row: {skipped}. Check `text=` and `label=`.")
        if skipped:
            hint = ""
            if self.training and self.skipped["no label"] > self.kept and not self.options.votes:
                hint = (
                    " If other columns hold cheaper labels for them, name those in `weak_labels`."
                )
            warn(f"{name}: skipped {skipped}, and kept {self.kept:,}.{hint}")
        if self.spellings:
            self.spellings.report(name, training=self.training)
        if self.blank and self.options.skip_unlabelled is None:
            self._report_blank_rows(name)
        if not self.training:
            return
        if self.unmatched:
            warn(
                f"{name}: no row has {_quoted(sorted(self.unmatched))}, so `exclude_labels` "
                "cannot exclude it. Check the spelling."
            )
        constant = []
        if in_no_row := [label for label, n in self.label_counts.items() if n == 0]:
            constant.append(f"no row has {_quoted(in_no_row)}")
        if in_every_row := [label for label, n in self.label_counts.items() if n == self.kept]:
            constant.append(f"every row has {_quoted(in_every_row)}")
        if constant:
            warn(
                f"{name}: {', and '.join(constant)}. A label can be learnt only if some rows have "
                "it and others do not. Add such rows, or drop the label with `exclude_labels=`."
            )

    def _report_blank_rows(self, name: str) -> None:
        summary = f"{name}: {self.blank:,} of {self.kept:,} rows have no label"
        if self.training and self.blank >= _MIN_DOUBTFUL_ROWS and 2 * self.blank > self.kept:
            raise InputError(
                f"{summary}. Set `skip_unlabelled=True` if they are not labelled yet, or "
                "`skip_unlabelled=False` if no label applies to them."
            )
        warn(
            f"{summary}, and are kept as negative examples for every label. Set "
            "`skip_unlabelled=True` if they are just not labelled yet, or `skip_unlabelled=False` "
            "to confirm this."
        )


def _quoted(labels: list[str]) -> str:
    return listing([f'"{shorten(label)}"' for label in labels], 10)
