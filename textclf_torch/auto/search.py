"""The search: choose the blocks, score the members, blend them, and fit again on all rows."""

import ctypes
import math
import platform
import time
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from textclf_torch.auto.blend import Blend
from textclf_torch.auto.features import OPTIONAL_BLOCKS, pruning_for
from textclf_torch.auto.judge import Judge
from textclf_torch.auto.members import MEMBERS, PROBE, Member, fit_members, usable
from textclf_torch.auto.trials import Matrix, OutOfFold, Trials
from textclf_torch.errors import ConvergenceWarning
from textclf_torch.features import Counts, TextVectorizer
from textclf_torch.fitting import Fitted, Task
from textclf_torch.labels import LabelSet
from textclf_torch.models.linear import SparseLinear
from textclf_torch.models.thresholds import HeldOut
from textclf_torch.phrasing import count_of
from textclf_torch.settings import Settings
from textclf_torch.training.trainer import FitResult

# Held-out rows that are enough to choose the blocks, and to fit the blend and its thresholds.
_ROWS_FOR_BLOCKS, _ROWS_FOR_BLEND = 6000, 50_000
# The shares of a time budget by which the blocks are chosen, and the members fitted.
_BLOCKS_SHARE, _MEMBERS_SHARE = 0.35, 0.9
# Fitted on all rows, members spread their scores about 4% wider than the folds calibrated for.
_REFIT_SCALE = 0.96


class Found(NamedTuple):
    """`report` has `tried` (a row for each candidate), `chosen` (in words) and `cv` (scores)."""

    vectorizer: TextVectorizer
    fitted: Fitted
    held_out: HeldOut
    report: dict[str, Any]


