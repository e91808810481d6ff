"""From settings, a matrix and targets to a fitted `nn.Linear`."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch

from textclf_torch._core.labels import LabelSet, indicator
from textclf_torch._core.out_of_memory import explaining_memory
from textclf_torch._core.settings import Settings
from textclf_torch._kernels.sparse import SparseRows
from textclf_torch.errors import InputError
from textclf_torch.evaluation import quick_scores
from textclf_torch.features.base import Featurizer, side_by_side
from textclf_torch.features.matrix import presence
from textclf_torch.inference.decision import Decision
from textclf_torch.inference.model import FitResult, Model
from textclf_torch.models import naive_bayes as bayes
from textclf_torch.models.kinds import kind_of
from textclf_torch.models.linear import SparseLinear, check_size
from textclf_torch.objective.batches import Batch, BatchSource, MemorySource
from textclf_torch.objective.custom_loss import CustomLoss
from textclf_torch.objective.losses import LOSSES, CrossEntropy, Loss
from textclf_torch.objective.objective import Objective
from textclf_torch.objective.penalty import Penalty
from textclf_torch.objective.weights import ClassWeights, label_support, resampling_counts
from textclf_torch.optimizers import build_optimizer
from textclf_torch.training.device_choice import Work, choose_device
from textclf_torch.training.rows import Rows
from textclf_torch.training.trainer import NO_CALLBACKS, Callbacks, Trainer, Validator

# An SVM's scores are margins, not log-odds. This makes rough probabilities of them.
_MARGIN_TEMPERATURE = 0.25


class MatrixRows(NamedTuple):
    matrix: sp.csr_matrix
    targets: np.ndarray
    sample_weight: np.ndarray

    @classmethod
    def of(cls, rows: Rows, featurizers: list[Featurizer]) -> "MatrixRows":
        matrix = side_by_side([one.transform(rows.inputs) for one in featurizers])
        return cls(matrix, rows.targets, rows.weights)


class FittedLayer(NamedTuple):
    linear: SparseLinear
    decision: Decision
    result: FitResult

    def model(self, featurizers: list[Featurizer], labels: LabelSet, **facts: Any) -> Model:
        weights, bias = self.linear.table.cpu().numpy(), self.linear.bias.detach().cpu().numpy()
        layer = None if self.linear.bias.is_cpu else self.linear
        facts["device"] = str(self.linear.bias.device)
        return Model(
            featurizers, weights, bias, labels, self.decision, self.result, facts=facts, layer=layer
        )


class Task:
    """What a model and a set of labels call for: the loss, the link and the targets' shape."""

    def __init__(self, settings: Settings, labels: LabelSet, work: Work | None = None) -> None:
        self.settings, self.labels = settings, labels
        self.binary = len(labels) == 2 and not labels.multilabel
        self.n_outputs = 1 if self.binary else len(labels)
        self.device = choose_device(settings, work, self.n_outputs)
        kind = kind_of(settings)
        separate = labels.multilabel or not kind.softmax
        self.one_vs_rest = separate and not self.binary
        self.loss: Loss = (
            LOSSES.get(kind.loss, kind.loss) if separate or self.binary else CrossEntropy()
        )
        if settings.loss != "auto":
            self.loss = self._custom_loss()
        temperature = _MARGIN_TEMPERATURE if kind.margins else 1.0
        if labels.multilabel or self.binary:
            self.decision = Decision("binary" if self.binary else "multilabel", temperature)
        else:
            joint = kind.softmax or kind.margins
            self.decision = Decision("softmax" if joint else "ovr", temperature)

    def _custom_loss(self) -> CustomLoss:
        loss = CustomLoss(self.settings.loss, self.loss, self.n_outputs, self.binary, self.device)
        if self.one_vs_rest and self.settings.class_weight and not loss.by_label:
            raise InputError(
                "`class_weight` weighs each label apart here, so `loss` must return a value for "
                "each row and label."
            )
        return loss

    def class_weights(self, support: np.ndarray, total: float) -> ClassWeights:
        setting = self.settings.class_weight
        return ClassWeights.of(setting, self.labels, support, total, one_vs_rest=self.one_vs_rest)

    def members(self, targets: np.ndarray) -> np.ndarray:
        """Return whether each row has the label of each output, (n, outputs)."""
        return indicator(targets, len(self.labels))[:, -self.n_outputs :]

    def batch(self, rows: MatrixRows, weights: ClassWeights) -> Batch:
        targets = rows.targets
        if not self.loss.takes_indices:
            targets = self.members(targets).astype(np.float32)
        shares = weights.rows(rows.targets, rows.sample_weight) / weights.total
        return Batch(
            SparseRows.from_scipy(rows.matrix, self.device),
            torch.from_numpy(targets).to(self.device),
            torch.from_numpy(shares.astype(np.float32)).to(self.device),
        )

    def train_path(
        self,
        linear: SparseLinear,
        source: BatchSource,
        weights: ClassWeights,
        support: np.ndarray,
        path: Sequence[Settings],
        validation: MatrixRows | None,
        callbacks: Callbacks,
        rough: bool = False,
    ) -> Iterator[FittedLayer]:
        """Minimise the objective at ever weaker penalties, each fit going on from the last."""
        if self.settings.bias:
            shares = (weights.inside * support / weights.total)[-self.n_outputs :]
            bias = self.loss.best_bias(torch.from_numpy(shares.clip(1e-6, 1 - 1e-6)))
            linear.bias.detach().copy_(bias)
        validate = None if validation is None else self._validator(validation)
        trainer = Trainer(
            self.settings.epochs,
            validate,
            self.settings.patience if validate else None,
            *callbacks,
            self.settings.verbose,
        )
        optimizer = None
        resumed = callbacks.checkpoints.saved().optimizer if callbacks.checkpoints else None
        for settings in path:
            penalty = Penalty.from_settings(settings, weights.total)
            objective = Objective(self.loss, penalty, source, settings.bias, linear.scale)
            earlier, optimizer = optimizer, build_optimizer(settings, linear, objective, resumed)
            optimizer.rough = rough
            if earlier is not None:
                optimizer.continue_from(earlier)
            result = trainer.fit(optimizer)
            finished = linear if settings is path[-1] else copy.deepcopy(linear)
            finished.fold_scale()
            yield FittedLayer(finished, self.decision, result)

    def _validator(self, rows: MatrixRows) -> Validator:
        k = len(self.labels)
        # A class that training never saw has no loss, and counts as wrong.
        known = rows.targets >= 0 if rows.targets.ndim == 1 else np.ones(len(rows.targets), bool)
        gold = rows.targets if rows.targets.ndim == 2 else np.where(known, rows.targets, k)
        weights = known * rows.sample_weight
        batch = self.batch(
            MatrixRows(rows.matrix, rows.targets.clip(0) if gold.ndim == 1 else gold, weights),
            ClassWeights(np.ones(k), None, float(weights.sum()) or 1.0),
        )

        @torch.no_grad()
        def validate(linear: SparseLinear) -> dict[str, float]:
            scores = linear(batch.features)
            loss = (self.loss.values(scores, batch.targets) * batch.weights).sum()
            predicted = self.decision.decide(self.decision.probabilities(scores.cpu().numpy()))
            found = quick_scores(gold, predicted, k + (gold.ndim == 1), rows.sample_weight)
            return {"loss": float(loss), **found}

        return validate


