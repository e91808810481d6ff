"""Pass a plan's rows to `fit`, either from memory or as a stream that is divided among ranks."""

import hashlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from textclf_torch._core.atomic import discard_drafts
from textclf_torch._core.cache_folder import expand_home
from textclf_torch._core.device import check_device
from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.labels import LabelSet
from textclf_torch.data import Corpus
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.runs.results.trained import Trained
from textclf_torch.runs.rows.dataset import Dataset, Workspace
from textclf_torch.runs.rows.row_columns import groups_and_times, weights_of
from textclf_torch.runs.run_folder import CHECKPOINT
from textclf_torch.runs.training.configuring import resume_key
from textclf_torch.runs.training.process_group import process_group
from textclf_torch.runs.training.stream import Stream
from textclf_torch.settings.command_settings import slice_columns
from textclf_torch.settings.run_config import RunConfig
from textclf_torch.solvers.checkpoints import Checkpoints
from textclf_torch.solvers.tracking import Tracker
from textclf_torch.solvers.trainer import Callbacks
from textclf_torch.training import featurizing
from textclf_torch.training.cross_validation import cross_validate
from textclf_torch.training.fit import fit
from textclf_torch.training.rows import Batches, LabelledRows, labels_with, validation_rows


def fit_in_memory(
    config: RunConfig, folder: Path, dataset: Dataset, workspace: Workspace, tracker: Tracker | None
) -> Trained:
    settings, train, started = config.fit, dataset.train, time.perf_counter()
    check_device(settings.device)
    held_out, named = dataset.validation, dataset.descriptions or ()
    labels = labels_with(train.labels, named, settings.out_of_scope, held_out and held_out.labels)
    rows, unlabelled = training_rows(train, config, labels), None
    if dataset.unlabelled:
        unlabelled = featurizing.with_vectors(settings, Inputs(dataset.unlabelled.texts))
    rows = rows.with_texts(dataset.descriptions, unlabelled)

    def prepared(corpus: Corpus) -> Inputs:
        raw = _inputs(corpus, config)
        if corpus is dataset.test and settings.encoder and settings.encoder_precision == "auto":
            return raw  # The test texts are encoded after the fit has chosen the precision.
        # A search picks n-grams to suit the training texts, so other texts cannot be counted yet.
        if not corpus or (
            corpus is not train and (featurizing.chooses_ngrams(settings) or not workspace.shared)
        ):
            return featurizing.with_vectors(settings, raw)
        key = dataset, id(corpus), featurizing.preparation_key(settings)
        n_outputs = rows.labels.n_outputs
        return workspace.once(key, lambda: featurizing.prepare(settings, raw, n_outputs))

    rows, validation = replace(rows, inputs=prepared(train)), None
    if held_out:
        _warn_of_new_labels(held_out, labels)
        weights = weights_of(held_out, config.data)
        groups = held_out.columns.get(config.data.group or "")
        validation = validation_rows(prepared(held_out), held_out.labels, weights, labels, groups)
    test = [(dataset.test, prepared(dataset.test).on_host())] if dataset.test else None
    counted, seconds, cv = time.perf_counter(), {"read": dataset.seconds}, None
    if config.cv.n_folds and not dataset.too_few:
        folds = config.cv.n_folds, config.cv.stratified, config.data.split_seed
        cv = cross_validate(settings, rows, *folds, validation)
        seconds["cv"] = time.perf_counter() - counted
    checkpoints = _checkpoints(config, folder)
    checkpoints.fingerprint = _fingerprint(config, [dataset.checksum])
    model = fit(settings, rows, validation, Callbacks(tracker, checkpoints), config.columns)
    featurizing.choose_encoder_precision(model, rows)
    seconds |= model.details.seconds
    seconds["features"] += counted - started
    return Trained(
        model,
        test,
        seconds,
        train_rows=len(train),
        train_counts=dict(zip(labels.names, rows.support.tolist(), strict=True)),
        validation=(held_out, validation.inputs.on_host()) if held_out and validation else None,
        copied=dataset.copied,
        left_out=dataset.left_out,
        too_few=dataset.too_few,
        cv=cv,
        unlabelled=unlabelled,
        unlabelled_lines=dataset.unlabelled.lines if dataset.unlabelled else (),
        sample=dataset.sample,
    )


