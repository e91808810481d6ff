"""Members' scores on rows that they did not train on, gathered fold by fold within a deadline."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn.base import clone
from tqdm import tqdm

from textclf_torch.auto.features import OPTIONAL_BLOCKS, OPTIONAL_LENGTH
from textclf_torch.auto.members import Member, fit_members
from textclf_torch.data import folds
from textclf_torch.features import Counts, TextVectorizer
from textclf_torch.fitting import Rows, in_fold
from textclf_torch.labels import LabelSet
from textclf_torch.settings import Settings

# Below this many rows a third is too much to hold out, and more folds cost little.
_FEW_ROWS = 3000
_PIECE = 1 << 20
# Judging the blend takes about as long as judging this many members.
_BLEND_COST = 3


class OutOfFold(NamedTuple):
    """`scores` is (members, rows, outputs). `rows` and `folds` say which row and fold each is."""

    members: list[Member]
    scores: np.ndarray
    rows: np.ndarray
    folds: np.ndarray


class Matrix(NamedTuple):
    """Features fitted on some rows. `factors` has already multiplied the columns of `rows`."""

    vectorizer: TextVectorizer
    rows: Rows
    blocks: dict[str, range]
    factors: np.ndarray

    def transform(self, counts: Counts) -> sp.csr_matrix:
        return _scaled(self.vectorizer.transform_counts(counts), self.factors)


@dataclass
class Trials:
    settings: Settings
    labels: LabelSet
    targets: np.ndarray
    weights: np.ndarray

    def __post_init__(self) -> None:
        n_rows = len(self.targets)
        n_folds = min(n_rows, 5 if n_rows < _FEW_ROWS else 3)
        self.splits = folds(self.targets, n_folds, self.settings.seed)

    def matrix(self, features: TextVectorizer, counts: Counts, rows: np.ndarray) -> Matrix:
        vectorizer = clone(features)
        matrix = vectorizer.fit_counts(counts.take(rows), self.targets[rows])
        terms = vectorizer.fitted_.terms
        names = [block.name for block in terms.blocks]
        blocks = dict(zip(names, map(range, terms.edges, terms.edges[1:]), strict=False))
        factors = terms.per_column(
            np.where(np.isin(names, OPTIONAL_BLOCKS), OPTIONAL_LENGTH, 1).astype(np.float32)
        )
        own = Rows(_scaled(matrix, factors), self.targets[rows], self.weights[rows])
        return Matrix(vectorizer, own, blocks, factors)

    def run(
        self,
        title: str,
        members: Sequence[Member],
        features: TextVectorizer,
        counts: Counts,
        *,
        enough_rows: int,
        deadline: float,
        judging_seconds: Callable[[OutOfFold], float],
    ) -> OutOfFold:
        """Score the members on folds until there are `enough_rows`.

        To meet `deadline` with time left to judge the scores and to fit on all rows, members are
        dropped from the end of the list, and then folds. The first member always gets one fold,
        and `judging_seconds` of those scores is the price of judging any member on any fold.
        """
        splits = self.splits[: -(-enough_rows // len(self.splits[0].held))]
        # A fit on all rows, in units of one fold's.
        refit = len(self.targets) / len(splits[0].train)
        members, judging = list(members), 0.0
        parts: list[np.ndarray] = []
        hidden = None if self.settings.verbose else True
        with tqdm(desc=title, total=len(splits) * len(members), leave=False, disable=hidden) as bar:
            for train, held in splits:
                started = time.perf_counter()
                with in_fold("a fold of model=auto"):
                    matrix = self.matrix(features, counts, train)
                unseen, scores = matrix.transform(counts.take(held)), []
                preparing = time.perf_counter() - started
                fits = fit_members(members, self.settings, self.labels, matrix.rows, matrix.blocks)
                for trained in fits:
                    scores.append(trained.scores(unseen))
                    bar.update()
                    if parts:
                        continue
                    if len(scores) == 1:
                        first = OutOfFold(members[:1], np.stack(scores), held, np.zeros_like(held))
                        judging = judging_seconds(first)
                        started += judging
                    spent = time.perf_counter() - started
                    with_next = spent + (spent - preparing) / len(scores)
                    to_judge = judging * len(splits) * (len(scores) + 1 + _BLEND_COST)
                    if started + with_next * (len(splits) + refit) + to_judge > deadline:
                        break
                del matrix, unseen, fits, trained
                members = members[: len(scores)]
                bar.total = len(splits) * len(members)
                parts.append(np.stack(scores))
                to_judge = judging * (len(parts) + 1) * (len(members) + _BLEND_COST)
                if started + (time.perf_counter() - started) * (2 + refit) + to_judge > deadline:
                    break
        rows = [split.held for split in splits[: len(parts)]]
        numbers = np.repeat(np.arange(len(rows)), [len(part) for part in rows])
        return OutOfFold(members, np.concatenate(parts, 1), np.concatenate(rows), numbers)


def _scaled(matrix: sp.csr_matrix, factors: np.ndarray) -> sp.csr_matrix:
    if (factors != 1).any():
        # In pieces, so that the factors are never spread over a copy of the whole matrix.
        for start in range(0, matrix.nnz, _PIECE):
            matrix.data[start : start + _PIECE] *= factors[matrix.indices[start : start + _PIECE]]
    return matrix
