"""The kinds of model, and the settings of a fit, which the estimators take as arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from msgspec import Meta

from textclf_torch._core.validation import (
    Count,
    Device,
    Fraction,
    Positive,
    Seed,
    Share,
    checked,
    refuse,
)
from textclf_torch.settings.declaration import Condition, Keyword, PathName, setting, settings_of
from textclf_torch.settings.instantiate import is_custom

DEFAULT_WEIGHT_DECAY = 1e-5
# These variants of Naive Bayes use only whether a term occurs in a text, and not how often.
PRESENCE_VARIANTS = ("binarized", "bernoulli")

Metric = Literal["accuracy", "micro_f1", "macro_f1"]
ClassWeight = Annotated[
    Literal["balanced"] | Mapping[Any, Positive] | None,
    Meta(description='balanced, or weights above 0 by label, such as `class_weight={"spam": 5}`'),
]
Names = Annotated[list[str] | str | None, Meta(description="a column's name, or a list of names")]
_Settings = TypeVar("_Settings", bound="FitSettings")
_Variant = Literal["multinomial", "binarized", "bernoulli", "complement"]
_Penalty = Literal["l2", "l1", "elastic_net", "weight_decay", "none"]
_Schedule = Literal["linear", "cosine", "constant"]
_Pooling = Literal["mean", "cls", "max", "last"]
_Precision = Literal["auto", "float32", "bfloat16", "int8"]


class ModelKind(NamedTuple):
    """What one value of the `model` setting means for training.

    `loss` is the one-vs-rest loss that is applied to each label's score: a `Loss`, or a key of
    `LOSSES` in `solvers/objective/losses.py`. If `softmax` is set, multiclass data uses softmax
    cross-entropy in place of one binary loss for each class. `margins` means that the scores are
    SVM margins and not log-odds. `scaled` multiplies the features by Naive Bayes log-count ratios,
    as NBSVM does. `method` says how the weights are found: by minimising an objective, in closed
    form, or by the search of `model="auto"`. `weighting` is the default weighting of the n-grams.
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
        """Whether training sums each term's counts by label, as Naive Bayes does.

        Such a model needs all rows in memory, and features that are never negative.
        """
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
    """Look up `settings.model` in `MODELS`, and raise InputError for an unknown name."""
    if not (isinstance(settings.model, str) and settings.model in MODELS):
        refuse("model", settings.model, f"one of {', '.join(MODELS)}")
    return MODELS[settings.model]


def takes_minibatches(settings: "FitSettings") -> bool:
    """Whether the optimizer trains on minibatches, as SGD, Adam and custom optimizers do."""
    return settings.optimizer not in ("auto", "cg", "lbfgs")


def as_names(setting_name: str, names: Any) -> list[str]:
    """Return the value of a setting that takes one column, several or none, as a list."""
    names = checked(setting_name, names, Names)
    return [names] if isinstance(names, str) else list(names or ())


def loosened(settings: _Settings, tolerance: float = 1e-3) -> _Settings:
    """Return the settings with at least this tolerance, so that the solver stops sooner.

    This is for temporary models, such as those of folds, whose scores are only used for tuning.
    """
    return replace(settings, tolerance=max(settings.tolerance, tolerance))


def _takes_no_optimizer(settings: "FitSettings") -> bool:
    # The members of model="auto" can be told to use the batched solver, but no other.
    method = kind_of(settings).method
    return method != "objective" and not (method == "search" and settings.optimizer == "cg")


# The cases in which a setting would have no effect. Each setting lists its cases as `ignored`.
_NO_OBJECTIVE = Condition(lambda s: kind_of(s).method != "objective", "with {model}")
_NO_OPTIMIZER = Condition(_takes_no_optimizer, "with {model}")
_NOT_BAYES = Condition(lambda s: kind_of(s).method != "naive_bayes", "with {model}")
_NO_COUNTS = Condition(lambda s: _NOT_BAYES.holds(s) and not kind_of(s).scaled, "with {model}")
_SEARCH = Condition(lambda s: kind_of(s).method == "search", "with {model}")
_NO_SEARCH = Condition(lambda s: kind_of(s).method != "search", "with {model}")
_NO_PENALTY = Condition(lambda s: s.penalty == "none", "with {penalty}")
_DECAY = Condition(lambda s: s.penalty == "weight_decay", "with {penalty}, which takes `strength`")
_NOT_ELASTIC = Condition(lambda s: s.penalty != "elastic_net", "with {penalty}")
_MINIBATCHES = Condition(takes_minibatches, "with {optimizer}, which runs for `epochs`")
_FULL_BATCH = _NO_OBJECTIVE, Condition(lambda s: not takes_minibatches(s), "with {optimizer}")
_CUSTOM = Condition(
    lambda s: is_custom(s.optimizer),
    "with {optimizer}, whose arguments must be given together with its class",
)
_NO_MOMENTUM = (
    _NO_OBJECTIVE,
    _CUSTOM,
    Condition(lambda s: s.optimizer != "sgd", "with {optimizer}"),
    Condition(lambda s: s.lazy, "with {lazy}"),
)


