"""Compare a saved model with the larger model that it was made from.

The larger model is either the same model before `max_megabytes` pruned it, or the teacher of a
distilled model: the model with an encoder that labelled texts for the saved student to learn from.
"""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from textclf_torch._core.compiling import clock
from textclf_torch.data import Corpus
from textclf_torch.errors import DataWarning
from textclf_torch.evaluation import Accumulator, Evaluation
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.model.run_result import Distillation, PairedScores

Batch = tuple[Corpus, Inputs]

# How many characters of text each model is timed on. That takes about a second on a CPU.
_TEACHER_CHARACTERS = 20_000
_STUDENT_CHARACTERS = 1_000_000


class LargerModel:
    """Scores `model` and `larger` on the same rows. If `larger` is None, nothing is scored."""

    def __init__(self, model: Model, larger: Model | None) -> None:
        self.model, self.larger = model, larger
        self._test_totals = self._new_totals()

    @classmethod
    def of_student(cls, student: Model, teacher: Model | None) -> "LargerModel":
        """Pair a distilled model with its teacher.

        A teacher has no tuned threshold and never abstains. To keep the comparison fair, the
        student is also scored without its tuned threshold or minimum confidence.
        """
        untargeted = student.details.untargeted_decision or student.decision
        return cls(replace(student, decision=untargeted), teacher)

    def also_scoring(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Pass the test batches on, and score both models on each, so a stream is read once."""
        for batch in batches:
            yield batch
            self._score_both(batch, self._test_totals)

    def scores(self, test: Evaluation | None, validation: Batch | None) -> PairedScores | None:
        """Return both models' scores on the test rows, or else on the validation rows."""
        if self.larger and test:
            split, totals = "test", self._test_totals
        elif self.larger and validation:
            split, totals = "validation", self._new_totals()
            self._score_both(validation, totals)
        else:
            return None
        saved, larger = (accumulator.result() for accumulator in totals)
        keys = ["accuracy", "macro_f1"]
        if saved.multilabel:
            keys = ["precision_at_1", "micro_f1", "macro_f1"]
        return PairedScores(
            split,
            saved={key: saved.scores[key] for key in keys},
            larger={key: larger.scores[key] for key in keys},
        )

    def distillation(
        self,
        student: Model,
        test: Evaluation | None,
        validation: Batch | None,
        texts: list[str],
        sample: Corpus | None,
    ) -> Distillation:
        """Compare the saved student with its teacher in scores, speed and agreement.

        Both are timed on some of the unlabelled `texts`. Their agreement is measured on `sample`,
        which has texts that neither model was trained on.
        """
        teacher = self.larger
        assert teacher and teacher.encoder_block
        scores = self.scores(test, validation)
        teacher.encoder_block.encoder.verbose = False
        agreement = None
        if sample:
            by_student = student.predict(Inputs(sample.texts)).decided
            by_teacher = teacher.predict(Inputs(sample.texts)).decided
            agreement = float(np.mean(by_student == by_teacher))
        # The texts' vectors are in the cache, which would hide the time that encoding takes.
        teacher.encoder_block.encoder.cached = False
        return Distillation(
            scores,
            student_speed=_texts_per_second(student, texts, _STUDENT_CHARACTERS),
            teacher_speed=_texts_per_second(teacher, texts, _TEACHER_CHARACTERS),
            agreement=agreement,
        )

    def _new_totals(self) -> list[Accumulator]:
        return [Accumulator(self.model.labels.names, resamples=0) for _ in range(2)]

    def _score_both(self, batch: Batch, totals: list[Accumulator]) -> None:
        if self.larger is None:
            return
        corpus, inputs = batch
        for model, accumulator in zip((self.model, self.larger), totals, strict=True):
            for start in range(0, len(corpus), model.batch_rows):
                end = min(start + model.batch_rows, len(corpus))
                answers = model.predict(inputs.take(np.arange(start, end)))
                labels = corpus.labels[start:end]
                accumulator.update_labels(labels, answers.served, answers.probabilities)


def _texts_per_second(model: Model, texts: list[str], n_characters: int) -> float:
    """Time the model on evenly spaced texts that have about `n_characters` in all."""
    step = sum(map(len, texts)) // n_characters + 1
    sample = texts[::step][: model.batch_rows]
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        model.predict(Inputs(sample[:2]))  # The first call loads the network or the kernels.
        started = clock()
        model.predict(Inputs(sample))
    return len(sample) / (clock() - started)
