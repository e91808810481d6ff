"""Round the n-gram weights of a large model, so that it can be saved sparsely.

Most weights of a model with many labels are too small to matter. Rounding all weights to multiples
of one step turns those into zeros, and the others into small whole numbers, which compress well.
The model is rounded before it is tested, so the saved model is exactly the tested one.
"""

from dataclasses import replace

import numpy as np

from textclf_torch._kernels.products import multiply, take_columns
from textclf_torch._kernels.threads import map_threads
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.settings.fit import kind_of
from textclf_torch.solvers.linear import SparseLinear

# A model with fewer non-zero weights than this (8 MB of them) keeps its exact weights.
MIN_WEIGHTS = 2_000_000
# The bound on the root mean square change in the log-odds of the sampled training rows.
MAX_CHANGE = 0.01
SAMPLE_ROWS = 300
# The steps to try, in log-odds. The first that meets the bound is used.
_STEPS = 0.04 / 2 ** (np.arange(24) / 2)
# Each thread rounds this many weights at a time, which stay in its cache.
_PIECE = 1 << 17


def round_weights(model: Model, sample: Inputs) -> None:
    """Round a large model's n-gram weights in place, to the coarsest step that meets `MAX_CHANGE`.

    `sample` has about `SAMPLE_ROWS` training rows. The bias is adjusted so that their mean scores
    stay the same. The model is left as it is if `_should_round` says so, or no step is fine enough.
    """
    if not _should_round(model):
        return
    assert model.ngram_block
    matrix = model.ngram_block.term_matrix(sample)
    used = np.flatnonzero(np.bincount(matrix.indices, minlength=matrix.shape[1]))
    matrix = take_columns(matrix, used)
    table, *others = model.weights_by_block()
    exact = table[used]
    temperature = model.decision.temperature
    for step in (_STEPS * temperature).astype(np.float32):
        errors = multiply(matrix, np.rint(exact / step) * step - exact)
        shift = errors.mean(0)
        if np.sqrt(np.square(errors - shift).mean()) <= MAX_CHANGE * temperature:
            break
    else:
        return

    def round_piece(piece: np.ndarray) -> int:
        np.rint(np.divide(piece, step, out=piece), out=piece)
        piece *= step
        return int(np.count_nonzero(piece != 0))

    nonzero = sum(map_threads(round_piece, np.array_split(table, table.size // _PIECE + 1)))
    nonzero += sum(int(np.count_nonzero(part)) for part in others)
    model.bias = model.bias - shift
    model.weight_step = float(step)
    model.result = replace(model.result, nonzero_weights=nonzero)
    if model.layer is not None:
        model.layer = SparseLinear.from_arrays(model.weights, model.bias, model.layer.bias.device)


def _should_round(model: Model) -> bool:
    settings, ngrams = model.settings, model.ngram_block
    if ngrams is None or ngrams.reduction or model.result.nonzero_weights < MIN_WEIGHTS:
        return False
    # The weights of Naive Bayes are log-probabilities, so none of them is small.
    if kind_of(settings).method == "naive_bayes":
        return False
    return not settings.exact_weights and settings.max_megabytes is None
