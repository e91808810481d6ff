"""Compare an updated run with the round before it, and forecast what further rounds would gain."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import warn
from textclf_torch.data import Corpus
from textclf_torch.errors import InputError
from textclf_torch.evaluation import Evaluation, compare
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.model.files import find_model
from textclf_torch.model.run_result import Forecast, Round
from textclf_torch.runs.comparison import read_system
from textclf_torch.runs.rows.dataset import inputs_of
from textclf_torch.runs.rows.history import History
from textclf_torch.runs.saved_model import load_model
from textclf_torch.settings.run_config import RunConfig

# Further rounds are "likely" to help if two of them should gain the first of these scores, and
# "unlikely" if even an optimistic forecast is below the second.
_WORTH_A_ROUND, _WORTH_TWO_ROUNDS = 0.01, 0.02
# The optimistic forecast is this many standard errors above the expected one.
_OPTIMISM = 1.0
# The half-width of a 95% interval, in standard errors.
_HALF_WIDTH = 1.96


def first_round(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entry of `rounds` for a run of train, from the content of its metrics.json."""
    data, test = metrics["data"], metrics.get("test", {})
    metric = _metric(data["multilabel"], data.get("ordered", False))
    entry = Round(1, data["train_rows"], data["test_rows"], metric, test.get(metric))
    return entry._replace(interval=test.get("intervals", {}).get(metric))._asdict()


def rounds_so_far(
    config: RunConfig,
    folder: Path,
    train_rows: int,
    test: Evaluation | None,
    test_rows: Iterable[Corpus],
) -> list[Round]:
    """Return the earlier rounds, and then this one with its gain on its own test rows."""
    history = History.read(config.data.history or "")
    *earlier, changes = history.rounds
    rounds = [Round(**_with_intervals(entry)) for entry in earlier]
    entry = Round(len(rounds) + 1, train_rows, 0, rounds[-1].metric, **changes)
    if test is None:
        return [*rounds, entry]
    metric = _metric(test.multilabel, bool(config.fit.label_order))
    entry = entry._replace(
        test_rows=test.rows,
        metric=metric,
        score=test.scores[metric],
        interval=test.intervals.get(metric),
    )
    # Test rows that were split off only now may have been training rows of the previous model.
    is_split_anew = config.data.held_out_share and not history.has_test_rows
    if is_split_anew and rounds[-1].train_rows:
        return [*rounds, entry]
    try:
        answers = _previous_answers(history.previous, test_rows, config.fit.device)
    except InputError as error:
        warn(f"This round could not be compared with the previous one. {error}")
        return [*rounds, entry]
    now = read_system("now", folder)
    now = replace(now, order=test.names if config.fit.label_order else None)
    options: dict[str, Any] = config.scoring.arguments | {
        "resamples": config.scoring.resamples or 1000
    }
    before = replace(now, name="before", predicted_labels=answers)
    comparison = compare([now, before], metric=metric, **options)
    pair = comparison.pairs[0]
    if rounds[-1].score is None:
        interval = comparison.systems[1].intervals.get(metric)
        rounds[-1] = rounds[-1]._replace(score=pair.score_b, interval=interval, test_rows=test.rows)
    gain = {"gain": pair.difference, "gain_interval": pair.interval, "p_value": pair.permutation_p}
    return [*rounds, entry._replace(previous_score=pair.score_b, **gain)]  # type: ignore[arg-type]


def forecast(rounds: Sequence[Round], round_rows: int) -> Forecast | None:
    """Forecast the gain of two more rounds, or return None if no round of new rows was measured.

    A score rises about in step with the logarithm of the number of training rows. We take the slope
    of that line from the latest rounds, going back until the rows have doubled. Each gain was
    measured on paired rows, so a test set that grew between rounds does no harm. The next rounds
    are assumed to be as large as the last, and to have at least `round_rows` rows.
    """
    n_rows = rounds[-1].train_rows
    gain = growth = 0.0
    errors, sizes = [], []
    for before, after in zip(rounds[-2::-1], rounds[::-1], strict=False):
        if after.gain is None or after.gain_interval is None or growth >= math.log(2):
            break
        if after.train_rows > before.train_rows > 0:
            gain += after.gain
            growth += math.log(after.train_rows / before.train_rows)
            errors.append((after.gain_interval.high - after.gain_interval.low) / 2 / _HALF_WIDTH)
            sizes.append(after.train_rows - before.train_rows)
    if not errors:
        return None
    more_rows = 2 * max(sizes[0], round_rows)
    scale = math.log(1 + more_rows / n_rows) / growth
    # With no change in any answer the interval has no width, though one more test row could differ.
    error = max(math.hypot(*errors), 1 / max(rounds[-1].test_rows, 1))
    room = 1 - (rounds[-1].score or 0)
    expected = min(max(gain * scale, 0), room)
    optimistic = min((max(gain, 0) + _OPTIMISM * error) * scale, room)
    if expected >= _WORTH_A_ROUND and gain > _OPTIMISM * error:
        return Forecast("likely", more_rows, expected, optimistic)
    verdict = (
        "unlikely" if optimistic < _WORTH_TWO_ROUNDS and expected < _WORTH_A_ROUND else "unclear"
    )
    return Forecast(verdict, more_rows, expected, optimistic)


def _metric(multilabel: bool, ordered: bool) -> str:
    if ordered:
        return "quadratic_kappa"
    return "micro_f1" if multilabel else "accuracy"


def _with_intervals(entry: dict[str, Any]) -> dict[str, Any]:
    names = [name for name in ("interval", "gain_interval") if entry[name]]
    return entry | {name: Interval(*entry[name]) for name in names}


def _previous_answers(run: str, test_rows: Iterable[Corpus], device: str) -> list[Any]:
    model = load_model(find_model(run), "cpu" if device == "cpu" else "auto")
    answers = []
    for rows in test_rows:
        if missing := model.other_columns.keys() - rows.columns.keys():
            raise InputError(f'Its model needs the column "{min(missing)}", which is not read now.')
        for start in range(0, len(rows), model.batch_rows):
            batch = rows.take(range(start, min(start + model.batch_rows, len(rows))))
            answers += model.predict(inputs_of(batch, model.other_columns)).served
    return answers
