"""The kinds of term that can be counted: words, first words, word pairs, characters and patterns.

Each kind is a "block" of adjacent columns within the n-gram features. Every block has the same
interface:

    name           its name in settings and saved models.
    prefix         what its terms' names start with, such as "char:".
    fixed          whether the user listed its terms, so that frequency limits never prune them.
    terms          its vocabulary, which maps each term to a column within the block.
    find(texts)    lists the column of every occurrence of a term.
    spans(text)    locates its terms in one text, as rows of (column, start, end).
    learn(chunks)  returns a copy whose vocabulary has every term of the chunks of texts, and each
                   chunk's counts. A block of patterns has nothing to learn.
"""

import re
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch._kernels.threads import kernel, map_threads
from textclf_torch.errors import InputError
from textclf_torch.features.ngrams.count_matrix import BlockCounts, FoundTerms
from textclf_torch.features.ngrams.lexicon import Lexicon, Strings, distinct, merge, pack
from textclf_torch.features.ngrams.scanner import scan
from textclf_torch.features.ngrams.tokenizer import Tokenizer
from textclf_torch.features.ngrams.vocabularies import Buckets, Phrases, learn_phrases
from textclf_torch.settings.ngrams import MAX_NGRAM


@dataclass(frozen=True)
class WordBlock:
    """Word n-grams, where n is at least `ngrams[0]` and at most `ngrams[1]`."""

    name: ClassVar[str] = "words"
    prefix: ClassVar[str] = ""

    tokenizer: Tokenizer
    ngrams: tuple[int, int]
    terms: Phrases | Buckets
    fixed: bool = False

    def find(self, texts: Texts) -> FoundTerms:
        tokens = self.tokenizer.tokens(texts)
        return self._found(self.terms.find_ngrams(tokens, self.ngrams), tokens.bounds)

    def learn(self, chunks: list[Texts]) -> tuple[Self, list[BlockCounts]]:
        tokens, ids, bounds = number_tokens(self.tokenizer, chunks)
        terms = learn_phrases(tokens, ids, bounds, self.ngrams)
        if len(terms.tokens) < len(tokens):  # Tokens that are in no n-gram were dropped.
            ids = map_threads(terms.tokens.locate(tokens).take, ids)
        block = replace(self, terms=terms)
        _ = terms.index  # Built once, before the threads ask for it.

        def count_chunk(chunk_ids: np.ndarray, chunk_bounds: np.ndarray) -> BlockCounts:
            columns = terms.walk(chunk_ids, chunk_bounds)
            return block._found(columns, chunk_bounds).counted(len(terms))

        return block, map_threads(count_chunk, ids, bounds)

    def spans(self, text: str) -> np.ndarray:
        tokens = self.tokenizer.tokens([text])
        columns = self.terms.find_ngrams(tokens, self.ngrams)
        first, extra = np.nonzero(columns >= 0)
        starts, ends = self.tokenizer.origins(text)
        edges = starts[tokens.strings.starts[first]], ends[tokens.strings.ends[first + extra] - 1]
        return np.column_stack([columns[first, extra], *edges])

    def _found(self, columns: np.ndarray, bounds: np.ndarray) -> FoundTerms:
        lengths = _ngram_totals(bounds, *self.ngrams)
        return FoundTerms(columns.ravel(), bounds * columns.shape[1], lengths)


class FirstWordBlock(WordBlock):
    """The first few words of each text, counted as separate features such as "first:who".

    Its tokenizer has a `limit`, and so returns only those words.
    """

    name: ClassVar[str] = "first_words"
    prefix: ClassVar[str] = "first:"


def number_tokens(
    tokenizer: Tokenizer, chunks: list[Texts]
) -> tuple[Lexicon, list[np.ndarray], list[np.ndarray]]:
    """Tokenize chunks of texts in parallel, and give every distinct token an integer id.

    Returns the sorted distinct tokens, each chunk's array of token ids, and each chunk's `bounds`:
    its text i has the ids from `bounds[i]` to `bounds[i + 1]`.
    """

    def read(texts: Texts) -> tuple[Lexicon, np.ndarray, np.ndarray]:
        tokens = tokenizer.tokens(texts)
        words, ids = distinct(tokens.strings)
        return pack(words), ids, tokens.bounds

    lexicons, local_ids, bounds = zip(*map_threads(read, chunks), strict=True)
    tokens, renumberings = merge(lexicons)
    ids = map_threads(lambda new, old: new.take(old, out=old), renumberings, local_ids)
    return tokens, ids, list(bounds)


