"""Word n-grams on a device: learn them, look them up, or hash them.

In a `Window`, `window[n][i]` is the id of token n of the n-gram that starts at position i. It is -1
past a text's end, or for an unknown token. The id of a one-token prefix is that token's id. The id
of a longer prefix is its index among the sorted keys of its length, where
key = (id of the prefix without its last token) * (number of tokens) + (id of its last token).
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from textclf_torch.features.device.strings import high_half, positions, upload
from textclf_torch.features.ngrams.buckets import MULTIPLIER, Buckets
from textclf_torch.features.ngrams.lexicon import Lexicon
from textclf_torch.features.ngrams.phrases import Phrases

Window: TypeAlias = list[Tensor]


class _Index(NamedTuple):
    """`keys[n - 2]` has the keys of length n. `terms[n - 1]` maps their prefix ids to terms."""

    keys: list[Tensor]
    terms: list[Tensor]


_INDEXES: WeakKeyDictionary[Phrases, dict[torch.device, _Index]] = WeakKeyDictionary()


def learn(
    tokens: Lexicon, windows: Callable[[], Iterable[Window]], ngrams: tuple[int, int]
) -> Phrases:
    """Return every n-gram in one or more windows, in dictionary order."""
    (shortest, longest), base = ngrams, max(len(tokens), 1)
    singles = torch.cat([window[0].unique() for window in windows()]).unique()
    table = torch.arange(base, dtype=torch.int32, device=singles.device)[:, None]
    by_length = [table[singles[singles >= 0]]]
    keys: list[Tensor] = []
    for length in range(1, longest):
        parts = []
        for window in windows():
            *_, prefixes = _prefixes(window[:length], keys, base)
            parts.append(_keys(prefixes, window[length], base).unique())
        found = torch.cat(parts).unique()
        found = found[found >= 0]
        keys.append(_with_sentinel(found))
        table = torch.cat([table[found // base], (found % base).int()[:, None]], 1)
        by_length.append(table)
    kept = by_length[shortest - 1 :]
    grams = torch.cat([F.pad(one, (0, longest - one.shape[1]), value=-1) for one in kept])
    for place in reversed(range(longest)):
        grams = grams[grams[:, place].sort(stable=True).indices]
    # Tokens that are in no term are dropped. Item 0 stands for the padding.
    used = torch.zeros(base + 1, dtype=torch.bool, device=grams.device)
    used = used.index_fill_(0, grams.flatten().long() + 1, True)[1:]
    numbers = F.pad(used.cumsum(0).int() - 1, (0, 1), value=-1)
    return Phrases(tokens.subset(positions(used).cpu().numpy()), numbers[grams].cpu().numpy())


def find(phrases: Phrases, window: Window) -> Iterator[Tensor]:
    """Yield for each length the term that begins at each start, or -1."""
    device, known = window[0].device, _INDEXES.setdefault(phrases, {})
    if device not in known:
        known[device] = _index(phrases, device)
    keys, terms = known[device]
    prefixes = _prefixes(window, keys, max(len(phrases.tokens), 1))
    return (table[prefix] for table, prefix in zip(terms, prefixes, strict=True))


def hash_ngrams(buckets: Buckets, hashes: Tensor, window: Window) -> Iterator[Tensor]:
    """Do `find` for hashed terms, as `ngrams/buckets.py` does. `hashes` is indexed by token id."""
    state = torch.zeros_like(window[0])
    kept = None
    if buckets.kept is not None:
        kept = _with_sentinel(upload(buckets.kept, state.device).long())
    for tokens in window:
        state = (state ^ high_half(state) ^ hashes[tokens]) * (MULTIPLIER - 2**64)
        found = (high_half(high_half(state) * buckets.n_buckets)).masked_fill_(tokens < 0, -1)
        yield found if kept is None else _search(kept, found)


def _index(phrases: Phrases, device: torch.device) -> _Index:
    window, base = list(upload(phrases.grams, device).T.long()), max(len(phrases.tokens), 1)
    lengths = torch.stack(window).ge(0).sum(0)
    index, prefixes, size = _Index([], []), window[0], base
    for length, tokens in enumerate(window, 1):
        if length > 1:
            keys = _keys(prefixes, tokens, base)
            found = keys.unique()
            index.keys.append(_with_sentinel(found[found >= 0]))
            prefixes, size = _search(index.keys[-1], keys), len(index.keys[-1])
        # The prefix id -1 indexes the extra item.
        terms, whole = prefixes.new_full((size + 1,), -1), positions(lengths == length)
        index.terms.append(terms.index_copy_(0, prefixes[whole], whole))
    return index


def _prefixes(window: Window, keys: list[Tensor], base: int) -> Iterator[Tensor]:
    """Yield for each length the prefix that begins at each start, or -1."""
    yield (prefixes := window[0])
    for tokens, known in zip(window[1:], keys, strict=True):
        yield (prefixes := _search(known, _keys(prefixes, tokens, base)))


def _keys(prefixes: Tensor, tokens: Tensor, base: int) -> Tensor:
    return (prefixes * base + tokens).masked_fill_((prefixes < 0) | (tokens < 0), -1)


def _with_sentinel(keys: Tensor) -> Tensor:
    """Append the largest int64 to sorted keys, so that a search always returns a valid index."""
    return torch.cat([keys, keys.new_full((1,), torch.iinfo(torch.int64).max)])


def _search(known: Tensor, keys: Tensor) -> Tensor:
    places = torch.searchsorted(known, keys)
    return places.masked_fill_(known[places] != keys, -1)
