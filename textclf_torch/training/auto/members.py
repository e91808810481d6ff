"""The models that may enter the blend, and the blocks of features that each one uses."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

from textclf_torch.settings.fit import FitSettings

# A member's ranking of the labels settles long before its objective does.
_TOLERANCE = 2e-2
# A part of the encoder's block. With few rows, it can separate topics better than the whole block.
LAST_LAYER = "encoder's last layer"
OTHER_BLOCKS = ("encoder", LAST_LAYER, "columns")


@dataclass(frozen=True)
class Member:
    """One candidate model. Naive Bayes has no `C`, and only it and NBSVM have an `alpha`.

    It uses every n-gram block that is not in `without`, and any other block that is in `adding`.
    A `FewLabelLearner` fits a member that `also` learns from label names or from unlabelled texts.
    """

    model: str
    C: float | None = None
    alpha: float | None = None
    without: tuple[str, ...] = ()
    balanced: bool = False
    adding: tuple[str, ...] = ()
    also: Literal["names", "unlabelled"] | None = None

    def blocks(self, names: Collection[str]) -> list[str]:
        """Return the blocks among `names` that this member uses."""
        ngrams = [name for name in names if name not in (*OTHER_BLOCKS, *self.without)]
        others = [name for name in names if name in self.adding]
        return others if "ngrams" in self.without else ngrams + others

    @property
    def path(self) -> "Member":
        """Members with the same path differ only in C, or in alpha for Naive Bayes."""
        return replace(self, C=None) if self.C else replace(self, alpha=None)

    def __str__(self) -> str:
        if self.also:
            return (
                f"{self.model} with {'label names' if self.also == 'names' else 'unlabelled texts'}"
            )
        name = self.model if self.C else f"{self.model} naive_bayes"
        values = [f"{key}={value:g}" for key in ("C", "alpha") if (value := getattr(self, key))]
        return " ".join([name, *values, *["balanced"] * self.balanced])

    def settings(self, user: FitSettings) -> FitSettings:
        variant: Any = FitSettings.variant if self.C else self.model
        return FitSettings(
            model=self.model if self.C else "naive_bayes",
            variant=variant,
            C=self.C,
            alpha=self.alpha or FitSettings.alpha,
            class_weight="balanced" if self.balanced else None,
            tolerance=_TOLERANCE,
            optimizer=user.optimizer,
            seed=user.seed,
        )


# This member's log loss decides which optional blocks to keep.
PROBE = Member("svm", C=0.5)
# The most useful come first, since a time budget drops members from the end. Logistic members on
# n-grams, BM25, word trigrams and cased characters are absent because they gain nothing across data
# sets. Marking negation would need a list of words for each language.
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
WITH_NAMES = Member("logistic", without=("ngrams",), adding=(LAST_LAYER,), also="names")
SELF_TRAINED = replace(WITH_NAMES, also="unlabelled")


def usable(members: Sequence[Member], blocks: Collection[str]) -> list[Member]:
    """Drop each member that, given these blocks, has no features or repeats another member."""
    ngrams = set(blocks) - set(OTHER_BLOCKS)
    return [
        member
        for member in members
        if (set(member.adding) & set(blocks) if member.adding else set(member.without) < ngrams)
    ]


def paths_of(members: Sequence[Member]) -> list[list[Member]]:
    return [list(path) for _, path in groupby(members, lambda member: member.path)]
