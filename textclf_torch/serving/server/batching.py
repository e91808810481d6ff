"""Gather the requests that wait for the worker into one batch, which an encoder reads faster."""

from collections import deque
from concurrent.futures import Executor, Future
from typing import NamedTuple

from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.serving.server import answers
from textclf_torch.serving.server.messages import PredictRequest

# A larger batch is no faster for each text, and its first request would wait for all the others.
MAX_BATCH_CHARACTERS = 8192


class _Job(NamedTuple):
    inputs: Inputs
    request: PredictRequest
    n_characters: int
    response: Future[str]


class Batcher:
    """Answer requests to /predict on `worker`, which must have one thread.

    Nothing waits for a batch to fill: a batch is whatever arrived while the worker was busy, up to
    `max_texts` texts. A request too large to share a batch is answered alone.
    """

    def __init__(self, model: Model, worker: Executor, max_texts: int) -> None:
        self._model, self._worker, self._max_texts = model, worker, max_texts
        self._waiting: deque[_Job] = deque()

    def submit(self, inputs: Inputs, request: PredictRequest) -> Future[str]:
        job = _Job(inputs, request, sum(map(len, inputs.texts)), Future())
        self._waiting.append(job)
        # Each request books a turn, which finds nothing to do if an earlier turn took the request.
        self._worker.submit(lambda: self._answer(self._next_batch()))
        return job.response

    def _next_batch(self) -> list[_Job]:
        batch: list[_Job] = []
        n_texts = n_characters = 0
        while self._waiting:
            n_texts += len(self._waiting[0].inputs)
            n_characters += self._waiting[0].n_characters
            if batch and (n_texts > self._max_texts or n_characters > MAX_BATCH_CHARACTERS):
                break
            if (job := self._waiting.popleft()).response.set_running_or_notify_cancel():
                batch.append(job)
        return batch

    def _answer(self, batch: list[_Job]) -> None:
        if not batch:
            return
        try:
            requests = [(job.inputs, job.request) for job in batch]
            responses = answers.joint_predictions(self._model, requests)
        except Exception as error:
            if len(batch) == 1:
                batch[0].response.set_exception(error)
            else:
                # Only the request at fault may fail, and its message must count its own rows.
                for job in batch:
                    self._answer([job])
        else:
            for job, response in zip(batch, responses, strict=True):
                job.response.set_result(response)
