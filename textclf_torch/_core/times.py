"""A column of times as numbers. Its spelling is decided once, from all its cells."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch._core.groups import cells_of
from textclf_torch.errors import InputError

# A date's parts are matched with spaces between them, whatever separates them in the cell.
_NUMERIC = "%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%m %Y"
_NAMED = "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%b %Y"
_JOINED = {8: ("%Y%m%d", "%d%m%Y", "%m%d%Y"), 6: ("%Y%m", "%m%Y", "%d%m%y", "%m%d%y", "%y%m%d")}
_WEEKDAY = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ")
_CLOCK = re.compile(
    r"(?i)(?:[ T]|, )(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([ap]m)? ?(?:utc|gmt|z)?([+-][\d:]+)?"
)
_LONGEST = 100


def time_numbers(times: Any, n_rows: int, time_format: str | None = None) -> np.ndarray:
    """Return numbers as they are, or dates as seconds. A time with no zone is taken as UTC.

    `time_format` is as for `strptime`, or "number".
    """
    if isinstance(times, np.ndarray) and times.dtype.kind == "f" and np.isfinite(times).all():
        return np.array(cells_of(times, n_rows, "times"), float)
    cells = cells_of(times, n_rows, "times")
    texts = [cell.isoformat() if isinstance(cell, date) else str(cell).strip() for cell in cells]
    distinct = list(dict.fromkeys(texts))
    found = _as_told(distinct, time_format) if time_format else _as_found(distinct)
    return np.array(list(map(dict(zip(distinct, found, strict=True)).get, texts)), float)


def _as_told(texts: list[str], time_format: str) -> list[float]:
    found = []
    for text in texts:
        try:
            number = float(text) if time_format == "number" else _parsed(text, time_format)
        except (ValueError, re.error):
            number = np.nan
        if not np.isfinite(number):
            raise InputError(f'The time "{shorten(text)}" does not fit `{time_format=}`.')
        found.append(number)
    return found


def _parsed(text: str, time_format: str) -> float:
    if text.isdigit():
        # A spreadsheet drops the 0 of 01022024, and strptime would take it for 10 February.
        text = text.zfill(len(date(2000, 1, 1).strftime(time_format)))
    return _seconds(datetime.strptime(text, time_format))


def _as_found(texts: list[str]) -> list[float]:
    numbers = _leading(float, texts)
    if len(numbers) == len(texts):
        _refuse_dates_in_disguise(texts, numbers)
        return numbers
    if len(iso := _leading(_iso, texts)) == len(texts):
        return iso
    readings = {form: _dates(texts, form) for form in _NUMERIC + _NAMED}
    whole = {tuple(found): form for form, found in readings.items() if len(found) == len(texts)}
    if len(whole) > 1:
        (first, one), (second, other), *_ = whole.items()
        text = next(text for text, a, b in zip(texts, first, second, strict=True) if a != b)
        raise _in_doubt(text, one, other)
    if not whole:
        # The reading that got furthest stopped at the culprit.
        text = texts[max(map(len, [numbers, *readings.values()]))]
        raise InputError(
            f'The time "{shorten(text)}" cannot be read. Give every row a number, or every row a '
            "date in one spelling, such as 2024-03-31 14:05. Name any other with `time_format`."
        )
    return list(next(iter(whole)))


def _refuse_dates_in_disguise(texts: list[str], numbers: list[float]) -> None:
    """Refuse numbers such as 31012024 and 11.2023, if as dates they come in another order."""
    width = max(map(len, texts), default=0)
    forms = _JOINED.get(width + width % 2, ()) if all(map(str.isdigit, texts)) else ()
    readings = {form: _leading(lambda text: _parsed(text, form), texts) for form in forms}  # noqa: B023
    readings |= {form: _dates(texts, form) for form in ("%m %Y", "%Y %m")}
    years = _iso("1950-01-01"), _iso("2070-01-01")
    ordered = {
        form: bool((np.diff(np.array(found)[np.argsort(numbers, kind="stable")]) >= 0).all())
        for form, found in readings.items()
        if found and len(found) == len(texts) and years[0] < min(found) <= max(found) < years[1]
    }
    if ordered and not any(ordered.values()) and min(map(len, texts)) >= width - 1:
        raise _in_doubt(texts[0], "number", next(iter(ordered)))


def _in_doubt(text: str, *forms: str) -> InputError:
    mark = re.search(r"\W|$", text)[0]  # type: ignore[index]
    choices = " or ".join(f'`time_format="{form.replace(" ", mark)}"`' for form in forms)
    return InputError(
        f'Times such as "{shorten(text)}" can be read in two ways. Say which, as in {choices}, '
        "followed by %H:%M or the like if they have a time of day."
    )


def _leading(read: Any, texts: Iterable[str]) -> list[float]:
    """Return the values of the texts up to the first that cannot be read."""
    found = []
    with suppress(ValueError, OverflowError):
        for text in texts:
            if not np.isfinite(value := read(text)):
                break
            found.append(value)
    return found


def _dates(texts: list[str], form: str) -> list[float]:
    def read(text: str) -> float:
        day, clock = _WEEKDAY.sub("", " ".join(text[:_LONGEST].split())), "00:00"
        if found := _CLOCK.search(day):
            hour, rest, half, zone = found.groups("")
            hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
            day, clock = day[: found.start()] + day[found.end() :], f"{hours:02}{rest}{zone}"
        # A month's name counts by its first three letters.
        parts = [one[:3] if one.isalpha() else one for one in re.split(r"[-/., ]+", day.strip("."))]
        parts += ["1"] * (form == "%Y %m %d" and len(parts) == 2)
        return _iso(f"{datetime.strptime(' '.join(parts), form).date()}T{clock}")

    return _leading(read, texts)


def _iso(text: str) -> float:
    return _seconds(datetime.fromisoformat(text.removesuffix(" UTC")))


def _seconds(time: datetime) -> float:
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
