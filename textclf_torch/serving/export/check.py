"""Run a newly written export on sample rows, and compare its answers with the model's."""

import warnings
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.columns import ColumnFeaturizer
from textclf_torch.features.encoder.windows import CHARACTERS_PER_TOKEN
from textclf_torch.features.ngrams.terms import Terms
from textclf_torch.model.decision import Predictions
from textclf_torch.model.model import Model
from textclf_torch.serving.export.predict import Classifier
from textclf_torch.serving.export.vocabulary import is_encodable

# The most that an export's probability may differ from the model's. An encoder is allowed more,
# since it accumulates many more rounding errors than the n-grams do.
TOLERANCE = 1e-4
ENCODER_TOLERANCE = 1e-3
_ADVICE = "Nothing was written. To deploy this model, use the serve command, which takes any model."

# Each kind of term gets this many sample texts, each made of fewer than `_MAX_TERMS` random terms.
_TEXTS_PER_BLOCK = 100
_MAX_TERMS = 12
# The long sample texts have about this many tokens at most, even if the encoder can read more.
_MAX_TOKENS = 2048
_TRICKY_TEXTS = (
    "",
    " \t\n",
    "a",
    "  I don\u2019t know\u2026 \u201cWHY\u201d?!\r\nIt's \u00a35.99, e-mail a_b@example.org ",
    "ΟΔΟΣ Σ İstanbul Straße cafe\u0301 ﬁne Ｗｉｄｅ ½ ㋿",
    "房间很干净，服务不错。ありがとう カード 한국어 สวัสดีครับ",
    "مرحبا بالعالم שלום नमस्ते दुनिया Привет",
    "\U0001f44d\U0001f3fd \U0001f469\u200d\U0001f4bb \U0001f1eb\U0001f1f7\U0001f1e9 \u2764\ufe0f",
    "soft\xadhyphen zero\u200bwidth nul\0byte no\xa0break\x1fend [UNK]",
    "call 07700900123 or x١٢٣٤٥٦٧٨y, not 123456",
)


class _Answers(NamedTuple):
    """The model's `expected` predictions for some rows, beside what the export gave for them."""

    expected: Predictions
    answers: list[dict[str, Any]]
    probabilities: np.ndarray

    @property
    def differences(self) -> np.ndarray:
        """For each row, the largest gap between the export's and the model's probabilities."""
        return np.abs(self.probabilities - self.expected.probabilities).max(1)


def check_export(model: Model, folder: Path, rows: Inputs) -> float:
    """Raise InputError unless the export in `folder` gives the model's answers for these rows.

    Return the largest difference in any probability. The export's labels are compared with the
    result of the model's decision rule on the export's own probabilities. Comparing them with the
    model's labels could fail a correct export, since rounding may break a tie either way.
    """
    compared = _answer(model, folder, rows)
    tolerance = ENCODER_TOLERANCE if model.encoder_block else TOLERANCE
    differences = compared.differences
    worst = int(differences.argmax())
    if not differences[worst] <= tolerance:
        _fail(rows.texts[worst], f"a probability differs by {differences[worst]:.2g}")
    decided = model.decision.decide(compared.probabilities)
    records = replace(
        compared.expected, probabilities=compared.probabilities, decided=decided
    ).records()
    for text, answer, record in zip(rows.texts, compared.answers, records, strict=True):
        confidence_gap = answer.pop("confidence") - record["confidence"]
        if not answer.items() <= record.items() or abs(confidence_gap) > TOLERANCE:
            _fail(text, f"the export answers {answer}, but the model answers {record}")
    return float(differences[worst])


def measure_agreement(model: Model, folder: Path, rows: Inputs) -> tuple[float, float]:
    """Measure how closely an int8 export follows the float32 model on these rows.

    Return the share of rows that get the same labels from both, and the largest difference in any
    probability. If only one of the two abstains on a row, that counts as a disagreement.
    """
    compared = _answer(model, folder, rows)
    if not np.isfinite(compared.differences).all():
        _fail(
            rows.texts[compared.differences.argmax()], "the export gives a probability that is NaN"
        )
    pairs = zip(compared.answers, compared.expected.answers()[0], strict=True)
    same = sum(answer["predicted"] == labels for answer, labels in pairs)
    return same / len(rows), float(compared.differences.max())


