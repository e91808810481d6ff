"""Find the systems that were tested on the same rows, and line those rows up."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from textclf_torch._core.copies import hash_rows, text_hash
from textclf_torch._core.formatting import count_of, warn
from textclf_torch._core.groups import group_name
from textclf_torch._core.limits import NEAR_COPY_SIMILARITY
from textclf_torch.errors import InputError
from textclf_torch.evaluation.encoding import number_labels, read_labels
from textclf_torch.evaluation.outcomes import outcomes
from textclf_torch.evaluation.slicing import as_columns

Rows = tuple[tuple[int, ...], ...]
_MIN_ORDER_BYTES = 8
_MIN_RENAMED_ROWS = 5
_EMPTY_TEXT = text_hash("")


@dataclass(frozen=True)
class System:
    """One system's predictions on a test set, for `compare`.

    Parameters
    ----------
    name, gold_labels, predicted_labels
        The name to show, and the true and predicted labels as `encode` takes them.
    text_hashes
        An identifier of each row. It lines up systems whose rows are in different orders.
    groups
        A value for each row, such as its author. Intervals and tests then use whole groups.
    texts
        Each row's text, to show beside the rows that changed.
    source
        An identifier of the whole test set. Systems with the same source, and the same labels in
        the same order, are paired even if their texts differ.
    slices
        A DataFrame, or a dict of columns, with a value for each row. `fail_if_worse` tests each
        value's rows. It is enough that one system of a test set has a column.
    target
        A score that the system was tuned for, as in `("recall", "spam")`. If the system is the
        first of its test set, `fail_if_worse` tests that score too.
    n_labels
        How many labels the system knows. Macro intervals allow for those that the test set lacks.

    Examples
    --------
    >>> system = System("rules", ["spam", "ham"], ["spam", "spam"])
    """

    name: str
    gold_labels: Sequence[Any]
    predicted_labels: Sequence[Any]
    text_hashes: Sequence[str] | None = None
    groups: Sequence[Any] | None = None
    texts: Sequence[str] | None = None
    source: str | None = None
    slices: Any = None
    target: tuple[str, Any] | None = None
    n_labels: int = 0


class EncodedSystem(NamedTuple):
    """A system whose rows are sorted tuples of indices into `names`, which all systems share."""

    name: str
    gold: Rows
    predicted: Rows
    hashes: list[str] | None
    multilabel: bool
    names: list[str]
    groups: list[str] | None
    texts: list[str] | None
    source: str | None
    slices: dict[str, list[str]]
    target: tuple[str, Any] | None
    n_labels: int
    abstained: np.ndarray


class AlignedSystem(NamedTuple):
    """A system, and the order that puts its rows in line with the others of its test set."""

    system: EncodedSystem
    order: np.ndarray


Members = list[AlignedSystem]  # The systems of one test set.


def pair_up(systems: Sequence[System]) -> tuple[list[Members], list[str], list[str]]:
    """Return the systems of each shared test set, the names of the unpaired systems, and notes."""
    encoded = encode_systems(systems)
    test_sets, notes = match_test_sets(encoded)
    if len(test_sets) == len(systems):
        raise InputError(
            f"No two systems were tested on the same rows: {_mismatch(*encoded[:2])}. "
            "Evaluate them on one test file, or train them on the same split of the same data."
        )
    unpaired = [members[0].system.name for members in test_sets if len(members) == 1]
    notes += [f"{name} was left out: no other system has its test rows." for name in unpaired]
    notes += filter(None, map(misspelt_labels, encoded))
    for note in notes:
        warn(note)
    unhashed = [one.name for one in encoded if one.hashes is None and one.name not in unpaired]
    notes += [f"{name} has no text hashes, so its rows were matched by order." for name in unhashed]
    return [members for members in test_sets if len(members) > 1], unpaired, notes


def used_labels(members: Members) -> list[int]:
    return sorted({x for one, _ in members for row in one.gold + one.predicted for x in row})


def aligned_outcomes(members: Members) -> list[sparse.csr_array]:
    """Return each system's outcomes, with the same rows and labels in the same places."""
    used = used_labels(members)

    def matrix(rows: Rows) -> sparse.csr_array:
        columns, starts = np.searchsorted(used, list(chain(*rows))), np.cumsum([0, *map(len, rows)])
        return sparse.csr_array((np.ones_like(columns), columns, starts), (len(rows), len(used)))

    return [
        outcomes(matrix(s.gold), matrix(s.predicted), s.abstained)[order] for s, order in members
    ]


