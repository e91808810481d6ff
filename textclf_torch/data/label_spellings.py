"""Give each label one spelling, so that `Billing`, `billing` and `billing.` are one class."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.labels import label_key
from textclf_torch.data.corpus import Corpus, LabelForm
from textclf_torch.errors import InputError

# Zero-width spaces and direction marks, which editors leave around text that is copied.
_STRAY_MARKS = " \u061c\u200b\u200e\u200f\u202a\u202b\u202c\u2060\u2066\u2067\u2068\u2069\ufeff"
_BOOLEANS = "true", "false"
_ANSWERS_IN_ONE_LETTER = {"y", "n"}, {"t", "f"}
_SYMBOL = re.compile(r"[^\W\d_]|[a-g][#b♯♭]")


class LabelSpellings:
    """Chooses one spelling for each label, as batches of rows arrive.

    A label takes its spelling from the `known` classes, or else the commonest one in the first
    batch that has the label. Nothing is merged if `merge` is False, or if two known classes are
    spellings of one label, because the model then tells them apart.
    """

    def __init__(self, known: Sequence[str], merge: bool | None) -> None:
        self._merge = merge
        self._exact = merge is False or len(set(map(label_key, known))) < len(set(known))
        self.classes = tuple(known)
        self._by_key = {self.key(label): label for label in reversed(known)}
        # Every spelling seen so far, mapped to the chosen spelling of its label.
        self.chosen = {label: label for label in known}

    def key(self, label: str) -> str:
        if not self._exact:
            return label_key(label)
        # A workbook's booleans are read as True, while its CSV export has TRUE.
        return label.lower() if label.lower() in _BOOLEANS else label

    def learn(self, labels: Iterable[str]) -> None:
        """Choose a spelling for each new label."""
        new_classes = []
        for label, _ in Counter(labels).most_common():
            if label in self.chosen:
                continue
            if (key := self.key(label)) and key not in self._by_key:
                self._by_key[key] = label if self._exact else label.strip(_STRAY_MARKS)
                new_classes.append(self._by_key[key])
            self.chosen[label] = self._by_key.get(key, "")
        self.classes += tuple(new_classes)

    def respell(self, rows: Corpus) -> Corpus:
        """Return the rows in the chosen spellings, with the classes so far in their `form`."""
        labels: list[Any] = rows.labels
        flat = list(chain.from_iterable(labels)) if rows.multilabel else labels
        self.learn(flat)
        if any(self.chosen[label] != label for label in set(flat)):
            spell = self.chosen.__getitem__
            if rows.multilabel:
                labels = [list(dict.fromkeys(filter(None, map(spell, row)))) for row in labels]
            else:
                labels = list(map(spell, labels))
        form = rows.form or LabelForm(rows.multilabel)
        return replace(rows, labels=labels, form=form._replace(classes=self.classes))

    def report(self, source: str, *, training: bool) -> None:
        """Name the merged spellings. Refuse training rows in which case may be the meaning."""
        merged = {
            spelling: label
            for spelling, label in self.chosen.items()
            if label and spelling != label and spelling.lower() not in _BOOLEANS
        }
        if not merged:
            return
        by_case = [
            spelling for spelling, label in merged.items() if _differ_by_case(spelling, label)
        ]
        if training and self._merge is None and by_case and self._are_symbols():
            raise InputError(
                f"{source} has the labels {_quoted(merged[by_case[0]])} and {_quoted(by_case[0])}. "
                "Among labels of one letter, case may be the meaning. Set `merge_labels=True` if "
                "they are one class, or `merge_labels=False` if they are two."
            )
        pairs = [f"{_quoted(spelling)} as {_quoted(label)}" for spelling, label in merged.items()]
        warn(
            f"{source}: labels that differ only in case, spacing, invisible marks, or a final "
            f"period or .0 are one class. Read {listing(pairs, 5)}. To keep such labels apart, set "
            "`merge_labels=False`."
        )

    def _are_symbols(self) -> bool:
        """Tell whether most labels have just one letter, as the musical keys C, c and f# do."""
        keys = self._by_key.keys()
        n_symbols = sum(bool(_SYMBOL.fullmatch(key)) for key in keys)
        return 2 * n_symbols > len(keys) and keys not in _ANSWERS_IN_ONE_LETTER


def reconcile(first_files: list[dict[str, int]], merge: bool | None) -> LabelSpellings:
    """Return the spellings that one process would have chosen, for ranks that read different files.

    Each rank gives its labels, with the number of the first of its files that has each.
    """
    labels = sorted(chain.from_iterable(map(dict.items, first_files)), key=lambda pair: pair[1])
    # Spellings that one rank has kept apart, such as the names of two 0/1 columns, stay apart.
    apart = any(len(set(map(label_key, own))) < len(own) for own in first_files)
    spellings = LabelSpellings((), False if apart else merge)
    spellings.learn(list(dict.fromkeys(label for label, _ in labels)))
    spellings.report("The training data", training=True)
    return spellings


def _differ_by_case(first: str, second: str) -> bool:
    return any(map(str.isupper, first)) != any(map(str.isupper, second))


def _quoted(label: str) -> str:
    """Quote a label, with its invisible characters escaped so that two spellings look different."""
    return f'"{repr(shorten(label))[1:-1]}"'
