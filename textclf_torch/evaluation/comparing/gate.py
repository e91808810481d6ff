"""The release gate of `fail_if_worse`: is a later system significantly worse than the baseline?

The baseline is the first listed system of a test set. Each later system is tested against it on all
rows, on each label and on each slice. Every test is a one-sided paired permutation test, and one
correction for multiple comparisons covers them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from textclf_torch._core.formatting import listing
from textclf_torch.errors import InputError
from textclf_torch.evaluation.comparing.pairing import (
    Members,
    aligned_slices,
    label_names,
    misspelt_labels,
)
from textclf_torch.evaluation.comparing.results import Gate, Regression
from textclf_torch.evaluation.comparing.shared_rows import SharedRows, TestedScore
from textclf_torch.evaluation.intervals import Bootstrap
from textclf_torch.evaluation.outcomes import RIGHT_COLUMN, as_counts, differing_rows, label_columns
from textclf_torch.evaluation.significance import adjust_p_values, permutation_p_of_loss, sign_test
from textclf_torch.evaluation.slices import choose_slicers

# We draw enough permutations that a p-value can be this many times below alpha / (number of tests).
_HEADROOM = 20
_MAX_PERMUTATIONS = 10**6
_SCOPES = "overall", "label", "slice"
# The name of the slice column that marks the rows on which the baseline did not abstain.
_ANSWERED = "answered by the first system"


class Check(NamedTuple):
    """One test of the gate. `regression` is the record to report if the test is significant.

    `before` and `after` hold the baseline's and the later system's outcome vectors, one for each
    independent row or group. `key` says which of `overall_scores` to compute from them.
    """

    regression: Regression
    key: str
    before: sparse.csr_array
    after: sparse.csr_array

    def p_value(self, draws: Bootstrap) -> float:
        if self.regression.after >= self.regression.before:
            return 1.0
        if self.key in ("accuracy", "micro_recall"):
            # If no unit gains or loses more than one hit, the permutation test is the sign test.
            column = RIGHT_COLUMN if self.key == "accuracy" else label_columns(0)[0]
            gains = (self.after - self.before)[:, [column]].data
            if np.abs(gains).max() == 1:
                return sign_test(int((gains > 0).sum()), int((gains < 0).sum()))
        return permutation_p_of_loss(self.before, self.after, self.key, draws)


def refuse_untestable(test_sets: list[Members], unpaired: list[str]) -> None:
    """Raise InputError if a poor system could pass the gate without a real test.

    That happens if a system shares its test rows with no other. It also happens if a baseline's
    predictions are all blank or use misspelt labels, since any system would beat that baseline.
    """
    if unpaired:
        raise InputError(
            f"`fail_if_worse` must test every system, but no other system has the test rows of "
            f"{listing(unpaired, 5)}. Evaluate them all on one test file."
        )
    for members in test_sets:
        baseline = members[0].system
        problem = misspelt_labels(baseline)
        if any(baseline.gold) and not any(baseline.predicted):
            problem = f"{baseline.name} predicts no label on any row. Check its `predicted` column."
        if problem:
            raise InputError(f"`fail_if_worse` cannot judge against this baseline. {problem}")


def checks_of(rows: SharedRows, scores: list[TestedScore], test_set: int) -> Iterator[Check]:
    """Yield the tests of each later system against the baseline, on test set number `test_set`.

    Each of `scores` is tested on all rows and on each slice. Each label's F1 is tested too.
    """
    members = rows.seeds[0]
    baseline, baseline_order = members[0]
    labels = label_names(members)

    def by_unit(chosen: np.ndarray) -> list[sparse.csr_array]:
        return [sparse.csr_array(rows.units.sum(table[chosen], chosen)) for table in rows.outcomes]

    def checks(
        tables: list[sparse.csr_array],
        score: TestedScore,
        scope: str,
        column: str | None = None,
        value: str | None = None,
    ) -> Iterator[Check]:
        totals = tables[0].sum(axis=0)
        counts = as_counts(totals)
        n_rows = counts.support[score.label] if scope == "label" else counts.rows
        before = sparse.csr_array(score.view(tables[0]))
        for (system, _), table in zip(members[1:], tables[1:], strict=True):
            regression = Regression(
                system=system.name,
                baseline=baseline.name,
                test_set=test_set,
                scope=scope,
                column=column,
                value=value,
                metric=score.metric,
                label=None if score.label is None else labels[score.label],
                rows=int(n_rows),
                before=float(score.of(totals)),
                after=float(score.of(table.sum(axis=0))),
            )
            yield Check(regression, score.key, before, sparse.csr_array(score.view(table)))

    for score in scores:
        yield from checks(rows.by_unit, score, "overall")
    for label in range(len(labels)):
        if TestedScore("f1", label) not in scores:
            yield from checks(rows.by_unit, TestedScore("f1", label), "label")
    # Abstentions lower the baseline's scores, which would let a poor later system pass.
    abstained = baseline.abstained[baseline_order]
    if abstained.any():
        tables = by_unit(np.flatnonzero(~abstained))
        for score in scores:
            yield from checks(tables, score, "slice", _ANSWERED, "yes")
    columns = aligned_slices(members)
    for slicer in choose_slicers([columns]):
        assigned = slicer.assign(columns[slicer.column])
        for index, value in enumerate(slicer.values):
            chosen = np.flatnonzero(assigned == index)
            if 0 < len(chosen) < len(assigned):
                tables = by_unit(chosen)
                for score in scores:
                    yield from checks(tables, score, "slice", slicer.column, value)


def decide(checks: Sequence[Check], correction: str, alpha: float, bootstrap: Bootstrap) -> Gate:
    """Run the tests, correct their p-values together, and return the gate's result."""
    # If the systems differ on d units, no p-value can be below 2^-d. A test with too few differing
    # units can never be significant, and is left out so that it does not inflate the correction.
    possible = [
        check for check in checks if 0.5 ** len(differing_rows(check.before, check.after)) < alpha
    ]
    needed = min(int(_HEADROOM * len(possible) / alpha), _MAX_PERMUTATIONS)
    draws = replace(bootstrap, resamples=max(bootstrap.resamples, needed))
    p_values = adjust_p_values([check.p_value(draws) for check in possible], correction)
    worse = [
        replace(check.regression, p_value=p)
        for check, p in zip(possible, p_values, strict=True)
        if p < alpha
    ]
    worse.sort(key=lambda loss: (_SCOPES.index(loss.scope), loss.p_value, loss.after - loss.before))
    tested = [check.regression for check in checks]
    return Gate(
        failed=bool(worse),
        tests=len(possible),
        columns=list(dict.fromkeys(test.column for test in tested if test.column)),
        regressions=worse,
        scores=list(dict.fromkeys(test.score_name for test in tested if test.scope == "overall")),
    )
