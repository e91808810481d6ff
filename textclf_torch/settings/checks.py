"""Check a fit's settings, and refuse the combinations that no single declaration can state."""

from dataclasses import replace
from typing import Any

from textclf_torch._core.validation import checked_fields, format_setting
from textclf_torch.errors import InputError
from textclf_torch.settings import instantiate, ngrams
from textclf_torch.settings.declaration import refuse_conflicts, shown
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.settings.models import PRESENCE_VARIANTS, kind_of
from textclf_torch.settings.solver_choice import unsupported

DEFAULT_BUCKETS = 2**20


def ngram_settings(
    settings: FitSettings, *, streamed: bool = False, **given: Any
) -> ngrams.NgramSettings:
    """Return the n-grams that suit a model, with the `given` settings on top."""
    suited: dict[str, Any] = {"weighting": kind_of(settings).weighting}
    if streamed and "weighting" not in given and not given.get("vocabulary"):
        given["n_buckets"] = given.get("n_buckets") or DEFAULT_BUCKETS
    return ngrams.check_ngrams(**suited | given)


def ngrams_of(settings: TextSettings, *, streamed: bool = False) -> ngrams.NgramSettings:
    """Return the n-grams that a fit uses, unless it is a search that chooses its own."""
    chosen = settings.features or ngram_settings(settings, streamed=streamed)
    return replace(chosen, weighting="binary") if settings.variant in PRESENCE_VARIANTS else chosen


def check(settings: FitSettings, *, streamed: bool = False) -> None:
    """Refuse a value out of range, and settings that conflict or would be ignored."""
    checked_fields(settings)
    for name in instantiate.NAMES:
        instantiate.check(name, getattr(settings, name))
    kind_of(settings)
    refuse_conflicts(settings)
    if settings.optimizer == "cg":
        _check_cg(settings, streamed)
    if isinstance(settings, TextSettings):
        _check_blocks(settings, streamed)
        _check_features(settings, streamed)
    elif kind_of(settings).method == "search":
        raise InputError('`model="auto"` chooses features from text. Use TextClassifier.')
    elif settings.max_megabytes is not None:
        raise InputError("`max_megabytes` prunes a vocabulary. Use TextClassifier.")


def refuse_conflicting_targets(settings: FitSettings) -> None:
    if settings.target_recall is not None and settings.target_accuracy is not None:
        raise InputError(
            f"{shown(settings, 'target_accuracy')} abstains on unsure rows, and "
            f"{shown(settings, 'target_recall')} needs those very rows answered. Keep one."
        )


def check_few_labels(
    settings: FitSettings, *, label_names: bool, unlabelled: bool, multilabel: bool = False
) -> None:
    """Check that the settings can use the label names and the unlabelled texts that were given."""
    text = settings if isinstance(settings, TextSettings) else TextSettings()
    if text.encoder_distill and not unlabelled:
        raise InputError("`encoder_distill` needs texts to teach with. Give them as `unlabelled`.")
    for name in ["label_names"] * label_names + ["unlabelled"] * unlabelled:
        if text.encoder is None:
            raise InputError(
                f'`{name}` needs an encoder. Add `model="auto"` and `encoder="small"`.'
            )
        for role in text.feature_columns:
            raise InputError(f"`{name}` has only text, and cannot go with `{role}`. Keep one.")
    if multilabel and unlabelled and not text.encoder_distill:
        raise InputError(
            "`unlabelled` spreads one label for each text, and these rows have several. Remove it, "
            "or add `encoder_distill=True` to teach an n-gram model with those texts."
        )


def needing_held_out_rows(settings: FitSettings, *, sized: bool = True) -> list[str]:
    """Return the settings in use that are tuned on held-out rows. A stream's size limit is too."""
    names = ["target_precision", "target_recall", "target_accuracy", "calibrate", "out_of_scope"]
    names += ["max_megabytes"] * sized
    return [f"`{name}`" for name in names if getattr(settings, name) != getattr(FitSettings, name)]


def _check_cg(settings: FitSettings, streamed: bool) -> None:
    if cause := unsupported("cg", settings, "disk" if streamed else "memory"):
        loss = "model" if settings.loss == "auto" else "loss"
        needs = {
            "penalty": f"an L2 penalty, and not {shown(settings, 'penalty')}",
            "loss": f"a built-in loss, and not {shown(settings, loss)}",
            "storage": "all rows in memory, in one process",
        }
        raise InputError(f'`optimizer="cg"` needs {needs[cause]}. Try `optimizer="auto"`.')


def _check_blocks(settings: TextSettings, streamed: bool) -> None:
    kind, columns = kind_of(settings), settings.feature_columns
    if settings.encoder_copy and settings.max_megabytes is not None:
        raise InputError(
            "`max_megabytes` cannot shrink the encoder that `encoder_copy` puts in the model's "
            "folder. Keep one."
        )
    if settings.encoder_copy and settings.encoder_distill:
        raise InputError("`encoder_distill` saves no encoder for `encoder_copy` to copy. Keep one.")
    names = [name for names in columns.values() for name in names]
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f'`numeric` and `categorical` name "{name}" twice. Keep one.')
    for name in [*["encoder"] * (settings.encoder is not None), *columns]:
        if kind.counts_terms and kind.method != "search":
            raise InputError(
                f"{shown(settings, 'model')} counts terms, and cannot take "
                f'{shown(settings, name)}. Try `model="auto"`, or logistic, ovr or svm.'
            )
        if streamed:
            raise InputError(
                f"{shown(settings, name)} needs all rows in memory, in one process. Remove it, "
                "or train without `streaming` and torchrun."
            )


def _check_features(settings: TextSettings, streamed: bool) -> None:
    kind, model = kind_of(settings), shown(settings, "model")
    if streamed and (kind.counts_terms or settings.resample):
        raise InputError(
            f"{model if kind.counts_terms else shown(settings, 'resample')} needs all rows in "
            "memory, in one process. Streaming and several processes work with the logistic, ovr "
            "and svm models, and class weights."
        )
    features = settings.features or ngram_settings(settings, streamed=streamed)
    if features.reduce and kind.counts_terms:
        raise InputError(
            f"{model} counts terms, and {format_setting('reduce', features.reduce)} leaves none. "
            'Remove `reduce`, or try `model="logistic"`.'
        )
    if settings.variant in PRESENCE_VARIANTS and features.weighting == "tfidf":
        raise InputError(
            f"{shown(settings, 'variant')} sees only whether a term is present, so TF-IDF would "
            'be ignored. Use `weighting="binary"`.'
        )
    if streamed and (not features.n_buckets or features.select or features.reduce):
        raise InputError(
            "Streaming and several processes cannot build a vocabulary, select or reduce. "
            f"Hash the terms, as with `n_buckets={DEFAULT_BUCKETS}`."
        )
