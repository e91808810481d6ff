"""Distillation: the encoder's model labels the unlabelled texts, and n-grams learn those labels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.settings.declaration import settings_of
from textclf_torch.settings.fit import ENCODER_SETTINGS, TextSettings
from textclf_torch.settings.models import kind_of
from textclf_torch.training.auto.features import student_features
from textclf_torch.training.rejection import copy_rejection
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.tuning import Refitter

# The settings that apply to the saved model alone.
_STUDENT_ONLY = [
    *("positive", "threshold", "target_precision", "target_recall", "target_accuracy"),
    *("calibrate", "max_megabytes", "encoder_distill"),
]
# The key under which the student's rows keep the counts of the teacher's n-grams.
_TEACHER_COUNTS = "teacher's ngrams"


def teacher_settings(settings: TextSettings) -> TextSettings:
    return _with_defaults(settings, _STUDENT_ONLY)


def student_settings(settings: TextSettings, rows: LabelledRows) -> TextSettings:
    """Return the user's model without its encoder. Under `auto` it is an SVM."""
    student = _with_defaults(settings, ENCODER_SETTINGS)
    if kind_of(settings).method != "search":
        return student
    features = settings.features or student_features(rows.all_texts(), rows.labels.n_outputs)
    return replace(student, model="svm", features=features)


def taught_rows(teacher: Model, rows: LabelledRows) -> LabelledRows:
    """Return the rows, followed by the unlabelled texts with the teacher's labels."""
    texts, targets, weights = rows.unlabelled, [], []
    assert texts is not None
    for batch in np.array_split(np.arange(len(texts)), -(-len(texts) // teacher.batch_rows)):
        answers = teacher.predict(texts.take(batch))
        targets.append(answers.decided)
        weights.append(np.ones(len(batch)) if rows.labels.multilabel else answers.confidence)
    return rows.followed_by(Inputs(texts.texts), np.concatenate(targets), np.concatenate(weights))


def student_refitter(
    teacher: Model, teaching: Refitter, fit_student: Callable[[LabelledRows], Model]
) -> Refitter:
    """Refit the teacher too in each fold, since it would pass on the held-out rows' labels."""

    def fit(rows: LabelledRows) -> Model:
        fold_teacher = teaching.fit(_renamed(rows, _TEACHER_COUNTS, "ngrams"))
        fold_teacher.decision = teacher.decision
        copy_rejection(teacher, fold_teacher)
        return fit_student(taught_rows(fold_teacher, rows))

    return Refitter(_renamed(teaching.rows, "ngrams", _TEACHER_COUNTS), fit)


def _renamed(rows: LabelledRows, old: str, new: str) -> LabelledRows:
    prepared = {new if kind == old else kind: part for kind, part in rows.inputs.prepared.items()}
    return replace(rows, inputs=replace(rows.inputs, prepared=prepared))


def _with_defaults(settings: TextSettings, names: list[str]) -> TextSettings:
    defaults = {one.name: one.default for one in settings_of(settings) if one.name in names}
    return replace(settings, **defaults)
