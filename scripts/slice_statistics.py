"""Simulate how often slices are flagged and the gate fails, for docs/methods/statistics.md.

    python scripts/slice_statistics.py [TEST_SETS]

A test set has 1,000 rows, 5 labels, and two columns with 10 and 4 values of uneven sizes. A system
knows 80% of the answers, or `share` of them in a weak part, and guesses the rest. With groups, 60
authors each have a skill of their own, and the first column follows the author.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.evaluation import System, compare, evaluate

KINDS = ("rows", "multilabel", "groups")
_ROWS, _LABELS, _AUTHORS = 1_000, 5, 60


class Rows(NamedTuple):
    gold: Any
    columns: dict[str, np.ndarray]
    groups: Any


def draw_rows(random: np.random.Generator, kind: str) -> Rows:
    def uneven(n_values: int, size: int) -> np.ndarray:
        shares = 1 / np.arange(1, n_values + 1)
        return random.choice(n_values, size, p=shares / shares.sum())

    gold, authors = uneven(_LABELS, _ROWS), random.integers(_AUTHORS, size=_ROWS)
    if kind == "multilabel":
        gold = random.random((_ROWS, _LABELS)) < 0.3
    region = uneven(10, _AUTHORS)[authors] if kind == "groups" else uneven(10, _ROWS)
    columns = {"region": region, "channel": uneven(4, _ROWS)}
    return Rows(gold, columns, authors if kind == "groups" else None)


def predict(random: np.random.Generator, rows: Rows, share: Any) -> Any:
    known = np.broadcast_to(share, _ROWS)
    if rows.groups is not None:
        known = known + random.uniform(-0.2, 0.2, _AUTHORS)[rows.groups]
    knows, guesses = random.random(_ROWS) < known, random.permutation(rows.gold)
    return np.where(knows[:, None] if rows.gold.ndim == 2 else knows, rows.gold, guesses)


def flagged(seed: int, kind: str, share: float = 0.8) -> list[tuple[str, str]]:
    """Return the flagged slices, if the system knows `share` of region 1, about 170 rows."""
    rows = draw_rows(random := np.random.default_rng(seed), kind)
    predicted = predict(random, rows, np.where(rows.columns["region"] == 1, share, 0.8))
    options: dict[str, Any] = {"groups": rows.groups, "slices": rows.columns, "resamples": 0}
    result = evaluate(rows.gold, predicted, list("abcde"), **options)
    return [(part.column, part.value) for part in result.weak_slices]


def regressions(seed: int, kind: str, part: str = "slice", share: float = 0.8) -> list[str]:
    """Return where the gate fails, if the second system knows `share` of region 1 or label 3."""
    rows = draw_rows(random := np.random.default_rng(seed), kind)
    weak = rows.gold[:, 3] if kind == "multilabel" else rows.gold == 3
    weak = weak if part == "label" else rows.columns["region"] == 1
    systems = [
        System(
            name, rows.gold, predict(random, rows, known), None, rows.groups, slices=rows.columns
        )
        for name, known in (("old", 0.8), ("new", np.where(weak, share, 0.8)))
    ]
    gate = compare(systems, fail_if_worse=True, resamples=20).gate
    return [loss.place for loss in gate.regressions] if gate else []


def main(n_sets: int) -> None:
    print(
        "| rows | false flag | weak slice flagged | false failure | slice caught | label caught |"
    )
    print("| --- " * 6 + "|")
    for kind in KINDS:
        results = [
            (
                bool(flagged(seed, kind)),
                ("region", "1") in flagged(seed, kind, 0.5),
                bool(regressions(seed, kind)),
                bool(regressions(seed, kind, "slice", 0.5)),
                bool(regressions(seed, kind, "label", 0.5)),
            )
            for seed in range(n_sets)
        ]
        cells = (f"{share:.1%}" for share in np.mean(results, axis=0))
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 400)
