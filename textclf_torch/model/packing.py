"""Store n-gram weights that are multiples of one step as sparse arrays of small integers.

A model has such weights once it was rounded, or pruned to a size limit. The arrays are:

    counts  each term's number of non-zero weights.
    values  those weights, term by term, as int8 multiples of the step.
    large   the multiples that int8 cannot hold, in order. Their places in `values` hold -128.
    gaps    the weights' output indices, as differences that compress well. A term with weights for
            outputs 3, 4 and 9 has the gaps 3, 1 and 5.
    step    the step.
    dense   the float32 weights of the features that are not n-grams.
"""

import numpy as np

from textclf_torch._kernels.threads import kernel, map_threads
from textclf_torch.features.base import Arrays
from textclf_torch.model.model import Model

# The largest multiple of the step that `values` can hold.
LEVELS = 127
_LARGE = -128
# Each thread packs this many weights at a time.
_PIECE = 1 << 20


def pack(model: Model) -> dict[str, np.ndarray] | None:
    """Return a model's weights and bias as the arrays to save.

    The result is None if the model has no `weight_step`, or if its weights were changed afterwards,
    so that these arrays cannot hold them exactly.
    """
    if model.weight_step is None:
        return None
    step = np.float32(model.weight_step)
    n_terms = model.featurizers[0].n_features
    weights = np.ascontiguousarray(model.weights[:n_terms])
    index_type = np.min_scalar_type(weights.shape[1])

    def pack_piece(piece: np.ndarray) -> list[np.ndarray] | None:
        counts, gaps, levels = (np.empty(n, np.int32) for n in (len(piece), piece.size, piece.size))
        if (size := _pack_rows(piece, step, counts, gaps, levels)) < 0:
            return None
        levels = levels[:size]
        is_large = np.abs(levels) > LEVELS
        values = np.where(is_large, _LARGE, levels).astype(np.int8)
        return [counts.astype(index_type), gaps[:size].astype(index_type), values, levels[is_large]]

    pieces = map_threads(pack_piece, np.array_split(weights, weights.size // _PIECE + 1))
    if any(piece is None for piece in pieces):
        return None
    counts, gaps, values, large = map(np.concatenate, zip(*pieces, strict=True))
    arrays = {
        "counts": counts,
        "gaps": gaps,
        "values": values,
        "step": np.array([step]),
        "dense": np.ascontiguousarray(model.weights[n_terms:]),
        "bias": model.bias,
    }
    return arrays | {"large": large} if len(large) else arrays


def unpack(arrays: Arrays) -> np.ndarray:
    """Turn the arrays from `pack` back into float32 weights of shape (features, outputs)."""
    counts, gaps, dense = arrays["counts"], arrays["gaps"], arrays["dense"]
    levels = arrays["values"].astype(np.float32)
    levels[arrays["values"] == _LARGE] = arrays.get("large", [])
    levels *= arrays["step"]
    weights = np.zeros((len(counts) + len(dense), dense.shape[1]), np.float32)
    # The kernel does not check its indices into these arrays.
    is_consistent = counts.dtype.kind == gaps.dtype.kind == "u"
    is_consistent &= counts.sum() == len(gaps) == len(levels)
    if not (is_consistent and _unpack_rows(counts, gaps, levels, weights)):
        raise ValueError("its sparse weights do not match its labels.")
    weights[len(counts) :] = dense
    return weights


@kernel
def _pack_rows(
    weights: np.ndarray, step: np.float32, counts: np.ndarray, gaps: np.ndarray, levels: np.ndarray
) -> int:
    """Fill `counts`, `gaps` and `levels` from the rows of `weights`.

    Return the number of non-zero weights, or -1 if a weight is not a multiple of `step`.
    """
    size = 0
    for term in range(len(weights)):
        first = size
        for output in range(weights.shape[1]):
            gaps[size] = output
            size += weights[term, output] != 0
        counts[term] = size - first
        previous = 0
        for entry in range(first, size):
            output = gaps[entry]
            levels[entry] = np.rint(weights[term, output] / step)
            if np.float32(levels[entry]) * step != weights[term, output]:
                return -1
            gaps[entry], previous = output - previous, output
    return size


@kernel
def _unpack_rows(
    counts: np.ndarray, gaps: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> bool:
    """Write `values` into the zeroed `weights`. Return false if an output is out of range."""
    entry = 0
    for term in range(len(counts)):
        output = np.int64(0)
        for _ in range(counts[term]):
            output += np.int64(gaps[entry])
            if not 0 <= output < weights.shape[1]:
                return False
            weights[term, output] = values[entry]
            entry += 1
    return True
