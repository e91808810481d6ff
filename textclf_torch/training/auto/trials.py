"""Members' scores on rows that they did not train on, gathered fold by fold within a deadline."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from textclf_torch.features.base import Featurizer, Inputs, side_by_side
from textclf_torch.features.ngrams.blocks import OPTIONAL_BLOCKS
from textclf_torch.training.auto.features import OPTIONAL_LENGTH
from textclf_torch.training.auto.members import LAST_LAYER, Member, fit_members
from textclf_torch.training.featurizing import fit_features
from textclf_torch.training.linear_fit import MatrixRows
from textclf_torch.training.out_of_fold import class_was_seen, out_of_fold, splits_of
from textclf_torch.training.rows import Rows
from textclf_torch.training.settings import TextSettings

# Below this many rows a third is too much to hold out, and more folds cost little.
_FEW_ROWS = 3000
_PIECE = 1 << 20
# Evaluating the blend takes about as long as evaluating this many members.
_BLEND_COST = 3


class OutOfFold(NamedTuple):
    """`scores` is (members, rows, outputs). `rows` and `folds` say which row and fold each is.

    `seen` says whether that fold trained on the row's class.
    """

    members: list[Member]
    scores: np.ndarray
    rows: np.ndarray
    folds: np.ndarray
    seen: np.ndarray


class Design(NamedTuple):
    """Features fitted on some rows. `factors` has already multiplied the columns of `rows`."""

    featurizers: list[Featurizer]
    rows: MatrixRows
    blocks: dict[str, range]
    factors: np.ndarray

    @classmethod
    def fit(cls, settings: TextSettings, rows: Rows) -> "Design":
        featurizers, parts = fit_features(settings, rows)
        terms = featurizers[0].terms  # type: ignore[attr-defined]
        names = [block.name for block in terms.blocks]
        edges = list(terms.edges)
        for other in featurizers[1:]:
            names.append(other.kind)
            edges.append(edges[-1] + other.n_features)
        blocks = dict(zip(names, map(range, edges, edges[1:]), strict=False))
        lengths = np.where(np.isin(names, OPTIONAL_BLOCKS), OPTIONAL_LENGTH, 1).astype(np.float32)
        factors = lengths.repeat([len(columns) for columns in blocks.values()])
        for other in featurizers:
            if other.kind == "encoder":
                blocks[LAST_LAYER] = blocks["encoder"][: other.centre.shape[1]]  # type: ignore[attr-defined]
        own = MatrixRows(_scaled(side_by_side(parts), factors), rows.targets, rows.weights)
        return cls(featurizers, own, blocks, factors)

    def transform(self, inputs: Inputs) -> sp.csr_matrix:
        return _scaled(
            side_by_side([one.transform(inputs) for one in self.featurizers]), self.factors
        )


@dataclass
class Trials:
    """Scores `members` on folds.

    To meet `deadline` with time left to evaluate the scores and to fit on all rows, members are
    dropped from the end of the list, and then folds. The first member always gets one fold, and
    `evaluation_seconds` of those scores is the price of evaluating any member on any fold.
    """

    settings: TextSettings
    rows: Rows
    members: Sequence[Member]
    deadline: float
    evaluation_seconds: Callable[[OutOfFold], float]
    parts: list[np.ndarray] = field(default_factory=list)

    def run(self, enough_rows: int) -> OutOfFold:
        """Go through the folds until `enough_rows` have been held out."""
        n_rows, parts = len(self.rows), self.parts
        splits = splits_of(
            self.rows, min(n_rows, 5 if n_rows < _FEW_ROWS else 3), self.settings.seed
        )
        if self.rows.times is not None:
            # The last split is most like the final fit, so it is the one that must run.
            splits.reverse()
        self.splits = splits[: -(-enough_rows // len(splits[0].held))]
        # A fit on all rows, in units of one fold's.
        self.refit = n_rows / len(splits[0].train)
        for scores in out_of_fold(
            self.rows, self.splits, self._fold, "the search", self.settings.verbose
        ):
            parts.append(scores)
            self.members = self.members[: len(scores)]
            later = self.price * (len(parts) + 1) * (len(scores) + _BLEND_COST)
            if (
                self.started + (time.perf_counter() - self.started) * (2 + self.refit) + later
                > self.deadline
            ):
                break
        held = [split.held for split in splits[: len(parts)]]
        numbers = np.repeat(np.arange(len(held)), [len(part) for part in held])
        seen = class_was_seen(self.rows, splits[: len(parts)])
        return OutOfFold(
            list(self.members), np.concatenate(parts, 1), np.concatenate(held), numbers, seen
        )

    def _fold(self, train: Rows, held: Rows) -> np.ndarray:
        self.started, n_folds = time.perf_counter(), len(self.splits)
        design = Design.fit(self.settings, train)
        unseen, scores = design.transform(held.inputs), []
        preparing = time.perf_counter() - self.started
        for member in fit_members(
            self.members, self.settings, train.labels, design.rows, design.blocks
        ):
            scores.append(member.scores(unseen))
            if self.parts:
                continue
            if len(scores) == 1:
                rows, seen = self.splits[0].held, class_was_seen(self.rows, self.splits[:1])
                first = OutOfFold([self.members[0]], np.stack(scores), rows, 0 * rows, seen)
                self.price = self.evaluation_seconds(first)
                self.started += self.price
            spent = time.perf_counter() - self.started
            with_next = spent + (spent - preparing) / len(scores)
            later = self.price * n_folds * (len(scores) + 1 + _BLEND_COST)
            if self.started + with_next * (n_folds + self.refit) + later > self.deadline:
                break
        return np.stack(scores)


def _scaled(matrix: sp.csr_matrix, factors: np.ndarray) -> sp.csr_matrix:
    if (factors != 1).any():
        # In pieces, so that the factors are never spread over a copy of the whole matrix.
        for start in range(0, matrix.nnz, _PIECE):
            matrix.data[start : start + _PIECE] *= factors[matrix.indices[start : start + _PIECE]]
    return matrix
