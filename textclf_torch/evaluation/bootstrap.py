"""Bootstrap confidence intervals, computed from the test rows' outcome vectors (see outcomes.py).

Most scores get a percentile interval. For a macro average, we correct three faults of that method:

- Bias. A rare label's score is a ratio of small counts, so it is biased, and its resampled scores
  are biased twice over. Averaging over many labels shrinks the spread but not the bias.
- Missing variance. A label whose few rows are all right, or all wrong, has the same score in every
  resample, although new rows would change that score. So the bootstrap's variance is too low.
- Absent labels. A small test set has no rows of the rarest labels, which tend to score worst.
"""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
from scipy import sparse

from textclf_torch.evaluation.intervals import Bootstrap, Interval, wilson
from textclf_torch.evaluation.outcomes import OutcomeCounts, as_counts
from textclf_torch.evaluation.scores import ConfusionCounts, f_score, overall_scores, ratio

# Resamples are processed in chunks whose arrays hold about this many numbers.
_CHUNK_NUMBERS = 2**18


def bootstrap_totals(counted: OutcomeCounts, bootstrap: Bootstrap) -> Iterator[np.ndarray]:
    """Yield the summed outcomes of each resample, in chunks of shape (resamples, columns)."""
    table, sizes = counted.table()
    by_column = table.T.tocsr().astype(np.float64)
    if table.nnz > 0.1 * table.shape[0] * table.shape[1]:
        by_column = by_column.toarray()
    random = np.random.default_rng(bootstrap.seed)
    for chunk in draw_chunks(bootstrap.resamples, table):
        draws = draw_counts(sizes, len(chunk), random)
        yield (by_column @ np.ascontiguousarray(draws.T, dtype=np.float64)).T


def resampled_scores(
    counted: OutcomeCounts, bootstrap: Bootstrap, beta: float = 1.0
) -> dict[str, np.ndarray]:
    """Return each overall score in every resample, shape (resamples,), or {} with no resamples."""
    chunks = [
        overall_scores(as_counts(totals), beta) for totals in bootstrap_totals(counted, bootstrap)
    ]
    if not chunks:
        return {}
    return {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}


def percentile_interval(values: np.ndarray, confidence: float) -> Interval:
    tail = (1 - confidence) / 2
    return Interval(*np.quantile(values, [tail, 1 - tail]).tolist())


def interval_over_rows(
    key: str,
    value: float,
    resampled: np.ndarray,
    counts: ConfusionCounts,
    confidence: float,
    beta: float = 1.0,
) -> Interval:
    """Return the bootstrap interval of the score named `key`, if the test rows are independent.

    `value` is the observed score, `resampled` holds its value in each resample, and `counts` are
    the confusion counts of the test set.
    """
    if key.startswith("macro_"):
        over_all_labels = value * seen_label_share(counts)
        missing = missing_variance(key, counts, beta)
        return macro_interval(value, over_all_labels, resampled, missing, confidence)
    if value in (0, 1):
        # Every resample has this score too, so percentiles would give an interval of no width.
        trials = {"micro_precision": counts.predicted, "micro_recall": counts.support}.get(key)
        n = float(np.mean(counts.rows if trials is None else trials.sum(axis=-1)))
        return Interval(*map(float, wilson(value * n, n, confidence)))
    return percentile_interval(resampled, confidence)


def label_f_intervals(
    counts: ConfusionCounts, beta: float, bootstrap: Bootstrap
) -> list[dict[str, Interval]]:
    """Return each label's bootstrap intervals of F1 and F-beta, for independent test rows.

    Each label's 2 x 2 confusion table is resampled separately, and equal tables only once.
    """
    if not bootstrap.resamples:
        return [{} for _ in counts.hits]
    random = np.random.default_rng([bootstrap.seed, 2])
    errors = counts.predicted - counts.hits, counts.support - counts.hits
    tables, which = np.unique(np.c_[counts.hits, *errors], axis=0, return_inverse=True)
    intervals = []
    for table in tables:
        if table[0] in (0, table.sum()):
            # The label has no hits or no errors, so every resample would give the same score.
            share = wilson(int(table[0]), int(table.sum()), bootstrap.confidence)
            f1, fbeta = (
                f_interval_from_hits(share, table[1], table[2], weight) for weight in (1.0, beta)
            )
            intervals.append({"f1": f1, "fbeta": fbeta})
            continue
        shares = np.append(table, counts.rows - table.sum()) / counts.rows
        hits, extra, missed, _ = random.multinomial(counts.rows, shares, bootstrap.resamples).T
        scores = (f_score(hits, hits + extra, hits + missed, weight) for weight in (1.0, beta))
        f1, fbeta = (percentile_interval(values, bootstrap.confidence) for values in scores)
        intervals.append({"f1": f1, "fbeta": fbeta})
    return [intervals[index] for index in which.ravel()]


