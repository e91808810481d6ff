"""Cut texts into the windows of tokens that a transformer reads. All this runs on the host."""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.features.encoder.recipe import Recipe

# Far more than any tokenizer needs, so that a huge text is not tokenized only to be cut.
_CHARACTERS_A_TOKEN = 32


class Windows(NamedTuple):
    """Windows end to end. Window i has `lengths[i]` of the `ids`, and is part of text `rows[i]`.

    `cut` says for each text whether some of it was left out.
    """

    ids: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    cut: list[bool]


class _Layout(NamedTuple):
    """A text's first `n_prefix` tokens are the prefix's. Each window has one of the `parts` too."""

    n_prefix: int
    parts: list[slice]
    cut: bool


class WindowTokenizer:
    """A window has at most `size` tokens, with the special ones and those of the prefix."""

    def __init__(self, tokenizer: Any, recipe: Recipe, size: int) -> None:
        self.tokenizer, self.recipe, self.size = tokenizer, recipe, size
        probe = tokenizer.encode("a")
        first = probe.special_tokens_mask.index(0)
        last = len(probe.ids) - probe.special_tokens_mask[::-1].index(0)
        self.head, self.tail = probe.ids[:first], probe.ids[last:]
        # Some encoders read their prefix, and leave it and the tokens before it out of the pooling.
        self.n_unpooled = 0
        if recipe.prefix and not recipe.pools_prefix:
            self.n_unpooled = len(self.head) + len(self._encode([""], 1)[0])

    def windows(self, texts: list[str], max_tokens: int) -> Windows:
        windows, rows, cut = [], [], []
        for row, found in enumerate(self._encode(texts, max_tokens)):
            ids, layout = found.ids, self._layout(found, max_tokens)
            head = self.head + ids[: layout.n_prefix]
            windows += [head + ids[part] + self.tail or [0] for part in layout.parts]
            rows += [row] * len(layout.parts)
            cut.append(layout.cut or len(texts[row]) > max_tokens * _CHARACTERS_A_TOKEN)
        lengths = np.fromiter(map(len, windows), np.int64, len(windows))
        ids = np.fromiter(chain.from_iterable(windows), np.int64, lengths.sum())
        return Windows(ids, lengths, np.array(rows), cut)

    def places(self, text: str, max_tokens: int) -> list[tuple[int, int]]:
        """Return where in a text each token of its windows is. Other tokens have an empty place."""
        (found,) = self._encode([text], max_tokens)
        layout, shift = self._layout(found, max_tokens), len(self.recipe.prefix)
        own = [(max(start - shift, 0), end - shift) for start, end in found.offsets]
        head, tail = [(0, 0)] * (len(self.head) + layout.n_prefix), [(0, 0)] * len(self.tail)
        return [place for part in layout.parts for place in head + own[part] + tail or [(0, 0)]]

    def _encode(self, texts: list[str], max_tokens: int) -> list[Any]:
        prefix, most = self.recipe.prefix, max_tokens * _CHARACTERS_A_TOKEN
        # Half a surrogate pair becomes a question mark, which keeps the places.
        whole = [(prefix + text[:most]).encode(errors="replace").decode() for text in texts]
        whole = [text.lower() for text in whole] if self.recipe.lowercase else whole
        return self.tokenizer.encode_batch(whole, add_special_tokens=False)

    def _layout(self, found: Any, max_tokens: int) -> _Layout:
        shift, n_tokens = len(self.recipe.prefix), len(found)
        own = next((n for n in range(n_tokens) if found.token_to_chars(n)[1] > shift), n_tokens)
        if (room := self.size - len(self.head) - own - len(self.tail)) < 1:
            raise InputError(f"`encoder_prefix` fills all {self.size} tokens of the window.")
        read = min(n_tokens - own, max_tokens)
        count = max(1, -(-read // room))
        parts = [
            slice(own + read * n // count, own + read * (n + 1) // count) for n in range(count)
        ]
        return _Layout(own, parts, read < n_tokens - own)
