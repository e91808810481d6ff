"""Refuse models that cannot be exported exactly. This module does not need the export extra."""

from textclf_torch._core.validation import format_setting
from textclf_torch.errors import InputError
from textclf_torch.features.weighting import scheme_of
from textclf_torch.model.model import Model

# An ONNX file holds at most 2 GiB, and the tables of terms must fit beside the weights.
MAX_WEIGHTS = 400_000_000
# An encoder has a file to itself.
MAX_ENCODER_WEIGHTS = 530_000_000

_BLOCKS = "ngrams", "encoder", "columns"
_SETTING_REASONS = {
    "n_buckets": "hashed features (`n_buckets`) need a hash function that ONNX lacks",
    "token_pattern": "`token_pattern` needs Python's regular expressions",
    "patterns": "`patterns` need Python's regular expressions",
}


def require_exportable(model: Model, precision: str) -> None:
    """Raise InputError with every reason why the model has no such export."""
    if precision == "int8" and not model.encoder_block:
        raise InputError(
            f"{format_setting('precision', precision)} shrinks an encoder, and this model has "
            "none. Leave it out. To shrink the n-grams, train with `max_megabytes`."
        )
    others = [one.kind for one in model.featurizers if one.kind not in _BLOCKS]
    reasons = [f"ONNX cannot run its {kind} features" for kind in others]
    if ngrams := model.ngram_block:
        settings, scheme = ngrams.settings, scheme_of(ngrams.settings)
        reasons += [why for name, why in _SETTING_REASONS.items() if getattr(settings, name)]
        if settings.char_ngrams and scheme.per_length and not scheme.unit_norm:
            reasons.append(f"`char_ngrams` under {format_setting('idf', 'textbook')} need a `norm`")
        if (size := len(ngrams.idf) * len(model.bias)) > MAX_WEIGHTS:
            reasons.append(f"its {size:,} weights are past the limit of {MAX_WEIGHTS:,}")
    if reasons:
        raise InputError(
            f"This model cannot be exported exactly: {'; '.join(reasons)}. "
            "Train it without those features, or use the serve command, which takes any model."
        )
