"""`History`: what the rounds of `update` have added to a run's files, and how it is applied.

An updated run reads its original files anew, and then applies the history.json in its folder. That
adds the rows of all the rounds, corrects labels, and says which rows are test rows. Rows are known
by their content and not by their positions, so the user may edit and reorder the original files.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from textclf_torch._core.copies import text_hash
from textclf_torch._core.formatting import count_of, warn
from textclf_torch.data import Corpus
from textclf_torch.data.cells import plain_number
from textclf_torch.data.corpus import LabelForm, concatenate
from textclf_torch.data.label_names import LabelSpellings
from textclf_torch.data.row_filter import HARD, RANDOM
from textclf_torch.data.vote_counts import SHARE_OF
from textclf_torch.data.weak_labels import IS_WEAK
from textclf_torch.errors import InputError

Label = str | list[str]
# In `Corpus.columns`, this key has "1" for a row that an update added, and else "".
IS_ADDED = "\0added"
_FORMAT = 1


@dataclass(frozen=True)
class RowKey:
    """What identifies a row of the original files, without storing its text.

    `columns_hash` covers the cells in `History.columns`. The id and the group are "" if unknown.
    """

    text_hash: str
    columns_hash: str
    id: str
    label: Label
    group: str = ""


@dataclass(frozen=True)
class Correction:
    """A new label for a row. It applies only while the row still has the label in its key.

    So if the user later changes that label in the original file, the file wins. With `votes`,
    `shares` has the row's new columns of shares.
    """

    row: RowKey
    label: Label
    shares: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class AddedRow:
    """A row that an update added. `chosen` is HARD, RANDOM or "", as in the column CHOSEN."""

    text: str
    label: Label
    id: str
    chosen: str
    columns: dict[str, str]
    file: str
    position: int
    line: int


@dataclass(frozen=True)
class History:
    """The content of history.json.

    `held_out` has the test rows that were split off the training file, and `columns` names the
    feature columns that their keys cover. `files` has a checksum of each file that was added.
    `rounds` has the earlier rounds' entries for metrics.json, and then this round's counts of
    changes. `previous` is the folder of the run that was updated.
    """

    rows: list[AddedRow] = field(default_factory=list)
    corrections: list[Correction] = field(default_factory=list)
    held_out: list[RowKey] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    files: dict[str, int] = field(default_factory=dict)
    rounds: list[dict[str, Any]] = field(default_factory=list)
    previous: str = ""
    format: int = _FORMAT

    @classmethod
    def read(cls, path: str | Path) -> Self:
        try:
            history = msgspec.convert(json.loads(Path(path).read_bytes()), cls)
        except ValueError as error:
            raise InputError(f"{path} is not a history that update wrote: {error}.") from None
        if history.format > _FORMAT:
            raise InputError(f"{path} was written by a later version of textclf_torch. Upgrade.")
        return history

    def to_json(self) -> str:
        return json.dumps(msgspec.to_builtins(self), separators=(",", ":"))

    @property
    def has_test_rows(self) -> bool:
        return bool(self.held_out) or any(row.chosen == RANDOM for row in self.rows)

    def keys_of(self, rows: Corpus, group: str | None = None) -> list[RowKey]:
        blank = [""] * len(rows)
        return list(
            map(
                RowKey,
                map(text_hash, rows.texts),
                columns_hashes(rows, self.columns) or blank,
                rows.ids or blank,
                rows.labels,
                rows.columns.get(group or "", blank),
            )
        )

    def joined(self, original: Corpus, roles: dict[str, str]) -> tuple[Corpus, np.ndarray]:
        """Return the original rows and then the added ones, and a mask of the random samples.

        `roles` maps each column that the run reads to its setting. If the user has since pasted an
        added row into the original file, that row is kept once, and remembers how it was chosen.
        """
        added = self._added_corpus(original, roles)
        chosen = [row.chosen for row in self.rows]
        unclaimed = _index(map(_content, self.keys_of(original)))
        original_marks = [HARD if hard else "" for hard in original.hard] or [""] * len(original)
        kept = []
        for row, key in enumerate(self.keys_of(added)):
            if twins := unclaimed[_content(key)]:
                original_marks[twins.pop(0)] = chosen[row]
            else:
                kept.append(row)
        marks = np.array(original_marks + [chosen[row] for row in kept], object)
        rows = concatenate([original, added.take(kept)])
        is_added = [""] * len(original) + ["1"] * len(kept)
        rows = replace(rows, columns=rows.columns | {IS_ADDED: is_added})
        return replace(rows, hard=(marks == HARD).tolist()), marks == RANDOM

    def corrected(self, rows: Corpus, merge_labels: bool | None) -> Corpus:
        """Apply the corrections in order, and give each class one spelling."""
        labels: list[Any] = list(rows.labels)
        columns = {name: list(cells) for name, cells in rows.columns.items()}
        keys = self.keys_of(rows) if self.corrections else []
        by_content, by_id = _index(map(_content, keys)), _index(key.id for key in keys)
        by_text = _index(key.text_hash for key in keys)
        for correction in self.corrections:
            key = correction.row
            matches = by_content[_content(key)] or by_text[key.text_hash]
            if key.id:
                same_id = by_id[key.id]
                # If the text has been edited, only the id finds the row.
                matches = [row for row in matches if row in same_id] or matches or same_id
            for row in matches:
                if not same_label(labels[row], key.label):
                    continue
                labels[row] = correction.label
                if IS_WEAK in columns:
                    columns[IS_WEAK][row] = ""
                for name in filter(_is_share, columns):
                    columns[name][row] = _share(name, correction.shares, correction.label)
        rows = replace(rows, labels=labels, columns=columns)
        if not rows:
            return rows
        form = rows.form or LabelForm(rows.multilabel)
        return LabelSpellings(form.classes, merge_labels).respell(replace(rows, form=form))

    def find_held_out(self, rows: Corpus, group: str | None, source: str) -> np.ndarray:
        """Return a mask of the rows that are in `held_out`. `source` names their file.

        Several rows may have one text, so the keys are matched strictly at first, and then ever
        more loosely. Ids find a row whose text was edited, unless the file was numbered anew.
        """
        keys = self.keys_of(rows, group)
        is_held = np.zeros(len(rows), bool)
        missing = self.held_out

        def match(part: Callable[[RowKey], Hashable]) -> None:
            nonlocal missing
            if not missing:
                return
            free = _index(None if held else part(k) for k, held in zip(keys, is_held, strict=True))
            unmatched = []
            for key in missing:
                if part(key) and (twins := free[part(key)]):
                    is_held[twins.pop(0)] = True
                else:
                    unmatched.append(key)
            missing = unmatched

        match(lambda key: (_content(key), key.id, key.group, str(key.label)))
        match(lambda key: (_content(key), key.id, str(key.label)))
        match(lambda key: (_content(key), key.id))
        has_stable_ids = 2 * len(missing) < len(self.held_out)
        match(lambda key: (_content(key), key.group, str(key.label)))
        match(_content)
        if not (keys and keys[0].columns_hash and self.held_out[0].columns_hash):
            match(lambda key: key.text_hash)
        if has_stable_ids:
            match(lambda key: key.id)
        if 2 * len(missing) > len(self.held_out):
            raise InputError(
                f"{source} no longer has {len(missing):,} of the {len(self.held_out):,} test rows "
                "of the earlier rounds, so the rounds cannot be compared. Restore the file, or "
                "start anew with the train command."
            )
        if missing:
            warn(
                f"{source} no longer has {count_of(len(missing), 'earlier test row')}. A row whose "
                "text was edited stays a test row only if the file has a column of ids."
            )
        return is_held

    def _added_corpus(self, original: Corpus, roles: dict[str, str]) -> Corpus:
        columns = {}
        for name in dict.fromkeys([*original.columns, *roles]):
            role = roles.get(name)
            cells = [row.columns.get(name, "1" if role == "weight" else "") for row in self.rows]
            if _is_share(name):
                cells = [_share(name, row.columns, row.label) for row in self.rows]
            elif role in ("numeric", "weight"):
                cells = list(map(plain_number, cells))
            n_lacking = sum(name not in row.columns for row in self.rows)
            if n_lacking and role in ("numeric", "categorical", "text_pair", "group"):
                warn(
                    f'The column "{name}" is empty in {count_of(n_lacking, "added row")}, because '
                    "it was not in use when they were added."
                )
            columns[name] = cells
        labels: Any = [row.label for row in self.rows]
        return Corpus(
            [row.text for row in self.rows],
            labels,
            form=original.form,
            columns=columns,
            positions=[row.position for row in self.rows],
            files=[row.file for row in self.rows],
            lines=[row.line for row in self.rows],
            ids=[row.id for row in self.rows],
        )


def columns_hashes(rows: Corpus, names: Sequence[str]) -> list[str]:
    """Return a hash of each row's cells in these columns, or [] if there are no such columns."""
    if not names or not rows.columns.keys() >= set(names):
        return []
    columns = (rows.columns[name] for name in sorted(names))
    return [text_hash("\0".join(map(str.strip, cells))) for cells in zip(*columns, strict=True)]


def same_label(first: Label, second: Label) -> bool:
    """Compare two labels. The order within a list of labels does not matter."""
    return set(first) == set(second) if isinstance(first, list) else first == second


def _content(key: RowKey) -> tuple[str, str]:
    return key.text_hash, key.columns_hash


def _index(keys: Iterable[Hashable]) -> defaultdict[Hashable, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows


def _is_share(column: str) -> bool:
    return column.startswith(SHARE_OF)


def _share(column: str, cells: dict[str, str], label: Label) -> str:
    """Return a class's share of a row's votes. A row that has only a label gives it every vote."""
    if any(map(_is_share, cells)):
        return cells.get(column, "0")
    return "1" if column == f"{SHARE_OF}{label}" else "0"
