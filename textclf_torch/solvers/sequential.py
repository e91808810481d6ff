"""Solves fits one after another: with the trainer, or in closed form for Naive Bayes."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch.model.model import FitResult
from textclf_torch.solvers.fits import Fit, Solution, Targets, initial_bias, row_and_class_weights
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.naive_bayes import count_by_label, naive_bayes
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.objective.penalty import Penalty
from textclf_torch.solvers.objective.weights import ClassWeights
from textclf_torch.solvers.optimizers import build_optimizer
from textclf_torch.solvers.trainer import Callbacks, Trainer, Validator


def minimise(
    linear: SparseLinear,
    objective: Objective,
    by_class: ClassWeights,
    fits: Sequence[Fit],
    solver: str,
    validate: Validator | None,
    callbacks: Callbacks,
) -> Iterator[Solution]:
    """Minimise an objective under each fit's penalty, starting from the previous fit's weights.

    The fits may differ only in C, and are quickest in order of rising C. The objective's rows may
    be in memory, on disk, or split among ranks.
    """
    first, optimizer = fits[0].settings, None
    linear.scale = objective.scale
    linear.bias.detach().copy_(initial_bias(objective, by_class, linear.out_features))
    patience = first.patience if validate else None
    trainer = Trainer(first.epochs, validate, patience, *callbacks, first.verbose)
    resumed = callbacks.checkpoints.saved().optimizer if callbacks.checkpoints else None
    for fit in fits:
        objective = replace(objective, penalty=Penalty.from_settings(fit.settings, by_class.total))
        earlier = optimizer
        optimizer = build_optimizer(solver, fit.settings, linear, objective, resumed)
        optimizer.ranking_only = fit.ranking_only
        if earlier is not None:
            optimizer.continue_from(earlier)
        result = trainer.fit(optimizer)
        finished = linear if fit is fits[-1] else copy.deepcopy(linear)
        finished.fold_scale()
        yield Solution(finished, result)


def solve_naive_bayes(
    features: BlockMatrix, targets: Targets, fits: Sequence[Fit]
) -> Iterator[Solution]:
    """Solve fits that differ only in `alpha`, counting the terms once."""
    labels, (row_weights, by_class) = targets.labels, row_and_class_weights(fits[0], targets)
    weights = torch.from_numpy(by_class.rows(targets.values, row_weights).astype(np.float32))
    counts = count_by_label(features.sparse, targets.indicators, weights.to(features.device))
    one_vs_rest = labels.multilabel or labels.binary
    for fit in fits:
        variant, alpha = fit.settings.variant, fit.settings.alpha
        weight, bias = naive_bayes(counts, variant, alpha, one_vs_rest=one_vs_rest)
        linear = SparseLinear.copy_of(weight.T, bias)
        nonzero = 0 if fit.ranking_only else int(linear.table.count_nonzero())
        yield Solution(linear, FitResult("Naive Bayes", None, True, 0, "closed form", nonzero))
