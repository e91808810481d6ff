"""Intervals and a paired test for a score that is the mean over several seeds' runs.

Seeds that move the split have test sets that overlap. So the units that are resampled or swapped
are the distinct rows, or groups, of all the test sets together, and a unit goes whole.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch.evaluation import grouping, resampling
from textclf_torch.evaluation.clusters import score_interval
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.evaluation.outcomes import OutcomeCounts, as_counts, indicators
from textclf_torch.evaluation.scores import METRICS
from textclf_torch.evaluation.significance import mcnemar

Runs = Sequence[grouping.System]


def mean_intervals(runs: Runs, bootstrap: Bootstrap) -> dict[str, Interval]:
    """Return the interval of each metric's mean over two or more runs."""
    encoded = grouping.encode_systems(runs)
    alone = [[grouping.AlignedSystem(one, np.arange(len(one.gold)))] for one in encoded]
    (table,), sizes = _by_unit(alone)
    resampled = resampling.bootstrap_totals(OutcomeCounts(bootstrap.seed).add(table), bootstrap)
    chunks = [resampling.mean_scores(totals, len(runs)) for totals in resampled]
    values = {key: np.concatenate([one[key] for one in chunks]) for key in METRICS}
    means, level = resampling.mean_scores(table.sum(axis=0), len(runs)), bootstrap.confidence
    counts = as_counts(table.sum(axis=0).reshape(len(runs), -1))
    return {
        key: score_interval(key, float(means[key]), values[key], counts, sizes, level)
        if sizes.max() > 1
        else resampling.interval(key, float(means[key]), values[key], counts, level)
        for key in METRICS
    }


def paired_p(first: Runs, second: Runs, metric: str, bootstrap: Bootstrap) -> float | None:
    """Return the two-sided p-value of the means' gap.

    It is None unless each pair shares its rows, or if the resamples are too few to show a gap.
    """
    encoded, n = grouping.encode_systems([*first, *second]), len(first)
    found = [grouping.same_rows(pair)[0] for pair in zip(encoded[:n], encoded[n:], strict=True)]
    if any(len(test_sets) > 1 for test_sets in found):
        return None
    (a, b), sizes = _by_unit([test_sets[0] for test_sets in found])
    if metric == "accuracy" and n == 1 and sizes.max() == 1:
        gains = (a[:, [1]] - b[:, [1]]).data
        return mcnemar(int((gains > 0).sum()), int((gains < 0).sum())).exact_p
    if (bootstrap.resamples + 1) * (1 - bootstrap.confidence) <= 1:
        return None
    return resampling.permutation_p(a, b, metric, bootstrap, n)


def _by_unit(
    seeds: list[list[grouping.AlignedSystem]],
) -> tuple[list[sparse.csr_array], np.ndarray]:
    """Return each side's outcomes, (units, seeds * width), and each unit's rows in a test set."""
    numbers: dict[Any, int] = {}
    places = [
        np.array([numbers.setdefault(unit, len(numbers)) for unit in _units(members[0])])
        for members in seeds
    ]
    members = [indicators(one, len(numbers)).T for one in places]
    aligned = [grouping.aligned_outcomes(one) for one in seeds]
    width = max(one[0].shape[1] for one in aligned)
    sides = []
    for side in zip(*aligned, strict=True):
        for one in side:
            one.resize((one.shape[0], width))
        parts = [units @ one for units, one in zip(members, side, strict=True)]
        sides.append(sparse.hstack(parts, format="csr"))
    return sides, np.max([units.sum(axis=1) for units in members], axis=0)


def _units(member: grouping.AlignedSystem) -> list[Any]:
    system, units = member.system, []
    seen: Counter[Any] = Counter()
    for row in member.order.tolist():
        text = system.hashes[row] if system.hashes else row
        seen[text] += 1
        units.append((system.groups and system.groups[row]) or (text, seen[text]))
    return units
