"""Turn texts into features, in two stages.

`prepare` does the slow work that learns nothing from the labels: it counts n-grams and runs the
encoder, once for all folds. `fit_features` then learns the vocabulary, IDF and scaling from one set
of training rows, and so is repeated in each fold. Importing this module does not import PyTorch.
"""

import warnings
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from textclf_torch._core.failures import explain_out_of_memory
from textclf_torch._core.formatting import warn
from textclf_torch.errors import DataWarning
from textclf_torch.features.base import Featurizer, Inputs, Matrix
from textclf_torch.features.columns import ColumnFeaturizer
from textclf_torch.features.matrix import MatrixFeaturizer
from textclf_torch.features.ngrams import featurizer as ngrams
from textclf_torch.features.ngrams.counts import Counts
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import ngrams_of
from textclf_torch.settings.fit import (
    ENCODER_SETTINGS,
    PRESENCE_VARIANTS,
    FitSettings,
    TextSettings,
    kind_of,
)
from textclf_torch.settings.ngrams import NgramSettings
from textclf_torch.training.auto.features import features_for, without_single_terms
from textclf_torch.training.rows import LabelledRows

# An encoder may use bfloat16 if, on this many texts, no probability would move by more than this.
_CHECKED_TEXTS = 64
_MAX_PROBABILITY_CHANGE = 0.005
# `model="auto"` takes shortcuts with an encoder from this many rows on, if their tokens times the
# encoder's weights exceed the second number. That is 1.4 million tokens for `encoder="small"`, or
# about three minutes on two cores.
_MIN_SHORTCUT_ROWS = 3000
_MIN_SHORTCUT_WORK = 3e13
_CHARACTERS_PER_TOKEN = 4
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
            return inputs.with_prepared(
                "ngrams", _for_training(settings, ngrams.count(chosen, inputs.texts))
            )
        from textclf_torch.features.device.counting import count

        return inputs.with_prepared("ngrams", count(chosen, inputs.texts, device))


def count_on_host(settings: TextSettings, texts: list[str]) -> Counts:
    """Count the texts' n-grams as `prepare` would, but always on the CPU."""
    with _counting(texts):
        return ngrams.count(_ngrams_to_count(settings, texts), texts)


def prepare_on_host(settings: TextSettings, inputs: Inputs) -> Inputs:
    """Do what `prepare` does on a CPU without an encoder, but without importing PyTorch."""
    return inputs.with_prepared(
        "ngrams", _for_training(settings, count_on_host(settings, inputs.texts))
    )


def _for_training(settings: TextSettings, counts: Counts) -> Counts:
    return without_single_terms(counts) if chooses_ngrams(settings) else counts


def _counting(texts: list[str]) -> AbstractContextManager[None]:
    """Warn if most texts are empty, and return a context that explains running out of memory."""
    n_empty = texts.count("")
    if 2 * n_empty > len(texts):
        warn(
            f"{n_empty:,} of the {len(texts):,} texts are empty or missing. "
            "Check that the right column is used as the text."
        )
    return explain_out_of_memory(f"counting the terms of {len(texts):,} texts", _FEWER_TERMS)


def _ngrams_to_count(settings: TextSettings, texts: list[str]) -> NgramSettings:
    return features_for(texts) if chooses_ngrams(settings) else ngrams_of(settings)


def with_vectors(settings: TextSettings, inputs: Inputs) -> Inputs:
    """Add the encoder's vectors to inputs that lack them, if the settings name an encoder."""
    if settings.encoder is None or "encoder" in inputs.prepared or not len(inputs):
        return inputs
    from textclf_torch.features.encoder.encoding import Encoder
    from textclf_torch.features.encoder.featurizer import vectors_of

    with explain_out_of_memory(f"encoding {len(inputs):,} texts", "Try a smaller `encoder`."):
        return inputs.with_prepared("encoder", vectors_of(Encoder.of(settings), inputs))


def takes_encoder_shortcuts(settings: FitSettings, rows: LabelledRows) -> bool:
    """Return whether the fit will encode only some texts, as `auto/encoder_shortcuts.py` describes.

    The shortcuts skip texts whose likeliest class is clear. So they do not suit multilabel rows,
    thresholds, or the methods that need every text's vector or refit the model in folds.
    """
    if not isinstance(settings, TextSettings) or settings.encoder is None:
        return False
    if kind_of(settings).method != "search" or not settings.encoder_shortcuts or settings.text_pair:
        return False
    has_threshold = settings.threshold is not None or settings.targets.for_label is not None
    refits = settings.calibrate or settings.max_megabytes or settings.out_of_scope is not None
    few_labels = settings.encoder_distill or rows.descriptions or rows.unlabelled is not None
    if (
        rows.labels.multilabel
        or has_threshold
        or refits
        or few_labels
        or rows.weak is not None
        or rows.labels.ordered
    ):
        return False
    return "encoder" not in rows.inputs.prepared and _is_slow_to_encode(settings, rows.inputs.texts)