@kernel
def _ngram_totals(bounds: np.ndarray, shortest: int, longest: int) -> np.ndarray:
    """Return each text's number of word n-grams. Text i has `bounds[i + 1] - bounds[i]` tokens."""
    totals = np.empty(len(bounds) - 1, np.int64)
    for text in range(len(totals)):
        totals[text] = 0
        for n in range(shortest, longest + 1):
            totals[text] += max(bounds[text + 1] - bounds[text] - n + 1, 0)
    return totals


def fixed_words(tokenizer: Tokenizer, vocabulary: list[str]) -> WordBlock:
    """Return the block for a user's fixed `vocabulary`, with its columns in the order of the list.

    Each entry is tokenized as a text would be. An empty, overlong or repeated entry raises
    InputError.
    """
    strings, bounds = tokenizer.tokens(vocabulary)
    sizes = np.diff(bounds)
    invalid = np.flatnonzero((sizes == 0) | (sizes > MAX_NGRAM))
    if len(invalid):
        row = invalid[0]
        raise InputError(
            f"The term {vocabulary[row]!r} in `vocabulary` has {sizes[row]} tokens after "
            f"tokenizing and removing stop words, but a term needs 1 to {MAX_NGRAM}. Remove it."
        )
    tokens, (ids,) = merge([pack(strings)])
    grams = np.full((len(sizes), sizes.max()), -1, np.int32)
    grams[np.arange(sizes.max()) < sizes[:, None]] = ids
    terms = Phrases(tokens, grams)
    # Looking up a term that is listed twice gives the position of its last copy.
    last = terms.locate(terms)
    repeated = np.flatnonzero(last != np.arange(len(terms)))
    if len(repeated):
        row = repeated[0]
        raise InputError(
            f"`vocabulary` lists the same term twice: {vocabulary[row]!r} and "
            f"{vocabulary[last[row]]!r} have the same tokens. Remove one of them."
        )
    return WordBlock(tokenizer, (int(sizes.min()), int(sizes.max())), terms, fixed=True)


