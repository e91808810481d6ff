"""Translate this package's rules for words and categories into files for the tokenizers library.

Character classes are written out as ranges of code points, because that library's regular
expressions follow a different version of Unicode.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, starmap
from typing import Any

import numpy as np

from textclf_torch._core.copies import CURLY_QUOTES, INVISIBLE, TURKISH_I
from textclf_torch._core.groups import normalize_category
from textclf_torch.features.ngrams import scanner
from textclf_torch.features.ngrams.numbers import FOLDED, long_number_pattern
from textclf_torch.features.ngrams.tokenizer import Tokenizer

Json = dict[str, Any]
# This token has id 0. No text is ever split into it.
UNKNOWN = "[UNK]"
# A cell may be "[UNK]", but it is stripped, so it is never a space.
UNKNOWN_CATEGORY = " "
_SURROGATE = re.compile("[\ud800-\udfff]")
# Before version 1, the library's NFKC is that of Unicode 9. These ranges gained NFKC forms later.
_NEWER_FORMS = (
    *((0x32FF, 0x3300), (0xA7F1, 0xA7F5), (0xAB69, 0xAB6A), (0x10781, 0x107BB)),
    *((0x1CCD6, 0x1CCFA), (0x1E030, 0x1E06E), (0x1F16C, 0x1F16D), (0x1FBF0, 0x1FBFA)),
)


def assign_ids(tokens: Iterable[str]) -> dict[str, int]:
    """Number the distinct tokens from 1. Those that UTF-8 cannot encode go last and never match."""
    ordered = sorted(set(tokens) - {UNKNOWN}, key=lambda token: (not is_encodable(token), token))
    return {token: number for number, token in enumerate([UNKNOWN, *ordered])}


def word_tokenizer(source: Tokenizer, ids: dict[str, int]) -> Json:
    """Return a tokenizer that gives an id for each token of `source`, stop words included."""
    pattern = {"Regex": _token_pattern(source.name)}
    split = {"type": "Split", "pattern": pattern, "behavior": "Removed", "invert": True}
    return _tokenizer(_normalizers(source), split, {"type": "WordLevel"}, ids)


def character_tokenizer(source: Tokenizer, ids: dict[str, int]) -> Json:
    """Return a tokenizer that gives an id for each character of " word  word  word"."""
    spacing = [
        _replace(f"{_class_of('whitespace', scanner.SPACE)}+", "  "),
        _replace(r"\A  |  \z", ""),
        {"type": "Prepend", "prepend": " "},
    ]
    return _tokenizer([*_normalizers(source), *spacing], None, {"type": "BPE", "merges": []}, ids)


def category_key(category: str, folded: bool) -> str:
    """Return what `category_tokenizer` turns a category into before it looks that up."""
    # The library has no case folding, so it lowercases. Only Cherokee is folded to capitals.
    return normalize_category(category).lower() if folded else category


def category_tokenizer(ids: dict[str, int], folded: bool) -> Json:
    """Return a tokenizer that gives a cell one id, or none if the cell is empty.

    It follows `as_label` and, if `folded`, `normalize_category`. `ids` are by `category_key`.
    """
    steps = [_replace(r"\r\n?", "\n"), {"type": "NFC"}]
    if folded:
        spellings = INVISIBLE | CURLY_QUOTES | dict.fromkeys("\u200b\ufeff", "")
        lowercase = {one.lower() for one in _characters() if one.lower() != one.casefold()}
        folds = {one: one.casefold().lower() for one in sorted(lowercase)}
        steps += [*_nfkc(spellings), {"type": "Lowercase"}, *_substitutions(folds)]
        steps.append(_replace(f"{_spaces()}+", " "))
    steps.append(_replace(rf"\A{_spaces()}+|{_spaces()}+\z", ""))
    if folded:
        steps.append(_replace(rf"\A-?{_digits()}+\K\.0+\z", ""))
    return _tokenizer(steps, None, {"type": "WordLevel"}, ids, UNKNOWN_CATEGORY)


def nonblank_tokenizer() -> Json:
    """Return a tokenizer that gives one id, or none if `str.strip` would leave nothing."""
    steps = [_replace(rf"\A{_spaces()}+", "")]
    return _tokenizer(steps, None, {"type": "WordLevel"}, {UNKNOWN: 0})


def is_encodable(text: str) -> bool:
    return not _SURROGATE.search(text)


def _tokenizer(
    steps: list[Json], split: Json | None, model: Json, ids: dict[str, int], unknown: str = UNKNOWN
) -> Json:
    vocabulary = {token: number for token, number in ids.items() if is_encodable(token)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": split,
        "model": model | {"unk_token": unknown, "vocab": vocabulary},
    }


def _normalizers(source: Tokenizer) -> list[Json]:
    replacements, lowercase, joins_turkish_i, number_gap = source.normalizer
    steps = [] if replacements is None else _nfkc(dict(replacements))
    if lowercase:
        steps += [_replace(_final_sigma(), "ς"), {"type": "Lowercase"}]
    if joins_turkish_i:
        steps += [_replace(old, new) for old, new in TURKISH_I.items()]
    if number_gap is not None:
        steps.append(_replace(long_number_pattern(number_gap, _digits()), FOLDED))
    return steps


def _nfkc(replacements: dict[str, str]) -> list[Json]:
    """Return the steps that replace some characters, and then apply Python's NFKC."""
    forms = {one: unicodedata.normalize("NFKC", one) for one in _characters(_NEWER_FORMS)}
    return [*_substitutions(replacements | forms), {"type": "NFKC"}]


