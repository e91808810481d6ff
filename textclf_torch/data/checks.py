"""Check the labels before training."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain, islice, product

from textclf_torch._core import limits
from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.labels import label_key
from textclf_torch.data.corpus import Corpus
from textclf_torch.errors import InputError

# The label column probably holds ids or texts if at least this share of its values is distinct,
# and there are at least this many rows.
_UNIQUE_SHARE = 0.8
_UNIQUE_MIN_ROWS = 20
# Such labels are still accepted if there are at most this many, and most look like names: a few
# words with no long number. That is how a data set with one example of each class looks.
_MAX_NAMES = 1000
_CLASS_NAME = re.compile(r"[^\s,;|@]{1,60}( [^\s,;|@]{1,30}){0,3}")
_ID = re.compile(r"(?i)^[\W\d_]*$|\d{4}|^id[\W_]*\d|[.!?。]$")
_UNLABELLED_NAMES = {"unsup", "unsupervised", "unlabeled", "unlabelled", "unannotated"}
_NUMBER = re.compile(r"-?(\d*[.,])?\d+(e-\d+)?")
_FRACTION = re.compile(r"[.,]0*[1-9]|e-")


def check_training_labels(corpus: Corpus, named: Iterable[str] = ()) -> None:
    """Raise InputError if a classifier cannot be trained on these labels, and warn of odd ones.

    `named` are the labels in the setting `label_names`. They count as classes even if no row has
    them.
    """
    labels = chain.from_iterable(corpus.labels) if corpus.multilabel else corpus.labels
    counts = dict.fromkeys(named, 0) | Counter(map(str, labels))
    check_label_counts(counts, len(corpus), multilabel=corpus.multilabel)


def check_label_counts(counts: Mapping[str, int], n_rows: int, *, multilabel: bool) -> None:
    """Check labels as `check_training_labels` does, given each label's number of rows."""
    if not counts:
        raise InputError("No training row has a label. Check `label=`.")
    examples = listing([f'"{shorten(label)}"' for label in islice(counts, 3)])
    if len(counts) == 1 and (not multilabel or sum(counts.values()) == n_rows):
        raise InputError(
            f"The training data has only one class, {examples}. A classifier needs at least two: "
            "add rows of another class, or check `label=`."
        )
    is_mostly_unique = len(counts) >= _UNIQUE_SHARE * sum(counts.values()) > 1
    looks_like_ids = n_rows >= _UNIQUE_MIN_ROWS and is_mostly_unique
    if looks_like_ids and all(counts.values()) and not _could_be_class_names(counts):
        raise InputError(
            f"The labels are nearly all unique: {len(counts):,} in {n_rows:,} rows, such as "
            f"{examples}. Check that `label=` names the classes, not ids or texts. If a cell "
            "holds several labels, set `label_separator=`. Classes with one row each are accepted "
            'only if their names are short words or phrases, such as "late delivery".'
        )
    if len(counts) > limits.MAX_LABELS:
        raise InputError(
            f"The training data has {len(counts):,} labels, past the limit of "
            f"{limits.MAX_LABELS:,}. Merge or remove rare labels, or check `label=`."
        )
    _warn_of_joined_labels(counts)
    for label in counts:
        if label_key(label) in _UNLABELLED_NAMES:
            warn(
                f'"{label}" is read as a class, though its name suggests rows with no label. '
                f'To leave them out, set `exclude_labels=["{label}"]`.'
            )
    fractions = list(filter(_FRACTION.search, counts))
    if fractions and all(map(_NUMBER.fullmatch, counts)):
        warn(
            f"Fractions such as {fractions[0]} in the labels are taken as class names, with no "
            "order or size. If they are scores or shares of votes, turn them into classes first."
        )


def _could_be_class_names(labels: Mapping[str, int]) -> bool:
    """Tell whether nearly unique labels look like class names, and not ids, texts or lists."""
    names = sum(bool(_CLASS_NAME.fullmatch(label) and not _ID.search(label)) for label in labels)
    return len(labels) <= _MAX_NAMES and names >= _UNIQUE_SHARE * len(labels)


def _warn_of_joined_labels(counts: Mapping[str, int]) -> None:
    """Warn if a label such as "a,b" occurs beside "a" and "b", since it is probably two labels."""
    for label, separator in product(counts, ",;|#/+ \uff0c\uff1b\u3001\u060c"):
        if separator in label and all(part.strip() in counts for part in label.split(separator)):
            warn(
                f'The label "{shorten(label)}" is read as one class, though each of its parts is a '
                f'label too. For several labels in a cell, set `label_separator="{separator}"`.'
            )
            return
