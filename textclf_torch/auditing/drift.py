"""Test for drift: can a classifier tell new texts from the training texts, and by which terms?"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.special import chdtri, ndtr, xlogy

from textclf_torch.auditing.cross_validator import LOOSE_TOLERANCE, CrossValidator, Estimate
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.evaluation.units import Units
from textclf_torch.features.base import Inputs
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.featurizing import prepare
from textclf_torch.training.rows import LabelledRows

# The test needs MIN_TEXTS training texts and as many new ones, and uses at most _MAX_TEXTS of each.
MIN_TEXTS = 20
_MAX_TEXTS = 20_000
# At most _TERMS terms are listed in each direction, and each must occur in _MIN_TERM_TEXTS texts.
_TERMS = 15
_MIN_TERM_TEXTS = 5


@dataclass(frozen=True)
class ShiftedTerm:
    """A term, and the shares of the training texts and of the input texts that contain it."""

    term: str
    train: float
    input: float


@dataclass(frozen=True)
class Drift:
    """The result of the test for drift between the training texts and the new `input` texts.

    `auc` says how well a classifier tells the two apart, and is 0.5 with no drift. If the drift is
    significant, `commoner` and `rarer` list the terms that are more, and less, common in new texts.
    """

    significant: bool
    p_value: float
    auc: Estimate
    train_texts: int
    input_texts: int
    commoner: list[ShiftedTerm]
    rarer: list[ShiftedTerm]


def detect_drift(
    texts: list[str],
    is_new: np.ndarray,
    units: Sequence[Units],
    alpha: float = 0.05,
    confidence: float = 0.95,
    seed: int = 0,
) -> Drift | None:
    """Test whether the texts marked `is_new` differ from the others, or return None if too few.

    A logistic model learns to predict `is_new`, and a Mann-Whitney test checks its out-of-fold
    scores. The test needs independent texts, so each grouping in `units` thins the texts in turn.
    For example, we keep one random text of each set of copies, and then one of each author.
    """
    order = np.random.default_rng(seed).permutation(len(texts))
    for grouping in units:
        order = grouping.first_of_each(order)
    sides = [order[is_new[order] == side][:_MAX_TEXTS] for side in (False, True)]
    if min(map(len, sides)) < MIN_TEXTS:
        return None
    kept = np.concatenate(sides)
    # Use the default features, since the user's limits could drop the very terms that are new.
    settings = TextSettings(
        C=1.0, class_weight="balanced", tolerance=LOOSE_TOLERANCE, seed=seed, device="cpu"
    )
    inputs = prepare(settings, Inputs([texts[row] for row in kept.tolist()]))
    rows = LabelledRows.of(inputs, is_new[kept].astype(int))
    validator = CrossValidator(settings, seed=seed)
    wins = pairs = variance = 0.0
    for _, _, held, model in validator.folds(rows, validator.splits(rows), "the test of drift"):
        scores = model.scores(held.inputs)[:, 0]
        old, new = np.sort(scores[held.targets == 0]), scores[held.targets == 1]
        # Count the pairs in which the new text outscores the old one. A tie counts half.
        below, up_to = np.searchsorted(old, new, "left"), np.searchsorted(old, new, "right")
        wins += (below.sum() + up_to.sum()) / 2
        pairs += len(old) * len(new)
        variance += len(old) * len(new) * (len(held) + 1) / 12
    auc = float(wins / pairs)
    # Two texts in different folds each influence the other's score, which doubles the variance.
    error = (2 * variance) ** 0.5 / pairs
    p_value = float(ndtr((0.5 - auc) / error))
    half = NormalDist().inv_cdf((1 + confidence) / 2) * error
    significant = p_value < alpha
    commoner: list[ShiftedTerm] = []
    rarer: list[ShiftedTerm] = []
    if significant:
        commoner, rarer = _shifted_terms(inputs.prepared["ngrams"], len(sides[0]), alpha)
    return Drift(
        significant=significant,
        p_value=p_value,
        auc=Estimate(auc, Interval(max(auc - half, 0.0), min(auc + half, 1.0))),
        train_texts=len(sides[0]),
        input_texts=len(sides[1]),
        commoner=commoner,
        rarer=rarer,
    )


def _shifted_terms(
    counts: Counts, n_old: int, alpha: float
) -> tuple[list[ShiftedTerm], list[ShiftedTerm]]:
    """Return the terms that are significantly commoner in the new texts, and those rarer.

    The first `n_old` rows of `counts` are the training texts. Each term gets a G-test, with
    Bonferroni's correction for the number of terms.
    """
    sizes = np.array([[n_old], [len(counts) - n_old]])
    frequencies = np.stack([counts[side].document_frequencies() for side in np.s_[:n_old, n_old:]])
    terms = np.flatnonzero(frequencies.sum(0) >= _MIN_TERM_TEXTS)
    frequencies = frequencies[:, terms]

    def log_likelihood(hits: np.ndarray, total: np.ndarray) -> np.ndarray:
        return xlogy(hits, hits / total) + xlogy(total - hits, 1 - hits / total)

    g = 2 * (
        log_likelihood(frequencies, sizes).sum(0) - log_likelihood(frequencies.sum(0), sizes.sum())
    )
    old, new = frequencies / sizes
    order = np.argsort(-g, kind="stable")
    order = order[g[order] > chdtri(1, alpha / max(len(terms), 1))]

    def best(wanted: np.ndarray) -> list[ShiftedTerm]:
        some = order[wanted[order]][:_TERMS]
        names = counts.terms.names(terms[some].astype(np.int64)).tolist()
        return list(map(ShiftedTerm, names, old[some].tolist(), new[some].tolist()))

    return best(new > old), best(new < old)
