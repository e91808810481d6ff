"""Read the columns of cheap labels, such as a language model's, that `weak_labels` names.

Each such column is a source, and each of its cells is a vote. A row is trusted if it has a value in
the column of labels, and is weak otherwise.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from textclf_torch._core.formatting import count_of, listing, shorten, warn
from textclf_torch.data.cells import as_label, is_blank
from textclf_torch.data.corpus import Corpus, LabelForm
from textclf_torch.data.label_names import LabelSpellings
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions

# While a file is read, this stands in for a weak row's label, so that the row is not skipped.
PLACEHOLDER = "no trusted label"
# The key in `Corpus.columns` of the cells that are "1" in a weak row, and else empty.
IS_WEAK = "\0weak"
_NO_VOTE = "", "?", "#N/A"
# A language model sometimes answers with something other than a label. So an answer that no trusted
# row has becomes a class only if it has this many votes, and this share of all the votes.
_MIN_VOTES, _MIN_SHARE = 5, 0.002


def vote_of(cell: Any) -> str:
    """Return the label in a cell, or "" if it holds no vote."""
    if isinstance(cell, list | tuple | set | dict):
        raise InputError(
            f"`weak_labels` needs one label in each cell, but found {shorten(str(cell))}. "
            "Multilabel data cannot have weak labels."
        )
    label = "" if is_blank(cell) else as_label(cell)
    return "" if label in _NO_VOTE else label


class Votes(NamedTuple):
    """Each row's label, and each source's votes, all in one spelling. "" stands for none.

    A weak row's label is its commonest vote. That serves to stratify splits, and the fit later
    weighs the sources itself.
    """

    labels: list[str]
    by_source: dict[str, list[str]]


def count_votes(
    trusted: Sequence[str],
    sources: Mapping[str, Iterable[Any]],
    merge: bool | None = None,
    excluded: Iterable[str] = (),
) -> Votes:
    """Match the sources' cells to the classes. `trusted` has "" for each weak row.

    `merge` and `excluded` are the settings `merge_labels` and `exclude_labels`.
    """
    cells = {name: list(map(vote_of, column)) for name, column in sources.items()}
    known = list(filter(None, dict.fromkeys(trusted)))
    spellings = LabelSpellings(known, merge)
    spellings.learn(vote for column in cells.values() for vote in column if vote)
    classes = {"": "", **spellings.chosen}
    totals = Counter(classes[vote] for column in cells.values() for vote in column)
    del totals[""]
    barred = {spellings.key(as_label(label)) for label in excluded}
    ignored = {label for label in totals if spellings.key(label) in barred}
    new = [label for label in totals if label not in known and label not in ignored]
    least = max(_MIN_VOTES, _MIN_SHARE * totals.total())
    if known and new:
        _report_new_labels(new, totals, least, known)
        ignored |= {label for label in new if totals[label] < least}
    by_source = {
        name: ["" if classes[vote] in ignored else classes[vote] for vote in column]
        for name, column in cells.items()
    }
    rows = zip(trusted, *by_source.values(), strict=True)
    return Votes([label or _commonest(votes) for label, *votes in rows], by_source)


def _commonest(votes: list[str]) -> str:
    return max(filter(None, votes), key=votes.count, default="")


def _report_new_labels(
    new: list[str], totals: Counter[str], least: float, known: list[str]
) -> None:
    def quoted(labels: Iterable[str]) -> str:
        return listing([f'"{shorten(label)}"' for label in labels], 5)

    if not any(totals[label] for label in known):
        raise InputError(
            "No vote in the `weak_labels` columns is one of the trusted labels. The votes are "
            f"{quoted(new)}, and the trusted labels are {quoted(known)}. Use the same names."
        )
    if rare := [label for label in new if totals[label] < least]:
        n_votes = sum(totals[label] for label in rare)
        warn(
            f"Ignored {count_of(n_votes, 'vote')} in the `weak_labels` columns for rare answers "
            f"that no trusted row has: {quoted(rare)}."
        )
    if common := [label for label in new if totals[label] >= least]:
        warn(
            f"The `weak_labels` columns add classes that no trusted row has: {quoted(common)}. If "
            "they are not real classes, list them in `exclude_labels`, or make those cells blank."
        )


def with_weak_labels(rows: Corpus, sources: Sequence[str], options: ReadOptions) -> Corpus:
    """Replace each `PLACEHOLDER` with the row's commonest vote, and skip the rows that have none.

    If any row is trusted, the weak rows are marked `hard`, which keeps them out of every score.
    """
    if rows.multilabel:
        raise InputError("`weak_labels` needs one label for each row, but these rows have several.")
    trusted = ["" if label == PLACEHOLDER else str(label) for label in rows.labels]
    cells = {name: rows.columns[name] for name in sources}
    labels, by_source = count_votes(trusted, cells, options.merge_labels, options.excluded)
    hard = rows.hard or [False] * len(rows)
    if any(trusted):
        hard = [was_hard or not label for was_hard, label in zip(hard, trusted, strict=True)]
    rows = replace(
        rows,
        labels=labels,
        form=LabelForm(False, 0, tuple(filter(None, dict.fromkeys([*trusted, *labels])))),
        columns=rows.columns | by_source | {IS_WEAK: ["" if label else "1" for label in trusted]},
        hard=hard,
    )
    return rows.take(rows_with_a_label(labels))


def rows_with_a_label(labels: Sequence[str]) -> list[int]:
    """Return the indices of the rows that have a trusted label or a vote, and warn of the rest."""
    kept = [row for row, label in enumerate(labels) if label]
    if not kept:
        raise InputError("No row has a trusted label, or a vote in the `weak_labels` columns.")
    if len(kept) < len(labels):
        warn(f"Skipped {count_of(len(labels) - len(kept), 'row')} with no label and no vote.")
    return kept