def _warn_of_new_labels(validation: Corpus, labels: LabelSet) -> None:
    given: Any = validation.labels
    if new := set(chain.from_iterable(given) if validation.multilabel else given) - {*labels.names}:
        warn(
            "The validation rows have labels that are not in the training rows "
            f"({listing(sorted(map(shorten, new)), 5)}). They count as wrong."
        )


def _inputs(corpus: Corpus, config: RunConfig) -> Inputs:
    """Return the texts and the feature columns, without the columns that only guide a split."""
    columns = {name: corpus.columns[name] for name in config.fit.other_columns}
    return Inputs(corpus.texts, columns=columns)


def training_rows(
    corpus: Corpus, config: RunConfig, labels: LabelSet | None = None
) -> LabelledRows:
    inputs, weights = _inputs(corpus, config), weights_of(corpus, config.data)
    rows = LabelledRows.of(
        inputs, corpus.labels, weights, labels, **groups_and_times(corpus, config.data)
    )
    return replace(rows, hard=np.array(corpus.hard)) if any(corpus.hard) else rows


def fit_stream(
    config: RunConfig, folder: Path, notes: list[str], tracker: Tracker | None
) -> Trained:
    """Fit on a stream, together with any other ranks. Every rank's warnings are repeated here."""
    checkpoints, read_seconds = _checkpoints(config, folder), 0.0
    with process_group(config.fit.device, config.recovery.timeout_seconds) as ranks:
        if len(set(ranks.gather(_fingerprint(config, [])))) > 1:
            raise InputError("The ranks have different settings. Give all ranks the same ones.")
        stream = Stream(config.data, config.reading, ranks, slice_columns(config.scoring.slices))

        def batches() -> Iterator[tuple[list[str], Any]]:
            nonlocal read_seconds
            started = time.perf_counter()
            for batch in stream.training_batches():
                read_seconds += time.perf_counter() - started
                if batch:
                    yield batch.texts, batch.labels
                started = time.perf_counter()
            checkpoints.fingerprint = _fingerprint(config, ranks.gather(stream.checksum))

        def validation(labels: LabelSet) -> LabelledRows | None:
            if not (held_out := stream.validation):
                return None
            return validation_rows(Inputs(held_out.texts), held_out.labels, None, labels)

        scratch = _scratch_folder(config, ranks.gather(folder.resolve())[0])
        settings = replace(config.fit, verbose=config.fit.verbose and ranks.rank == 0)
        rows = Batches(batches(), scratch, validation, lambda: stream.spellings)
        model = fit(settings, rows, None, Callbacks(tracker, checkpoints), config.columns)
        for note in chain.from_iterable(ranks.gather(list(notes))):
            warn(note)
    held_out, seconds = stream.validation, model.details.seconds
    multilabel = model.labels.multilabel
    test = ((part, Inputs(part.texts)) for part in stream.test_batches(multilabel))
    return Trained(
        model,
        test if config.data.newsgroups or config.data.test or config.data.test_size else None,
        {"read": read_seconds, **seconds, "features": seconds["features"] - read_seconds},
        train_rows=model.details.n_rows,
        train_counts=dict(zip(model.labels.names, model.details.label_rows, strict=True)),
        validation=(held_out, Inputs(held_out.texts)) if held_out else None,
        processes=ranks.size,
    )


def _checkpoints(config: RunConfig, folder: Path) -> Checkpoints:
    seconds, resume = config.recovery.checkpoint_seconds, config.recovery.resume
    if resume is not None:
        discard_drafts(folder)
    return Checkpoints(
        None if seconds is None else folder / CHECKPOINT,
        seconds or 0.0,
        None if resume is None else expand_home(resume) / CHECKPOINT,
    )


def _fingerprint(config: RunConfig, checksums: list[int]) -> str:
    data = config.data
    split = (data.held_out_share, data.validation_size, data.split_seed, *data.row_columns.items())
    return hashlib.sha256(ascii((resume_key(config), split, checksums)).encode()).hexdigest()


def _scratch_folder(config: RunConfig, run_folder: Path) -> Path | None:
    if not config.data.streaming:
        return None
    if config.data.scratch is None:
        # Rank 0's folder may not exist on another machine.
        return run_folder if run_folder.is_dir() else Path(tempfile.gettempdir())
    scratch = expand_home(config.data.scratch)
    scratch.mkdir(parents=True, exist_ok=True)
    return scratch
