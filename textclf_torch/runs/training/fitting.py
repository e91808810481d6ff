"""Hand a plan's rows to `fit`: from memory, or as a stream that ranks may share."""

import hashlib
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from textclf_torch._core.atomic import discard_drafts
from textclf_torch._core.device import resolve_device
from textclf_torch._core.formatting import warn
from textclf_torch._core.labels import LabelSet
from textclf_torch.data import Corpus
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.runs.folder import CHECKPOINT
from textclf_torch.runs.results.run import Trained
from textclf_torch.runs.rows.dataset import Dataset, Workspace
from textclf_torch.runs.rows.row_columns import structure, weights_of
from textclf_torch.runs.training.plan import Plan, identity
from textclf_torch.runs.training.process_group import process_group
from textclf_torch.runs.training.stream import Stream
from textclf_torch.solvers.checkpoints import Checkpoints
from textclf_torch.solvers.tracking import Tracker
from textclf_torch.solvers.trainer import Callbacks
from textclf_torch.training.cross_validation import cross_validate
from textclf_torch.training.featurizing import (
    chooses_ngrams,
    preparation_key,
    prepare,
    settle_precision,
    with_vectors,
)
from textclf_torch.training.fit import fit
from textclf_torch.training.rows import Batches, LabelledRows, validation_rows


def fit_in_memory(
    plan: Plan, dataset: Dataset, workspace: Workspace, tracker: Tracker | None
) -> Trained:
    settings, train, started = plan.settings, dataset.train, time.perf_counter()
    resolve_device(settings.device)
    rows = training_rows(train, plan)

    def inputs(corpus: Corpus) -> Inputs:
        plain = _inputs(corpus, plan)
        if corpus is dataset.test and settings.encoder and settings.encoder_precision == "auto":
            return plain  # The fit decides the precision that these are encoded in.
        # A search's own features follow from the texts, so other texts may be counted another way.
        if corpus is not train and (chooses_ngrams(settings) or not workspace.shared):
            return with_vectors(settings, plain)
        key = dataset, id(corpus), preparation_key(settings)
        return workspace.once(key, lambda: prepare(settings, plain, rows.labels.n_outputs))

    rows, validation = replace(rows, inputs=inputs(train)), None
    if held := dataset.validation:
        weights = weights_of(held, plan.data)
        validation = validation_rows(inputs(held), held.labels, weights, rows.labels)
    test = [(dataset.test, inputs(dataset.test))] if dataset.test else None
    counted, seconds, cv = time.perf_counter(), {"read": dataset.seconds}, None
    if plan.cv.n_folds and not dataset.too_few:
        cv = cross_validate(
            settings, rows, plan.cv.n_folds, plan.cv.stratified, plan.data.split_seed, validation
        )
        seconds["cv"] = time.perf_counter() - counted
    checkpoints = _checkpoints(plan)
    checkpoints.fingerprint = _fingerprint(plan, [dataset.checksum])
    model = fit(settings, rows, validation, Callbacks(tracker, checkpoints), plan.columns)
    settle_precision(model, rows.inputs)
    seconds |= model.details.seconds
    seconds["features"] += counted - started
    labels: Any = chain.from_iterable(train.labels) if train.multilabel else train.labels
    return Trained(
        model,
        test,
        seconds,
        train_rows=len(train),
        train_counts=Counter(labels),
        validation=(held, validation.inputs) if held and validation else None,
        copied=dataset.copied,
        left_out=dataset.left_out,
        too_few=dataset.too_few,
        cv=cv,
    )


def _inputs(corpus: Corpus, plan: Plan) -> Inputs:
    """Return the texts with the columns that are features, and not those of groups or times."""
    columns = {name: corpus.columns[name] for name in plan.settings.other_columns}
    return Inputs(corpus.texts, columns=columns)


def training_rows(corpus: Corpus, plan: Plan) -> LabelledRows:
    inputs = _inputs(corpus, plan)
    return LabelledRows.of(
        inputs, corpus.labels, weights_of(corpus, plan.data), **structure(corpus, plan.data)
    )


def fit_stream(plan: Plan, notes: list[str], tracker: Tracker | None) -> Trained:
    """Fit with the other ranks, if there are any. Their warnings are raised again here."""
    checkpoints, reading = _checkpoints(plan), 0.0
    resolve_device(plan.settings.device)
    with process_group(plan.settings.device, plan.process.timeout_seconds) as ranks:
        if len(set(ranks.gather(_fingerprint(plan, [])))) > 1:
            raise InputError("The ranks have different settings. Give all the same ones.")
        stream = Stream(plan.data, plan.reading, ranks)

        def batches() -> Iterator[tuple[list[str], Any]]:
            nonlocal reading
            started = time.perf_counter()
            for batch in stream.training_batches():
                reading += time.perf_counter() - started
                if batch:
                    yield batch.texts, batch.labels
                started = time.perf_counter()
            checkpoints.fingerprint = _fingerprint(plan, ranks.gather(stream.checksum))

        def validation(labels: LabelSet) -> LabelledRows | None:
            held = stream.validation
            return validation_rows(Inputs(held.texts), held.labels, None, labels) if held else None

        rows = Batches(
            batches(), _scratch(plan, ranks.gather(plan.folder.resolve())[0]), validation
        )
        settings = replace(plan.settings, verbose=plan.settings.verbose and ranks.rank == 0)
        model = fit(settings, rows, None, Callbacks(tracker, checkpoints), plan.columns)
        for note in chain.from_iterable(ranks.gather(list(notes))):
            warn(note)
    held, multilabel, seconds = stream.validation, model.labels.multilabel, model.details.seconds
    if multilabel and not held and settings.threshold is None:
        warn("Every threshold is 0.5. To tune them on a stream, set `validation_size=0.1`.")
    tested = plan.data.newsgroups or plan.data.test or plan.data.test_size
    return Trained(
        model,
        ((part, Inputs(part.texts)) for part in stream.test_batches(multilabel))
        if tested
        else None,
        {"read": reading, **seconds, "features": seconds["features"] - reading},
        train_rows=model.details.n_rows,
        train_counts=dict(zip(model.labels.names, model.details.label_rows, strict=True)),
        validation=(held, Inputs(held.texts)) if held else None,
        processes=ranks.size,
    )


def _checkpoints(plan: Plan) -> Checkpoints:
    seconds, resume = plan.process.checkpoint_seconds, plan.process.resume
    if resume is not None:
        discard_drafts(plan.folder)
    return Checkpoints(
        None if seconds is None else plan.folder / CHECKPOINT,
        seconds or 0.0,
        None if resume is None else Path(resume).expanduser() / CHECKPOINT,
    )


def _fingerprint(plan: Plan, checksums: list[int]) -> str:
    data = plan.data
    split = (data.held_out_share, data.validation_size, data.split_seed, *data.row_columns.items())
    return hashlib.sha256(ascii((identity(plan), split, checksums)).encode()).hexdigest()


def _scratch(plan: Plan, run_folder: Path) -> Path | None:
    if not plan.data.streaming:
        return None
    if plan.data.scratch is None:
        # Another machine need not see rank 0's folder.
        return run_folder if run_folder.is_dir() else Path(tempfile.gettempdir())
    scratch = Path(plan.data.scratch).expanduser()
    scratch.mkdir(parents=True, exist_ok=True)
    return scratch
