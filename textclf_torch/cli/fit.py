"""From a plan to a fitted model: on rows in memory, or on a stream that ranks may share."""

import hashlib
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from textclf_torch.atomic import discard_drafts
from textclf_torch.cli.dataset import Dataset, Workspace
from textclf_torch.cli.folder import CHECKPOINT
from textclf_torch.cli.group import process_group
from textclf_torch.cli.plan import Plan, identity
from textclf_torch.cli.results import Trained
from textclf_torch.cli.stream import Stream
from textclf_torch.cross_validation import cross_validate
from textclf_torch.device import resolve_device
from textclf_torch.errors import InputError
from textclf_torch.estimator import TextClassifier
from textclf_torch.features import TextVectorizer
from textclf_torch.phrasing import warn
from textclf_torch.training.checkpoints import Checkpoints
from textclf_torch.training.tracking import Tracker


def fit_in_memory(
    plan: Plan, dataset: Dataset, workspace: Workspace, tracker: Tracker | None
) -> Trained:
    model, train = _estimator(plan), dataset.train
    started = time.perf_counter()
    counts = workspace.counts(model, dataset, "train")
    # auto's own features follow from the texts, so other texts may be counted another way.
    reusable = workspace.shared and model.model != "auto"
    test_counts = workspace.counts(model, dataset, "test") if reusable and dataset.test else None
    validation = None
    if held := dataset.validation:
        texts = workspace.counts(model, dataset, "validation") if reusable else held.texts
        validation = (texts, held.labels)
    counted = time.perf_counter()
    seconds, cv = {"read": dataset.seconds}, None
    if plan.cv.folds:
        cv = cross_validate(
            model,
            counts,
            train.labels,
            plan.cv.folds,
            stratified=plan.cv.stratified,
            seed=plan.data.split_seed,
            validation=validation,
        )
        seconds["cv"] = time.perf_counter() - counted
    checkpoints = _checkpoints(plan)
    checkpoints.fingerprint = _fingerprint(plan, [dataset.checksum])
    model.fit(counts, train.labels, None, validation, tracker=tracker, checkpoints=checkpoints)
    seconds |= model.seconds_ | {"features": model.seconds_["features"] + counted - started}
    labels: Any = chain.from_iterable(train.labels) if train.multilabel else train.labels
    return Trained(
        model,
        test=None if dataset.test is None else [dataset.test],
        seconds=seconds,
        train_rows=len(train),
        train_counts=Counter(labels),
        validation=validation,
        test_counts=test_counts,
        overlap=dataset.overlap,
        cv=cv,
    )


def fit_stream(plan: Plan, notes: list[str], tracker: Tracker | None) -> Trained:
    """Fit with the other ranks, if there are any. Their warnings are raised again here."""
    model, checkpoints = _estimator(plan), _checkpoints(plan)
    # fit_stream looks at the validation rows after its pass over the batches, which finds them.
    validation: tuple[list[str], list[Any]] = ([], [])
    validated = plan.data.validation is not None or bool(plan.data.validation_size)
    reading = 0.0

    with process_group(plan.settings.device, plan.process.timeout_seconds) as ranks:
        if len(set(ranks.gather(_fingerprint(plan, [])))) > 1:
            raise InputError("The ranks have different settings. Give all the same overrides.")
        stream = Stream(plan.data, plan.reading, ranks)

        def batches() -> Iterator[tuple[list[str], Any]]:
            nonlocal reading
            started = time.perf_counter()
            for batch in stream.training_batches():
                reading += time.perf_counter() - started
                if batch:
                    yield batch.texts, batch.labels
                started = time.perf_counter()
            if stream.validation:
                validation[0].extend(stream.validation.texts)
                validation[1].extend(stream.validation.labels)
            checkpoints.fingerprint = _fingerprint(plan, ranks.gather(stream.checksum))

        model.verbose = ranks.rank == 0
        model.fit_stream(
            batches(),
            validation if validated else None,
            scratch=_scratch(plan, ranks.gather(plan.folder.resolve())[0]),
            tracker=tracker,
            checkpoints=checkpoints,
        )
        for note in chain.from_iterable(ranks.gather(list(notes))):
            warn(note)
    if model.labels_.multilabel and not validated and plan.settings.threshold is None:
        warn("Every threshold is 0.5. To tune them on a stream, set data.validation_size=0.1.")
    tested = plan.data.name == "newsgroups" or plan.data.test or plan.data.test_size
    return Trained(
        model,
        test=stream.test_batches(model.labels_.multilabel) if tested else None,
        streaming=plan.data.streaming,
        seconds={"read": reading, **model.seconds_}
        | {"features": model.seconds_["features"] - reading},
        train_rows=model.n_rows_,
        train_counts=dict(zip(model.labels_.names, model.support_.tolist(), strict=True)),
        validation=validation if validated else None,
        processes=ranks.size,
    )


def _estimator(plan: Plan) -> TextClassifier:
    resolve_device(plan.settings.device)
    features = None if plan.features is None else TextVectorizer(**asdict(plan.features))
    return TextClassifier(**asdict(plan.settings), features=features)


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
    split = (plan.data.held_out_share, plan.data.validation_size, plan.data.split_seed)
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
