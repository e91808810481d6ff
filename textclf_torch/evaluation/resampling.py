"""The bootstrap and the paired permutation test, both over distinct outcomes."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from textclf_torch.evaluation import macro
from textclf_torch.evaluation.intervals import Bootstrap, Interval, wilson
from textclf_torch.evaluation.outcomes import OutcomeCounts, as_counts, differing_rows
from textclf_torch.evaluation.scores import ConfusionCounts, f_score, overall_scores, ratio

_CHUNK_NUMBERS = 2**18
_ROUNDING = 1e-12


def bootstrap_totals(counted: OutcomeCounts, bootstrap: Bootstrap) -> Iterator[np.ndarray]:
    """Yield the summed outcomes of the resamples, a chunk (n_resamples, width) at a time."""
    table, sizes = counted.table()
    by_column = table.T.tocsr().astype(np.float64)
    if table.nnz > 0.1 * table.shape[0] * table.shape[1]:
        by_column = by_column.toarray()
    random = np.random.default_rng(bootstrap.seed)
    for chunk in _chunks(bootstrap.resamples, table):
        draws = _multinomial(sizes, len(chunk), random)
        yield (by_column @ np.ascontiguousarray(draws.T, dtype=np.float64)).T


def percentile_interval(values: np.ndarray, confidence: float) -> Interval:
    tail = (1 - confidence) / 2
    return Interval(*np.quantile(values, [tail, 1 - tail]).tolist())


def interval(
    key: str,
    value: float,
    resampled: np.ndarray,
    counts: ConfusionCounts,
    confidence: float,
    beta: float = 1.0,
) -> Interval:
    """Return the interval of the overall score named `key`, whose test rows gave `counts`."""
    if key.startswith("macro_"):
        share, missing = macro.seen_share(counts), macro.missing_variance(key, counts, beta)
        return macro.interval(value, value * share, resampled, missing, confidence)
    if value in (0, 1):
        # Every resample has this score too, so percentiles would give an interval of no width.
        trials = {"micro_precision": counts.predicted, "micro_recall": counts.support}.get(key)
        n = float(np.mean(counts.rows if trials is None else trials.sum(axis=-1)))
        return Interval(*map(float, wilson(value * n, n, confidence)))
    return percentile_interval(resampled, confidence)


def label_f_intervals(
    counts: ConfusionCounts, beta: float, bootstrap: Bootstrap
) -> list[dict[str, Interval]]:
    """Return each label's intervals of F1 and F-beta, by resampling its 2 x 2 table alone."""
    if not bootstrap.resamples:
        return [{} for _ in counts.hits]
    random = np.random.default_rng([bootstrap.seed, 2])
    errors = counts.predicted - counts.hits, counts.support - counts.hits
    tables, which = np.unique(np.c_[counts.hits, *errors], axis=0, return_inverse=True)
    intervals = []
    for table in tables:
        if table[0] in (0, table.sum()):
            # All resamples agree, so the intervals come from the share of hits in the table.
            share = wilson(int(table[0]), int(table.sum()), bootstrap.confidence)
            f1, fbeta = (
                f_interval_from_hits(share, table[1], table[2], weight) for weight in (1.0, beta)
            )
            intervals.append({"f1": f1, "fbeta": fbeta})
            continue
        shares = np.append(table, counts.rows - table.sum()) / counts.rows
        hits, extra, missed, _ = random.multinomial(counts.rows, shares, bootstrap.resamples).T
        scores = (f_score(hits, hits + extra, hits + missed, weight) for weight in (1.0, beta))
        f1, fbeta = (percentile_interval(one, bootstrap.confidence) for one in scores)
        intervals.append({"f1": f1, "fbeta": fbeta})
    return [intervals[index] for index in which.ravel()]


def f_interval_from_hits(share: Interval, extra: int, missed: int, beta: float) -> Interval:
    """Turn the interval of J, the share of hits among a label's hits and errors, into F-beta's.

    F-beta is (1 + b^2) J / ((1 + b^2) J + w (1 - J)), where w is the mean cost of an error: 1 for
    an `extra` prediction and b^2 for a `missed` row. If no error was seen, the higher cost is used.
    """
    cost = (extra + beta**2 * missed) / (extra + missed) if extra + missed else max(1.0, beta**2)
    hits = (1 + beta**2) * np.array(share)
    return Interval(*ratio(hits, hits + cost * (1 - np.array(share))).tolist())


