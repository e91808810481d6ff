"""Read, write, check and split labelled texts."""

from textclf_torch.data.corpus import Corpus
from textclf_torch.data.reading import iter_corpus, iter_texts, read_corpus
from textclf_torch.data.sources import SAMPLE_PATH
from textclf_torch.data.splits import holdout
from textclf_torch.settings.data import ReadOptions

__all__ = [
    "SAMPLE_PATH",
    "Corpus",
    "ReadOptions",
    "holdout",
    "iter_corpus",
    "iter_texts",
    "read_corpus",
]
