"""Members' scores on rows that they did not train on, gathered within a deadline."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from textclf_torch.features.base import Featurizer, Inputs, side_by_side
from textclf_torch.features.ngrams.blocks import OPTIONAL_BLOCKS
from textclf_torch.training.auto.features import OPTIONAL_LENGTH
from textclf_torch.training.auto.members import LAST_LAYER, Member, fit_members, paths_of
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


class _Fold(NamedTuple):
    design: Design
    unseen: sp.csr_matrix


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

    def run(self, enough_rows: int) -> OutOfFold:
        """Go through the folds until `enough_rows` have been held out."""
        n_rows, settings = len(self.rows), self.settings
        splits = splits_of(self.rows, min(n_rows, 5 if n_rows < _FEW_ROWS else 3), settings.seed)
        if self.rows.times is not None:
            # The last split is most like the final fit, so it is the one that must run.
            splits.reverse()
        self.splits = splits[: -(-enough_rows // len(splits[0].held))]
        self.preparing = self.fitting = self.n_fits = 0.0
        folds = out_of_fold(self.rows, self.splits, self._prepare, "the search", settings.verbose)
        if self.deadline == math.inf:
            return self._found(list(map(partial(self._scores, members=self.members), folds)))
        return self._found(self._scores_in_time(folds))

    def _scores_in_time(self, folds: Iterator[_Fold]) -> list[np.ndarray]:
        """Keep the folds, and add members a few at a time, by what the earlier ones have taken."""
        first, *waiting = paths_of(self.members)
        kept, parts = [], []
        for fold in folds:
            kept.append(fold)
            parts.append(self._scores(fold, first))
            if len(parts) == 1:
                self.price = self.evaluation_seconds(self._found(parts))
            if not self._in_time(len(first), len(kept) + 1, len(kept)):
                break
        while len(kept) == len(self.splits):
            totals = accumulate(map(len, waiting))
            n_paths = sum(self._in_time(len(parts[0]) + n, len(kept), len(kept)) for n in totals)
            if not n_paths and waiting and len(waiting[0]) > 1:
                # The start of a path may fit where all of it does not.
                waiting = [waiting[0][:-1]]
                continue
            if not n_paths:
                break
            # Members differ in cost, so no more than about half of what seems affordable.
            n_paths = min(n_paths, max(2, n_paths // 2))
            more, waiting = list(chain(*waiting[:n_paths])), waiting[n_paths:]
            parts = [
                np.concatenate([part, self._scores(fold, more)])
                for fold, part in zip(kept, parts, strict=True)
            ]
        return parts

    def _in_time(self, n_members: int, n_folds: int, n_prepared: int) -> bool:
        """Whether that many members can be scored, evaluated and fitted on all rows."""
        one_fold, one_fit = self.preparing / n_prepared, self.fitting / self.n_fits
        scoring = one_fold * (n_folds - n_prepared) + one_fit * (n_members * n_folds - self.n_fits)
        evaluating = self.price * n_folds * (n_members + _BLEND_COST)
        refitting = (one_fold + one_fit * n_members) * len(self.rows) / len(self.splits[0].train)
        return time.perf_counter() + scoring + evaluating + refitting <= self.deadline

    def _prepare(self, train: Rows, held: Rows) -> _Fold:
        started = time.perf_counter()
        design = Design.fit(self.settings, train)
        fold = _Fold(design, design.transform(held.inputs))
        self.preparing += time.perf_counter() - started
        return fold

    def _scores(self, fold: _Fold, members: Sequence[Member]) -> np.ndarray:
        started, (design, unseen) = time.perf_counter(), fold
        task = self.settings, self.rows.labels, design.rows, design.blocks
        scores = np.stack(
            list(fit_members(members, *task, lambda one: one.scores(unseen), rough=True))
        )
        self.fitting += time.perf_counter() - started
        self.n_fits += len(members)
        return scores

    def _found(self, parts: list[np.ndarray]) -> OutOfFold:
        splits, members = self.splits[: len(parts)], list(self.members[: len(parts[0])])
        held = [split.held for split in splits]
        numbers = np.repeat(np.arange(len(held)), [len(part) for part in held])
        seen = class_was_seen(self.rows, splits)
        return OutOfFold(members, np.concatenate(parts, 1), np.concatenate(held), numbers, seen)


def _scaled(matrix: sp.csr_matrix, factors: np.ndarray) -> sp.csr_matrix:
    if (factors != 1).any():
        # In pieces, so that the factors are never spread over a copy of the whole matrix.
        for start in range(0, matrix.nnz, _PIECE):
            matrix.data[start : start + _PIECE] *= factors[matrix.indices[start : start + _PIECE]]
    return matrix
