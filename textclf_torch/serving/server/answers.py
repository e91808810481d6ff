"""Compute the JSON response to a request that has passed its checks."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from textclf_torch.explanations.breakdown import break_down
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
    options = {
        "min_confidence": request.min_confidence,
        "with_probabilities": request.probabilities,
    }
    return _json(
        record | {"explanations": _explained(model, inputs.take(np.array([row])), request)}
        for row, record in enumerate(_records(model, inputs, **options))
    )


def _explained(model: Model, row: Inputs, request: ExplainRequest) -> list[dict[str, Any]]:
    against = request.against
    if request.breakdown and against is None and model.decision.link in ("softmax", "ovr"):
        against = _closest_rival(model, row, request.label)
    result = explain_prediction(model, row, request.label, against)
    entries: list[dict[str, Any]] = result.to_dict()["explanations"]
    for entry, one in zip(entries, result.explanations, strict=True) if request.breakdown else ():
        entry |= {"against": against} | break_down(model, row, one, against).to_dict()
    return entries


def _closest_rival(model: Model, row: Inputs, label: str | None) -> str:
    """Return the likeliest class other than `label`, or than the predicted one."""
    prediction = model.predict(row)
    own = prediction.decided[0] if label is None else model.labels.index(label, "`label`")
    first, second = prediction.ranked(2)[0][0]
    return model.labels.names[second if first == own else first]


def _records(model: Model, inputs: Inputs, **options: Any) -> list[dict[str, Any]]:
    return model.predict(inputs, **options).records() if inputs.texts else []


def _json(records: Iterable[dict[str, Any]]) -> str:
    # Encode one row at a time, because json.dumps holds the GIL for the whole of each call.
    return f'{{"predictions": [{", ".join(map(json.dumps, records))}]}}'
