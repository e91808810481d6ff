"""The settings of the n-gram block: their types, defaults and checks. Imports nothing heavy."""

import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from msgspec import Meta

from textclf_torch._core.validation import (
    Count,
    Fraction,
    Seed,
    Size,
    checked_fields,
    refuse,
    refuse_changed,
)
from textclf_torch.errors import InputError

MAX_NGRAM = 10
_RANGE = f"[shortest,longest] between 1 and {MAX_NGRAM}, such as [1,2]"
_FREQUENCY = Meta(description="a whole number of texts, or a fraction from 0.0 to 1.0")
_Length = Annotated[int, Meta(ge=1, le=MAX_NGRAM)]
_Range = Annotated[tuple[_Length, _Length] | None, Meta(description=_RANGE)]
_Pattern = Annotated[str, Meta(min_length=1, description="a regular expression, as a string")]
_WORDS = "a list of words. Quote those that look like numbers or truth values"

# A setting that is not at its default means nothing without the one named beside it.
_NEEDS = {
    **dict.fromkeys(
        ("token_pattern", "vocabulary", "stop_words", "word_pairs", "first_words"), "word_ngrams"
    ),
    **{"select_k": "select", "n_components": "reduce"},
}
# How texts were read before each of these settings existed. Saved terms depend on that.
BEFORE_THEY_EXISTED: dict[str, Any] = {"straight_quotes": False, "fold_numbers": False}
_COUNTING = (
    "word_ngrams char_ngrams tokenizer token_pattern lowercase vocabulary stop_words patterns "
    "n_buckets word_pairs first_words straight_quotes fold_numbers"
)


@dataclass(kw_only=True, eq=False, repr=False)
class Settings:
    """The arguments of `TextVectorizer`, which documents each. `check_settings` makes one."""

    weighting: str = "tfidf"
    word_ngrams: _Range = (1, 2)
    char_ngrams: _Range = None
    word_pairs: (
        Annotated[int, Meta(ge=1, le=20, description="a whole number from 1 to 20")] | None
    ) = None
    first_words: Count | None = None
    tokenizer: Literal["unicode", "sklearn"] = "unicode"
    token_pattern: _Pattern | None = None
    lowercase: bool = True
    straight_quotes: bool = True
    fold_numbers: bool = True
    vocabulary: Annotated[list[str], Meta(min_length=1, description=_WORDS)] | None = None
    stop_words: Annotated[
        Literal["english"] | list[str] | None, Meta(description=f"english or {_WORDS}")
    ] = None
    min_df: Annotated[Size | Fraction, _FREQUENCY] = 1
    max_df: Annotated[Count | Fraction, _FREQUENCY] = 1.0
    max_features: Count | None = None
    sublinear_tf: bool = True
    idf: Literal["smooth", "textbook"] | None = "smooth"
    norm: Literal["l2"] | None = "l2"
    patterns: (
        Annotated[
            dict[Any, _Pattern], Meta(description="a mapping from names to regular expressions")
        ]
        | None
    ) = None
    n_buckets: (
        Annotated[int, Meta(ge=1, le=2**26, description="a whole number from 1 to 2^26")] | None
    ) = None
    select: Literal["chi2", "mutual_info"] | None = None
    select_k: Count | None = None
    reduce: Literal["lsa", "pca"] | None = None
    n_components: Count | None = None
    seed: Seed = 0

    def counting(self) -> dict[str, Any]:
        """Return the settings that decide the raw counts. The others only prune and weigh them."""
        return {name: getattr(self, name) for name in _COUNTING.split()}


def check_settings(**values: Any) -> Settings:
    """Return the settings with defaults filled in, or raise InputError for a wrong one."""
    known = [field.name for field in fields(Settings)]
    for name in values.keys() - known:
        raise InputError(f"There is no setting {name} of features. There are: {', '.join(known)}.")
    for name in values.keys() & {"vocabulary", "stop_words", "word_ngrams", "char_ngrams"}:
        values[name] = _as_list(values[name])
    settings = Settings(**checked_fields(Settings(**values)))
    for name in "word_ngrams", "char_ngrams":
        if (pair := getattr(settings, name)) and pair[0] > pair[1]:
            refuse(name, pair, _RANGE)
    if settings.token_pattern and _compile("token_pattern", settings.token_pattern).groups > 1:
        expected = "a pattern with at most one group; write (?:...) for more"
        refuse("token_pattern", settings.token_pattern, expected)
    patterns = (settings.patterns or {}).items()
    settings.patterns = {
        str(name): _compile("patterns", one).pattern for name, one in patterns
    } or None
    _check_together(settings)
    return settings


def _as_list(value: Any) -> Any:
    """Return a collection in order: a set sorted, and scikit-learn's vocabulary by its columns."""
    if isinstance(value, Mapping):
        return sorted(value, key=value.__getitem__)
    if isinstance(value, Set):
        return sorted(value, key=str)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value


def _compile(name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        refuse(name, pattern, f"a valid regular expression ({error})")


def _check_together(settings: Settings) -> None:
    for name, needed in _NEEDS.items():
        if getattr(settings, needed) is None:
            refuse_changed(settings, [name], f"without `{needed}`", "Set both.")
    if not (settings.word_ngrams or settings.char_ngrams or settings.patterns):
        raise InputError("There are no features. Set `word_ngrams`, `char_ngrams` or `patterns`.")
    if settings.vocabulary and settings.n_buckets:
        raise InputError("Hashed features have no vocabulary. Drop `vocabulary` or `n_buckets`.")
    for name in ("word_pairs", "first_words"):
        if getattr(settings, name) and (settings.n_buckets or settings.vocabulary):
            raise InputError(
                f"`{name}` learns its own terms, so it cannot be hashed or go with a fixed "
                "vocabulary. Drop one."
            )
    if settings.weighting != "tfidf" and settings.idf == "textbook":
        refuse_changed(settings, ["idf"], "unless the weighting is tfidf")
    if type(settings.min_df) is type(settings.max_df) and settings.min_df > settings.max_df:
        raise InputError("`min_df` is above `max_df`, so no term can be kept.")
    if not settings.char_ngrams and (settings.vocabulary or not settings.word_ngrams):
        limits = "min_df", "max_df", "max_features", "n_buckets"
        refuse_changed(settings, limits, "on a fixed vocabulary or on patterns")
