"""Compute a fitted model's features, on a GPU where that is faster than on the CPU."""

import torch

from textclf_torch._kernels.block_matrix import Block, BlockMatrix
from textclf_torch._kernels.packed_texts import sizes_of
from textclf_torch.features.base import Featurizer, Inputs
from textclf_torch.features.ngrams.featurizer import NgramFeaturizer

# For fewer characters than this, the CPU counts faster than a GPU can launch its many small steps.
_MIN_DEVICE_CHARACTERS = 200_000


def blocks_of(featurizers: list[Featurizer], inputs: Inputs, device: torch.device) -> list[Block]:
    """Return each featurizer's matrix of features. N-grams counted on a GPU stay on that GPU."""
    blocks: list[Block] = []
    for featurizer in featurizers:
        if isinstance(featurizer, NgramFeaturizer) and not featurizer.reduction:
            blocks.append(_ngrams(featurizer, inputs, device))
        else:
            blocks.append(featurizer.transform(inputs))
    return blocks


def matrix_of(featurizers: list[Featurizer], inputs: Inputs, device: torch.device) -> BlockMatrix:
    """Return the features of all the featurizers side by side, as one matrix on `device`."""
    return BlockMatrix.of(blocks_of(featurizers, inputs, device), device)


def _ngrams(featurizer: NgramFeaturizer, inputs: Inputs, device: torch.device) -> Block:
    if featurizer.kind in inputs.prepared:
        return featurizer.weighted(inputs.prepared[featurizer.kind])
    if device.type == "cpu" or sizes_of(inputs.any_texts).sum() < _MIN_DEVICE_CHARACTERS:
        return featurizer.transform(inputs)
    from textclf_torch.features.device.counting import count_known

    counts = count_known(featurizer.settings, featurizer.terms, inputs.any_texts, device)
    return featurizer.weighted(counts)
