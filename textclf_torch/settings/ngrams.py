"""The n-gram settings, their checks, and the values to assume for models of older versions."""

import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from msgspec import Meta

from textclf_torch._core.validation import Count, Fraction, Seed, Size, checked_fields, refuse
from textclf_torch.errors import InputError
from textclf_torch.settings.declaration import Condition, Keyword, refuse_conflicts, setting

MAX_NGRAM = 10
_RANGE = f"[shortest,longest] between 1 and {MAX_NGRAM}, such as [1,2]"
_FREQUENCY = Meta(description="a whole number of texts, or a fraction from 0.0 to 1.0")
_Length = Annotated[int, Meta(ge=1, le=MAX_NGRAM)]
_Range = Annotated[tuple[_Length, _Length] | None, Meta(description=_RANGE)]
_Pattern = Annotated[str, Meta(min_length=1, description="a regular expression, as a string")]
_WORDS = "a list of words. Quote any word that looks like a number, or like true or false"
_Distance = Annotated[int, Meta(ge=1, le=20, description="a whole number from 1 to 20")]
_Vocabulary = Annotated[list[str], Meta(min_length=1, description=_WORDS)]
_StopWords = Annotated[Literal["english"] | list[str], Meta(description=f"english or {_WORDS}")]
_Patterns = Annotated[
    dict[Any, _Pattern], Meta(description="a mapping from names to regular expressions")
]
_Buckets = Annotated[int, Meta(ge=1, le=2**26, description="a whole number from 1 to 2^26")]
_FIXED_TERMS = (
    Condition(
        lambda ngrams: not ngrams.char_ngrams and bool(ngrams.vocabulary or not ngrams.word_ngrams),
        "on a fixed vocabulary or on patterns",
    ),
)
_NOT_TFIDF = Condition(
    lambda ngrams: ngrams.weighting != "tfidf" and ngrams.idf == "textbook",
    "unless the weighting is tfidf",
)

# Older versions did not have these settings, and behaved as if they had these values. A saved model
# or checkpoint that lacks one must get this value and not the default, or its terms would change.
OLD_FORMAT_VALUES: dict[str, Any] = {
    "straight_quotes": False,
    "fold_numbers": False,
    "tokenizer_version": 1,
    "min_phrase_df": 1,
}
_COUNTING = (
    "word_ngrams",
    "char_ngrams",
    "tokenizer",
    "token_pattern",
    "lowercase",
    "vocabulary",
    "stop_words",
    "patterns",
    "n_buckets",
    "word_pairs",
    "first_words",
    "straight_quotes",
    "fold_numbers",
    "tokenizer_version",
)


@dataclass(kw_only=True, eq=False, repr=False)
class NgramSettings:
    """The arguments of `TextVectorizer`. Use `check_ngrams` to build a validated instance."""

    weighting: Keyword = setting("features.weighting", "tfidf", in_config=None)
    """How a term's count becomes its value: "tfidf", "counts" or "binary". A command's default
    is "tfidf", or "counts" for Naive Bayes."""
    word_ngrams: _Range = setting("features.word_ngrams", (1, 2))
    """The shortest and longest word n-grams, in tokens. `word_ngrams=None` counts no words."""
    char_ngrams: _Range = setting("features.char_ngrams", None)
    """The shortest and longest character n-grams within words, as in `char_ngrams=[2, 5]`."""
    word_pairs: _Distance | None = setting("features.word_pairs", None, needs="word_ngrams")
    """Also count pairs of tokens that are at most this many places apart, in either order."""
    first_words: Count | None = setting("features.first_words", None, needs="word_ngrams")
    """Also count the first tokens of each text, up to this many, as separate features."""
    tokenizer: Literal["unicode", "sklearn"] = setting("features.tokenizer", "unicode")
    """The "unicode" tokenizer normalises, keeps punctuation and emoji, and handles scripts without
    spaces. "sklearn" is scikit-learn's."""
    token_pattern: _Pattern | None = setting(
        "features.token_pattern", None, needs="word_ngrams", verbatim=True
    )
    """A regular expression whose matches are the tokens. If it has a capturing group, the text
    of that group is the token."""
    lowercase: bool = setting("features.lowercase", True)
    """Ignore letter case."""
    straight_quotes: bool = setting("features.straight_quotes", True)
    """Read curly quotes and apostrophes as straight ones, under the "unicode" tokenizer."""
    fold_numbers: bool = setting("features.fold_numbers", True)
    """Read every number of 7 or more digits as one token, under the "unicode" tokenizer, even if
    spaces, dashes, dots or brackets divide it. No term then holds a phone or card number."""
    tokenizer_version: Annotated[int, Meta(ge=1, le=2, description="1 or 2")] = setting(
        "features.tokenizer_version", 2
    )
    """The version of the "unicode" tokenizer's rules. Models of 0.3.0 and earlier have version 1,
    which folds only numbers without separators, and does not read Turkish İ and ı as i."""
    vocabulary: _Vocabulary | None = setting("features.vocabulary", None, needs="word_ngrams")
    """A fixed list of words and phrases to count. The feature columns follow its order."""
    stop_words: _StopWords | None = setting("features.stop_words", None, needs="word_ngrams")
    """Words to remove before n-grams are formed: a list, or "english" for scikit-learn's list."""
    min_df: Annotated[Size | Fraction, _FREQUENCY] = setting(
        "features.min_df", 1, ignored=_FIXED_TERMS
    )
    """Drop terms that are in fewer texts than this. A float is a share of the texts."""
    min_phrase_df: Count = setting("features.min_phrase_df", 2)
    """Drop a term of several words unless it is in this many texts that are not copies of each
    other. With 1, a training text can be recovered from the model by chaining its phrases."""
    max_df: Annotated[Count | Fraction, _FREQUENCY] = setting(
        "features.max_df", 1.0, ignored=_FIXED_TERMS
    )
    """Drop terms that are in more texts than this. A float is a share of the texts."""
    max_features: Count | None = setting("features.max_features", None, ignored=_FIXED_TERMS)
    """Keep only this many of the most frequent terms."""
    sublinear_tf: bool = setting("features.sublinear_tf", True)
    """Use 1 + ln(count) in place of the count."""
    idf: Literal["smooth", "textbook"] | None = setting(
        "features.idf", "smooth", ignored=[_NOT_TFIDF]
    )
    """The formula of the inverse document frequency. `idf=None` uses none."""
    norm: Literal["l2"] | None = setting("features.norm", "l2")
    """With "l2", each kind of term in a row, such as its words or its characters, is scaled to unit
    length. `norm=None` does not scale."""
    patterns: _Patterns | None = setting("features.patterns", None, verbatim=True)
    """Regular expressions by name. Each gets a column that counts its matches in the raw text."""
    n_buckets: _Buckets | None = setting("features.n_buckets", None, ignored=_FIXED_TERMS)
    """Hash the terms into this many columns, and keep no vocabulary."""
    select: Literal["chi2", "mutual_info"] | None = setting("features.select", None)
    """Keep only the terms that are most related to the labels, by chi-squared or by mutual
    information."""
    select_k: Count | None = setting("features.select_k", None, needs="select")
    """How many terms `select` keeps. By default it keeps 10,000."""
    reduce: Literal["lsa", "pca"] | None = setting("features.reduce", None)
    """Project the terms onto fewer columns, by LSA (truncated SVD) or by PCA."""
    n_components: Count | None = setting("features.n_components", None, needs="reduce")
    """How many columns `reduce` makes. By default it makes 100, if the data allow."""
    seed: Seed = setting(None, 0)
    """The random seed of the LSA or PCA that `reduce` fits."""

    def counting(self) -> dict[str, Any]:
        """Return, by name, the settings that affect the raw term counts.

        The other settings only prune and weight the counts, so changing them needs no recount.
        """
        return {name: getattr(self, name) for name in _COUNTING}


