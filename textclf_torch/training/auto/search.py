"""The search: choose the blocks, score the members, blend them, and fit again on all rows."""

import ctypes
import math
import platform
import time
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tqdm import tqdm

from textclf_torch._core.formatting import count_of
from textclf_torch.data.splits import too_few_to_test
from textclf_torch.errors import ConvergenceWarning
from textclf_torch.features.ngrams.blocks import OPTIONAL_BLOCKS
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.model.model import FitResult, Model
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.fit import TextSettings
from textclf_torch.settings.ngrams import check_ngrams
from textclf_torch.solvers.fits import Solution, decision_for
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.training.auto.blend import Blend
from textclf_torch.training.auto.design import DesignMatrix
from textclf_torch.training.auto.evaluator import BlendEvaluator
from textclf_torch.training.auto.features import pruning_for
from textclf_torch.training.auto.member_scores import MemberScorer, MemberScores
from textclf_torch.training.auto.members import (
    LAST_LAYER,
    MEMBERS,
    PROBE,
    SELF_TRAINED,
    WITH_NAMES,
    Member,
    usable,
)
from textclf_torch.training.device_choice import device_for
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.thresholds import HeldOut

if TYPE_CHECKING:
    from textclf_torch.training.few_labels.learner import FewLabelLearner

# Held-out rows that are enough to choose the blocks, and to fit the blend and its thresholds.
_ROWS_FOR_BLOCKS, _ROWS_FOR_BLEND = 6000, 50_000
# The deadlines for choosing the blocks and for fitting the members, as shares of the time budget.
_BLOCKS_SHARE, _MEMBERS_SHARE = 0.35, 0.95
# Members that are refitted on all rows spread their scores about 4% wider than in the folds.
_REFIT_SCALE = 0.96


