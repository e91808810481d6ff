"""Intervals and a paired test for a score that is the mean over several seeds' runs.

If the seed changes the split, the runs' test sets overlap. So a unit is a distinct row, or group,
of all the test sets together, and it is resampled or swapped in all runs at once.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from textclf_torch.evaluation import macro, resampling
from textclf_torch.evaluation.comparing import pairing
from textclf_torch.evaluation.comparing.significance import mcnemar
from textclf_torch.evaluation.intervals import Bootstrap, Interval
from textclf_torch.evaluation.outcomes import OutcomeCounts, indicators
from textclf_torch.evaluation.scores import METRICS, ConfusionCounts
from textclf_torch.evaluation.units import score_interval

Runs = Sequence[pairing.System]


def mean_intervals(runs: Runs, bootstrap: Bootstrap) -> dict[str, Interval]:
    """Return the interval of each metric's mean over two or more runs."""
    encoded = pairing.encode_systems(runs)
    alone = [[pairing.AlignedSystem(one, np.arange(len(one.gold)))] for one in encoded]
    (table,), sizes = _by_unit(alone)
    resampled = resampling.bootstrap_totals(OutcomeCounts(bootstrap.seed).add(table), bootstrap)
    chunks = [resampling.mean_scores(totals, len(runs)) for totals in resampled]
    values = {key: np.concatenate([one[key] for one in chunks]) for key in METRICS}
    means, level = resampling.mean_scores(table.sum(axis=0), len(runs)), bootstrap.confidence
    n_labels = max(one.n_labels for one in encoded)
    columns = np.split(np.arange(table.shape[1]), len(runs))
    by_run = (macro.independent_counts(table[:, own], n_labels) for own in columns)
    counts = ConfusionCounts(*map(np.array, zip(*by_run, strict=True)))
    return {
        key: score_interval(key, float(means[key]), values[key], counts, sizes, level)
        if sizes.max() > 1
        else resampling.interval(key, float(means[key]), values[key], counts, level)
        for key in METRICS
    }


def paired_p(first: Runs, second: Runs, metric: str, bootstrap: Bootstrap) -> float | None:
    """Return the two-sided p-value of the difference between the two sides' mean scores.

    It is None if a seed's two runs have different test rows, or if there are too few resamples.
    """
    encoded, n = pairing.encode_systems([*first, *second]), len(first)
    pairs = zip(encoded[:n], encoded[n:], strict=True)
    test_sets = [members for pair in pairs for members in pairing.match_test_sets(pair)[0]]
    if len(test_sets) > n:
        return None
    (a, b), sizes = _by_unit(test_sets)
    if metric == "accuracy" and n == 1 and sizes.max() == 1:
        gains = (a[:, [1]] - b[:, [1]]).data
        return mcnemar(int((gains > 0).sum()), int((gains < 0).sum())).exact_p
    if (bootstrap.resamples + 1) * (1 - bootstrap.confidence) <= 1:
        return None
    return resampling.permutation_p(a, b, metric, bootstrap, n)


def _by_unit(seeds: list[pairing.Members]) -> tuple[list[sparse.csr_array], np.ndarray]:
    """Return each side's outcomes, (units, seeds * width), and each unit's largest row count."""
    numbers: dict[Any, int] = {}
    places = [
        np.array([numbers.setdefault(unit, len(numbers)) for unit in _units(members[0])])
        for members in seeds
    ]
    members = [indicators(one, len(numbers)).T for one in places]
    aligned = [pairing.aligned_outcomes(one) for one in seeds]
    width = max(one[0].shape[1] for one in aligned)
    sides = []
    for side in zip(*aligned, strict=True):
        for one in side:
            one.resize((one.shape[0], width))
        parts = [units @ one for units, one in zip(members, side, strict=True)]
        sides.append(sparse.hstack(parts, format="csr"))
    return sides, np.max([units.sum(axis=1) for units in members], axis=0)


def _units(member: pairing.AlignedSystem) -> list[Any]:
    system, units = member.system, []
    seen: Counter[Any] = Counter()
    for row in member.order.tolist():
        text = system.hashes[row] if system.hashes else row
        seen[text] += 1
        units.append((system.groups and system.groups[row]) or (text, seen[text]))
    return units