def _answer(model: Model, folder: Path, rows: Inputs) -> _Answers:
    """Predict the rows with both the model and the export, using the export's own predict.py."""
    # The model would warn that the encoder read only part of the long sample texts.
    with warnings.catch_warnings(action="ignore", category=DataWarning):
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
        cause = shorten(str(error), 300)
        raise InputError(f"The export does not run when it is tested: {cause} {_ADVICE}") from None
    probabilities = np.array([output["probabilities"] for output in outputs])
    return _Answers(expected, list(map(classifier.answer, outputs)), probabilities)


def _fail(text: str, difference: str) -> NoReturn:
    raise InputError(
        f'The export does not match the model: for the text "{shorten(text, 60)}", '
        f"{difference}. {_ADVICE}"
    )


# Sample rows. A model keeps none of its training texts, so the check makes up its own.


def sample_rows(model: Model) -> Inputs:
    """Make up rows to test an export on, always the same for a given model.

    They have texts with tricky Unicode, random strings of the model's terms, long texts if there is
    an encoder, and a cell for each numeric or categorical column.
    """
    random = np.random.default_rng(0)
    texts = list(_TRICKY_TEXTS)
    if ngrams := model.ngram_block:
        texts += _term_texts(ngrams.terms, random)
    if block := model.encoder_block:
        texts += _long_texts(" ".join(texts).split(), block.encoder.pin.max_tokens)
    columns = model.column_block
    cells = _cells(columns, len(texts), random) if columns else {}
    if pairs := model.pair_block:
        # Each second text has half of its first text, and half of another.
        others = zip(texts, texts[1:] + texts[:1], strict=True)
        cells[pairs.column] = [
            f"{own[: len(own) // 2]} {other[len(other) // 2 :]}" for own, other in others
        ]
    return Inputs(texts, columns=cells)


def _term_texts(terms: Terms, random: np.random.Generator) -> list[str]:
    """Return random strings of the model's own terms, some in upper case or title case."""
    texts = []
    for block in terms.blocks:
        if not len(block.terms):
            continue
        for n in range(_TEXTS_PER_BLOCK):
            columns = random.integers(len(block.terms), size=random.integers(1, _MAX_TERMS))
            names = block.terms.names(columns)
            # Repeat up to three terms, so that some counts are above 1.
            text = " ".join(filter(is_encodable, [*names, *names[: n % 4]]))
            if n % 4 == 2:
                text = text.upper()
            elif n % 4 == 3:
                text = text.title()
            if n < len(_TRICKY_TEXTS):
                text += _TRICKY_TEXTS[n]
            texts.append(text)
    return texts


def _long_texts(words: list[str], max_tokens: int) -> list[str]:
    """Return three long texts that test how an encoder's input is split and truncated.

    The first is meant to stay within `max_tokens`, the second exceeds it, and the third exceeds the
    limit on characters.
    """
    limit = min(max_tokens, _MAX_TOKENS)
    texts = [" ".join(islice(cycle(words[::-1]), size)) for size in (limit // 3, limit + 20)]
    return [*texts, "before".ljust(limit * CHARACTERS_PER_TOKEN - 3) + "afterwards"]


def _cells(
    block: ColumnFeaturizer, n_rows: int, random: np.random.Generator
) -> dict[str, list[Any]]:
    """Make up `n_rows` cells of varied kinds for each numeric and categorical column.

    The numbers are typical, extreme or missing. The categories are known, known but in another
    case, unseen or missing.
    """
    choices: dict[str, list[Any]] = {}
    for name, (mean, deviation) in block.numeric.items():
        numbers = (mean + deviation * np.r_[random.normal(size=20), -9, 9]).clip(-1e100, 1e100)
        choices[name] = [*numbers.tolist(), f" {mean:.3e}", None, "", "NA", True]
    for name, categories in block.categorical.items():
        known = list(filter(is_encodable, categories))
        choices[name] = [
            *known,
            *(f" {category.upper()}" for category in known[:3]),
            "\0unseen",
            None,
        ]
    return {
        name: [cells[n % len(cells)] for n in random.permutation(max(n_rows, len(cells)))[:n_rows]]
        for name, cells in choices.items()
    }
