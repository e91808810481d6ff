"""Build the part of model.onnx that finds which of the model's terms occur in a text.

A term is one n-gram feature, such as a word, a phrase, a pair of words or a run of characters. The
tokenizers give the graph the text's word ids and character ids. In this module, `ids` and other
`str` values are the names of tensors in the graph.
"""

from typing import NamedTuple

import numpy as np

from textclf_torch.features.ngrams.blocks import (
    CharacterBlock,
    FirstWordBlock,
    PairBlock,
    WordBlock,
)
from textclf_torch.features.ngrams.lexicon import Lexicon
from textclf_torch.features.ngrams.terms import Terms
from textclf_torch.features.ngrams.vocabularies import Phrases
from textclf_torch.serving.export import vocabulary
from textclf_torch.serving.export.builder import INT64, Graph
from textclf_torch.serving.export.vocabulary import Json

# The names of the graph's inputs for the text's word ids and character ids.
WORDS = "input_ids"
CHARACTERS = "character_ids"
_END = np.iinfo(np.int64).max


class TermMatches(NamedTuple):
    """The names of two tensors that say which terms of one block occur in a text.

    A block is one kind of term, such as word n-grams. `columns` has an entry for each candidate
    n-gram of the text: its feature column in the block, or the block's number of terms if the model
    does not know it. `length` is the number of n-grams in the text, known or not, which
    `idf="textbook"` divides by. It is None for character n-grams, where the graph cannot count it.
    """

    columns: str
    length: str | None


def find_terms(
    graph: Graph, terms: Terms, prefix: str = ""
) -> tuple[list[TermMatches], dict[str, Json]]:
    """Add nodes that look up a text's terms, and return the matches for each block of terms.

    The second result maps each new input of the graph to the JSON of the tokenizer that fills it.
    The inputs' names start with `prefix`.
    """
    word_blocks = [block for block in terms.blocks if isinstance(block, WordBlock | PairBlock)]
    stop_words = terms.tokenizer.normalise(terms.tokenizer.stop_words)
    tokens = [token for block in word_blocks for token in _phrases(block).tokens.strings.decode()]
    token_ids = vocabulary.assign_ids([*tokens, *stop_words])
    tokenizers = {prefix + WORDS: vocabulary.word_tokenizer(terms.tokenizer, token_ids)}
    ids = graph.input(prefix + WORDS, INT64, [f"{prefix}tokens"])
    if stop_words:
        # Id 0 stands for every unknown word, so it stays even if "[UNK]" is a stop word.
        stop_ids = [token_ids[word] for word in stop_words if word != vocabulary.UNKNOWN]
        kept = ~np.isin(np.arange(len(token_ids)), stop_ids)
        ids = graph.Compress(ids, graph.Gather(kept, ids), axis=0)
    matches = []
    for block in terms.blocks:
        if isinstance(block, CharacterBlock):
            columns, tokenizers[prefix + CHARACTERS] = _characters(graph, block, prefix)
            matches.append(TermMatches(columns, None))
        else:
            assert isinstance(block, WordBlock | PairBlock)
            matches.append(_words(graph, block, ids, token_ids))
    return matches, tokenizers


def _phrases(block: WordBlock | PairBlock) -> Phrases:
    """Return a block's vocabulary. Hashed blocks have none, but are refused before this point."""
    assert isinstance(block.terms, Phrases)
    return block.terms


def _words(
    graph: Graph, block: WordBlock | PairBlock, ids: str, token_ids: dict[str, int]
) -> TermMatches:
    """Add nodes that match a block's terms: word n-grams, word pairs or a text's opening words."""
    phrases = _phrases(block)
    # Renumber the block's own token ids as the tokenizer's. The padding, -1, stays -1.
    block_ids = [token_ids[token] for token in phrases.tokens.strings.decode()]
    grams = np.array([*block_ids, -1])[phrases.grams]
    if isinstance(block, PairBlock):
        columns = _pairs(graph, ids, grams, block.window, len(token_ids))
        reaches = np.arange(1, block.window + 1)
    else:
        if isinstance(block, FirstWordBlock):
            ids = graph.Slice(ids, [0], [block.tokenizer.limit])
        columns = _ngrams(graph, ids, grams, len(token_ids))
        reaches = np.arange(block.ngrams[0] - 1, block.ngrams[1])
    # A text of n tokens has n - r terms whose last token is r places after their first.
    length = graph.ReduceSum(graph.Max(graph.Sub(graph.Size(ids), reaches), 0))
    return TermMatches(columns, length)


