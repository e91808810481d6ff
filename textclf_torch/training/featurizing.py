"""Build features in two stages: `prepare` once for all folds, and `fit_features` in each fold."""

import warnings
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from textclf_torch._core.formatting import warn
from textclf_torch._core.out_of_memory import explain_out_of_memory
from textclf_torch.errors import DataWarning
from textclf_torch.features.base import Featurizer, Inputs, Matrix
from textclf_torch.features.columns import ColumnFeaturizer
from textclf_torch.features.matrix import MatrixFeaturizer
from textclf_torch.features.ngrams import featurizer as ngrams
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import ngrams_of
from textclf_torch.settings.fit import ENCODER_SETTINGS, FitSettings, TextSettings
from textclf_torch.settings.models import PRESENCE_VARIANTS, kind_of
from textclf_torch.settings.ngrams import NgramSettings
from textclf_torch.training.auto.features import features_for
from textclf_torch.training.rows import LabelledRows

_CHECKED_TEXTS, _MAX_PROBABILITY_CHANGE = 64, 0.005
_FEWER_TERMS = "Try `streaming=True` (in Python, fit_stream), `n_buckets` or shorter n-grams."


def prepare(settings: FitSettings, inputs: Inputs, n_outputs: int = 1) -> Inputs:
    """Add the n-gram counts and the encoder's vectors, unless the inputs already have them.

    The texts are counted on the device that will fit a model with `n_outputs` outputs.
    """
    if not isinstance(settings, TextSettings):
        return inputs
    inputs = with_vectors(settings, inputs)
    if "ngrams" in inputs.prepared:
        return inputs
    from textclf_torch.training.device_choice import repeating_on_cpu

    return repeating_on_cpu(_with_counts)(settings, inputs, n_outputs)


def _with_counts(settings: TextSettings, inputs: Inputs, n_outputs: int) -> Inputs:
    from textclf_torch._core.device import CPU
    from textclf_torch.training.device_choice import FitSize, choose_device

    with _counting(inputs.texts):
        chosen = _ngrams_to_count(settings, inputs.texts)
        device = choose_device(settings, FitSize.of(inputs, n_outputs, chosen.counting()))
        # With `optimizer="cg"`, a CPU runs the same tensor code as a GPU.
        if device == CPU and settings.optimizer != "cg":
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
    return explain_out_of_memory(f"counting the terms of {len(texts):,} texts", _FEWER_TERMS)


def _ngrams_to_count(settings: TextSettings, texts: list[str]) -> NgramSettings:
    return features_for(texts) if chooses_ngrams(settings) else ngrams_of(settings)


def with_vectors(settings: TextSettings, inputs: Inputs) -> Inputs:
    """Add the encoder's vectors, if the settings name one."""
    if settings.encoder is None or "encoder" in inputs.prepared or not len(inputs):
        return inputs
    from textclf_torch.features.encoder.featurizer import Encoder, vectors_of

    with explain_out_of_memory(f"encoding {len(inputs):,} texts", "Try a smaller `encoder`."):
        return inputs.with_prepared("encoder", vectors_of(Encoder.of(settings), inputs))


def without_counts(inputs: Inputs) -> Inputs:
    """Drop the n-gram counts, for a model that may count other terms in the texts."""
    return replace(
        inputs, prepared={k: part for k, part in inputs.prepared.items() if k != "ngrams"}
    )


def preparation_key(settings: TextSettings) -> Any:
    """Return a cache key. Settings with equal keys get the same result from `prepare`."""
    counting = None if chooses_ngrams(settings) else ngrams_of(settings).counting()
    backend = settings.device, settings.optimizer == "cg"
    return repr([counting, backend, *(getattr(settings, name) for name in ENCODER_SETTINGS)])


def chooses_ngrams(settings: TextSettings) -> bool:
    return settings.features is None and kind_of(settings).method == "search"


def fit_features(
    settings: FitSettings, rows: LabelledRows, robust_columns: bool = True
) -> tuple[list[Featurizer], list[Matrix]]:
    """Fit each block on prepared rows. Return the featurizers, and those rows' features.

    N-grams that were counted on a device are weighted there, and stay there.
    """
    inputs = rows.inputs
    if not isinstance(settings, TextSettings):
        width = inputs.prepared["matrix"].shape[1]
        block = MatrixFeaturizer(width, settings.variant in PRESENCE_VARIANTS, inputs.names)
        return [block], [block.transform(inputs)]
    counts = inputs.prepared["ngrams"]
    activity = f"weighting {len(counts.terms):,} terms"
    with explain_out_of_memory(activity, "Try `min_df=2` or `streaming=True`."):
        options = ngrams_of(settings)
        featurizer, matrix = ngrams.fit_counts(counts, rows.targets, options, rows.weights)
    others: list[Featurizer] = []
    if settings.encoder is not None:
        from textclf_torch.features.encoder.featurizer import Encoder, EncoderFeaturizer

        others.append(EncoderFeaturizer.fit(Encoder.of(settings), inputs.prepared["encoder"]))
    if columns := settings.feature_columns:
        names = columns.get("numeric", []), columns.get("categorical", [])
        others.append(ColumnFeaturizer.fit(inputs, *names, robust=robust_columns))
    return [featurizer, *others], [matrix, *(one.transform(inputs) for one in others)]


def choose_encoder_precision(model: Model, rows: LabelledRows) -> None:
    """Set an encoder's `auto` precision to float32, unless bfloat16 barely moves the probabilities.

    Rounding differs by batch and by machine, so two runs may differ by twice the measured error.
    """
    block = model.encoder_block
    if block is None or block.encoder.precision != "auto":
        return
    if block.encoder.device_and_precision()[1] == "float32":
        block.encoder.precision = "float32"
        return
    inputs = Inputs(rows.all_texts()) if rows.descriptions is not None else rows.inputs
    sample = inputs.take(np.unique(np.linspace(0, len(inputs) - 1, _CHECKED_TEXTS).astype(int)))
    sample = without_counts(sample)
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        rounded, block.encoder.precision = model.scores(sample), "float32"
        errors = rounded - model.scores(Inputs(sample.texts, columns=sample.columns))
    # A probability moves by at most a quarter of the largest change in the gap between two scores.
    widest = np.ptp(np.c_[errors, np.zeros(len(errors))], axis=1).max() / model.decision.temperature
    if 2 * widest / 4 <= _MAX_PROBABILITY_CHANGE:
        block.encoder.precision = "auto"
