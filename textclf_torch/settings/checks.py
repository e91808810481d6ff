"""Refuse combinations of a fit's settings that cannot work, and choose its default n-grams.

Simple rules, such as "`lr` has no effect with L-BFGS", are declared with each setting in `fit.py`.
The rules for streaming and for several processes are in `training/plan.py`.
"""

from dataclasses import replace
from typing import Any

from textclf_torch._core.validation import checked_fields, format_setting
from textclf_torch.errors import InputError
from textclf_torch.settings import instantiate, ngrams
from textclf_torch.settings.declaration import refuse_conflicts, shown
from textclf_torch.settings.fit import PRESENCE_VARIANTS, FitSettings, TextSettings, kind_of
from textclf_torch.settings.solver_choice import unsupported

DEFAULT_BUCKETS = 2**20


def ngram_settings(
    settings: FitSettings, *, streamed: bool = False, **given: Any
) -> ngrams.NgramSettings:
    """Return the default n-gram settings for a kind of model, overridden by those `given`.

    When `streamed`, terms are hashed into `n_buckets` columns by default, unless `given` has a
    `weighting` or a `vocabulary`.
    """
    model_defaults: dict[str, Any] = {"weighting": kind_of(settings).weighting}
    if streamed and "weighting" not in given and not given.get("vocabulary"):
        given["n_buckets"] = given.get("n_buckets") or DEFAULT_BUCKETS
    return ngrams.check_ngrams(**model_defaults | given)


def ngrams_of(settings: TextSettings, *, streamed: bool = False) -> ngrams.NgramSettings:
    """Return the n-gram settings of a fit: the user's `features`, or else the model's defaults.

    `model="auto"` ignores those defaults: if `features` is not set, it searches for its own.
    """
    chosen = settings.features or ngram_settings(settings, streamed=streamed)
    return replace(chosen, weighting="binary") if settings.variant in PRESENCE_VARIANTS else chosen


def check(settings: FitSettings) -> None:
    """Raise InputError for a value out of range, or settings that conflict or have no effect."""
    checked_fields(settings)
    for name in instantiate.NAMES:
        instantiate.check(name, getattr(settings, name))
    kind = kind_of(settings)
    refuse_conflicts(settings)
    if settings.optimizer == "cg":
        _check_cg(settings)
    if isinstance(settings, TextSettings):
        _check_encoder_and_columns(settings)
        _check_ngrams(settings)
        _check_kinds_of_label(settings)
    elif kind.method == "search":
        raise InputError(
            '`model="auto"` chooses its own n-gram features, so it needs texts and not a feature '
            "matrix. Use TextClassifier."
        )
    elif settings.max_megabytes is not None:
        raise InputError(
            "`max_megabytes` shrinks a model by pruning its n-gram vocabulary, and a model of a "
            "feature matrix has none. Use TextClassifier."
        )


def refuse_conflicting_targets(settings: FitSettings) -> None:
    if settings.target_recall is not None and settings.target_accuracy is not None:
        raise InputError(
            f"{shown(settings, 'target_accuracy')} makes the model abstain on its least confident "
            f"rows, but {shown(settings, 'target_recall')} can only be reached by answering those "
            "rows. Keep one of the two settings."
        )


def check_few_labels(
    settings: FitSettings, *, label_names: bool, unlabelled: bool, multilabel: bool = False
) -> None:
    """Raise InputError if `settings` conflict with learning from label names or unlabelled texts.

    `label_names` and `unlabelled` say whether the user gave each of the two.
    """
    text = settings if isinstance(settings, TextSettings) else TextSettings()
    if text.encoder_distill and not unlabelled:
        raise InputError(
            "`encoder_distill` trains an n-gram model on unlabelled texts, after a model with the "
            "encoder has labelled them. No such texts were given. Give them as `unlabelled`."
        )
    if not (label_names or unlabelled):
        return
    name = "label_names" if label_names else "unlabelled"
    if kinds := special_labels(text):
        raise InputError(f"`{name}` cannot be used together with `{kinds[0]}`. Keep one.")
    if text.encoder is None:
        raise InputError(f'`{name}` needs an encoder. Add `model="auto"` and `encoder="small"`.')
    if text.feature_columns:
        role = next(iter(text.feature_columns))
        raise InputError(
            f"The rows from `{name}` have only text, with no values for the `{role}` columns, so "
            "the two settings cannot be used together. Keep one."
        )
    if multilabel and unlabelled and not text.encoder_distill:
        raise InputError(
            "Self-training on `unlabelled` needs single-label data, but yours is multilabel. "
            "Remove `unlabelled`, or add `encoder_distill=True` to train an n-gram model on those "
            "texts."
        )


