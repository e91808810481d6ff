"""Make up rows to check an export on, since a model keeps none of its training rows."""

from itertools import cycle, islice
from typing import Any

import numpy as np

from textclf_torch.features.base import Inputs
from textclf_torch.features.encoder.windows import CHARACTERS_PER_TOKEN
from textclf_torch.features.ngrams.blocks import Terms
from textclf_torch.model.model import Model
from textclf_torch.serving.export.vocabulary import is_encodable

_TEXTS_PER_BLOCK, _MAX_TERMS = 100, 12
# The check reads no more tokens than this of one text, however many the encoder may read.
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


def sample_rows(model: Model) -> Inputs:
    """Return texts of tricky Unicode and of the model's terms, and long texts for an encoder."""
    random, texts = np.random.default_rng(0), list(_TRICKY_TEXTS)
    if ngrams := model.ngram_block:
        texts += _term_texts(ngrams.terms, random)
    if block := model.encoder_block:
        texts += _long_texts(" ".join(texts).split(), block.encoder.pin.max_tokens)
    columns = model.column_block
    return Inputs(texts, columns=_cells(columns, len(texts), random) if columns else {})


def _term_texts(terms: Terms, random: np.random.Generator) -> list[str]:
    """Return random texts of each block's terms in varied letter case."""
    texts = []
    for block in terms.blocks:
        for n in range(_TEXTS_PER_BLOCK if len(block.terms) else 0):
            columns = random.integers(len(block.terms), size=random.integers(1, _MAX_TERMS))
            names = block.terms.names(columns)
            text = " ".join(filter(is_encodable, [*names, *names[: n % 4]]))
            recased = (text, text, text.upper(), text.title())[n % 4]
            texts.append(recased + "".join(_TRICKY_TEXTS[n : n + 1]))
    return texts


def _long_texts(words: list[str], max_tokens: int) -> list[str]:
    """Return texts that take several windows, and that are cut by tokens and by characters."""
    limit = min(max_tokens, _MAX_TOKENS)
    texts = [" ".join(islice(cycle(words[::-1]), size)) for size in (limit // 3, limit + 20)]
    return [*texts, "before".ljust(limit * CHARACTERS_PER_TOKEN - 3) + "afterwards"]


def _cells(block: Any, n_rows: int, random: np.random.Generator) -> dict[str, list[Any]]:
    """Return usual, clipped and empty numbers, and known, respelt, unseen and empty categories."""
    choices: dict[str, list[Any]] = {}
    for name, (mean, deviation) in block.numeric.items():
        numbers = (mean + deviation * np.r_[random.normal(size=20), -9, 9]).clip(-1e100, 1e100)
        choices[name] = [*numbers.tolist(), f" {mean:.3e}", None, "", "NA", True]
    for name, categories in block.categorical.items():
        known = list(filter(is_encodable, categories))
        choices[name] = [*known, *(f" {one.upper()}" for one in known[:3]), "\0unseen", None]
    return {
        name: [cells[n % len(cells)] for n in random.permutation(max(n_rows, len(cells)))[:n_rows]]
        for name, cells in choices.items()
    }
