"""Upload texts as bytes, and find on the device the same tokens as `ngrams/scanner.py` does.

The host's state machine reads a character at a time. Here all characters are decided at once.
Whether one continues a token depends only on the previous character, and on the latest character
that is neither a mark nor a joiner.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from textclf_torch.features.device.strings import Spans, positions, upload
from textclf_torch.features.ngrams import scanner as host_scanner
from textclf_torch.features.ngrams.lexicon import PADDING, Lexicon
from textclf_torch.features.ngrams.scanner import EMOJI, FLAG, JOINER, LETTER, MARK, SINGLE, SPACE


class Characters:
    """Texts on a device. Character i has the bytes from `edges[i]` to `edges[i + 1]`.

    Text i has the characters from `bounds[i]` to `bounds[i + 1]`.
    """

    def __init__(self, data: Tensor, offsets: Tensor) -> None:
        self.data = data
        # The first byte of padding marks the end of the last character.
        self.edges = positions(data[: len(data) - PADDING + 1] & 0xC0 != 0x80)
        self.bounds = torch.searchsorted(self.edges, offsets)

    @classmethod
    def of(cls, texts: Lexicon, device: torch.device) -> "Characters":
        return cls(upload(texts.data, device), upload(texts.offsets, device))

    def code_points(self) -> Tensor:
        points = self.data[self.edges[:-1]].int()
        wide = positions(points >= 0x80)
        starts = self.edges[wide]
        sizes = (self.edges[wide + 1] - starts).int()
        value = points[wide] & (torch.full_like(sizes, 0x7F) >> sizes)
        for more in 1, 2, 3:
            next_bits = self.data[starts + more].int() & 0x3F
            value = torch.where(more < sizes, value << 6 | next_bits, value)
        return points.index_copy_(0, wide, value)

    def tokens(self, scanner: str) -> tuple[Spans, Tensor]:
        """Return the tokens, and the bounds of each text's tokens."""
        kinds = _classes(scanner, self.data.device).index_select(0, self.code_points())
        opens_text = torch.zeros_like(self.edges, dtype=torch.bool)
        opens_text = opens_text.index_fill_(0, self.bounds, True)[:-1]
        continues, inside = _continuing(kinds, opens_text), kinds != SPACE
        first = positions(inside & ~continues)
        after = positions(inside & ~F.pad(continues, (0, 1))[1:]) + 1
        if scanner == "sklearn":
            long = positions(after - first > 1)
            first, after = first[long], after[long]
        spans = Spans(self.data, self.edges[first], self.edges[after])
        return spans, torch.searchsorted(first, self.bounds)


def _continuing(kinds: Tensor, opens_text: Tensor) -> Tensor:
    """Return whether each character belongs to the token of the one before it."""
    before = kinds.roll(1).masked_fill_(opens_text, SPACE)
    attaches = (kinds == MARK) | (kinds == JOINER)
    # With nothing to attach to, a mark or a joiner begins a word.
    bases = kinds.masked_fill(attaches & (before == SPACE), LETTER)
    attaches &= before != SPACE
    base_before = bases[~attaches][(~attaches).cumsum(0) - 1].roll(1)
    base_before.masked_fill_(opens_text, SPACE)
    continues = attaches | (kinds == LETTER) & (base_before == LETTER)
    continues |= (kinds == EMOJI) & (before == JOINER) & (base_before >= SINGLE)
    # Of a run of regional indicators, every second one completes a flag.
    flags = positions(kinds == FLAG)
    opens_run = before[flags] != FLAG
    places = flags - flags[opens_run][opens_run.cumsum(0) - 1]
    return continues.index_copy_(0, flags, places % 2 == 1)


@cache
def _classes(scanner: str, device: torch.device) -> Tensor:
    return upload(host_scanner.character_classes(scanner), device)
