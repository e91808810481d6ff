"""Decide whether a fit should learn from label names and unlabelled texts, and prepare them.

Only a model with an encoder can use them. Each label's name and description become one short text
for the encoder. The unlabelled texts are cleared of copies of the labelled rows, and encoded.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.labels import find_label
from textclf_torch.errors import InputError
from textclf_torch.settings.checks import needing_held_out_rows
from textclf_torch.settings.fit import TextSettings, kind_of
from textclf_torch.settings.ngrams import NgramSettings
from textclf_torch.training.featurizing import with_vectors
from textclf_torch.training.few_labels.learner import FewLabelLearner
from textclf_torch.training.rows import LabelledRows

# Once the median label has this many rows, the labels' names make no difference to the model.
_MANY_ROWS = 100
# Cross-validation needs the median label to have this many rows. With fewer, each fold would hold
# out too much of a class.
_ROWS_TO_CROSS_VALIDATE = 3
_LAST_LAYER_C = 100.0

# Where a name such as "card_arrival", "comp.sys.mac" or "topUp" is split into words.
_WORD_BREAK = re.compile(r"[_/|]+|(?<=\w)[.-](?=\w)|(?<=[a-z])(?=[A-Z])")
# A word has two letters or more, or is a single Chinese, Japanese or Korean character.
_WORD = re.compile(r"[^\W\d_]{2,}|[\u3040-\u9fff\uac00-\ud7af]")
_ABBREVIATION = re.compile(r"[A-Z]{1,4}")
# These words say nothing about a label's topic, as in the names "LABEL_0", "class 1" and "yes".
_PLACEHOLDERS = {"label", "class", "category", "cat", "topic", "group", "type", "tag", "cluster"}
_ANSWERS = {"true", "false", "yes", "no"}
_EMPTY_WORDS = _PLACEHOLDERS | _ANSWERS


def learner_for(
    settings: TextSettings, rows: LabelledRows, validation: LabelledRows | None
) -> tuple[LabelledRows, FewLabelLearner | None]:
    """Return the rows to train on, and a learner if label names or unlabelled texts can help.

    There is always a learner if the user gave `label_names` or `unlabelled`. Otherwise `model=auto`
    gets one if there are few rows and the labels' own names predict them better than chance. With
    a learner, the returned rows and their unlabelled texts have the encoder's vectors.
    """
    asked = rows.descriptions is not None or rows.unlabelled is not None
    is_auto = kind_of(settings).method == "search"
    if not asked and (not is_auto or np.median(rows.support) >= _MANY_ROWS):
        return rows, None
    if not validation:
        _check_row_count(settings, len(rows))
    texts = label_texts(rows.labels.names, rows.descriptions or {})
    if settings.out_of_scope is not None:
        # A name such as "other" does not describe the texts that belong to no class.
        texts[rows.labels.index(settings.out_of_scope, "`out_of_scope`")] = ""
    if rows.descriptions is not None:
        rowless = _labels_without_rows(settings, rows)
        texts = _with_names_as_last_resort(rows.labels.names, texts, rowless)
        if rowless and len(rows):
            listed = _quoted([rows.labels.names[label] for label in rowless])
            warn(
                "Some labels in `label_names` have no training rows, so the model learns them from "
                f"their names alone: {listed}. Label a few rows of each to make them more accurate."
            )
    rows = rows.without_labelled_texts(validation, settings.group_near_duplicates)
    if rows.unlabelled:
        rows = replace(rows, unlabelled=with_vectors(settings, rows.unlabelled))
    rows = replace(rows, inputs=with_vectors(settings, rows.inputs))
    if not asked and not any(texts):
        return rows, None
    learner = FewLabelLearner(settings, rows, texts)
    if not asked and not learner.name_weights(rows).any():
        return rows, None
    return rows, learner


def folds_can_judge(settings: TextSettings, rows: LabelledRows) -> bool:
    """Return whether there are enough labelled rows to compare models by cross-validation.

    The median number of rows per label must be at least three, and every label in `label_names`
    must have a row.
    """
    if rows.descriptions is not None and _labels_without_rows(settings, rows):
        return False
    return bool(np.median(rows.support) >= _ROWS_TO_CROSS_VALIDATE)


def last_layer_settings(settings: TextSettings) -> TextSettings:
    """Return the settings for a model that uses only the encoder's last layer.

    That model is used when there are too few rows to cross-validate, because n-grams and the other
    layers then do harm. `model=auto` becomes logistic regression. Every text model needs an n-gram
    block, so that block is cut to one term, whose weight the fit leaves at zero.
    """
    if kind_of(settings).method == "search":
        settings = replace(settings, model="logistic", C=_LAST_LAYER_C)
    return replace(settings, features=NgramSettings(max_features=1))


def description_of(learner: FewLabelLearner, rows: LabelledRows) -> dict[str, Any]:
    """Return the "few_labels" entry of metrics.json, about label names and unlabelled texts."""
    rowless = _labels_without_rows(learner.settings, rows)
    return {
        "name_weight": float(learner.name_weights(rows).max()),
        "labels_without_rows": [rows.labels.names[label] for label in rowless],
        "unlabelled_texts": len(rows.unlabelled or ()),
        "unlabelled_used": rows.unlabelled is not None,
    }


def label_texts(names: list[str], descriptions: Mapping[str, str]) -> list[str]:
    """Return the text that the encoder reads for each label: its name, then any description.

    The name is split into words, so "card_arrival" becomes "card arrival". A name that is only a
    code, such as "3" or "LABEL_0", is left out. Without a description, its text is then "".
    """
    # Short names in capitals count as codes only if most names are like that. Among real words,
    # a name such as "HR" is probably meaningful.
    n_abbreviations = sum(bool(_ABBREVIATION.fullmatch(name)) for name in names)
    mostly_abbreviations = n_abbreviations > len(names) / 2
    texts = []
    for name in names:
        words = " ".join(_WORD_BREAK.sub(" ", name).split())
        is_code = mostly_abbreviations and _ABBREVIATION.fullmatch(name)
        meaningful_words = set(_WORD.findall(words.lower())) - _EMPTY_WORDS
        parts = []
        if meaningful_words and not is_code:
            parts.append(words)
        if descriptions.get(name):
            parts.append(descriptions[name])
        texts.append(": ".join(parts))
    return texts


def _with_names_as_last_resort(names: list[str], texts: list[str], rowless: list[int]) -> list[str]:
    """Return `texts`, using the raw name for each label that has neither rows nor a text.

    A raw name is accepted, with a warning, for an answer such as "yes", or for a short name such as
    "w2" when other labels have meaningful names. Any other such label, like "3", raises InputError.
    """

    def is_usable(name: str) -> bool:
        words = set(re.findall(r"[^\W\d_]+", name.lower()))
        if words & _ANSWERS:
            return True
        return bool(words) and not words & _PLACEHOLDERS and any(texts)

    missing = {label: names[label] for label in rowless if not texts[label]}
    unusable = [name for name in missing.values() if not is_usable(name)]
    if unusable:
        raise InputError(
            f"The model cannot learn the labels {_quoted(unusable)}. They have no training rows, "
            "and their names are numbers, codes or abbreviations, which mean nothing to the "
            "encoder. Describe each one in `label_names`, or label some rows."
        )
    if missing:
        warn(
            f"The labels {_quoted(list(missing.values()))} have no training rows, and their names "
            "tell the encoder very little, so they may be predicted poorly. Give each a "
            "description in `label_names`, or label some rows."
        )
    return [missing.get(label, text) for label, text in enumerate(texts)]


def _labels_without_rows(settings: TextSettings, rows: LabelledRows) -> list[int]:
    """Return the indices of the labels that no row has, apart from the out-of-scope label."""
    empty = np.flatnonzero(rows.support == 0).tolist()
    if settings.out_of_scope is None:
        return empty
    rejected = find_label(settings.out_of_scope, rows.labels.names)
    return [label for label in empty if label != rejected]


def _check_row_count(settings: TextSettings, n_rows: int) -> None:
    """For a fit without validation rows: refuse to tune a threshold or the like on 0 or 1 rows."""
    tuned = needing_held_out_rows(settings, sized=False)
    if n_rows < 2 and tuned:
        raise InputError(
            f"There are too few labelled rows to tune {' and '.join(tuned)} on, and the model's "
            "own predictions cannot replace them. First train without tuning. Then label the "
            "random_sample.csv that the run writes, and give that file as `train`."
        )


def _quoted(names: list[str]) -> str:
    return listing([f'"{shorten(name)}"' for name in names], 5)
