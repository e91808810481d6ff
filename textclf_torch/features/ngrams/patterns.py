"""The block of named regular expressions. They match the raw text, before normalisation."""

import re
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch.features.ngrams.count_matrix import FoundTerms
from textclf_torch.features.ngrams.lexicon import Lexicon


@dataclass(frozen=True)
class PatternBlock:
    name: ClassVar[str] = "patterns"
    prefix: ClassVar[str] = "pattern:"
    fixed: ClassVar[bool] = True

    patterns: dict[str, re.Pattern[str]]
    terms: Lexicon

    def find(self, texts: Texts) -> FoundTerms:
        patterns = self._in_use()
        found = [
            [column for column, pattern in patterns for match in pattern.finditer(text) if match[0]]
            for text in texts
        ]
        columns = np.array([column for row in found for column in row], np.int32)
        bounds = np.cumsum([0, *map(len, found)])
        # Unlike words, matches do not measure a text's length, so the length is always 1.
        return FoundTerms(columns, bounds, np.ones(len(texts), np.int64))

    def spans(self, text: str) -> np.ndarray:
        found = [
            (column, *match.span())
            for column, pattern in self._in_use()
            for match in pattern.finditer(text)
            if match[0]
        ]
        return np.array(found, np.int64).reshape(-1, 3)

    def _in_use(self) -> list[tuple[int, re.Pattern[str]]]:
        return list(enumerate(self.patterns[name] for name in self.terms.strings.decode()))
