"""From settings, a matrix and targets to a fitted `nn.Linear`: the one route to a fit."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch

from textclf_torch.device import resolve_device
from textclf_torch.errors import InputError
from textclf_torch.evaluation import quick_scores
from textclf_torch.labels import LabelSet, indicator
from textclf_torch.models import naive_bayes as bayes
from textclf_torch.models.decision import Decision
from textclf_torch.models.linear import SparseLinear, check_size
from textclf_torch.models.thresholds import HeldOut
from textclf_torch.objective.batches import Batch, BatchSource, MemorySource
from textclf_torch.objective.losses import CrossEntropy, trained_model
from textclf_torch.objective.objective import Objective
from textclf_torch.objective.penalty import Penalty
from textclf_torch.objective.weights import ClassWeights, label_support, resampling_counts
from textclf_torch.optimizers import build_optimizer
from textclf_torch.settings import Settings
from textclf_torch.sparse import SparseRows
from textclf_torch.training.checkpoints import Checkpoints
from textclf_torch.training.tracking import Tracker
from textclf_torch.training.trainer import FitResult, Trainer, Validator

# An SVM's scores are margins, not log-odds. This makes rough probabilities of them.
_MARGIN_TEMPERATURE = 0.25


class Rows(NamedTuple):
    matrix: sp.csr_matrix
    targets: np.ndarray
    sample_weight: np.ndarray


class Fitted(NamedTuple):
    linear: SparseLinear
    decision: Decision
    result: FitResult

    def held_out(self, rows: Rows) -> HeldOut:
        scores = self.linear.scores(rows.matrix)
        return HeldOut(self.decision.probabilities(scores), rows.targets, rows.sample_weight)


@dataclass(frozen=True)
class Oversight:
    """What watches a fit. The inner fits of a search have none of it."""

    validation: Rows | None = None
    tracker: Tracker | None = None
    checkpoints: Checkpoints | None = None
    verbose: bool = False


class Task:
    """What a model and a set of labels call for: the loss, the link and the targets' shape."""

    def __init__(self, settings: Settings, labels: LabelSet) -> None:
        self.settings, self.labels = settings, labels
        self.device = resolve_device(str(settings.device))
        self.binary = len(labels) == 2 and not labels.multilabel
        self.n_outputs = 1 if self.binary else len(labels)
        model = trained_model(settings.model)
        separate = labels.multilabel or not model.softmax
        self.one_vs_rest = separate and not self.binary
        self.loss = model.loss if separate or self.binary else CrossEntropy()
        temperature = _MARGIN_TEMPERATURE if model.margins else 1.0
        if labels.multilabel or self.binary:
            self.decision = Decision("binary" if self.binary else "multilabel", temperature)
        else:
            joint = model.softmax or model.margins
            self.decision = Decision("softmax" if joint else "ovr", temperature)

    def class_weights(self, support: np.ndarray, total: float) -> ClassWeights:
        setting = self.settings.class_weight
        return ClassWeights.of(setting, self.labels, support, total, one_vs_rest=self.one_vs_rest)

    def members(self, targets: np.ndarray) -> np.ndarray:
        """Return whether each row has the label of each output, (n, outputs)."""
        return indicator(targets, len(self.labels))[:, -self.n_outputs :]

    def batch(self, rows: Rows, weights: ClassWeights) -> Batch:
        targets = rows.targets
        if not isinstance(self.loss, CrossEntropy):
            targets = self.members(targets).astype(np.float32)
        shares = weights.rows(rows.targets, rows.sample_weight) / weights.total
        return Batch(
            SparseRows.from_scipy(rows.matrix, self.device),
            torch.from_numpy(targets).to(self.device),
            torch.from_numpy(shares.astype(np.float32)).to(self.device),
        )

    def train(
        self,
        linear: SparseLinear,
        source: BatchSource,
        weights: ClassWeights,
        support: np.ndarray,
        oversight: Oversight,
    ) -> Fitted:
        """Minimise the objective over a source's rows, from the best model with no features."""
        return next(self.train_path(linear, source, weights, support, oversight, [self.settings]))

    def train_path(
        self,
        linear: SparseLinear,
        source: BatchSource,
        weights: ClassWeights,
        support: np.ndarray,
        oversight: Oversight,
        path: Sequence[Settings],
    ) -> Iterator[Fitted]:
        """Train at each of some ever weaker penalties, every fit going on from the one before."""
        if self.settings.bias:
            shares = (weights.inside * support / weights.total)[-self.n_outputs :]
            bias = self.loss.best_bias(torch.from_numpy(shares.clip(1e-6, 1 - 1e-6)))
            linear.bias.detach().copy_(bias)
        validate = None if oversight.validation is None else self._validator(oversight.validation)
        trainer = Trainer(
            self.settings.epochs,
            validate,
            self.settings.patience if validate else None,
            oversight.tracker,
            oversight.checkpoints,
            oversight.verbose,
        )
        optimizer = None
        for settings in path:
            penalty = Penalty.from_settings(settings, weights.total)
            objective = Objective(self.loss, penalty, source, settings.bias, linear.scale)
            earlier, optimizer = optimizer, build_optimizer(settings, linear, objective)
            if earlier is not None:
                optimizer.continue_from(earlier)
            result = trainer.fit(optimizer)
            finished = linear if settings is path[-1] else copy.deepcopy(linear)
            finished.fold_scale()
            yield Fitted(finished, self.decision, result)

    def _validator(self, rows: Rows) -> Validator:
        k = len(self.labels)
        # A class that training never saw has no loss, and counts as wrong.
        known = rows.targets >= 0 if rows.targets.ndim == 1 else np.ones(len(rows.targets), bool)
        gold = rows.targets if rows.targets.ndim == 2 else np.where(known, rows.targets, k)
        batch = self.batch(
            Rows(rows.matrix, rows.targets.clip(0) if gold.ndim == 1 else gold, known * 1.0),
            ClassWeights(np.ones(k), None, max(1, int(known.sum()))),
        )

        @torch.no_grad()
        def validate(linear: SparseLinear) -> dict[str, float]:
            scores = linear(batch.features)
            loss = (self.loss.values(scores, batch.targets) * batch.weights).sum()
            predicted = self.decision.decide(self.decision.probabilities(scores.cpu().numpy()))
            return {"loss": float(loss), **quick_scores(gold, predicted, k + (gold.ndim == 1))}

        return validate


