"""Find where a later system is significantly worse than the first: overall, on a label or a slice.

Each test is a one-sided paired permutation test, and one correction covers them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from textclf_torch.errors import InputError
from textclf_torch.evaluation import resampling
from textclf_torch.evaluation.comparing import pairing
from textclf_torch.evaluation.comparing.significance import adjust_p_values, sign_test
from textclf_torch.evaluation.intervals import Bootstrap
from textclf_torch.evaluation.outcomes import as_counts, differing_rows
from textclf_torch.evaluation.results import Gate, Regression
from textclf_torch.evaluation.scores import overall_scores
from textclf_torch.evaluation.slicing import choose_slicers
from textclf_torch.evaluation.units import Units

# Enough permutations are drawn for a p-value this many times below the corrected level.
_HEADROOM, _MAX_PERMUTATIONS = 20, 10**6
_SCOPES = "overall", "label", "slice"
_ANSWERED = "answered by the first system"


class Score(NamedTuple):
    """An overall score or, with the index of a `label`, that label's precision, recall or F1."""

    metric: str
    label: int | None = None

    @property
    def key(self) -> str:
        """The overall score that equals this one on the outcomes that `view` returns."""
        return self.metric if self.label is None else f"micro_{self.metric}"

    def view(self, outcomes: Any) -> Any:
        """Return the outcomes, or their sums, with only the label's counts if there is a label."""
        if self.label is None:
            return outcomes
        kept = np.array([2, 4] if self.metric == "recall" else [2, 3, 4])
        where = kept + 3 * self.label, kept
        return outcomes @ sparse.csr_array((np.ones_like(kept), where), (outcomes.shape[-1], 5))

    def of(self, totals: np.ndarray) -> np.ndarray:
        return overall_scores(as_counts(self.view(totals)))[self.key]


class Check(NamedTuple):
    """One test: what it would report, and both systems' outcomes on the units that it covers."""

    found: Regression
    key: str
    before: sparse.csr_array
    after: sparse.csr_array

    def p_value(self, draws: Bootstrap) -> float:
        if self.found.after >= self.found.before:
            return 1.0
        if self.key in ("accuracy", "micro_recall"):
            gains = (self.after - self.before)[:, [1 if self.key == "accuracy" else 2]].data
            if np.abs(gains).max() == 1:
                return sign_test(int((gains > 0).sum()), int((gains < 0).sum()))
        return resampling.permutation_p_of_loss(self.before, self.after, self.key, draws)


def refuse_unreadable_baselines(test_sets: list[pairing.Members]) -> None:
    """Refuse a first system whose predictions are blank or misspelt. Anything would beat it."""
    for first in (members[0].system for members in test_sets):
        problem = pairing.misspelt_labels(first)
        if any(first.gold) and not any(first.predicted):
            problem = f"{first.name} predicts no label on any row. Check its `predicted` column."
        if problem:
            raise InputError(f"`fail_if_worse` cannot judge against this baseline. {problem}")


def checks_of(
    members: pairing.Members, units: Units, scores: list[Score], number: int
) -> Iterator[Check]:
    """Yield the tests of each later system of a test set against its first."""
    first, outcomes = members[0].system, pairing.aligned_outcomes(members)
    labels = [first.names[label] for label in pairing.used_labels(members)]

    def by_unit(rows: Any = slice(None)) -> list[sparse.csr_array]:
        return [sparse.csr_array(units.sum(table[rows], rows)) for table in outcomes]

    def checks(tables: list[sparse.csr_array], tested: Score, **place: str) -> Iterator[Check]:
        counts = as_counts(tables[0].sum(axis=0))
        rows = counts.support[tested.label] if place["scope"] == "label" else counts.rows
        before, *others = (sparse.csr_array(tested.view(one)) for one in tables)
        for (system, _), table, after in zip(members[1:], tables[1:], others, strict=True):
            found = Regression(
                system=system.name,
                baseline=first.name,
                test_set=number,
                metric=tested.metric,
                label=None if tested.label is None else labels[tested.label],
                rows=int(rows),
                before=float(tested.of(tables[0].sum(axis=0))),
                after=float(tested.of(table.sum(axis=0))),
                **place,  # type: ignore[arg-type]
            )
            yield Check(found, tested.key, before, after)

    whole = by_unit()
    for score in scores:
        yield from checks(whole, score, scope="overall")
    for label in range(len(labels)):
        if Score("f1", label) not in scores:
            yield from checks(whole, Score("f1", label), scope="label")
    # Blank answers lower the first system's scores, and would let a poor later system pass.
    if (abstained := first.abstained[members[0].order]).any():
        tables = by_unit(np.flatnonzero(~abstained))
        for score in scores:
            yield from checks(tables, score, scope="slice", column=_ANSWERED, value="yes")
    columns = pairing.aligned_slices(members)
    for slicer in choose_slicers([columns]):
        assigned = slicer.assign(columns[slicer.column])
        for index, value in enumerate(slicer.values):
            if 0 < len(rows := np.flatnonzero(assigned == index)) < len(assigned):
                tables, place = by_unit(rows), {"column": slicer.column, "value": value}
                for score in scores:
                    yield from checks(tables, score, scope="slice", **place)


def decide(checks: Sequence[Check], correction: str, alpha: float, bootstrap: Bootstrap) -> Gate:
    """Run the tests, and return those that find a loss after the correction."""
    # With d differing units no p-value is below 2^-d, whichever system is right on them. So a
    # test with too few is left out, where it would only make the correction stricter.
    possible = [one for one in checks if 0.5 ** len(differing_rows(one.before, one.after)) < alpha]
    needed = min(int(_HEADROOM * len(possible) / alpha), _MAX_PERMUTATIONS)
    draws = replace(bootstrap, resamples=max(bootstrap.resamples, needed))
    p_values = adjust_p_values([one.p_value(draws) for one in possible], correction)
    found = [replace(one.found, p_value=p) for one, p in zip(possible, p_values, strict=True)]
    worse = [one for one in found if one.p_value < alpha]
    worse.sort(key=lambda one: (_SCOPES.index(one.scope), one.p_value, one.after - one.before))
    columns = dict.fromkeys(one.found.column for one in checks)
    scores = dict.fromkeys(one.found.score_name for one in checks if one.found.scope == "overall")
    return Gate(bool(worse), len(possible), list(filter(None, columns)), worse, list(scores))
