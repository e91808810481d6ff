"""Turn a run's data into the rows that `fit` takes, and train, either in memory or as a stream."""

import hashlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from textclf_torch._core.compiling import clock
from textclf_torch._core.device import check_device
from textclf_torch._core.files import discard_drafts, expand_home
from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.labels import LabelSet
from textclf_torch.data import Corpus
from textclf_torch.data.vote_counts import SHARE_OF, shares_in
from textclf_torch.data.weak_labels import IS_WEAK
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.runs.results.run import Trained
from textclf_torch.runs.results.texts_to_label import Pool
from textclf_torch.runs.rows.dataset import (
    Dataset,
    Workspace,
    groups_and_times,
    inputs_of,
    weights_of,
)
from textclf_torch.runs.run_folder import CHECKPOINT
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
from textclf_torch.training.resuming import resume_key
from textclf_torch.training.rows import (
    Batches,
    LabelledRows,
    WeakLabels,
    labels_with,
    validation_rows,
)

_ORDERED_COLUMNS = "rating", "stars", "star_rating", "priority", "severity", "grade"


def fit_in_memory(
    config: RunConfig, folder: Path, dataset: Dataset, workspace: Workspace, tracker: Tracker | None
) -> Trained:
    """Train on a data set that is in memory, after any cross-validation that the config asks for.

    The result has the model and its test rows, ready for `write_results`.
    """
    started = clock()
    settings = config.fit
    train = dataset.train
    if train.form and train.form.level_separator:
        settings = replace(settings, level_separator=train.form.level_separator)
    held_out = dataset.validation
    check_device(settings.device)
    named: Any = dataset.descriptions or ()
    held_out_labels = held_out.labels if held_out else None
    labels = labels_with(
        train.labels,
        [*named, *_voted_classes(train, config)],
        settings.out_of_scope,
        held_out_labels,
    )
    rows = training_rows(train, config, labels)
    labels = rows.labels
    _suggest_an_order(config, labels)
    unlabelled = pool = None
    if dataset.unlabelled:
        unlabelled = featurizing.with_vectors(settings, Inputs(dataset.unlabelled.texts))
        pool = Pool(config.data.unlabelled or "", dataset.unlabelled, unlabelled, dataset.sample)
    rows = rows.with_texts(dataset.descriptions, unlabelled)

    # With shortcuts, it is the fit that decides which texts to encode.
    takes_shortcuts = featurizing.takes_encoder_shortcuts(settings, rows.without_zero_weights())
    preparing = replace(settings, encoder=None) if takes_shortcuts else settings

    def prepared(corpus: Corpus) -> Inputs:
        """Return a corpus's inputs, precomputing term counts and encoder vectors if possible."""
        raw = inputs_of(corpus, config.fit.other_columns)
        if corpus is dataset.test and settings.encoder and settings.encoder_precision == "auto":
            return raw  # The test texts are encoded after the fit has chosen the precision.
        # Held-out texts are counted here only if the jobs of a sweep can share the counts. That is
        # not possible with `model="auto"`, which has yet to choose its n-grams.
        can_share = workspace.shared and not featurizing.chooses_ngrams(settings)
        if not corpus or (corpus is not train and not can_share):
            return featurizing.with_vectors(preparing, raw)
        key = dataset, id(corpus), featurizing.preparation_key(preparing)
        n_outputs = rows.labels.n_outputs
        return workspace.once(key, lambda: featurizing.prepare(preparing, raw, n_outputs))

    rows = replace(rows, inputs=prepared(train))
    validation = None
    if held_out:
        _warn_of_new_labels(held_out, labels)
        weights = weights_of(held_out, config.data)
        groups = held_out.columns.get(config.data.group or "")
        validation = validation_rows(prepared(held_out), held_out.labels, weights, labels, groups)
        validation = replace(validation, shares=shares_in(held_out, labels.names))
    test = [(dataset.test, prepared(dataset.test).on_host())] if dataset.test else None
    counted = clock()
    seconds = {"read": dataset.seconds}
    cv = None
    if config.cv.n_folds and not dataset.too_few:
        cv = cross_validate(
            settings,
            rows,
            config.cv.n_folds,
            config.cv.stratified,
            config.data.split_seed,
            validation,
        )
        seconds["cv"] = clock() - counted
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
        pool=pool,
    )


def _suggest_an_order(config: RunConfig, labels: LabelSet) -> None:
    column = config.reading.label_columns[0].lower()
    names = {name.lower() for name in labels.names}
    looks_ordered = column in _ORDERED_COLUMNS or {"low", "high"} <= names
    if looks_ordered and len(labels) > 2 and not (labels.ordered or labels.multilabel):
        warn(
            "These labels look ordered. To count a near miss as better than a far one, list them "
            "from the lowest to the highest in `label_order`."
        )


