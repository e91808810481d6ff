"""Suspect labels: rows whose label is not the likeliest for models that never saw them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch.auditing.cross_validator import FEW_ROWS, LOOSE_TOLERANCE, CrossValidator
from textclf_torch.auditing.label_noise import TINY, DisputeRule, likely_wrong
from textclf_torch.data.splits import Split
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.settings.fit import ENCODER_SETTINGS, TextSettings
from textclf_torch.training.featurizing import prepare
from textclf_torch.training.rows import LabelledRows

_WORDS = 4


@dataclass(frozen=True)
class Suspect:
    """`index` is the row's position. `words` are the terms that favour `likelier`, strongest first.

    For a multilabel row, `likelier` is its list of labels with the disputed ones flipped. The two
    probabilities are then those of the most disputed label, as it stands and when flipped.
    """

    index: int
    likelier: str | list[str]
    probability: float
    likelier_probability: float
    likely_wrong: bool
    words: list[str]


def find_suspects(
    rows: LabelledRows, validator: CrossValidator, first: np.ndarray
) -> list[Suspect]:
    """Return the suspects, worst first, given the (n, k) out-of-fold probabilities in `first`.

    A second round of folds trains without the rows that `first` shows to be likely wrong. Its
    probabilities and those of `first` are combined by their geometric mean.
    """
    rule = DisputeRule(rows.targets, first)
    trusted = ~likely_wrong(rows.targets, first, rule)
    splits = validator.covering_splits(rows, shift=1)
    splits = [Split(train[trusted[train]], held) for train, held in splits]
    probabilities = first.copy()
    words: dict[int, list[str]] = {}
    for (_, held), _, part, model in validator.folds(rows, splits, "checking the labels"):
        probabilities[held] = _geometric_mean(first[held], model.probabilities(part.inputs), part)
        disputes = rule.apply(part.targets, probabilities[held])
        disputed = np.flatnonzero(disputes.disputed)
        terms = _words(model, part.take(disputed), disputes.label[disputed])
        words.update(zip(held[disputed].tolist(), terms, strict=True))
    disputes = rule.apply(rows.targets, probabilities)
    likely = likely_wrong(rows.targets, probabilities, rule)
    if likely.any() and (validator.settings.model, validator.settings.loss) != ("logistic", "auto"):
        likely &= _second_opinion(rows, validator)
    # A model cannot judge a class that it has hardly seen, so such rows come last.
    order = np.lexsort((disputes.probability, ~disputes.judged))
    names = np.array(rows.labels.names, dtype=object)

    def suspect(row: int) -> Suspect:
        label, probability = disputes.label[row], float(disputes.probability[row])
        if rows.labels.multilabel:
            changes = rule.disputed_labels(rows.targets[row], probabilities[row])
            changes &= (rule.sizes >= FEW_ROWS) | (np.arange(len(names)) == label)
            likelier, chance = names[rows.targets[row] ^ changes].tolist(), 1 - probability
        else:
            likelier, chance = names[label], float(probabilities[row, label])
        return Suspect(row, likelier, probability, chance, bool(likely[row]), words[row])

    return [suspect(row) for row in order.tolist() if row in words]


def _second_opinion(rows: LabelledRows, validator: CrossValidator) -> np.ndarray:
    """Return the rows that the default model finds likely wrong, (n,).

    Models that are not fitted by likelihood make confident mistakes, which would pass for noise.
    """
    names = (
        "device",
        "seed",
        "verbose",
        "threshold",
        "group_duplicates",
        *("numeric", "categorical", *ENCODER_SETTINGS),
    )
    kept = {name: getattr(validator.settings, name) for name in names}
    settings = TextSettings(**kept, tolerance=LOOSE_TOLERANCE)
    shared = {kind: part for kind, part in rows.inputs.prepared.items() if kind != "ngrams"}
    inputs = prepare(settings, replace(rows.inputs, prepared=shared), rows.labels.n_outputs)
    rows = replace(rows, inputs=inputs)
    probabilities = replace(validator, settings=settings).probabilities(rows, "a second opinion")
    return likely_wrong(rows.targets, probabilities, DisputeRule(rows.targets, probabilities))


def _geometric_mean(one: np.ndarray, other: np.ndarray, rows: LabelledRows) -> np.ndarray:
    mean = np.sqrt(one * other) + TINY
    if rows.labels.multilabel:
        return mean / (np.sqrt((1 - one) * (1 - other)) + mean)
    return mean / mean.sum(1)[:, None]


def _words(model: Model, rows: LabelledRows, proposed: np.ndarray) -> list[list[str]]:
    """Return each row's terms that add most to the likelier label's lead over the given one."""
    ranked: list[list[tuple[float, str]]] = [[] for _ in range(len(rows))]
    for featurizer, matrix, table in _named_blocks(model, rows.inputs) if len(rows) else ():
        if model.decision.link == "binary":
            table = np.hstack([np.zeros_like(table), table])
        row, terms = np.repeat(np.arange(len(rows)), np.diff(matrix.indptr)), matrix.indices
        lead = table[terms, proposed[row]]
        if rows.labels.multilabel:
            lead = np.where(rows.targets[row, proposed[row]], -lead, lead)
        else:
            lead = lead - table[terms, rows.targets[row]]
        shares = lead * matrix.data
        order = np.lexsort((-shares, row))
        best = order[(np.arange(len(row)) - matrix.indptr[row] < _WORDS) & (shares[order] > 0)]
        names = featurizer.term_names(terms[best])
        if featurizer.kind == "ngrams" and featurizer.settings.n_buckets:
            places = zip(row[best], terms[best], names, strict=True)
            names = [_as_written(featurizer, rows.inputs.texts[at], *term) for at, *term in places]
        for entry, name in zip(best, names, strict=True):
            ranked[row[entry]].append((-shares[entry], name))
    return [[name for _, name in sorted(terms)[:_WORDS]] for terms in ranked]


def _as_written(featurizer: Any, text: str, bucket: int, name: str) -> str:
    """Return the words of a text that were hashed into a bucket."""
    return next((text[a:b] for column, a, b in featurizer.spans(text) if column == bucket), name)


def _named_blocks(model: Model, inputs: Inputs) -> Iterator[tuple[Any, csr_matrix, np.ndarray]]:
    """Yield each block whose columns are named terms, with the rows' terms and their weights."""
    for featurizer, weights in zip(model.featurizers, model.weights_by_block(), strict=True):
        if len(table := featurizer.term_weights(weights)):
            terms = getattr(featurizer, "term_matrix", featurizer.transform)(inputs)
            yield featurizer, csr_matrix(terms), table
