"""Add an encoder to the model of `model=auto` without encoding every text, which is slow on a CPU.

The n-grams read the whole of every text, and are right about most of them. So the encoder only
gives a second opinion on the texts that they are unsure of, and reads only their start and end.

1. The search runs without the encoder, and scores every row out of fold.
2. A sample of the rows with a small margin is encoded, and linear models of those vectors are
   cross-validated. A row's margin is the gap between its two highest scores.
3. Those models are blended with the n-grams, behind gates of several widths (see `gate_openness`).
   The narrowest gate that is about as accurate as the widest is kept.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from textclf_torch._core.device import CPU
from textclf_torch.features.encoder.encoding import Encoder
from textclf_torch.features.encoder.featurizer import EncoderFeaturizer
from textclf_torch.features.encoder.gate import gate_openness, margins_of
from textclf_torch.model.model import Model
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.auto.blend import BlendEvaluator, MemberScores
from textclf_torch.training.auto.members import SECOND_OPINIONS, DesignMatrix, MemberScorer
from textclf_torch.training.auto.search import Search, cross_validation_report
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.thresholds import HeldOut

# The encoder reads this many tokens of a text, and takes this share of them from its end. On IMDB's
# training rows, twice as many tokens gained nothing, and half as many lost 0.3 points.
_MAX_TOKENS = 250
_END_SHARE = 0.75
# The sample has at least this many rows, and this many for each class.
_SAMPLE_ROWS, _ROWS_PER_CLASS = 3000, 200
# The gates to try, each given as the share of the n-grams' held-out mistakes that pass through it.
_GATES = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9)
# A gate may lose this much accuracy against the widest.
_MAX_LOSS = 0.001


def search_with_shortcuts(
    settings: TextSettings, rows: LabelledRows, started: float
) -> tuple[Model, HeldOut]:
    """Do the work of `Search.run`, for rows that have their n-gram counts but no vectors."""
    search = Search(replace(settings, encoder=None), rows, started, None, all_folds=True)
    model, _ = search.run()
    settings = replace(search.settings_with_features(), encoder=settings.encoder)
    opinion = _SecondOpinion(settings, search.rows, search.out_of_fold)
    trials = [opinion.behind_gate(limit) for limit in opinion.limits]
    goal = trials[-1].accuracy - _MAX_LOSS
    chosen = next(trial for trial in trials if trial.accuracy >= goal)
    return opinion.added_to(model, chosen)


class _Trial(NamedTuple):
    """The blend of the n-grams with the encoder, behind a gate that is shut from `limit` on."""

    limit: float
    evaluator: BlendEvaluator
    accuracy: float


class _SecondOpinion:
    """The encoder's out-of-fold scores for a sample of the rows, beside those of the n-grams.

    `first` has the n-gram model's out-of-fold scores, as its only member. The sample is a random
    subset of those rows, so a score on it holds for all rows. Only its unsure rows are encoded.
    """

    def __init__(self, settings: TextSettings, rows: LabelledRows, first: MemberScores) -> None:
        self.settings, self.rows = settings, rows
        scores = first.scores[0].numpy()
        margins = margins_of(scores)
        predicted = (scores[:, 0] > 0) if rows.labels.binary else scores.argmax(1)
        mistakes = margins[predicted != rows.targets[first.rows]]
        # With hardly any mistakes to go by, the gate still passes a twentieth of the rows.
        narrowest = float(np.quantile(margins, 0.05)) + 1e-3
        self.limits = np.quantile(np.append(mistakes, 0), _GATES).clip(narrowest).tolist()

        unsure = margins < self.limits[-1]
        order = np.random.default_rng(settings.seed).permutation(len(margins))
        n_to_encode = max(_SAMPLE_ROWS, _ROWS_PER_CLASS * len(rows.labels))
        sample = np.sort(order[unsure[order].cumsum() <= n_to_encode])
        encoded = sample[unsure[sample]]

        self.encoder = Encoder.of(settings)
        n_tokens = min(_MAX_TOKENS, settings.encoder_max_tokens)
        n_last = math.ceil(_END_SHARE * n_tokens)
        self.encoder.pin = replace(self.encoder.pin, max_tokens=n_tokens, end_tokens=n_last)
        part = rows.take(first.rows[encoded])
        vectors = self.encoder.vectors(part.inputs.texts)
        self.encoded_rows = replace(part, inputs=part.inputs.with_prepared("encoder", vectors))
        scorer = MemberScorer(settings, CPU, None, self.encoded_rows, SECOND_OPINIONS)
        second = scorer.run(len(part))

        both = torch.zeros(1 + len(SECOND_OPINIONS), *scores.shape)
        both[0] = first.scores[0]
        # With times, the earliest rows are never held out, so they get no second opinion.
        both[1:, encoded[second.rows]] = second.scores
        self.scored = MemberScores(both[:, sample], *(field[sample] for field in first[1:]))

    def behind_gate(self, limit: float) -> _Trial:
        scores = self.scored.scores.clone()
        scores[1:] *= torch.from_numpy(gate_openness(scores[0].numpy(), limit))[:, None]
        evaluator = BlendEvaluator(self.settings, self.rows, self.scored._replace(scores=scores))
        return _Trial(limit, evaluator, evaluator.blend(0)[2].overall["accuracy"])

    def added_to(self, model: Model, trial: _Trial) -> tuple[Model, HeldOut]:
        """Refit the encoder's part on the whole sample, and blend it into the n-gram `model`."""
        blend, held_out, metrics = trial.evaluator.blend(0)
        ngram_weight, *weights = blend.weights.tolist()
        design = DesignMatrix.fit(self.settings, CPU, None, self.encoded_rows)
        block = design.featurizers[1]
        assert isinstance(block, EncoderFeaturizer)
        table = np.zeros((block.n_features, len(model.bias)), np.float32)
        for number, outputs, solution in design.solve(SECOND_OPINIONS):
            table[:, outputs] += weights[number] * solution.linear.table.numpy()
        # An encoder that the blend has no use for is never run.
        limit = trial.limit * ngram_weight if any(weights) else 0.0
        model.featurizers.insert(1, replace(block, encoder=self.encoder, gate=limit))
        model.weights *= ngram_weight
        model.weights = np.insert(model.weights, model.featurizers[0].n_features, table, axis=0)
        model.bias = (ngram_weight * model.bias + blend.bias).astype(np.float32)
        nonzero = model.result.nonzero_weights + int(np.count_nonzero(table))
        model.result = replace(model.result, nonzero_weights=nonzero)

        report = model.details.search
        assert report is not None
        margins = margins_of(self.scored.scores[0].numpy())
        share = float(np.mean(margins < trial.limit)) if limit else 0.0
        report["chosen"] += (
            f", and the encoder for the {share:.0%} of texts that they are least sure of"
        )
        report["encoder"] = {"share": share, "rows": len(self.encoded_rows)}
        blended = cross_validation_report(trial.evaluator, self.rows, [], metrics)
        report["cv"], report["folds"]["blend"] = blended["cv"], blended["folds"]["blend"]
        return model, held_out
