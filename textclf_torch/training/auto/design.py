"""Build the one feature matrix that all members of the search share, and fit members on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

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


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """A design matrix. `blocks` maps names to columns, which `factors` has already scaled."""

    settings: TextSettings
    featurizers: list[Featurizer]
    matrix: BlockMatrix
    targets: Targets
    row_weights: np.ndarray
    blocks: dict[str, range]
    factors: torch.Tensor | None

    @classmethod
    def fit(cls, settings: TextSettings, device: torch.device, rows: LabelledRows) -> Self:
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
        return cls(settings, featurizers, matrix, targets, rows.weights, blocks, factors)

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
        for member in members:
            settings, columns = member.settings(self.settings), self.columns(member)
            ranking_only = held_out is not None and not member.adding
            fits.append(Fit(settings, self.row_weights, columns, ranking_only))
        return solve(self.matrix, self.targets, fits, held_out)

    def columns(self, member: Member) -> tuple[range, ...] | None:
        """Return the columns that a member uses, or None for all."""
        kept = tuple(self.blocks[name] for name in member.blocks(self.blocks))
        return kept if 0 < sum(map(len, kept)) < self.matrix.n_columns else None
