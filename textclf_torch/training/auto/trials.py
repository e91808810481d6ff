"""Members' scores on rows that they did not train on, gathered within a deadline."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.auto.design import Design
from textclf_torch.training.auto.members import Member, paths_of
from textclf_torch.training.out_of_fold import Fold, class_was_seen, out_of_fold, splits_of
from textclf_torch.training.rows import LabelledRows

# Below this many rows a third is too much to hold out, and more folds cost little.
_FEW_ROWS = 3000
# Evaluating the blend takes about as long as evaluating this many members.
_BLEND_COST = 3


class OutOfFold(NamedTuple):
    """`scores` is (members, rows, outputs), on the device of the fits.

    `rows` and `folds` say which row and fold each is, and `seen` whether that fold trained on the
    row's class.
    """

    members: list[Member]
    scores: Tensor
    rows: np.ndarray
    folds: np.ndarray
    seen: np.ndarray


class _Trial(NamedTuple):
    """A fold's features, on the device, of its training rows and of its held-out ones."""

    design: Design
    held_out: BlockMatrix


@dataclass
class Trials:
    """Scores `members` on folds.

    To meet `deadline` with time left to evaluate the scores and to fit on all rows, members are
    dropped from the end of the list, and then folds. The first member always gets one fold, and
    `evaluation_seconds` of those scores is the price of evaluating any member on any fold.
    """

    settings: TextSettings
    device: torch.device
    rows: LabelledRows
    members: Sequence[Member]
    deadline: float
    evaluation_seconds: Callable[[OutOfFold], float]

    def run(self, enough_rows: int) -> OutOfFold:
        """Go through the folds until `enough_rows` have been held out."""
        n_rows, settings = len(self.rows), self.settings
        splits = splits_of(
            self.rows, settings, min(n_rows, 5 if n_rows < _FEW_ROWS else 3), settings.seed
        )
        if self.rows.times is not None:
            # The last split is most like the final fit, so it is the one that must run.
            splits.reverse()
        self.splits = splits[: -(-enough_rows // len(splits[0].held))]
        self.preparing = self.fitting = self.n_fits = 0.0
        folds = self._trials()
        if self.deadline == math.inf:
            return self._found(list(map(partial(self._scores, members=self.members), folds)))
        return self._found(self._scores_in_time(folds))

    def _scores_in_time(self, folds: Iterator[_Trial]) -> list[Tensor]:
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
                torch.cat([part, self._scores(fold, more)])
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

    def _trials(self) -> Iterator[_Trial]:
        """Yield each fold's features when they are asked for, and time their making."""
        fit = partial(Design.fit, self.settings, self.device)
        folds = out_of_fold(self.rows, self.splits, fit, "the search", self.settings.verbose)
        return (self._timed_trial(folds) for _ in self.splits)

    def _timed_trial(self, folds: Iterator[Fold[Design]]) -> _Trial:
        started, fold = time.perf_counter(), next(folds)
        trial = _Trial(fold.fitted, fold.fitted.transform(fold.held.inputs))
        self.preparing += time.perf_counter() - started
        return trial

    def _scores(self, fold: _Trial, members: Sequence[Member]) -> Tensor:
        started, solutions = time.perf_counter(), fold.design.solve(members, fold.held_out)
        scores = torch.stack(list(map(attrgetter("scores"), solutions)))
        self.fitting += time.perf_counter() - started
        self.n_fits += len(members)
        return scores

    def _found(self, parts: list[Tensor]) -> OutOfFold:
        splits, members = self.splits[: len(parts)], list(self.members[: len(parts[0])])
        held = [split.held for split in splits]
        numbers = np.repeat(np.arange(len(held)), [len(part) for part in held])
        seen = class_was_seen(self.rows, splits)
        return OutOfFold(members, torch.cat(parts, 1), np.concatenate(held), numbers, seen)
