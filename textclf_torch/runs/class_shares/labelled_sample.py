"""Match the user's labelled rows with the corpus, and check that they are a random sample of it.

No check can prove that. These catch the usual ways of getting it wrong: rows of another corpus,
rows that were picked for being hard or for their class, and rows from one end of the file.
"""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, bdtrc

from textclf_torch._core.copies import normalize_text
from textclf_torch._core.formatting import count_of, shorten, warn
from textclf_torch._core.labels import indicator
from textclf_torch.data import Corpus, iter_texts
from textclf_torch.data.readers.request import CHUNK_ROWS
from textclf_torch.errors import InputError
from textclf_torch.model.decision import Predictions
from textclf_torch.model.files import find_model
from textclf_torch.runs.class_shares.corpus_pass import (
    CONFIDENCE_BINS,
    CorpusPass,
    confidence_bins,
)
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.history import History
from textclf_torch.runs.run_folder import config_of

# A truly random sample fails these checks with at most this probability.
_FALSE_ALARMS = 1e-4
# A spreadsheet may alter a few texts, so this share of the labelled rows need not be found.
_MOST_UNFOUND = 0.1
_ADVICE = (
    "Label the rows of sample.csv from the top, without skipping any. If your rows are random all "
    "the same, set `check_sample=False`."
)


class MatchedSample(NamedTuple):
    """The indices of the labelled `rows` to use, and the number of each one's value of `by`.

    `positions` has the places in the corpus of the rows whose text occurs there only once.
    """

    rows: np.ndarray
    values: np.ndarray
    positions: np.ndarray


def match_sample(
    labelled: Corpus, corpus: CorpusPass, by: str | None, check: bool
) -> MatchedSample:
    """Find each labelled row in the corpus. A row that was given twice counts once."""
    used: Counter[str] = Counter()
    rows, values, positions = [], [], []
    n_unfound = n_repeated = 0
    cells = labelled.columns.get(by or "")
    for row, text in enumerate(map(normalize_text, labelled.texts)):
        found = corpus.found.get(text, [])
        value = corpus.number_of(cells[row]) if cells else None
        used[text] += 1
        if used[text] > max(len(found), 1):
            n_repeated += 1
            continue
        n_unfound += not found
        if len(found) == 1:
            positions.append(found[0].position)
        if found and (value is None or len(found) == 1):
            # A spreadsheet may have turned 2024-01 into Jan-24, so the corpus's own cell is safer.
            value = found[used[text] - 1].value
        if value is not None or by is None:
            rows.append(row)
            values.append(value or 0)
    if n_repeated:
        warn(f"Left out {count_of(n_repeated, 'labelled row')} that repeat another labelled row.")
    if n_unfound > _MOST_UNFOUND * len(labelled) and (check or not rows):
        raise InputError(
            f"{n_unfound:,} of the {len(labelled):,} rows in `labelled` are not in `input`, so "
            f"they are not a sample of this corpus. {_ADVICE}"
        )
    if n_unfound:
        warn(
            f"{n_unfound:,} of the {len(labelled):,} rows in `labelled` were not found in `input`."
        )
    return MatchedSample(np.array(rows), np.array(values), np.array(positions, np.int64))


def require_random(
    sample: MatchedSample, predictions: Predictions | None, corpus: CorpusPass
) -> None:
    """Raise InputError if the sample differs from the corpus by more than chance can explain.

    `predictions` are those of the sample's rows, or None if the model was trained on these rows.
    """
    n_rows, n_sampled = int(corpus.rows.sum()), len(sample.rows)
    # Each entry is a kind of row, with its count in the sample, the number of rows that were
    # counted, and its share of the corpus.
    kinds: list[tuple[str, int, int, float]] = []
    if predictions is not None:
        names = predictions.labels.names
        counts = indicator(predictions.decided, len(names)).sum(0)
        for name, count, total in zip(names, counts, corpus.answers.sum(0), strict=True):
            kinds.append((f'get the answer "{shorten(name)}"', count, n_sampled, total / n_rows))
        below = np.bincount(confidence_bins(predictions), minlength=CONFIDENCE_BINS).cumsum()
        for edge, total in enumerate(corpus.confidences.cumsum()[:-1]):
            kind = f"get a confidence below {(edge + 1) / CONFIDENCE_BINS:g}"
            kinds.append((kind, below[edge], n_sampled, total / n_rows))
    counts = np.bincount(sample.values, minlength=len(corpus.values))
    for value, count, total in zip(corpus.values, counts, corpus.rows, strict=True):
        kinds.append((f'have the value "{shorten(value)}"', count, n_sampled, total / n_rows))
    # Repeated texts have no one position. They may be commoner in one part of the file, which is
    # why the positions are compared only with the two halves of the whole corpus.
    if 2 * len(sample.positions) > n_sampled:
        n_early = int((sample.positions < n_rows // 2).sum())
        n_repeated = n_sampled - len(sample.positions)
        nearest = int(np.clip(n_sampled // 2, n_early, n_early + n_repeated))
        kinds.append(("are in the first half of `input`", nearest, n_sampled, n_rows // 2 / n_rows))
    for kind, count, size, share in kinds:
        tail = min(bdtr(count, size, share), bdtrc(count - 1, size, share) if count else 1)
        if 2 * tail < _FALSE_ALARMS / len(kinds):
            raise InputError(
                f"The rows in `labelled` are not a random sample of `input`: {count / size:.1%} of "
                f"them {kind}, against {share:.1%} of the corpus. {_ADVICE}"
            )


def was_trained_on(labelled: Corpus, model: str, corpus_rows: int) -> bool:
    """Tell whether far more of the labelled rows are training rows than a random sample would have.

    The model fits such rows too well, so they cannot measure its bias. The answer is False if the
    run's training files cannot be read.
    """
    config = config_of(find_model(model).parent)
    if config is None or config.data.streaming:
        return False
    trained: list[str] = []
    with suppress(InputError, OSError), collecting_warnings(shown=False):
        if config.data.history:
            rows = History.read(config.data.history).rows
            trained += [row.text for row in rows if row.chosen != "random"]
        if config.data.train:
            for texts, _ in iter_texts(config.data.train, config.reading, batch_size=CHUNK_ROWS):
                trained += texts
    sampled = {text.strip() for text in labelled.texts}
    n_trained = len(sampled.intersection(map(str.strip, trained)))
    # Even if every training row is in the corpus, a random row is one with only this probability.
    share = min(len(trained) / corpus_rows, 1)
    is_many = n_trained > len(sampled) / 4
    return bool(is_many and bdtrc(n_trained - 1, len(sampled), share) < _FALSE_ALARMS)
