"""Skip the labelled rows that cannot be used, and report how many were skipped and why."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from textclf_torch._core.formatting import count_of, listing, shorten, warn
from textclf_torch.data.cells import as_label
from textclf_torch.data.corpus import Corpus
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions


class NoRowsError(InputError):
    """The input has no row to use."""


class RowFilter:
    """Filters the batches of one input, and then reports on all of them.

    `other` maps the other columns to their settings. If any is a feature, a row needs no text.
    """

    def __init__(self, options: ReadOptions, training: bool, other: Mapping[str, str]) -> None:
        self.options, self.training = options, training
        self.needs_text = training and not {"numeric", "categorical"} & set(other.values())
        self.excluded = set(map(as_label, options.excluded))
        self.unmatched = set(self.excluded)
        self.kept = self.empty = 0
        self.skipped: Counter[str] = Counter()
        # The number of rows with each label, if the labels are 0/1 columns or vectors.
        self.label_counts: dict[str, int] = {}

    def keep(self, rows: Corpus) -> Corpus:
        if self.needs_text and not all(map(str.strip, rows.texts)):
            rows = self._skip(rows, "no text", [not text.strip() for text in rows.texts])
        unlabelled: list[Any] = ["", []] if self.options.skip_unlabelled else [""]
        if any(nothing in rows.labels for nothing in unlabelled):
            rows = self._skip(rows, "no label", [label in unlabelled for label in rows.labels])
        if self.excluded:
            rows = self._exclude(rows)
        if rows.multilabel:
            self._count(rows)
        self.kept += len(rows)
        return rows

    def _skip(self, rows: Corpus, reason: str, skipped: list[bool]) -> Corpus:
        self.skipped[reason] += sum(skipped)
        return rows.take(row for row, skip in enumerate(skipped) if not skip)

    def _exclude(self, rows: Corpus) -> Corpus:
        sets = [set(row) if isinstance(row, list) else {row} for row in rows.labels]
        self.unmatched.difference_update(*sets)
        rows = self._skip(rows, "an excluded label", [set() < s <= self.excluded for s in sets])
        if not rows.multilabel:
            return rows
        labels = [[label for label in row if label not in self.excluded] for row in rows.labels]
        return replace(rows, labels=labels)

    def _count(self, rows: Corpus) -> None:
        columns, width = self.options.label_columns, rows.form and rows.form.width
        if rows.form and rows.form.named:
            columns = ()
        if names := columns if len(columns) > 1 else range(width or 0):
            counts = Counter(chain.from_iterable(rows.labels))
            for name in dict.fromkeys(map(as_label, names)):
                if name not in self.excluded:
                    self.label_counts[name] = self.label_counts.get(name, 0) + counts[name]
        else:
            self.empty += sum(not row for row in rows.labels)

    def report(self, name: str) -> None:
        reasons = sorted((+self.skipped).items(), reverse=True)
        skipped = " and ".join(f"{count_of(n, 'row')} with {reason}" for reason, n in reasons)
        if not self.kept and not skipped:
            raise NoRowsError(f"{name} is empty: it has no rows of data. Add one for each text.")
        if not self.kept:
            raise NoRowsError(f"{name} has no usable row: {skipped}. Check `text=` and `label=`.")
        if skipped:
            warn(f"{name}: skipped {skipped}, and kept {self.kept:,}.")
        if self.empty and self.options.skip_unlabelled is None:
            warn(
                f"{name}: {self.empty:,} of {self.kept:,} rows have no label, and are kept as "
                "negative examples for every label. Set `skip_unlabelled=True` if they are just "
                "not labelled yet, or `skip_unlabelled=False` to confirm this."
            )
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


def _quoted(labels: list[str]) -> str:
    return listing([f'"{shorten(label)}"' for label in labels], 10)
