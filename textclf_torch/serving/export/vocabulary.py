"""Write this package's rules for words and categories as JSON for the tokenizers library.

An export must turn a text into the same tokens as the model does, without this package. So each
function here describes one of our tokenizers in the format of Hugging Face's tokenizer.json.
Character classes are written out as ranges of code points, because that library's regular
expressions follow a different version of Unicode from Python's.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, starmap
from typing import Any

import numpy as np

from textclf_torch._core.copies import CURLY_QUOTES, INVISIBLE, TURKISH_I
from textclf_torch._core.groups_and_times import normalize_category
from textclf_torch.features.ngrams import scanner
from textclf_torch.features.ngrams.numbers import FOLDED, long_number_pattern
from textclf_torch.features.ngrams.tokenizer import Tokenizer

Json = dict[str, Any]
# The token for any word that the model does not know. Its id is 0, and no real token is spelt so.
UNKNOWN = "[UNK]"
# The token for an unseen category. A real cell could be "[UNK]", but never a space, since cells are
# stripped.
UNKNOWN_CATEGORY = " "
_SURROGATE = re.compile("[\ud800-\udfff]")
# Before its version 1, the tokenizers library has the NFKC of Unicode 9. The characters in these
# ranges gained their NFKC forms later, so the export replaces them itself.
_NEWER_FORMS = (
    *((0x32FF, 0x3300), (0xA7F1, 0xA7F5), (0xAB69, 0xAB6A), (0x10781, 0x107BB)),
    *((0x1CCD6, 0x1CCFA), (0x1E030, 0x1E06E), (0x1F16C, 0x1F16D), (0x1FBF0, 0x1FBFA)),
)


def assign_ids(tokens: Iterable[str]) -> dict[str, int]:
    """Give each distinct token an id from 1 upwards. Id 0 is for unknown tokens.

    Tokens with a lone surrogate cannot be written to a UTF-8 file. They get the highest ids, so
    leaving them out of the tokenizer leaves no gap in the numbering.
    """
    ordered = sorted(set(tokens) - {UNKNOWN}, key=lambda token: (not is_encodable(token), token))
    return {token: number for number, token in enumerate([UNKNOWN, *ordered])}


def word_tokenizer(source: Tokenizer, ids: dict[str, int]) -> Json:
    """Return the JSON of a tokenizer that splits a text as `source` does, and gives these `ids`.

    Stop words get ids too, since the graph removes them.
    """
    pattern = {"Regex": _token_pattern(source.name)}
    split = {"type": "Split", "pattern": pattern, "behavior": "Removed", "invert": True}
    return _tokenizer(_normalizers(source), split, {"type": "WordLevel"}, ids)


def character_tokenizer(source: Tokenizer, ids: dict[str, int]) -> Json:
    """Return the JSON of a tokenizer that gives an id for each character of a normalised text.

    The text gets one space in front and two between words, so "a cat" is read as " a  cat".
    """
    spacing = [
        _replace(f"{_class_of('whitespace', scanner.SPACE)}+", "  "),
        _replace(r"\A  |  \z", ""),
        {"type": "Prepend", "prepend": " "},
    ]
    return _tokenizer([*_normalizers(source), *spacing], None, {"type": "BPE", "merges": []}, ids)


def category_key(category: str, folded: bool) -> str:
    """Return a category's spelling in the vocabulary of `category_tokenizer`.

    `folded` is true if the model ignores differences of case and spacing between categories.
    """
    # The library cannot case-fold, so the tokenizer lowercases. That differs from our folded
    # spelling only for Cherokee, which Unicode folds to capitals.
    return normalize_category(category).lower() if folded else category


def category_tokenizer(ids: dict[str, int], folded: bool) -> Json:
    """Return the JSON of a tokenizer that maps a whole categorical cell to one id.

    An empty cell gets no id. The cell is first cleaned as `as_label` does and, if `folded`, also as
    `normalize_category` does. The keys of `ids` must come from `category_key`.
    """
    steps = [_replace(r"\r\n?", "\n"), {"type": "NFC"}]
    if folded:
        spellings = INVISIBLE | CURLY_QUOTES | dict.fromkeys("\u200b\ufeff", "")
        lowercase = {char.lower() for char in _characters() if char.lower() != char.casefold()}
        folds = {char: char.casefold().lower() for char in sorted(lowercase)}
        steps += [*_nfkc(spellings), {"type": "Lowercase"}, *_substitutions(folds)]
        steps.append(_replace(f"{_spaces()}+", " "))
    steps.append(_replace(rf"\A{_spaces()}+|{_spaces()}+\z", ""))
    if folded:
        steps.append(_replace(rf"\A-?{_digits()}+\K\.0+\z", ""))
    return _tokenizer(steps, None, {"type": "WordLevel"}, ids, UNKNOWN_CATEGORY)


def nonblank_tokenizer() -> Json:
    """Return the JSON of a tokenizer that gives no id for a blank text, and one id for any other.

    The graph uses this to work out `no_known_feature` for a model with an encoder.
    """
    steps = [_replace(rf"\A{_spaces()}+", "")]
    return _tokenizer(steps, None, {"type": "WordLevel"}, {UNKNOWN: 0})


def is_encodable(text: str) -> bool:
    """Return whether UTF-8 can encode the text, which it cannot if there is a lone surrogate."""
    return not _SURROGATE.search(text)


def _tokenizer(
    steps: list[Json], split: Json | None, model: Json, ids: dict[str, int], unknown: str = UNKNOWN
) -> Json:
    """Assemble a tokenizer.json from normalizer `steps`, a pre-tokenizer and a vocabulary."""
    vocabulary = {token: number for token, number in ids.items() if is_encodable(token)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": split,
        "model": model | {"unk_token": unknown, "vocab": vocabulary},
    }


def _normalizers(source: Tokenizer) -> list[Json]:
    """Return the library's normalizer steps that change a text as `source.normalizer` does."""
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
    """Return normalizer steps that apply `replacements`, and then NFKC as Python defines it."""
    forms = {char: unicodedata.normalize("NFKC", char) for char in _characters(_NEWER_FORMS)}
    return [*_substitutions(replacements | forms), {"type": "NFKC"}]


