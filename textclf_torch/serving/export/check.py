"""Check that an export agrees with its model, on texts made of its terms and on tricky Unicode."""

from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.ngrams.blocks import Terms
from textclf_torch.model.model import Model
from textclf_torch.serving.export.predict import Classifier
from textclf_torch.serving.export.vocabulary import is_encodable

TOLERANCE = 1e-4
_TEXTS_PER_BLOCK, _MAX_TERMS = 100, 12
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


def check_export(model: Model, folder: Path) -> tuple[int, float]:
    """Return the number of texts, and the largest difference in a probability.

    The expected labels come from applying the model's decision rule to the export's probabilities.
    Otherwise a tie, which rounding may break either way, could fail a correct export.
    """
    texts, classifier = sample_texts(model.featurizer("ngrams").terms), Classifier(folder)
    expected = model.predict(Inputs(texts))
    probabilities = np.array([classifier.run(text)["probabilities"] for text in texts])
    differences = np.abs(probabilities - expected.probabilities).max(1)
    worst = int(differences.argmax())
    if not differences[worst] <= TOLERANCE:
        _fail(texts[worst], f"a probability differs by {differences[worst]:.2g}")
    decided = model.decision.decide(probabilities)
    expected = replace(expected, probabilities=probabilities, decided=decided)
    for text, record in zip(texts, expected.records(), strict=True):
        answer = classifier.predict(text)
        confidence_gap = answer.pop("confidence") - record["confidence"]
        if not answer.items() <= record.items() or abs(confidence_gap) > TOLERANCE:
            _fail(text, f"it answers {answer}, and the model {record}")
    return len(texts), float(differences[worst])


def sample_texts(terms: Terms) -> list[str]:
    """Return the tricky texts, and random texts of each block's terms in varied letter case."""
    random, texts = np.random.default_rng(0), list(_TRICKY_TEXTS)
    for block in terms.blocks:
        for n in range(_TEXTS_PER_BLOCK if len(block.terms) else 0):
            columns = random.integers(len(block.terms), size=random.integers(1, _MAX_TERMS))
            names = block.terms.names(columns)
            text = " ".join(filter(is_encodable, [*names, *names[: n % 4]]))
            recased = (text, text, text.upper(), text.title())[n % 4]
            texts.append(recased + "".join(_TRICKY_TEXTS[n : n + 1]))
    return texts


def _fail(text: str, difference: str) -> NoReturn:
    raise InputError(
        f'The export does not match the model: for "{shorten(text, 60)}", {difference}. '
        "Nothing was written. Use the serve command, which takes any model."
    )
