"""The members of `model=auto`: which there are, how they are fitted, and their out-of-fold scores.

A member is one candidate linear model, such as an SVM with C=0.5 on word n-grams. All members share
one feature matrix. Its columns come in named blocks, such as "words", "characters" or "encoder",
and each member uses some of those blocks.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, groupby
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from textclf_torch._core.compiling import clock
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.intrinsics import LANES
from textclf_torch._kernels.torch_resources import zeros
from textclf_torch.features.base import Featurizer, Inputs
from textclf_torch.features.device.blocks import matrix_of
from textclf_torch.features.ngrams.featurizer import NgramFeaturizer
from textclf_torch.features.ngrams.terms import OPTIONAL_BLOCKS
from textclf_torch.settings.fit import FitSettings, TextSettings, kind_of
from textclf_torch.solvers.fits import Fit, Solution, Targets
from textclf_torch.solvers.optimizers.dual import label_groups
from textclf_torch.solvers.solve import solve
from textclf_torch.training.auto.blend import MemberScores
from textclf_torch.training.auto.features import OPTIONAL_LENGTH
from textclf_torch.training.featurizing import fit_features
from textclf_torch.training.out_of_fold import Fold, class_was_seen, out_of_fold, splits_of
from textclf_torch.training.problems import Problem, by_class
from textclf_torch.training.rows import LabelledRows

# These are imported only by a fit that has an encoder.
if TYPE_CHECKING:
    from textclf_torch.features.encoder.featurizer import EncoderFeaturizer
    from textclf_torch.training.few_labels.learner import FewLabelLearner

# Members are fitted loosely, because the order of their scores settles long before the objective.
_TOLERANCE = 2e-2
# The first columns of the encoder's block. With few rows, the last layer alone can separate topics
# better than all the layers together.
LAST_LAYER = "encoder's last layer"
_NON_NGRAM_BLOCKS = ("encoder", LAST_LAYER, "pairs", "columns")
# With fewer rows than this we use 5 folds, and otherwise 3.
_FEW_ROWS = 3000
# Evaluating the blend takes about as long as evaluating this many members.
_BLEND_COST = 3
_Chooser = Callable[[MemberScores], list[int]]


@dataclass(frozen=True)
class Member:
    """One candidate model: its kind, its hyperparameters, and the feature blocks that it uses.

    A member uses every n-gram block except those in `without`, plus the other blocks in `adding`.
    For example, without=("ngrams",) and adding=("encoder",) mean the encoder alone. If `also` is
    set, a `FewLabelLearner` fits the member, on the label names or the unlabelled texts too. Any
    other member with no `C` is Naive Bayes, and `model` names its variant, such as "complement".
    """

    model: str
    C: float | None = None
    alpha: float | None = None
    without: tuple[str, ...] = ()
    balanced: bool = False
    adding: tuple[str, ...] = ()
    also: Literal["names", "unlabelled"] | None = None
    bias: bool = True

    def blocks(self, names: Collection[str]) -> list[str]:
        """Return the blocks among `names` that this member uses."""
        ngrams = [name for name in names if name not in (*_NON_NGRAM_BLOCKS, *self.without)]
        others = [name for name in names if name in self.adding]
        return others if "ngrams" in self.without else ngrams + others

    @property
    def path(self) -> "Member":
        """This member without its regularisation strength (C, or alpha for Naive Bayes).

        Members with an equal `path` lie on one regularisation path, and are cheap to fit together.
        """
        return replace(self, C=None) if self.C else replace(self, alpha=None)

    def __str__(self) -> str:
        if self.also == "names":
            return f"{self.model} with label names"
        if self.also == "unlabelled":
            return f"{self.model} with unlabelled texts"
        words = [self.model, f"C={self.C:g}" if self.C else "naive_bayes"]
        if self.alpha:
            words.append(f"alpha={self.alpha:g}")
        if self.balanced:
            words.append("balanced")
        return " ".join(words)

    def settings(self, user: FitSettings) -> FitSettings:
        """Return the settings that fit this member, with the `user`'s optimizer and seed."""
        variant: Any = FitSettings.variant if self.C else self.model
        return FitSettings(
            model=self.model if self.C else "naive_bayes",
            variant=variant,
            C=self.C,
            alpha=self.alpha or FitSettings.alpha,
            class_weight="balanced" if self.balanced else None,
            bias=self.bias,
            tolerance=_TOLERANCE,
            optimizer=user.optimizer,
            seed=user.seed,
        )


