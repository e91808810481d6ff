"""Decide whether a fit learns from label names and unlabelled texts, and get them ready for it."""

from dataclasses import replace
from typing import Any

import numpy as np

from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.labels import find_label
from textclf_torch.errors import InputError
from textclf_torch.settings.checks import needing_held_out_rows
from textclf_torch.settings.fit import TextSettings
from textclf_torch.settings.models import kind_of
from textclf_torch.settings.ngrams import NgramSettings
from textclf_torch.training.featurizing import with_vectors
from textclf_torch.training.few_labels import names
from textclf_torch.training.few_labels.learner import FewLabelLearner
from textclf_torch.training.rows import LabelledRows

# When the typical label has this many rows, its name no longer changes the model.
_MANY_ROWS = 100
# With fewer rows of the typical label, a fold loses too much of a class to judge the members.
_ROWS_TO_BLEND = 3
_LAST_LAYER_C = 100.0


def learner_for(
    settings: TextSettings, rows: LabelledRows, validation: LabelledRows | None
) -> tuple[LabelledRows, FewLabelLearner | None]:
    """Return the rows with the encoder's vectors, and a learner if there is more to learn from."""
    asked = rows.descriptions is not None or rows.unlabelled is not None
    if not asked and (
        kind_of(settings).method != "search" or np.median(rows.support) >= _MANY_ROWS
    ):
        return rows, None
    _check_rows(settings, rows, validation)
    texts = names.label_texts(rows.labels.names, rows.descriptions or {})
    if settings.out_of_scope is not None:
        texts[rows.labels.index(settings.out_of_scope, "`out_of_scope`")] = ""
    if rows.descriptions is not None:
        rowless = _labels_without_rows(settings, rows)
        texts = names.with_names_as_last_resort(rows.labels.names, texts, rowless)
        if rowless and len(rows):
            listed = listing([f'"{shorten(rows.labels.names[label])}"' for label in rowless], 5)
            warn(f"With no training rows, these are learnt from their names alone: {listed}.")
    rows = rows.without_labelled_texts(validation, settings.group_near_duplicates)
    unlabelled = rows.unlabelled and with_vectors(settings, rows.unlabelled)
    rows = replace(rows, inputs=with_vectors(settings, rows.inputs), unlabelled=unlabelled)
    if not (asked or any(texts)):
        return rows, None
    learner = FewLabelLearner(settings, rows, texts)
    return rows, learner if asked or learner.name_weights(rows).any() else None


def folds_can_judge(settings: TextSettings, rows: LabelledRows) -> bool:
    """Return whether held-out rows can weigh the members of `model=auto` against each other."""
    rowless = rows.descriptions is not None and _labels_without_rows(settings, rows)
    return not rowless and bool(np.median(rows.support) >= _ROWS_TO_BLEND)


def last_layer_settings(settings: TextSettings) -> TextSettings:
    """Return the settings of a model that uses only the encoder's last layer.

    With the n-grams and the other layers, names alone get 42% of Banking77 right, and not 59%.
    """
    if kind_of(settings).method == "search":
        settings = replace(settings, model="logistic", C=_LAST_LAYER_C)
    return replace(settings, features=NgramSettings(max_features=1))


def description_of(learner: FewLabelLearner, rows: LabelledRows) -> dict[str, Any]:
    """Return the "few_labels" object of metrics.json."""
    rowless = _labels_without_rows(learner.settings, rows)
    return {
        "name_weight": float(learner.name_weights(rows).max()),
        "labels_without_rows": [rows.labels.names[label] for label in rowless],
        "unlabelled_texts": len(rows.unlabelled or ()),
        "unlabelled_used": rows.unlabelled is not None,
    }


def _labels_without_rows(settings: TextSettings, rows: LabelledRows) -> list[int]:
    empty = np.flatnonzero(rows.support == 0).tolist()
    if settings.out_of_scope is None:
        return empty
    rejected = find_label(settings.out_of_scope, rows.labels.names)
    return [label for label in empty if label != rejected]


def _check_rows(
    settings: TextSettings, rows: LabelledRows, validation: LabelledRows | None
) -> None:
    if len(rows) < 2 and not validation and (tuned := needing_held_out_rows(settings, sized=False)):
        raise InputError(
            f"There are no labelled rows to tune {' and '.join(tuned)} on, and labels that a model "
            "made cannot stand in for them. Train without it first, label the random sample that "
            "the run writes, and give that as `train`."
        )
    if not len(rows) and not validation:
        warn(
            "There are no labelled rows, so nothing has checked this model. It may be poor, and "
            "even worse than always giving the commonest label."
        )
