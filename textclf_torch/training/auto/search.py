"""The search behind `model=auto`, from prepared rows to a single linear model.

1. Decide which optional n-gram blocks to keep, by cross-validating one SVM with each.
2. Get out-of-fold scores for each member, which is a candidate model listed in members.py.
3. Fit a blend, which is a weighted sum of the members' scores.
4. Refit the members on all rows. They are all linear, so their weighted sum is one linear layer.
"""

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
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.features.ngrams.terms import OPTIONAL_BLOCKS
from textclf_torch.model.model import FitResult, Model
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.fit import TextSettings
from textclf_torch.solvers.fits import Solution, decision_for
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.training.auto.blend import Blend, BlendEvaluator, HeldOutMetrics, MemberScores
from textclf_torch.training.auto.features import pruned_features
from textclf_torch.training.auto.members import (
    LAST_LAYER,
    MEMBERS,
    PROBE,
    SELF_TRAINED,
    WITH_NAMES,
    DesignMatrix,
    Member,
    MemberScorer,
    usable,
)
from textclf_torch.training.device_choice import device_for
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.thresholds import HeldOut

if TYPE_CHECKING:
    from textclf_torch.training.few_labels.learner import FewLabelLearner

# This many held-out rows are enough to choose the optional blocks, and to fit the blend and its
# thresholds. On a large data set, the remaining folds are skipped.
_ROWS_FOR_BLOCKS, _ROWS_FOR_BLEND = 6000, 50_000
# The deadlines for choosing the blocks and for fitting the members, as shares of the time budget.
_BLOCKS_SHARE, _MEMBERS_SHARE = 0.35, 0.95
# Members that are refitted on all rows give scores about 4% larger than in the folds. The blend is
# scaled by this factor to keep its probabilities calibrated.
_REFIT_SCALE = 0.96


