"""Calibration: a temperature and a bias for each output, fitted by log loss on held-out scores."""

from dataclasses import replace

import numpy as np
import torch

from textclf_torch.model.model import Model
from textclf_torch.training.auto.blend import BlendProblem
from textclf_torch.training.rows import LabelledRows


def calibrate(
    model: Model, scores: np.ndarray, rows: LabelledRows, class_seen: np.ndarray | None
) -> np.ndarray:
    """Change the model's bias and decision, and return the rows' scores under the new bias.

    `scores` is (rows, outputs), from models that never saw these rows. A blend with one member
    amounts to Platt scaling for two classes, and to temperature scaling with biases for more.
    """
    link = "softmax" if model.decision.link == "ovr" else model.decision.link
    gold = rows.labels.by_output(rows.targets)
    weights = rows.weights / rows.weights.mean()
    if rows.targets.ndim == 1:
        # A row says nothing of calibration if the model that scored it never saw its class.
        weights = weights * (rows.targets >= 0 if class_seen is None else class_seen)
    member = torch.from_numpy(scores[None].astype(np.float32))
    problem = BlendProblem(member, gold, np.zeros(len(rows)), softmax=link == "softmax")
    (slope,), offsets = problem.solve(weights[:, None])
    shift = (offsets / slope).astype(np.float32)
    model.bias = model.bias + shift
    model.decision = replace(model.decision, link=link, temperature=float(1 / slope))
    if model.layer is not None:
        model.layer.bias.detach().copy_(torch.from_numpy(model.bias))
    return scores + shift
