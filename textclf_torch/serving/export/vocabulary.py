"""Translate this package's tokenizer into a `tokenizer.json` for the tokenizers library.

Character classes are written out as ranges of code points, because that library's regular
expressions follow a different version of Unicode.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from itertools import chain, starmap
from typing import Any

import numpy as np

from textclf_torch.features.ngrams import scanner
from textclf_torch.features.ngrams.numbers import DIGITS, FOLDED
from textclf_torch.features.ngrams.tokenizer import Tokenizer

Json = dict[str, Any]
# This token has id 0. No text is ever split into it.
UNKNOWN = "[UNK]"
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


def is_encodable(text: str) -> bool:
    return not _SURROGATE.search(text)


def _tokenizer(steps: list[Json], split: Json | None, model: Json, ids: dict[str, int]) -> Json:
    vocabulary = {token: number for token, number in ids.items() if is_encodable(token)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": split,
        "model": model | {"unk_token": UNKNOWN, "vocab": vocabulary},
    }


def _normalizers(source: Tokenizer) -> list[Json]:
    steps = []
    if source.name == "unicode":
        newer = map(chr, chain.from_iterable(starmap(range, _NEWER_FORMS)))
        forms = {one: unicodedata.normalize("NFKC", one) for one in newer}
        sources: dict[str, list[int]] = {}
        for old, new in (source.replacements | forms).items():
            if old != new:
                sources.setdefault(new, []).append(ord(old))
        steps += [*(_replace(_ranges(old), new) for new, old in sources.items()), {"type": "NFKC"}]
    if source.lowercase:
        steps += [_replace(_final_sigma(), "ς"), {"type": "Lowercase"}]
    if source.folds_numbers:
        digits = [point for point in range(scanner.ASSIGNED[0][1]) if chr(point).isdecimal()]
        steps.append(_replace(f"{_ranges(digits)}{{{DIGITS},}}", FOLDED))
    return steps


def _replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


@cache
def _final_sigma() -> str:
    """Match a capital sigma that ends a word. `str.lower` knows that rule; the library does not."""
    cased, skipped = [], []
    for one in map(chr, chain.from_iterable(starmap(range, scanner.ASSIGNED))):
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