# The search tries this member with and without each optional block, to decide whether to keep it.
PROBE = Member("svm", C=0.5)
# The most useful members come first, because a time budget drops members from the end. Logistic
# regression on n-grams, BM25, word trigrams and case-sensitive characters are left out because they
# gain nothing across data sets. Marking negation would need a list of words for each language.
MEMBERS = (
    Member("svm", C=0.5),
    Member("svm", C=0.1, without=("ngrams",), adding=("encoder",)),
    Member("svm", C=1, without=("ngrams",), adding=("encoder",)),
    Member("logistic", C=30, without=("ngrams",), adding=(LAST_LAYER,)),
    Member("svm", C=1, without=("ngrams",), adding=("columns",)),
    Member("svm", C=1, without=("characters",), adding=("encoder", "columns")),
    Member("multinomial", alpha=0.003),
    Member("complement", alpha=0.03),
    Member("nbsvm", C=0.1, alpha=1.0),
    Member("nbsvm", C=0.5, alpha=1.0),
    Member("svm", C=0.02, balanced=True),
    Member("nbsvm", C=0.2, alpha=0.1),
    Member("nbsvm", C=0.3, alpha=0.5, without=("characters",)),
    Member("svm", C=0.5, without=("characters",)),
)
# With `text_pair`, these come first. The n-grams of the other members are those of the first text.
PAIR_MEMBERS = tuple(
    Member("svm", C=C, without=("ngrams",), adding=("encoder", "pairs")) for C in (0.1, 0.5)
)
# The members of encoder_shortcuts.py. A gate scales their features, and could not scale a bias.
SECOND_OPINIONS = tuple(
    Member("svm", C=C, without=("ngrams",), adding=("encoder",), bias=False) for C in (0.1, 1)
)
WITH_NAMES = Member("logistic", without=("ngrams",), adding=(LAST_LAYER,), also="names")
SELF_TRAINED = replace(WITH_NAMES, also="unlabelled")


def usable(members: Sequence[Member], blocks: Collection[str]) -> list[Member]:
    """Return the members that are worth fitting when the features consist of these `blocks`.

    A member is dropped if it would have no features, or if its `adding` or `without` would change
    nothing. For example, the SVM without characters is dropped when there is no block of
    characters.
    """
    ngrams = set(blocks) - set(_NON_NGRAM_BLOCKS)

    def is_usable(member: Member) -> bool:
        if member.adding:
            return any(name in blocks for name in member.adding)
        return set(member.without) < ngrams

    return [member for member in members if is_usable(member)]


def _paths_of(members: Sequence[Member]) -> list[list[Member]]:
    """Group consecutive members that differ only in their regularisation strength."""
    return [list(path) for _, path in groupby(members, lambda member: member.path)]


