"""The inputs and results of `solve`, and how a fit's settings become its objective.

An objective is built from a loss (`loss_for`), a weight for each row (`row_and_class_weights`) and
a penalty. `objective_of` puts the three together.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from textclf_torch._core.labels import LabelSet, indicator
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.errors import InputError
from textclf_torch.features.base import Featurizer
from textclf_torch.model.decision import Decision
from textclf_torch.model.model import FitDetails, FitResult, Model
from textclf_torch.settings.fit import FitSettings, kind_of
from textclf_torch.settings.solver_choice import Storage
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.naive_bayes import count_by_label, log_count_ratios
from textclf_torch.solvers.objective.batches import Batch, BatchMaker, BatchSource, MemorySource
from textclf_torch.solvers.objective.losses import LOSSES, CrossEntropy, CustomLoss, Loss
from textclf_torch.solvers.objective.objective import Objective, Penalty

# An SVM's scores are margins, not log-odds. This temperature gives rough probabilities.
_MARGIN_TEMPERATURE = 0.25


@dataclass(frozen=True, eq=False)
class Fit:
    """One model for `solve` to fit: its settings, and a sample weight for each training row.

    `columns` lists the ranges of feature columns to use, in ascending order, or is None for all
    columns. `approximate` marks a fit whose scores need only be close to those of the optimum, so
    the solver may stop before it has confirmed that it converged. A one-vs-rest model can be fitted
    in parts, and `outputs` then says which of its outputs this fit is for.
    """

    settings: FitSettings
    row_weights: np.ndarray
    columns: tuple[range, ...] | None = None
    approximate: bool = False
    outputs: range | None = None


@dataclass(frozen=True, eq=False)
class Targets:
    """The training rows' labels, as class indices, (rows,), or a 0/1 matrix, (rows, labels).

    The tensor forms are cached, so fits that share the targets copy them to the device only once.
    """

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

    def of_outputs(self, outputs: range) -> "Targets":
        """Return the targets of only these outputs of a one-vs-rest model, in multilabel form."""
        if self.values.ndim == 2:
            values = self.values[:, outputs.start : outputs.stop]
        else:
            values = self.values[:, None] == outputs
        labels = LabelSet(self.labels.classes[outputs], "matrix")
        return Targets(labels, np.ascontiguousarray(values), self.device)

    def batch(self, features: BlockMatrix, loss: Loss, weights: np.ndarray) -> Batch:
        """Return all rows as one `Batch`. `weights` are the row weights divided by their total."""
        on_device = torch.from_numpy(weights.astype(np.float32)).to(self.device)
        return Batch(features, self.indices if loss.takes_indices else self.indicators, on_device)


@dataclass(frozen=True, eq=False)
class StreamedRows:
    """Training rows that `solve` takes in place of a matrix, when they come from a stream.

    The rows may be on disk, or divided among several processes. `n_rows` and `support`, the number
    of rows with each label, are totals over all processes. `open(to_batch)` returns a `BatchSource`
    of this process's rows, which calls `to_batch(features, targets)` to turn each chunk into a
    `Batch`.
    """

    n_rows: int
    n_columns: int
    support: np.ndarray
    storage: Storage
    device: torch.device
    open: Callable[[BatchMaker], BatchSource]


class Solution(NamedTuple):
    """The result of one `Fit`: the fitted layer, how the solver ended, and any held-out scores.

    If the fit used only some `columns` or `outputs`, the layer has weights for only those.
    """

    linear: SparseLinear
    result: FitResult
    scores: Tensor | None = None

    def model(
        self, settings: FitSettings, featurizers: list[Featurizer], labels: LabelSet
    ) -> Model:
        """Wrap the fitted layer in a `Model`, with the default decision rule for its settings."""
        weights = self.linear.table.cpu().numpy()
        bias = self.linear.bias.detach().cpu().numpy()
        layer = None if self.linear.bias.is_cpu else self.linear
        details = FitDetails(str(self.linear.bias.device))
        decision = decision_for(settings, labels)
        return Model(
            featurizers, weights, bias, labels, decision, self.result, details=details, layer=layer
        )


def decision_for(settings: FitSettings, labels: LabelSet) -> Decision:
    """Return the untuned `Decision` for `settings.model`: its link function and temperature."""
    kind = kind_of(settings)
    temperature = _MARGIN_TEMPERATURE if kind.margins else 1.0
    if labels.multilabel or labels.binary:
        return Decision("binary" if labels.binary else "multilabel", temperature)
    if labels.ordered:
        return Decision("softmax", median=True)
    return Decision("softmax" if kind.softmax or kind.margins else "ovr", temperature)


def is_one_vs_rest(settings: FitSettings, labels: LabelSet) -> bool:
    """Whether the model has several outputs that are each trained as a separate binary problem."""
    return not labels.binary and (labels.multilabel or not kind_of(settings).softmax)


def loss_for(settings: FitSettings, labels: LabelSet, device: torch.device) -> Loss:
    """Return the loss to minimise: the model's built-in loss, or the user's custom `loss`."""
    name = kind_of(settings).loss
    one_vs_rest = is_one_vs_rest(settings, labels)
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


@dataclass(frozen=True, eq=False)
class ClassWeights:
    """The factors by which `class_weight` multiplies the rows' sample weights.

    `positive[k]` is the factor for rows that have label k. In a one-vs-rest model, `negative[k]` is
    the factor for rows that lack label k. Otherwise `negative` is None.
    """

    positive: np.ndarray
    negative: np.ndarray | None
    # The sum of all row weights after class weighting. It is the same for every label.
    total: float
    # The summed sample weight of each label's rows, (k,) like the other arrays.
    support: np.ndarray

    @property
    def label_shares(self) -> np.ndarray:
        """The fraction of the total row weight that belongs to the rows of each label."""
        return self.positive * self.support / self.total

    def rows(self, targets: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        """Return each row's sample weight times its class weight.

        The shape is (n, 1), or (n, k) in a one-vs-rest model, where the weight differs by label.
        """
        if self.negative is not None:
            has_label = indicator(targets, len(self.positive))
            return np.where(has_label, self.positive, self.negative) * sample_weight[:, None]
        weights = sample_weight if targets.ndim == 2 else self.positive[targets] * sample_weight
        return weights[:, None]


def label_support(targets: np.ndarray, sample_weight: np.ndarray, n_labels: int) -> np.ndarray:
    """Return the summed sample weight of each label's rows, (k,)."""
    if targets.ndim == 2:
        rows, targets = targets.nonzero()
        sample_weight = sample_weight[rows]
    return np.bincount(targets, sample_weight, n_labels)