def f_interval_from_hits(share: Interval, extra: int, missed: int, beta: float) -> Interval:
    """Convert `share`, an interval of the Jaccard index J = TP / (TP + FP + FN), to one of F-beta.

    F-beta is (1 + b^2) J / ((1 + b^2) J + w (1 - J)), where w is the mean cost of an error. Each of
    the `extra` false positives costs 1, and each of the `missed` false negatives costs b^2. If the
    label has no errors, w is the higher of the two costs.
    """
    cost = (extra + beta**2 * missed) / (extra + missed) if extra + missed else max(1.0, beta**2)
    hits = (1 + beta**2) * np.array(share)
    return Interval(*ratio(hits, hits + cost * (1 - np.array(share))).tolist())


def draw_chunks(n_draws: int, table: sparse.csr_array) -> list[np.ndarray]:
    """Split range(n_draws) into chunks. A larger `table` gets smaller chunks, to bound memory."""
    size = max(16, _CHUNK_NUMBERS // max(table.shape))
    return [np.arange(start, min(start + size, n_draws)) for start in range(0, n_draws, size)]


def draw_counts(sizes: np.ndarray, n_draws: int, random: np.random.Generator) -> np.ndarray:
    """Return how many rows of each distinct outcome each resample has, shape (n_draws, outcomes).

    `sizes` holds the number of test rows with each outcome.
    """
    n_rows = int(sizes.sum())
    if n_rows > 10 * len(sizes) or len(sizes) < 200:
        return random.multinomial(n_rows, sizes / n_rows, n_draws)
    # Drawing row indices gives the same distribution, and an index costs about a tenth as much as
    # the binomial draw that `multinomial` makes for each outcome. Blocks of 16 fit the CPU's cache.
    outcome_of_row = np.repeat(np.arange(len(sizes)), sizes)
    counts = np.empty((n_draws, len(sizes)), np.int64)
    for block in np.split(counts, range(16, n_draws, 16)):
        picks = outcome_of_row.take(random.integers(n_rows, size=(len(block), n_rows)))
        picks += np.arange(0, block.size, len(sizes))[:, None]
        block[:] = np.bincount(picks.ravel(), minlength=block.size).reshape(block.shape)
    return counts


def independent_counts(
    units: sparse.csr_array, n_labels: int = 0, repeats: np.ndarray | None = None
) -> ConfusionCounts:
    """Return confusion counts, with each label's counts scaled to its effective sample size.

    Rows of one group are correlated, so 30 true positives that all lie in one group count as 1. The
    counts of ungrouped rows stay as they are. Row i of `units` is the outcome vector of a test row,
    or the sum of a group's vectors, and occurs `repeats[i]` times. Labels with zero counts are
    appended up to `n_labels`.
    """
    repeats = np.ones(units.shape[0]) if repeats is None else repeats
    trials = units[:, 3::3] + units[:, 4::3] - units[:, 2::3]
    scale = ratio(repeats @ trials, repeats @ (trials * trials))
    counts = as_counts(repeats @ units)
    padding = 0, max(n_labels - len(scale), 0)
    return counts._replace(
        hits=np.pad(counts.hits * scale, padding),
        predicted=np.pad(counts.predicted * scale, padding),
        support=np.pad(counts.support * scale, padding),
    )


def seen_label_share(counts: ConfusionCounts) -> float:
    """Estimate the fraction of the population's distinct labels that occur in the test set.

    We estimate the number of absent labels as the number that occur in exactly one row (the
    jackknife estimate), and never assume more labels than the model knows. So a test set that
    deliberately covers only some classes, with many rows of each, gets a share of 1. If `counts`
    has a leading axis for seeds, the result is the mean over them.
    """
    trials = counts.predicted + counts.support - counts.hits
    seen, once = np.count_nonzero(trials, axis=-1), np.isclose(trials, 1).sum(axis=-1)
    return float(ratio(seen, np.minimum(seen + once, trials.shape[-1])).mean())


def missing_variance(key: str, counts: ConfusionCounts, beta: float = 1.0) -> float:
    """Return how much the bootstrap underestimates the variance of the macro score `key`.

    If `counts` has a leading axis for seeds, the result is the mean over them.
    """
    return float(_missing_by_label(key, counts, beta).sum(axis=-1).mean())


def missing_variance_of_difference(key: str, a: ConfusionCounts, b: ConfusionCounts) -> float:
    """Return how much the bootstrap underestimates the variance of a difference in macro scores.

    Only the labels on which the two systems' counts differ contribute. We also add 1 / rows^2, as
    if the systems disagreed on one more row, because the test set may show very few disagreements.
    Agresti and Min's interval makes a similar adjustment.
    """
    differ = (a.hits != b.hits) | (a.predicted != b.predicted)
    larger = np.maximum(_missing_by_label(key, a), _missing_by_label(key, b))
    return float((larger * differ).sum(axis=-1).mean() + 1 / np.mean(a.rows) ** 2)


def macro_interval(
    value: float,
    over_all_labels: float,
    resampled: np.ndarray,
    missing: float,
    confidence: float,
    floor: float = 0.0,
) -> Interval:
    """Return the interval of a macro average, or of the difference between two macro averages.

    There are three point estimates: the observed `value`, that value minus its bootstrap bias, and
    `over_all_labels`, in which labels absent from the test set score 0. The interval runs from the
    lowest estimate minus a margin to the highest plus a margin. Each margin is the distance from
    the mean of `resampled` to its lower or upper percentile, widened for the `missing` variance.
    """
    tail, mean = (1 - confidence) / 2, resampled.mean()
    spread = np.quantile(resampled, [tail, 1 - tail]) - mean
    down, up = np.sqrt(spread**2 + missing * NormalDist().inv_cdf(tail) ** 2)
    low, _, high = sorted([value, 2 * value - mean, over_all_labels])
    return Interval(float(max(low - down, floor)), float(min(high + up, 1.0)))


def _missing_by_label(key: str, counts: ConfusionCounts, beta: float = 1.0) -> np.ndarray:
    """Return each label's contribution to the variance that a bootstrap misses in a macro score.

    It is the posterior variance of the label's score under Jeffreys' prior, minus the binomial
    variance that resampling already shows, divided by the squared number of labels.
    """
    hits, covered = counts.hits, counts.predicted + counts.support > 0
    denominators = {"macro_precision": counts.predicted, "macro_recall": counts.support}
    trials = denominators.get(key, counts.predicted + counts.support - hits).astype(np.float64)
    seen, smoothed = ratio(hits, trials), (hits + 0.5) / (trials + 1)
    extra = smoothed * (1 - smoothed) / (trials + 2) - ratio(seen * (1 - seen), trials)
    if key not in denominators:
        # `extra` is a variance of the share of hits. The delta method turns it into one of F-beta,
        # by the squared slope of the formula in `f_interval_from_hits`. Half a false positive and
        # half a false negative are added, so that the mean cost of an error is always defined.
        weight = beta**2 if key == "macro_fbeta" else 1.0
        wrong, missed = counts.predicted - hits + 0.5, counts.support - hits + 0.5
        cost = (wrong + weight * missed) / (wrong + missed)
        extra *= ((1 + weight) * cost / ((1 + weight) * smoothed + cost * (1 - smoothed)) ** 2) ** 2
    return ratio(extra.clip(0) * covered, covered.sum(axis=-1, keepdims=True) ** 2)
