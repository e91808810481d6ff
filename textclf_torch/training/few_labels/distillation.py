"""Distil a model that has an encoder, the teacher, into a fast n-gram model, the student.

The teacher labels the unlabelled texts. The student is then trained on those labels together with
the user's labelled rows. Only the student is saved.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.settings.declaration import settings_of
from textclf_torch.settings.fit import ENCODER_SETTINGS, TextSettings, kind_of
from textclf_torch.training.auto.features import student_features
from textclf_torch.training.few_labels.learner import fold_sample
from textclf_torch.training.few_labels.safeguard import best_candidate
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.tuning import Refitter, copy_rejection

# How the student weights the texts that the teacher labelled. With "equal", each counts as one row.
# "balanced" reweights the classes to the shares that they have among the labelled rows. With
# "none", the texts are not used.
Weighting = Literal["equal", "balanced", "none"]
# These settings are about the saved model's decisions and size, so the teacher does not get them.
_STUDENT_ONLY = (
    "positive",
    "threshold",
    "target_precision",
    "target_recall",
    "target_accuracy",
    "calibrate",
    "max_megabytes",
    "encoder_distill",
)
# The student may count other n-grams than the teacher. So in the student's rows, the teacher's
# counts are kept under this key, where the student does not mistake them for its own.
_TEACHER_COUNTS = "teacher's ngrams"


def teacher_settings(settings: TextSettings) -> TextSettings:
    """Return the teacher's settings: the user's, without thresholds, calibration or size limit."""
    return _with_defaults(settings, _STUDENT_ONLY)


def student_settings(settings: TextSettings, rows: LabelledRows) -> TextSettings:
    """Return the user's settings without the encoder. For `model=auto`, the student is an SVM."""
    student = _with_defaults(settings, ENCODER_SETTINGS)
    if kind_of(settings).method != "search":
        return student
    features = settings.features or student_features(rows.all_texts(), rows.labels.n_outputs)
    return replace(student, model="svm", features=features)


def taught_rows(teacher: Model, rows: LabelledRows, weighting: Weighting) -> LabelledRows:
    """Return the student's training rows: `rows`, then the texts that `teacher` has labelled."""
    texts = rows.unlabelled
    assert texts is not None
    if weighting == "none":
        return LabelledRows(Inputs(rows.inputs.texts), rows.labels, rows.targets, rows.weights)
    batches = np.array_split(np.arange(len(texts)), math.ceil(len(texts) / teacher.batch_rows))
    targets = np.concatenate([teacher.predict(texts.take(batch)).decided for batch in batches])
    taught = rows.followed_by(Inputs(texts.texts), targets, np.ones(len(texts)))
    if weighting == "equal":
        return taught
    wanted_totals = np.bincount(rows.targets, rows.weights, len(rows.labels))
    class_totals = np.bincount(taught.targets, taught.weights, len(rows.labels))
    balanced = taught.weights * (wanted_totals / class_totals.clip(1e-12))[taught.targets]
    return replace(taught, weights=balanced * (class_totals.sum() / wanted_totals.sum()))


@dataclass
class Student:
    """Fits the student inside cross-validation folds, for tuning and to choose a `Weighting`.

    `teaching.fit(rows)` trains a teacher, and `fit(rows)` trains a student. Each fold trains its
    own teacher, because the final `teacher` has seen the fold's held-out rows and would leak their
    labels to the student.
    """

    teacher: Model
    teaching: Refitter
    fit: Callable[[LabelledRows], Model]
    weighting: Weighting = "equal"

    def choose_weighting(self, settings: TextSettings) -> None:
        """Set `weighting` to the option whose student does best in cross-validation."""
        weightings: list[Weighting] = ["equal", "balanced", "none"]
        if self.teacher.labels.multilabel:
            weightings.remove("balanced")

        def fit_all(rows: LabelledRows) -> list[Model]:
            assert rows.unlabelled is not None
            sampled = replace(rows, unlabelled=fold_sample(rows.unlabelled, settings.seed))
            return self._fit_fold(sampled, weightings)

        self.weighting = weightings[best_candidate(self.refitter().rows, settings, fit_all)]

    def refitter(self) -> Refitter:
        """Return the labelled rows, with a function that fits a student on any subset of them."""
        rows = _renamed(self.teaching.rows, "ngrams", _TEACHER_COUNTS)
        return Refitter(rows, lambda rows: self._fit_fold(rows, [self.weighting])[0])

    def _fit_fold(self, rows: LabelledRows, weightings: list[Weighting]) -> list[Model]:
        """Fit a teacher on `rows`, and return one student for each of `weightings`."""
        teacher = self.teaching.fit(_renamed(rows, _TEACHER_COUNTS, "ngrams"))
        teacher.decision = self.teacher.decision
        copy_rejection(self.teacher, teacher)
        return [self.fit(taught_rows(teacher, rows, weighting)) for weighting in weightings]


def _renamed(rows: LabelledRows, old: str, new: str) -> LabelledRows:
    """Return `rows` with the features in `inputs.prepared[old]` moved to the key `new`."""
    prepared = {new if kind == old else kind: part for kind, part in rows.inputs.prepared.items()}
    return replace(rows, inputs=replace(rows.inputs, prepared=prepared))


def _with_defaults(settings: TextSettings, names: Collection[str]) -> TextSettings:
    """Return `settings` with those in `names` reset to their defaults."""
    defaults = {
        setting.name: setting.default for setting in settings_of(settings) if setting.name in names
    }
    return replace(settings, **defaults)
