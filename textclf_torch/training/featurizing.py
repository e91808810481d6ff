"""Which blocks of features some settings call for: what folds can share, and what each fits."""

from typing import Any

from textclf_torch._core.formatting import warn
from textclf_torch._core.out_of_memory import explaining_memory
from textclf_torch._core.settings import Settings
from textclf_torch.features.base import Featurizer, Inputs, Matrix
from textclf_torch.features.matrix import GivenMatrix
from textclf_torch.features.ngrams import featurizer as ngrams
from textclf_torch.models.kinds import PRESENCE_VARIANTS, kind_of
from textclf_torch.training.auto.features import features_for
from textclf_torch.training.rows import Rows
from textclf_torch.training.settings import TextSettings, ngrams_of

_FEWER_TERMS = "Try `streaming=True` (in Python, fit_stream), `n_buckets` or shorter n-grams."


def prepare(settings: Settings, inputs: Inputs) -> Inputs:
    """Add the work that needs no fit, unless the inputs have it already."""
    if not isinstance(settings, TextSettings) or "ngrams" in inputs.prepared:
        return inputs
    texts = inputs.texts
    if 2 * (n_empty := texts.count("")) > len(texts):
        warn(f"{n_empty:,} of the {len(texts):,} texts are empty or missing. Check the column.")
    with explaining_memory(f"counting the terms of {len(texts):,} texts", _FEWER_TERMS):
        chosen = features_for(texts) if chooses_ngrams(settings) else ngrams_of(settings)
        return inputs.with_prepared("ngrams", ngrams.count(chosen, texts))


def preparation_key(settings: TextSettings) -> Any:
    """Return a value that is equal for settings under which `prepare` does the same."""
    return None if chooses_ngrams(settings) else repr(ngrams_of(settings).counting())


def chooses_ngrams(settings: TextSettings) -> bool:
    return settings.features is None and kind_of(settings).method == "search"


def fit_features(settings: Settings, rows: Rows) -> tuple[list[Featurizer], list[Matrix]]:
    """Fit each block on prepared rows. Return the featurizers, and those rows' features."""
    if not isinstance(settings, TextSettings):
        width, binary = (
            rows.inputs.prepared["matrix"].shape[1],
            settings.variant in PRESENCE_VARIANTS,
        )
        given = GivenMatrix(width, binary, rows.inputs.names)
        return [given], [given.transform(rows.inputs)]
    counts = rows.inputs.prepared["ngrams"]
    with explaining_memory(
        f"weighting {len(counts.terms):,} terms", "Try `min_df=2` or `streaming=True`."
    ):
        featurizer, matrix = ngrams.fit_counts(
            counts, rows.targets, ngrams_of(settings), rows.weights
        )
    return [featurizer], [matrix]
