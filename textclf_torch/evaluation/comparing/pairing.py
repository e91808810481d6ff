"""Find the systems that were tested on the same rows, and put those rows in the same order."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from textclf_torch._core.copies import hash_rows, text_hash
from textclf_torch._core.formatting import count_of, listing, warn
from textclf_torch._core.groups_and_times import group_name
from textclf_torch._core.limits import NEAR_COPY_SIMILARITY
from textclf_torch.errors import InputError
from textclf_torch.evaluation.encoding import number_labels, read_labels, spellings
from textclf_torch.evaluation.ordinal import step_table
from textclf_torch.evaluation.outcomes import outcomes
from textclf_torch.evaluation.slices import as_columns

# The sorted label indices of each test row.
Rows = tuple[tuple[int, ...], ...]
# A predicted label must replace a true label on this many rows before we call it a misspelling.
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
        An identifier of each row, such as a hash of its text. With these, systems can be compared
        even if their rows are in different orders. Without them, rows are matched by position.
    groups
        A value for each row, such as its author. Intervals and tests then use whole groups.
    texts
        Each row's text, to show beside the rows that changed.
    source
        An identifier of the whole test set. Systems with the same source, and the same true labels
        in the same order, are paired even if their text hashes differ. Use it for systems that
        read different text columns of the same rows.
    slices
        A DataFrame, or a dict of columns, with a value for each row. `fail_if_worse` tests each
        value's rows. A column given for one system applies to all systems on the same test set.
    target
        A score that the system was tuned for, as in `("recall", "spam")`. If the system is the
        first of its test set, `fail_if_worse` tests that score too.
    n_labels
        The number of labels that the system can predict. If some of them have no test rows, the
        intervals of macro averages allow for that.
    order
        The labels from the lowest to the highest, if they are ordered. It holds for every system on
        the same test set, and allows the metric "quadratic_kappa".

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
    order: Sequence[Any] | None = None


class EncodedSystem(NamedTuple):
    """A `System` whose labels have been replaced by indices into `names`.

    All systems of a comparison share the same `names`. `position` is the system's index in the list
    that the user gave, and `abstained` marks the rows on which it gave no answer.
    """

    position: int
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
    label_order: Sequence[Any] | None


class AlignedSystem(NamedTuple):
    """A system, and the order of its rows that lines them up with the other systems' rows.

    Row `order[i]` of this system is the same test row as row `order[i]` of another system of the
    test set, where each system uses its own `order`.
    """

    system: EncodedSystem
    order: np.ndarray


# The systems that were tested on one test set, with their rows lined up.
Members = list[AlignedSystem]


class Pairing(NamedTuple):
    """Which systems can be compared with each other.

    `test_sets[i][s]` lists the runs, one for each of two or more systems, that share test set i
    under seed s. Without `average_seeds`, s is always 0. `unpaired` names the systems that share
    their test set with no other.
    """

    test_sets: list[list[Members]]
    unpaired: list[str]
    notes: list[str]


def pair_up(systems: Sequence[System], average_seeds: bool = False) -> Pairing:
    """Group the systems by test set, and warn about those that cannot be compared as they are.

    With `average_seeds`, the entries of `systems` that share a name are the runs of one system.
    Two such systems are paired if they have the same number of runs on each test set.
    """
    names = Counter(system.name for system in systems)
    name, times = max(names.items(), key=lambda item: item[1], default=("", 0))
    if times > 1 and not average_seeds:
        raise InputError(
            f"{name} is listed {times} times. List each system once, or set `average_seeds=True` "
            "to compare the mean of the runs that share a name."
        )
    if len(names) < 2:
        raise InputError("A comparison needs at least two runs or predictions files.")
    encoded = encode_systems(systems)
    matched, notes = match_test_sets(encoded)
    test_sets = _group_runs(matched)
    if len(test_sets) == len(names):
        raise InputError(_why_unpaired(encoded))
    unpaired = [seeds[0][0].system.name for seeds in test_sets if len(seeds[0]) == 1]
    notes += [f"{name} was left out: no other system has its test rows." for name in unpaired]
    notes += filter(None, map(misspelt_labels, encoded))
    for note in notes:
        warn(note)
    unhashed = dict.fromkeys(system.name for system in encoded if system.hashes is None)
    for name in unhashed:
        if name not in unpaired:
            notes.append(f"{name} has no text hashes, so its rows were matched by order.")
    return Pairing([seeds for seeds in test_sets if len(seeds[0]) > 1], unpaired, notes)


def _group_runs(matched: list[Members]) -> list[list[Members]]:
    """Build `Pairing.test_sets` from `matched`, which lists the runs on each distinct test set.

    Systems are grouped if their runs cover the same test sets, equally often. If each system has
    one run, [a, b] simply becomes [[a], [b]]. Groups of a single system are included.
    """
    runs: dict[str, list[AlignedSystem]] = defaultdict(list)
    test_sets: dict[str, list[int]] = defaultdict(list)
    for number, members in enumerate(matched):
        for member in members:
            runs[member.system.name].append(member)
            test_sets[member.system.name].append(number)
    groups: dict[tuple[int, ...], list[list[AlignedSystem]]] = defaultdict(list)
    for name in sorted(runs, key=lambda name: runs[name][0].system.position):
        groups[tuple(test_sets[name])].append(runs[name])
    return [[list(seed) for seed in zip(*group, strict=True)] for group in groups.values()]


def _used_labels(members: Members) -> list[int]:
    """Return the sorted indices of the labels that are true or predicted in this test set."""
    rows = (row for system, _ in members for row in system.gold + system.predicted)
    return sorted(set(chain.from_iterable(rows)))


def label_names(members: Members) -> list[str]:
    """Return the names of the labels in a test set's outcome vectors, in their order there."""
    return [members[0].system.names[label] for label in _used_labels(members)]


