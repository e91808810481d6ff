"""Which blocks of features some settings call for: what folds can share, and what each fits."""

import warnings
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from textclf_torch._core.formatting import warn
from textclf_torch._core.out_of_memory import explaining_memory
from textclf_torch.errors import DataWarning
from textclf_torch.features.base import Featurizer, Inputs, Matrix
from textclf_torch.features.columns import ColumnFeaturizer
from textclf_torch.features.matrix import GivenMatrix
from textclf_torch.features.ngrams import featurizer as ngrams
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import ngrams_of
from textclf_torch.settings.fit import ENCODER_SETTINGS, FitSettings, TextSettings
from textclf_torch.settings.models import PRESENCE_VARIANTS, kind_of
from textclf_torch.settings.ngrams import NgramSettings
from textclf_torch.training.auto.features import features_for
from textclf_torch.training.rows import LabelledRows

_CHECKED_TEXTS, _MOST_MOVED = 64, 0.005

_FEWER_TERMS = "Try `streaming=True` (in Python, fit_stream), `n_buckets` or shorter n-grams."


def prepare(settings: FitSettings, inputs: Inputs, n_outputs: int = 1) -> Inputs:
    """Add the work that needs no fit, unless the inputs have it already.

    The texts are counted on the device that a fit of `n_outputs` scores a row will take.
    """
    if not isinstance(settings, TextSettings):
        return inputs
    inputs = with_vectors(settings, inputs)
    if "ngrams" in inputs.prepared:
        return inputs
    from textclf_torch.training.device_choice import Work, choose_device, counts_with_tensors

    with _counting(inputs.texts):
        chosen = _ngrams_to_count(settings, inputs.texts)
        device = choose_device(settings, Work.of(inputs, n_outputs, chosen.counting()))
        if not counts_with_tensors(settings, device):
            return inputs.with_prepared("ngrams", ngrams.count(chosen, inputs.texts))
        from textclf_torch.features.device.counting import count

        return inputs.with_prepared("ngrams", count(chosen, inputs.texts, device))


def count_on_host(settings: TextSettings, texts: list[str]) -> Counts:
    """Return the counts that `prepare` would add, in the host's memory."""
    with _counting(texts):
        return ngrams.count(_ngrams_to_count(settings, texts), texts)


def _counting(texts: list[str]) -> AbstractContextManager[None]:
    if 2 * (n_empty := texts.count("")) > len(texts):
        warn(f"{n_empty:,} of the {len(texts):,} texts are empty or missing. Check the column.")
    return explaining_memory(f"counting the terms of {len(texts):,} texts", _FEWER_TERMS)


def _ngrams_to_count(settings: TextSettings, texts: list[str]) -> NgramSettings:
    return features_for(texts) if chooses_ngrams(settings) else ngrams_of(settings)


def with_vectors(settings: TextSettings, inputs: Inputs) -> Inputs:
    """Add the encoder's vectors, if the settings name one."""
    if settings.encoder is None or "encoder" in inputs.prepared:
        return inputs
    from textclf_torch.features.encoder.featurizer import Encoder, vectors_of

    with explaining_memory(f"encoding {len(inputs):,} texts", "Try a smaller `encoder`."):
        return inputs.with_prepared("encoder", vectors_of(Encoder.of(settings), inputs))


def preparation_key(settings: TextSettings) -> Any:
    """Return a value that is equal for settings under which `prepare` does the same."""
    counting = None if chooses_ngrams(settings) else ngrams_of(settings).counting()
    place = settings.device, settings.optimizer == "cg"
    return repr([counting, place, *(getattr(settings, name) for name in ENCODER_SETTINGS)])


def chooses_ngrams(settings: TextSettings) -> bool:
    return settings.features is None and kind_of(settings).method == "search"


def fit_features(
    settings: FitSettings, rows: LabelledRows, robust_columns: bool = True
) -> tuple[list[Featurizer], list[Matrix]]:
    """Fit each block on prepared rows. Return the featurizers, and those rows' features.

    N-grams that were counted on a device are weighted there, and stay there.
    """
    if not isinstance(settings, TextSettings):
        width = rows.inputs.prepared["matrix"].shape[1]
        given = GivenMatrix(width, settings.variant in PRESENCE_VARIANTS, rows.inputs.names)
        return [given], [given.transform(rows.inputs)]
    counts = rows.inputs.prepared["ngrams"]
    with explaining_memory(
        f"weighting {len(counts.terms):,} terms", "Try `min_df=2` or `streaming=True`."
    ):
        featurizer, matrix = ngrams.fit_counts(
            counts, rows.targets, ngrams_of(settings), rows.weights
        )
    others = _fit_other_blocks(settings, rows.inputs, robust_columns)
    return [featurizer, *others], [matrix, *(one.transform(rows.inputs) for one in others)]


def _fit_other_blocks(settings: TextSettings, inputs: Inputs, robust: bool) -> list[Featurizer]:
    found: list[Featurizer] = []
    if settings.encoder is not None:
        from textclf_torch.features.encoder.featurizer import Encoder, EncoderFeaturizer

        found.append(EncoderFeaturizer.fit(Encoder.of(settings), inputs.prepared["encoder"]))
    if columns := settings.feature_columns:
        names = columns.get("numeric", []), columns.get("categorical", [])
        found.append(ColumnFeaturizer.fit(inputs, *names, robust=robust))
    return found


def settle_precision(model: Model, inputs: Inputs) -> None:
    """Keep an encoder's `auto` precision only if bfloat16 is seen to leave the answers as they are.

    Its rounding differs by batch and by machine, so two runs may each be off in either direction.
    """
    block = model.featurizer("encoder")
    if block is None or block.encoder.precision != "auto":
        return
    if block.encoder.hardware()[1] == "float32":
        block.encoder.precision = "float32"
    else:
        some = inputs.take(np.unique(np.linspace(0, len(inputs) - 1, _CHECKED_TEXTS).astype(int)))
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            rounded, block.encoder.precision = model.scores(some), "float32"
            moved = rounded - model.scores(Inputs(some.texts, columns=some.columns))
        # A probability moves by at most a quarter of the widest move between two scores.
        widest = (
            np.ptp(np.c_[moved, np.zeros(len(moved))], axis=1).max() / model.decision.temperature
        )
        if 2 * widest / 4 <= _MOST_MOVED:
            block.encoder.precision = "auto"
