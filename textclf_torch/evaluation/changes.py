"""What changed from one system to another: each label's F1, and the rows fixed and broken."""

from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch.evaluation.grouping import Member
from textclf_torch.evaluation.outcomes import as_counts
from textclf_torch.evaluation.results import ChangedRow, Changes, LabelChange
from textclf_torch.evaluation.scores import f_score


def changes(
    members: tuple[Member, Member],
    outcomes: tuple[sparse.csr_array, sparse.csr_array],
    labels: list[str],
    test_set: int,
) -> Changes:
    """`outcomes` are those of the baseline and of the other system, whose columns are `labels`."""
    (first, order), (second, other_order) = members
    was, now = (as_counts(one.sum(axis=0)) for one in outcomes)
    f1 = [f_score(one.hits, one.predicted, one.support, 1.0).tolist() for one in (was, now)]
    found = [
        LabelChange(name, int(was.support[label]), f1[0][label], f1[1][label])
        for label, name in enumerate(labels)
        if f1[0][label] != f1[1][label]
    ]
    found.sort(key=lambda one: one.before - one.after)

    def named(row: tuple[int, ...]) -> Any:
        names = [first.names[label] for label in row]
        return names if first.multilabel or second.multilabel else next(iter(names), None)

    def rows(chosen: np.ndarray) -> list[ChangedRow]:
        pairs = sorted(zip(order[chosen].tolist(), other_order[chosen].tolist(), strict=True))
        return [
            ChangedRow(
                row,
                named(first.gold[row]),
                named(first.predicted[row]),
                named(second.predicted[other]),
                (first.texts and first.texts[row]) or (second.texts and second.texts[other]) or "",
            )
            for row, other in pairs
        ]

    before, after = (one[:, [1]].toarray().ravel() for one in outcomes)
    return Changes(
        first.name, second.name, test_set, found, rows(after > before), rows(after < before)
    )
