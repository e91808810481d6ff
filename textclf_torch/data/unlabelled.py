"""Choose the unlabelled texts that a model may learn from."""

import numpy as np

from textclf_torch._core.copies import copy_keys, unseen_mask
from textclf_torch.errors import InputError


def new_texts(texts: list[str], labelled: list[str]) -> np.ndarray:
    """Return the indices of the texts that are not empty, repeated or copies of labelled ones."""
    keys = copy_keys(texts)
    kept = np.flatnonzero(unseen_mask(keys, copy_keys(labelled)) & (keys != 0))
    if not len(kept):
        raise InputError(
            f"None of the {len(texts):,} texts in `unlabelled` can be used: each is empty, or is a "
            "copy of a training, validation or test row. Give other texts, or remove it."
        )
    return kept
