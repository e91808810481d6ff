"""Decide what each row of an added file means: a new row, a correction, or no change."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from textclf_torch._core.copies import normalize_text, text_hash
from textclf_torch._core.formatting import count_of, listing, shorten, warn
from textclf_torch.data import Corpus
from textclf_torch.data.row_filter import CHOSEN, HARD, RANDOM
from textclf_torch.data.vote_counts import SHARE_OF
from textclf_torch.data.weak_labels import IS_WEAK
from textclf_torch.errors import InputError
from textclf_torch.runs.rows.given_labels import SUSPECT_MARK, TEXT_HASH
from textclf_torch.runs.rows.history import AddedRow, Correction, History, Label, same_label

# Two texts under one id are versions of one text if they share over this part of their words.
_SHARED_WORDS = 0.5


@dataclass
class FileChanges:
    """What one added file changes. `unchanged` counts its rows that only repeat an old label."""

    rows: list[AddedRow] = field(default_factory=list)
    corrections: list[Correction] = field(default_factory=list)
    unchanged: int = 0


class Merger:
    """Matches added rows with `old`, which has all of a run's labelled rows so far.

    `roles` maps each column that the run reads to its setting. With `trusts_ids`, equal ids always
    mean the same row. Otherwise most of a file's texts must be alike too, since two files may both
    count from 1.
    """

    def __init__(
        self, old: Corpus, history: History, roles: dict[str, str], trusts_ids: bool
    ) -> None:
        self.old = old
        self.keys = history.keys_of(old)
        self.roles = roles
        self.trusts_ids = trusts_ids
        self.is_weak = old.columns.get(IS_WEAK) or [""] * len(old)
        # Each pair is a text's hash, and a label that an earlier round took away from that text.
        self.replaced = {
            (correction.row.text_hash, _hashable(correction.row.label))
            for correction in history.corrections
        }
        self.rows_with: defaultdict[Hashable, list[int]] = defaultdict(list)
        for row, key in enumerate(self.keys):
            self.rows_with["id", key.id].append(row)
            self.rows_with["text", normalize_text(old.texts[row])].append(row)
            self.rows_with["hash", key.text_hash].append(row)

    def changes(self, given: Corpus, name: str) -> FileChanges:
        """Sort the rows of one file, which messages call `name`."""
        changes = FileChanges()
        labels_for: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        new, unknown, n_clashes = [], [], 0
        ids = given.ids or [""] * len(given)
        with_same_id = [self.rows_with["id", cell] if cell else [] for cell in ids]
        agreements = [
            _are_alike(text, self.old.texts[same_id[0]])
            for text, same_id in zip(given.texts, with_same_id, strict=True)
            if same_id and text
        ]
        trusts_ids = self.trusts_ids or 2 * sum(agreements) > len(agreements)
        for row, (text, same_id) in enumerate(zip(given.texts, with_same_id, strict=True)):
            if matches := self._matches(given, row, same_id, trusts_ids):
                labels_for[tuple(matches)].append(row)
            elif text.strip():
                new.append(row)
                n_clashes += bool(same_id)
            else:
                unknown.append(row)
        n_stale = 0
        for old_rows, rows in labels_for.items():
            corrections = self._corrections(old_rows, given, rows, name)
            if SUSPECT_MARK in given.columns:
                fresh = [change for change in corrections if not self._undoes_earlier(change)]
                n_stale += len(corrections) - len(fresh)
                corrections = fresh
            changes.corrections += corrections
            changes.unchanged += 0 if corrections else len(rows)
        if n_stale:
            warn(
                f"{name} still has the old label of {count_of(n_stale, 'row')} that an earlier "
                "round corrected, so those corrections are kept. To undo one, give the row in a "
                "file that has only the text and the label."
            )
        self._report_unknown(given, unknown, name)
        if n_clashes:
            warn(
                f"{name} has {count_of(n_clashes, 'row')} with the id of an old row but another "
                "text, and they are added as new rows. If equal ids do mean the same row, name "
                "that column in `id_column`."
            )
        if new:
            self._require_columns(given, name)
        changes.rows = [self._added_row(given, row) for row in new]
        return changes

    def _undoes_earlier(self, correction: Correction) -> bool:
        """Tell whether a correction only brings back a label that an earlier round replaced.

        An audit of the original file lists such labels, although the user has not typed them.
        """
        return (correction.row.text_hash, _hashable(correction.label)) in self.replaced

    def _matches(self, given: Corpus, row: int, same_id: list[int], trusts_ids: bool) -> list[int]:
        """Return the old rows that a given row stands for: by its id, or else by its text."""
        old, text = self.old, given.texts[row]
        if TEXT_HASH in given.columns and not text:
            copies = self.rows_with["hash", given.columns[TEXT_HASH][row].strip()]
            return [index for index in copies if index in same_id] or copies
        alike = [index for index in same_id if _are_alike(text, old.texts[index])]
        if trusts_ids and len(same_id) == 1:
            return same_id
        if len(alike) == 1:
            return alike
        if not text.strip():
            return []
        copies = self.rows_with["text", normalize_text(text)]
        for name, role in self.roles.items():
            if role in ("text_pair", "numeric", "categorical") and name in given.columns:
                cell = normalize_text(given.columns[name][row])
                copies = [i for i in copies if normalize_text(old.columns[name][i]) == cell]
        # A row of suspects.csv says which of several copies it is.
        if len(copies) > 1 and old.files and given.columns.keys() >= {"file", "row"}:
            place = Path(given.columns["file"][row]).name, given.columns["row"][row]
            there = [i for i in copies if (Path(old.files[i]).name, str(old.positions[i])) == place]
            return there or copies
        return copies

    def _corrections(
        self, old_rows: Sequence[int], given: Corpus, rows: list[int], name: str
    ) -> list[Correction]:
        """Return the corrections that the given `rows` make to the `old_rows` that they match."""
        old_labels = Counter(_hashable(self.old.labels[row]) for row in old_rows)
        labels = Counter(_hashable(given.labels[row]) for row in rows)
        if len(labels) > 1:
            if not labels - old_labels:
                return []  # The file only repeats the labels of copies that already disagreed.
            raise InputError(
                f'{name} gives different labels to "{shorten(self.old.texts[old_rows[0]])}", in '
                f"its rows {listing([str(given.lines[row]) for row in rows], 5)}. Keep one label."
            )
        label = given.labels[rows[0]]
        shares = {key: cells[rows[0]] for key, cells in given.columns.items() if SHARE_OF in key}
        return [
            Correction(self.keys[row], label, shares)
            for row in old_rows
            if self.is_weak[row]
            or not same_label(self.old.labels[row], label)
            or any(self.old.columns[key][row] != share for key, share in shares.items())
        ]

    def _report_unknown(self, given: Corpus, rows: list[int], name: str) -> None:
        if not rows:
            return
        places = listing([str(given.lines[row]) for row in rows], 5)
        if not any(given.texts):
            raise InputError(
                f"{name} has no texts, and its rows {places} match no old row, so they cannot be "
                'added. Put the texts in a column "text". The predict command copies them with '
                "keep_columns."
            )
        warn(f"{name}: skipped {count_of(len(rows), 'row')} with no text ({places}).")

    def _require_columns(self, given: Corpus, name: str) -> None:
        for column, role in self.roles.items():
            if role not in ("weight", "slices") and column not in given.columns:
                raise InputError(
                    f'{name} has new rows, but not the column "{column}" that `{role}` names. Add '
                    "that column to the file."
                )

    def _added_row(self, given: Corpus, row: int) -> AddedRow:
        chosen = given.columns[CHOSEN][row].strip().lower() if CHOSEN in given.columns else ""
        return AddedRow(
            text=given.texts[row],
            label=given.labels[row],
            id=given.ids[row] if given.ids else "",
            chosen=chosen if chosen in (HARD, RANDOM) else "",
            columns={
                name: str(cells[row])
                for name, cells in given.columns.items()
                if name in self.roles or name.startswith(SHARE_OF)
            },
            file=given.files[row],
            position=given.positions[row],
            line=given.lines[row],
        )


def _are_alike(text: str, old: str) -> bool:
    """Tell whether `text` may be a version of `old`. An empty text may stand for any."""
    if not text.strip() or text_hash(text) == text_hash(old):
        return True
    words, old_words = (set(normalize_text(version).split()) for version in (text, old))
    return len(words & old_words) > _SHARED_WORDS * max(len(words), len(old_words))


def _hashable(label: Label) -> Hashable:
    return frozenset(label) if isinstance(label, list) else label
