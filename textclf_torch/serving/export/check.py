"""Compare an export's answers with those of its model in float32."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.model.predictions import Predictions
from textclf_torch.serving.export.predict import Classifier

# An encoder adds up many more rounding errors than the n-grams do.
TOLERANCE, ENCODER_TOLERANCE = 1e-4, 1e-3
_ADVICE = "Nothing was written. Use the serve command, which takes any model."


class _Answers(NamedTuple):
    """The model's predictions for some rows, and the export's answers and probabilities."""

    expected: Predictions
    answers: list[dict[str, Any]]
    probabilities: np.ndarray

    @property
    def differences(self) -> np.ndarray:
        return np.abs(self.probabilities - self.expected.probabilities).max(1)


def check_export(model: Model, folder: Path, rows: Inputs) -> float:
    """Return the largest difference in a probability, or raise InputError if the export is wrong.

    The expected labels come from applying the model's decision rule to the export's probabilities.
    Otherwise a tie, which rounding may break either way, could fail a correct export.
    """
    found = _answer(model, folder, rows)
    tolerance = ENCODER_TOLERANCE if model.encoder_block else TOLERANCE
    differences, worst = found.differences, int(found.differences.argmax())
    if not differences[worst] <= tolerance:
        _fail(rows.texts[worst], f"a probability differs by {differences[worst]:.2g}")
    decided = model.decision.decide(found.probabilities)
    records = replace(found.expected, probabilities=found.probabilities, decided=decided).records()
    for text, answer, record in zip(rows.texts, found.answers, records, strict=True):
        confidence_gap = answer.pop("confidence") - record["confidence"]
        if not answer.items() <= record.items() or abs(confidence_gap) > TOLERANCE:
            _fail(text, f"it answers {answer}, and the model {record}")
    return float(differences[worst])


def measure_agreement(model: Model, folder: Path, rows: Inputs) -> tuple[float, float]:
    """Return the share of rows with the model's own labels, and the largest difference.

    An abstention agrees only with an abstention.
    """
    found = _answer(model, folder, rows)
    if not np.isfinite(found.differences).all():
        _fail(rows.texts[found.differences.argmax()], "a probability is not a number")
    pairs = zip(found.answers, found.expected.served, strict=True)
    same = sum(answer["predicted"] == labels for answer, labels in pairs)
    return same / len(rows), float(found.differences.max())


def _answer(model: Model, folder: Path, rows: Inputs) -> _Answers:
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # Of texts that are cut.
        expected = model.predict(rows)
    try:
        classifier = Classifier(folder)
        encoded = [
            classifier.encode(text, {name: cells[row] for name, cells in rows.columns.items()})
            for row, text in enumerate(rows.texts)
        ]
        outputs = classifier.run_batch(encoded)
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no base class in common.
        raise InputError(f"The export does not run: {shorten(str(error), 300)} {_ADVICE}") from None
    probabilities = np.array([one["probabilities"] for one in outputs])
    return _Answers(expected, list(map(classifier.answer, outputs)), probabilities)


def _fail(text: str, difference: str) -> NoReturn:
    raise InputError(
        f'The export does not match the model: for "{shorten(text, 60)}", {difference}. {_ADVICE}'
    )