def aligned_outcomes(members: Members) -> list[sparse.csr_array]:
    """Return each system's outcome vectors, with rows and labels in the same order for all."""
    used = _used_labels(members)

    def matrix(rows: Rows) -> sparse.csr_array:
        columns = np.searchsorted(used, list(chain(*rows)))
        starts = np.cumsum([0, *map(len, rows)])
        return sparse.csr_array((np.ones_like(columns), columns, starts), (len(rows), len(used)))

    return [
        outcomes(matrix(system.gold), matrix(system.predicted), system.abstained)[order]
        for system, order in members
    ]


def aligned_steps(members: Members) -> list[sparse.csr_array]:
    """Return each system's `step_table`, with its rows lined up. Some system must have an order."""
    first = next(system for system, _ in members if system.label_order)
    order = first.label_order or ()
    rank_of = {name: rank for rank, label in enumerate(order) for name in spellings(label)}

    def ranks(rows: Rows) -> np.ndarray:
        return np.array([rank_of.get(first.names[row[0]], -1) if row else -1 for row in rows])

    return [
        sparse.csr_array(step_table(ranks(system.gold), ranks(system.predicted), len(order))[rows])
        for system, rows in members
    ]


def text_keys(members: Members) -> np.ndarray | None:
    """Return a key for each aligned row, such that copies of a text have the same key.

    If some system has texts, near-copies share a key too. Text hashes reveal only exact copies. The
    result is None if no system has either.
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
    """Return a warning if a system's predictions seem to spell a label differently, or else None.

    For example, it may predict "invoices" for most rows whose true label is "billing", while
    "invoices" is never a true label and "billing" is never predicted.
    """
    gold, predicted = Counter(chain(*system.gold)), Counter(chain(*system.predicted))
    names = system.names
    advice = "Use the same names for the true and the predicted labels."
    if gold and predicted and gold.keys().isdisjoint(predicted):
        return (
            f"No prediction of {system.name} is a test label, so all count as wrong. It predicts "
            f'labels such as "{names[min(predicted)]}", but the test labels look like '
            f'"{names[min(gold)]}". {advice}'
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
                f'{system.name} never predicts the test label "{names[true]}". It predicts '
                f'"{names[given]}" on {n_rows:,} rows with that label, and those count as wrong. '
                f"{advice}"
            )
    return None


def aligned_slices(members: Members) -> dict[str, list[str]]:
    """Return the columns to slice by, in aligned order, each from the first system that has it."""
    columns: dict[str, list[str]] = {}
    for system, order in members:
        for name, cells in system.slices.items():
            columns.setdefault(name, [cells[row] for row in order])
    return columns


def encode_systems(systems: Sequence[System]) -> list[EncodedSystem]:
    """Check that each system's lists have an entry for every row, and number all the labels."""
    tables = []
    for system in systems:
        try:
            tables.append(read_labels(system.gold_labels, system.predicted_labels))
        except InputError as error:
            raise InputError(f"{system.name}: {error}") from None
    index, names = number_labels(tables)

    def numbered(rows: list[Any]) -> Rows:
        return tuple(tuple(sorted({index[label] for label in row})) for row in rows)

    encoded = []
    for position, (system, table) in enumerate(zip(systems, tables, strict=True)):
        n_rows = len(table.gold)
        if not n_rows:
            raise InputError(f"{system.name} has no rows. It needs one or more test rows.")
        hashes = None if system.text_hashes is None else list(map(str, system.text_hashes))
        groups = None if system.groups is None else list(map(group_name, system.groups))
        texts = None if system.texts is None else list(system.texts)
        for argument, column in ("text_hashes", hashes), ("groups", groups), ("texts", texts):
            if column is not None and len(column) != n_rows:
                raise InputError(
                    f"{system.name} has {count_of(n_rows, 'row')}, but its {argument} has "
                    f"{len(column):,} entries. Give one entry per row."
                )
        encoded.append(
            EncodedSystem(
                position=position,
                name=system.name,
                gold=numbered(table.gold),
                predicted=numbered(table.predicted),
                hashes=hashes,
                multilabel=table.multilabel,
                names=names,
                groups=groups,
                texts=texts,
                source=system.source,
                slices={} if system.slices is None else as_columns(system.slices, n_rows),
                target=system.target,
                n_labels=system.n_labels,
                label_order=system.order,
                abstained=table.abstained,
            )
        )
    return encoded