def bootstrap_p(observed: float, differences: np.ndarray, n_differing: int) -> float:
    """Return twice the share of resampled differences that are zero or have the opposite sign.

    The floor is 2 / 2^n_differing, the smallest p-value that an exact paired test can give.
    """
    against = int(np.count_nonzero(np.sign(observed) * differences <= _ROUNDING))
    return min(1.0, max(2 * (against + 1) / (len(differences) + 1), 2.0 ** (1 - n_differing)))


def permutation_p(
    a: sparse.csr_array, b: sparse.csr_array, metric: str, draws: Bootstrap, n_runs: int = 1
) -> float:
    """Return the share of row swaps between `a` and `b` whose gap is at least the observed gap.

    With d differing rows and 2^d <= resamples, every swap is tried. Otherwise `resamples` swaps are
    drawn, and the observed data counts as one more. A row is an outcome or the sum of a group's. It
    may hold `n_runs` of those side by side, and the runs' scores are then averaged.
    """
    return _permutation_p(a, b, metric, draws, n_runs, np.abs, draws.resamples)


def permutation_p_of_loss(
    before: sparse.csr_array, after: sparse.csr_array, metric: str, draws: Bootstrap
) -> float:
    """Return the one-sided `permutation_p` of a fall in the score from `before` to `after`.

    A large p-value needs few draws, so drawing stops once 200 swaps have lost as much.
    """
    return _permutation_p(before, after, metric, draws, 1, np.positive, 200)


def _permutation_p(
    a: sparse.csr_array,
    b: sparse.csr_array,
    metric: str,
    draws: Bootstrap,
    n_runs: int,
    size_of: np.ufunc,
    enough: int,
) -> float:
    if not len(differing := differing_rows(a, b)):
        return 1.0
    totals, exact = (a.sum(axis=0), b.sum(axis=0)), 2 ** len(differing) <= draws.resamples
    table, sizes = sparse.hstack([a, b], format="csr")[differing], np.ones_like(differing)
    if not exact:
        table, sizes = OutcomeCounts(draws.seed).add(table, sizes).table()
    change = (table[:, a.shape[1] :] - table[:, : a.shape[1]]).astype(np.float64)

    def distance(moved: np.ndarray) -> np.ndarray:
        one, other = (mean_scores(t, n_runs) for t in (totals[0] + moved, totals[1] - moved))
        return size_of(one[metric] - other[metric])

    observed, extreme = distance(np.zeros(a.shape[1])) - _ROUNDING, 0
    random, repeated = np.random.default_rng([draws.seed, 3]), sizes > 1
    for chunk in _chunks(2 ** len(sizes) if exact else draws.resamples, change):
        if exact:
            swaps = chunk[:, None] >> np.arange(len(sizes)) & 1
        else:
            # How many of each outcome's rows are swapped. A coin is faster than a binomial draw.
            swaps = random.integers(2, size=(len(chunk), len(sizes)), dtype=bool).astype(float)
            swaps[:, repeated] = random.binomial(sizes[repeated], 0.5, (len(chunk), repeated.sum()))
        extreme += int(np.count_nonzero(distance(swaps @ change) >= observed))
        if extreme >= enough and not exact:
            return (extreme + 1) / (int(chunk[-1]) + 2)
    return extreme / 2 ** len(sizes) if exact else (extreme + 1) / (draws.resamples + 1)


def mean_scores(totals: np.ndarray, n_runs: int) -> dict[str, np.ndarray]:
    """Return the mean scores of runs whose summed outcomes stand side by side in the last axis."""
    scores = overall_scores(as_counts(totals.reshape(*totals.shape[:-1], n_runs, -1)))
    return {key: values.mean(-1) for key, values in scores.items()}


def _chunks(n_draws: int, table: sparse.csr_array) -> list[np.ndarray]:
    size = max(16, _CHUNK_NUMBERS // max(table.shape))
    return [np.arange(start, min(start + size, n_draws)) for start in range(0, n_draws, size)]


def _multinomial(sizes: np.ndarray, n_draws: int, random: np.random.Generator) -> np.ndarray:
    """Return how many rows of each outcome a resample takes, shape (n_draws, len(sizes))."""
    n_rows = int(sizes.sum())
    if n_rows > 10 * len(sizes) or len(sizes) < 200:
        return random.multinomial(n_rows, sizes / n_rows, n_draws)
    # Picking rows has the same distribution, and a pick costs about a tenth of a binomial draw.
    outcome_of_row = np.repeat(np.arange(len(sizes)), sizes)
    blocks = (min(16, n_draws - start) for start in range(0, n_draws, 16))  # These fit the cache.
    picks = (outcome_of_row.take(random.integers(n_rows, size=(n, n_rows))) for n in blocks)
    return np.array([np.bincount(row, minlength=len(sizes)) for block in picks for row in block])
