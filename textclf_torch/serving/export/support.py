"""What cannot be exported exactly. Imports none of the export's libraries."""

from textclf_torch._core.validation import argument
from textclf_torch.errors import InputError
from textclf_torch.features.weighting import scheme_of
from textclf_torch.model.model import Model

# An ONNX file holds 2 GiB, with its tables of terms.
MAX_WEIGHTS = 400_000_000

_BLOCKS = {
    "encoder": "its encoder (`encoder`) is a neural network with a tokenizer of its own",
    "columns": "it reads other columns (`numeric`, `categorical`), and an export takes only a text",
}
_SETTINGS = {
    "n_buckets": "hashed features (`n_buckets`) need a hash function that ONNX lacks",
    "token_pattern": "`token_pattern` needs Python's regular expressions",
    "patterns": "`patterns` need Python's regular expressions",
}


def require_exportable(model: Model) -> None:
    """Raise InputError with every reason why the model has no exact export."""
    others = [one.kind for one in model.featurizers if one.kind != "ngrams"]
    reasons = [_BLOCKS.get(kind, f"its {kind} features have no form in ONNX") for kind in others]
    if ngrams := model.featurizer("ngrams"):
        settings, scheme = ngrams.settings, scheme_of(ngrams.settings)
        reasons += [reason for name, reason in _SETTINGS.items() if getattr(settings, name)]
        if settings.char_ngrams and scheme.per_length and not scheme.unit_norm:
            reasons.append(f"`char_ngrams` under {argument('idf', 'textbook')} need a `norm`")
        if (size := len(ngrams.idf) * len(model.bias)) > MAX_WEIGHTS:
            reasons.append(f"its {size:,} weights are past the limit of {MAX_WEIGHTS:,}")
    if reasons:
        raise InputError(
            f"This model cannot be exported exactly: {'; '.join(reasons)}. "
            "Train it without that, or use serve, which takes any model."
        )
