"""Normalise texts and split them into tokens."""

import re
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from textclf_torch._core.copies import CURLY_QUOTES, INVISIBLE, TURKISH_I, replace_all, unicode_form
from textclf_torch._core.formatting import warn
from textclf_torch._kernels.character_map import CharacterMap
from textclf_torch._kernels.packed_texts import PackedTexts, Texts
from textclf_torch.features.ngrams.lexicon import Lexicon, Strings, encode
from textclf_torch.features.ngrams.numbers import (
    DIGITS,
    FOLDED,
    MAX_GAP,
    fold_numbers,
    long_numbers,
)
from textclf_torch.features.ngrams.scanner import Tokens, scan
from textclf_torch.settings.ngrams import NgramSettings

# To tell whether normalising merges a character with earlier text, look back this many characters.
_CONTEXT = 32


class Normalizer(NamedTuple):
    """Normalises a text before it is tokenized. Each field is one step, applied in this order."""

    # What to replace before NFKC. With None, the text keeps its Unicode form.
    replacements: tuple[tuple[str, str], ...] | None
    lowercase: bool
    # Whether the Turkish dotted and dotless i are read as a plain i.
    joins_turkish_i: bool
    # How many separators a long number may have between two digits. Long numbers are replaced with
    # "0000000" (see `numbers.py`), unless this is None.
    number_gap: int | None

    @classmethod
    def of(cls, settings: NgramSettings) -> "Normalizer":
        if settings.tokenizer != "unicode":
            return cls(
                replacements=None,
                lowercase=settings.lowercase,
                joins_turkish_i=False,
                number_gap=None,
            )
        replacements = INVISIBLE | (CURLY_QUOTES if settings.straight_quotes else {})
        has_current_rules = settings.tokenizer_version > 1
        gap = MAX_GAP if has_current_rules else 0
        return cls(
            replacements=tuple(replacements.items()),
            lowercase=settings.lowercase,
            joins_turkish_i=settings.lowercase and has_current_rules,
            number_gap=gap if settings.fold_numbers else None,
        )

    def apply(self, text: str) -> str:
        text = self.with_numbers_kept(text)
        return text if self.number_gap is None else long_numbers(self.number_gap).sub(FOLDED, text)

    def with_numbers_kept(self, text: str) -> str:
        """Apply every step of normalisation except the replacement of long numbers."""
        if self.replacements is not None and not text.isascii():
            text = unicode_form("NFKC", replace_all(text, self.replacements))
        text = text.lower() if self.lowercase else text
        return replace_all(text, TURKISH_I.items()) if self.joins_turkish_i else text


