"""Build the one feature matrix that all members of the search share, and fit members on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.features.base import Featurizer, Inputs
from textclf_torch.features.device.blocks import matrix_of
from textclf_torch.features.ngrams.blocks import OPTIONAL_BLOCKS
from textclf_torch.settings.fit import TextSettings
from textclf_torch.solvers.fits import Fit, Solution, Targets
from textclf_torch.solvers.solve import solve
from textclf_torch.training.auto.features import OPTIONAL_LENGTH
from textclf_torch.training.auto.members import LAST_LAYER, Member
from textclf_torch.training.featurizing import fit_features
from textclf_torch.training.rows import LabelledRows

if TYPE_CHECKING:
    from textclf_torch.training.few_labels.learner import FewLabelLearner


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """A design matrix. `blocks` maps names to columns, which `factors` has already scaled."""

    settings: TextSettings
    featurizers: list[Featurizer]
    matrix: BlockMatrix
    rows: LabelledRows
    targets: Targets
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
        featurizers, parts = fit_features(settings, rows)
        terms = featurizers[0].terms  # type: ignore[attr-defined]
        names = [block.name for block in terms.blocks]
        edges = list(terms.edges)
        for other in featurizers[1:]:
            names.append(other.kind)
            edges.append(edges[-1] + other.n_features)
        blocks = dict(zip(names, map(range, edges, edges[1:]), strict=False))
        matrix, factors = BlockMatrix.of(parts, device), None
        if (optional := np.isin(names, OPTIONAL_BLOCKS)).any():
            lengths = np.where(optional, OPTIONAL_LENGTH, 1).astype(np.float32)
            factors = torch.from_numpy(lengths.repeat(np.diff(edges))).to(device)
            matrix.sparse.scale_columns(factors)
        for other in featurizers:
            if other.kind == "encoder":
                blocks[LAST_LAYER] = blocks["encoder"][: other.centre.shape[1]]  # type: ignore[attr-defined]
        targets = Targets(rows.labels, rows.targets, device)
        return cls(settings, featurizers, matrix, rows, targets, blocks, factors, learner)

    def transform(self, inputs: Inputs) -> BlockMatrix:
        matrix = matrix_of(self.featurizers, inputs, self.matrix.device)
        if self.factors is not None:
            matrix.sparse.scale_columns(self.factors)
        return matrix

    def solve(
        self, members: Sequence[Member], held_out: BlockMatrix | None = None
    ) -> Iterator[Solution]:
        """Yield each member's solution. Given `held_out`, fits on n-grams alone may stop early."""
        fits = []
        for member in (member for member in members if not member.also):
            settings, columns = member.settings(self.settings), self.columns(member)
            ranking_only = held_out is not None and not member.adding
            fits.append(Fit(settings, self.rows.weights, columns, ranking_only))
        solutions = solve(self.matrix, self.targets, fits, held_out)
        for member in members:
            yield self._learnt(member, held_out) if member.also else next(solutions)

    def _learnt(self, member: Member, held_out: BlockMatrix | None) -> Solution:
        assert self.learner is not None
        block: Any = self.featurizers[1]
        in_fold, self_trained = held_out is not None, member.also == "unlabelled"
        solution = self.learner.member(self.rows, block, self_trained, in_fold, self.matrix.device)
        if held_out is None:
            return solution
        last_layer = held_out.take_columns(np.array(self.blocks[LAST_LAYER]))
        return solution._replace(scores=solution.linear.scores(last_layer))

    def columns(self, member: Member) -> tuple[range, ...] | None:
        """Return the columns that a member uses, or None for all."""
        kept = tuple(self.blocks[name] for name in member.blocks(self.blocks))
        return kept if 0 < sum(map(len, kept)) < self.matrix.n_columns else None
