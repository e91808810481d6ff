"""Decide what each label is called.

`LabelSpellings` gives each label one spelling, so that "Billing", "billing" and "billing." are one
class. The rest of the module reads the setting `label_names`, in which a user lists the labels,
with optional descriptions. Rows then take the spellings of that list.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from textclf_torch._core import limits
from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.labels import as_python, label_key
from textclf_torch.data import cells
from textclf_torch.data.corpus import Corpus, LabelForm
from textclf_torch.data.readers.request import WHOLE, ColumnRequest, normalize_name
from textclf_torch.data.table import Table, TableFile
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

# Zero-width spaces and direction marks, which editors leave around text that is copied.
_STRAY_MARKS = " \u061c\u200b\u200e\u200f\u202a\u202b\u202c\u2060\u2066\u2067\u2068\u2069\ufeff"
_BOOLEANS = "true", "false"
_ANSWERS_IN_ONE_LETTER = {"y", "n"}, {"t", "f"}
# A label of one letter, or a musical key such as f#.
_SYMBOL = re.compile(r"[^\W\d_]|[a-g][#b♯♭]")

_LABEL, _DESCRIPTION = "label", "description"
# The names that the column of labels may have in a `label_names` file.
_HEADINGS = _LABEL, "labels", "category", "categories", "class", "intent", "topic", "name"
# What may separate a label from its description in a line of text, as in "billing: charges".
_DESCRIBED = re.compile(r"\t|: | [-\u2013\u2014=] ")
# A label that is only a number, such as "3" or "label_3".
_NUMBERED = re.compile(r"(?:label|class)?[_ ]?(\d{1,9})")


class LabelSpellings:
    """Chooses one spelling for each label, as batches of rows arrive.

    A label takes its spelling from the `known` classes. A new label takes its commonest spelling in
    the first batch that has it. Different spellings stay different labels if `merge` (the setting
    `merge_labels`) is False, or if `known` already has two spellings of one label, such as "CO" and
    "Co".
    """

    def __init__(self, known: Sequence[str], merge: bool | None) -> None:
        self._merge = merge
        self._exact = merge is False or len(set(map(label_key, known))) < len(set(known))
        self.classes = tuple(known)
        self._by_key = {self.key(label): label for label in reversed(known)}
        # Every spelling seen so far, mapped to the chosen spelling of its label.
        self.chosen = {label: label for label in known}

    def key(self, label: str) -> str:
        """Return a string that is equal for all the spellings that count as the same label."""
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
        """Return the rows with each label in its chosen spelling.

        The result's `form.classes` lists all the labels that have been seen so far.
        """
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
        """Warn which spellings were merged in `source`.

        In training, raise InputError instead if the labels are single letters such as "C" and "c",
        which may be different classes, and the user has not set `merge_labels`.
        """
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
                "Most of the labels are single letters, so upper and lower case may be different "
                "classes. Set `merge_labels=True` if they are one class, or `merge_labels=False` "
                "if they are two."
            )
        pairs = [f"{_quoted(spelling)} as {_quoted(label)}" for spelling, label in merged.items()]
        warn(
            f"{source}: labels that differ only in case, spacing, invisible marks, or a final "
            f"period or .0 are one class. We read {listing(pairs, 5)}. To keep such labels apart, "
            "set `merge_labels=False`."
        )

    def _are_symbols(self) -> bool:
        """Tell whether most labels have just one letter, as the musical keys C, c and f# do."""
        keys = self._by_key.keys()
        n_symbols = sum(bool(_SYMBOL.fullmatch(key)) for key in keys)
        return 2 * n_symbols > len(keys) and keys not in _ANSWERS_IN_ONE_LETTER


