"""Our normaliser and scanners, restated as the `tokenizer.json` of the tokenizers library.

Classes of characters are written out as ranges, since its regular expressions follow another
version of Unicode than ours.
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
# No scanner makes this token. Its number is 0.
UNKNOWN = "[UNK]"
_SURROGATE = re.compile("[\ud800-\udfff]")
# Before version 1, the library's NFKC is that of Unicode 9. These ranges have forms added since.
_NEWER_FORMS = (
    *((0x32FF, 0x3300), (0xA7F1, 0xA7F5), (0xAB69, 0xAB6A), (0x10781, 0x107BB)),
    *((0x1CCD6, 0x1CCFA), (0x1E030, 0x1E06E), (0x1F16C, 0x1F16D), (0x1FBF0, 0x1FBFA)),
)


def numbered(tokens: Iterable[str]) -> dict[str, int]:
    """Number the distinct tokens from 1. None of those that UTF-8 cannot hold is ever found."""
    ordered = sorted(set(tokens) - {UNKNOWN}, key=lambda token: (not is_encodable(token), token))
    return {token: number for number, token in enumerate([UNKNOWN, *ordered])}


def word_tokenizer(ours: Tokenizer, numbers: dict[str, int]) -> Json:
    """Return a tokenizer that gives a number for each of our tokens, stop words included."""
    pattern = {"Regex": _token_pattern(ours.name)}
    split = {"type": "Split", "pattern": pattern, "behavior": "Removed", "invert": True}
    return _tokenizer(_normalizers(ours), split, {"type": "WordLevel"}, numbers)


def character_tokenizer(ours: Tokenizer, numbers: dict[str, int]) -> Json:
    """Return a tokenizer that gives a number for each character of " word  word  word"."""
    spacing = [
        _replace(f"{_class_of('whitespace', scanner.SPACE)}+", "  "),
        _replace(r"\A  |  \z", ""),
        {"type": "Prepend", "prepend": " "},
    ]
    return _tokenizer([*_normalizers(ours), *spacing], None, {"type": "BPE", "merges": []}, numbers)


def is_encodable(text: str) -> bool:
    return not _SURROGATE.search(text)


def _tokenizer(steps: list[Json], split: Json | None, model: Json, numbers: dict[str, int]) -> Json:
    vocabulary = {token: number for token, number in numbers.items() if is_encodable(token)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": split,
        "model": model | {"unk_token": UNKNOWN, "vocab": vocabulary},
    }


def _normalizers(ours: Tokenizer) -> list[Json]:
    steps = []
    if ours.name == "unicode":
        newer = map(chr, chain.from_iterable(starmap(range, _NEWER_FORMS)))
        forms = {one: unicodedata.normalize("NFKC", one) for one in newer}
        sources: dict[str, list[int]] = {}
        for old, new in (ours.replacements | forms).items():
            if old != new:
                sources.setdefault(new, []).append(ord(old))
        steps += [*(_replace(_ranges(old), new) for new, old in sources.items()), {"type": "NFKC"}]
    if ours.lowercase:
        steps += [_replace(_final_sigma(), "ς"), {"type": "Lowercase"}]
    if ours.folds_numbers:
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
    """Return the regular expression that the scanner's own docstring gives."""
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
    """Write code points as a class of a regular expression."""
    points = np.sort(code_points)
    points = points[(points < 0xD800) | (points > 0xDFFF)]
    runs = np.split(points, np.flatnonzero(np.diff(points) > 1) + 1)
    ends = (sorted({run[0], run[-1]}) for run in runs)
    return f"[{''.join('-'.join(map(_escaped, pair)) for pair in ends)}]"


def _escaped(point: int) -> str:
    return rf"\x{{{point:x}}}"
