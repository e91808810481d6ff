"""A generated corpus of any size, whose vocabulary keeps growing as that of real text does.

A word's frequency falls as 1 / rank over the first 10,000 words, and as 1 / rank^1.8 from there
on, with no last word. Every word but the commonest belongs to a class, and a document draws some
of its words from its own class. Rows are sorted by label, the hardest order for a stream.
"""

from pathlib import Path

import numpy as np
from numba import njit

N_CLASSES = 4
SHARD_DOCUMENTS = 62_500
_LENGTHS = 10, 46
_HEAD_WORDS, _HEAD_SHARE, _HEAD_SHIFT, _TAIL_EXPONENT = 10_000, 0.88, 2.7, 1.8
_NEUTRAL_WORDS, _TOPICAL_SHARE = 50, 0.3
# Ranks below this are tallied in a table, and the few beyond it in a set.
_TABLE_WORDS = 2**25


def write_corpus(folder: Path, n_documents: int, seed: int) -> int:
    """Write CSV shards with the columns label and text. Return the number of distinct words."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    common, rare = np.zeros(_TABLE_WORDS, bool), set()
    for number, start in enumerate(range(0, n_documents, SHARD_DOCUMENTS)):
        rows = np.arange(start, min(start + SHARD_DOCUMENTS, n_documents))
        labels, lengths = rows * N_CLASSES // n_documents, random.integers(*_LENGTHS, len(rows))
        ranks = _draw_ranks(labels, lengths, random)
        common[ranks[ranks < _TABLE_WORDS]] = True
        rare.update(ranks[ranks >= _TABLE_WORDS].tolist())
        with (folder / f"part-{number:05}.csv").open("wb") as file:
            file.write(b"label,text\n")
            file.write(_spell(labels, lengths, ranks).data)
    return int(common.sum()) + len(rare)


def documents(
    n_documents: int, n_classes: int = N_CLASSES, words: tuple[int, int] = _LENGTHS
) -> tuple[list[str], np.ndarray]:
    """Return texts in memory, each with a number of words in that range, and their classes."""
    random = np.random.default_rng(0)
    labels, lengths = np.arange(n_documents) % n_classes, random.integers(*words, n_documents)
    rows = _spell(0 * labels, lengths, _draw_ranks(labels, lengths, random, n_classes))
    return [row[2:] for row in rows.tobytes().decode().splitlines()], labels


def _draw_ranks(
    labels: np.ndarray, lengths: np.ndarray, random: np.random.Generator, n_classes: int = N_CLASSES
) -> np.ndarray:
    """Return every word's rank, by inverting the distribution function."""
    draws = random.random(lengths.sum())
    growth = np.log1p(_HEAD_WORDS / _HEAD_SHIFT) / _HEAD_SHARE
    ranks = (_HEAD_SHIFT * np.expm1(growth * draws)).astype(np.int64)
    tail = np.flatnonzero(draws >= _HEAD_SHARE)
    beyond = ((1 - draws[tail]) / (1 - _HEAD_SHARE)) ** (1 / (1 - _TAIL_EXPONENT))
    ranks[tail] = np.minimum(_HEAD_WORDS * beyond, 2.0**50)
    topical = (random.random(len(ranks), np.float32) < _TOPICAL_SHARE) & (ranks >= _NEUTRAL_WORDS)
    return ranks + topical * (labels.repeat(lengths) - ranks % n_classes)


@njit
def _spell(labels: np.ndarray, lengths: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the CSV rows as bytes. A word is its rank in syllables, so common words are short."""
    consonants, vowels = b"bcdfghjklmnprstvwxyz", b"aeiou"
    out = np.empty(2 * len(labels) + 17 * len(ranks), np.uint8)
    end = word = 0
    for row in range(len(labels)):
        out[end], out[end + 1] = ord("A") + labels[row], ord(",")
        end += 2
        for rank in ranks[word : word + lengths[row]]:
            while rank >= 0:
                out[end], out[end + 1] = consonants[rank % 20], vowels[rank % 100 // 20]
                end, rank = end + 2, rank // 100 - 1
            out[end] = ord(" ")
            end += 1
        out[end - 1] = ord("\n")
        word += lengths[row]
    return out[:end]
