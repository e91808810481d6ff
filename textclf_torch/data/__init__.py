"""Files to corpora: readers, splits, checks and spreadsheet-safe output."""

from textclf_torch.data.checks import check_label_counts, check_training_labels, count_overlap
from textclf_torch.data.corpus import Corpus, LabelForm, TextBatch, text_hash
from textclf_torch.data.newsgroups import load_newsgroups
from textclf_torch.data.options import ReadOptions
from textclf_torch.data.predictions import Predictions, read_predictions, write_predictions
from textclf_torch.data.reading import iter_corpus, iter_texts, read_corpus
from textclf_torch.data.sources import SAMPLE_PATH, find_files
from textclf_torch.data.splits import Split, folds, holdout
from textclf_torch.data.spreadsheet import open_csv

__all__ = [
    "SAMPLE_PATH",
    "Corpus",
    "LabelForm",
    "Predictions",
    "ReadOptions",
    "Split",
    "TextBatch",
    "check_label_counts",
    "check_training_labels",
    "count_overlap",
    "find_files",
    "folds",
    "holdout",
    "iter_corpus",
    "iter_texts",
    "load_newsgroups",
    "open_csv",
    "read_corpus",
    "read_predictions",
    "text_hash",
    "write_predictions",
]
