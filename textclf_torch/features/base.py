"""A model's inputs, the check of its texts, and the protocol of a fitted block of features."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import asdict, dataclass, field, replace
from numbers import Number
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import scipy

from textclf_torch._core.limits import MAX_TEXT_CHARACTERS
from textclf_torch._kernels.packed_texts import PackedTexts, Texts
from textclf_torch.errors import InputError

Matrix: TypeAlias = "scipy.sparse.csr_matrix | np.ndarray"
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Inputs:
    """The rows that a model is fitted on, or predicts for.

    `prepared` maps a featurizer's `kind` to results that need no fit, such as raw counts, so that
    folds can share them. Each value can be indexed by rows, and may stand in for the texts.
    `names` are the column names of a feature matrix, if it has any. `columns` maps the name of
    each of a table's other columns to its cells. `packed` stands in for `texts` where only n-grams
    need them; see `Model.inputs`.
    """

    texts: list[str] = field(default_factory=list)
    prepared: Mapping[str, Any] = field(default_factory=dict)
    names: list[str] | None = None
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    packed: PackedTexts | None = None

    def __len__(self) -> int:
        return len(self.any_texts) or next((part.shape[0] for part in self.prepared.values()), 0)

    @property
    def any_texts(self) -> Texts:
        """The texts, whether they are packed or not."""
        return self.texts if self.packed is None else self.packed

    def take(self, rows: np.ndarray) -> Inputs:
        strings = self.texts if self.packed is None else list(self.packed)
        texts = [strings[row] for row in rows.tolist()] if strings else []
        prepared = {kind: part[rows] for kind, part in self.prepared.items()}
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, texts=texts, prepared=prepared, columns=columns, packed=None)

    def on_host(self) -> Inputs:
        """Return the same rows, with any counts that are on a GPU copied to the host."""
        counts = self.prepared.get("ngrams")
        return self if counts is None else self.with_prepared("ngrams", counts.on_host())

    def with_prepared(self, kind: str, part: Any) -> Inputs:
        return replace(self, prepared={**self.prepared, kind: part})


def as_texts(texts: Any) -> list[str]:
    """Return a list, array or Series as a list of str. A missing value is an empty text."""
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
        raise InputError("Expected a list of texts, but got a single string. Pass [text].")
    if getattr(texts, "ndim", 1) != 1:
        raise InputError(
            f"Expected one text per row, but got a table of shape {texts.shape}. "
            'Pass one column of it, such as table["text"].'
        )
    if isinstance(texts, Mapping | Set) or not isinstance(texts, Iterable):
        raise InputError(
            f"Expected a list, array or Series of texts, but got a {type(texts).__name__}."
        )
    return texts.tolist() if hasattr(texts, "tolist") else list(texts)


def _as_text(item: Any, row: int) -> str:
    # Missing values of pandas are recognised by type name, since pandas may not be installed.
    if item is None or type(item).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(item, str | Number):
        return str(item) if item == item else ""
    fix = "Decode it first." if isinstance(item, bytes) else "Pass one string per row."
    raise InputError(f"The item at index {row} is of type {type(item).__name__}, not text. {fix}")


class Contributions(NamedTuple):
    """A block's contribution to one row's score. It equals `bias` plus the sum of `terms`.

    `terms` are (name, contribution). `spans` locate them in the text: (start, end, contribution).
    """

    terms: list[tuple[str, float]]
    spans: list[tuple[int, int, float]]
    bias: float = 0.0


class Featurizer(Protocol):
    """A fitted block of columns. A model's weights are its blocks' weights, concatenated."""

    kind: ClassVar[str]

    @property
    def n_features(self) -> int: ...

    def transform(self, inputs: Inputs) -> Matrix:
        """Return the block, float32 of shape (rows, n_features)."""

    def is_known(self, inputs: Inputs, block: Matrix) -> np.ndarray:
        """Return whether each row has anything that the block was fitted on, shape (rows,)."""

    def explain(self, row: Inputs, weights: np.ndarray) -> Contributions:
        """Split transform(row) @ weights, for weights of shape (n_features,), into named parts."""

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        """Turn weights of shape (n_features, k) into those of the named terms, (n_terms, k)."""

    def term_names(self, terms: np.ndarray) -> list[str]:
        """Return the names of the terms with these row numbers in `term_weights`."""

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the fit as values for JSON and arrays for safetensors."""

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Arrays) -> Self: ...


class PlainFeaturizer:
    """A mixin for a dataclass featurizer whose columns are its terms and whose fields are JSON."""

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def state(self: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return asdict(self), {}

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls(**description)