def reconcile(first_files: list[dict[str, int]], merge: bool | None) -> LabelSpellings:
    """Agree on one spelling for each label, among distributed ranks that read different files.

    `first_files` has a dict for each rank, which maps each label, as that rank spelt it, to the
    index of the rank's first file with that label. The earliest file's spelling wins, as it would
    in a single process.
    """
    labels = sorted(chain.from_iterable(map(dict.items, first_files)), key=lambda pair: pair[1])
    # Spellings that one rank has kept apart, such as the names of two 0/1 columns, stay apart.
    apart = any(len(set(map(label_key, of_rank))) < len(of_rank) for of_rank in first_files)
    spellings = LabelSpellings((), False if apart else merge)
    spellings.learn(list(dict.fromkeys(label for label, _ in labels)))
    spellings.report("The training data", training=True)
    return spellings


def _differ_by_case(first: str, second: str) -> bool:
    return any(map(str.isupper, first)) != any(map(str.isupper, second))


def _quoted(label: str) -> str:
    """Quote a label, with its invisible characters escaped so that two spellings look different."""
    return f'"{repr(shorten(label))[1:-1]}"'


def read_label_names(path: str, trained: ReadOptions) -> dict[str, str]:
    """Read a `label_names` file, and return each label's description, which may be "".

    The file is a table, or a text file with a label on each line. `trained` are the training file's
    options. Their encoding, label column and `merge_labels` apply to this file too.
    """
    options = ReadOptions(encoding=trained.encoding, encoding_errors=trained.encoding_errors)
    pairs: list[tuple[str, str]] = []
    for file in Table.of(path, options).files:
        pairs += _read_pairs(file, (*trained.label_columns[:1], *_HEADINGS))
    spellings = LabelSpellings((), trained.merge_labels)
    # A label may have several rows, such as one for each example.
    texts: dict[str, list[str]] = {}
    for label, text in pairs:
        spellings.learn([label])
        if not spellings.chosen[label]:
            raise InputError(
                f'In {path}, the description "{shorten(text)}" has no label. Add the label to its '
                "row, or remove the row."
            )
        texts.setdefault(spellings.chosen[label], []).append(text)
    spellings.report(str(path), training=True)
    descriptions = {label: " ".join(filter(None, parts)) for label, parts in texts.items()}
    return _checked(descriptions, str(path))


def with_listed_spelling(
    corpus: Corpus, listed: Iterable[str], merge: bool | None = None
) -> Corpus:
    """Respell the rows' labels as in the `listed` names. `merge` is the setting `merge_labels`."""
    names = list(listed)
    corpus = LabelSpellings(names, merge).respell(corpus)
    labels: Any = corpus.labels
    _refuse_unpaired_numbers(
        set(chain.from_iterable(labels) if corpus.multilabel else labels), names
    )
    return corpus


def _refuse_unpaired_numbers(labels: set[str], names: list[str]) -> None:
    """Raise InputError if the rows' labels are numbers, such as 0 and 1, but `names` are words.

    Each label would otherwise become two classes: its number and its name.
    """
    matches = {label: _NUMBERED.fullmatch(label_key(label)) for label in labels}
    numbers = {label: int(match[1]) for label, match in matches.items() if match}
    listed_numbers = any(_NUMBERED.fullmatch(label_key(name)) for name in names)
    if not labels or len(numbers) < len(labels) or listed_numbers:
        return
    ordered = sorted(numbers, key=numbers.__getitem__)
    # The example uses the rows' own numbers if there is one for each name, and otherwise 0, 1, 2...
    first = ordered if len(ordered) == len(names) else list(map(str, range(len(names))))
    rows = [f'"{number},{shorten(name)}"' for number, name in zip(first, names, strict=True)]
    raise InputError(
        f"The rows' labels are numbers ({listing(ordered, 5)}), which do not match the names in "
        f"`label_names` ({listing(list(map(shorten, names)), 5)}). To pair them, give a CSV table "
        f'with the header "{_LABEL},{_DESCRIPTION}" and rows such as {listing(rows, 5)}.'
    )


