"""Thresholds chosen from the probabilities of held-out rows."""

import warnings

import numpy as np
from scipy.special import expit, logit

from textclf_torch.errors import DataWarning

_GRID = np.linspace(-8, 4, 241)
# A label with this many held-out examples trusts its own threshold and the shared one equally.
_TRUST = 10


def threshold_for_target(
    probabilities: np.ndarray, gold: np.ndarray, *, precision: float | None, recall: float | None
) -> float:
    """Return the lowest threshold that reaches `precision`, or the highest that reaches `recall`.

    Both arrays are (n,), for one label.
    """
    order = np.argsort(-probabilities, kind="stable")
    ranked = probabilities[order]
    # A threshold cannot part equal probabilities.
    ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    hits = gold[order].cumsum()[ends]
    if recall is not None:
        return float(ranked[ends[np.argmax(hits >= recall * hits[-1])]])
    assert precision is not None
    precisions = hits / (ends + 1)
    if precisions.max() < precision:
        warnings.warn(
            f"No threshold reaches decision.target_precision={precision} on held-out rows; "
            f"the best, which is used, gives {precisions.max():.3f}.",
            DataWarning,
            stacklevel=2,
        )
    # Of the thresholds that find the same examples, the highest makes the fewest false alarms.
    reaching = precisions >= min(precision, precisions.max())
    return float(ranked[ends[np.argmax(np.where(reaching, hits, -1))]])


def thresholds_for_f1(probabilities: np.ndarray, gold: np.ndarray, metric: str) -> np.ndarray:
    """Return a threshold per label, (k,), from (n, k) probabilities and gold labels.

    Each label's best threshold for its own F1 is drawn towards one shared threshold, the more
    the rarer the label. The shared one is best for macro-F1 if that is the metric, and otherwise
    for the mean of micro- and macro-F1.
    """
    n_labels, n_bins = gold.shape[1], len(_GRID) + 1
    bins = np.searchsorted(_GRID, logit(probabilities), side="right") + np.arange(n_labels) * n_bins

    def reaching(cells: np.ndarray) -> np.ndarray:
        histogram = np.bincount(cells, minlength=n_labels * n_bins).reshape(n_labels, n_bins)
        return histogram[:, ::-1].cumsum(1)[:, ::-1][:, 1:]

    hits, given, support = reaching(bins[gold]), reaching(bins.ravel()), gold.sum(0)[:, None]
    f1 = 2 * hits / np.maximum(given + support, 1)
    micro = 2 * hits.sum(0) / np.maximum(given.sum(0) + support.sum(), 1)
    shared = _peak((f1.mean(0) + (metric != "macro_f1") * micro)[None])
    trust = support[:, 0] / (support[:, 0] + _TRUST) * f1.any(1)
    return expit(trust * _peak(f1) + (1 - trust) * shared)


def _peak(curves: np.ndarray) -> np.ndarray:
    """Return where on the grid each row is highest, once smoothed; on a plateau, its middle."""
    kernel = np.exp(-0.5 * ((_GRID[:, None] - _GRID) / 0.25) ** 2)
    smooth = curves @ (kernel / kernel.sum(0))
    top = smooth >= smooth.max(1, keepdims=True) - 1e-9
    return (top * _GRID).sum(1) / top.sum(1)