class LabelTarget(NamedTuple):
    """The precision or recall that a label's threshold is tuned to reach."""

    metric: Literal["precision", "recall"]
    value: float


class DecisionTargets(NamedTuple):
    """The `target_*` settings as one record.

    `for_label` is the target precision or recall. `accuracy` is `target_accuracy`: the model
    abstains on its least confident rows until the remaining predictions are this accurate.
    """

    for_label: LabelTarget | None
    accuracy: float | None

    def by_metric(self) -> dict[str, float]:
        """Return the targets that are set, as in {"recall": 0.9}."""
        targets: dict[str, float] = {}
        if self.for_label:
            targets[self.for_label.metric] = self.for_label.value
        if self.accuracy is not None:
            targets["accuracy"] = self.accuracy
        return targets


@dataclass(kw_only=True, eq=False, repr=False)
class FitSettings:
    """The settings that apply to every fit, whether its input is text or a feature matrix."""

    model: Keyword = setting("model.name", "logistic")
    """The kind of model: "logistic", "ovr", "svm", "nbsvm", "naive_bayes" or "auto". "auto"
    chooses several models on the training rows, and blends them into one calibrated layer."""
    class_weight: ClassWeight = setting("model.class_weight", None)
    """Either "balanced", or weights by label, as in `class_weight={"spam": 5}`. A label that is not
    listed has a weight of 1."""
    resample: Literal["over", "under"] | None = setting(
        "model.resample", None, conflicts=["class_weight"], ignored=[_SEARCH]
    )
    """Make the classes equally large: "over" repeats rows of the small classes, and "under" drops
    rows of the large classes."""
    bias: bool = setting("model.bias", True, ignored=[_NO_OBJECTIVE])
    """Fit an intercept, which is never penalised."""
    variant: _Variant = setting("model.variant", "multinomial", ignored=[_NOT_BAYES])
    """The kind of Naive Bayes."""
    alpha: Positive = setting("model.alpha", 1.0, ignored=[_NO_COUNTS])
    """The add-alpha smoothing of "naive_bayes" and "nbsvm"."""
    metric: Metric = setting("model.metric", "accuracy")
    """The score that `model="auto"` and multilabel thresholds aim to raise."""
    time_budget: Positive | None = setting("model.time_budget", None, ignored=[_NO_SEARCH])
    """The seconds that `model="auto"` may search for."""
    members: list[str] | None = setting("model.members", None, ignored=[_NO_SEARCH])
    """The only candidate models that `model="auto"` may blend, each as in "svm C=0.5 on
    words+characters". The update command sets this for its setting reuse_choices."""
    max_megabytes: Positive | None = setting("model.max_megabytes", None)
    """Prune and quantize the n-grams until the saved model fits in this many million bytes."""

    loss: Any = setting("loss.name", "auto", ignored=[_NO_OBJECTIVE])
    """With "auto", the loss is the usual one for the kind of model. "focal" takes loss.gamma,
    "label_smoothing" takes loss.smoothing, and "custom" imports loss._target_. In Python, this may
    also be a function."""
    penalty: _Penalty = setting("penalty.name", "l2", ignored=[_NO_OBJECTIVE])
    """The penalty on the weights. "weight_decay" is L2, but is set with `strength` and not `C`."""
    C: Positive | None = setting("penalty.C", None, ignored=[_NO_OBJECTIVE, _NO_PENALTY, _DECAY])
    """The inverse of the penalty's strength, as in scikit-learn. The default is 30, or 1 for an
    SVM."""
    strength: Positive | None = setting(
        "penalty.strength", None, conflicts=["C"], ignored=[_NO_OBJECTIVE, _NO_PENALTY]
    )
    """The penalty's strength on the scale of PyTorch's weight decay, which is 1 / (C * rows). With
    the "weight_decay" penalty, the default is 1e-5."""
    l1_ratio: Fraction = setting("penalty.l1_ratio", 0.5, ignored=[_NO_OBJECTIVE, _NOT_ELASTIC])
    """The share of "elastic_net" that is L1."""

    optimizer: Any = setting("optimizer.name", "auto", ignored=[_NO_OPTIMIZER])
    """With "auto", the fastest solver is chosen. The others are "cg", "lbfgs", "sgd", "adam" and
    "custom", which imports optimizer._target_. In Python, this may also be a torch.optim class."""
    lr: Positive | None = setting("optimizer.lr", None, ignored=_FULL_BATCH)
    """The learning rate. By default it is computed from the norms of the feature vectors. A custom
    optimizer keeps its own default."""
    momentum: Share = setting("optimizer.momentum", 0.9, ignored=_NO_MOMENTUM)
    """The momentum of "sgd"."""
    schedule: _Schedule = setting("optimizer.schedule", "linear", ignored=_FULL_BATCH)
    """How the learning rate decays."""
    lazy: bool = setting("optimizer.lazy", False, ignored=[*_FULL_BATCH, _CUSTOM])
    """Update only the weights of the features that occur in each minibatch. This is faster on a CPU
    when there are very many features."""
    tolerance: Positive = setting(
        "optimizer.tolerance", 1e-5, ignored=[_NO_OBJECTIVE, _MINIBATCHES]
    )
    """A full-batch solver stops when the objective is within this share of its minimum."""

    device: Device = setting("trainer.device", "auto")
    """Where to train: "cpu", "cuda" or "cuda:N". "auto" takes a GPU if the work is large."""
    epochs: Count | None = setting("trainer.epochs", None, ignored=[_NO_OBJECTIVE])
    """The number of epochs, or the most iterations that a full-batch solver may take."""
    batch_size: Count = setting("trainer.batch_size", 256, ignored=_FULL_BATCH)
    """The rows in a minibatch."""
    patience: Count | None = setting("trainer.patience", None, ignored=[_NO_OBJECTIVE])
    """Stop after this many epochs with no better validation loss, and keep the best weights."""

    positive: Any = setting("decision.positive", None)
    """The label that a threshold or a target applies to. It is inferred if the labels are 0/1,
    true/false or yes/no. In a multilabel task, the default is every label."""
    threshold: Fraction | None = setting("decision.threshold", None)
    """Predict the `positive` label when its probability is at least this."""
    target_precision: Fraction | None = setting(
        "decision.target_precision", None, conflicts=["threshold"]
    )
    """Tune the threshold on held-out training rows, so that it reaches this precision."""
    target_recall: Fraction | None = setting(
        "decision.target_recall", None, conflicts=["threshold", "target_precision"]
    )
    """Tune the threshold on held-out training rows, so that it reaches this recall."""
    target_accuracy: Fraction | None = setting("decision.target_accuracy", None)
    """Abstain on the least confident rows, so that the other answers reach this accuracy."""
    out_of_scope: Any = setting("decision.out_of_scope", None)
    """The label that means "none of these". The model predicts it when no other label scores
    high enough. The cutoff is tuned on held-out rows, some of which must have this label."""
    calibrate: bool = setting("decision.calibrate", False)
    """Calibrate the probabilities on held-out training rows, before anything else is tuned."""

    group_duplicates: bool = setting("data.group_duplicates", True)
    """Keep copies of a text on one side of every split, and count held-out copies once."""
    group_near_duplicates: bool = setting("data.group_near_duplicates", True)
    """Treat texts as copies even if they differ in a link, a handle, a number or a few words. Turn
    this off if such details decide the label."""
    seed: Seed = setting("seed", 0)
    """The seed of shuffling, resampling and the folds that are used for tuning. It does not change
    which rows are held out for testing."""
    verbose: Any = setting(None, False)
    """Show progress bars."""

    @property
    def targets(self) -> DecisionTargets:
        for_label = None
        if self.target_precision is not None:
            for_label = LabelTarget("precision", self.target_precision)
        elif self.target_recall is not None:
            for_label = LabelTarget("recall", self.target_recall)
        return DecisionTargets(for_label, self.target_accuracy)