def _read_pairs(file: TableFile, headings: Iterable[str]) -> list[tuple[str, str]]:
    """Return (label, description) for each non-blank row of a `label_names` file.

    `headings` are the names that the label column may have, in order of preference. A text file
    with no such column has a label on each line.
    """
    path, options = file.path, file.options
    column = next((name for name in headings if file.has_columns([name])), None)
    if column is None and path.suffix.lower() in ("", ".txt"):
        lines = TableFile(path, replace(options, format="lines"))
        return _without_heading(path, _read_columns(lines, _LABEL))
    if column is None:
        # If naming the columns makes the table readable, then it lacks only its header.
        for names in [_LABEL], [_LABEL, _DESCRIPTION]:
            if TableFile(path, replace(options, columns=names)).has_columns([_LABEL]):
                raise InputError(
                    f'{path} has no column "{_LABEL}". Add a header row with that word above the '
                    "labels."
                )
        column = _LABEL
    pairs = _read_columns(file, column)
    if not file.has_columns([_DESCRIPTION]) and _has_further_columns(file, column):
        warn(f'{path} has no column "{_DESCRIPTION}", so only the names of its labels are read.')
    return pairs


def _read_columns(file: TableFile, label_column: str) -> list[tuple[str, str]]:
    pairs = []
    for chunk in file.chunks(ColumnRequest(other={label_column: None}, optional=(_DESCRIPTION,))):
        labels = list(map(cells.as_label, chunk[label_column]))
        texts = cells.as_strings(chunk.get(_DESCRIPTION, [""] * len(labels)))
        pairs += [pair for pair in zip(labels, map(str.strip, texts), strict=True) if any(pair)]
    return pairs


def _has_further_columns(file: TableFile, label_column: str) -> bool:
    chunks = file.chunks(ColumnRequest(other={label_column: None}, whole=True))
    return any(len(chunk[WHOLE][0].names) > 1 for chunk in chunks if WHOLE in chunk)


def _without_heading(path: Path, pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Check labels that were read one to a line, and drop a first line such as "Categories:"."""
    if pairs and all(_DESCRIBED.search(label) for label, _ in pairs):
        raise InputError(
            f'Each line of {path} seems to have a label and a description, as in "'
            f'{shorten(pairs[0][0])}". Save them as a table with the columns "{_LABEL}" and '
            f'"{_DESCRIPTION}".'
        )
    first = normalize_name(pairs[0][0]) if pairs else ""
    if first.rstrip(":") not in _HEADINGS:
        return pairs
    if first not in (_LABEL, "labels") and not first.endswith(":"):
        warn(
            f'{path}: the first line, "{pairs[0][0]}", was taken for a header. If it is a label, '
            f'add the line "{_LABEL}" above it.'
        )
    return pairs[1:]


def as_descriptions(label_names: Any) -> dict[Any, str]:
    """Convert an estimator's `label_names` to a dict of descriptions by label.

    The argument may be a list of labels, a mapping, or a table with a "label" column.
    """
    if hasattr(label_names, "columns"):
        if _LABEL not in label_names.columns:
            raise InputError(f'The table in `label_names` needs a column "{_LABEL}".')
        table = label_names
        labels = list(table[_LABEL])
        texts = table[_DESCRIPTION] if _DESCRIPTION in table.columns else [""] * len(labels)
        label_names = dict(zip(labels, texts, strict=True))
    if isinstance(label_names, str | Path) or not isinstance(label_names, Iterable):
        raise InputError("`label_names` must be a list of labels, or a dict of their descriptions.")
    if isinstance(label_names, Mapping):
        pairs = list(label_names.items())
    else:
        pairs = [(label, "") for label in label_names]
    descriptions = {as_python(label): cells.as_text(text).strip() for label, text in pairs}
    return _checked(descriptions, "`label_names`")


def _checked(descriptions: dict[Any, str], source: str) -> dict[Any, str]:
    if not 0 < len(descriptions) <= limits.MAX_LABELS:
        raise InputError(
            f"{source} has {len(descriptions):,} labels. Give at least one label, and at most "
            f"{limits.MAX_LABELS:,}."
        )
    return descriptions
