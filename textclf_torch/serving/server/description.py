"""Describe the served model, as GET /model does."""

import json
import zlib
from typing import Any

import numpy as np

from textclf_torch.model.model import Model
from textclf_torch.settings.saved_model import ServerSettings


def describe(model: Model, settings: ServerSettings) -> dict[str, Any]:
    """`id` is a checksum, which changes with the weights, the labels or the decision rule."""
    names, block = model.labels.names, model.column_block
    if (rejected := model.settings.out_of_scope) is not None:
        rejected = names[model.labels.index(rejected, "`out_of_scope`")]
    categories = block.categorical if block else {}
    facts = {
        "labels": names,
        "label_columns": model.columns.get("label", []),
        "multilabel": model.labels.multilabel,
        "thresholds": model.thresholds,
        "min_confidence": model.decision.min_confidence,
        "out_of_scope": rejected,
        "columns": {role: model.columns.get(role, []) for role in ("numeric", "categorical")},
        "categories": {name: list(filter(None, known)) for name, known in categories.items()},
    }
    checksum = zlib.crc32(json.dumps([facts, float(model.decision.temperature)]).encode())
    for values in model.weights, model.bias:
        checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
    limits = {name: limit for name, limit in vars(settings).items() if name.startswith("max_")}
    return {"id": f"{checksum:08x}", **facts, "limits": limits}
