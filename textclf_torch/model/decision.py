"""From scores to answers: the `Decision` rule, and the `Predictions` that result from it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from textclf_torch._core.formatting import ResultTable, listing, shorten
from textclf_torch._core.labels import LabelSet
from textclf_torch._core.levels import Parents
from textclf_torch._core.validation import Count, checked, format_setting
from textclf_torch.evaluation.coverage import apply_min_confidence, confidence_of

Link = Literal["binary", "softmax", "ovr", "multilabel"]
LINKS = get_args(Link)
# The decimal places of a confidence in the table of predictions.
_DIGITS = 6
_LABELS_LISTED = 10


@dataclass(frozen=True, eq=False)
class Decision:
    """The rule that turns a model's raw scores into probabilities, and those into labels.

    `link` names the function that gives the probabilities. With z = score / temperature:

        binary      (1 - sigmoid(z), sigmoid(z)), from a single score
        softmax     softmax(z)
        ovr         one-vs-rest: sigmoid(z) for each class, scaled to sum to 1
        multilabel  sigmoid(z) for each label

    A multilabel model predicts every label whose probability reaches its entry in `thresholds`.
    A single-label model predicts the likeliest class if `thresholds` is None. Otherwise it predicts
    the class at index `positive` if its probability reaches `thresholds[0]`, and else the likeliest
    of the other classes. With `median`, the classes are ordered, and it predicts the first at which
    the running total of the probabilities reaches one half. That minimises the absolute error.

    The model abstains on a row whose confidence is below `min_confidence`. A threshold or a
    `min_confidence` above 1 can never be reached. Training sets such a value when it cannot meet
    a target such as `target_precision`.

    If the labels have levels, a row below `min_confidence` may still get a parent as its answer.
    `parent_confidences` has the probability that each level above the classes needs, from the top.
    """

    link: Link
    temperature: float = 1.0
    thresholds: np.ndarray | None = None
    positive: int | None = None
    min_confidence: float | None = None
    parent_confidences: list[float] | None = None
    median: bool = False

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Turn scores of shape (rows, outputs) into probabilities of shape (rows, labels)."""
        z = np.divide(scores, self.temperature, dtype=np.float64)
        if self.link == "multilabel":
            return _sigmoid(z)
        if self.link == "binary":
            return _sigmoid(z * (-1.0, 1.0))
        if self.link == "ovr":
            z = -np.logaddexp(0, -z)
        odds = np.exp(z - z.max(1, keepdims=True))
        return odds / odds.sum(1, keepdims=True)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Choose each row's labels from its probabilities, without applying `min_confidence`.

        The result has a class index for each row, shape (rows,). For a multilabel model it is a
        boolean matrix of shape (rows, labels).
        """
        if self.link == "multilabel":
            return probabilities >= (0.5 if self.thresholds is None else self.thresholds)
        if self.median:
            return (probabilities.cumsum(1) < 0.5).sum(1)
        if self.thresholds is None:
            return probabilities.argmax(1)
        # Make the positive class win wherever it reaches its threshold, and lose everywhere else.
        forced = probabilities.copy()
        reached = probabilities[:, self.positive] >= self.thresholds[0]
        forced[:, self.positive] = np.where(reached, 2, -1)
        return forced.argmax(1)


def _sigmoid(z: np.ndarray) -> np.ndarray:
    """Overwrite z with 1 / (1 + exp(-z)). Importing SciPy's version would delay `predict`."""
    with np.errstate(over="ignore"):
        np.exp(np.negative(z, out=z), out=z)
    z += 1
    return np.reciprocal(z, out=z)


class UnsupportedTarget(NamedTuple):
    """A target precision, recall or accuracy that no threshold reliably reached on held-out rows.

    `setting` is a name such as "target_precision", and `target` is the value that the user gave it.
    `best` is the highest target that could have been met: the largest lower confidence bound of the
    metric at any threshold. Because the target was missed, the model never predicts `labels` or, if
    that list is empty, abstains on every row.
    """

    setting: str
    target: float
    best: float
    labels: list[str]

    def __str__(self) -> str:
        names = listing([f'"{shorten(name)}"' for name in self.labels], _LABELS_LISTED)
        scope = ""
        if not self.labels:
            outcome = "answers no row"
        elif len(self.labels) == 1:
            outcome = f"never gives {names}"
        else:
            outcome = f"never gives these {len(self.labels):,} labels: {names}"
            scope = " for any of them"
        return (
            f"The held-out rows cannot support {format_setting(self.setting, self.target)}, "
            f"so the model {outcome}. The best target that they support{scope} is "
            f"{math.floor(100 * self.best) / 100:g}. Lower the target, or add rows."
        )


