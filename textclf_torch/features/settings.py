"""The vectorizer's settings: their defaults and checks. Imports nothing heavy."""

import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, NoReturn

from textclf_torch.errors import InputError

MAX_NGRAM = 10
MAX_BUCKETS = 2**26
MAX_PAIR_WINDOW = 20

_CHOICES = {
    "tokenizer": ("unicode", "sklearn"),
    "lowercase": (True, False),
    "straight_quotes": (True, False),
    "sublinear_tf": (True, False),
    "idf": ("smooth", "textbook", None),
    "norm": ("l2", None),
    "select": (None, "chi2", "mutual_info"),
    "reduce": (None, "lsa", "pca"),
}
# A setting that is not at its default means nothing without the one named beside it.
_NEEDS = {
    "token_pattern": "word_ngrams",
    "vocabulary": "word_ngrams",
    "stop_words": "word_ngrams",
    "word_pairs": "word_ngrams",
    "first_words": "word_ngrams",
    "select_k": "select",
    "n_components": "reduce",
}
_COUNTING = (
    "word_ngrams char_ngrams tokenizer token_pattern lowercase vocabulary stop_words patterns "
    "n_buckets word_pairs first_words straight_quotes"
)


@dataclass(frozen=True)
class Settings:
    """The arguments of `TextVectorizer`, as plain values. `check_settings` makes one."""

    weighting: str = "tfidf"
    word_ngrams: tuple[int, int] | None = (1, 2)
    char_ngrams: tuple[int, int] | None = None
    word_pairs: int | None = None
    first_words: int | None = None
    tokenizer: str = "unicode"
    token_pattern: str | None = None
    lowercase: bool = True
    straight_quotes: bool = True
    vocabulary: list[str] | None = None
    stop_words: str | list[str] | None = None
    min_df: int | float = 1
    max_df: int | float = 1.0
    max_features: int | None = None
    sublinear_tf: bool = True
    idf: str | None = "smooth"
    norm: str | None = "l2"
    patterns: dict[str, str] | None = None
    n_buckets: int | None = None
    select: str | None = None
    select_k: int | None = None
    reduce: str | None = None
    n_components: int | None = None
    seed: int = 0

    def counting(self) -> dict[str, Any]:
        """Return the settings that decide the raw counts. The others only prune and weigh them."""
        return {name: getattr(self, name) for name in _COUNTING.split()}


def check_settings(**values: Any) -> Settings:
    """Return the settings with defaults filled in, or raise InputError for a wrong one."""
    known = [field.name for field in fields(Settings)]
    for name in values.keys() - known:
        raise InputError(f"There is no setting features.{name}. There are: {', '.join(known)}.")
    checked = {name: _check(name, value) for name, value in values.items()}
    settings = replace(Settings(), **checked)
    _check_together(settings)
    return settings


def _refuse(name: str, value: Any, expected: str) -> NoReturn:
    raise InputError(f"features.{name} must be {expected}, not {value!r:.80}.")


def _check(name: str, value: Any) -> Any:
    if name in _CHOICES:
        choices: tuple[Any, ...] = _CHOICES[name]
        if value not in choices:
            spelled = ("null" if choice is None else str(choice) for choice in choices)
            _refuse(name, value, f"one of {', '.join(spelled)}")
        return choices[choices.index(value)]
    if name == "weighting":
        return str(value)  # weighting.py knows the names.
    if name in ("min_df", "max_df"):
        return _frequency(name, value)
    if name == "seed":
        return _integer(name, value, 0, 2**32 - 1)
    if value is None or (name == "stop_words" and isinstance(value, str) and value == "english"):
        return value
    if name.endswith("ngrams"):
        return _ngram_range(name, value)
    if name in ("vocabulary", "stop_words"):
        return _words(name, value)
    if name == "token_pattern":
        return _token_pattern(value)
    if name == "patterns":
        return _patterns(value)
    highest = {"n_buckets": MAX_BUCKETS, "word_pairs": MAX_PAIR_WINDOW}.get(name, 2**31 - 1)
    return _integer(name, value, 1, highest)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _integer(name: str, value: Any, low: int, high: int) -> int:
    if not _is_integer(value) or not low <= value <= high:
        _refuse(name, value, f"a whole number from {low} to {high:,}")
    return int(value)


