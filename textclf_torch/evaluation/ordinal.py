"""The scores of ordered labels, under which a near miss is better than a far one.

A label's rank is its position in the order. Both scores are functions of a few sums over the rows,
so they can be weighted, resampled and permuted like the other scores.
"""

import numpy as np

from textclf_torch.evaluation.scores import ratio

ORDINAL_METRICS = "mean_absolute_error", "quadratic_kappa"


def step_table(gold: np.ndarray, predicted: np.ndarray, n_ranks: int) -> np.ndarray:
    """Return the terms that `ordinal_scores` sums, shape (rows, 6), from the rows' ranks.

    A row counts only if both ranks are valid. That leaves out abstentions and unknown labels.
    """
    counted = (gold >= 0) & (gold < n_ranks) & (predicted >= 0) & (predicted < n_ranks)
    steps = np.abs(gold - predicted)
    columns = [np.ones_like(steps), steps, steps**2, gold, predicted, gold**2 + predicted**2]
    return np.column_stack(columns) * counted[:, None]


def ordinal_scores(sums: np.ndarray) -> dict[str, np.ndarray]:
    """Return the mean absolute error in steps, and Cohen's kappa with quadratic weights.

    Kappa is 1 minus the squared error, divided by what that would be if the predictions were
    shuffled among the rows. The last axis of `sums` has the column sums of a `step_table`.
    """
    rows, steps, squared_steps, gold, predicted, squares = np.moveaxis(sums.astype(float), -1, 0)
    by_chance = squares - 2 * ratio(gold * predicted, rows)
    return {
        "mean_absolute_error": ratio(steps, rows),
        "quadratic_kappa": ratio(by_chance - squared_steps, by_chance),
    }


def quick_ordinal_scores(
    gold: np.ndarray, predicted: np.ndarray, n_ranks: int, weights: np.ndarray | None
) -> dict[str, float]:
    """Return both scores without intervals. A row of weight 2 counts as two rows."""
    weights = np.ones(len(gold)) if weights is None else weights
    scores = ordinal_scores(weights @ step_table(gold, predicted, n_ranks))
    return {key: float(value) for key, value in scores.items()}
