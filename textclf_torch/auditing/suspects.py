"""Find where out-of-fold predictions disagree with the labels: suspects and confused classes.

A suspect is a training row whose label is not the likeliest one, according to models that were not
trained on that row.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix, triu

from textclf_torch._core.copies import normalize_text
from textclf_torch._core.labels import indicator
from textclf_torch.auditing.cross_validator import (
    FEW_ROWS,
    LOOSE_TOLERANCE,
    CrossValidator,
    class_sizes,
)
from textclf_torch.auditing.label_noise import TINY, DisputeRule, likely_wrong
from textclf_torch.data.splits import Split
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.settings.fit import ENCODER_SETTINGS, TextSettings
from textclf_torch.training.featurizing import prepare
from textclf_torch.training.rows import LabelledRows

# The number of terms that are listed as the reasons for a suspect.
_WORDS = 4
# Two suspects are worded alike if their texts' words, or their listed terms, have a Jaccard index
# of at least _ALIKE. Only the first _WORDS_COMPARED words of a text count.
_ALIKE = 0.5
_WORDS_COMPARED = 200
# Two classes are listed as confused if the model mixes them up at least _MIN_MISTAKES times, and on
# at least _MIN_SHARE of their rows.
_MIN_MISTAKES = 10
_MIN_SHARE = 0.08
_MAX_PAIRS = 10
_EXAMPLES_PER_CLASS = 2


@dataclass(frozen=True)
class Suspect:
    """A row whose label the model disputes. `index` is its position among the training rows.

    `probability` is the model's probability of the given label, and `likelier_probability` that of
    its own choice, `likelier`. `words` are the terms that favour `likelier`, strongest first.

    For a multilabel row, `likelier` is the row's list of labels with the disputed ones added or
    removed. `likelier_probability` is then the probability that the most disputed label should be
    added or removed, and `probability` is 1 minus that.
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
    """Return the suspects, starting with those whose given label is least probable.

    `first` holds the out-of-fold probabilities of a first cross-validation, shape (rows, labels).
    We cross-validate again, with different folds, and without training on the rows that `first`
    shows to be likely wrong. The two rounds' probabilities are combined by their geometric mean.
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
    # The model cannot judge a class that has very few rows, so those suspects come last.
    order = np.lexsort((disputes.probability, ~disputes.judged))
    names = np.array(rows.labels.names, dtype=object)

    def suspect(row: int) -> Suspect:
        label = disputes.label[row]
        probability = float(disputes.probability[row])
        if rows.labels.multilabel:
            changes = rule.disputed_labels(rows.targets[row], probabilities[row])
            changes &= (rule.sizes >= FEW_ROWS) | (np.arange(len(names)) == label)
            likelier = names[rows.targets[row] ^ changes].tolist()
            chance = 1 - probability
        else:
            likelier = names[label]
            chance = float(probabilities[row, label])
        return Suspect(row, likelier, probability, chance, bool(likely[row]), words[row])

    return [suspect(row) for row in order.tolist() if row in words]


def _second_opinion(rows: LabelledRows, validator: CrossValidator) -> np.ndarray:
    """Return a mask of the rows that the default logistic model finds likely wrong.

    Other models, such as an SVM or Naive Bayes, make confident mistakes that would pass for label
    noise. So their suspects count as likely wrong only if the logistic model agrees.
    """
    names = ["device", "seed", "verbose", "threshold", "group_duplicates", "numeric", "categorical"]
    names += ["text_pair", *ENCODER_SETTINGS]
    kept = {name: getattr(validator.settings, name) for name in names}
    settings = TextSettings(**kept, tolerance=LOOSE_TOLERANCE)
    shared = {kind: part for kind, part in rows.inputs.prepared.items() if kind != "ngrams"}
    inputs = prepare(settings, replace(rows.inputs, prepared=shared), rows.labels.n_outputs)
    rows = replace(rows, inputs=inputs)
    probabilities = replace(validator, settings=settings).probabilities(rows, "a second opinion")
    return likely_wrong(rows.targets, probabilities, DisputeRule(rows.targets, probabilities))


def _geometric_mean(first: np.ndarray, second: np.ndarray, rows: LabelledRows) -> np.ndarray:
    """Return the geometric mean of two arrays of probabilities, normalised to probabilities."""
    mean = np.sqrt(first * second) + TINY
    if rows.labels.multilabel:
        return mean / (np.sqrt((1 - first) * (1 - second)) + mean)
    return mean / mean.sum(1)[:, None]


def _words(model: Model, rows: LabelledRows, proposed: np.ndarray) -> list[list[str]]:
    """Return each row's terms that most favour its `proposed` label over its given label."""
    if not len(rows):
        return []
    ranked: list[list[tuple[float, str]]] = [[] for _ in range(len(rows))]
    for featurizer, matrix, table in _named_blocks(model, rows.inputs):
        if model.decision.link == "binary":
            table = np.hstack([np.zeros_like(table), table])
        # These two give the row and the term of each stored value of the CSR matrix.
        row = np.repeat(np.arange(len(rows)), np.diff(matrix.indptr))
        terms = matrix.indices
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
    """Return the part of `text` that was hashed into `bucket`, or `name` if none is found."""
    return next((text[a:b] for column, a, b in featurizer.spans(text) if column == bucket), name)


