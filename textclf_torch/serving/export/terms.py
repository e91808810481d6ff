"""Build the part of the graph that finds a text's terms, from its token and character ids."""

from typing import Any, NamedTuple

import numpy as np

from textclf_torch.features.ngrams.blocks import Terms
from textclf_torch.features.ngrams.characters import CharacterBlock
from textclf_torch.features.ngrams.pairs import PairBlock
from textclf_torch.features.ngrams.words import FirstWordBlock
from textclf_torch.serving.export import vocabulary
from textclf_torch.serving.export.builder import INT64, Graph
from textclf_torch.serving.export.vocabulary import Json

# The graph's inputs.
WORDS, CHARACTERS = "input_ids", "character_ids"
_END = np.iinfo(np.int64).max


class TermMatches(NamedTuple):
    """The term found at each position of a text, for one block of features.

    `columns` has each term's column, or the block's size where no term matches. `length` is the
    number of positions, which `idf="textbook"` divides by.
    """

    columns: str
    length: str | None


def find_terms(graph: Graph, terms: Terms) -> tuple[list[TermMatches], dict[str, Json]]:
    """Add each block's look-up to the graph. Also return the tokenizers, by the graph's input."""
    blocks: list[Any] = terms.blocks
    word_blocks = [block for block in blocks if not isinstance(block, CharacterBlock)]
    stop_words = terms.tokenizer.normalise(terms.tokenizer.stop_words)
    tokens = [token for block in word_blocks for token in block.terms.tokens.strings.decode()]
    token_ids = vocabulary.assign_ids([*tokens, *stop_words])
    tokenizers = {WORDS: vocabulary.word_tokenizer(terms.tokenizer, token_ids)}
    ids = graph.input(WORDS, INT64, ["tokens"])
    if stop_words:
        kept = ~np.isin(np.arange(len(token_ids)), [token_ids[word] or -1 for word in stop_words])
        ids = graph.Compress(ids, graph.Gather(kept, ids), axis=0)
    matches = []
    for block in blocks:
        if isinstance(block, CharacterBlock):
            columns, tokenizers[CHARACTERS] = _characters(graph, block)
            matches.append(TermMatches(columns, None))
        else:
            matches.append(_words(graph, block, ids, token_ids))
    return matches, tokenizers


def _words(graph: Graph, block: Any, ids: str, token_ids: dict[str, int]) -> TermMatches:
    block_ids = [token_ids[token] for token in block.terms.tokens.strings.decode()]
    grams = np.array([*block_ids, -1])[block.terms.grams]
    if isinstance(block, PairBlock):
        columns = _pairs(graph, ids, grams, block.window, len(token_ids))
        reaches = np.arange(1, block.window + 1)
    else:
        if isinstance(block, FirstWordBlock):
            ids = graph.Slice(ids, [0], [vars(block.tokenizer)["limit"]])
        columns = _ngrams(graph, ids, grams, len(token_ids))
        reaches = np.arange(block.ngrams[0] - 1, block.ngrams[1])
    return TermMatches(columns, graph.ReduceSum(graph.Max(graph.Sub(graph.Size(ids), reaches), 0)))


def _characters(graph: Graph, block: Any) -> tuple[str, Json]:
    """Find character n-grams. Words are two spaces apart, so that no term matches across words."""
    terms = block.terms.strings.decode()
    token_ids = vocabulary.assign_ids("".join(terms))
    sizes = np.array([len(term) for term in terms], np.int64)
    grams = np.full((len(terms), sizes.max(initial=1)), -1)
    grams[np.arange(grams.shape[1]) < sizes[:, None]] = [token_ids[c] for c in "".join(terms)]
    ids = graph.input(CHARACTERS, INT64, ["characters"])
    # The last word needs a trailing space. Copy the leading one, which an empty text lacks.
    closed = graph.Concat(ids, graph.Slice(ids, [0], [1]), axis=0)
    columns = _ngrams(graph, closed, grams, len(token_ids))
    return columns, vocabulary.character_tokenizer(block.tokenizer, token_ids)


def _ngrams(graph: Graph, ids: str, grams: np.ndarray, n_ids: int) -> str:
    """Walk a trie from every position at once. `grams` has each term's ids, padded with -1.

    Nodes below n_terms are the terms' columns, higher nodes are mere prefixes, and -1 is no match.
    """
    n_terms, sizes = len(grams), (grams >= 0).sum(1)
    prefixes, n_nodes = np.zeros(n_terms, np.int64), n_terms
    levels: list[str] = []
    for depth, queries in enumerate(_shifted(graph, ids, grams.shape[1])):
        rows = np.flatnonzero(sizes > depth)
        keys, key_of_row = np.unique(
            prefixes[rows] * n_ids + grams[rows, depth], return_inverse=True
        )
        nodes, whole = n_nodes + np.arange(len(keys)), sizes[rows] == depth + 1
        nodes[key_of_row[whole]] = rows[whole]
        prefixes[rows], n_nodes = nodes[key_of_row], n_nodes + len(keys)
        if levels:
            queries = graph.Add(graph.Mul(levels[-1], n_ids), queries)
        levels.append(graph.look_up(queries, keys, nodes, -1))
    reached = graph.Concat(*levels, axis=0)
    return graph.Where(graph.Less(reached, 0), n_terms, graph.Min(reached, n_terms))


def _pairs(graph: Graph, ids: str, grams: np.ndarray, window: int, n_ids: int) -> str:
    left, *rights = _shifted(graph, ids, window + 1)
    left, right = graph.Tile(left, [window]), graph.Concat(*rights, axis=0)
    queries = graph.Add(graph.Mul(graph.Min(left, right), n_ids), graph.Max(left, right))
    keys = grams.min(1) * n_ids + grams.max(1)
    return graph.look_up(queries, keys, np.arange(len(grams)), len(grams))


def _shifted(graph: Graph, ids: str, count: int) -> list[str]:
    """Return ids[n:] for each n below `count`, padded with the unknown id to len(ids) + 1."""
    padded = graph.Concat(ids, np.zeros(count, np.int64), axis=0)
    return [graph.Slice(padded, [n], [n + 1 - count or _END]) for n in range(count)]
