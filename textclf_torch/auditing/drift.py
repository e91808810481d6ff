"""Drift: whether a classifier can tell new texts from the training texts, and by which terms."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.special import chdtri, ndtr, xlogy

from textclf_torch.auditing.cross_validator import LOOSE_TOLERANCE, CrossValidator, Estimate
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.features.base import Inputs
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.featurizing import prepare
from textclf_torch.training.rows import LabelledRows

MIN_TEXTS = 20
_MAX_TEXTS, _TERMS, _MIN_TERM_TEXTS = 20_000, 15, 5


@dataclass(frozen=True)
class ShiftedTerm:
    """A term, and the shares of the training texts and of the input texts that contain it."""

    term: str
    train: float
    input: float


@dataclass(frozen=True)
class Drift:
    """`auc` says how well a model tells new texts from training texts. It is 0.5 with no drift."""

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
    groups: np.ndarray,
    alpha: float = 0.05,
    confidence: float = 0.95,
    seed: int = 0,
    sources: np.ndarray | None = None,
) -> Drift | None:
    """Test whether the texts marked `is_new` differ from the rest. None if a side has too few.

    One text is drawn at random from each group of copies, so that repeats neither cause drift nor
    hide it. The same goes for `sources`, such as authors, whose texts are not independent. The test
    is a Mann-Whitney test on out-of-fold scores.
    """
    order = np.random.default_rng(seed).permutation(len(texts))
    for units in [groups] if sources is None else [groups, sources]:
        order = order[np.sort(np.unique(units[order], return_index=True)[1])]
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
        wins += sum(np.searchsorted(old, new, side).sum() for side in ("left", "right")) / 2  # type: ignore[call-overload]
        pairs += len(old) * len(new)
        variance += len(old) * len(new) * (len(held) + 1) / 12
    # Two texts in different folds each shape the other's score, which doubles the variance.
    auc, error = float(wins / pairs), (2 * variance) ** 0.5 / pairs
    p_value, half = float(ndtr((0.5 - auc) / error)), NormalDist().inv_cdf((1 + confidence) / 2)
    estimate = Estimate(auc, Interval(max(auc - half * error, 0.0), min(auc + half * error, 1.0)))
    significant = p_value < alpha
    terms = _shifted_terms(inputs.prepared["ngrams"], len(sides[0]), alpha * significant)
    return Drift(significant, p_value, estimate, len(sides[0]), len(sides[1]), *terms)


def _shifted_terms(
    counts: Counts, n_old: int, alpha: float
) -> tuple[list[ShiftedTerm], list[ShiftedTerm]]:
    """Return the terms that became commoner and rarer, by G-tests with Bonferroni's correction."""
    sizes = np.array([[n_old], [len(counts) - n_old]])
    frequencies = np.stack([counts[side].document_frequencies() for side in np.s_[:n_old, n_old:]])
    terms = np.flatnonzero(frequencies.sum(0) >= _MIN_TERM_TEXTS)
    frequencies = frequencies[:, terms]

    def log_likelihood(hits: np.ndarray, total: np.ndarray) -> np.ndarray:
        return xlogy(hits, hits / total) + xlogy(total - hits, 1 - hits / total)

    g = 2 * (
        log_likelihood(frequencies, sizes).sum(0) - log_likelihood(frequencies.sum(0), sizes.sum())
    )
    order, (old, new) = np.argsort(-g, kind="stable"), frequencies / sizes
    order = order[g[order] > chdtri(1, alpha / max(len(terms), 1))]

    def best(wanted: np.ndarray) -> list[ShiftedTerm]:
        some = order[wanted[order]][:_TERMS]
        names = counts.terms.names(terms[some].astype(np.int64)).tolist()
        return list(map(ShiftedTerm, names, old[some].tolist(), new[some].tolist()))

    return best(new > old), best(new < old)