@dataclass(eq=False, repr=False)
class Predictions(ResultTable):
    """A model's predictions for a batch of rows, which can be shown as the predict command's table.

    `probabilities` has shape (rows, labels), and `decided` is the result of `Decision.decide`.
    `has_known_feature` is false for a row in which the model recognises nothing, so that the bias
    alone decides. The model abstains on rows whose confidence is below `min_confidence`.

    `top_k` adds columns for the likeliest labels to the table, and `with_probabilities` adds a
    column for every label's probability. With `parents`, a row that gets no whole path may get a
    parent.
    """

    labels: LabelSet
    probabilities: np.ndarray
    decided: np.ndarray
    has_known_feature: np.ndarray
    min_confidence: float | None = None
    top_k: int | None = None
    with_probabilities: bool = False
    parents: Parents | None = None

    def __post_init__(self) -> None:
        if self.top_k is not None:
            checked("top_k", self.top_k, Count | None)

    @property
    def given(self) -> np.ndarray:
        """`decided`, with rows below `min_confidence` marked `ABSTAINED`. Metrics use this form."""
        return apply_min_confidence(self.decided, self.probabilities, self.min_confidence)

    @property
    def served(self) -> list[Any]:
        """Each row's label's name or list of names, or None if the model abstains from those."""
        pairs = zip(self.names, self.answered.tolist(), strict=True)
        return [label if answered else None for label, answered in pairs]

    def answers(self) -> tuple[list[Any], np.ndarray]:
        """Return what users see: `served` and `confidence`, with any parents that are sure."""
        if self.parents is None:
            return self.served, self.confidence
        names, confidence = self.parents.answers(self.probabilities)
        gets_parent = ~self.answered & (confidence > 0)
        labels = np.where(gets_parent, names, np.array(self.served, object))
        return labels.tolist(), np.where(gets_parent, confidence, self.confidence)

    @cached_property
    def confidence(self) -> np.ndarray:
        """The probability of each row's predicted label.

        A multilabel row gets the lowest probability among its predicted labels. If it has none, it
        gets 1 minus its highest probability.
        """
        return confidence_of(self.decided, self.probabilities)

    @property
    def answered(self) -> np.ndarray:
        """Whether each row's confidence reaches `min_confidence`, so the model does not abstain."""
        return self.confidence >= (self.min_confidence or 0)

    @cached_property
    def names(self) -> list[Any]:
        """The name of each row's predicted label, or a list of names. Abstention is ignored."""
        names = np.array(self.labels.names, dtype=object)
        if self.decided.ndim == 1:
            return names[self.decided].tolist()
        return [names[row].tolist() for row in self.decided]

    def has_any(self, positions: list[int]) -> np.ndarray:
        """Return whether each row is predicted to have any of the labels with these indices."""
        given = self.given
        return np.isin(given, positions) if given.ndim == 1 else given[:, positions].sum(1) > 0

    def take(self, rows: np.ndarray | slice) -> "Predictions":
        """Return the predictions of only the selected rows."""
        return replace(
            self,
            probabilities=self.probabilities[rows],
            decided=self.decided[rows],
            has_known_feature=self.has_known_feature[rows],
        )

    def decoded(self) -> Any:
        """Return the predicted labels in the type and form that the training labels had.

        That is an array of classes, a list of label lists, or a 0/1 matrix. A row on which the
        model abstains is None, or all -1 in a matrix. An array with a None has the dtype object.
        """
        labels = self.labels.decode(self.decided)
        if self.min_confidence is None or (answered := self.answered).all():
            return labels
        if self.parents is not None:
            return np.array(self.answers()[0], object)
        if isinstance(labels, list):
            return [row if kept else None for row, kept in zip(labels, answered, strict=True)]
        if labels.ndim == 1:
            return np.where(answered, labels, None)
        return np.where(answered[:, None], labels, -1)

    def ranked(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and probabilities of each row's k likeliest labels, both (rows, k)."""
        positions = np.argsort(-self.probabilities, axis=1, kind="stable")[:, :k]
        return positions, np.take_along_axis(self.probabilities, positions, 1)

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the table as a list for each column. "predicted" is None for an abstention."""
        labels, confidence = self.answers()
        columns = {
            "predicted": labels,
            "confidence": confidence.round(_DIGITS).tolist(),
            "no_known_feature": (~self.has_known_feature).tolist(),
        }
        if self.labels.ordered:
            expected = (self.probabilities * self.labels.values).sum(1)
            columns["expected"] = expected.round(_DIGITS).tolist()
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
