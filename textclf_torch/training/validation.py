"""Build the function that the trainer calls after every step to score the validation rows."""

import numpy as np
import torch

from textclf_torch.evaluation import quick_scores
from textclf_torch.features.base import Featurizer
from textclf_torch.features.device.blocks import matrix_of
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.fits import Targets, decision_for, loss_for
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.trainer import Validator
from textclf_torch.training.rows import LabelledRows


def validator(
    settings: FitSettings,
    rows: LabelledRows | None,
    featurizers: list[Featurizer],
    device: torch.device,
) -> Validator | None:
    if rows is None:
        return None
    labels, single = rows.labels, rows.targets.ndim == 1
    loss, decision = loss_for(settings, labels, device), decision_for(settings, labels)
    # A class that training never saw has no loss, and counts as wrong.
    known = rows.targets >= 0 if single else np.ones(len(rows), bool)
    gold = np.where(known, rows.targets, len(labels)) if single else rows.targets
    weights = known * rows.weights
    batch = Targets(labels, rows.targets.clip(0) if single else gold, device).batch(
        matrix_of(featurizers, rows.inputs, device), loss, weights[:, None] / (weights.sum() or 1)
    )

    @torch.no_grad()
    def validate(linear: SparseLinear) -> dict[str, float]:
        scores = linear(batch.features)
        total = (loss.values(scores, batch.targets) * batch.weights).sum()
        predicted = decision.decide(decision.probabilities(scores.cpu().numpy()))
        metrics = quick_scores(gold, predicted, len(labels) + single, rows.weights)
        return {"loss": float(total), **metrics}

    return validate
