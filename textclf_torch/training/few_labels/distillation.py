"""Distillation: the encoder's model labels the unlabelled texts, and n-grams learn those labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.settings.declaration import settings_of
from textclf_torch.settings.fit import ENCODER_SETTINGS, TextSettings
from textclf_torch.settings.models import kind_of
from textclf_torch.training.auto.features import student_features
from textclf_torch.training.few_labels.learner import fold_sample
from textclf_torch.training.few_labels.safeguard import best_candidate
from textclf_torch.training.rejection import copy_rejection
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.tuning import Refitter

# How much the teacher's labels count: by its confidence, or so that each class also keeps the share
# that it has among the labelled rows, or not at all.
Weighting = Literal["confidence", "balanced", "none"]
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


def taught_rows(teacher: Model, rows: LabelledRows, weighting: Weighting) -> LabelledRows:
    """Return the rows, followed by the unlabelled texts with the teacher's labels."""
    texts, targets, weights = rows.unlabelled, [], []
    assert texts is not None
    if weighting == "none":
        return LabelledRows(Inputs(rows.inputs.texts), rows.labels, rows.targets, rows.weights)
    for batch in np.array_split(np.arange(len(texts)), -(-len(texts) // teacher.batch_rows)):
        answers = teacher.predict(texts.take(batch))
        targets.append(answers.decided)
        weights.append(np.ones(len(batch)) if rows.labels.multilabel else answers.confidence)
    taught = rows.followed_by(Inputs(texts.texts), np.concatenate(targets), np.concatenate(weights))
    if weighting == "confidence":
        return taught
    wanted, found = (
        np.bincount(part.targets, part.weights, len(rows.labels)) for part in (rows, taught)
    )
    balanced = taught.weights * (wanted / found.clip(1e-12))[taught.targets]
    return replace(taught, weights=balanced * (found.sum() / wanted.sum()))


@dataclass
class Student:
    """Fits students in folds. The teacher is refitted too, or it would pass on held-out labels."""

    teacher: Model
    teaching: Refitter
    fit: Callable[[LabelledRows], Model]
    weighting: Weighting = "confidence"

    def choose_weighting(self, settings: TextSettings) -> None:
        ways: list[Weighting] = ["confidence", "balanced", "none"]
        if self.teacher.labels.multilabel:
            ways.remove("balanced")

        def fit_all(rows: LabelledRows) -> list[Model]:
            assert rows.unlabelled is not None
            return self._fit_fold(
                replace(rows, unlabelled=fold_sample(rows.unlabelled, settings.seed)), ways
            )

        self.weighting = ways[best_candidate(self.refitter().rows, settings, fit_all)]

    def refitter(self) -> Refitter:
        rows = _renamed(self.teaching.rows, "ngrams", _TEACHER_COUNTS)
        return Refitter(rows, lambda rows: self._fit_fold(rows, [self.weighting])[0])

    def _fit_fold(self, rows: LabelledRows, ways: list[Weighting]) -> list[Model]:
        teacher = self.teaching.fit(_renamed(rows, _TEACHER_COUNTS, "ngrams"))
        teacher.decision = self.teacher.decision
        copy_rejection(self.teacher, teacher)
        return [self.fit(taught_rows(teacher, rows, weighting)) for weighting in ways]


def _renamed(rows: LabelledRows, old: str, new: str) -> LabelledRows:
    prepared = {new if kind == old else kind: part for kind, part in rows.inputs.prepared.items()}
    return replace(rows, inputs=replace(rows.inputs, prepared=prepared))


def _with_defaults(settings: TextSettings, names: list[str]) -> TextSettings:
    defaults = {one.name: one.default for one in settings_of(settings) if one.name in names}
    return replace(settings, **defaults)
