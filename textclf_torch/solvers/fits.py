"""Defines the inputs and results of `solve`, and builds a fit's objective from its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from textclf_torch._core.labels import LabelSet
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.errors import InputError
from textclf_torch.features.base import Featurizer
from textclf_torch.model.decision import Decision
from textclf_torch.model.model import FitDetails, FitResult, Model
from textclf_torch.settings.fit import FitSettings
from textclf_torch.settings.models import kind_of
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.naive_bayes import count_by_label, log_count_ratios
from textclf_torch.solvers.objective.batches import Batch, MemorySource
from textclf_torch.solvers.objective.custom_loss import CustomLoss
from textclf_torch.solvers.objective.losses import LOSSES, CrossEntropy, Loss
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.objective.penalty import Penalty
from textclf_torch.solvers.objective.weights import ClassWeights, label_support, resampling_counts

# An SVM's scores are margins, not log-odds. This temperature gives rough probabilities.
_MARGIN_TEMPERATURE = 0.25


@dataclass(frozen=True, eq=False)
class Fit:
    """One model to fit. `settings` give its loss, penalty, class weights, scales and solver.

    `columns` are the ascending ranges of columns to use; None means all. With `ranking_only`, the
    fit may stop once the ranking of the labels has settled, and only its held-out scores are kept.
    """

    settings: FitSettings
    row_weights: np.ndarray
    columns: tuple[range, ...] | None = None
    ranking_only: bool = False


@dataclass(frozen=True, eq=False)
class Targets:
    """The rows' labels, encoded by `labels`. Each tensor form is copied to the device only once."""

    labels: LabelSet
    values: np.ndarray
    device: torch.device

    @cached_property
    def indices(self) -> Tensor:
        return torch.from_numpy(self.values).to(self.device)

    @cached_property
    def indicators(self) -> Tensor:
        """A (rows, outputs) matrix that is 1 where the row has the output's label, and else 0."""
        return torch.from_numpy(self.labels.by_output(self.values)).to(self.device).float()

    def batch(self, features: BlockMatrix, loss: Loss, weights: np.ndarray) -> Batch:
        """Return all rows as one batch. `weights` are the s_i / S of the objective."""
        on_device = torch.from_numpy(weights.astype(np.float32)).to(self.device)
        return Batch(features, self.indices if loss.takes_indices else self.indicators, on_device)


class Solution(NamedTuple):
    """A fitted layer, whose inputs are the fit's `columns`, and the scores of any held-out rows."""

    linear: SparseLinear
    result: FitResult
    scores: Tensor | None = None

    def model(
        self, settings: FitSettings, featurizers: list[Featurizer], labels: LabelSet
    ) -> Model:
        weights, bias = self.linear.table.cpu().numpy(), self.linear.bias.detach().cpu().numpy()
        layer = None if self.linear.bias.is_cpu else self.linear
        details = FitDetails(str(self.linear.bias.device))
        decision = decision_for(settings, labels)
        return Model(
            featurizers, weights, bias, labels, decision, self.result, details=details, layer=layer
        )


def decision_for(settings: FitSettings, labels: LabelSet) -> Decision:
    """Return how a model's scores become probabilities, before anything is tuned."""
    kind = kind_of(settings)
    temperature = _MARGIN_TEMPERATURE if kind.margins else 1.0
    if labels.multilabel or labels.binary:
        return Decision("binary" if labels.binary else "multilabel", temperature)
    return Decision("softmax" if kind.softmax or kind.margins else "ovr", temperature)


def is_one_vs_rest(settings: FitSettings, labels: LabelSet) -> bool:
    """Whether there are several outputs, each with a loss of its own."""
    return not labels.binary and (labels.multilabel or not kind_of(settings).softmax)


def loss_for(settings: FitSettings, labels: LabelSet, device: torch.device) -> Loss:
    name, one_vs_rest = kind_of(settings).loss, is_one_vs_rest(settings, labels)
    built_in: Loss = LOSSES.get(name, name) if one_vs_rest or labels.binary else CrossEntropy()
    if settings.loss == "auto":
        return built_in
    loss = CustomLoss(settings.loss, built_in, labels.n_outputs, labels.binary, device)
    if one_vs_rest and settings.class_weight and not loss.by_label:
        raise InputError(
            "In a one-vs-rest model, `class_weight` weights each label separately, so `loss` must "
            "return a value for each row and label."
        )
    return loss


def class_weights_for(
    settings: FitSettings, labels: LabelSet, support: np.ndarray, total: float
) -> ClassWeights:
    """`support` is the summed sample weight of each label's rows, and `total` that of all rows."""
    one_vs_rest, positive = is_one_vs_rest(settings, labels), np.ones(len(labels))
    if settings.class_weight is None:
        return ClassWeights(positive, None, total, support)
    if isinstance(settings.class_weight, Mapping):
        for label, weight in settings.class_weight.items():
            positive[labels.index(label, "`class_weight`")] = weight
    else:
        rest = total - support if one_vs_rest else total / np.count_nonzero(support)
        np.divide(rest, support, out=positive, where=(support > 0) & (rest > 0))
    if not one_vs_rest:
        return ClassWeights(positive, None, float(positive @ support), support)
    negative = total / (positive * support + total - support)
    return ClassWeights(positive * negative, negative, total, support)


def row_and_class_weights(fit: Fit, targets: Targets) -> tuple[np.ndarray, ClassWeights]:
    """Return the fit's row weights after any resampling, and the class weights that scale them."""
    settings, weights = fit.settings, fit.row_weights
    if settings.resample:
        weights = weights * resampling_counts(targets.values, settings.resample, settings.seed)
    support = label_support(targets.values, weights, len(targets.labels))
    return weights, class_weights_for(settings, targets.labels, support, float(weights.sum()))


def objective_of(
    fit: Fit, features: BlockMatrix, targets: Targets
) -> tuple[Objective, ClassWeights]:
    """Return a fit's objective and class weights. `features` holds only the fit's columns."""
    settings, scale = fit.settings, None
    row_weights, by_class = row_and_class_weights(fit, targets)
    if kind_of(settings).scaled:
        weights = torch.from_numpy(row_weights[:, None].astype(np.float32)).to(features.device)
        counts = count_by_label(features.sparse.mapped(torch.sign), targets.indicators, weights)
        scale = log_count_ratios(counts, settings.alpha)
        del counts
    loss = loss_for(settings, targets.labels, features.device)
    shares = by_class.rows(targets.values, row_weights) / by_class.total
    source = MemorySource(targets.batch(features, loss, shares), len(features))
    penalty = Penalty.from_settings(settings, by_class.total)
    return Objective(loss, penalty, source, settings.bias, scale), by_class


def initial_bias(objective: Objective, by_class: ClassWeights, n_outputs: int) -> Tensor:
    """Return the bias that is optimal while all weights are zero, (outputs,), on the CPU."""
    shares = torch.from_numpy(by_class.label_shares[-n_outputs:].clip(1e-6, 1 - 1e-6))
    return objective.loss.best_bias(shares).float() * objective.bias
