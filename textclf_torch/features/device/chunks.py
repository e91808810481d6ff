"""Copy texts to a GPU in chunks, and split them there into words and character n-grams.

`read` yields the chunks, in which every word and n-gram has become an integer id. It uses
`Characters` to tokenize UTF-8 bytes, and `distinct` to give strings their ids.

Nested lists, such as the words of each text, are stored flat, with `bounds`: the offset at which
each group starts, followed by the end of the last group.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from textclf_torch._core.device import free_memory
from textclf_torch._kernels.packed_texts import PADDING, Texts, sizes_of
from textclf_torch._kernels.threads import map_prefetched, slices_of_size
from textclf_torch.features.ngrams import scanner as host_scanner
from textclf_torch.features.ngrams.blocks import CharacterBlock, PairBlock, PatternBlock, WordBlock
from textclf_torch.features.ngrams.count_matrix import BlockCounts
from textclf_torch.features.ngrams.lexicon import Lexicon
from textclf_torch.features.ngrams.scanner import (
    EMOJI,
    FLAG,
    JOINER,
    LETTER,
    MARK,
    SINGLE,
    SPACE,
    Tokens,
)
from textclf_torch.features.ngrams.terms import Terms, count_block

# At its peak, counting needs about this many bytes for each term that can start at a character.
_BYTES_PER_TERM = 100
# With larger chunks, the device would stand idle while the host prepares the first.
_MAX_CHUNK_CHARACTERS = 1 << 25

# Odd 64-bit multipliers, written as signed because tensors are. Products wrap around.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_SCRAMBLE = 0xBF58476D1CE4E5B9 - 2**64


class StringIds(NamedTuple):
    """Groups of strings, such as the words of each text, with each string stored as an integer id.

    Group i is `ids[bounds[i]:bounds[i + 1]]`, on the device. An id is an index into `strings`, the
    distinct strings, which are in CPU memory.
    """

    strings: Lexicon
    ids: Tensor
    bounds: Tensor

    @classmethod
    def of(cls, spans: Spans, bounds: Tensor) -> StringIds:
        strings, ids = distinct(spans)
        return cls(Lexicon(*(part.cpu().numpy() for part in strings.packed())), ids.int(), bounds)

    def places(self) -> tuple[Tensor, Tensor]:
        """Return, for each item of `ids`, the index of its group and its position in that group."""
        return expand_runs(self.bounds.diff(), len(self.ids))

    def where(self, keep: Tensor) -> StringIds:
        """Return the same groups with only the items of `ids` where the mask `keep` is true."""
        kept = positions(keep)
        return StringIds(self.strings, self.ids[kept], torch.searchsorted(kept, self.bounds))

    def mapped(self, values: np.ndarray) -> Tensor:
        """Return `values[ids]` on the device. `values` has one item per distinct string."""
        return upload(values, self.ids.device).index_select(0, self.ids)


class CharacterGrams(NamedTuple):
    """The character n-grams of a chunk of texts, stored once for each distinct word.

    Text i has the word ids `words[bounds[i]:bounds[i + 1]]`. Group j of `grams` holds the n-grams
    of the word with the id j.
    """

    grams: StringIds
    words: Tensor
    bounds: Tensor


class Chunk(NamedTuple):
    """A batch of texts, tokenized on the device and ready to be counted.

    `words` has each text's tokens, and `characters` its character n-grams. `patterns` has the
    counts of the regular expressions, from the CPU. A field is None if the settings do not need it.
    """

    n_texts: int
    words: StringIds | None
    characters: CharacterGrams | None
    patterns: BlockCounts | None


class _HostChunk(NamedTuple):
    """The part of a chunk's work that the CPU does: normalising, and matching regular expressions.

    `tokens` is set only for a custom `token_pattern`, which a GPU cannot match.
    """

    texts: Lexicon
    tokens: Tokens | None
    patterns: BlockCounts | None


def read(terms: Terms, texts: Texts, device: torch.device) -> Iterator[Chunk]:
    """Split texts into one or more chunks that fit the device's memory, and yield each tokenized.

    The CPU prepares the next chunk while the device works on the current one.
    """
    bytes_per_character = _BYTES_PER_TERM * _terms_per_character(terms)
    size = min(_MAX_CHUNK_CHARACTERS, free_memory(device) // bytes_per_character)
    parts = [texts[rows] for rows in slices_of_size(sizes_of(texts) + 1, max(size, 1))]
    for prepared in map_prefetched(partial(_prepare, terms), parts):
        yield _on_device(terms, prepared, device)


def _terms_per_character(terms: Terms) -> int:
    """Return the most terms that can start at one character, plus 2, for estimating memory.

    The 2 allows for tokenizing, which needs about as much memory as two terms per character.
    """
    n_terms = 2
    for block in terms.blocks:
        if isinstance(block, WordBlock | CharacterBlock):
            n_terms += block.ngrams[1]
        elif isinstance(block, PairBlock):
            n_terms += block.window
    return n_terms


def _has_words(terms: Terms) -> bool:
    return any(isinstance(block, WordBlock | PairBlock) for block in terms.blocks)


def _prepare(terms: Terms, texts: Texts) -> _HostChunk:
    tokenizer = terms.tokenizer
    tokens = tokenizer.tokens(texts) if tokenizer.pattern and _has_words(terms) else None
    patterns = (
        count_block(block, texts) for block in terms.blocks if isinstance(block, PatternBlock)
    )
    return _HostChunk(tokenizer.encode(texts), tokens, next(patterns, None))


def _on_device(terms: Terms, host: _HostChunk, device: torch.device) -> Chunk:
    tokenizer = terms.tokenizer
    words = grams = None
    texts = Characters.of(host.texts, device)
    if host.tokens is not None:
        spans = Spans(*(upload(part, device) for part in host.tokens.strings))
        words = StringIds.of(spans, upload(host.tokens.bounds, device))
    elif _has_words(terms):
        words = StringIds.of(*texts.tokens(tokenizer.name))
        if tokenizer.stop_words:
            words = words.where(words.mapped(tokenizer.is_kept(words.strings.strings)))
    for block in terms.blocks:
        if isinstance(block, CharacterBlock):
            grams = _character_grams(texts, *block.ngrams)
    return Chunk(len(host.texts), words, grams, host.patterns)


def _character_grams(texts: Characters, shortest: int, longest: int) -> CharacterGrams:
    """Split each distinct word into n-grams once, after padding it with a space on both sides."""
    spans, bounds = texts.tokens("whitespace")
    distinct_words, ids = distinct(spans)
    words = Characters(*distinct_words.packed(margin=1))
    sizes = words.bounds.diff()
    owners, places = expand_runs(sizes, len(words.edges) - 1)
    lengths = torch.arange(shortest, longest + 1, device=ids.device).repeat(len(owners), 1)
    # A word with fewer than `shortest` characters is one n-gram.
    lengths[:, 0] = sizes.clamp(max=shortest)[owners]
    first, which = (places[:, None] + lengths <= sizes[owners, None]).nonzero().T.contiguous()
    grams = Spans(words.data, words.edges[first], words.edges[first + lengths[first, which]])
    gram_ids = StringIds.of(grams, torch.searchsorted(first, words.bounds))
    return CharacterGrams(gram_ids, ids.int(), bounds)


class Characters:
    """UTF-8 texts on a device, with the boundaries of their characters worked out.

    Character i has the bytes from `edges[i]` to `edges[i + 1]` of `data`. Text i has the characters
    from `bounds[i]` to `bounds[i + 1]`.
    """

    def __init__(self, data: Tensor, offsets: Tensor) -> None:
        self.data = data
        # The first byte of padding marks the end of the last character.
        self.edges = positions(data[: len(data) - PADDING + 1] & 0xC0 != 0x80)
        self.bounds = torch.searchsorted(self.edges, offsets)

    @classmethod
    def of(cls, texts: Lexicon, device: torch.device) -> Characters:
        return cls(upload(texts.data, device), upload(texts.offsets, device))

    def code_points(self) -> Tensor:
        """Decode the UTF-8 bytes, and return the Unicode code point of every character."""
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
        """Tokenize the texts exactly as the scanner of that name in `ngrams/scanner.py` does.

        Returns the tokens' byte ranges and `bounds`: text i has tokens `bounds[i]` to
        `bounds[i + 1]`.
        """
        kinds = _classes(scanner, self.data.device).index_select(0, self.code_points())
        opens_text = torch.zeros_like(self.edges, dtype=torch.bool)
        opens_text = opens_text.index_fill_(0, self.bounds, True)[:-1]
        continues = _continuing(kinds, opens_text)
        inside = kinds != SPACE
        first = positions(inside & ~continues)
        after = positions(inside & ~F.pad(continues, (0, 1))[1:]) + 1
        if scanner == "sklearn":
            long = positions(after - first > 1)
            first, after = first[long], after[long]
        spans = Spans(self.data, self.edges[first], self.edges[after])
        return spans, torch.searchsorted(first, self.bounds)


def _continuing(kinds: Tensor, opens_text: Tensor) -> Tensor:
    """Return a mask of the characters that continue the token of the character before them.

    `kinds` has each character's scanner class, and `opens_text` marks each text's first character.
    Unlike the CPU's state machine, this decides all characters at once. That is possible because
    the answer for a character depends only on the previous character, and on the nearest earlier
    character that is not a combining mark or a zero-width joiner.
    """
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


class Spans(NamedTuple):
    """Strings as ranges of a tensor of UTF-8 bytes: string i is `data[starts[i]:ends[i]]`.

    No string is empty, and `data` ends with `PADDING` spare bytes.
    """

    data: Tensor
    starts: Tensor
    ends: Tensor

    def take(self, rows: Tensor) -> Spans:
        return Spans(self.data, self.starts[rows], self.ends[rows])

    def packed(self, margin: int = 0) -> tuple[Tensor, Tensor]:
        """Copy the strings end to end, with `margin` spaces on both sides of each.

        Returns the new bytes and the offsets of the strings in them.
        """
        sizes = self.ends - self.starts
        offsets = bounds_of(sizes + 2 * margin)
        owners, steps = expand_runs(sizes)
        data = self.data.new_full((len(owners) + 2 * margin * len(sizes) + PADDING,), ord(" "))
        data[offsets[owners] + margin + steps] = self.data[self.starts[owners] + steps]
        return data, offsets


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)


def positions(mask: Tensor) -> Tensor:
    """Return the indices at which a one-dimensional mask is true."""
    return mask.nonzero()[:, 0]


def bounds_of(sizes: Tensor) -> Tensor:
    """Return the offsets of consecutive groups of these sizes: [2, 3] gives [0, 2, 5]."""
    return F.pad(sizes.cumsum(0), (1, 0))


def expand_runs(sizes: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """For consecutive groups of these sizes, return each item's group and its position within it.

    Sizes [2, 3] give [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]. Passing the sum of the sizes as `total`
    avoids waiting for the GPU to compute it.
    """
    bounds = bounds_of(sizes)
    total = int(bounds[-1]) if total is None else total
    owners = torch.repeat_interleave(sizes.long(), output_size=total)
    return owners, torch.arange(total, device=sizes.device) - bounds[owners]


def distinct(strings: Spans) -> tuple[Spans, Tensor]:
    """Return the distinct strings, and each string's id among them.

    Strings are grouped by a hash, and each is compared with its group's representative. Those that
    differ are grouped again by another hash, so two different strings never share an id.
    """
    chosen, ids, differing = _group(strings, 0)
    for salt in count(1):
        if not len(differing):
            break
        more, more_ids, left = _group(strings.take(differing), salt)
        ids[differing] = more_ids + len(chosen)
        chosen, differing = torch.cat([chosen, differing[more]]), differing[left]
    return strings.take(chosen), ids


def _group(strings: Spans, salt: int) -> tuple[Tensor, Tensor, Tensor]:
    """Group strings by a hash that depends on `salt`, and detect the hash collisions.

    Returns the index of one representative string for each group, the group of each string, and the
    indices of the strings whose bytes differ from their group's representative.
    """
    sizes = strings.ends - strings.starts
    n_words = (sizes + 7) // 8
    bounds = bounds_of(n_words)
    owners, steps = expand_runs(n_words)
    # Here a "word" is eight bytes read as one int64. The shift drops bytes past the string's end.
    words = strings.data.unfold(0, 8, 1)[strings.starts[owners] + 8 * steps]
    words = words.contiguous().view(torch.int64)[:, 0]
    words <<= 8 * (8 * steps + 8 - sizes[owners]).clamp_(min=0)
    hashes = bounds_of(_mix(words + (steps + salt) * _GOLDEN))[bounds].diff() + sizes
    groups, ids = hashes.unique(return_inverse=True)
    chosen = torch.empty_like(groups).scatter_(0, ids, torch.arange(len(ids), device=ids.device))
    representatives = chosen[ids]
    expected = words[(bounds[representatives][owners] + steps).clamp_(max=len(words) - 1)]
    differs = (sizes != sizes[representatives]).index_fill_(0, owners[words != expected], True)
    return chosen, ids, positions(differs)


def _mix(values: Tensor) -> Tensor:
    for _ in range(2):
        values = (values ^ high_half(values)) * _SCRAMBLE
    return values ^ high_half(values)


def high_half(values: Tensor) -> Tensor:
    """Return the upper 32 bits of each int64, as an unsigned shift by 32 would."""
    return (values >> 32) & 0xFFFFFFFF