class MemberPart(NamedTuple):
    """The solution of the member with this `number`, for some or all of its `outputs`."""

    number: int
    outputs: slice
    solution: Solution


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """The feature matrix that all members share, built from one set of training rows.

    `blocks` maps each block's name to its columns. The optional n-gram blocks (word pairs and first
    words) are multiplied by `OPTIONAL_LENGTH`. `factors` has each column's multiplier, or is None
    if there are no such blocks.
    """

    settings: TextSettings
    featurizers: list[Featurizer]
    matrix: BlockMatrix
    rows: LabelledRows
    targets: Targets
    weights: np.ndarray
    blocks: dict[str, range]
    factors: torch.Tensor | None
    learner: "FewLabelLearner | None"

    @classmethod
    def fit(
        cls,
        settings: TextSettings,
        device: torch.device,
        learner: "FewLabelLearner | None",
        rows: LabelledRows,
    ) -> Self:
        """Fit the featurizers on `rows`, and build those rows' feature matrix on `device`."""
        featurizers, parts = fit_features(settings, rows)
        terms = cast(NgramFeaturizer, featurizers[0]).terms
        names = [block.name for block in terms.blocks]
        edges = list(terms.edges)
        for other in featurizers[1:]:
            names.append(other.kind)
            edges.append(edges[-1] + other.n_features)
        blocks = dict(zip(names, map(range, edges, edges[1:]), strict=False))
        matrix = BlockMatrix.of(parts, device)
        factors = None
        optional = np.isin(names, OPTIONAL_BLOCKS)
        if optional.any():
            lengths = np.where(optional, OPTIONAL_LENGTH, 1).astype(np.float32)
            factors = torch.from_numpy(lengths.repeat(np.diff(edges))).to(device)
            matrix.sparse.scale_columns(factors)
        if "encoder" in blocks:
            layer_width = cast("EncoderFeaturizer", featurizers[1]).centre.shape[1]
            blocks[LAST_LAYER] = blocks["encoder"][:layer_width]
        matrix, targets, weights = Problem.of(rows, matrix)
        return cls(settings, featurizers, matrix, rows, targets, weights, blocks, factors, learner)

    def transform(self, inputs: Inputs) -> BlockMatrix:
        """Return the features of other rows, with the same columns and scaling as `matrix`."""
        matrix = matrix_of(self.featurizers, inputs, self.matrix.device)
        if self.factors is not None:
            matrix.sparse.scale_columns(self.factors)
        return matrix

    def solve(
        self,
        members: Sequence[Member],
        held_out: BlockMatrix | None = None,
        *,
        approximate: bool = False,
    ) -> Iterator[MemberPart]:
        """Fit each member on this matrix, and yield the solutions part by part, in any order.

        In a fold, `held_out` has the held-out rows' features, and each solution gets its scores on
        them. With `approximate`, members that use only n-grams are fitted with `Fit.approximate`.
        """
        numbers, fits = [], []
        for _, path in groupby(enumerate(members), lambda numbered: numbered[1].path):
            numbered = [(number, member) for number, member in path if not member.also]
            for outputs in self._parts(numbered[0][1]) if numbered else []:
                for number, member in numbered:
                    settings, columns = member.settings(self.settings), self.columns(member)
                    fits.append(
                        Fit(
                            settings,
                            self.weights,
                            columns,
                            approximate and not member.adding,
                            outputs,
                        )
                    )
                    numbers.append(number)
        solutions = solve(self.matrix, self.targets, fits, held_out)
        for number, fit, solution in zip(numbers, fits, solutions, strict=True):
            part = slice(fit.outputs.start, fit.outputs.stop) if fit.outputs else slice(None)
            yield MemberPart(number, part, by_class(solution, self.rows.labels))
        for number, member in enumerate(members):
            if member.also:
                yield MemberPart(number, slice(None), self._solve_with_learner(member, held_out))

    def _parts(self, member: Member) -> Sequence[range | None]:
        """Return the ranges of outputs to fit separately for a member, or [None] for a single fit.

        A CPU solves 16 labels at a time in any case. Fitting them separately from start to end
        means that a solver's several copies of the weights are all small.
        """
        labels, settings = self.rows.labels, member.settings(self.settings)
        separable = (labels.multilabel or kind_of(settings).margins) and not labels.ordered
        if not separable or labels.n_outputs <= LANES or self.matrix.device.type != "cpu":
            return [None]
        return [None] if settings.optimizer == "cg" else label_groups(labels.n_outputs)

    def _solve_with_learner(self, member: Member, held_out: BlockMatrix | None) -> Solution:
        """Fit a member that learns from label names or unlabelled texts as well as the rows."""
        assert self.learner is not None
        solution = self.learner.member(
            self.rows,
            cast("EncoderFeaturizer", self.featurizers[1]),
            self_trained=member.also == "unlabelled",
            in_fold=held_out is not None,
            device=self.matrix.device,
        )
        if held_out is None:
            return solution
        last_layer = held_out.take_columns(np.array(self.blocks[LAST_LAYER]))
        return solution._replace(scores=solution.linear.scores(last_layer))

    def columns(self, member: Member) -> tuple[range, ...] | None:
        """Return the ranges of columns that a member uses, or None if it uses every column."""
        kept = tuple(self.blocks[name] for name in member.blocks(self.blocks))
        return kept if 0 < sum(map(len, kept)) < self.matrix.n_columns else None


class _FoldFeatures(NamedTuple):
    """The features of a fold's training rows and of its held-out rows, on the device."""

    design: DesignMatrix
    held_out: BlockMatrix


