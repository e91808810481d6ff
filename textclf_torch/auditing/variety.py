"""Choose which suspects to show, so that one recurring pattern cannot fill the list."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from textclf_torch._core.copies import normalize_text

# Two suspects are worded alike if their texts, or their deciding terms, have this Jaccard index.
_ALIKE = 0.5
_WORDS_COMPARED = 200


class _Pattern(NamedTuple):
    labels: str
    terms: set[str]
    words: set[str]

    def is_worded_like(self, other: "_Pattern") -> bool:
        pairs = (self.terms, other.terms), (self.words, other.words)
        return any(a and len(a & b) >= _ALIKE * len(a | b) for a, b in pairs)


def varied(suspects: Sequence[dict[str, Any]], most: int) -> list[list[dict[str, Any]]]:
    """Group rows of suspects.csv by pattern, and return up to `most` groups, each the worst first.

    A group has one given label, one likelier label and similar wording. Every pair of labels gets
    a group before any gets a second, and otherwise the groups keep the order of `suspects`.
    """
    waiting = {
        rank: _Pattern(
            repr((one["label"], one["likelier_label"])),
            set(one["words"]),
            set(normalize_text(one["text"]).split(maxsplit=_WORDS_COMPARED)[:_WORDS_COMPARED]),
        )
        for rank, one in enumerate(suspects)
    }
    groups: list[list[dict[str, Any]]] = []
    shown: Counter[str] = Counter()
    while waiting and len(groups) < most:
        first = min(waiting, key=lambda rank: shown[waiting[rank].labels])
        pattern = waiting.pop(first)
        alike = [
            rank
            for rank, other in waiting.items()
            if other.labels == pattern.labels and pattern.is_worded_like(other)
        ]
        for rank in alike:
            del waiting[rank]
        shown[pattern.labels] += 1
        groups.append([suspects[rank] for rank in (first, *alike)])
    return groups
