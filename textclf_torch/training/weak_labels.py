"""Learn from many cheap labels, and correct the model on the few rows that are trusted.

1. Weigh the sources by how well their votes predict the trusted labels, and label each weak row by
   the weighted vote.
2. Fit the user's model on all rows. A weak row counts for less if the sources disagree about it.
3. Blend that model with one that learnt from the trusted rows alone, by their out-of-fold scores on
   the trusted rows. The blend's biases remove the sources' bias, and its scale calibrates it.

Both models have the same features, so their blend is one linear layer.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from textclf_torch._core.copies import is_copied
from textclf_torch._core.device import CPU
from textclf_torch.data.splits import Split
from textclf_torch.errors import InputError
from textclf_torch.evaluation.agreement import krippendorffs_alpha
from textclf_torch.evaluation.units import Units
from textclf_torch.features.base import Inputs
from textclf_torch.features.device.blocks import matrix_of
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import needing_held_out_rows
from textclf_torch.settings.fit import FitSettings
from textclf_torch.solvers.fits import Fit, Targets, decision_for
from textclf_torch.solvers.linear import SparseLinear
from textclf_torch.solvers.solve import solve
from textclf_torch.training.auto.blend import Blend, BlendEvaluator, BlendProblem, MemberScores
from textclf_torch.training.out_of_fold import class_was_seen, out_of_fold, splits_of
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.thresholds import HeldOut
from textclf_torch.training.tuning import Refitter

# Fewer trusted rows than this cannot weigh the sources, or correct or tune a model.
MIN_TRUSTED_ROWS = 20
_FOLDS = 5
# Each source starts with an equal weight, which counts as much as this many trusted rows.
_PRIOR_ROWS = 200
# The least weight of a weak row, which it gets if its votes are tied.
_TIED_WEIGHT = 1e-3
# The key in `Inputs.prepared` of each row's index among all the rows.
_POSITION = "position"
_CONFIDENCE = 0.95


class WeakSupervision:
    """One fit on `rows` that have weak labels, and whose inputs are prepared."""

    def __init__(self, settings: FitSettings, rows: LabelledRows) -> None:
        assert rows.weak is not None
        self.settings = settings
        is_weak = rows.weak.is_weak
        if (keys := rows.copy_keys(settings)) is not None:
            # A weak copy of a trusted row would let a fold train on a text that it holds out.
            rows = rows.take(np.flatnonzero(~(is_weak & is_copied(keys, keys[~is_weak]))))
        assert rows.weak is not None
        self.weak = rows.weak
        self.rows = replace(rows, inputs=rows.inputs.with_prepared(_POSITION, np.arange(len(rows))))
        self.trusted = self.rows.take(np.flatnonzero(~self.weak.is_weak))
        self.can_correct = len(self.trusted) >= MIN_TRUSTED_ROWS

    def require_rows_for_tuning(self) -> None:
        """Raise InputError if a setting must be tuned on trusted rows, and there are too few."""
        if not self.can_correct and (tuned := needing_held_out_rows(self.settings, sized=False)):
            raise InputError(
                f"With `weak_labels`, {tuned[0]} is tuned on trusted rows alone. It needs at least "
                f"{MIN_TRUSTED_ROWS}, but there are {len(self.trusted)}. Label more rows, or give "
                "trusted rows as `validation`."
            )

    def labelled_rows(self, trusted: LabelledRows | None = None) -> LabelledRows:
        """Return the `trusted` rows, by default all, and the weak rows with their weighted votes.

        A weak row is left out if it shares a group with a trusted row that is held out, or is later
        than one.
        """
        trusted = self.trusted if trusted is None else trusted
        rows, is_weak = self.rows, self.weak.is_weak
        kept = is_weak.copy()
        kept[trusted.inputs.prepared[_POSITION]] = True
        held = ~kept
        if rows.groups is not None:
            kept &= ~(is_weak & np.isin(rows.groups, rows.groups[held]))
        if rows.times is not None and held.any():
            kept &= ~is_weak | (rows.times < rows.times[held].min())

        totals = np.zeros((len(rows), len(rows.labels) + 1))  # The last column collects the -1s.
        for votes, weight in zip(self.weak.votes.T, self.source_weights(trusted), strict=True):
            totals[np.arange(len(rows)), votes] += weight
        second, first = np.sort(totals[:, :-1], axis=1)[:, -2:].T
        leads = np.maximum(first - second, _TIED_WEIGHT)
        if is_weak.any():
            leads /= leads[is_weak].mean()
        labelled = replace(
            rows,
            targets=np.where(is_weak, totals[:, :-1].argmax(1), rows.targets),
            weights=rows.weights * np.where(is_weak, leads, 1),
            hard=None,
            weak=None,
        )
        return labelled.take(np.flatnonzero(kept))

    def source_weights(self, trusted: LabelledRows) -> np.ndarray:
        """Return each source's share of a vote, from how well the votes predict `trusted` rows.

        The sources are fitted together, so two that always agree count no more than one would.
        """
        assert trusted.weak is not None
        votes, labels = trusted.weak.votes.T, trusted.labels
        equal = np.full(len(votes), 1 / len(votes))
        if len(votes) == 1 or len(trusted) < MIN_TRUSTED_ROWS:
            return equal
        scores = (votes[..., None] == np.arange(len(labels))).astype(np.float32)
        members = torch.from_numpy(np.concatenate([scores.mean(0, keepdims=True), scores]))
        gold = trusted.targets[:, None] == np.arange(len(labels))
        problem = BlendProblem(members, gold, np.zeros(len(trusted)), softmax=True)
        shared, *own = problem.solve(trusted.relative_weights[:, None]).weights
        fitted = shared * equal + own
        trust = len(trusted) / (len(trusted) + _PRIOR_ROWS)
        return trust * fitted / fitted.sum() + (1 - trust) * equal

    def corrected(self, model: Model, refitter: Refitter) -> tuple[Model, HeldOut | None, Refitter]:
        """Correct a model that was fitted on `labelled_rows()`, and describe the sources in it.

        Also return its out-of-fold probabilities and its refitter, both for the trusted rows only.
        """
        if search := model.details.search:
            # The search's own scores were against weak labels.
            search["cv"] = search["folds"]["blend"] = None
        if not self.can_correct:
            model.details.weak_labels = self._report(None)
            return model, None, refitter

        def fit_both(trusted: LabelledRows) -> tuple[Model, SparseLinear]:
            on_all = refitter.fit(self.labelled_rows(trusted))
            return on_all, self._fit_on_trusted(on_all, trusted)

        splits = splits_of(self.trusted, self.settings, _FOLDS, self.settings.seed)
        parts = []
        for fold in out_of_fold(
            self.trusted, splits, fit_both, "the correction", self.settings.verbose
        ):
            on_all, on_trusted = fold.fitted
            features = matrix_of(on_all.featurizers, fold.held.inputs.on_host(), CPU)
            first = torch.from_numpy(on_all.scores(fold.held.inputs))
            parts.append(torch.stack([first, on_trusted.scores(features)]))
        evaluator = self._evaluator(torch.cat(parts, 1), splits)
        blend, held_out, _ = evaluator.blend(0)
        model = self._blended(model, self._fit_on_trusted(model, self.trusted), blend)
        model.details.weak_labels = self._report(evaluator)
        # Pruning ranks the weights on all of `all_texts`, and a few trusted rows would not do.
        weak_texts = self.rows.inputs.take(np.flatnonzero(self.weak.is_weak)).texts
        unlabelled = None if self.rows.inputs.columns else Inputs(weak_texts)
        rows = replace(self.trusted, unlabelled=unlabelled)
        return model, held_out, Refitter(rows, lambda part: self._blended(*fit_both(part), blend))

    def _fit_on_trusted(self, model: Model, trusted: LabelledRows) -> SparseLinear:
        """Fit an SVM to trusted rows, on the features of `model`."""
        features = matrix_of(model.featurizers, trusted.inputs.on_host(), CPU)
        settings = FitSettings(model="svm", C=0.5, tolerance=1e-2, seed=self.settings.seed)
        fit = Fit(settings, trusted.relative_weights, approximate=True)
        (solution,) = solve(features, Targets(trusted.labels, trusted.targets, CPU), [fit])
        return solution.linear

    def _evaluator(self, scores: torch.Tensor, splits: list[Split]) -> BlendEvaluator:
        held = [split.held for split in splits]
        folds = np.repeat(np.arange(len(held)), list(map(len, held)))
        # The weak rows may have a class that a fold's trusted rows lack.
        seen = class_was_seen(self.trusted, splits) | self.weak.is_weak.any()
        rows = replace(self.trusted, weights=self.trusted.relative_weights)
        scored = MemberScores(scores, np.concatenate(held), folds, seen)
        return BlendEvaluator(replace(self.settings, model="logistic"), rows, scored)

    def _blended(self, model: Model, on_trusted: SparseLinear, blend: Blend) -> Model:
        first, second = blend.weights.tolist()
        model.weights = first * model.weights + second * on_trusted.table.numpy()
        bias = first * model.bias + second * on_trusted.bias.detach().numpy() + blend.bias
        model.bias = bias.astype(np.float32)
        model.decision = decision_for(replace(self.settings, model="logistic"), model.labels)
        model.result = replace(model.result, nonzero_weights=int(np.count_nonzero(model.weights)))
        if model.layer is not None:
            model.layer = SparseLinear.from_arrays(
                model.weights, model.bias, model.layer.bias.device
            )
        return model

    def _report(self, evaluator: BlendEvaluator | None) -> dict[str, Any]:
        """Return the "weak_labels" entry of metrics.json. See docs/guides/kinds-of-label.md."""
        rows = self.trusted
        model_right = None
        if evaluator is not None:
            rows = rows.take(evaluator.scored.rows[evaluator.reported])
            model_right = evaluator.decided[evaluator.reported] == rows.targets
        assert rows.weak is not None

        def accuracy(right: np.ndarray | None, counted: np.ndarray) -> dict[str, Any]:
            if right is None or not counted.any():
                return {"rows": 0, "accuracy": None, "interval": None}
            units = Units.of_numbers(len(rows), rows.groups).take(counted)
            hits = units.sum(right[counted].astype(np.int64))
            interval = units.proportion_interval(hits, units.sizes, _CONFIDENCE)
            value = float(right[counted].mean())
            return {"rows": int(counted.sum()), "accuracy": value, "interval": list(interval)}

        sources = {}
        weights = self.source_weights(self.trusted).tolist()
        for number, name in enumerate(self.weak.sources):
            votes = rows.weak.votes[:, number]
            sources[name] = accuracy(votes == rows.targets, votes >= 0) | {
                "model_accuracy": accuracy(model_right, votes >= 0)["accuracy"],
                "votes": int((self.weak.votes[:, number] >= 0).sum()),
                "weight": weights[number],
            }
        return {
            "trusted_rows": len(self.trusted),
            "weak_rows": int(self.weak.is_weak.sum()),
            "model": accuracy(model_right, np.ones(len(rows), bool)),
            "sources": sources,
            "agreement": krippendorffs_alpha(self.weak.votes),
        }
