"""Respell labels, skip the rows that cannot be used, and report how many were skipped and why."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from textclf_torch._core.formatting import count_of, listing, shorten, warn
from textclf_torch.data.cells import as_label
from textclf_torch.data.corpus import Corpus
from textclf_torch.data.label_forms import Missing
from textclf_torch.data.label_spellings import LabelSpellings
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

# Training stops to ask what rows with no tags mean, if they are most rows and at least this many.
_MIN_DOUBTFUL_ROWS = 10


class NoRowsError(InputError):
    """The input has no row to use."""


class RowFilter:
    """Filters the batches of one input, and then reports on all of them.

    `other` maps the other columns to their settings. If any is a feature, a row needs no text.
    """

    def __init__(self, options: ReadOptions, training: bool, other: Mapping[str, str]) -> None:
        self.options, self.training = options, training
        self.needs_text = training and not {"numeric", "categorical"} & set(other.values())
        self.spellings: LabelSpellings | None = None
        # The labels in `exclude_labels` that no row has had so far.
        self.unmatched = set(map(as_label, options.excluded))
        self.kept = self.blank = 0
        self.skipped: Counter[str] = Counter()
        # The number of rows with each label, if the labels are 0/1 columns or vectors.
        self.label_counts: dict[str, int] = {}

    def keep(self, rows: Corpus) -> Corpus:
        """Return the usable rows of a batch, whose labels are as `labels_of` gave them."""
        if self.spellings is None:
            known = rows.form.classes if rows.form else ()
            self.spellings = LabelSpellings(known, self.options.merge_labels)
        if self.needs_text and not all(map(str.strip, rows.texts)):
            rows = self._skip(rows, "no text", [not text.strip() for text in rows.texts])
        rows = self._skip_labels(rows, "no label but an error such as #N/A", [Missing.ERROR])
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
        sets = [set(row) if isinstance(row, list) else {row} for row in rows.labels]
        excluded = self._excluded_among(set().union(*sets), spellings)
        matched = set(map(spellings.key, excluded))
        self.unmatched = {label for label in self.unmatched if spellings.key(label) not in matched}
        rows = self._skip(rows, "an excluded label", [set() < row <= excluded for row in sets])
        if not rows.multilabel:
            return rows
        labels = [[label for label in row if label not in excluded] for row in rows.labels]
        return replace(rows, labels=labels)

    def _count(self, rows: Corpus, spellings: LabelSpellings) -> None:
        columns, width = self.options.label_columns, rows.form and rows.form.width
        if rows.form and rows.form.named:
            columns = ()
        if names := list(map(as_label, columns if len(columns) > 1 else range(width or 0))):
            counts = Counter(chain.from_iterable(rows.labels))
            excluded = self._excluded_among(set(names), spellings)
            for name in dict.fromkeys(names):
                if name not in excluded:
                    n_rows = counts[spellings.chosen.get(name, name)]
                    self.label_counts[name] = self.label_counts.get(name, 0) + n_rows

    def report(self, name: str) -> None:
        reasons = sorted((+self.skipped).items(), reverse=True)
        skipped = " and ".join(f"{count_of(n, 'row')} with {reason}" for reason, n in reasons)
        if not self.kept and not skipped:
            raise NoRowsError(f"{name} is empty: it has no rows of data. Add one for each text.")
        if not self.kept:
            raise NoRowsError(f"{name} has no usable row: {skipped}. Check `text=` and `label=`.")
        if skipped:
            warn(f"{name}: skipped {skipped}, and kept {self.kept:,}.")
        if self.spellings:
            self.spellings.report(name, training=self.training)
        if self.blank and self.options.skip_unlabelled is None:
            self._report_blank_rows(name)
        if not self.training:
            return
        if self.unmatched:
            warn(f"{name}: no row has {_quoted(sorted(self.unmatched))}. Check `exclude_labels`.")
        constant = [
            f"{rows} has {_quoted(labels)}"
            for rows, count in (("no row", 0), ("every row", self.kept))
            if (labels := [label for label, n in self.label_counts.items() if n == count])
        ]
        if constant:
            warn(
                f"{name}: {', and '.join(constant)}. A label needs rows with it and rows without "
                "it to be learnt. Add some, or leave it out with `exclude_labels=`."
            )

    def _report_blank_rows(self, name: str) -> None:
        found = f"{name}: {self.blank:,} of {self.kept:,} rows have no label"
        if self.training and self.blank >= _MIN_DOUBTFUL_ROWS and 2 * self.blank > self.kept:
            raise InputError(
                f"{found}. Set `skip_unlabelled=True` if they are not labelled yet, or "
                "`skip_unlabelled=False` if no label applies to them."
            )
        warn(
            f"{found}, and are kept as negative examples for every label. Set "
            "`skip_unlabelled=True` if they are just not labelled yet, or `skip_unlabelled=False` "
            "to confirm this."
        )


def _quoted(labels: list[str]) -> str:
    return listing([f'"{shorten(label)}"' for label in labels], 10)
