"""Learn, look up and hash word n-grams with tensor operations.

A `Window` is a list of equally long tensors of token ids, one for each position in an n-gram.
`window[n][i]` is token n of the n-gram that starts at position i. It is -1 past the end of a text,
and for an unknown token. For the text [5, 7, 9], the window of bigrams is [[5, 7, 9], [7, 9, -1]].

N-grams are matched one token at a time, through their prefixes. The id of a one-token prefix is
that token's id. The id of a longer prefix is its index among the sorted keys of its length, where

    key = (id of the prefix without its last token) * base + (id of its last token)

and `base` is the number of distinct tokens in the vocabulary.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from textclf_torch.features.device.chunks import high_half, positions, upload
from textclf_torch.features.ngrams.lexicon import Lexicon
from textclf_torch.features.ngrams.vocabularies import MULTIPLIER, Buckets, Phrases

Window: TypeAlias = list[Tensor]


class _Index(NamedTuple):
    """A vocabulary of word n-grams, as tables that can be searched on a device.

    `keys[n - 2]` has the sorted keys of the prefixes of n tokens. `terms[n - 1]` maps the id of a
    prefix of n tokens to its column, or to -1 if that prefix is not itself a term.
    """

    keys: list[Tensor]
    terms: list[Tensor]


_INDEXES: WeakKeyDictionary[Phrases, dict[torch.device, _Index]] = WeakKeyDictionary()


def learn(
    tokens: Lexicon, windows: Callable[[], Iterable[Window]], ngrams: tuple[int, int]
) -> Phrases:
    """Return the vocabulary of all the n-grams that occur in the texts, in dictionary order.

    `windows()` yields a `Window` for each chunk of texts, and is called once for each n-gram
    length. Its token ids index `tokens`. `ngrams` is the shortest and the longest length.
    """
    shortest, longest = ngrams
    base = max(len(tokens), 1)
    singles = torch.cat([window[0].unique() for window in windows()]).unique()
    table = torch.arange(base, dtype=torch.int32, device=singles.device)[:, None]
    by_length = [table[singles[singles >= 0]]]
    keys: list[Tensor] = []
    for length in range(1, longest):
        parts = []
        for window in windows():
            *_, prefixes = _prefixes(window[:length], keys, base)
            parts.append(_keys(prefixes, window[length], base).unique())
        new_keys = torch.cat(parts).unique()
        new_keys = new_keys[new_keys >= 0]
        keys.append(_with_sentinel(new_keys))
        table = torch.cat([table[new_keys // base], (new_keys % base).int()[:, None]], 1)
        by_length.append(table)
    kept = by_length[shortest - 1 :]
    grams = torch.cat([F.pad(part, (0, longest - part.shape[1]), value=-1) for part in kept])
    for place in reversed(range(longest)):
        grams = grams[grams[:, place].sort(stable=True).indices]
    # Drop the tokens that are in no term. Ids are shifted by 1, so the padding, -1, marks item 0.
    used = torch.zeros(base + 1, dtype=torch.bool, device=grams.device)
    used = used.index_fill_(0, grams.flatten().long() + 1, True)[1:]
    numbers = F.pad(used.cumsum(0).int() - 1, (0, 1), value=-1)
    return Phrases(tokens.subset(positions(used).cpu().numpy()), numbers[grams].cpu().numpy())


def find(phrases: Phrases, window: Window) -> Iterator[Tensor]:
    """Look up a window's n-grams in the vocabulary, and yield one tensor for each length from 1 up.

    Item i of a tensor is the column of the n-gram that starts at position i, or -1 if it is
    unknown.
    """
    device = window[0].device
    by_device = _INDEXES.setdefault(phrases, {})
    if device not in by_device:
        by_device[device] = _index(phrases, device)
    keys, terms = by_device[device]
    prefixes = _prefixes(window, keys, max(len(phrases.tokens), 1))
    return (table[prefix] for table, prefix in zip(terms, prefixes, strict=True))


def hash_ngrams(buckets: Buckets, hashes: Tensor, window: Window) -> Iterator[Tensor]:
    """Hash a window's n-grams to columns, and yield one tensor for each length from 1 up.

    `hashes` has the hash of each token id. The columns equal those that `Buckets` gives on the CPU.
    """
    state = torch.zeros_like(window[0])
    kept = None
    if buckets.kept is not None:
        kept = _with_sentinel(upload(buckets.kept, state.device).long())
    for tokens in window:
        state = (state ^ high_half(state) ^ hashes[tokens]) * (MULTIPLIER - 2**64)
        bucket_ids = (high_half(high_half(state) * buckets.n_buckets)).masked_fill_(tokens < 0, -1)
        yield bucket_ids if kept is None else _search(kept, bucket_ids)


def _index(phrases: Phrases, device: torch.device) -> _Index:
    window, base = list(upload(phrases.grams, device).T.long()), max(len(phrases.tokens), 1)
    lengths = torch.stack(window).ge(0).sum(0)
    index, prefixes, size = _Index([], []), window[0], base
    for length, tokens in enumerate(window, 1):
        if length > 1:
            keys = _keys(prefixes, tokens, base)
            distinct_keys = keys.unique()
            index.keys.append(_with_sentinel(distinct_keys[distinct_keys >= 0]))
            prefixes, size = _search(index.keys[-1], keys), len(index.keys[-1])
        # The table has one extra item, so that the id -1 of an unknown prefix gives the column -1.
        terms, whole = prefixes.new_full((size + 1,), -1), positions(lengths == length)
        index.terms.append(terms.index_copy_(0, prefixes[whole], whole))
    return index


def _prefixes(window: Window, keys: list[Tensor], base: int) -> Iterator[Tensor]:
    """Yield, for each length from 1 up, the id of the prefix at each position, or -1 if unknown."""
    yield (prefixes := window[0])
    for tokens, known in zip(window[1:], keys, strict=True):
        yield (prefixes := _search(known, _keys(prefixes, tokens, base)))


def _keys(prefixes: Tensor, tokens: Tensor, base: int) -> Tensor:
    return (prefixes * base + tokens).masked_fill_((prefixes < 0) | (tokens < 0), -1)


def _with_sentinel(keys: Tensor) -> Tensor:
    """Append the largest int64 to sorted keys, so that a search always returns a valid index."""
    return torch.cat([keys, keys.new_full((1,), torch.iinfo(torch.int64).max)])


def _search(known: Tensor, keys: Tensor) -> Tensor:
    """Return the index of each key in the sorted tensor `known`, or -1 if it is not there."""
    places = torch.searchsorted(known, keys)
    return places.masked_fill_(known[places] != keys, -1)
