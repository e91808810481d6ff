"""Collect the members' out-of-fold scores, within a deadline."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.auto.design import DesignMatrix
from textclf_torch.training.auto.members import Member, paths_of
from textclf_torch.training.out_of_fold import Fold, class_was_seen, out_of_fold, splits_of
from textclf_torch.training.rows import LabelledRows

if TYPE_CHECKING:
    from textclf_torch.training.few_labels.learner import FewLabelLearner

# Below this many rows a third is too much to hold out, and more folds cost little.
_FEW_ROWS = 3000
# Evaluating the blend takes about as long as evaluating this many members.
_BLEND_COST = 3


class MemberScores(NamedTuple):
    """`scores` is (members, rows, outputs), on the device of the fits.

    For each scored row, `rows` has its index, `folds` has its fold, and `class_seen` says whether
    that fold trained on its class.
    """

    members: list[Member]
    scores: Tensor
    rows: np.ndarray
    folds: np.ndarray
    class_seen: np.ndarray


class _FoldFeatures(NamedTuple):
    """The features of a fold's training rows and of its held-out rows, on the device."""

    design: DesignMatrix
    held_out: BlockMatrix


@dataclass
class MemberScorer:
    """Scores `members` on folds.

    The `deadline` also covers evaluating the scores and refitting on all rows. To meet it, members
    are dropped from the end of the list, and then folds. The first member always gets one fold.
    `evaluation_seconds` times that fold's evaluation, which is taken as the cost of every other.
    """

    settings: TextSettings
    device: torch.device
    learner: "FewLabelLearner | None"
    rows: LabelledRows
    members: Sequence[Member]
    deadline: float
    evaluation_seconds: Callable[[MemberScores], float]

    def run(self, enough_rows: int) -> MemberScores:
        """Go through the folds until `enough_rows` have been held out."""
        n_rows, settings = len(self.rows), self.settings
        n_folds = min(n_rows, 5 if n_rows < _FEW_ROWS else 3)
        splits = splits_of(self.rows, settings, n_folds, settings.seed)
        if self.rows.times is not None:
            # The last split is most like the final fit, so it is the one that must run.
            splits.reverse()
        self.splits = splits[: -(-enough_rows // len(splits[0].held))]
        self.feature_seconds = self.fit_seconds = self.n_fits = 0.0
        folds = self._fold_features()
        if self.deadline == math.inf:
            return self._combined(list(map(partial(self._scores, members=self.members), folds)))
        return self._combined(self._scores_in_time(folds))

    def _scores_in_time(self, folds: Iterator[_FoldFeatures]) -> list[Tensor]:
        """Keep the folds in memory, and add members in batches while their estimated time fits."""
        first, *waiting = paths_of(self.members)
        kept, parts = [], []
        for fold in folds:
            kept.append(fold)
            parts.append(self._scores(fold, first))
            if len(parts) == 1:
                self.seconds_per_evaluation = self.evaluation_seconds(self._combined(parts))
            if not self._in_time(len(first), len(kept) + 1, len(kept)):
                break
        while len(kept) == len(self.splits):
            totals = accumulate(map(len, waiting))
            n_paths = sum(self._in_time(len(parts[0]) + n, len(kept), len(kept)) for n in totals)
            if not n_paths and waiting and len(waiting[0]) > 1:
                # There may be time for the first members of a path, if not for all of them.
                waiting = [waiting[0][:-1]]
                continue
            if not n_paths:
                break
            # Members differ in cost, so add only about half of what seems affordable.
            n_paths = min(n_paths, max(2, n_paths // 2))
            more, waiting = list(chain(*waiting[:n_paths])), waiting[n_paths:]
            parts = [
                torch.cat([part, self._scores(fold, more)])
                for fold, part in zip(kept, parts, strict=True)
            ]
        return parts

    def _in_time(self, n_members: int, n_folds: int, n_prepared: int) -> bool:
        """Return whether there is time to score, evaluate and refit that many members."""
        one_fold, one_fit = self.feature_seconds / n_prepared, self.fit_seconds / self.n_fits
        scoring = one_fold * (n_folds - n_prepared) + one_fit * (n_members * n_folds - self.n_fits)
        evaluating = self.seconds_per_evaluation * n_folds * (n_members + _BLEND_COST)
        refitting = (one_fold + one_fit * n_members) * len(self.rows) / len(self.splits[0].train)
        return time.perf_counter() + scoring + evaluating + refitting <= self.deadline

    def _fold_features(self) -> Iterator[_FoldFeatures]:
        """Yield each fold's features when they are asked for, and time how long they take."""
        fit = partial(DesignMatrix.fit, self.settings, self.device, self.learner)
        folds = out_of_fold(self.rows, self.splits, fit, "the search", self.settings.verbose)
        return (self._next_fold(folds) for _ in self.splits)

    def _next_fold(self, folds: Iterator[Fold[DesignMatrix]]) -> _FoldFeatures:
        started, fold = time.perf_counter(), next(folds)
        features = _FoldFeatures(fold.fitted, fold.fitted.transform(fold.held.inputs))
        self.feature_seconds += time.perf_counter() - started
        return features

    def _scores(self, fold: _FoldFeatures, members: Sequence[Member]) -> Tensor:
        started, solutions = time.perf_counter(), fold.design.solve(members, fold.held_out)
        scores = torch.stack(list(map(attrgetter("scores"), solutions)))
        self.fit_seconds += time.perf_counter() - started
        self.n_fits += len(members)
        return scores

    def _combined(self, parts: list[Tensor]) -> MemberScores:
        splits, members = self.splits[: len(parts)], list(self.members[: len(parts[0])])
        held = [split.held for split in splits]
        numbers = np.repeat(np.arange(len(held)), [len(part) for part in held])
        seen = class_was_seen(self.rows, splits)
        return MemberScores(members, torch.cat(parts, 1), np.concatenate(held), numbers, seen)