def text_keys(members: Members) -> np.ndarray | None:
    """Return keys that the copies of an aligned row share, if some system has texts or hashes.

    Texts show near-copies too. Hashes show only exact repeats.
    """
    for system, order in members:
        if system.texts:
            from textclf_torch._kernels.near_copies import CleanedTexts

            texts = [str(system.texts[row]) for row in order]
            return CleanedTexts.of(texts).group_keys(NEAR_COPY_SIMILARITY)
    for system, order in members:
        if system.hashes:
            hashes = (system.hashes[row] for row in order)
            return hash_rows(b"" if key == _EMPTY_TEXT else ascii(key).encode() for key in hashes)
    return None


def misspelt_labels(system: EncodedSystem) -> str | None:
    """Say how a system's predictions seem to use other names than the true labels, if they do.

    A predicted name that is never a true label stands for a label that is never predicted, if the
    two mostly fall on the same rows.
    """
    gold, predicted = Counter(chain(*system.gold)), Counter(chain(*system.predicted))
    names, advice = system.names, "Write both columns with the same names."
    if gold and predicted and gold.keys().isdisjoint(predicted):
        return (
            f'No prediction of {system.name} is a test label ("{names[min(predicted)]}" against '
            f'"{names[min(gold)]}"), so all are wrong. {advice}'
        )
    together = Counter(
        (given, true)
        for answers, labels in zip(system.predicted, system.gold, strict=True)
        for given in answers
        if given not in gold
        for true in labels
        if true not in predicted
    )
    for (given, true), n_rows in together.most_common():
        if n_rows >= _MIN_RENAMED_ROWS and 2 * n_rows > max(predicted[given], gold[true] / 2):
            return (
                f'{system.name} never predicts the test label "{names[true]}", and predicts '
                f'"{names[given]}" on {n_rows:,} of its rows, which all count as wrong. {advice}'
            )
    return None


def aligned_slices(members: Members) -> dict[str, list[str]]:
    """Return each slice column in the order of the outcomes, from the first system that has it."""
    columns: dict[str, list[str]] = {}
    for system, order in members:
        for name, cells in system.slices.items():
            columns.setdefault(name, [cells[row] for row in order])
    return columns


def encode_systems(systems: Sequence[System]) -> list[EncodedSystem]:
    if len(systems) < 2:
        raise InputError("A comparison needs at least two runs or predictions files.")
    name, times = Counter(system.name for system in systems).most_common(1)[0]
    if times > 1:
        raise InputError(f"{name} is listed {times} times. List each system once.")
    tables = []
    for system in systems:
        try:
            tables.append(read_labels(system.gold_labels, system.predicted_labels))
        except InputError as error:
            raise InputError(f"{system.name}: {error}") from None
    index, names = number_labels(tables)
    encoded = []
    for system, table in zip(systems, tables, strict=True):
        gold, predicted = (
            tuple(tuple(sorted({index[label] for label in row})) for row in rows)
            for rows in (table.gold, table.predicted)
        )
        hashes = None if system.text_hashes is None else list(map(str, system.text_hashes))
        groups = None if system.groups is None else list(map(group_name, system.groups))
        texts = None if system.texts is None else list(system.texts)
        if not gold or any(len(x) != len(gold) for x in (hashes, groups, texts) if x is not None):
            raise InputError(
                f"{system.name} needs one or more rows. Any text hashes, groups or texts that it "
                "has must have one entry per row."
            )
        slices = {} if system.slices is None else as_columns(system.slices, len(gold))
        rest = table.multilabel, names, groups, texts, system.source, slices, system.target
        last = system.n_labels, table.abstained
        encoded.append(EncodedSystem(system.name, gold, predicted, hashes, *rest, *last))
    return encoded


