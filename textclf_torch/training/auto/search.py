"""The search behind `model=auto`, from prepared rows to a single linear model.

1. Decide which optional n-gram blocks to keep, by cross-validating one SVM with each.
2. Get out-of-fold scores for each member, which is a candidate model listed in members.py.
3. Fit a blend, which is a weighted sum of the members' scores.
4. Refit the members on all rows. They are all linear, so their weighted sum is one linear layer.

On a large data set, each step takes shortcuts, which the constants below describe.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tqdm import tqdm

from textclf_torch._core.compiling import clock
from textclf_torch._core.formatting import count_of, listing
from textclf_torch._core.labels import LabelSet
from textclf_torch._kernels.intrinsics import LANES
from textclf_torch._kernels.threads import release_freed_memory
from textclf_torch.data.splits import too_few_to_test
from textclf_torch.errors import ConvergenceWarning, InputError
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
    PAIR_MEMBERS,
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

# A search counts as large if the non-zero counts times the groups of 16 outputs exceed this. Its
# folds would then take seconds, so it takes the shortcuts below.
_LARGE_SEARCH = 8_000_000
# Folds are skipped once about this many rows are held out: to choose the optional blocks, and to
# fit the blend. A `target_*` setting never gets the lower number, because its safety margin shrinks
# with every row.
_ROWS_FOR_BLOCKS, _ROWS_FOR_BLEND, _ROWS_IF_LARGE = 6000, 50_000, 2500
# A large search does not refit a member that has a smaller share of the blend than this.
_MIN_SHARE = 0.05
# A member needs this share to be scored on the remaining folds of a large multilabel search.
_MIN_SHARE_FOR_FOLDS = 0.1
# A large search keeps an optional block only if it lowers the log loss by this fraction.
_MIN_BLOCK_GAIN = 0.005
# The deadlines for choosing the blocks and for fitting the members, as shares of the time budget.
_BLOCKS_SHARE, _MEMBERS_SHARE = 0.35, 0.95
# Members that are refitted on all rows give scores about 4% larger than in the folds. The blend is
# scaled by this factor to keep its probabilities calibrated.
_REFIT_SCALE = 0.96


class Search:
    """One run of `model=auto`.

    `rows` must already have their n-gram counts and any encoder vectors. `started` is the
    `clock` time from which `time_budget` is counted. A `learner` adds the members that learn
    from label names and unlabelled texts. With `all_folds`, a large data set skips no fold either.
    After `run`, `out_of_fold` has the blend's scores, as if it were a single member.
    """

    def __init__(
        self,
        settings: TextSettings,
        rows: LabelledRows,
        started: float,
        learner: "FewLabelLearner | None",
        *,
        all_folds: bool = False,
    ) -> None:
        self.all_folds = all_folds
        self.settings = settings
        self.started = started
        self.learner = learner
        self.labels = rows.labels
        self.device = device_for(settings, rows.inputs, rows.labels.n_outputs)
        # The members' penalties are set for rows of weight 1, so scale the weights to a mean of 1.
        self.rows = replace(rows, weights=rows.relative_weights)
        self.tried: list[dict[str, Any]] = []
        self.dropped_blocks: list[str] = []
        self.is_large = self.counts.nnz * math.ceil(self.labels.n_outputs / LANES) > _LARGE_SEARCH

    @property
    def counts(self) -> Counts:
        return self.rows.inputs.prepared["ngrams"]

    @property
    def block_names(self) -> list[str]:
        names = [name for name in self.counts.block_names if name not in self.dropped_blocks]
        if self.settings.encoder:
            names += ["encoder", LAST_LAYER]
        if self.settings.text_pair:
            names.append("pairs")
        if self.settings.numeric or self.settings.categorical:
            names.append("columns")
        return names

    def run(self) -> tuple[Model, HeldOut]:
        """Run the search, and return the final model and its out-of-fold probabilities.

        The model's `details.search` reports what was tried. If the user set `features`, the search
        uses them unchanged, and does not choose among the optional blocks.
        """
        if self.settings.features is None and self.settings.members:
            named = {block for name in self.settings.members for block in _blocks_in(name)}
            self.dropped_blocks = [name for name in OPTIONAL_BLOCKS if name not in named]
        elif self.settings.features is None:
            self.dropped_blocks = self._unhelpful_blocks()
        candidates, scored = self._score_members()
        members = candidates[: len(scored.scores)]

        evaluator = BlendEvaluator(self.settings, self.rows, scored)
        blend, held_out, blend_metrics = evaluator.blend(_MIN_SHARE if self.is_large else 0)
        self.out_of_fold = scored._replace(scores=blend.apply(scored.scores)[None])
        member_metrics = evaluator.each_alone()
        shares = evaluator.shares(blend)
        for member, metrics, share in zip(members, member_metrics, shares, strict=True):
            self._record("blend", member, metrics.overall | {"share": share})

        self._release_memory()
        design = DesignMatrix.fit(
            self.settings_with_features(), self.device, self.learner, self.rows
        )
        if not self.labels.multilabel:
            blend = Blend(blend.weights * _REFIT_SCALE, blend.bias * _REFIT_SCALE)
        self.chosen = members, blend
        linear = self._refit(members, blend, design)
        self._warn_if_late()

        complete = len(members) == len(candidates)
        reason = "the search ran to its end" if complete else "the time budget cut the search short"
        result = FitResult("blend", None, True, 0, reason, linear.count_nonzero())
        model = Solution(linear, result).model(self.settings, design.featurizers, self.labels)
        n_used = int(np.count_nonzero(blend.weights))
        block_names = [name for name in design.blocks if name != LAST_LAYER]
        model.details.search = {
            "tried": self.tried,
            "chosen": f"{count_of(n_used, 'model')} on {', '.join(block_names)}",
            **cross_validation_report(evaluator, self.rows, member_metrics, blend_metrics),
        }
        return model, held_out

    def fit_again(self, rows: LabelledRows) -> Model:
        """Refit the members that `run` chose on a subset of the rows, keeping the same blend."""
        design = DesignMatrix.fit(self.settings_with_features(), self.device, self.learner, rows)
        result = FitResult("blend", None, True, 0, "", 0)
        solution = Solution(self._refit(*self.chosen, design), result)
        return solution.model(self.settings, design.featurizers, self.labels)

    def _candidates(self) -> list[Member]:
        """Return the members to try, with the most useful first."""
        # These go first, because the blend favours its first member when there are few rows.
        first: list[Member] = []
        if self.settings.text_pair:
            first += PAIR_MEMBERS
        if self.learner and self.learner.spreads:
            first.append(SELF_TRAINED)
        if self.learner and self.learner.name_weights(self.rows).any():
            first.append(WITH_NAMES)
        members = first + usable(MEMBERS, self.block_names)
        if not (wanted := self.settings.members):
            return members
        names = [f"{member} on {'+'.join(member.blocks(self.block_names))}" for member in members]
        chosen = [member for member, name in zip(members, names, strict=True) if name in wanted]
        if not chosen:
            raise InputError(
                "`members` names none of the candidates for this data, which are: "
                f"{listing(names)}."
            )
        return chosen

    def _score_members(self) -> tuple[Sequence[Member], MemberScores]:
        """Return the members, and the out-of-fold scores of as many as there was time for.

        A large search on single labels scores every member on just one fold. A multilabel bias or
        threshold is tuned on its label's own held-out rows, and a rare label needs every fold for
        that. So a large multilabel search drops weak members instead: first on a sample of the
        labels, and again after the first fold. A time budget drops members in its own way.
        """
        members, labels = self._candidates(), self.labels
        drops_members = self.is_large and labels.multilabel and not self.settings.time_budget
        if drops_members and len(labels) > LANES:
            sample = _with_some_labels(self.rows, LANES * math.ceil(len(labels) / LANES / 8))
            scored = self._scorer(members, _MEMBERS_SHARE, sample).run(_ROWS_IF_LARGE)
            evaluator = BlendEvaluator(self.settings, sample, scored)
            for member, metrics in zip(members, evaluator.each_alone(), strict=True):
                self._record("screening", member, metrics.overall)
            members = [members[number] for number in self._strong(sample, _MIN_SHARE, scored)]
        needs_all_folds = self.all_folds or labels.multilabel or self.settings.targets.by_metric()
        n_rows = _ROWS_IF_LARGE if self.is_large and not needs_all_folds else _ROWS_FOR_BLEND
        scorer = self._scorer(members, _MEMBERS_SHARE, self.rows)
        choose = partial(self._strong, self.rows, _MIN_SHARE_FOR_FOLDS) if drops_members else None
        scored = scorer.run(n_rows, choose)
        return scorer.members, scored

    def _strong(self, rows: LabelledRows, min_share: float, scored: MemberScores) -> list[int]:
        """Return the indices of the members that earn at least `min_share` of a blend."""
        shares = BlendEvaluator(self.settings, rows, scored).first_shares()
        return np.flatnonzero(shares >= min(min_share, shares.max())).tolist()

    def _unhelpful_blocks(self) -> list[str]:
        """Return the names of the optional n-gram blocks to drop.

        A block is kept only if adding it lowers an SVM's held-out log loss. Blocks that there is
        no time to try are dropped.
        """
        optional = [name for name in OPTIONAL_BLOCKS if name in self.counts.block_names]
        now = clock()
        # On a CPU, trying the blocks takes about four times as long as counting the n-grams did. On
        # a GPU the time so far was mostly start-up, so it predicts nothing.
        needed = 4 * (now - self.started) if self.device.type == "cpu" else 0
        if not optional or now + needed > self._deadline(_BLOCKS_SHARE):
            return optional
        probes = [
            replace(PROBE, without=tuple(name for name in optional if name != added))
            for added in (None, *optional)
        ]
        rows = _sample_for_probes(self.rows, self.settings.seed) if self.is_large else self.rows
        scorer = self._scorer(probes, _BLOCKS_SHARE, rows)
        scored = scorer.run(_ROWS_IF_LARGE if self.is_large else _ROWS_FOR_BLOCKS)
        if len(scored.scores) == 1:
            return optional
        evaluator = BlendEvaluator(self.settings, rows, scored)
        for probe, metrics in zip(probes, evaluator.each_alone(), strict=False):
            self._record("features", probe, metrics.overall)
        plain, *others = (row["log_loss"] for row in self.tried)
        to_beat = plain * (1 - _MIN_BLOCK_GAIN) if self.is_large else plain
        helpful = [name for name, loss in zip(optional, others, strict=False) if loss < to_beat]
        return [name for name in optional if name not in helpful]

    def _scorer(self, members: list[Member], share: float, rows: LabelledRows) -> MemberScorer:
        """Return a scorer whose deadline is when the fraction `share` of `time_budget` is used."""
        self._release_memory()
        settings = self.settings_with_features()
        if not any(member.adding for member in members):
            settings = replace(
                settings, encoder=None, text_pair=None, numeric=None, categorical=None
            )
        return MemberScorer(
            settings,
            self.device,
            self.learner,
            rows,
            members,
            deadline=self._deadline(share),
            evaluation_seconds=partial(self._evaluation_seconds, rows),
        )

    def settings_with_features(self) -> TextSettings:
        """Return the settings, with `features` filled in by the search if the user gave none."""
        features = self.settings.features or pruned_features(
            self.counts, self.labels.n_outputs, self.dropped_blocks
        )
        return replace(self.settings, features=features)

    def _refit(self, members: Sequence[Member], blend: Blend, design: DesignMatrix) -> SparseLinear:
        """Fit each member with a non-zero weight on `design`, and sum them into one layer."""
        weights = blend.weights[blend.weights > 0].tolist()
        members = [member for member, weight in zip(members, blend.weights, strict=True) if weight]
        linear = SparseLinear(design.matrix.n_columns, self.labels.n_outputs, self.device)
        table = linear.table
        bias = linear.bias.detach().copy_(torch.from_numpy(blend.bias))
        hidden = None if self.settings.verbose else True
        total = len(members) * len(bias)
        with tqdm(desc="refit", total=total, leave=False, disable=hidden) as bar:
            for number, outputs, solution in design.solve(members, approximate=self.is_large):
                fitted, weight = solution.linear, weights[number]
                columns = design.columns(members[number]) or [range(len(table))]
                parts = fitted.table.split([len(span) for span in columns])
                for span, part in zip(columns, parts, strict=True):
                    table[span.start : span.stop, outputs].add_(part, alpha=weight)
                bias[outputs].add_(fitted.bias.detach(), alpha=weight)
                bar.update(fitted.out_features)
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

    def _release_memory(self) -> None:
        if self.is_large:
            release_freed_memory()

    def _deadline(self, share: float) -> float:
        return self.started + share * (self.settings.time_budget or math.inf)

    def _evaluation_seconds(self, rows: LabelledRows, scored: MemberScores) -> float:
        """Measure how many seconds it takes to compute one member's metrics from its scores.

        The time budget must allow for that: with hundreds of labels, it takes longer than the fit.
        """
        if not self.settings.time_budget:
            return 0.0
        # A GPU spends its first run loading kernels, so its second run is the one to time.
        for _ in range(1 if self.device.type == "cpu" else 2):
            started = clock()
            BlendEvaluator(self.settings, rows, scored).alone(0)
        return clock() - started

    def _warn_if_late(self) -> None:
        if clock() > self._deadline(1.1):
            warnings.warn(
                f"The model search took {clock() - self.started:.1f} s, which is more "
                f"than `time_budget={self.settings.time_budget:g}`. However small the budget is, "
                "the search must count the n-grams, score one model on one fold, and fit the final "
                'model. Raise the budget, or use `model="svm"`, which needs no search.',
                ConvergenceWarning,
                stacklevel=2,
            )


def cross_validation_report(
    evaluator: BlendEvaluator,
    rows: LabelledRows,
    members: list[HeldOutMetrics],
    blend: HeldOutMetrics,
) -> dict[str, Any]:
    """Return the "cv" and "folds" entries of the search's report.

    The blend's metrics are None where they would mislead: if there are too few rows to test
    on, or if every scored row is marked `hard` (see `LabelledRows`).
    """
    scored = evaluator.scored
    copies = rows.copy_keys(evaluator.settings)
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


def _blocks_in(member: str) -> list[str]:
    """Return the blocks in a name of the setting `members`, such as "svm C=1 on words+encoder"."""
    return member.rpartition(" on ")[2].split("+")


def _sample_for_probes(rows: LabelledRows, seed: int) -> LabelledRows:
    """Return a part of a large data set that is enough to judge the optional blocks on.

    It has enough random rows for one fold of three to hold out `_ROWS_IF_LARGE`. Multilabel rows
    keep only 16 labels, which a CPU fits in a single pass.
    """
    chosen = np.random.default_rng(seed).permutation(len(rows))[: 3 * _ROWS_IF_LARGE]
    rows = rows.take(np.sort(chosen))
    return _with_some_labels(rows, LANES) if rows.labels.multilabel else rows


def _with_some_labels(rows: LabelledRows, n_labels: int) -> LabelledRows:
    """Keep `n_labels` labels of multilabel rows, spread from the most frequent to the rarest.

    Frequent labels are sampled more densely, because they have most of the examples.
    """
    by_frequency = np.argsort(-rows.support, kind="stable")
    if len(by_frequency) <= n_labels:
        return rows
    steps = np.arange(n_labels)
    ranks = steps + ((len(by_frequency) - n_labels) * (steps / n_labels) ** 2).astype(int)
    kept = np.sort(by_frequency[ranks])
    labels = LabelSet(rows.labels.classes[kept], rows.labels.form)
    return replace(rows, labels=labels, targets=np.ascontiguousarray(rows.targets[:, kept]))
