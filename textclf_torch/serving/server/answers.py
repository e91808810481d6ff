"""Compute the JSON response to a request that has passed its checks."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from textclf_torch.explanations.terms import explain_prediction
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.serving.server.messages import ExplainRequest, PredictRequest


def predictions(model: Model, inputs: Inputs, request: PredictRequest) -> str:
    options = {"top_k": request.top_k, "with_probabilities": request.probabilities}
    return _json(_records(model, inputs, min_confidence=request.min_confidence, **options))


def joint_predictions(model: Model, requests: list[tuple[Inputs, PredictRequest]]) -> list[str]:
    """Return `predictions` for each request, from one call of the model."""
    texts = [text for inputs, _ in requests for text in inputs.texts]
    columns = {
        name: [cell for inputs, _ in requests for cell in inputs.columns[name]]
        for name in model.other_columns
    }
    joint, responses, start = model.predict(Inputs(texts, columns=columns)), [], 0
    for inputs, request in requests:
        rows, start = slice(start, start + len(inputs)), start + len(inputs)
        own = request.min_confidence
        part = replace(
            joint,
            probabilities=joint.probabilities[rows],
            decided=joint.decided[rows],
            has_known_feature=joint.has_known_feature[rows],
            min_confidence=joint.min_confidence if own is None else own,
            top_k=request.top_k,
            with_probabilities=request.probabilities,
        )
        responses.append(_json(part.records()))
    return responses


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