class Search:
    """Takes prepared `rows`, and the `perf_counter` time at which the time budget `started`."""

    def __init__(
        self,
        settings: TextSettings,
        rows: LabelledRows,
        started: float,
        learner: "FewLabelLearner | None",
    ) -> None:
        self.settings, self.started, self.learner = settings, started, learner
        self.labels = rows.labels
        self.device = device_for(settings, rows.inputs, rows.labels.n_outputs)
        # The members' penalties are set for rows of weight 1, so scale the weights to a mean of 1.
        self.rows = replace(rows, weights=rows.relative_weights)
        self.tried: list[dict[str, Any]] = []

    @property
    def counts(self) -> Counts:
        return self.rows.inputs.prepared["ngrams"]

    @property
    def block_names(self) -> list[str]:
        encoder, columns = self.settings.encoder, self.settings.feature_columns
        others = {"encoder": encoder, LAST_LAYER: encoder, "columns": columns}
        return [*self.counts.block_names, *(name for name, setting in others.items() if setting)]

    def run(self) -> tuple[Model, HeldOut]:
        """Return the model, with a report in `details.search`, and its out-of-fold probabilities.

        Features that the user gave stay as they are. Otherwise the blocks are chosen first.
        """
        if platform.libc_ver()[0] == "glibc":
            # glibc keeps the small arrays that counting freed: a quarter of a large corpus's peak.
            ctypes.CDLL(None).malloc_trim(0)
        if self.settings.features is None:
            counts = self.counts.without(self._unhelpful_blocks())
            self.rows = replace(self.rows, inputs=self.rows.inputs.with_prepared("ngrams", counts))
        members = usable(MEMBERS, self.block_names)
        if self.learner:
            named = bool(self.learner.name_weights(self.rows).any())
            # The blend leans on its first member when the rows are too few to say otherwise.
            members[:0] = [SELF_TRAINED] * self.learner.spreads + [WITH_NAMES] * named
        scored = self._scorer(members, _MEMBERS_SHARE).run(_ROWS_FOR_BLEND)
        evaluator = BlendEvaluator(self.settings, self.rows, scored)
        blend, held_out, scores = evaluator.blend()
        shares, metrics = evaluator.shares(blend), evaluator.each_alone()
        for member, alone, share in zip(scored.members, metrics, shares, strict=True):
            self._record("blend", member, alone.overall | {"share": share})
        design = DesignMatrix.fit(self._with_features(), self.device, self.learner, self.rows)
        if not self.labels.multilabel:
            blend = Blend(*(part * _REFIT_SCALE for part in blend))
        self.chosen = scored.members, blend
        linear = self._refit(scored.members, blend, design)

        used = int(np.count_nonzero(blend.weights))
        names = [name for name in design.blocks if name != LAST_LAYER]
        chosen = f"{count_of(used, 'model')} on {', '.join(names)}"
        complete = len(scored.members) == len(members)
        reason = "the search ran to its end" if complete else "the time budget cut the search short"
        result = FitResult("blend", None, True, 0, reason, int(linear.table.count_nonzero()))
        self._warn_if_late()
        copies = self.rows.copy_keys(self.settings)
        too_few = too_few_to_test(self.rows.targets, copies, DataSettings.min_class_rows)
        unscored = too_few or (self.rows.hard is not None and self.rows.hard[scored.rows].all())
        cv = None if unscored else scores.overall | {"rows": int(evaluator.reported.sum())}
        model = Solution(linear, result).model(self.settings, design.featurizers, self.labels)
        folds = {
            "rows": np.bincount(scored.folds).tolist(),
            "members": [alone.by_fold for alone in metrics],
            "blend": None if unscored else scores.by_fold,
        }
        model.details.search = {"tried": self.tried, "chosen": chosen, "cv": cv, "folds": folds}
        return model, held_out

    def fit_again(self, rows: LabelledRows) -> Model:
        """Return the blend that `run` chose, fitted on a subset of `self.rows`."""
        design = DesignMatrix.fit(self._with_features(), self.device, self.learner, rows)
        result = FitResult("blend", None, True, 0, "", 0)
        solution = Solution(self._refit(*self.chosen, design), result)
        return solution.model(self.settings, design.featurizers, self.labels)

    def _unhelpful_blocks(self) -> list[str]:
        """Return the optional blocks that do not lower one SVM's held-out log loss."""
        optional = [name for name in OPTIONAL_BLOCKS if name in self.counts.block_names]
        now = time.perf_counter()
        # Trying them takes several times as long as counting did. A GPU's time was mostly start-up.
        needed = 4 * (now - self.started) if self.device.type == "cpu" else 0
        if not optional or now + needed > self._deadline(_BLOCKS_SHARE):
            return optional
        probes = [
            replace(PROBE, without=tuple(name for name in optional if name != added))
            for added in (None, *optional)
        ]
        scored = self._scorer(probes, _BLOCKS_SHARE).run(_ROWS_FOR_BLOCKS)
        if len(scored.members) == 1:
            return optional
        evaluator = BlendEvaluator(self.settings, self.rows, scored)
        for probe, alone in zip(scored.members, evaluator.each_alone(), strict=True):
            self._record("features", probe, alone.overall)
        plain, *others = (row["log_loss"] for row in self.tried)
        helpful = [name for name, loss in zip(optional, others, strict=False) if loss < plain]
        return [name for name in optional if name not in helpful]

    def _scorer(self, members: list[Member], share: float) -> MemberScorer:
        settings, deadline = self._with_features(), self._deadline(share)
        if not any(member.adding for member in members):
            settings = replace(settings, encoder=None, numeric=None, categorical=None)
        timer = self._evaluation_seconds
        return MemberScorer(
            settings, self.device, self.learner, self.rows, members, deadline, timer
        )

    def _with_features(self) -> TextSettings:
        pruning = pruning_for(self.counts, self.labels.n_outputs)
        features = self.settings.features or check_ngrams(**self.counts.settings, **pruning)
        return replace(self.settings, features=features)

    def _refit(self, members: list[Member], blend: Blend, design: DesignMatrix) -> SparseLinear:
        """Fit the members that have a weight on all rows, and sum them into one layer."""
        weights = blend.weights[blend.weights > 0].tolist()
        members = [member for member, weight in zip(members, blend.weights, strict=True) if weight]
        linear = SparseLinear(design.matrix.n_columns, self.labels.n_outputs, self.device)
        table, bias = linear.table, linear.bias.detach().copy_(torch.from_numpy(blend.bias))
        hidden = None if self.settings.verbose else True
        bar = tqdm(design.solve(members), "refit", len(members), leave=False, disable=hidden)
        for solution, member, weight in zip(bar, members, weights, strict=True):
            columns = design.columns(member) or [range(len(table))]
            parts = solution.linear.table.split([len(span) for span in columns])
            for span, part in zip(columns, parts, strict=True):
                table[span.start : span.stop].add_(part, alpha=weight)
            bias.add_(solution.linear.bias.detach(), alpha=weight)
        if design.factors is not None:
            table *= design.factors[:, None]
        if decision_for(self.settings, self.labels).link == "softmax":
            # Naive Bayes adds one large amount to every label, which would swamp explanations.
            table -= table.mean(1, keepdim=True)
            bias -= bias.mean()
        return linear

    def _record(self, stage: str, member: Member, scores: dict[str, float]) -> None:
        blocks = ", ".join(member.blocks(self.block_names))
        unused = "accuracy" if self.labels.multilabel else "micro_f1"
        shown = {name: score for name, score in scores.items() if name != unused}
        self.tried.append({"stage": stage, "model": str(member), "features": blocks, **shown})

    def _deadline(self, share: float) -> float:
        return self.started + share * (self.settings.time_budget or math.inf)

    def _evaluation_seconds(self, scored: MemberScores) -> float:
        """Time a member's evaluation, which with hundreds of labels takes longer than its fit."""
        if not self.settings.time_budget:
            return 0.0
        # A GPU spends its first run loading kernels, so its second run is the one to time.
        for _ in range(1 if self.device.type == "cpu" else 2):
            started = time.perf_counter()
            BlendEvaluator(self.settings, self.rows, scored).alone(0)
        return time.perf_counter() - started

    def _warn_if_late(self) -> None:
        if time.perf_counter() > self._deadline(1.1):
            warnings.warn(
                f"The search took {time.perf_counter() - self.started:.1f} s, which is past "
                f"`time_budget={self.settings.time_budget:g}`. Counting, one fold and one fit "
                'always run. Raise the budget, or try `model="svm"`.',
                ConvergenceWarning,
                stacklevel=2,
            )