def _named_blocks(model: Model, inputs: Inputs) -> Iterator[tuple[Any, csr_matrix, np.ndarray]]:
    """Yield (featurizer, term matrix of `inputs`, term weights) for each featurizer with terms."""
    for featurizer, weights in zip(model.featurizers, model.weights_by_block(), strict=True):
        if len(table := featurizer.term_weights(weights)):
            terms = getattr(featurizer, "term_matrix", featurizer.transform)(inputs)
            yield featurizer, csr_matrix(terms), table


class _Pattern(NamedTuple):
    """The parts of a suspect that `varied` compares.

    `labels` is the pair of its given and likelier labels, `terms` are the terms that favour the
    likelier label, and `words` are the words of its text.
    """

    labels: str
    terms: set[str]
    words: set[str]

    def is_worded_like(self, other: "_Pattern") -> bool:
        pairs = (self.terms, other.terms), (self.words, other.words)
        return any(a and len(a & b) >= _ALIKE * len(a | b) for a, b in pairs)


def varied(suspects: Sequence[dict[str, Any]], most: int) -> list[list[dict[str, Any]]]:
    """Group similar suspects, so that one recurring mistake cannot fill the report's list.

    `suspects` are rows of suspects.csv, worst first. The suspects of a group have the same given
    label, the same likelier label and similar wording. Up to `most` groups are returned, in rounds:
    the worst group of each (given, likelier) pair of labels, then the second worst, and so on.
    """
    waiting = {
        rank: _Pattern(
            repr((suspect["label"], suspect["likelier_label"])),
            set(suspect["words"]),
            set(normalize_text(suspect["text"]).split(maxsplit=_WORDS_COMPARED)[:_WORDS_COMPARED]),
        )
        for rank, suspect in enumerate(suspects)
    }
    groups: list[list[dict[str, Any]]] = []
    shown: Counter[str] = Counter()
    while waiting and len(groups) < most:
        first = min(waiting, key=lambda rank: shown[waiting[rank].labels])
        pattern = waiting.pop(first)
        alike = [
            rank
            for rank, other in waiting.items()
            if other.labels == pattern.labels and pattern.is_worded_like(other)
        ]
        for rank in alike:
            del waiting[rank]
        shown[pattern.labels] += 1
        groups.append([suspects[rank] for rank in (first, *alike)])
    return groups


@dataclass(frozen=True)
class ConfusedPair:
    """Two classes that the model often mistakes for each other.

    Each list has an entry for each of the two `labels`: its number of `rows`, how many of those
    were `mistaken` for the other class, and the indices of some `examples`. `share` is mistaken /
    rows, averaged over the two classes.
    """

    labels: tuple[int, int]
    rows: list[int]
    mistaken: list[int]
    share: float
    examples: list[list[int]]


def confused_pairs(
    targets: np.ndarray, decided: np.ndarray, probabilities: np.ndarray
) -> list[ConfusedPair]:
    """Return the pairs of classes that the `decided` labels mix up most, worst first.

    A row counts as a mistake between a and b if its true label a was missed, and b was wrongly
    predicted.
    """
    n_labels = probabilities.shape[1]
    sizes = class_sizes(targets, n_labels)
    gold, predicted = indicator(targets, n_labels), indicator(decided, n_labels)
    missed, extra = gold & ~predicted, predicted & ~gold
    taken = (csr_matrix(missed, dtype=np.int64).T @ csr_matrix(extra, dtype=np.int64)).tocsr()
    both = triu(taken + taken.T).tocoo()
    large_enough = np.minimum(sizes[both.row], sizes[both.col]) >= FEW_ROWS
    often = (both.data >= _MIN_MISTAKES) & large_enough
    pairs = []
    for a, b in zip(both.row[often].tolist(), both.col[often].tolist(), strict=True):
        share = float(taken[a, b] / sizes[a] + taken[b, a] / sizes[b]) / 2
        if share >= _MIN_SHARE:
            pairs.append((share, a, b))

    def examples(a: int, b: int) -> list[int]:
        """Return the rows of class a that were predicted as b, taking those with the highest P(a).

        The rows with a low P(a) are already listed as suspects.
        """
        rows = np.flatnonzero(missed[:, a] & extra[:, b])
        return rows[
            np.argsort(-probabilities[rows, a], kind="stable")[:_EXAMPLES_PER_CLASS]
        ].tolist()

    def pair(share: float, a: int, b: int) -> ConfusedPair:
        rows = sizes[[a, b]].tolist()
        mistaken = [int(taken[a, b]), int(taken[b, a])]
        return ConfusedPair((a, b), rows, mistaken, share, [examples(a, b), examples(b, a)])

    return [pair(share, a, b) for share, a, b in sorted(pairs, reverse=True)[:_MAX_PAIRS]]