def resampling_counts(targets: np.ndarray, how: str, seed: int) -> np.ndarray:
    """Return how many times each row is drawn, (n,), when the classes are resampled to equal size.

    With `how="over"`, rows are repeated until every class is as large as the largest. With "under",
    rows are dropped until every class is as small as the smallest. Using these counts as row
    weights gives the objective of the resampled data without copying any row.
    """
    if targets.ndim == 2:
        raise InputError(
            "`resample` needs single-label data, but yours is multilabel. "
            'Try `class_weight="balanced"`.'
        )
    random = np.random.default_rng(seed)
    classes = [np.flatnonzero(targets == label) for label in np.unique(targets)]
    sizes = [len(rows) for rows in classes]
    size = max(sizes) if how == "over" else min(sizes)
    drawn = [np.resize(random.permutation(rows), size) for rows in classes]
    return np.bincount(np.concatenate(drawn), minlength=len(targets))


def class_weights_for(
    settings: FitSettings, labels: LabelSet, support: np.ndarray, total: float
) -> ClassWeights:
    """Turn the `class_weight` setting into a factor for each label.

    `support` is the summed sample weight of each label's rows, and `total` is that of all rows.
    """
    one_vs_rest = is_one_vs_rest(settings, labels)
    positive = np.ones(len(labels))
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
    settings = fit.settings
    weights = fit.row_weights
    if settings.resample:
        weights = weights * resampling_counts(targets.values, settings.resample, settings.seed)
    support = label_support(targets.values, weights, len(targets.labels))
    return weights, class_weights_for(settings, targets.labels, support, float(weights.sum()))


def objective_of(
    fit: Fit, features: BlockMatrix | StreamedRows, targets: Targets
) -> tuple[Objective, ClassWeights]:
    """Return a fit's objective and class weights. `features` holds only the fit's columns."""
    settings = fit.settings
    labels = targets.labels
    loss = loss_for(settings, labels, features.device)
    scale = None
    source: BatchSource
    if isinstance(features, StreamedRows):
        support = features.support.astype(float)
        by_class = class_weights_for(settings, labels, support, features.n_rows)
        source = features.open(partial(_streamed_batch, targets, loss, by_class))
    else:
        row_weights, by_class = row_and_class_weights(fit, targets)
        if kind_of(settings).scaled:
            scale = _nbsvm_scale(features, targets, row_weights, settings.alpha)
        shares = by_class.rows(targets.values, row_weights) / by_class.total
        source = MemorySource(targets.batch(features, loss, shares), len(features))
    penalty = Penalty.from_settings(settings, by_class.total)
    return Objective(loss, penalty, source, settings.bias, scale), by_class


def _streamed_batch(
    targets: Targets, loss: Loss, by_class: ClassWeights, matrix: csr_matrix, values: np.ndarray
) -> Batch:
    features = BlockMatrix.of([matrix], targets.device)
    shares = by_class.rows(values, np.ones(len(values))) / by_class.total
    return Targets(targets.labels, values, targets.device).batch(features, loss, shares)


def _nbsvm_scale(
    features: BlockMatrix, targets: Targets, row_weights: np.ndarray, alpha: float
) -> Tensor:
    weights = torch.from_numpy(row_weights[:, None].astype(np.float32)).to(features.device)
    counts = count_by_label(features.sparse, targets.indicators, weights, presence=True)
    return log_count_ratios(counts, alpha)


def initial_bias(objective: Objective, by_class: ClassWeights, n_outputs: int) -> Tensor:
    """Return the bias that is optimal while all weights are zero, (outputs,), on the CPU."""
    shares = torch.from_numpy(by_class.label_shares[-n_outputs:].clip(1e-6, 1 - 1e-6))
    return objective.loss.best_bias(shares).float() * objective.bias