def needing_held_out_rows(settings: FitSettings, *, sized: bool = True) -> list[str]:
    """Return the names, in backticks, of the settings in use that are tuned on held-out rows.

    Pass `sized=False` to leave out `max_megabytes`. That setting needs held-out rows only when
    streaming, since no training rows are then in memory to prune the model with.
    """
    names = ["target_precision", "target_recall", "target_accuracy", "calibrate", "out_of_scope"]
    if sized:
        names.append("max_megabytes")
    return [f"`{name}`" for name in names if getattr(settings, name) != getattr(FitSettings, name)]


def blocks_besides_ngrams(settings: TextSettings) -> list[str]:
    """Return those of the settings `encoder`, `numeric` and `categorical` that are in use."""
    names = list(settings.feature_columns)
    return names if settings.encoder is None else ["encoder", *names]


def special_labels(settings: TextSettings) -> list[str]:
    """Return the names of the settings in use that say that the labels are of a special kind."""
    return [name for name in ("weak_labels", "votes", "label_order") if getattr(settings, name)]


def _check_kinds_of_label(settings: TextSettings) -> None:
    sources = settings.weak_sources
    if sources and settings.votes:
        raise InputError(
            "`weak_labels` names columns of labels, and `votes` says that the labels are counts. "
            "Keep one of the two settings."
        )
    if settings.label_order is not None:
        _check_order(settings)
    if settings.level_separator == "":
        raise InputError("`level_separator` is empty. Give it a value, or leave it out.")
    if repeated := [name for name in sources if sources.count(name) > 1]:
        raise InputError(f'`weak_labels` names "{repeated[0]}" twice. List each column only once.')
    if shared := [name for name in sources if name in settings.other_columns]:
        raise InputError(
            f'"{shared[0]}" is both a source of `weak_labels` and a feature, which would give the '
            "answer away. Remove it from `numeric` and `categorical`."
        )


def _check_order(settings: TextSettings) -> None:
    if len(settings.label_order or ()) < 2:
        raise InputError(
            "`label_order` must list two labels or more, from the lowest to the highest."
        )
    # These single out one class, or treat the classes as unrelated.
    names = ["threshold", "positive", "target_precision", "target_recall", "out_of_scope"]
    names += ["class_weight", "resample", "level_separator", "weak_labels"]
    if conflicts := [name for name in names if getattr(settings, name) is not None]:
        raise InputError(f"`label_order` cannot be used together with `{conflicts[0]}`. Keep one.")


def _check_cg(settings: FitSettings) -> None:
    if cause := unsupported("cg", settings, "memory"):
        loss = "model" if settings.loss == "auto" else "loss"
        needs = {
            "penalty": f"an L2 penalty, and not {shown(settings, 'penalty')}",
            "loss": f"a built-in loss, and not {shown(settings, loss)}",
        }
        raise InputError(f'`optimizer="cg"` needs {needs[cause]}. Try `optimizer="auto"`.')


def _check_encoder_and_columns(settings: TextSettings) -> None:
    if settings.encoder_copy and settings.max_megabytes is not None:
        raise InputError(
            "`max_megabytes` cannot shrink the encoder that `encoder_copy` puts in the model's "
            "folder. Keep one of the two settings."
        )
    if settings.encoder_copy and settings.encoder_distill:
        raise InputError(
            "`encoder_distill` saves a model that has no encoder, so `encoder_copy` has nothing to "
            "copy. Keep one of the two settings."
        )
    columns = [name for names in settings.feature_columns.values() for name in names]
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise InputError(
            f'`numeric`, `categorical` and `text_pair` name "{repeated[0]}" twice. List each '
            "column only once."
        )
    kind = kind_of(settings)
    blocks = blocks_besides_ngrams(settings)
    if blocks and kind.counts_terms and kind.method != "search":
        raise InputError(
            f"{shown(settings, 'model')} counts terms, so it cannot use the features that "
            f'{shown(settings, blocks[0])} adds. Try `model="auto"`, or logistic, ovr or svm.'
        )


def _check_ngrams(settings: TextSettings) -> None:
    features = settings.features or ngram_settings(settings)
    if features.reduce and kind_of(settings).counts_terms:
        raise InputError(
            f"{shown(settings, 'model')} counts terms, but "
            f"{format_setting('reduce', features.reduce)} replaces the terms with dense "
            'components. Remove `reduce`, or try `model="logistic"`.'
        )
    if settings.variant in PRESENCE_VARIANTS and features.weighting == "tfidf":
        raise InputError(
            f"{shown(settings, 'variant')} uses only whether a term is present, so TF-IDF would "
            'be ignored. Use `weighting="binary"`.'
        )