def _is_slow_to_encode(settings: TextSettings, texts: list[str]) -> bool:
    """Return whether there are many texts, and encoding all of them would take minutes on a CPU.

    The estimate ignores the cache and the processor's speed, so that a command trains the same
    model every time.
    """
    if len(texts) < _MIN_SHORTCUT_ROWS:
        return False
    from textclf_torch._core.device import CPU, resolve_device
    from textclf_torch.features.encoder.encoding import Encoder
    from textclf_torch.features.encoder.source import read_json

    encoder = Encoder.of(settings)
    if encoder.recipe().static:
        return False
    config = read_json(encoder.folder / "config.json")
    n_weights = 12 * config.get("num_hidden_layers", 12) * config.get("hidden_size", 768) ** 2
    lengths = np.fromiter(map(len, texts), np.int64) // _CHARACTERS_PER_TOKEN
    n_tokens = int(lengths.clip(max=settings.encoder_max_tokens).sum())
    return n_tokens * n_weights > _MIN_SHORTCUT_WORK and resolve_device(str(settings.device)) == CPU


def without_counts(inputs: Inputs) -> Inputs:
    """Remove the prepared n-gram counts, so that a model can count with its own settings."""
    prepared = {kind: part for kind, part in inputs.prepared.items() if kind != "ngrams"}
    return replace(inputs, prepared=prepared)


def preparation_key(settings: TextSettings) -> str:
    """Return a cache key. Settings with equal keys get the same result from `prepare`."""
    counting = None if chooses_ngrams(settings) else ngrams_of(settings).counting()
    backend = settings.device, settings.optimizer == "cg"
    return repr(
        [
            counting,
            backend,
            settings.text_pair,
            *(getattr(settings, name) for name in ENCODER_SETTINGS),
        ]
    )


def chooses_ngrams(settings: TextSettings) -> bool:
    """Whether `model="auto"` will choose the n-grams, because the user gave no `features`."""
    return settings.features is None and kind_of(settings).method == "search"


def fit_features(
    settings: FitSettings, rows: LabelledRows, robust_columns: bool = True
) -> tuple[list[Featurizer], list[Matrix]]:
    """Fit the featurizers on rows from `prepare`. Return them, and each one's block of features.

    The n-grams come first, then any encoder, pair and extra columns. N-grams that were counted on a
    GPU are weighted there and stay there. `robust_columns` is false only when resuming a checkpoint
    of version 0.2.0, which prepared extra columns differently.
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
    featurizers: list[Featurizer] = [featurizer]
    blocks = [matrix]
    if settings.encoder is not None:
        from textclf_torch.features.encoder.encoding import Encoder
        from textclf_torch.features.encoder.featurizer import EncoderFeaturizer

        featurizers.append(EncoderFeaturizer.fit(Encoder.of(settings), inputs.prepared["encoder"]))
        blocks.append(featurizers[-1].transform(inputs))
    if settings.text_pair:
        from textclf_torch.features.pairs import PairFeaturizer

        pairs, compared = PairFeaturizer.fit(inputs, settings.text_pair)
        featurizers.append(pairs)
        blocks.append(compared)
    if settings.numeric or settings.categorical:
        numeric = settings.feature_columns.get("numeric", [])
        categorical = settings.feature_columns.get("categorical", [])
        featurizers.append(
            ColumnFeaturizer.fit(inputs, numeric, categorical, robust=robust_columns)
        )
        blocks.append(featurizers[-1].transform(inputs))
    return featurizers, blocks


def choose_encoder_precision(model: Model, rows: LabelledRows) -> None:
    """Decide whether a trained model whose encoder has `precision="auto"` may predict in bfloat16.

    A sample of the rows is scored in both bfloat16 and float32. Unless the probabilities barely
    differ, the precision is fixed at float32. Rounding varies by batch and by machine, and two runs
    may err in opposite directions, so the measured error is doubled before it is checked.
    """
    block = model.encoder_block
    if block is None or block.encoder.precision != "auto":
        return
    if block.encoder.device_and_precision()[1] == "float32":
        block.encoder.precision = "float32"
        return
    inputs = Inputs(rows.all_texts()) if rows.descriptions is not None else rows.inputs
    sample = inputs.take(np.unique(np.linspace(0, len(inputs) - 1, _CHECKED_TEXTS).astype(int)))
    # A gate would shut out the encoder for training rows, because the model is sure of them.
    open_gate = {"gate": np.ones(len(sample), np.float32)}
    sample = replace(sample, prepared={**without_counts(sample).prepared, **open_gate})
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        rounded = model.scores(sample)
        block.encoder.precision = "float32"
        errors = rounded - model.scores(Inputs(sample.texts, open_gate, columns=sample.columns))
    # A probability moves by at most a quarter of the largest change in the gap between two scores.
    widest = np.ptp(np.c_[errors, np.zeros(len(errors))], axis=1).max() / model.decision.temperature
    if 2 * widest / 4 <= _MAX_PROBABILITY_CHANGE:
        block.encoder.precision = "auto"
