"""The models that may enter the blend, and how each is fitted on its blocks of one matrix."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from textclf_torch._core.labels import LabelSet
from textclf_torch._core.settings import Settings
from textclf_torch._kernels.products import take_columns
from textclf_torch._kernels.torch_threads import map_torch
from textclf_torch.models.linear import SparseLinear
from textclf_torch.training.device_choice import Work
from textclf_torch.training.linear_fit import MatrixRows, Task, fit_path

# A member's ranking of the labels settles long before its objective does.
_TOLERANCE = 2e-2
# Fits that run at once each keep several copies of their weights, and one of the matrix.
_MOST_AT_ONCE, _NUMBERS_AT_ONCE = 4, 80_000_000
# A part of the encoder's block. With few rows, it alone can tell topics apart better than all.
LAST_LAYER = "encoder's last layer"
OTHER_BLOCKS = ("encoder", LAST_LAYER, "columns")


@dataclass(frozen=True)
class Member:
    """`C` is None for Naive Bayes, and `alpha` for the SVM.

    It takes the blocks of n-grams but those in `without`, and the other blocks in `adding`.
    """

    model: str
    C: float | None = None
    alpha: float | None = None
    without: tuple[str, ...] = ()
    balanced: bool = False
    adding: tuple[str, ...] = ()

    def blocks(self, names: Collection[str]) -> list[str]:
        """Return those of the blocks that it takes."""
        ngrams = [name for name in names if name not in (*OTHER_BLOCKS, *self.without)]
        others = [name for name in names if name in self.adding]
        return others if "ngrams" in self.without else ngrams + others

    @property
    def path(self) -> "Member":
        """What the members share that can be fitted one after another."""
        return replace(self, C=None) if self.C else replace(self, alpha=None)

    def __str__(self) -> str:
        name = self.model if self.C else f"{self.model} naive_bayes"
        values = [f"{key}={value:g}" for key in ("C", "alpha") if (value := getattr(self, key))]
        return " ".join([name, *values, *["balanced"] * self.balanced])

    def settings(self, user: Settings) -> Settings:
        variant: Any = Settings.variant if self.C else self.model
        return Settings(
            model=self.model if self.C else "naive_bayes",
            variant=variant,
            C=self.C,
            alpha=self.alpha or Settings.alpha,
            class_weight="balanced" if self.balanced else None,
            tolerance=_TOLERANCE,
            device=user.device,
            seed=user.seed,
        )


# The member that decides on the optional blocks.
PROBE = Member("svm", C=0.5)
# The most useful first, since a time budget cuts from the end. Logistic members on n-grams, BM25,
# word trigrams and cased characters gain nothing across sets; negation needs each language's words.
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


class FittedMember(NamedTuple):
    """A member's model over the matrix's `columns`, or over all of them."""

    linear: SparseLinear
    columns: np.ndarray | None

    def scores(self, matrix: sp.csr_matrix) -> np.ndarray:
        own = matrix if self.columns is None else take_columns(matrix, self.columns)
        return self.linear.scores(own)


def usable(members: Sequence[Member], blocks: Collection[str]) -> list[Member]:
    """Drop the members that these blocks would leave with nothing, or the same as another."""
    ngrams = set(blocks) - set(OTHER_BLOCKS)
    return [
        member
        for member in members
        if (set(member.adding) & set(blocks) if member.adding else set(member.without) < ngrams)
    ]


def paths_of(members: Sequence[Member]) -> list[list[Member]]:
    return [list(path) for _, path in groupby(members, lambda member: member.path)]


def fit_members(
    members: Sequence[Member],
    user: Settings,
    labels: LabelSet,
    rows: MatrixRows,
    blocks: dict[str, range],
    use: Callable[[FittedMember], Any] = lambda fitted: fitted,
    rough: bool = False,
) -> Iterator[Any]:
    """Yield what `use` makes of each member, in order. `blocks` has each block's columns.

    Paths are fitted side by side: much of one fit, and all of it under 17 labels, takes one core.
    `rough` fits the members on n-grams just well enough to be judged.
    """

    def fit(path: list[Member]) -> list[Any]:
        kept = [blocks[name] for name in path[0].blocks(blocks)]
        columns, own = None, rows
        if 0 < sum(map(len, kept)) < rows.matrix.shape[1]:
            columns = np.concatenate([np.arange(part.start, part.stop) for part in kept])
            own = rows._replace(matrix=take_columns(rows.matrix, columns))
        fits = fit_path(
            [one.settings(user) for one in path], labels, own, rough=rough and not path[0].adding
        )
        return [use(FittedMember(fitted.linear, columns)) for fitted in fits]

    size = max(rows.matrix.shape[1] * len(labels), rows.matrix.nnz // 2, 1)
    at_once = max(1, min(_MOST_AT_ONCE, _NUMBERS_AT_ONCE // size))
    whole = Work(len(rows.targets), rows.matrix.shape[1], rows.matrix.nnz)
    if Task(PROBE.settings(user), labels, whole).device.type != "cpu":
        at_once = 1
    for results in map_torch(fit, paths_of(members), at_once):
        yield from results