def _substitutions(replacements: dict[str, str]) -> list[Json]:
    sources: dict[str, list[int]] = {}
    for old, new in replacements.items():
        if old != new:
            sources.setdefault(new, []).append(ord(old))
    return [_replace(_ranges(old), new) for new, old in sources.items()]


def _characters(ranges: Iterable[tuple[int, int]] = scanner.ASSIGNED) -> Iterator[str]:
    return map(chr, chain.from_iterable(starmap(range, ranges)))


@cache
def _spaces() -> str:
    return _ranges([ord(one) for one in _characters() if one.isspace()])


@cache
def _digits() -> str:
    return _ranges([ord(one) for one in _characters() if one.isdecimal()])


def _replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


@cache
def _final_sigma() -> str:
    """Match a capital sigma that ends a word. `str.lower` knows that rule; the library does not."""
    cased, skipped = [], []
    for one in _characters():
        if f"{one}Σ".lower().endswith("ς"):
            cased.append(ord(one))
        elif f"a{one}Σ".lower().endswith("ς"):
            skipped.append(ord(one))
    letter, between = _ranges(cased), f"{_ranges(skipped)}*+"
    return rf"{letter}{between}\KΣ(?!{between}{letter})"


def _token_pattern(name: str) -> str:
    """Return the regular expression for a token, as the docstring of `scanner` states it."""
    if name == "sklearn":
        return f"{_class_of(name, scanner.LETTER)}{{2,}}"
    word = _class_of(name, scanner.LETTER, scanner.MARK, scanner.JOINER)
    symbol = _class_of(name, scanner.EMOJI, scanner.SINGLE)
    flag, mark, joiner, emoji = (
        _class_of(name, kind)
        for kind in (scanner.FLAG, scanner.MARK, scanner.JOINER, scanner.EMOJI)
    )
    return f"{word}+|(?:{flag}{flag}?|{symbol})(?:{mark}|{joiner}{emoji}?)*"


def _class_of(name: str, *kinds: int) -> str:
    return _ranges(np.flatnonzero(np.isin(scanner.character_classes(name), kinds)))


def _ranges(code_points: list[int] | np.ndarray) -> str:
    """Return a regular expression's character class for these code points."""
    points = np.sort(code_points)
    points = points[(points < 0xD800) | (points > 0xDFFF)]
    runs = np.split(points, np.flatnonzero(np.diff(points) > 1) + 1)
    ranges = ("-".join(rf"\x{{{end:x}}}" for end in sorted({run[0], run[-1]})) for run in runs)
    return f"[{''.join(ranges)}]"
