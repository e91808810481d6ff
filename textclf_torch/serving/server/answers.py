"""Compute the server's JSON responses, for requests that have already passed their checks."""

import json
import zlib
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.explanations.breakdown import break_down
from textclf_torch.explanations.terms import explain_prediction
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.serving.server.messages import ExplainRequest, PredictRequest
from textclf_torch.settings.saved_model import ServerSettings

# The most characters in a batch of requests. A larger batch is no faster for each text, and it
# would keep its first request waiting for longer.
MAX_BATCH_CHARACTERS = 8192


def describe(model: Model, settings: ServerSettings) -> dict[str, Any]:
    """Return the response to GET /model: the labels, thresholds, input columns and request limits.

    Its "id" is a checksum that changes with the weights, the labels or the decision rule. The demo
    page at / uses it to notice that the server was restarted with another model.
    """
    names = model.labels.names
    out_of_scope = model.settings.out_of_scope
    if out_of_scope is not None:
        out_of_scope = names[model.labels.index(out_of_scope, "`out_of_scope`")]
    categories = model.column_block.categorical if model.column_block else {}
    facts: dict[str, Any] = {
        "labels": names,
        "label_columns": model.columns.get("label", []),
        "multilabel": model.labels.multilabel,
        "thresholds": model.thresholds,
        "min_confidence": model.decision.min_confidence,
        "out_of_scope": out_of_scope,
        "columns": {role: model.columns.get(role, []) for role in ("numeric", "categorical")},
        "categories": {name: list(filter(None, known)) for name, known in categories.items()},
    }
    if model.pair_block:
        facts["text_pair"] = model.pair_block.column
    checksum = zlib.crc32(json.dumps([facts, float(model.decision.temperature)]).encode())
    for values in model.weights, model.bias:
        checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
    limits = {name: limit for name, limit in vars(settings).items() if name.startswith("max_")}
    return {"id": f"{checksum:08x}", **facts, "limits": limits}


def predictions(model: Model, inputs: Inputs, request: PredictRequest) -> str:
    """Return the JSON response to a request to /predict."""
    if not inputs.texts:
        return _json([])
    predicted = model.predict(
        inputs,
        min_confidence=request.min_confidence,
        top_k=request.top_k,
        with_probabilities=request.probabilities,
    )
    return _json(predicted.records())


def joint_predictions(model: Model, requests: list[tuple[Inputs, PredictRequest]]) -> list[str]:
    """Return the JSON responses to several requests to /predict, running the model only once."""
    texts = [text for inputs, _ in requests for text in inputs.texts]
    columns = {
        name: [cell for inputs, _ in requests for cell in inputs.columns[name]]
        for name in model.other_columns
    }
    joint = model.predict(Inputs(texts, columns=columns))
    responses = []
    start = 0
    for inputs, request in requests:
        part = joint.take(slice(start, start + len(inputs)))
        part = replace(part, top_k=request.top_k, with_probabilities=request.probabilities)
        if request.min_confidence is not None:
            part.min_confidence = request.min_confidence
            part.parents = model.parents(request.min_confidence)
        responses.append(_json(part.records()))
        start += len(inputs)
    return responses


def explanations(model: Model, inputs: Inputs, request: ExplainRequest) -> str:
    """Return the JSON response to a request to /explain."""
    if not inputs.texts:
        return _json([])
    predicted = model.predict(
        inputs, min_confidence=request.min_confidence, with_probabilities=request.probabilities
    )
    return _json(
        record | {"explanations": _explain_row(model, inputs.take(np.array([row])), request)}
        for row, record in enumerate(predicted.records())
    )


def _explain_row(model: Model, row: Inputs, request: ExplainRequest) -> list[dict[str, Any]]:
    """Return the "explanations" field of one row's response, as `LabelExplanation` describes."""
    against = request.against
    if request.breakdown and against is None and model.decision.link in ("softmax", "ovr"):
        against = _closest_rival(model, row, request.label)
    result = explain_prediction(model, row, request.label, against)
    entries: list[dict[str, Any]] = result.to_dict()["explanations"]
    if request.breakdown:
        for entry, explanation in zip(entries, result.explanations, strict=True):
            entry["against"] = against
            entry.update(break_down(model, row, explanation, against).to_dict())
    return entries


def _closest_rival(model: Model, row: Inputs, label: str | None) -> str:
    """Return the row's likeliest class apart from `label`, which by default is its prediction."""
    prediction = model.predict(row)
    explained = prediction.decided[0] if label is None else model.labels.index(label, "`label`")
    positions, _ = prediction.ranked(2)
    first, second = positions[0]
    return model.labels.names[second if first == explained else first]


def _json(records: Iterable[dict[str, Any]]) -> str:
    # Encode one row at a time, because json.dumps holds the GIL for the whole of each call.
    return f'{{"predictions": [{", ".join(map(json.dumps, records))}]}}'


# Batching the requests for a model with an encoder


class _Job(NamedTuple):
    """A request that is waiting for a batch, and the future that will hold its response."""

    inputs: Inputs
    request: PredictRequest
    n_characters: int
    response: Future[str]


class Batcher:
    """Combines concurrent requests to /predict into batches, which an encoder runs faster.

    The batches run on `worker`, which must have exactly one thread. No request waits for a batch to
    fill: a batch is whatever arrived while the worker was busy, up to `max_texts` texts and
    `MAX_BATCH_CHARACTERS` characters. A request that exceeds those limits is answered alone.
    """

    def __init__(self, model: Model, worker: Executor, max_texts: int) -> None:
        self._model = model
        self._worker = worker
        self._max_texts = max_texts
        self._waiting: deque[_Job] = deque()

    def submit(self, inputs: Inputs, request: PredictRequest) -> Future[str]:
        """Queue a request, and return a future for its JSON response."""
        job = _Job(inputs, request, sum(map(len, inputs.texts)), Future())
        self._waiting.append(job)
        # Each request schedules one task on the worker. That task has nothing to do if an earlier
        # task has already answered this request as part of its batch.
        self._worker.submit(lambda: self._answer(self._next_batch()))
        return job.response

    def _next_batch(self) -> list[_Job]:
        """Take as many waiting requests as fit in one batch, skipping any that were cancelled."""
        batch: list[_Job] = []
        n_texts = n_characters = 0
        while self._waiting:
            n_texts += len(self._waiting[0].inputs)
            n_characters += self._waiting[0].n_characters
            if batch and (n_texts > self._max_texts or n_characters > MAX_BATCH_CHARACTERS):
                break
            job = self._waiting.popleft()
            if job.response.set_running_or_notify_cancel():
                batch.append(job)
        return batch

    def _answer(self, batch: list[_Job]) -> None:
        """Predict for a batch, and give each request's future its response or its error."""
        if not batch:
            return
        try:
            requests = [(job.inputs, job.request) for job in batch]
            responses = joint_predictions(self._model, requests)
        except Exception as error:
            if len(batch) == 1:
                batch[0].response.set_exception(error)
            else:
                # Retry each request alone. Then only the faulty one fails, and the row number in
                # its error message refers to that request and not to the batch.
                for job in batch:
                    self._answer([job])
        else:
            for job, response in zip(batch, responses, strict=True):
                job.response.set_result(response)
