"""A model's answers to checked requests, as JSON."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from textclf_torch.explanations.terms import explain_prediction
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.serving.server.messages import ExplainRequest, PredictRequest


def predictions(model: Model, inputs: Inputs, request: PredictRequest) -> str:
    options = {"top_k": request.top_k, "with_probabilities": request.probabilities}
    return _json(_records(model, inputs, min_confidence=request.min_confidence, **options))


def explanations(model: Model, inputs: Inputs, request: ExplainRequest) -> str:
    def explained(row: int) -> dict[str, Any]:
        one = inputs.take(np.array([row]))
        found = explain_prediction(model, one, request.label, request.against)
        return {"explanations": found.to_dict()["explanations"]}

    records = _records(model, inputs, min_confidence=request.min_confidence)
    return _json(record | explained(row) for row, record in enumerate(records))


def _records(model: Model, inputs: Inputs, **options: Any) -> list[dict[str, Any]]:
    return model.predict(inputs, **options).records() if inputs.texts else []


def _json(records: Iterable[dict[str, Any]]) -> str:
    # A row at a time, since no other thread runs during one call of the encoder.
    return f'{{"predictions": [{", ".join(map(json.dumps, records))}]}}'