def _frequency(name: str, value: Any) -> int | float:
    if _is_integer(value) and value >= (name == "max_df"):
        return int(value)
    if isinstance(value, Real) and not isinstance(value, Integral) and 0 <= float(value) <= 1:
        return float(value)
    _refuse(name, value, "a whole number of texts, or a fraction from 0.0 to 1.0")


def _ngram_range(name: str, value: Any) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, Iterable) else ()
    if len(pair) != 2 or not all(map(_is_integer, pair)) or not 0 < pair[0] <= pair[1] <= MAX_NGRAM:
        _refuse(name, value, f"[shortest,longest] between 1 and {MAX_NGRAM}, such as [1,2]")
    return int(pair[0]), int(pair[1])


def _words(name: str, value: Any) -> list[str]:
    expected = "a list of words" if name == "vocabulary" else "english or a list of words"
    if isinstance(value, str) or not isinstance(value, Iterable):
        _refuse(name, value, expected)
    words = sorted(value, key=value.__getitem__) if isinstance(value, Mapping) else list(value)
    for word in words:
        if not isinstance(word, str):
            raise InputError(f"features.{name} holds {word!r}, which is not text. Quote it.")
    if name == "vocabulary" and not words:
        raise InputError("features.vocabulary is empty. List some terms, or leave it unset.")
    return [str(word) for word in (sorted(words) if isinstance(value, Set) else words)]


def _compile(name: str, value: Any) -> re.Pattern[str]:
    if not isinstance(value, str) or not value:
        _refuse(name, value, "a regular expression, as a string")
    try:
        return re.compile(value)
    except re.error as error:
        _refuse(name, value, f"a valid regular expression ({error})")


def _token_pattern(value: Any) -> str:
    if _compile("token_pattern", value).groups > 1:
        _refuse("token_pattern", value, "a pattern with at most one group; write (?:...) for more")
    return str(value)


def _patterns(value: Any) -> dict[str, str] | None:
    if not isinstance(value, Mapping):
        _refuse("patterns", value, "a mapping from names to regular expressions")
    return {str(name): _compile(f"patterns.{name}", value[name]).pattern for name in value} or None


def _check_together(settings: Settings) -> None:
    for name, needed in _NEEDS.items():
        if getattr(settings, name) is not None and getattr(settings, needed) is None:
            raise InputError(f"features.{name} has no effect without features.{needed}. Set both.")
    if not (settings.word_ngrams or settings.char_ngrams or settings.patterns):
        raise InputError(
            "There are no features. Set features.word_ngrams, .char_ngrams or .patterns."
        )
    if settings.vocabulary and settings.n_buckets:
        raise InputError("Hashed features have no vocabulary. Drop vocabulary or n_buckets.")
    for name in ("word_pairs", "first_words"):
        if getattr(settings, name) and (settings.n_buckets or settings.vocabulary):
            raise InputError(
                f"features.{name} learns its own terms, so it cannot be hashed or go with a fixed "
                "vocabulary. Drop one."
            )
    if settings.idf == "textbook" and settings.weighting != "tfidf":
        raise InputError("features.idf=textbook has no effect unless the weighting is tfidf.")
    if type(settings.min_df) is type(settings.max_df) and settings.min_df > settings.max_df:
        raise InputError("features.min_df is above features.max_df, so no term can be kept.")
    if not settings.char_ngrams and (settings.vocabulary or not settings.word_ngrams):
        for name in ("min_df", "max_df", "max_features", "n_buckets"):
            if getattr(settings, name) != getattr(Settings, name):
                raise InputError(
                    f"features.{name} has no effect on a fixed vocabulary or on patterns. Drop it."
                )