@dataclass(kw_only=True, eq=False, repr=False)
class TextSettings(FitSettings):
    """`FitSettings`, plus the settings for text: n-grams, an encoder and extra feature columns."""

    features: Any = setting(None, None)
    """A TextVectorizer. By default the features are TF-IDF of words and bigrams, or counts for
    Naive Bayes, and `model="auto"` chooses its own."""
    exact_weights: bool = setting("model.exact_weights", False, conflicts=["max_megabytes"])
    """Keep the exact weights of a large model. By default they are rounded, which changes log-odds
    by about 0.01 and makes the saved model many times smaller."""
    encoder: PathName | None = setting("encoder.model", None)
    """Add a frozen pretrained encoder: "small", "base", "multilingual", a Hub id or a folder."""
    encoder_revision: str | None = setting("encoder.revision", None, needs="encoder")
    """A commit, branch or tag on the Hub. The saved model pins the commit."""
    encoder_pooling: _Pooling | None = setting("encoder.pooling", None, needs="encoder")
    """How tokens become one vector. By default it is what the encoder's files say, or the mean."""
    encoder_prefix: str | None = setting("encoder.prefix", None, needs="encoder")
    """Text to put before each text. By default it is the encoder's own prompt."""
    encoder_max_tokens: Count = setting("encoder.max_tokens", 1024, needs="encoder")
    """How many tokens of a text the encoder reads. A warning counts the texts that are cut."""
    encoder_precision: _Precision = setting("encoder.precision", "auto", needs="encoder")
    """The encoder's number type. "auto" uses bfloat16 if the hardware supports it and the
    probabilities barely change, and otherwise float32. "int8" is the fastest on an x86 CPU."""
    encoder_shortcuts: bool = setting(
        "encoder.shortcuts", True, needs="encoder", ignored=[_NO_SEARCH]
    )
    """If encoding would take minutes on a CPU, let `model="auto"` encode only the texts that the
    n-grams are unsure of, and only the start and end of each."""
    encoder_copy: bool = setting("encoder.copy", False, needs="encoder")
    """Save the encoder's files with the model, so that it works offline."""
    encoder_distill: bool = setting("encoder.distill", False, needs="encoder")
    """Train a model with the encoder, let it label the `unlabelled` texts, and save an n-gram model
    that is trained on those labels. The saved model needs no encoder."""
    numeric: Names = setting("data.numeric", None)
    """Columns of numbers to use as features, as in `numeric=["age", "rating"]`."""
    categorical: Names = setting("data.categorical", None)
    """Columns of categories to use as features."""
    text_pair: str | None = setting("data.text_pair", None)
    """The column with the second text of a pair, such as a claim's evidence. The model then
    compares the two texts."""
    weak_labels: Names = setting("data.weak_labels", None)
    """Columns of cheaper labels, such as a language model's. All rows train the model. Only the
    trusted rows, which have a real label too, are used to correct the weak labels' bias, to tune
    the model and to score it."""
    votes: bool = setting("data.votes", False)
    """Whether the labels are counts of votes, with a column for each class. The model then learns
    each class's share of a text's votes."""
    label_order: list[str | int | float | bool] | None = setting("data.label_order", None)
    """The labels from the lowest to the highest, if they are ordered, as stars or priorities are. A
    near miss then counts as better than a far one."""
    level_separator: str | None = setting("data.level_separator", None, verbatim=True)
    """The text that separates the levels of a label, such as " > " in billing > refund. Each level
    is then scored, and a model that is unsure of the whole path can answer with a parent."""

    @property
    def weak_sources(self) -> list[str]:
        return as_names("weak_labels", self.weak_labels)

    @property
    def feature_columns(self) -> dict[str, list[str]]:
        """The extra feature columns by kind, as in {"numeric": ["age"]}, without empty kinds."""
        given = {
            "text_pair": self.text_pair,
            "numeric": self.numeric,
            "categorical": self.categorical,
        }
        return {role: listed for role, names in given.items() if (listed := as_names(role, names))}

    @property
    def other_columns(self) -> dict[str, str]:
        """The kind of each extra feature column, as in {"age": "numeric"}."""
        return {name: role for role, names in self.feature_columns.items() for name in names}


ENCODER_SETTINGS = [
    declared.name for declared in settings_of(TextSettings) if declared.name.startswith("encoder")
]