def fit_path(
    path: Sequence[Settings],
    labels: LabelSet,
    rows: MatrixRows,
    validation: MatrixRows | None = None,
    callbacks: Callbacks = NO_CALLBACKS,
    rough: bool = False,
) -> Iterator[FittedLayer]:
    """Fit settings that differ only in a rising `C` or, for Naive Bayes, in `alpha`.

    `rough` is as in `Optimizer`.
    """
    settings, kind, n_features = path[0], kind_of(path[0]), rows.matrix.shape[1]
    task = Task(settings, labels, Work(len(rows.targets), n_features, rows.matrix.nnz))
    check_size(n_features, task.n_outputs)
    if settings.resample:
        drawn = resampling_counts(rows.targets, settings.resample, settings.seed)
        rows = rows._replace(sample_weight=rows.sample_weight * drawn)
    support = label_support(rows.targets, rows.sample_weight, len(labels))
    weights = task.class_weights(support, float(rows.sample_weight.sum()))
    with explaining_fit_memory(n_features, task.n_outputs):
        if kind.method == "naive_bayes":
            yield from _fit_naive_bayes(task, rows, weights, [one.alpha for one in path])
            return
        linear = SparseLinear(n_features, task.n_outputs, task.device)
        if kind.scaled:
            counts = bayes.tally(
                presence(rows.matrix), task.members(rows.targets), rows.sample_weight[:, None]
            )
            ratios = bayes.log_count_ratios(counts, settings.alpha)
            linear.scale = torch.from_numpy(np.ascontiguousarray(ratios.T)).to(task.device)
            del counts, ratios
        source = MemorySource(task.batch(rows, weights), len(rows.targets))
        yield from task.train_path(
            linear, source, weights, support, path, validation, callbacks, rough
        )


def explaining_fit_memory(n_features: int, n_outputs: int) -> AbstractContextManager[None]:
    return explaining_memory(
        f"fitting weights for {n_features:,} features x {n_outputs:,} labels, which take "
        f"{4 * n_features * n_outputs / 1e6:,.0f} MB for each of the solver's copies",
        "Try `min_df=2`, `max_features` or, for hashed terms, fewer `n_buckets`.",
    )


def _fit_naive_bayes(
    task: Task, rows: MatrixRows, weights: ClassWeights, alphas: list[float]
) -> Iterator[FittedLayer]:
    row_weights = weights.rows(rows.targets, rows.sample_weight)
    counts = bayes.tally(rows.matrix, task.members(rows.targets), row_weights)
    for alpha in alphas:
        weight, bias = bayes.naive_bayes(
            counts, task.settings.variant, alpha, one_vs_rest=task.one_vs_rest or task.binary
        )
        nonzero = int(np.count_nonzero(weight))
        result = FitResult("Naive Bayes", None, True, 0, "closed form", nonzero)
        yield FittedLayer(
            SparseLinear.from_arrays(weight.T, bias, task.device), task.decision, result
        )