@dataclass
class MemberScorer:
    """Cross-validates `members` to get their out-of-fold scores, within a time limit.

    `deadline` is the `clock` time by which this scoring, and also the later evaluation and
    refit on all rows, should end. To meet it, we drop members from the end of the list, and then
    drop folds. The first member is always scored on at least one fold. `evaluation_seconds`
    times the evaluation of one member on one fold, to estimate the rest.
    """

    settings: TextSettings
    device: torch.device
    learner: "FewLabelLearner | None"
    rows: LabelledRows
    members: Sequence[Member]
    deadline: float = math.inf
    evaluation_seconds: Callable[[MemberScores], float] = lambda _: 0.0

    def run(self, enough_rows: int, choose: _Chooser | None = None) -> MemberScores:
        """Return the members' scores, skipping folds once about `enough_rows` rows are held out.

        If the deadline dropped any members, the result covers only the first ones in `members`.
        Without a deadline, `choose` is given the first fold's scores, and returns the indices of
        the members to keep. `members` then has only those.
        """
        settings = self.settings
        n_rows = len(self.rows)
        n_folds = min(n_rows, 5 if n_rows < _FEW_ROWS else 3)
        splits = splits_of(self.rows, settings, n_folds, settings.seed)
        if self.rows.times is not None:
            # The latest split is most like the final fit, so it goes first and is never dropped.
            splits.reverse()
        self.splits = splits[: max(1, round(enough_rows / len(splits[0].held)))]
        self.feature_seconds = self.fit_seconds = self.n_fits = 0.0
        folds = self._fold_features()
        if self.deadline < math.inf:
            return self._combined(self._scores_in_time(folds))
        first = self._scores(next(folds), self.members)
        if choose:
            kept = choose(self._combined([first]))
            first, self.members = first[kept], [self.members[number] for number in kept]
        # `map` frees each fold's features before it builds the next fold's.
        return self._combined([first, *map(partial(self._scores, members=self.members), folds)])

    def _scores_in_time(self, folds: Iterator[_FoldFeatures]) -> list[Tensor]:
        """Return each fold's scores, for as many members and folds as the deadline allows.

        The first regularisation path (see `Member.path`) is scored on as many folds as time allows.
        The folds' features stay in memory, and more members are then added in batches while the
        estimated time allows.
        """
        first, *waiting = _paths_of(self.members)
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
        """Estimate whether scoring `n_members` on `n_folds`, and refitting, meets the deadline.

        `n_prepared` is the number of folds whose features have already been built.
        """
        per_fold = self.feature_seconds / n_prepared
        per_fit = self.fit_seconds / self.n_fits
        scoring = per_fold * (n_folds - n_prepared) + per_fit * (n_members * n_folds - self.n_fits)
        evaluating = self.seconds_per_evaluation * n_folds * (n_members + _BLEND_COST)
        refitting = (per_fold + per_fit * n_members) * len(self.rows) / len(self.splits[0].train)
        return clock() + scoring + evaluating + refitting <= self.deadline

    def _fold_features(self) -> Iterator[_FoldFeatures]:
        """Return an iterator that builds each fold's features on demand, and times that work."""
        fit = partial(DesignMatrix.fit, self.settings, self.device, self.learner)
        folds = out_of_fold(self.rows, self.splits, fit, "the search", self.settings.verbose)
        return (self._next_fold(folds) for _ in self.splits)

    def _next_fold(self, folds: Iterator[Fold[DesignMatrix]]) -> _FoldFeatures:
        started = clock()
        fold = next(folds)
        features = _FoldFeatures(fold.fitted, fold.fitted.transform(fold.held.inputs))
        self.feature_seconds += clock() - started
        return features

    def _scores(self, fold: _FoldFeatures, members: Sequence[Member]) -> Tensor:
        """Fit `members` in one fold, and return their (members, held-out rows, outputs) scores."""
        started = clock()
        shape = len(members), len(fold.held_out), self.rows.labels.n_outputs
        scores = zeros(*shape, device=self.device)
        for number, outputs, solution in fold.design.solve(
            members, fold.held_out, approximate=True
        ):
            assert solution.scores is not None
            scores[number, :, outputs] = solution.scores
        self.fit_seconds += clock() - started
        self.n_fits += len(members)
        return scores

    def _combined(self, parts: list[Tensor]) -> MemberScores:
        """Concatenate `parts`, where `parts[i]` has the members' scores on `self.splits[i]`."""
        splits = self.splits[: len(parts)]
        held = [split.held for split in splits]
        numbers = np.repeat(np.arange(len(held)), [len(part) for part in held])
        seen = class_was_seen(self.rows, splits)
        return MemberScores(
            parts[0] if len(parts) == 1 else torch.cat(parts, 1),
            np.concatenate(held),
            numbers,
            seen,
        )
