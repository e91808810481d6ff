"""Estimates the most memory that a fit holds on a GPU.

The figures are peaks of live tensors on the simulated device of tests/devices, with each solver's
most demanding settings. The tests there check the estimate against those peaks.
"""

from typing import NamedTuple


class Footprint(NamedTuple):
    """A solver's bytes for each sparse value, and its float32 copies of the weights and scores."""

    value_bytes: int
    weight_copies: int
    score_copies: int


# L-BFGS also keeps two copies of the weights for each step of its history. A working set's
# L-BFGS covers only some of the terms, and is taken to add six copies of all the weights.
FOOTPRINTS = {
    "cg": Footprint(33, 10, 15),
    "lbfgs": Footprint(33, 15, 12),
    "working_set": Footprint(44, 16, 12),
    "minibatch": Footprint(61, 14, 9),
    "naive_bayes": Footprint(29, 9, 3),
}
# CUDA's radix sort, which transposes the matrix, needs scratch space that no tensor shows.
_SORT_BYTES = 16
# A dense block has a squared or a shuffled copy, and a search takes some of its columns.
_DENSE_BYTES = 12
# Offsets, norms, means and targets do not grow with the number of outputs.
_FEATURE_BYTES, _ROW_BYTES = 20, 48
# Large models keep a shorter history, so that it holds about this many numbers.
_HISTORY, _HISTORY_NUMBERS = 8, 100_000_000


def lbfgs_history(n_weights: int) -> int:
    """Return the number of past steps that L-BFGS keeps."""
    return max(2, min(_HISTORY, _HISTORY_NUMBERS // max(2 * n_weights, 1)))


def matrix_bytes(solver: str, n_sparse_values: int, n_dense_values: int) -> int:
    """Return the bytes of the matrix, its transpose and their temporary copies."""
    sparse = (FOOTPRINTS[solver].value_bytes + _SORT_BYTES) * n_sparse_values
    return sparse + _DENSE_BYTES * n_dense_values


def fit_bytes(solver: str, n_rows: int, n_features: int, n_outputs: int) -> int:
    """Return the bytes that one fit needs beside the matrix."""
    _, weight_copies, score_copies = FOOTPRINTS[solver]
    if solver == "lbfgs":
        weight_copies += 2 * lbfgs_history(n_features * n_outputs)
    per_feature = 4 * n_outputs * weight_copies + _FEATURE_BYTES
    return per_feature * n_features + (4 * n_outputs * score_copies + _ROW_BYTES) * n_rows
