"""What `solve` takes and gives, and the objective that a fit stands for."""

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
from textclf_torch.solvers import naive_bayes
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.objective.batches import Batch, MemorySource
from textclf_torch.solvers.objective.custom_loss import CustomLoss
from textclf_torch.solvers.objective.losses import LOSSES, CrossEntropy, Loss
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.objective.penalty import Penalty
from textclf_torch.solvers.objective.weights import ClassWeights, label_support, resampling_counts

# An SVM's scores are margins, not log-odds. This makes rough probabilities of them.
_MARGIN_TEMPERATURE = 0.25


@dataclass(frozen=True, eq=False)
class Fit:
    """One model to fit. `settings` give its loss, penalty, class weights, scales and solver.

    It uses the matrix's `columns`, which are rising ranges, or else all. With `ranking_only`, it
    may stop as soon as the labels' order has settled, and only its held-out scores are kept.
    """

    settings: FitSettings
    row_weights: np.ndarray
    columns: tuple[range, ...] | None = None
    ranking_only: bool = False


@dataclass(frozen=True, eq=False)
class Targets:
    """The rows' labels, as `labels` encodes them. Each form goes to the device once."""

    labels: LabelSet
    values: np.ndarray
    device: torch.device

    @cached_property
    def indices(self) -> Tensor:
        return torch.from_numpy(self.values).to(self.device)

    @cached_property
    def members(self) -> Tensor:
        """1 where a row has the label of an output, and 0 elsewhere, (n, outputs)."""
        return torch.from_numpy(self.labels.by_output(self.values)).to(self.device).float()

    def batch(self, features: BlockMatrix, loss: Loss, weights: np.ndarray) -> Batch:
        """`weights` are the s_i / S of the objective."""
        placed = torch.from_numpy(weights.astype(np.float32)).to(self.device)
        return Batch(features, self.indices if loss.takes_indices else self.members, placed)


class Solution(NamedTuple):
    """A fit's layer, which takes the fit's own columns, and its scores of any held-out rows."""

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
    usual: Loss = LOSSES.get(name, name) if one_vs_rest or labels.binary else CrossEntropy()
    if settings.loss == "auto":
        return usual
    loss = CustomLoss(settings.loss, usual, labels.n_outputs, labels.binary, device)
    if one_vs_rest and settings.class_weight and not loss.by_label:
        raise InputError(
            "`class_weight` weighs each label apart here, so `loss` must return a value for "
            "each row and label."
        )
    return loss


def class_weights_for(
    settings: FitSettings, labels: LabelSet, support: np.ndarray, total: float
) -> ClassWeights:
    """`support` is the weight of each label's rows, and `total` that of all rows."""
    one_vs_rest = is_one_vs_rest(settings, labels)
    return ClassWeights.of(settings.class_weight, labels, support, total, one_vs_rest=one_vs_rest)


def weights_of(fit: Fit, targets: Targets) -> tuple[np.ndarray, ClassWeights]:
    """Return the fit's row weights after any resampling, and the class weights that go on top."""
    settings, weights = fit.settings, fit.row_weights
    if settings.resample:
        weights = weights * resampling_counts(targets.values, settings.resample, settings.seed)
    support = label_support(targets.values, weights, len(targets.labels))
    return weights, class_weights_for(settings, targets.labels, support, float(weights.sum()))


def objective_of(
    fit: Fit, features: BlockMatrix, targets: Targets
) -> tuple[Objective, ClassWeights]:
    """Return what a fit minimises over a matrix of just its columns, and its class weights."""
    settings, scale = fit.settings, None
    row_weights, by_class = weights_of(fit, targets)
    if kind_of(settings).scaled:
        placed = torch.from_numpy(row_weights[:, None].astype(np.float32)).to(features.device)
        counts = naive_bayes.count_by_label(
            features.sparse.mapped(torch.sign), targets.members, placed
        )
        scale = naive_bayes.log_count_ratios(counts, settings.alpha)
        del counts
    loss = loss_for(settings, targets.labels, features.device)
    shares = by_class.rows(targets.values, row_weights) / by_class.total
    source = MemorySource(targets.batch(features, loss, shares), len(features))
    penalty = Penalty.from_settings(settings, by_class.total)
    return Objective(loss, penalty, source, settings.bias, scale), by_class


def first_bias(objective: Objective, by_class: ClassWeights, n_outputs: int) -> Tensor:
    """Return, on the host, the best bias for weights that are zero, (outputs,)."""
    shares = torch.from_numpy(by_class.label_shares[-n_outputs:].clip(1e-6, 1 - 1e-6))
    return objective.loss.best_bias(shares).float() * objective.bias