class Search:
    """`started` is when the time budget began to run, by `time.perf_counter`."""

    def __init__(
        self,
        settings: Settings,
        labels: LabelSet,
        targets: np.ndarray,
        weights: np.ndarray,
        started: float,
    ) -> None:
        self.settings, self.started = settings, started
        self.task = Task(settings, labels)
        # The members' penalties are set for rows of weight 1, so only the ratios may count.
        self.trials = Trials(settings, labels, targets, weights / weights.mean())
        self.tried: list[dict[str, Any]] = []

    def run(self, counts: Counts, features: TextVectorizer | None) -> Found:
        """Search with the user's features as they are, or else among the blocks of `counts`."""
        if platform.libc_ver()[0] == "glibc":
            # It holds on to counting's many small arrays, a quarter of the peak on a large corpus.
            ctypes.CDLL(None).malloc_trim(0)
        if features is None:
            counts = counts.without(self._unhelpful_blocks(counts))
            features = self._features(counts)
        members = usable(MEMBERS, counts.block_names)
        found = self.trials.run(
            "members",
            members,
            features,
            counts,
            enough_rows=_ROWS_FOR_BLEND,
            deadline=self._deadline(_MEMBERS_SHARE),
            judging_seconds=self._judging_seconds,
        )
        judge = Judge(self.trials, found)
        blend, held_out, scores = judge.blend()
        shares = judge.shares(blend)
        for number, member in enumerate(found.members):
            self._note("blend", member, counts, judge.alone(number) | {"share": shares[number]})
        matrix = self.trials.matrix(features, counts, np.arange(len(counts)))
        if not self.task.labels.multilabel:
            blend = Blend(*(part * _REFIT_SCALE for part in blend))
        linear = self._refit(found.members, blend, matrix)

        used = int(np.count_nonzero(blend.weights))
        chosen = f"{count_of(used, 'model')} on {', '.join(counts.block_names)}"
        whole = len(found.members) == len(members)
        reason = "the search ran to its end" if whole else "the time budget cut the search short"
        result = FitResult("blend", None, True, 0, reason, int(linear.table.count_nonzero()))
        self._warn_if_late()
        report = {"tried": self.tried, "chosen": chosen, "cv": scores | {"rows": len(found.rows)}}
        return Found(matrix.vectorizer, Fitted(linear, judge.decision, result), held_out, report)

    def _unhelpful_blocks(self, counts: Counts) -> list[str]:
        """Return the optional blocks that do not lower one SVM's held-out log loss."""
        optional = [name for name in OPTIONAL_BLOCKS if name in counts.block_names]
        deadline, now = self._deadline(_BLOCKS_SHARE), time.perf_counter()
        # Trying them takes several times as long as counting did.
        if not optional or now + 4 * (now - self.started) > deadline:
            return optional
        probes = [
            replace(PROBE, without=tuple(name for name in optional if name != added))
            for added in (None, *optional)
        ]
        features = self._features(counts)
        found = self.trials.run(
            "features",
            probes,
            features,
            counts,
            enough_rows=_ROWS_FOR_BLOCKS,
            deadline=deadline,
            judging_seconds=self._judging_seconds,
        )
        if len(found.members) == 1:
            return optional
        judge = Judge(self.trials, found)
        for number, probe in enumerate(found.members):
            self._note("features", probe, counts, judge.alone(number))
        plain, *others = (row["log_loss"] for row in self.tried)
        helpful = [name for name, loss in zip(optional, others, strict=False) if loss < plain]
        return [name for name in optional if name not in helpful]

    def _features(self, counts: Counts) -> TextVectorizer:
        return TextVectorizer(**counts.settings, **pruning_for(counts, self.task.n_outputs))

    def _refit(self, members: list[Member], blend: Blend, matrix: Matrix) -> SparseLinear:
        """Fit the members that have a weight on all rows, and sum them into one layer."""
        device, weights = self.task.device, blend.weights[blend.weights > 0].tolist()
        members = [member for member, weight in zip(members, blend.weights, strict=True) if weight]
        linear = SparseLinear(len(matrix.factors), self.task.n_outputs, device)
        table, bias = linear.table, linear.bias.detach().copy_(torch.from_numpy(blend.bias))
        fits = fit_members(members, self.settings, self.task.labels, matrix.rows, matrix.blocks)
        hidden = None if self.settings.verbose else True
        bar = tqdm(fits, "refit", len(members), leave=False, disable=hidden)
        for (member, columns), weight in zip(bar, weights, strict=True):
            if columns is None:
                table.add_(member.table, alpha=weight)
            else:
                table.index_add_(
                    0, torch.from_numpy(columns).to(device), member.table, alpha=weight
                )
            bias.add_(member.bias.detach(), alpha=weight)
        table *= torch.from_numpy(matrix.factors).to(device)[:, None]
        if self.task.decision.link == "softmax":
            # Naive Bayes adds a large amount to every label alike, which would fill explanations.
            table -= table.mean(1, keepdim=True)
            bias -= bias.mean()
        return linear

    def _note(self, stage: str, member: Member, counts: Counts, scores: dict[str, float]) -> None:
        blocks = ", ".join(name for name in counts.block_names if name not in member.without)
        unused = "accuracy" if self.task.labels.multilabel else "micro_f1"
        shown = {name: score for name, score in scores.items() if name != unused}
        self.tried.append({"stage": stage, "model": str(member), "features": blocks, **shown})

    def _deadline(self, share: float) -> float:
        return self.started + share * (self.settings.time_budget or math.inf)

    def _judging_seconds(self, found: OutOfFold) -> float:
        """Time the judging of a member, which with hundreds of labels takes longer than its fit."""
        if not self.settings.time_budget:
            return 0.0
        started = time.perf_counter()
        Judge(self.trials, found).alone(0)
        return time.perf_counter() - started

    def _warn_if_late(self) -> None:
        if time.perf_counter() > self._deadline(1.1):
            warnings.warn(
                f"The search took {time.perf_counter() - self.started:.1f} s, which is past "
                f"model.time_budget={self.settings.time_budget:g}. Counting, one fold and one fit "
                "cannot be cut. Raise the budget, or try model=svm.",
                ConvergenceWarning,
                stacklevel=2,
            )
