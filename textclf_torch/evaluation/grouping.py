"""Find the systems that were tested on the same rows, and line those rows up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from textclf_torch.errors import InputError
from textclf_torch.evaluation.encoding import label_set
from textclf_torch.phrasing import count_of


@dataclass(frozen=True)
class System:
    """One system's predictions: a label, or a list of labels, for each test row."""

    name: str
    gold_labels: Sequence[Any]
    predicted_labels: Sequence[Any]
    text_hashes: Sequence[str] | None = None


class Member(NamedTuple):
    """A system, and the order that puts its rows in line with the rest of its group."""

    system: System
    order: list[int]


def group_by_test_set(systems: Sequence[System]) -> list[list[Member]]:
    """Group systems whose rows have the same text hashes and labels, in any order.

    A system without hashes joins those whose labels it has in the very same order.
    """
    _check(systems)
    groups: dict[tuple[Any, ...], list[Member]] = {}
    by_labels: dict[tuple[Any, ...], dict[tuple[Any, ...], Member]] = {}
    for system in sorted(systems, key=lambda system: system.text_hashes is None):
        labels = tuple(map(label_set, system.gold_labels))
        if system.text_hashes is not None:
            rows = list(zip(system.text_hashes, labels, strict=True))
            member = Member(system, sorted(range(len(rows)), key=rows.__getitem__))
            key: tuple[Any, ...] = tuple(rows[index] for index in member.order)
            by_labels.setdefault(labels, {}).setdefault(key, member)
        elif matches := by_labels.get(labels):
            if len(matches) > 1:
                names = " and ".join(match.system.name for match in matches.values())
                raise InputError(
                    f"{system.name} has no text_hash column, and its labels fit the different "
                    f"test sets of {names}. Compare it with one of them at a time."
                )
            [(key, match)] = matches.items()
            member = Member(system, match.order)
        else:
            key, member = labels, Member(system, list(range(len(labels))))
        groups.setdefault(key, []).append(member)
    given = {system.name: position for position, system in enumerate(systems)}
    ordered = [sorted(group, key=lambda one: given[one.system.name]) for group in groups.values()]
    return sorted(ordered, key=lambda group: given[group[0].system.name])


def mismatch(a: System, b: System) -> str:
    """Say why two systems of different groups cannot be paired."""
    if len(a.gold_labels) != len(b.gold_labels):
        return (
            f"{a.name} has {count_of(len(a.gold_labels), 'row')} "
            f"and {b.name} has {len(b.gold_labels):,}"
        )
    if a.text_hashes is None or b.text_hashes is None:
        pairs = zip(map(label_set, a.gold_labels), map(label_set, b.gold_labels), strict=True)
        row = next(row for row, (one, other) in enumerate(pairs, start=1) if one != other)
        return f"the true labels of {a.name} and {b.name} differ, first in row {row:,}"
    if Counter(a.text_hashes) == Counter(b.text_hashes):
        return f"{a.name} and {b.name} have the same texts but different true labels"
    return f"{a.name} and {b.name} were tested on different texts"


def _check(systems: Sequence[System]) -> None:
    if len(systems) < 2:
        raise InputError("A comparison needs at least two runs or predictions files.")
    name, times = Counter(system.name for system in systems).most_common(1)[0]
    if times > 1:
        raise InputError(f"{name} is listed {times} times. List each system once.")
    for system in systems:
        columns = (system.gold_labels, system.predicted_labels, system.text_hashes)
        lengths = {len(column) for column in columns if column is not None}
        if len(lengths) > 1 or 0 in lengths:
            raise InputError(
                f"{system.name} must have at least one test row, and a label and a prediction "
                "for each."
            )
