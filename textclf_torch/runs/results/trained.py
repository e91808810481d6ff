"""What train and evaluate hand over to have its results written."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from textclf_torch.data import Corpus
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model

if TYPE_CHECKING:
    from textclf_torch.training.cross_validation import CrossValidation


@dataclass(frozen=True)
class Trained:
    """A model, its test rows and facts about its training, which a loaded model leaves unset."""

    model: Model
    test: Iterable[tuple[Corpus, Inputs]] | None
    seconds: dict[str, float]
    train_rows: int | None = None
    train_counts: Mapping[str, int] = field(default_factory=dict)
    validation: tuple[Corpus, Inputs] | None = None
    # `Dataset` describes the next three fields.
    copied: np.ndarray | None = None
    left_out: int = 0
    too_few: str | None = None
    cv: "CrossValidation | None" = None
    processes: int = 1
    unlabelled: Inputs | None = None
    unlabelled_lines: Sequence[int] = ()
    sample: Corpus | None = None