def _characters(graph: Graph, block: CharacterBlock, prefix: str) -> tuple[str, Json]:
    """Add nodes that match character n-grams. Return the matched columns, and their tokenizer.

    The tokenizer puts two spaces between words, so that no n-gram matches across two words.
    """
    assert isinstance(block.terms, Lexicon)
    terms = block.terms.strings.decode()
    token_ids = vocabulary.assign_ids("".join(terms))
    sizes = np.array([len(term) for term in terms], np.int64)
    grams = np.full((len(terms), sizes.max(initial=1)), -1)
    grams[np.arange(grams.shape[1]) < sizes[:, None]] = [token_ids[char] for char in "".join(terms)]
    ids = graph.input(prefix + CHARACTERS, INT64, [f"{prefix}characters"])
    # The last word needs a trailing space. Copy the leading one, which an empty text lacks.
    closed = graph.Concat(ids, graph.Slice(ids, [0], [1]), axis=0)
    columns = _ngrams(graph, closed, grams, len(token_ids))
    return columns, vocabulary.character_tokenizer(block.tokenizer, token_ids)


def _ngrams(graph: Graph, ids: str, grams: np.ndarray, n_ids: int) -> str:
    """Add nodes that match n-grams against `ids`, and return the matched terms' columns.

    `grams` has one row of token ids for each term, padded with -1, and `n_ids` is the size of the
    tokenizer's vocabulary. The terms form a trie, with one hash table for each depth. The graph
    walks that trie from every position of the text at once.

    Trie nodes are numbered. A number below n_terms is a complete term's column, a higher number is
    only a prefix of some term, and -1 is no match. The last two become n_terms in the result.
    """
    n_terms = len(grams)
    sizes = (grams >= 0).sum(1)
    # The trie node that each term has reached so far.
    prefixes = np.zeros(n_terms, np.int64)
    n_nodes = n_terms
    levels: list[str] = []
    for depth, queries in enumerate(_shifted(graph, ids, grams.shape[1])):
        rows = np.flatnonzero(sizes > depth)
        keys, key_of_row = np.unique(
            prefixes[rows] * n_ids + grams[rows, depth], return_inverse=True
        )
        nodes = n_nodes + np.arange(len(keys))
        ends_here = sizes[rows] == depth + 1
        nodes[key_of_row[ends_here]] = rows[ends_here]
        prefixes[rows] = nodes[key_of_row]
        n_nodes += len(keys)
        if levels:
            queries = graph.Add(graph.Mul(levels[-1], n_ids), queries)
        levels.append(graph.look_up(queries, keys, nodes, -1))
    reached = graph.Concat(*levels, axis=0)
    return graph.Where(graph.Less(reached, 0), n_terms, graph.Min(reached, n_terms))


def _pairs(graph: Graph, ids: str, grams: np.ndarray, window: int, n_ids: int) -> str:
    """Add nodes that match unordered pairs of words that are at most `window` tokens apart.

    Return the column of each pair in the text, or the number of terms for an unknown pair.
    """
    left, *rights = _shifted(graph, ids, window + 1)
    left = graph.Tile(left, [window])
    right = graph.Concat(*rights, axis=0)
    queries = graph.Add(graph.Mul(graph.Min(left, right), n_ids), graph.Max(left, right))
    keys = grams.min(1) * n_ids + grams.max(1)
    return graph.look_up(queries, keys, np.arange(len(grams)), len(grams))


def _shifted(graph: Graph, ids: str, count: int) -> list[str]:
    """Return `count` copies of `ids`, shifted left by 0, 1, 2... places.

    Each copy is padded with 0, the id of an unknown token, to a length of len(ids) + 1.
    """
    padded = graph.Concat(ids, np.zeros(count, np.int64), axis=0)
    # A negative end counts from the back, but 0 does not, so the last copy needs an explicit end.
    ends = [*range(1 - count, 0), _END]
    return [graph.Slice(padded, [start], [end]) for start, end in enumerate(ends)]
