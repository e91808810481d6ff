"""The settings of a fit on text, and the combinations that are refused. Imports nothing heavy."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from textclf_torch._core import targets
from textclf_torch._core.settings import Settings, takes_minibatches
from textclf_torch._core.validation import Count, argument, checked, checked_fields, refuse_changed
from textclf_torch.errors import InputError
from textclf_torch.features.ngrams import settings as ngrams
from textclf_torch.models.kinds import PRESENCE_VARIANTS, kind_of
from textclf_torch.models.solvers import unsupported

DEFAULT_BUCKETS = 2**20
_MINIBATCH = ("lr", "schedule", "lazy", "batch_size")
_OBJECTIVE = ("penalty", "C", "strength", "l1_ratio", "momentum", "tolerance")
_OBJECTIVE_AND_TRAINER = (*_OBJECTIVE, *_MINIBATCH, "epochs", "patience", "bias", "loss")


Names = Annotated[list[str] | str | None, Meta(description="a column's name, or a list of names")]


@dataclass(kw_only=True, eq=False, repr=False)
class BlockSettings:
    """The blocks of features beside the n-grams. `TextClassifier` documents each."""

    encoder: str | None = None
    encoder_revision: str | None = None
    encoder_pooling: Literal["mean", "cls", "max", "last"] | None = None
    encoder_prefix: str | None = None
    encoder_max_tokens: Count = 1024
    encoder_precision: Literal["auto", "float32", "bfloat16"] = "auto"
    encoder_copy: bool = False
    numeric: Names = None
    categorical: Names = None

    @property
    def feature_columns(self) -> dict[str, list[str]]:
        """The names in `numeric` and in `categorical`, for those that have any."""
        given = {"numeric": self.numeric, "categorical": self.categorical}
        listed = {role: checked(role, names, Names) for role, names in given.items()}
        return {role: [one] if isinstance(one, str) else one for role, one in listed.items() if one}

    @property
    def other_columns(self) -> dict[str, str]:
        """Each of those columns, with the setting that named it."""
        return {name: role for role, names in self.feature_columns.items() for name in names}


ENCODER_SETTINGS = [one.name for one in fields(BlockSettings) if one.name.startswith("encoder")]


@dataclass(kw_only=True, eq=False, repr=False)
class TextSettings(BlockSettings, Settings):
    """With `features=None`, the n-grams are those that suit the model."""

    features: Any = None


def ngram_settings(settings: Settings, *, streamed: bool = False, **given: Any) -> ngrams.Settings:
    """Return the n-grams that suit a model, with the `given` settings on top."""
    suited: dict[str, Any] = {"weighting": kind_of(settings).weighting}
    if streamed and "weighting" not in given and not given.get("vocabulary"):
        given["n_buckets"] = given.get("n_buckets") or DEFAULT_BUCKETS
    return ngrams.check_settings(**suited | given)


def ngrams_of(settings: TextSettings, *, streamed: bool = False) -> ngrams.Settings:
    """Return the n-grams that a fit uses, unless it is a search that chooses its own."""
    chosen = settings.features or ngram_settings(settings, streamed=streamed)
    return replace(chosen, weighting="binary") if settings.variant in PRESENCE_VARIANTS else chosen


def check(settings: Settings, *, streamed: bool = False) -> None:
    """Refuse a value out of range, and settings that conflict or would be ignored."""
    checked_fields(settings)
    for name in targets.NAMES:
        targets.check(name, getattr(settings, name))
    _refuse_unused(settings)
    if settings.optimizer == "cg":
        _check_cg(settings, streamed)
    for names in (
        ("C", "strength"),
        ("threshold", "target_precision", "target_recall"),
        ("class_weight", "resample"),
    ):
        given = [_shown(settings, name) for name in names if getattr(settings, name) is not None]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} set the same thing. Keep one.")
    if isinstance(settings, TextSettings):
        _check_blocks(settings, streamed)
        _check_features(settings, streamed)
    elif kind_of(settings).method == "search":
        raise InputError('`model="auto"` chooses features from text. Use TextClassifier.')
    elif settings.max_megabytes is not None:
        raise InputError("`max_megabytes` prunes a vocabulary. Use TextClassifier.")


def refuse_conflicting_targets(settings: Settings) -> None:
    if settings.target_recall is not None and settings.target_accuracy is not None:
        raise InputError(
            f"{_shown(settings, 'target_accuracy')} abstains on unsure rows, and "
            f"{_shown(settings, 'target_recall')} needs those very rows answered. Keep one."
        )


def needing_held_out_rows(settings: Settings) -> list[str]:
    """Return the settings in use that a stream can meet only with validation rows."""
    names = "target_precision", "target_recall", "target_accuracy", "calibrate", "max_megabytes"
    return [f"`{name}`" for name in names if getattr(settings, name) != getattr(Settings, name)]


def check_targets(settings: Settings) -> None:
    """Import a custom optimizer and loss, and refuse them if their arguments are wrong."""
    if targets.is_custom(settings.optimizer):
        from textclf_torch.optimizers.custom import check_optimizer

        check_optimizer(settings)
    if settings.loss != "auto":
        from textclf_torch.objective.custom_loss import build_loss

        build_loss(settings.loss)


def _refuse_unused(settings: Settings) -> None:
    kind, minibatch = kind_of(settings), takes_minibatches(settings)
    custom = targets.is_custom(settings.optimizer)
    model, penalty, optimizer, lazy = (
        f"with {_shown(settings, name)}" for name in ("model", "penalty", "optimizer", "lazy")
    )
    # A search's members take the batched solver, or else the fastest.
    takes_optimizer = kind.method == "objective" or (
        kind.method == "search" and settings.optimizer == "cg"
    )
    for applies, names, reason in (
        (not takes_optimizer, ("optimizer",), model),
        (kind.method != "objective", _OBJECTIVE_AND_TRAINER, model),
        (kind.method != "naive_bayes", ("variant",), model),
        (kind.method != "naive_bayes" and not kind.scaled, ("alpha",), model),
        (kind.method != "search", ("time_budget",), model),
        (kind.method == "search", ("resample",), model),
        (settings.penalty == "none", ("C", "strength"), penalty),
        (settings.penalty == "weight_decay", ("C",), f"{penalty}, which takes `strength`"),
        (settings.penalty != "elastic_net", ("l1_ratio",), penalty),
        (not minibatch, _MINIBATCH, optimizer),
        (minibatch, ("tolerance",), f"{optimizer}, which runs for `epochs`"),
        (custom, ("momentum", "lazy"), f"{optimizer}, whose arguments go with its class"),
        (settings.optimizer != "sgd", ("momentum",), optimizer),
        (settings.lazy, ("momentum",), lazy),
    ):
        if applies:
            refuse_changed(settings, names, reason)


def _check_cg(settings: Settings, streamed: bool) -> None:
    if cause := unsupported("cg", settings, "disk" if streamed else "memory"):
        loss = "model" if settings.loss == "auto" else "loss"
        needs = {
            "penalty": f"an L2 penalty, and not {_shown(settings, 'penalty')}",
            "loss": f"a built-in loss, and not {_shown(settings, loss)}",
            "storage": "all rows in memory, in one process",
        }
        raise InputError(f'`optimizer="cg"` needs {needs[cause]}. Try `optimizer="auto"`.')


def _check_blocks(settings: TextSettings, streamed: bool) -> None:
    kind, columns = kind_of(settings), settings.feature_columns
    if settings.encoder is None:
        refuse_changed(settings, ENCODER_SETTINGS, "without `encoder`", "Choose one too.")
    if settings.encoder_copy and settings.max_megabytes is not None:
        raise InputError(
            "`max_megabytes` cannot shrink the encoder that `encoder_copy` puts in the model's "
            "folder. Keep one."
        )
    names = [name for names in columns.values() for name in names]
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f'`numeric` and `categorical` name "{name}" twice. Keep one.')
    for name in [*["encoder"] * (settings.encoder is not None), *columns]:
        if kind.counts_terms and kind.method != "search":
            raise InputError(
                f"{_shown(settings, 'model')} counts terms, and cannot take "
                f'{_shown(settings, name)}. Try `model="auto"`, or logistic, ovr or svm.'
            )
        if streamed:
            raise InputError(
                f"{_shown(settings, name)} needs all rows in memory, in one process. Remove it, "
                "or train without `streaming` and torchrun."
            )


def _check_features(settings: TextSettings, streamed: bool) -> None:
    kind, model = kind_of(settings), _shown(settings, "model")
    if streamed and (kind.counts_terms or settings.resample):
        raise InputError(
            f"{model if kind.counts_terms else _shown(settings, 'resample')} needs all rows in "
            "memory, in one process. Streaming and several processes work with the logistic, ovr "
            "and svm models, and class weights."
        )
    features = settings.features or ngram_settings(settings, streamed=streamed)
    if features.reduce and kind.counts_terms:
        raise InputError(
            f"{model} counts terms, and {argument('reduce', features.reduce)} leaves none. "
            'Remove `reduce`, or try `model="logistic"`.'
        )
    if settings.variant in PRESENCE_VARIANTS and features.weighting == "tfidf":
        raise InputError(
            f"{_shown(settings, 'variant')} sees only whether a term is present, so TF-IDF would "
            'be ignored. Use `weighting="binary"`.'
        )
    if streamed and (not features.n_buckets or features.select or features.reduce):
        raise InputError(
            "Streaming and several processes cannot build a vocabulary, select or reduce. "
            f"Hash the terms, as with `n_buckets={DEFAULT_BUCKETS}`."
        )


def _shown(settings: Settings, name: str) -> str:
    value = getattr(settings, name)
    return argument(name, "custom" if name in targets.NAMES and targets.is_custom(value) else value)