@dataclass(frozen=True)
class PairBlock:
    """Unordered pairs of tokens that are at most `window` positions apart in a text.

    A pair is stored as a two-token phrase in dictionary order. With a window of 2, "lost my card"
    has the pairs "lost my", "card my" and "card lost".
    """

    name: ClassVar[str] = "word_pairs"
    prefix: ClassVar[str] = "pair:"
    fixed: ClassVar[bool] = False

    tokenizer: Tokenizer
    window: int
    terms: Phrases

    def find(self, texts: Texts) -> FoundTerms:
        tokens = self.tokenizer.tokens(texts)
        return self._found(*self._pairs(self.terms.tokens.find(tokens.strings), tokens.bounds))

    def learn(self, chunks: list[Texts]) -> tuple[Self, list[BlockCounts]]:
        tokens, ids, bounds = number_tokens(self.tokenizer, chunks)
        pairs, edges = zip(*map_threads(self._pairs, ids, bounds), strict=True)
        terms = learn_phrases(tokens, list(pairs), [_pair_bounds(part) for part in pairs], (2, 2))
        pairs = tuple(map_threads(terms.tokens.locate(tokens).take, pairs))
        block = replace(self, terms=terms)
        _ = terms.index  # Built once, before the threads ask for it.

        def count_chunk(chunk_pairs: np.ndarray, chunk_edges: np.ndarray) -> BlockCounts:
            return block._found(chunk_pairs, chunk_edges).counted(len(terms))

        return block, map_threads(count_chunk, pairs, edges)

    def spans(self, text: str) -> np.ndarray:
        """Return (column, start, end) for both words of each known pair, shape (n, 3)."""
        tokens = self.tokenizer.tokens([text])
        positions = _pair_positions(tokens.bounds, self.window)[0].ravel()
        pairs = self._pairs(self.terms.tokens.find(tokens.strings), tokens.bounds)[0]
        starts, ends = self.tokenizer.origins(text)
        edges = starts[tokens.strings.starts[positions]], ends[tokens.strings.ends[positions] - 1]
        spans = np.column_stack([self._columns(pairs).repeat(2), *edges])
        return spans[spans[:, 0] >= 0]

    def _pairs(self, ids: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """List the pairs in texts of token ids, as a flat array with two ids for each pair.

        Also returns `edges`: text i has the pairs from `edges[i]` to `edges[i + 1]`.
        """
        positions, edges = _pair_positions(bounds, self.window)
        left, right = ids[positions[:, 0]], ids[positions[:, 1]]
        return np.column_stack([np.minimum(left, right), np.maximum(left, right)]).ravel(), edges

    def _columns(self, pairs: np.ndarray) -> np.ndarray:
        return self.terms.walk(pairs, _pair_bounds(pairs))[::2, 1].copy()

    def _found(self, pairs: np.ndarray, edges: np.ndarray) -> FoundTerms:
        return FoundTerms(self._columns(pairs), edges, np.diff(edges))


def _pair_bounds(pairs: np.ndarray) -> np.ndarray:
    """Return bounds that make each pair a two-token text, so that it is looked up as a bigram."""
    return np.arange(0, len(pairs) + 1, 2)


@kernel
def _pair_positions(bounds: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """List every two token positions that are in the same text and at most `window` apart.

    Text i has the tokens from `bounds[i]` to `bounds[i + 1]`. Returns the positions, shape
    (pairs, 2), and `edges`: text i has the pairs from `edges[i]` to `edges[i + 1]`.
    """
    positions = np.empty((bounds[-1] * window, 2), np.int64)
    edges = np.zeros(len(bounds), np.int64)
    count = 0
    for text in range(len(bounds) - 1):
        for left in range(bounds[text], bounds[text + 1]):
            for right in range(left + 1, min(left + window + 1, bounds[text + 1])):
                positions[count, 0], positions[count, 1] = left, right
                count += 1
        edges[text + 1] = count
    return positions[:count], edges


class _WordIndex(NamedTuple):
    """Links a chunk's texts to their words, and each distinct word to its character n-grams.

    Text i has the word ids `words[text_bounds[i]:text_bounds[i + 1]]`. The word with the id w has
    the n-grams from `word_bounds[w]` to `word_bounds[w + 1]`.
    """

    words: np.ndarray
    text_bounds: np.ndarray
    word_bounds: np.ndarray


@dataclass(frozen=True)
class CharacterBlock:
    """Character n-grams within words, as scikit-learn's `char_wb` defines them.

    A word is the text between white space, with a space added on both sides. Each distinct word in
    a chunk of texts is split into n-grams and looked up only once, however often it occurs.
    """

    name: ClassVar[str] = "characters"
    prefix: ClassVar[str] = "char:"
    fixed: ClassVar[bool] = False

    tokenizer: Tokenizer
    ngrams: tuple[int, int]
    terms: Lexicon | Buckets

    def find(self, texts: Texts) -> FoundTerms:
        grams, index = self._split(texts)
        return _characters_by_text(self.terms.find(grams), index)

    def learn(self, chunks: list[Texts]) -> tuple[Self, list[BlockCounts]]:
        lexicons, ids, indexes = zip(*map_threads(self._distinct_ngrams, chunks), strict=True)
        terms, renumberings = merge(lexicons)
        block = replace(self, terms=terms)
        return block, map_threads(
            lambda new, old, index: _characters_by_text(new[old], index).counted(len(terms)),
            renumberings,
            ids,
            indexes,
        )

    def spans(self, text: str) -> np.ndarray:
        words = scan(self.tokenizer.encode([text]), "whitespace").strings
        padded = pack(words, margin=1)
        first, last, bounds = _character_ngrams(padded.data, padded.offsets, *self.ngrams)
        columns = self.terms.find(Strings(padded.data, first, last))
        word = np.repeat(np.arange(len(padded)), np.diff(bounds))
        shift = words.starts[word] - padded.offsets[word] - 1
        low, high = words.starts[word], words.ends[word] - 1
        starts, ends = self.tokenizer.origins(text)
        first, last = np.clip(first + shift, low, high), np.clip(last - 1 + shift, low, high)
        return np.column_stack([columns, starts[first], ends[last]])[columns >= 0]

    def _split(self, texts: Texts) -> tuple[Strings, _WordIndex]:
        """Return the n-grams of the texts' distinct words, and which text has which n-grams."""
        tokens = scan(self.tokenizer.encode(texts), "whitespace")
        words, ids = distinct(tokens.strings)
        padded = pack(words, margin=1)
        starts, ends, bounds = _character_ngrams(padded.data, padded.offsets, *self.ngrams)
        return Strings(padded.data, starts, ends), _WordIndex(ids, tokens.bounds, bounds)

    def _distinct_ngrams(self, texts: Texts) -> tuple[Lexicon, np.ndarray, _WordIndex]:
        grams, index = self._split(texts)
        terms, ids = distinct(grams)
        return pack(terms), ids, index


def _characters_by_text(gram_columns: np.ndarray, index: _WordIndex) -> FoundTerms:
    columns, bounds = _expand(gram_columns, *index)
    return FoundTerms(columns, bounds, bounds[1:] - bounds[:-1])


@kernel
def _character_ngrams(
    data: np.ndarray, offsets: np.ndarray, shortest: int, longest: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List the character n-grams of each word, where word w is `data[offsets[w]:offsets[w + 1]]`.

    Returns each n-gram's start and end in `data`, and `bounds`: word w has the n-grams from
    `bounds[w]` to `bounds[w + 1]`. A word with fewer than `shortest` characters is one n-gram.
    """
    starts = np.empty(len(data) * (longest - shortest + 1), np.int64)
    ends = np.empty(len(starts), np.int64)
    bounds = np.empty(len(offsets), np.int64)
    edges = np.empty(len(data), np.int64)
    bounds[0] = count = 0
    for word in range(len(offsets) - 1):
        size = 0
        for position in range(offsets[word], offsets[word + 1]):
            edges[size] = position
            size += data[position] & 0xC0 != 0x80
        edges[size] = offsets[word + 1]
        for n in range(min(shortest, size), min(longest, size) + 1):
            for first in range(size - n + 1):
                starts[count], ends[count] = edges[first], edges[first + n]
                count += 1
        bounds[word + 1] = count
    return starts[:count], ends[:count], bounds


@kernel
def _expand(
    gram_columns: np.ndarray, words: np.ndarray, text_bounds: np.ndarray, word_bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """List the columns of every text's character n-grams, from those of the distinct words.

    `gram_columns` has the column of each n-gram of each distinct word, and the other arguments are
    the fields of `_WordIndex`. Returns the `columns` and `bounds` of `FoundTerms`.
    """
    total = 0
    for word in words:
        total += word_bounds[word + 1] - word_bounds[word]
    columns = np.empty(total, np.int32)
    bounds = np.empty(len(text_bounds), np.int64)
    bounds[0] = count = 0
    for text in range(len(text_bounds) - 1):
        for i in range(text_bounds[text], text_bounds[text + 1]):
            for gram in range(word_bounds[words[i]], word_bounds[words[i] + 1]):
                columns[np.uint64(count)] = gram_columns[np.uint64(gram)]
                count += 1
        bounds[text + 1] = count
    return columns, bounds


@dataclass(frozen=True)
class PatternBlock:
    """One column for each named regular expression, which counts its matches in the raw text.

    The text is not normalised or lowercased first. `terms` has the names of the patterns in use.
    """

    name: ClassVar[str] = "patterns"
    prefix: ClassVar[str] = "pattern:"
    fixed: ClassVar[bool] = True

    patterns: dict[str, re.Pattern[str]]
    terms: Lexicon

    def find(self, texts: Texts) -> FoundTerms:
        patterns = self._in_use()
        by_text = [
            [column for column, pattern in patterns for match in pattern.finditer(text) if match[0]]
            for text in texts
        ]
        columns = np.array([column for row in by_text for column in row], np.int32)
        bounds = np.cumsum([0, *map(len, by_text)])
        # Unlike words, matches do not measure a text's length, so the length is always 1.
        return FoundTerms(columns, bounds, np.ones(len(texts), np.int64))

    def spans(self, text: str) -> np.ndarray:
        spans = [
            (column, *match.span())
            for column, pattern in self._in_use()
            for match in pattern.finditer(text)
            if match[0]
        ]
        return np.array(spans, np.int64).reshape(-1, 3)

    def _in_use(self) -> list[tuple[int, re.Pattern[str]]]:
        """Return (column, pattern) for each pattern that feature selection has kept."""
        return list(enumerate(self.patterns[name] for name in self.terms.strings.decode()))


Block = WordBlock | CharacterBlock | PairBlock | PatternBlock