class Search:
    """One run of `model=auto`.

    `rows` must already have their n-gram counts and any encoder vectors. `started` is the
    `perf_counter` time from which `time_budget` is counted. A `learner` adds the members that learn
    from label names and unlabelled texts.
    """

    def __init__(
        self,
        settings: TextSettings,
        rows: LabelledRows,
        started: float,
        learner: "FewLabelLearner | None",
    ) -> None:
        self.settings = settings
        self.started = started
        self.learner = learner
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
        names = list(self.counts.block_names)
        if self.settings.encoder:
            names += ["encoder", LAST_LAYER]
        if self.settings.feature_columns:
            names.append("columns")
        return names

    def run(self) -> tuple[Model, HeldOut]:
        """Run the search, and return the final model and its out-of-fold probabilities.

        The model's `details.search` reports what was tried. If the user set `features`, the search
        uses them unchanged, and does not choose among the optional blocks.
        """
        if platform.libc_ver()[0] == "glibc":
            # Make glibc release the memory that counting the n-grams freed. On a large corpus, that
            # is a quarter of the peak.
            ctypes.CDLL(None).malloc_trim(0)
        if self.settings.features is None:
            counts = self.counts.without(self._unhelpful_blocks())
            self.rows = replace(self.rows, inputs=self.rows.inputs.with_prepared("ngrams", counts))
        candidates = self._candidates()
        scored = self._scorer(candidates, _MEMBERS_SHARE).run(_ROWS_FOR_BLEND)
        members = candidates[: len(scored.scores)]

        evaluator = BlendEvaluator(self.settings, self.rows, scored)
        blend, held_out, blend_metrics = evaluator.blend()
        member_metrics = evaluator.each_alone()
        shares = evaluator.shares(blend)
        for member, metrics, share in zip(members, member_metrics, shares, strict=True):
            self._record("blend", member, metrics.overall | {"share": share})

        design = DesignMatrix.fit(self._with_features(), self.device, self.learner, self.rows)
        if not self.labels.multilabel:
            blend = Blend(blend.weights * _REFIT_SCALE, blend.bias * _REFIT_SCALE)
        self.chosen = members, blend
        linear = self._refit(members, blend, design)
        self._warn_if_late()

        complete = len(members) == len(candidates)
        reason = "the search ran to its end" if complete else "the time budget cut the search short"
        result = FitResult("blend", None, True, 0, reason, int(linear.table.count_nonzero()))
        model = Solution(linear, result).model(self.settings, design.featurizers, self.labels)
        n_used = int(np.count_nonzero(blend.weights))
        block_names = [name for name in design.blocks if name != LAST_LAYER]
        model.details.search = {
            "tried": self.tried,
            "chosen": f"{count_of(n_used, 'model')} on {', '.join(block_names)}",
            **self._cross_validation_report(evaluator, member_metrics, blend_metrics),
        }
        return model, held_out

    def fit_again(self, rows: LabelledRows) -> Model:
        """Refit the members that `run` chose on a subset of the rows, keeping the same blend."""
        design = DesignMatrix.fit(self._with_features(), self.device, self.learner, rows)
        result = FitResult("blend", None, True, 0, "", 0)
        solution = Solution(self._refit(*self.chosen, design), result)
        return solution.model(self.settings, design.featurizers, self.labels)

    def _candidates(self) -> list[Member]:
        """Return the members to try, with the most useful first."""
        # These go first, because the blend favours its first member when there are few rows.
        first = []
        if self.learner and self.learner.spreads:
            first.append(SELF_TRAINED)
        if self.learner and self.learner.name_weights(self.rows).any():
            first.append(WITH_NAMES)
        return first + usable(MEMBERS, self.block_names)

    def _cross_validation_report(
        self, evaluator: BlendEvaluator, members: list[HeldOutMetrics], blend: HeldOutMetrics
    ) -> dict[str, Any]:
        """Return the "cv" and "folds" entries of the search's report.

        The blend's metrics are None where they would mislead: if there are too few rows to test
        on, or if every scored row is marked `hard` (see `LabelledRows`).
        """
        rows, scored = self.rows, evaluator.scored
        copies = rows.copy_keys(self.settings)
        too_few = too_few_to_test(rows.targets, copies, DataSettings.min_class_rows)
        all_hard = rows.hard is not None and rows.hard[scored.rows].all()
        unscored = too_few or all_hard
        return {
            "cv": None if unscored else blend.overall | {"rows": int(evaluator.reported.sum())},
            "folds": {
                "rows": np.bincount(scored.folds).tolist(),
                "members": [metrics.by_fold for metrics in members],
                "blend": None if unscored else blend.by_fold,
            },
        }

    def _unhelpful_blocks(self) -> list[str]:
        """Return the names of the optional n-gram blocks to drop.

        A block is kept only if adding it lowers an SVM's held-out log loss. Blocks that there is
        no time to try are dropped.
        """
        optional = [name for name in OPTIONAL_BLOCKS if name in self.counts.block_names]
        now = time.perf_counter()
        # On a CPU, trying the blocks takes about four times as long as counting the n-grams did. On
        # a GPU the time so far was mostly start-up, so it predicts nothing.
        needed = 4 * (now - self.started) if self.device.type == "cpu" else 0
        if not optional or now + needed > self._deadline(_BLOCKS_SHARE):
            return optional
        probes = [
            replace(PROBE, without=tuple(name for name in optional if name != added))
            for added in (None, *optional)
        ]
        scored = self._scorer(probes, _BLOCKS_SHARE).run(_ROWS_FOR_BLOCKS)
        if len(scored.scores) == 1:
            return optional
        evaluator = BlendEvaluator(self.settings, self.rows, scored)
        for probe, metrics in zip(probes, evaluator.each_alone(), strict=False):
            self._record("features", probe, metrics.overall)
        plain, *others = (row["log_loss"] for row in self.tried)
        helpful = [name for name, loss in zip(optional, others, strict=False) if loss < plain]
        return [name for name in optional if name not in helpful]

    def _scorer(self, members: list[Member], share: float) -> MemberScorer:
        """Return a scorer whose deadline is when the fraction `share` of `time_budget` is used."""
        settings = self._with_features()
        if not any(member.adding for member in members):
            settings = replace(settings, encoder=None, numeric=None, categorical=None)
        return MemberScorer(
            settings,
            self.device,
            self.learner,
            self.rows,
            members,
            deadline=self._deadline(share),
            evaluation_seconds=self._evaluation_seconds,
        )

    def _with_features(self) -> TextSettings:
        """Return the settings, with `features` filled in by the search if the user gave none."""
        features = self.settings.features or pruned_features(self.counts, self.labels.n_outputs)
        return replace(self.settings, features=features)

    def _refit(self, members: list[Member], blend: Blend, design: DesignMatrix) -> SparseLinear:
        """Fit each member with a non-zero weight on `design`, and sum them into one layer."""
        weights = blend.weights[blend.weights > 0].tolist()
        members = [member for member, weight in zip(members, blend.weights, strict=True) if weight]
        linear = SparseLinear(design.matrix.n_columns, self.labels.n_outputs, self.device)
        table = linear.table
        bias = linear.bias.detach().copy_(torch.from_numpy(blend.bias))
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
            # A softmax ignores a constant added to every label. Naive Bayes adds a large one, which
            # would dominate the explanations, so we subtract it.
            table -= table.mean(1, keepdim=True)
            bias -= bias.mean()
        return linear

    def _record(self, stage: str, member: Member, scores: dict[str, float]) -> None:
        """Add a candidate model, its stage of the search and its scores to the report."""
        blocks = ", ".join(member.blocks(self.block_names))
        unused = "accuracy" if self.labels.multilabel else "micro_f1"
        shown = {name: score for name, score in scores.items() if name != unused}
        self.tried.append({"stage": stage, "model": str(member), "features": blocks, **shown})

    def _deadline(self, share: float) -> float:
        return self.started + share * (self.settings.time_budget or math.inf)

    def _evaluation_seconds(self, scored: MemberScores) -> float:
        """Measure how many seconds it takes to compute one member's metrics from its scores.

        The time budget must allow for that: with hundreds of labels, it takes longer than the fit.
        """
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
                f"The model search took {time.perf_counter() - self.started:.1f} s, which is more "
                f"than `time_budget={self.settings.time_budget:g}`. However small the budget is, "
                "the search must count the n-grams, score one model on one fold, and fit the final "
                'model. Raise the budget, or use `model="svm"`, which needs no search.',
                ConvergenceWarning,
                stacklevel=2,
            )
