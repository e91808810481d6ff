"""Simulate test sets whose rows come in groups, and print how the intervals and tests behave.

python scripts/group_statistics.py [TEST_SETS]
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from textclf_torch.evaluation import System, compare, evaluate
from textclf_torch.evaluation.intervals import wilson
from textclf_torch.evaluation.significance import mcnemar

NAMES, RESAMPLES = ["a", "b", "c"], 1000
# Each design is the number of groups, whether their sizes differ, and the true accuracy. The three
# labels are equally likely, so that accuracy is also the true macro F1 and each label's recall.
DESIGNS = [(20, False, 0.8), (50, True, 0.8), (200, True, 0.8), (50, True, 0.95)]


def test_set(
    n_groups: int, uneven: bool, truth: float, random: np.random.Generator
) -> list[np.ndarray]:
    """Return groups, labels and two equal systems' predictions.

    A group leans to one label, and has an accuracy of its own under each system.
    """
    sizes = np.ceil(random.lognormal(2.5, 1, n_groups)).astype(int) if uneven else 20
    groups = np.arange(n_groups).repeat(sizes)
    usual, n = random.integers(3, size=n_groups)[groups], len(groups)
    gold = np.where(random.random(n) < 0.5, usual, random.integers(3, size=n))
    columns = [groups, gold]
    for _ in range(2):
        right = random.random(n) < random.beta(4 * truth, 4 * (1 - truth), n_groups)[groups]
        columns.append(np.where(right, gold, (gold + random.integers(1, 3, n)) % 3))
    return columns


def covered(groups: np.ndarray, gold: np.ndarray, given: np.ndarray, truth: float) -> list[bool]:
    """Return whether each interval contains `truth`: accuracy by row, accuracy, F1 and recall."""
    result = evaluate(gold, given, NAMES, resamples=RESAMPLES, groups=groups)
    intervals = [wilson(int((gold == given).sum()), len(gold), 0.95), result.intervals["accuracy"]]
    intervals += [result.intervals["macro_f1"], result.per_class[0].intervals["recall"]]
    return [low <= truth <= high for low, high in intervals]


def alarms(groups: np.ndarray, gold: np.ndarray, a: np.ndarray, b: np.ndarray) -> list[bool]:
    """Tell if the test by row, and the test by group, call two systems different."""
    systems = [System("a", gold.tolist(), a.tolist(), groups=groups.tolist())]
    systems += [System("b", gold.tolist(), b.tolist())]
    (pair,) = compare(systems, resamples=RESAMPLES).pairs
    return [mcnemar(pair.only_a_right, pair.only_b_right).exact_p < 0.05, pair.significant]


if __name__ == "__main__":
    print("| design | accuracy by row | accuracy | macro F1 | recall | alarms by row | alarms |")
    for design in DESIGNS:
        random, results = np.random.default_rng(0), []
        for _ in range(int(sys.argv[1]) if sys.argv[1:] else 1000):
            groups, gold, a, b = test_set(*design, random)
            results.append(covered(groups, gold, a, design[2]) + alarms(groups, gold, a, b))
        cells = " | ".join(f"{share:.1%}" for share in np.mean(results, axis=0))
        print(f"| {design} | {cells} |", flush=True)