def match_test_sets(systems: Sequence[EncodedSystem]) -> tuple[list[Members], list[str]]:
    """Return the systems of each test set, and a note for each match despite different texts.

    Systems match if their rows have the same text hashes and labels, in any order. They also match
    if their labels come in the same order and `_same_labels` trusts that order.
    """
    by_rows: dict[Any, Members] = {}
    for system in sorted(systems, key=lambda system: system.hashes is None):
        rows = list(zip(system.hashes or range(len(system.gold)), system.gold, strict=True))
        order = sorted(range(len(rows)), key=rows.__getitem__)
        key = tuple(rows[index] for index in order)
        by_rows.setdefault(key, []).append(AlignedSystem(system, np.array(order)))
    test_sets: list[Members] = []
    notes = []
    for members in by_rows.values():
        matches = [(known, *pair) for known in test_sets if (pair := _same_labels(members, known))]
        if not matches:
            test_sets.append(members)
            continue
        test_set, new, other = matches[0]
        if new.system.hashes is not None:
            notes.append(
                f"{new.system.name} and {other.system.name} have different texts but the same true "
                "labels in the same order, so they were paired as two columns of the same rows."
            )
        elif len(matches) > 1:
            names = " and ".join(match.system.name for *_, match in matches)
            raise InputError(
                f"{new.system.name} has no text_hash column, and its labels fit the different "
                f"test sets of {names}. Compare it with one of them at a time."
            )
        places = np.argsort(new.order)[other.order]
        test_set += [AlignedSystem(system, order[places]) for system, order in members]
    position = {system.name: index for index, system in enumerate(systems)}
    ordered = [sorted(members, key=lambda one: position[one.system.name]) for members in test_sets]
    return sorted(ordered, key=lambda members: position[members[0].system.name]), notes


def _mismatch(a: EncodedSystem, b: EncodedSystem) -> str:
    """Say why two systems with different test sets cannot be paired."""
    if len(a.gold) != len(b.gold):
        return f"{a.name} has {count_of(len(a.gold), 'row')} and {b.name} has {len(b.gold):,}"
    if a.hashes is None or b.hashes is None:
        row = next(row for row, labels in enumerate(a.gold) if labels != b.gold[row])
        return f"the true labels of {a.name} and {b.name} differ, first in row {row + 1:,}"
    if Counter(a.hashes) == Counter(b.hashes):
        return f"{a.name} and {b.name} have the same texts but different true labels"
    regular = ", and their labels' order is too regular or short to show that the rows are the same"
    advice = f"{regular} (if they are, omit one system's text hashes)" if a.gold == b.gold else ""
    return f"{a.name} and {b.name} were tested on different texts{advice}"


def _same_labels(members: Members, others: Members) -> tuple[AlignedSystem, AlignedSystem] | None:
    """Return a system from each side, if their labels show that the sides have the same rows."""
    for new, other in product(members, others):
        if new.system.gold == other.system.gold:
            same_source = new.system.source is not None and new.system.source == other.system.source
            trusted = same_source or new.system.hashes is None or _is_irregular(new.system.gold)
            return (new, other) if trusted else None
    return None


def _is_irregular(labels: Rows) -> bool:
    """Return whether a different test set is unlikely to have its labels in this order.

    Labels that are sorted or follow a pattern compress well. An irregular order takes more bytes
    than the sorted order: at least _MIN_ORDER_BYTES more, and at least half of what a shuffle adds.
    """
    shuffled = [labels[row] for row in np.random.default_rng(0).permutation(len(labels))]
    least, actual, most = map(_compressed_size, (sorted(labels), labels, shuffled))
    return actual - least >= max(_MIN_ORDER_BYTES, (most - least) / 2)


def _compressed_size(labels: Sequence[tuple[int, ...]]) -> int:
    # Compress the distance to each label's previous row, so that 0, 1, 2, ... is a pattern too.
    last: dict[tuple[int, ...], int] = {}
    distances = []
    for row, label in enumerate(labels):
        distances.append(row - last.get(label, row))
        last[label] = row
    return len(zlib.compress(np.array(distances, dtype=np.uint32).tobytes()))
