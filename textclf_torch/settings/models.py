"""What each model name means."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from textclf_torch._core.validation import refuse

if TYPE_CHECKING:
    from textclf_torch.settings.fit import FitSettings

# These variants of Naive Bayes see whether a term is present, not how often.
PRESENCE_VARIANTS = ("binarized", "bernoulli")


class ModelKind(NamedTuple):
    """One value of `model`.

    `loss` judges one label at a time: a `Loss`, or a key of `objective.losses.LOSSES`. With
    `softmax`, classes that exclude each other share the cross-entropy instead. A model with
    `margins` has scores that are not log-odds. One that is `scaled` multiplies its features by
    Naive Bayes log-count ratios. `weighting` is the default for its n-grams.
    """

    loss: Any
    default_C: float
    softmax: bool = False
    margins: bool = False
    scaled: bool = False
    method: Literal["objective", "naive_bayes", "search"] = "objective"
    weighting: str = "tfidf"

    @property
    def counts_terms(self) -> bool:
        """Whether it tallies terms by label, which needs all rows and no negative feature."""
        return self.scaled or self.method != "objective"


MODELS = {
    "logistic": ModelKind("log_loss", 30.0, softmax=True),
    "ovr": ModelKind("log_loss", 30.0),
    "svm": ModelKind("squared_hinge", 1.0, margins=True),
    "nbsvm": ModelKind("squared_hinge", 1.0, margins=True, scaled=True),
    "naive_bayes": ModelKind(
        "log_loss", 1.0, softmax=True, method="naive_bayes", weighting="counts"
    ),
    "auto": ModelKind("log_loss", 1.0, softmax=True, method="search"),
}


def kind_of(settings: "FitSettings") -> ModelKind:
    if not (isinstance(settings.model, str) and settings.model in MODELS):
        refuse("model", settings.model, f"one of {', '.join(MODELS)}")
    return MODELS[settings.model]
