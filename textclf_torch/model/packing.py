"""Store a pruned model's n-gram weights as sparse int8, and its other weights as float32."""

import numpy as np

from textclf_torch.features.base import Arrays
from textclf_torch.model.model import Model

LEVELS = 127


def pack(model: Model) -> dict[str, np.ndarray] | None:
    """Return the arrays, or None unless `unpack` would give exactly the model's weights.

    Term j has `counts[j]` weights, each `values * step`. For each term, `gaps` has the output
    index of its first weight, and then the difference from each output index to the next.
    """
    if model.weight_step is None:
        return None
    step, n_terms = np.float32(model.weight_step), model.featurizers[0].n_features
    weights = model.weights[:n_terms]
    terms, outputs = np.divmod(np.flatnonzero(weights != 0), weights.shape[1])
    values = np.rint(weights[terms, outputs] / step).clip(-LEVELS, LEVELS).astype(np.int8)
    if not np.array_equal(values * step, weights[terms, outputs]):
        return None
    gaps = np.where(np.diff(terms, prepend=-1), outputs, np.diff(outputs, prepend=0))
    index = np.min_scalar_type(weights.shape[1])
    return {
        "counts": np.bincount(terms, minlength=n_terms).astype(index),
        "gaps": gaps.astype(index),
        "values": values,
        "step": np.array([step]),
        "dense": np.ascontiguousarray(model.weights[n_terms:]),
        "bias": model.bias,
    }


def unpack(arrays: Arrays) -> np.ndarray:
    """Return float32 weights of shape (features, outputs)."""
    counts, dense = arrays["counts"].astype(np.int64), arrays["dense"]
    totals = np.concatenate([[0], arrays["gaps"].cumsum(dtype=np.int64)])
    outputs = totals[1:] - totals[counts.cumsum() - counts].repeat(counts)
    weights = np.zeros((len(counts) + len(dense), dense.shape[1]), np.float32)
    weights[np.arange(len(counts)).repeat(counts), outputs] = arrays["values"] * arrays["step"]
    weights[len(counts) :] = dense
    return weights
