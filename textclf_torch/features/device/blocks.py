"""Compute a fitted model's features for the device that will multiply them."""

import torch

from textclf_torch._kernels.block_matrix import Block, BlockMatrix
from textclf_torch._kernels.packed_texts import sizes_of
from textclf_torch.features.base import Featurizer, Inputs
from textclf_torch.features.ngrams.featurizer import NgramFeaturizer

# Below about this size, the host finishes counting before a GPU runs its hundreds of small steps.
_MIN_DEVICE_CHARACTERS = 200_000


def blocks_of(featurizers: list[Featurizer], inputs: Inputs, device: torch.device) -> list[Block]:
    """Return each featurizer's block. N-grams stay on the device that counted them."""
    return [
        _ngrams(one, inputs, device)
        if isinstance(one, NgramFeaturizer) and not one.reduction
        else one.transform(inputs)
        for one in featurizers
    ]


def matrix_of(featurizers: list[Featurizer], inputs: Inputs, device: torch.device) -> BlockMatrix:
    return BlockMatrix.of(blocks_of(featurizers, inputs, device), device)


def _ngrams(featurizer: NgramFeaturizer, inputs: Inputs, device: torch.device) -> Block:
    if featurizer.kind in inputs.prepared:
        return featurizer.weighted(inputs.prepared[featurizer.kind])
    if device.type == "cpu" or sizes_of(inputs.any_texts).sum() < _MIN_DEVICE_CHARACTERS:
        return featurizer.transform(inputs)
    from textclf_torch.features.device.counting import count_known

    counts = count_known(featurizer.settings, featurizer.terms, inputs.any_texts, device)
    return featurizer.weighted(counts)