def _warn_of_new_labels(validation: Corpus, labels: LabelSet) -> None:
    given: Any = validation.labels
    names = set(chain.from_iterable(given) if validation.multilabel else given)
    if new := names - set(labels.names):
        warn(
            "The validation rows have labels that are not in the training rows "
            f"({listing(sorted(map(shorten, new)), 5)}). Rows with those labels count as wrong."
        )


def training_rows(
    corpus: Corpus, config: RunConfig, labels: LabelSet | None = None
) -> LabelledRows:
    """Turn a corpus into `LabelledRows`, with its columns of weights, groups and times."""
    inputs = inputs_of(corpus, config.fit.other_columns)
    labels = labels or labels_with(corpus.labels, _voted_classes(corpus, config), None, None)
    if config.fit.label_order:
        labels = labels.in_order(config.fit.label_order)
    weights = weights_of(corpus, config.data)
    rows = LabelledRows.of(
        inputs, corpus.labels, weights, labels, **groups_and_times(corpus, config.data)
    )
    rows = replace(rows, shares=shares_in(corpus, labels.names))
    if IS_WEAK in corpus.columns:
        votes = {name: corpus.columns[name] for name in config.fit.weak_sources}
        rows = replace(rows, weak=WeakLabels.of(votes, corpus.columns[IS_WEAK], labels.names))
    return replace(rows, hard=np.array(corpus.hard)) if any(corpus.hard) else rows


def _voted_classes(corpus: Corpus, config: RunConfig) -> list[str]:
    """Return the classes that have votes. Some of them may never be a row's commonest vote."""
    shared = [key.removeprefix(SHARE_OF) for key in corpus.columns if key.startswith(SHARE_OF)]
    cells = (corpus.columns.get(name, ()) for name in config.fit.weak_sources)
    return [*shared, *filter(None, set(chain.from_iterable(cells)))]


def fit_stream(
    config: RunConfig, folder: Path, notes: list[str], tracker: Tracker | None
) -> Trained:
    """Train on files that are read in batches, together with any other processes under torchrun.

    `notes` has the warnings that this process has collected. After training, each process repeats
    the warnings of all the others, so that rank 0 can report them.
    """
    checkpoints = _checkpoints(config, folder)
    read_seconds = 0.0
    with process_group(config.fit.device, config.recovery.timeout_seconds) as ranks:
        if len(set(ranks.gather(_fingerprint(config, [])))) > 1:
            raise InputError(
                "The processes of this distributed run have different settings. Start all of them "
                "with the same arguments."
            )
        stream = Stream(config.data, config.reading, ranks, slice_columns(config.scoring.slices))

        def batches() -> Iterator[tuple[list[str], Any]]:
            nonlocal read_seconds
            started = clock()
            for batch in stream.training_batches():
                read_seconds += clock() - started
                if batch.form and batch.form.level_separator:
                    raise InputError(
                        "The columns in `label` are levels, which need all rows in memory, in one "
                        "process. To join them into plain classes, set `multilabel=False`."
                    )
                if batch:
                    yield batch.texts, batch.labels
                started = clock()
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
    held_out = stream.validation
    seconds = model.details.seconds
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
    seconds = config.recovery.checkpoint_seconds
    resume = config.recovery.resume
    if resume is not None:
        discard_drafts(folder)
    return Checkpoints(
        path=None if seconds is None else folder / CHECKPOINT,
        seconds=seconds or 0.0,
        resume=None if resume is None else expand_home(resume) / CHECKPOINT,
    )


def _fingerprint(config: RunConfig, checksums: list[int]) -> str:
    """Hash what a resumed run must not change: the settings, the split and the data."""
    data = config.data
    split = (data.held_out_share, data.validation_size, data.split_seed, *data.row_columns.items())
    return hashlib.sha256(ascii((resume_key(config), split, checksums)).encode()).hexdigest()


def _scratch_folder(config: RunConfig, run_folder: Path) -> Path | None:
    """Return the folder for a stream's term counts, or None if they stay in memory."""
    if not config.data.streaming:
        return None
    if config.data.scratch is None:
        # Rank 0's folder may not exist on another machine.
        return run_folder if run_folder.is_dir() else Path(tempfile.gettempdir())
    scratch = expand_home(config.data.scratch)
    scratch.mkdir(parents=True, exist_ok=True)
    return scratch
