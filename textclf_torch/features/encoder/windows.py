"""Tokenize texts for an encoder, and split long texts into windows that fit its maximum length.

A window is one input sequence of the transformer: its special tokens, the prefix (a prompt such as
"query: "), and a stretch of the text. This module does not need PyTorch.
"""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.errors import InputError
from textclf_torch.features.encoder.source import Recipe

# A generous bound on a token's length. A text is cut to `max_tokens` times this many characters
# first, to avoid tokenizing all of a huge text.
CHARACTERS_PER_TOKEN = 32


class Windows(NamedTuple):
    """The token ids of many windows, concatenated in `ids`.

    Window i has `lengths[i]` ids, and comes from the text with the index `rows[i]`. `cut` says for
    each text whether part of it was dropped because it has too many tokens.
    """

    ids: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    cut: list[bool]


class _WindowPlan(NamedTuple):
    """How to split one tokenized text, which starts with `n_prefix` prefix tokens, into windows.

    The tokens at `skipped` are removed first. Window i then has the prefix tokens, followed by the
    remaining tokens at `parts[i]`.
    """

    n_prefix: int
    parts: list[slice]
    skipped: slice


class WindowTokenizer:
    """Wraps a Hugging Face tokenizer to split each text into windows of at most `size` tokens.

    The size includes the prefix and the special tokens. `head` and `tail` are the ids of the
    special tokens that start and end every window, such as [CLS] and [SEP].
    """

    def __init__(self, tokenizer: Any, recipe: Recipe, size: int) -> None:
        self.tokenizer = tokenizer
        self.recipe = recipe
        self.size = size
        # Tokenizing any short text shows which special tokens surround it.
        probe = tokenizer.encode("a")
        first = probe.special_tokens_mask.index(0)
        last = len(probe.ids) - probe.special_tokens_mask[::-1].index(0)
        self.head, self.tail = probe.ids[:first], probe.ids[last:]
        # How many tokens at the start of a window the encoder reads but leaves out of its pooling.
        self.n_unpooled = 0
        if recipe.prefix and not recipe.pools_prefix:
            self.n_unpooled = len(self.head) + len(self.prefix_ids())

    def windows(self, texts: list[str], max_tokens: int) -> Windows:
        """Tokenize the texts, and split up to `max_tokens` tokens of each into equal windows.

        A longer text keeps its last `recipe.end_tokens` tokens, and as many first ones as fit.
        """
        windows, rows, cut = [], [], []
        for row, encoding in enumerate(self._encode(texts, max_tokens)):
            ids, plan = encoding.ids, self._plan(encoding, max_tokens)
            was_cut = bool(ids[plan.skipped])
            del ids[plan.skipped]
            head = self.head + ids[: plan.n_prefix]
            # A model without special tokens still needs one token for an empty text.
            windows += [(head + ids[part] + self.tail) or [0] for part in plan.parts]
            rows += [row] * len(plan.parts)
            cut.append(was_cut or len(texts[row]) > max_tokens * CHARACTERS_PER_TOKEN)
        lengths = np.fromiter(map(len, windows), np.int64, len(windows))
        ids = np.fromiter(chain.from_iterable(windows), np.int64, lengths.sum())
        return Windows(ids, lengths, np.array(rows), cut)

    def spans(self, text: str, max_tokens: int) -> list[tuple[int, int]]:
        """Return the (start, end) in `text` of each token of its windows, in order.

        Special tokens and prefix tokens are not in the text, and get (0, 0).
        """
        (encoding,) = self._encode([text], max_tokens)
        plan = self._plan(encoding, max_tokens)
        shift = len(self.recipe.prefix)
        spans = [(max(start - shift, 0), end - shift) for start, end in encoding.offsets]
        del spans[plan.skipped]
        head, tail = [(0, 0)] * (len(self.head) + plan.n_prefix), [(0, 0)] * len(self.tail)
        return [span for part in plan.parts for span in (head + spans[part] + tail) or [(0, 0)]]

    def prefix_ids(self) -> list[int]:
        """Return the token ids of the prefix when it is tokenized alone.

        When a text follows, the prefix's last token may differ, since it can merge with the text's
        first word.
        """
        return self._encode([""], 1)[0].ids

    def split_prefixes(self, texts: list[str]) -> list[tuple[list[int], int]]:
        """Tokenize `prefix + text` for each text. Return (token ids, number of prefix tokens).

        Each text is first cut to `CHARACTERS_PER_TOKEN` characters.
        """
        return [
            (encoding.ids, self._plan(encoding, 1).n_prefix) for encoding in self._encode(texts, 1)
        ]

    def _encode(self, texts: list[str], max_tokens: int) -> list[Any]:
        prefix, limit = self.recipe.prefix, max_tokens * CHARACTERS_PER_TOKEN
        # Half a surrogate pair becomes a question mark, which keeps the offsets.
        whole = [(prefix + text[:limit]).encode(errors="replace").decode() for text in texts]
        if self.recipe.lowercase:
            whole = [text.lower() for text in whole]
        return self.tokenizer.encode_batch(whole, add_special_tokens=False)

    def _plan(self, encoding: Any, max_tokens: int) -> _WindowPlan:
        shift, total = len(self.recipe.prefix), len(encoding)
        n_prefix = next((n for n in range(total) if encoding.token_to_chars(n)[1] > shift), total)
        if (room := self.size - len(self.head) - n_prefix - len(self.tail)) < 1:
            raise InputError(
                f"`encoder_prefix` fills the {self.size} tokens that the encoder reads at once, "
                "and leaves no room for the text. Shorten the prefix."
            )
        n_read = min(total - n_prefix, max_tokens)
        n_windows = max(1, -(-n_read // room))
        edges = [n_prefix + n_read * n // n_windows for n in range(n_windows + 1)]
        n_last = min(self.recipe.end_tokens, n_read)
        skipped = slice(n_prefix + n_read - n_last, total - n_last)
        return _WindowPlan(n_prefix, list(map(slice, edges, edges[1:])), skipped)