class Tokenizer:
    """Normalises texts, splits them into tokens and removes stop words, as the settings say.

    If `limit` is not 0, only the first `limit` tokens of each text are kept.
    """

    def __init__(self, settings: NgramSettings, stop_words: list[str], limit: int = 0) -> None:
        self.limit = limit
        self.name = settings.tokenizer
        self.normalizer = Normalizer.of(settings)
        self.pattern = re.compile(settings.token_pattern) if settings.token_pattern else None
        self.stop_words = stop_words
        self._stop = encode(sorted(set(self.normalise(stop_words)))) if stop_words else None

    def normalise(self, texts: Texts) -> list[str]:
        return list(map(self.normalizer.apply, texts))

    def encode(self, texts: Texts) -> Lexicon:
        """Normalise the texts into one buffer of UTF-8. This is a fast version of `normalise`."""
        packed = _character_map(self.normalizer)(PackedTexts.of(texts))
        encoded, gap = Lexicon(packed.data, packed.offsets), self.normalizer.number_gap
        return encoded if gap is None else fold_numbers(encoded, gap)

    def _unfolded(self, texts: list[str]) -> list[str]:
        """Normalise the texts, but leave their long numbers as they are."""
        return list(map(self.normalizer.with_numbers_kept, texts))

    def tokens(self, texts: Texts) -> Tokens:
        """Return the tokens that are not stop words, as byte ranges of the normalised texts."""
        tokens = self._all_tokens(texts)
        if self._stop is not None:
            kept = np.flatnonzero(self.is_kept(tokens.strings))
            tokens = Tokens(tokens.strings.take(kept), np.searchsorted(kept, tokens.bounds))
        if self.limit:
            sizes = np.minimum(np.diff(tokens.bounds), self.limit)
            bounds = np.concatenate([[0], sizes.cumsum()])
            kept = np.arange(bounds[-1]) + np.repeat(tokens.bounds[:-1] - bounds[:-1], sizes)
            tokens = Tokens(tokens.strings.take(kept), bounds)
        return tokens

    def is_kept(self, words: Strings) -> np.ndarray:
        """Return a mask of the words that are not stop words. `stop_words` must not be empty."""
        assert self._stop is not None
        return self._stop.find(words) < 0

    def warn_of_split_stop_words(self) -> None:
        sizes = np.diff(self._all_tokens(self.stop_words).bounds)
        if split := [word for word, size in zip(self.stop_words, sizes, strict=True) if size > 1]:
            warn(
                f"The tokenizer splits {len(split)} of the stop words, such as {split[0]!r}, into "
                "several tokens, so they never match. List each part in `stop_words` instead."
            )

    def _all_tokens(self, texts: Texts) -> Tokens:
        if self.pattern is None:
            return scan(self.encode(texts), self.name)
        texts = self.normalise(texts)
        group = self.pattern.groups
        by_text = [
            [match.span(group) for match in self.pattern.finditer(text) if match[group]]
            for text in texts
        ]
        sizes = [len(spans) for spans in by_text]
        edges = np.array(list(chain.from_iterable(by_text)), np.int64).reshape(-1, 2)
        edges += np.repeat(np.cumsum([0, *map(len, texts)])[:-1], sizes)[:, None]
        data = encode(texts).data
        first_bytes = np.flatnonzero(data & 0xC0 != 0x80)
        strings = Strings(data, first_bytes[edges[:, 0]], first_bytes[edges[:, 1]])
        return Tokens(strings, np.cumsum([0, *sizes]))

    def origins(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Map the normalised text back to the original, so that a term can be highlighted there.

        Returns two arrays with an item for each UTF-8 byte of the normalised text: the start and
        the end, in `text`, of the characters that the byte came from.
        """
        starts, ends = self._unfolded_origins(text)
        if (gap := self.normalizer.number_gap) is None:
            return starts, ends
        unfolded = self.normalizer.with_numbers_kept(text)
        kept = np.ones(len(starts), bool)
        edges = np.flatnonzero(encode([unfolded]).data & 0xC0 != 0x80)
        # Each byte of a folded number maps to the whole original number.
        for number in long_numbers(gap).finditer(unfolded):
            first, last = edges[[*number.span()]]
            starts[first:last], ends[first:last] = starts[first], ends[last - 1]
            kept[first + DIGITS : last] = False
        return starts[kept], ends[kept]

    def _unfolded_origins(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        if text.isascii():
            return np.arange(len(text)), np.arange(1, len(text) + 1)
        import regex

        clusters: list[list[str]] = []
        before = ""  # The last few characters that normalising does not drop.
        for piece in regex.findall(r"\X", text):
            # Some neighbours, such as Korean letters typed one by one, normalise into one.
            if clusters and not piece.isascii() and self._merge_when_normalised(before, piece):
                clusters[-1].append(piece)
                before = self._unfolded([before + piece])[0][-_CONTEXT:]
            else:
                clusters.append([piece])
                before = piece[-_CONTEXT:]
        pieces = list(map("".join, clusters))
        edges = np.cumsum([0, *map(len, pieces)])
        sizes = np.diff(encode(self._unfolded(pieces)).offsets)
        return np.repeat(edges[:-1], sizes), np.repeat(edges[1:], sizes)

    def _merge_when_normalised(self, left: str, right: str) -> bool:
        """Tell whether normalising deletes all of `right`, or merges it with the end of `left`."""
        first, second, both = self._unfolded([left, right, left + right])
        return not second or len(first) + len(second) != len(both)


@cache
def _character_map(normalizer: Normalizer) -> CharacterMap:
    """Return a fast version of the normalizer, which works on packed UTF-8 texts.

    The map works one character at a time, so it misses long numbers of ASCII digits. The caller
    must apply `fold_numbers` to its result.
    """

    def is_contextual(character: str) -> bool:
        forms = normalizer._replace(lowercase=False).with_numbers_kept(character)
        has_other_digits = any(form.isdecimal() and not form.isascii() for form in forms)
        # A capital sigma has another lower case at the end of a word.
        has_sigma = normalizer.lowercase and "Σ" in forms
        return has_sigma or (has_other_digits and normalizer.number_gap is not None)

    return CharacterMap(normalizer.apply, is_contextual)


def listed_stop_words(settings: NgramSettings) -> list[str]:
    if settings.stop_words != "english":
        return list(settings.stop_words or [])
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return sorted(ENGLISH_STOP_WORDS)
