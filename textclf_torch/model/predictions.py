"""A model's answers to some rows, and the table that `predict` makes of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from textclf_torch._core.labels import LabelSet
from textclf_torch._core.result_table import ResultTable
from textclf_torch._core.validation import Count, checked
from textclf_torch.evaluation.coverage import apply_min_confidence, confidence_of

_DIGITS = 6


@dataclass(eq=False, repr=False)
class Predictions(ResultTable):
    """`probabilities` is (rows, labels), and `decided` is the result of `Decision.decide`.

    The model abstains on rows below `min_confidence`. `top_k` and `with_probabilities` add columns
    to the table.
    """

    labels: LabelSet
    probabilities: np.ndarray
    decided: np.ndarray
    has_known_feature: np.ndarray
    min_confidence: float | None = None
    top_k: int | None = None
    with_probabilities: bool = False

    def __post_init__(self) -> None:
        if self.top_k is not None:
            checked("top_k", self.top_k, Count | None)

    @property
    def given(self) -> np.ndarray:
        """`decided`, with `ABSTAINED` or no labels where the model abstains. Metrics use this."""
        return apply_min_confidence(self.decided, self.probabilities, self.min_confidence)

    @property
    def served(self) -> list[Any]:
        """`names`, with None where the model abstains."""
        pairs = zip(self.names, self.answered.tolist(), strict=True)
        return [label if answered else None for label, answered in pairs]

    @cached_property
    def confidence(self) -> np.ndarray:
        return confidence_of(self.decided, self.probabilities)

    @property
    def answered(self) -> np.ndarray:
        return self.confidence >= (self.min_confidence or 0)

    @cached_property
    def names(self) -> list[Any]:
        """Each row's label or list of labels, as text, whether or not the model abstains."""
        names = np.array(self.labels.names, dtype=object)
        if self.decided.ndim == 1:
            return names[self.decided].tolist()
        return [names[row].tolist() for row in self.decided]

    def has_any(self, positions: list[int]) -> np.ndarray:
        """Return whether each row is given any of the labels at these positions, shape (rows,)."""
        given = self.given
        return np.isin(given, positions) if given.ndim == 1 else given[:, positions].sum(1) > 0

    def take(self, rows: np.ndarray) -> "Predictions":
        return replace(
            self,
            probabilities=self.probabilities[rows],
            decided=self.decided[rows],
            has_known_feature=self.has_known_feature[rows],
        )

    def decoded(self) -> Any:
        """Return labels in the form used for training. An abstention is None, or -1 in a matrix.

        An array keeps the type of the training labels, unless it has to hold a None.
        """
        labels = self.labels.decode(self.decided)
        if self.min_confidence is None or (answered := self.answered).all():
            return labels
        if isinstance(labels, list):
            return [row if sure else None for row, sure in zip(labels, answered, strict=True)]
        if labels.ndim == 1:
            return np.where(answered, labels, None)
        return np.where(answered[:, None], labels, -1)

    def ranked(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions and probabilities of the k likeliest labels, each (rows, k)."""
        positions = np.argsort(-self.probabilities, axis=1, kind="stable")[:, :k]
        return positions, np.take_along_axis(self.probabilities, positions, 1)

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the table by column, with labels as text and None where the model abstains."""
        columns = {
            "predicted": self.served,
            "confidence": self.confidence.round(_DIGITS).tolist(),
            "no_known_feature": (~self.has_known_feature).tolist(),
        }
        names = self.labels.names
        if self.top_k:
            positions, best = self.ranked(self.top_k)
            for rank, column in enumerate(positions.T.tolist()):
                columns[f"label_{rank + 1}"] = [names[position] for position in column]
                columns[f"confidence_{rank + 1}"] = best[:, rank].round(_DIGITS).tolist()
        if self.with_probabilities:
            for name, column in zip(names, self.probabilities.T, strict=True):
                columns[f"probability_{name}"] = column.round(_DIGITS + 3).tolist()
        return columns

    def records(self) -> list[dict[str, Any]]:
        columns = self.to_dict()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