def match_test_sets(systems: Sequence[EncodedSystem]) -> tuple[list[Members], list[str]]:
    """Group the systems by test set, and return a note for each match whose text hashes differ.

    Systems share a test set if their rows have the same text hashes and true labels, in any order.
    They also share one if their true labels are in the same order, and either they have the same
    `source` or one of them has no text hashes.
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
        matches = [(known, *pair) for known in test_sets if (pair := _same_order(members, known))]
        if not matches:
            test_sets.append(members)
            continue
        test_set, new, other = matches[0]
        if new.system.hashes is not None:
            notes.append(
                f"{new.system.name} and {other.system.name} have different texts, but come from "
                "the same test file and have the same labels. Their rows were matched by order."
            )
        elif len(matches) > 1:
            names = " and ".join(match.system.name for *_, match in matches)
            raise InputError(
                f"{new.system.name} has no text_hash column, and its true labels match those of "
                f"{names}, which were tested on different texts. Compare it with one of those "
                "systems at a time."
            )
        places = np.argsort(new.order)[other.order]
        test_set += [AlignedSystem(system, order[places]) for system, order in members]
    for members in test_sets:
        members.sort(key=lambda member: member.system.position)
    return sorted(test_sets, key=lambda members: members[0].system.position), notes


def _why_unpaired(systems: list[EncodedSystem]) -> str:
    """Return the error message for systems of which no two share a test set."""
    start = "No two systems were tested on the same rows"
    runs = Counter(system.name for system in systems)
    if len(runs) < len(systems):
        counts = [f"{name} has {count_of(n_runs, 'run')}" for name, n_runs in runs.items()]
        return (
            f"{start} under every seed: {listing(counts, 5)}. With `average_seeds`, run each "
            "system the same number of times, on the same splits of the data."
        )
    a, b = systems[:2]
    advice = "Evaluate them on one test file, or train them on the same split of the same data."
    if len(a.gold) != len(b.gold):
        reason = f"{a.name} has {count_of(len(a.gold), 'row')} and {b.name} has {len(b.gold):,}"
    elif a.hashes is None or b.hashes is None:
        row = next(row for row, labels in enumerate(a.gold) if labels != b.gold[row])
        reason = f"the true labels of {a.name} and {b.name} differ, first in row {row + 1:,}"
    elif Counter(a.hashes) == Counter(b.hashes):
        reason = f"{a.name} and {b.name} have the same texts but different true labels"
    else:
        reason = f"{a.name} and {b.name} were tested on different texts"
        if a.gold == b.gold:
            advice += (
                " Their true labels are in the same order. If the rows really are the same, give "
                "one system as a table with only the label and predicted columns, so that its rows "
                "are matched by order. In Python, give each System the same source."
            )
    return f"{start}: {reason}. {advice}"


def _same_order(members: Members, others: Members) -> tuple[AlignedSystem, AlignedSystem] | None:
    """Return a system from each list whose rows can be matched by position, or None.

    The two must have the same true labels in the same order. That alone could be a coincidence, so
    they must also have the same `source`, unless the system from `members` has no text hashes.
    """
    for new, other in product(members, others):
        same_source = new.system.source is not None and new.system.source == other.system.source
        if (same_source or new.system.hashes is None) and new.system.gold == other.system.gold:
            return new, other
    return None