def _substitutions(replacements: dict[str, str]) -> list[Json]:
    """Return normalizer steps that replace characters, with one step for each distinct result."""
    sources: dict[str, list[int]] = {}
    for old, new in replacements.items():
        if old != new:
            sources.setdefault(new, []).append(ord(old))
    return [_replace(_ranges(old), new) for new, old in sources.items()]


def _characters(ranges: Iterable[tuple[int, int]] = scanner.ASSIGNED) -> Iterator[str]:
    """Yield each character in these code point ranges, by default `scanner.ASSIGNED`."""
    return map(chr, chain.from_iterable(starmap(range, ranges)))


@cache
def _spaces() -> str:
    return _ranges([ord(char) for char in _characters() if char.isspace()])


@cache
def _digits() -> str:
    return _ranges([ord(char) for char in _characters() if char.isdecimal()])


def _replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


@cache
def _final_sigma() -> str:
    """Return a regular expression that matches a Greek capital sigma at the end of a word.

    Python's `str.lower` gives such a sigma its final form, but the tokenizers library does not.
    """
    cased, skipped = [], []
    for char in _characters():
        if f"{char}Σ".lower().endswith("ς"):
            cased.append(ord(char))
        elif f"a{char}Σ".lower().endswith("ς"):
            skipped.append(ord(char))
    letter = _ranges(cased)
    between = f"{_ranges(skipped)}*+"
    return rf"{letter}{between}\KΣ(?!{between}{letter})"


def _token_pattern(name: str) -> str:
    """Return a regular expression that matches one token of the tokenizer called `name`.

    It follows the rules in the docstring of `features/ngrams/scanner.py`.
    """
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
    """Return a regex class for the characters that the tokenizer `name` puts in any of `kinds`.

    `kinds` are values from `scanner.character_classes`.
    """
    return _ranges(np.flatnonzero(np.isin(scanner.character_classes(name), kinds)))


def _ranges(code_points: list[int] | np.ndarray) -> str:
    """Return a regular expression's character class that matches exactly these code points."""
    points = np.sort(code_points)
    points = points[(points < 0xD800) | (points > 0xDFFF)]
    runs = np.split(points, np.flatnonzero(np.diff(points) > 1) + 1)
    ranges = ("-".join(rf"\x{{{end:x}}}" for end in sorted({run[0], run[-1]})) for run in runs)
    return f"[{''.join(ranges)}]"
