"""The test scores of special kinds of label, such as votes and levels, each with an interval."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from textclf_torch._core.labels import label_key
from textclf_torch._core.levels import split_path
from textclf_torch.evaluation.bootstrap import draw_counts, percentile_interval
from textclf_torch.evaluation.intervals import Bootstrap
from textclf_torch.evaluation.ordinal import ORDINAL_METRICS, ordinal_scores, step_table
from textclf_torch.evaluation.results import Evaluation, LevelScores
from textclf_torch.evaluation.scores import ratio
from textclf_torch.evaluation.units import Units

# A function from sums of shape (..., columns) to a score of shape (...).
_Score = Callable[[np.ndarray], np.ndarray]
_SMALLEST_PROBABILITY = 1e-15
_CHUNK_NUMBERS = 2**18


def with_vote_scores(
    evaluation: Evaluation, shares: np.ndarray, probabilities: np.ndarray, units: Units
) -> Evaluation:
    """Add "vote_log_loss", the mean cross-entropy of the probabilities with each row's `shares`."""
    losses = -(shares * np.log(probabilities.clip(_SMALLEST_PROBABILITY))).sum(1)
    table = np.column_stack([np.ones(len(losses)), losses])
    return _with_scores(evaluation, table, {"vote_log_loss": _mean_of(1)}, units)


def with_ordinal_scores(
    evaluation: Evaluation, gold: np.ndarray, predicted: np.ndarray, n_ranks: int, units: Units
) -> Evaluation:
    """Add the mean absolute error and the quadratic kappa of the answered rows' ranks."""

    def score_named(key: str) -> _Score:
        return lambda sums: ordinal_scores(sums)[key]

    scores = {key: score_named(key) for key in ORDINAL_METRICS}
    return _with_scores(evaluation, step_table(gold, predicted, n_ranks), scores, units)


def with_level_scores(
    evaluation: Evaluation,
    gold: Sequence[str],
    answers: Sequence[str | None],
    levels: Sequence[str],
    separator: str,
    units: Units,
) -> Evaluation:
    """Score each of the `levels`. An answer is a whole path, a parent, or None.

    A true path that ends above a level needs only to be matched to its end.
    """

    @cache
    def keys(path: str | None) -> list[str]:
        return list(map(label_key, split_path(path, separator))) if path else []

    paths = set(evaluation.names)
    scores = {}
    for depth, name in enumerate(levels, start=1):
        pairs = zip(gold, answers, strict=True)
        right = np.array([keys(true)[:depth] == keys(given)[:depth] for true, given in pairs])
        answered = [given in paths or len(keys(given)) >= depth for given in answers]
        hits = units.sum(right.astype(np.int64))
        interval = units.proportion_interval(hits, units.sizes, evaluation.bootstrap.confidence)
        scores[name] = LevelScores(float(right.mean()), interval, float(np.mean(answered)))
    return replace(evaluation, levels=scores)


def _mean_of(column: int) -> _Score:
    """Return the score that is a column's mean, in a table whose first column counts the rows."""
    return lambda sums: ratio(sums[..., column], sums[..., 0])


def _with_scores(
    evaluation: Evaluation, table: np.ndarray, scores: Mapping[str, _Score], units: Units
) -> Evaluation:
    """Add `scores` of the sums of `table`, which has a row for each test row.

    A resample then needs only the sums of each distinct unit, and how often it draws that unit.
    """
    values = {key: float(score(table.sum(0))) for key, score in scores.items()}
    intervals = {}
    if evaluation.bootstrap.resamples:
        sums = _resampled_sums(units.sum(table), evaluation.bootstrap)
        level = units.percentile_level(evaluation.bootstrap.confidence)
        intervals = {key: percentile_interval(score(sums), level) for key, score in scores.items()}
    return replace(
        evaluation, scores=evaluation.scores | values, intervals=evaluation.intervals | intervals
    )


def _resampled_sums(by_unit: np.ndarray, bootstrap: Bootstrap) -> np.ndarray:
    distinct, sizes = np.unique(by_unit, axis=0, return_counts=True)
    random = np.random.default_rng([bootstrap.seed, 3])
    step = max(16, _CHUNK_NUMBERS // len(sizes))
    chunks = (min(step, bootstrap.resamples - done) for done in range(0, bootstrap.resamples, step))
    return np.concatenate([draw_counts(sizes, size, random) @ distinct for size in chunks])
