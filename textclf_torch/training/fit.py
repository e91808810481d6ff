"""`fit(settings, rows) -> Model`: the one route to a model, for commands and estimators alike."""

import time
from dataclasses import replace

import numpy as np

from textclf_torch._core.labels import LabelSet
from textclf_torch._core.settings import Settings
from textclf_torch._core.validation import checked_fields
from textclf_torch.errors import InputError
from textclf_torch.features.base import side_by_side
from textclf_torch.inference.model import Model
from textclf_torch.models.kinds import kind_of
from textclf_torch.training.featurizing import fit_features, prepare
from textclf_torch.training.linear_fit import MatrixRows, fit_path
from textclf_torch.training.out_of_fold import out_of_fold, splits_of
from textclf_torch.training.rows import Batches, Rows
from textclf_torch.training.settings import TextSettings, check, ngrams_of
from textclf_torch.training.thresholds import HeldOut, Thresholding
from textclf_torch.training.trainer import NO_CALLBACKS, Callbacks

_THRESHOLD_FOLDS = 3


def fit(
    settings: Settings,
    rows: Rows | Batches,
    validation: Rows | None = None,
    callbacks: Callbacks = NO_CALLBACKS,
) -> Model:
    """Fit features, weights and thresholds to rows in memory, or to a stream.

    Validation rows are scored at every step, decide early stopping, and serve for tuning in place
    of cross-validation on the training rows.
    """
    check(settings, streamed=isinstance(rows, Batches))
    started, held_out = time.perf_counter(), None
    if isinstance(rows, Batches):
        from textclf_torch.training.streaming import Shard

        assert isinstance(settings, TextSettings)
        with Shard(ngrams_of(settings, streamed=True), rows.scratch) as shard:
            shard.read(rows.batches)
            validation, counted = rows.validation(shard.labels), time.perf_counter()
            thresholding = _thresholding(settings, shard.labels, validation)
            if thresholding.has_target and validation is None:
                raise InputError("A target precision or recall on a stream needs validation rows.")
            model = shard.fit(settings, validation, callbacks)
    else:
        thresholding = _thresholding(settings, rows.labels, validation)
        rows = rows.without_zero_weights()
        if len(rows) < 2:
            raise InputError("There is only one row to train on. A classifier needs two or more.")
        rows, counted = replace(rows, inputs=prepare(settings, rows.inputs)), time.perf_counter()
        if isinstance(settings, TextSettings) and kind_of(settings).method == "search":
            from textclf_torch.training.auto.search import Search

            model, held_out = Search(settings, rows, started).run()
        else:
            model = _fit_weights(settings, rows, validation, callbacks)
    if thresholding.needs_held_out:
        if validation is not None:
            held_out = HeldOut(
                model.probabilities(validation.inputs), validation.targets, validation.weights
            )
        elif held_out is None and isinstance(rows, Rows):
            held_out = _held_out(settings, rows)
    model.decision = thresholding.apply(model.decision, held_out)
    model.settings = checked_fields(settings)
    if isinstance(settings, TextSettings):
        model.settings["features"] = settings.features and vars(settings.features).copy()
        model.columns = dict(settings.feature_columns)
    features = counted - started + model.facts.pop("weighting_seconds", 0.0)
    model.facts["seconds"] = {"features": features, "fit": time.perf_counter() - started - features}
    return model


def _thresholding(settings: Settings, labels: LabelSet, validation: Rows | None) -> Thresholding:
    if settings.patience is not None and validation is None:
        raise InputError("`patience` needs validation rows to judge by. Give some.")
    return Thresholding(settings, labels)


def _fit_weights(
    settings: Settings,
    rows: Rows,
    validation: Rows | None = None,
    callbacks: Callbacks = NO_CALLBACKS,
) -> Model:
    started = time.perf_counter()
    featurizers, blocks = fit_features(settings, rows)
    training = MatrixRows(side_by_side(blocks), rows.targets, rows.weights)
    del blocks
    held = None if validation is None else MatrixRows.of(validation, featurizers)
    seconds = time.perf_counter() - started
    fitted = next(fit_path([settings], rows.labels, training, held, callbacks))
    return fitted.model(featurizers, rows.labels, weighting_seconds=seconds)


def _held_out(settings: Settings, rows: Rows) -> HeldOut:
    # A threshold needs the scores to a digit or two.
    rough = replace(settings, tolerance=max(settings.tolerance, 1e-3))
    splits = splits_of(rows, min(_THRESHOLD_FOLDS, len(rows)), settings.seed)

    def work(train: Rows, held: Rows) -> np.ndarray:
        return _fit_weights(rough, train).probabilities(held.inputs)

    probabilities = np.zeros((len(rows), len(rows.labels)))
    parts = out_of_fold(rows, splits, work, "tuning the thresholds", settings.verbose)
    for split, part in zip(splits, parts, strict=True):
        probabilities[split.held] = part
    return HeldOut(probabilities, rows.targets, rows.weights)
