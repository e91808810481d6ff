"""Turn label names into text for an encoder, and decide how much that text counts."""

import re
from collections.abc import Mapping

import numpy as np

from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.labels import indicator
from textclf_torch.errors import InputError
from textclf_torch.evaluation.intervals import wilson
from textclf_torch.training.rows import LabelledRows

# A name that classifies every row rightly on its own counts as this many rows.
_FULL_WEIGHT = 8.0
# The level of an interval that reaches one standard error to each side.
_ONE_STANDARD_ERROR = 0.68
_WORD_BREAK = re.compile(r"[_/|]+|(?<=\w)[.-](?=\w)|(?<=[a-z])(?=[A-Z])")
# One letter is a word only in a script such as Chinese.
_WORD = re.compile(r"[^\W\d_]{2,}|[\u3040-\u9fff\uac00-\ud7af]")
_ABBREVIATION = re.compile(r"[A-Z]{1,4}")
_PLACEHOLDERS = {"label", "class", "category", "cat", "topic", "group", "type", "tag", "cluster"}
_ANSWERS = {"true", "false", "yes", "no"}
_EMPTY_WORDS = _PLACEHOLDERS | _ANSWERS
# A name's vector is the mean over these phrasings, which lies nearer to real texts than its own.
PHRASINGS = "{}", "This is about {}.", "I have a question about {}."


def label_texts(names: list[str], descriptions: Mapping[str, str]) -> list[str]:
    """Return the text that stands for each label. It is "" for a code with no description."""
    # A few short capitals among real words, such as HR, are words too.
    abbreviated = 2 * sum(bool(_ABBREVIATION.fullmatch(name)) for name in names) > len(names)
    texts = []
    for name in names:
        words = " ".join(_WORD_BREAK.sub(" ", name).split())
        is_code = abbreviated and _ABBREVIATION.fullmatch(name)
        has_meaning = {*_WORD.findall(words.lower())} - _EMPTY_WORDS and not is_code
        parts = words if has_meaning else "", descriptions.get(name, "")
        texts.append(": ".join(filter(None, parts)))
    return texts


def with_names_as_last_resort(names: list[str], texts: list[str], rowless: list[int]) -> list[str]:
    """Return `texts`, in which a label with no rows and no text stands for itself if it can.

    It can if it is an answer such as "yes", or a short name such as "w2" among meaningful ones.
    """

    def is_usable(name: str) -> bool:
        words = set(re.findall(r"[^\W\d_]+", name.lower()))
        return bool(words & _ANSWERS or (words and not words & _PLACEHOLDERS and any(texts)))

    missing = {label: names[label] for label in rowless if not texts[label]}
    _refuse_unknowable([name for name in missing.values() if not is_usable(name)])
    if missing:
        listed = listing([f'"{shorten(name)}"' for name in missing.values()], 5)
        warn(
            f"The encoder can learn little from the names {listed}, and no row has those labels. "
            "Give each a description in `label_names`, or label some rows."
        )
    return [missing.get(label, text) for label, text in enumerate(texts)]


def _refuse_unknowable(names: list[str]) -> None:
    """Refuse the labels that have no rows, and nothing but a code for a name."""
    if names:
        listed = listing([f'"{shorten(name)}"' for name in names], 5)
        raise InputError(
            f"There is nothing to learn {listed} from: a number, a code or an abbreviation means "
            "nothing to the encoder, and no row has that label. Add a description in "
            "`label_names`, or label some rows."
        )


def weight_of_names(similarities: np.ndarray, rows: LabelledRows, named: np.ndarray) -> float:
    """Return how many rows a name is worth, from how well the names alone label `rows`.

    `similarities` is (rows, labels), and `named` marks the labels that have a text. The names never
    saw these rows, so the rows are held out. Names that do no better than chance get a weight of 0.
    """
    gold = indicator(rows.targets, len(named))[:, named]
    if not (judged := gold.any(1)).any():
        return 0.0
    gold, guesses = gold[judged], similarities[judged][:, named].argmax(1)
    # Every label counts equally, so that naming the largest class for every row gains nothing.
    shares = (gold / gold.sum(0).clip(1)).sum(1)
    accuracy = np.average(gold[np.arange(len(gold)), guesses], weights=shares)
    chance = np.average(gold.mean(1), weights=shares)
    n_rows = shares.sum() ** 2 / np.square(shares).sum()
    lowest = wilson(accuracy * n_rows, n_rows, _ONE_STANDARD_ERROR).low
    return _FULL_WEIGHT * (max(0.0, lowest - chance) / max(1 - chance, 1e-9)) ** 2
