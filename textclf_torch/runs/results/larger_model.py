"""Set a model beside the larger one that it came from: its unpruned self, or its teacher."""

import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from textclf_torch.data import Corpus
from textclf_torch.errors import DataWarning
from textclf_torch.evaluation import Accumulator, Evaluation
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model

Batch = tuple[Corpus, Inputs]
Scores = dict[str, dict[str, float]]

# How many characters of text each model is timed on. That takes about a second on a CPU.
_TEACHER_CHARACTERS, _STUDENT_CHARACTERS = 20_000, 1_000_000


class LargerModel:
    """Scores `model` and `larger` on the same rows. If `larger` is None, this does nothing."""

    def __init__(self, model: Model, larger: Model | None) -> None:
        self.model, self.larger = model, larger
        self._tested = self._new_totals()

    @classmethod
    def of_student(cls, student: Model, teacher: Model | None) -> "LargerModel":
        """Score both under the teacher's kind of rule, which has no target and never abstains."""
        untargeted = student.details.untargeted_decision or student.decision
        return cls(replace(student, decision=untargeted), teacher)

    def also_scoring(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield each test batch and score both models on it, so one pass serves both."""
        for batch in batches:
            yield batch
            self._score_both(batch, self._tested)

    def scores(self, test: Evaluation | None, validation: Batch | None) -> tuple[Scores, Scores]:
        """Return both models' scores, under "test" or, with no test rows, under "validation"."""
        if self.larger and test:
            part, totals = "test", self._tested
        elif self.larger and validation:
            part, totals = "validation", self._new_totals()
            self._score_both(validation, totals)
        else:
            return {}, {}
        small, large = (accumulator.result() for accumulator in totals)
        keys = [*(["precision_at_1", "micro_f1"] if small.multilabel else ["accuracy"]), "macro_f1"]
        ours, theirs = ({part: {key: one.scores[key] for key in keys}} for one in (small, large))
        return ours, theirs

    def _new_totals(self) -> list[Accumulator]:
        return [Accumulator(self.model.labels.names, resamples=0) for _ in range(2)]

    def _score_both(self, batch: Batch, totals: list[Accumulator]) -> None:
        if self.larger:
            for model, accumulator in zip((self.model, self.larger), totals, strict=True):
                _score(model, batch, accumulator)


def size_metrics(model: Model, scores: Scores, unlimited: Scores) -> dict[str, Any]:
    """Return the "size" entry of metrics.json, if there was a limit."""
    if (size := model.details.size) is None:
        return {}
    limit = {"max_megabytes": model.settings.max_megabytes}
    return {"size": limit | size | scores | {"unlimited": size["unlimited"] | unlimited}}


def distillation_metrics(
    student: Model, teacher: Model, scores: tuple[Scores, Scores], texts: list[str], sample: Any
) -> dict[str, Any]:
    """Return the "distillation" entry of metrics.json. Neither model has seen the `sample`."""
    assert teacher.encoder_block
    teacher.encoder_block.encoder.verbose = False
    agreement = None
    if sample:
        ours, theirs = (one.predict(Inputs(sample.texts)).decided for one in (student, teacher))
        agreement = float(np.mean(ours == theirs))
    teacher.encoder_block.encoder.cached = False
    speeds = (
        _speed(student, texts, _STUDENT_CHARACTERS),
        _speed(teacher, texts, _TEACHER_CHARACTERS),
    )
    small, large = (one | {"texts_per_second": n} for one, n in zip(scores, speeds, strict=True))
    return {"distillation": {"student": small, "teacher": large, "agreement": agreement}}


def _speed(model: Model, texts: list[str], n_characters: int) -> float:
    """Return the texts a second, on an even sample of about that many characters."""
    sample = texts[:: sum(map(len, texts)) // n_characters + 1][: model.batch_rows]
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        model.predict(Inputs(sample[:2]))  # This loads the network or the kernels.
        started = time.perf_counter()
        model.predict(Inputs(sample))
    return len(sample) / (time.perf_counter() - started)


def _score(model: Model, batch: Batch, totals: Accumulator) -> None:
    corpus, inputs = batch
    for start in range(0, len(corpus), model.batch_rows):
        end = min(start + model.batch_rows, len(corpus))
        answers = model.predict(inputs.take(np.arange(start, end)))
        totals.update_labels(corpus.labels[start:end], answers.served, answers.probabilities)
