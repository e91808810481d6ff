"""What all featurizers share: the `Inputs` that they read, and the `Featurizer` protocol."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field, replace
from numbers import Number
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import scipy

from textclf_torch._core.frames import python_values
from textclf_torch._core.limits import MAX_TEXT_CHARACTERS
from textclf_torch._kernels.packed_texts import PackedTexts, Texts
from textclf_torch.errors import InputError

Matrix: TypeAlias = "scipy.sparse.csr_matrix | np.ndarray"
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Inputs:
    """The rows that a model is fitted on or predicts for, without their labels.

    texts     each row's text.
    prepared  work that is done once and shared by all folds, keyed by a featurizer's `kind`: raw
              n-gram counts, an encoder's vectors, or a feature matrix that the user gave. Each
              value can be indexed by rows. A featurizer uses it in place of the texts. The key
              "gate" is explained in `EncoderFeaturizer`.
    names     the column names of the user's feature matrix, if it has any.
    columns   the cells of a table's numeric and categorical columns, by column name.
    packed    the texts as one UTF-8 buffer. If n-grams are the only features that need the texts,
              this can be set and `texts` left empty, to avoid making Python strings.
    """

    texts: list[str] = field(default_factory=list)
    prepared: Mapping[str, Any] = field(default_factory=dict)
    names: list[str] | None = None
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    packed: PackedTexts | None = None

    def __len__(self) -> int:
        if n_texts := len(self.any_texts):
            return n_texts
        return next((part.shape[0] for part in self.prepared.values()), 0)

    @property
    def any_texts(self) -> Texts:
        """The rows' texts in whichever form is present: `packed` if it is set, or else `texts`."""
        return self.texts if self.packed is None else self.packed

    def take(self, rows: np.ndarray) -> Inputs:
        strings = self.texts if self.packed is None else list(self.packed)
        texts = [strings[row] for row in rows.tolist()] if strings else []
        prepared = {kind: part[rows] for kind, part in self.prepared.items()}
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, texts=texts, prepared=prepared, columns=columns, packed=None)

    def on_host(self) -> Inputs:
        """Return the same rows, with any n-gram counts that are on a GPU copied to CPU memory."""
        counts = self.prepared.get("ngrams")
        return self if counts is None else self.with_prepared("ngrams", counts.on_host())

    def with_prepared(self, kind: str, part: Any) -> Inputs:
        return replace(self, prepared={**self.prepared, kind: part})


def as_texts(texts: Any) -> list[str]:
    """Convert a user's list, array or Series of texts to a list of strings, or raise InputError.

    A missing value, such as None or NaN, becomes an empty string, and a number becomes its digits.
    """
    items = texts if type(texts) is list else _as_list(texts)
    if set(map(type, items)) - {str}:
        items = [_as_text(item, row) for row, item in enumerate(items)]
    longest = max(items, key=len, default="")
    if len(longest) > MAX_TEXT_CHARACTERS:
        raise InputError(
            f"The text at index {items.index(longest)} has {len(longest):,} characters; the limit "
            f"is {MAX_TEXT_CHARACTERS:,}. Shorten it, or split it into several texts."
        )
    return items


def _as_list(texts: Any) -> list[Any]:
    if isinstance(texts, str | bytes):
        raise InputError(
            "Expected a list of texts, but got a single string. Wrap it in a list, as in [text]."
        )
    if len(getattr(texts, "shape", [0])) != 1:
        raise InputError(
            f"Expected one text per row, but got a table of shape {texts.shape}. "
            'Pass one column of it, such as table["text"].'
        )
    if isinstance(texts, Mapping | Set) or not isinstance(texts, Iterable):
        raise InputError(
            f"Expected a list, array or Series of texts, but got a {type(texts).__name__}."
        )
    return python_values(texts)


def _as_text(item: Any, row: int) -> str:
    # Missing values of pandas are recognised by type name, since pandas may not be installed.
    if item is None or type(item).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(item, str | Number):
        is_nan = item != item
        return "" if is_nan else str(item)
    fix = "Decode it to a string first." if isinstance(item, bytes) else "Pass one string per row."
    raise InputError(f"The item at index {row} is of type {type(item).__name__}, not text. {fix}")


class Contributions(NamedTuple):
    """How one block of features adds to one row's score: `bias` plus the sum over `terms`.

    `terms` has a (name, contribution) pair for each feature in the row. `spans` has the same
    contributions by position in the text, as (start, end, contribution), for highlighting. `bias`
    is the part that is the same for every row, which comes from PCA's centring.
    """

    terms: list[tuple[str, float]]
    spans: list[tuple[int, int, float]]
    bias: float = 0.0


class Featurizer(Protocol):
    """A fitted transformer that turns rows into one block of a model's feature columns.

    A model puts its featurizers' blocks side by side, and its weights are in the same order. `kind`
    names the featurizer in a saved model and in `Inputs.prepared`.
    """

    kind: ClassVar[str]

    @property
    def n_features(self) -> int: ...

    def transform(self, inputs: Inputs) -> Matrix:
        """Return the rows' features, as a float32 matrix of shape (rows, n_features)."""

    def is_known(self, inputs: Inputs, block: Matrix) -> np.ndarray:
        """Return whether each row has any feature that was seen in training, shape (rows,).

        `block` is the result of `transform(inputs)`.
        """

    def explain(self, row: Inputs, weights: np.ndarray) -> Contributions:
        """Split one row's score, `transform(row) @ weights`, into each feature's contribution.

        `weights` are one label's weights for this block, shape (n_features,).
        """

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        """Convert weights of shape (n_features, k) to weights of named terms, shape (n_terms, k).

        If each feature is a term, the result is `weights`. After LSA or PCA, the components'
        weights are projected back onto the terms.
        """

    def term_names(self, terms: np.ndarray) -> list[str]:
        """Return readable names for `terms`, which are row indices into `term_weights`' result."""

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the JSON values and named arrays from which `from_state` rebuilds the fit."""

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Arrays) -> Self: ...


class PlainFeaturizer:
    """Default methods for a simple featurizer: a dataclass whose fields can be saved as JSON.

    Each of its features must be a named term, so that `term_weights` has nothing to convert.
    """

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def state(self: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return asdict(self), {}

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls(**description)
