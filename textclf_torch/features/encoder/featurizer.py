"""Use a pretrained encoder's vectors as features, centred and scaled on the training rows."""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import regex

from textclf_torch.errors import InputError
from textclf_torch.features.base import Arrays, Contributions, Inputs, Matrix, as_texts
from textclf_torch.features.encoder import source
from textclf_torch.features.encoder.encoding import Encoder, Pin

# In scripts without spaces each character is a word, as it is for the n-grams.
_WORD = regex.compile(r"[\w--\p{Han}--\p{Hiragana}--\p{Katakana}--\p{Thai}]+|\S", regex.V1)
_BLOCK_NAME = "[encoder]"


@dataclass(frozen=True, eq=False)
class EncoderFeaturizer:
    """Turns each text into the features `(vector - centre) * scale`, flattened over the layers.

    `centre` is the training texts' mean vector, shape (layers, width). `scale`, shape (layers, 1),
    gives every layer the same variance, and gives rows a mean squared norm of 1, as n-grams have.

    A model with a `gate` runs its encoder only on the rows that its other features are unsure of.
    Each row's features are then multiplied by its `gate_openness`, which `Model.with_gate` adds to
    the inputs.
    """

    kind: ClassVar[str] = "encoder"
    encoder: Encoder
    centre: np.ndarray
    scale: np.ndarray
    gate: float | None = None

    @classmethod
    def fit(cls, encoder: Encoder, vectors: np.ndarray) -> Self:
        centre = vectors.mean(0, dtype=np.float64)
        if encoder.second_column:
            spread = np.maximum(vectors.var(0, dtype=np.float64).sum(1, keepdims=True), 1e-8)
        else:
            # The vectors have unit length, so this is their mean squared distance from the centre.
            spread = np.maximum(1 - np.square(centre).sum(1, keepdims=True), 1e-3)
        scale = (len(centre) * spread) ** -0.5
        return cls(encoder, centre.astype(np.float32), scale.astype(np.float32))

    @property
    def n_features(self) -> int:
        return self.centre.size

    def transform(self, inputs: Inputs) -> np.ndarray:
        if self.gate is None:
            return self._ungated(inputs)
        openness = inputs.prepared["gate"]
        unsure = np.flatnonzero(openness)
        features = np.zeros((len(inputs), self.n_features), np.float32)
        features[unsure] = self._ungated(inputs.take(unsure)) * openness[unsure, None]
        return features

    def _ungated(self, inputs: Inputs) -> np.ndarray:
        if not len(inputs):
            return np.zeros((0, self.n_features), np.float32)
        vectors = inputs.prepared.get(self.kind)
        if vectors is None:
            vectors = vectors_of(self.encoder, inputs)
        return ((vectors - self.centre) * self.scale).reshape(len(vectors), -1)

    def is_known(self, inputs: Inputs, block: Matrix) -> np.ndarray:
        return np.array([bool(text.strip()) for text in inputs.texts], bool)

    def explain(self, row: Inputs, weights: np.ndarray) -> Contributions:
        """Split the encoder's part of one row's score among the words of its text.

        What belongs to no word, such as the prefix and special tokens, is reported as a term named
        "[encoder]". If the vector is not a sum over tokens, that term gets the whole score.
        """
        text = row.texts[0]
        openness = 1.0 if self.gate is None else float(row.prepared["gate"][0])
        if not openness:
            return Contributions([], [])
        total = float(self.transform(row)[0] @ weights)
        if not self.encoder.is_sum_of_tokens:
            return Contributions([(_BLOCK_NAME, total)], [])
        parts, offsets = self.encoder.token_parts(text)
        shares = ((parts - self.centre / len(parts)) * self.scale).reshape(len(parts), -1) @ weights
        shares *= openness
        by_character = np.zeros(max(end for _, end in offsets))
        for share, (start, end) in zip(shares, offsets, strict=True):
            if text[start:end][:1].isspace():  # Some tokenizers include the space before a word.
                start += 1
            by_character[start:end] += share / max(end - start, 1)
        words: dict[str, float] = defaultdict(float)
        spans = []
        for word in _WORD.finditer(text, endpos=len(by_character)):
            start, end = word.span()
            spans.append((start, end, float(by_character[start:end].sum())))
            words[word[0].lower()] += spans[-1][2]
        return Contributions([*words.items(), (_BLOCK_NAME, total - sum(words.values()))], spans)

    def term_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return no rows, since an encoder's dimensions are not terms that could be listed."""
        return weights[:0]

    def term_names(self, terms: np.ndarray) -> list[str]:
        return []

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        description = asdict(self.encoder.pin) | {
            "precision": self.encoder.precision,
            "gate": self.gate,
            "second_column": self.encoder.second_column,
        }
        return description, {"encoder.centre": self.centre, "encoder.scale": self.scale}

    @classmethod
    def from_state(cls, description: Mapping[str, Any], arrays: Arrays) -> Self:
        keys = description.keys() & Pin.__dataclass_fields__
        encoder = Encoder(Pin(**{key: description[key] for key in keys}), description["precision"])
        encoder.second_column = description.get("second_column")
        return cls(
            encoder, arrays["encoder.centre"], arrays["encoder.scale"], description.get("gate")
        )

    def digest(self) -> str:
        """Return a hash of the encoder's files, by which a saved model checks its copy of them."""
        return source.digest(self.encoder.folder)

    def copy_to(self, folder: Path) -> None:
        """Copy the encoder's files into `folder`, so that a saved model can work offline."""
        for file in source.files(self.encoder.folder):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.encoder.folder / file, folder / file)


def vectors_of(encoder: Encoder, inputs: Inputs) -> np.ndarray:
    """Return the rows' vectors, shape (rows, layers, width).

    A pair of texts with the vectors a and b has three times the layers: |a - b|, a * b and a - b.
    """
    if not inputs.texts:
        raise InputError(
            "`encoder` needs the texts themselves, but got only their n-gram counts. Pass the "
            "texts, or remove `encoder`."
        )
    if not encoder.second_column:
        return encoder.vectors(inputs.texts)
    texts = inputs.texts + as_texts(list(inputs.columns[encoder.second_column]))
    first, second = np.split(encoder.vectors(texts), 2)
    return np.concatenate([np.abs(first - second), first * second, first - second], axis=1)