def check_ngrams(**values: Any) -> NgramSettings:
    """Return the settings with defaults filled in, or raise InputError for a wrong one."""
    known = [field.name for field in fields(NgramSettings)]
    if unknown := sorted(values.keys() - known):
        raise InputError(
            f"There is no setting {unknown[0]} for n-gram features. "
            f"The settings are: {', '.join(known)}."
        )
    for name in values.keys() & {"vocabulary", "stop_words", "word_ngrams", "char_ngrams"}:
        values[name] = _as_list(values[name])
    settings = NgramSettings(**checked_fields(NgramSettings(**values)))
    for name in "word_ngrams", "char_ngrams":
        if (pair := getattr(settings, name)) and pair[0] > pair[1]:
            refuse(name, pair, _RANGE)
    if settings.token_pattern and _compile("token_pattern", settings.token_pattern).groups > 1:
        expected = "a pattern with at most one capturing group. Write other groups as (?:...)"
        refuse("token_pattern", settings.token_pattern, expected)
    patterns = {
        str(name): _compile("patterns", pattern).pattern
        for name, pattern in (settings.patterns or {}).items()
    }
    settings.patterns = patterns or None
    _check_together(settings)
    return settings


def restore_ngram_settings(saved: Mapping[str, Any]) -> NgramSettings:
    """Return the checked settings of a saved model, from the values in its JSON.

    A setting that an older version did not save gets its value from `OLD_FORMAT_VALUES`.
    """
    return check_ngrams(**{**OLD_FORMAT_VALUES, **saved})


def _as_list(value: Any) -> Any:
    """Convert any collection to a list in a fixed order, and return other values unchanged.

    A set is sorted. A mapping from term to column, as scikit-learn uses, is ordered by column.
    """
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


def _check_together(settings: NgramSettings) -> None:
    if not (settings.word_ngrams or settings.char_ngrams or settings.patterns):
        raise InputError(
            "These settings give no features. Set at least one of `word_ngrams`, `char_ngrams` "
            "and `patterns`."
        )
    if settings.vocabulary and settings.n_buckets:
        raise InputError(
            "`vocabulary` cannot be combined with `n_buckets`, because hashed features have no "
            "vocabulary. Remove one of the two settings."
        )
    for name in ("word_pairs", "first_words"):
        if getattr(settings, name) and (settings.n_buckets or settings.vocabulary):
            raise InputError(
                f"`{name}` learns its terms from the training texts, so it cannot be hashed with "
                "`n_buckets` or combined with a fixed `vocabulary`. Remove one of these settings."
            )
    if type(settings.min_df) is type(settings.max_df) and settings.min_df > settings.max_df:
        raise InputError(
            "`min_df` is above `max_df`, so no term can be kept. Lower `min_df` or raise `max_df`."
        )
    refuse_conflicts(settings)
