"""Compute the JSON response to a request that has passed its checks."""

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
        one_row = inputs.take(np.array([row]))
        result = explain_prediction(model, one_row, request.label, request.against)
        return {"explanations": result.to_dict()["explanations"]}

    records = _records(model, inputs, min_confidence=request.min_confidence)
    return _json(record | explained(row) for row, record in enumerate(records))


def _records(model: Model, inputs: Inputs, **options: Any) -> list[dict[str, Any]]:
    return model.predict(inputs, **options).records() if inputs.texts else []


def _json(records: Iterable[dict[str, Any]]) -> str:
    # Encode one row at a time, because json.dumps holds the GIL for the whole of each call.
    return f'{{"predictions": [{", ".join(map(json.dumps, records))}]}}'