@contextmanager
def in_fold(fold: str) -> Iterator[None]:
    """Name the fold in a refusal, whose figures are not those of all the user's rows."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"In {fold}: {error}") from None


def fit_rows(settings: Settings, labels: LabelSet, rows: Rows, oversight: Oversight) -> Fitted:
    """Fit any model but `auto` to rows in memory."""
    return next(fit_path([settings], labels, rows, oversight))


def fit_path(
    path: Sequence[Settings], labels: LabelSet, rows: Rows, oversight: Oversight
) -> Iterator[Fitted]:
    """Fit settings that differ only in a rising `C` or, for Naive Bayes, in `alpha`."""
    settings = path[0]
    task = Task(settings, labels)
    check_size(rows.matrix.shape[1], task.n_outputs)
    if settings.resample:
        drawn = resampling_counts(rows.targets, settings.resample, settings.seed)
        rows = rows._replace(sample_weight=rows.sample_weight * drawn)
    support = label_support(rows.targets, rows.sample_weight, len(labels))
    weights = task.class_weights(support, float(rows.sample_weight.sum()))
    if settings.model == "naive_bayes":
        return _fit_naive_bayes(task, rows, weights, [one.alpha for one in path])

    linear = SparseLinear(rows.matrix.shape[1], task.n_outputs, task.device)
    if settings.model == "nbsvm":
        row_weights = rows.sample_weight[:, None]
        counts = bayes.tally(bayes.presence(rows.matrix), task.members(rows.targets), row_weights)
        ratios = bayes.log_count_ratios(counts, settings.alpha)
        linear.scale = torch.from_numpy(np.ascontiguousarray(ratios.T)).to(task.device)
    source = MemorySource(task.batch(rows, weights), len(rows.targets))
    return task.train_path(linear, source, weights, support, oversight, path)


def _fit_naive_bayes(
    task: Task, rows: Rows, weights: ClassWeights, alphas: list[float]
) -> Iterator[Fitted]:
    row_weights = weights.rows(rows.targets, rows.sample_weight)
    counts = bayes.tally(rows.matrix, task.members(rows.targets), row_weights)
    for alpha in alphas:
        weight, bias = bayes.naive_bayes(
            counts, task.settings.variant, alpha, one_vs_rest=task.one_vs_rest or task.binary
        )
        nonzero = int(np.count_nonzero(weight))
        result = FitResult("Naive Bayes", None, True, 0, "closed form", nonzero)
        yield Fitted(SparseLinear.from_arrays(weight, bias, task.device), task.decision, result)
