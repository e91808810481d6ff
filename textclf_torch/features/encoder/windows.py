"""Cut texts into the windows of tokens that a transformer reads. All this runs on the host."""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.features.encoder.recipe import Recipe

# A generous upper bound. Texts are truncated by it first, to avoid tokenizing a huge text whole.
CHARACTERS_PER_TOKEN = 32


class Windows(NamedTuple):
    """Windows end to end. Window i has `lengths[i]` of the `ids`, and is part of text `rows[i]`.

    `cut` says for each text whether it was truncated.
    """

    ids: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    cut: list[bool]


class _WindowPlan(NamedTuple):
    """Each window of a text has its first `n_prefix` tokens, and then one slice from `parts`."""

    n_prefix: int
    parts: list[slice]
    cut: bool


class WindowTokenizer:
    """A window has at most `size` tokens, including the special tokens and the prefix."""

    def __init__(self, tokenizer: Any, recipe: Recipe, size: int) -> None:
        self.tokenizer, self.recipe, self.size = tokenizer, recipe, size
        probe = tokenizer.encode("a")
        first = probe.special_tokens_mask.index(0)
        last = len(probe.ids) - probe.special_tokens_mask[::-1].index(0)
        self.head, self.tail = probe.ids[:first], probe.ids[last:]
        # Some encoders read their prefix, and leave it and the tokens before it out of the pooling.
        self.n_unpooled = 0
        if recipe.prefix and not recipe.pools_prefix:
            self.n_unpooled = len(self.head) + len(self.prefix_ids())

    def windows(self, texts: list[str], max_tokens: int) -> Windows:
        windows, rows, cut = [], [], []
        for row, encoding in enumerate(self._encode(texts, max_tokens)):
            ids, plan = encoding.ids, self._plan(encoding, max_tokens)
            head = self.head + ids[: plan.n_prefix]
            windows += [head + ids[part] + self.tail or [0] for part in plan.parts]
            rows += [row] * len(plan.parts)
            cut.append(plan.cut or len(texts[row]) > max_tokens * CHARACTERS_PER_TOKEN)
        lengths = np.fromiter(map(len, windows), np.int64, len(windows))
        ids = np.fromiter(chain.from_iterable(windows), np.int64, lengths.sum())
        return Windows(ids, lengths, np.array(rows), cut)

    def spans(self, text: str, max_tokens: int) -> list[tuple[int, int]]:
        """Return the span in `text` of each token of its windows. Added tokens get (0, 0)."""
        (encoding,) = self._encode([text], max_tokens)
        plan, shift = self._plan(encoding, max_tokens), len(self.recipe.prefix)
        spans = [(max(start - shift, 0), end - shift) for start, end in encoding.offsets]
        head, tail = [(0, 0)] * (len(self.head) + plan.n_prefix), [(0, 0)] * len(self.tail)
        return [span for part in plan.parts for span in head + spans[part] + tail or [(0, 0)]]

    def prefix_ids(self) -> list[int]:
        """Return the ids of the prefix alone. A text's first word may change the last of them."""
        return self._encode([""], 1)[0].ids

    def split_prefixes(self, texts: list[str]) -> list[tuple[list[int], int]]:
        """Return the ids of each text with its prefix, and how many of them are the prefix's."""
        return [(one.ids, self._plan(one, 1).n_prefix) for one in self._encode(texts, 1)]

    def _encode(self, texts: list[str], max_tokens: int) -> list[Any]:
        prefix, limit = self.recipe.prefix, max_tokens * CHARACTERS_PER_TOKEN
        # Half a surrogate pair becomes a question mark, which keeps the offsets.
        whole = [(prefix + text[:limit]).encode(errors="replace").decode() for text in texts]
        whole = [text.lower() for text in whole] if self.recipe.lowercase else whole
        return self.tokenizer.encode_batch(whole, add_special_tokens=False)

    def _plan(self, encoding: Any, max_tokens: int) -> _WindowPlan:
        shift, total = len(self.recipe.prefix), len(encoding)
        n_prefix = next((n for n in range(total) if encoding.token_to_chars(n)[1] > shift), total)
        if (room := self.size - len(self.head) - n_prefix - len(self.tail)) < 1:
            raise InputError(f"`encoder_prefix` fills the {self.size}-token window. Shorten it.")
        n_read = min(total - n_prefix, max_tokens)
        n_windows = max(1, -(-n_read // room))
        edges = [n_prefix + n_read * n // n_windows for n in range(n_windows + 1)]
        return _WindowPlan(n_prefix, list(map(slice, edges, edges[1:])), n_read < total - n_prefix)
