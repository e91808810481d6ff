"""Convert a column of group ids to integers, or a column of times to floats, to split rows by.

A group, such as a customer, has rows that must stay on the same side of a train/test split. A time
column lets the latest rows be held out. Its date format is inferred once, from all of its cells.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from textclf_torch._core.copies import normalize_text
from textclf_torch._core.formatting import shorten
from textclf_torch.errors import InputError

_WHOLE_NUMBER = re.compile(r"-?\d+\.0+")

# These are the date formats that we try. A cell's separators, such as / or -, become spaces first.
_NUMERIC = "%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%m %Y"
_WITH_MONTH_NAME = "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%b %Y"
# These are formats with no separators, as in 20240331, by their number of digits.
_PACKED = {8: ("%Y%m%d", "%d%m%Y", "%m%d%Y"), 6: ("%Y%m", "%m%Y", "%d%m%y", "%m%d%y", "%y%m%d")}
_WEEKDAY = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ")
# Each zone's offset from UTC. IST is left out, because India, Ireland and Israel all use it.
_ZONES = {"utc": "+0", "gmt": "+0", "z": "+0", "wet": "+0", "west": "+1", "bst": "+1", "cet": "+1"}
_ZONES |= {"cest": "+2", "mez": "+1", "mesz": "+2", "eet": "+2", "eest": "+3", "msk": "+3"}
_ZONES |= {"ast": "-4", "adt": "-3", "est": "-5", "edt": "-4", "cst": "-6", "cdt": "-5"}
_ZONES |= {"mst": "-7", "mdt": "-6", "pst": "-8", "pdt": "-7", "akst": "-9", "akdt": "-8"}
_ZONES |= {"hst": "-10", "jst": "+9", "kst": "+9", "aest": "+10", "aedt": "+11"}
# This matches a time of day. Its groups are the hour, :minutes:seconds, am/pm, zone and offset.
_CLOCK = re.compile(
    r"(?i)(?:[ T]|, | at )(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?:([ap])\.?m\.?)? ?"
    rf"(?:({'|'.join(_ZONES)})\b)? ?([+-]\d[\d:]*)?(?: \([\w ]+\))?"
)
_MAX_CHARACTERS = 100


def group_numbers(groups: Any, n_rows: int) -> np.ndarray:
    """Return each row's group as an integer. Groups are numbered from 0, in order of appearance.

    A row whose cell is empty gets a group of its own.
    """
    cells = cells_of(groups, n_rows, "groups")
    names = (normalize_category(group_name(cell)) for cell in cells)
    numbers: dict[str | int, int] = {}
    return np.array(
        [numbers.setdefault(name or row, len(numbers)) for row, name in enumerate(names)], int
    )


def group_name(cell: Any) -> str:
    """Return a cell of a group column as text, or "" if it is None, NaN, NA or NaT."""
    missing = cell is None or (not isinstance(cell, str) and str(cell) in ("nan", "<NA>", "NaT"))
    return "" if missing else str(cell).strip()


def normalize_category(cell: str) -> str:
    """Normalize a categorical cell, so that TRUE equals True, and 3 equals 3.0."""
    text = normalize_text(cell)
    return text.rstrip("0").removesuffix(".") if _WHOLE_NUMBER.fullmatch(text) else text


def cells_of(cells: Any, n_rows: int, name: str) -> list[Any]:
    """Return the argument called `name` as a list, after checking that it has `n_rows` values."""
    if isinstance(cells, str) or not hasattr(cells, "__len__") or len(cells) != n_rows:
        raise InputError(f"`{name}` must have a value for each of the {n_rows:,} rows.")
    return cells.tolist() if hasattr(cells, "tolist") else list(cells)


def time_numbers(times: Any, n_rows: int, time_format: str | None = None) -> np.ndarray:
    """Return a column of times as floats. Numbers stay as they are, and dates become Unix time.

    `time_format` is a `strptime` format or "number", and is inferred if it is None. A time with no
    zone is taken as UTC.
    """
    if isinstance(times, np.ndarray) and times.dtype.kind == "f" and np.isfinite(times).all():
        return np.array(cells_of(times, n_rows, "times"), float)
    cells = cells_of(times, n_rows, "times")
    texts = [cell.isoformat() if isinstance(cell, date) else str(cell).strip() for cell in cells]
    distinct = list(dict.fromkeys(texts))
    values = _parse_as(distinct, time_format) if time_format else _infer_and_parse(distinct)
    value_of = dict(zip(distinct, values, strict=True))
    return np.array(list(map(value_of.get, texts)), float)


def _parse_as(texts: list[str], time_format: str) -> list[float]:
    values = []
    for text in texts:
        try:
            number = float(text) if time_format == "number" else _strptime(text, time_format)
        except (ValueError, re.error):
            number = np.nan
        if not np.isfinite(number):
            raise InputError(
                f'The time "{shorten(text)}" does not fit `{time_format=}`. Correct the value or '
                "the format."
            )
        values.append(number)
    return values


def _strptime(text: str, time_format: str) -> float:
    if text.isdigit():
        # A spreadsheet drops the 0 of 01022024, and strptime would take it for 10 February.
        text = text.zfill(len(date(2000, 1, 1).strftime(time_format)))
    return _seconds(datetime.strptime(text, time_format))


def _infer_and_parse(texts: list[str]) -> list[float]:
    """Parse the texts as numbers, as ISO dates, or in the one date format that fits them all."""
    numbers = _parse_prefix(float, texts)
    if len(numbers) == len(texts):
        _refuse_date_like_numbers(texts, numbers)
        return numbers
    if len(iso := _parse_prefix(_iso, texts)) == len(texts):
        return iso
    readings = {form: _parse_dates(texts, form) for form in _NUMERIC + _WITH_MONTH_NAME}
    valid = {tuple(times): form for form, times in readings.items() if len(times) == len(texts)}
    if len(valid) > 1:
        first, second = list(valid)[:2]
        text = next(text for text, a, b in zip(texts, first, second, strict=True) if a != b)
        raise _ambiguity_error(text, valid[first], valid[second])
    if not valid:
        # The format that got furthest is probably the intended one, so blame the text it failed on.
        text = texts[max(map(len, [numbers, *readings.values()]))]
        raise InputError(
            f'The time "{shorten(text)}" cannot be read. Give every row a number, or every row a '
            "date in one format, such as 2024-03-31 14:05. For other formats, set `time_format`."
        )
    return list(next(iter(valid)))


def _refuse_date_like_numbers(texts: list[str], numbers: list[float]) -> None:
    """Raise InputError if the texts also parse as dates, and sort differently as dates.

    For example, 31012024 is larger than 01022024, but 31 January comes before 1 February.
    """
    width = max(map(len, texts), default=0)
    forms = _PACKED.get(width + width % 2, ()) if all(map(str.isdigit, texts)) else ()
    readings = {form: _parse_prefix(lambda text: _strptime(text, form), texts) for form in forms}  # noqa: B023
    readings |= {form: _parse_dates(texts, form) for form in ("%m %Y", "%Y %m")}
    earliest, latest = _iso("1950-01-01"), _iso("2070-01-01")
    sorts_like_numbers = {
        form: bool((np.diff(np.array(times)[np.argsort(numbers, kind="stable")]) >= 0).all())
        for form, times in readings.items()
        if times and len(times) == len(texts) and earliest < min(times) <= max(times) < latest
    }
    if not sorts_like_numbers or any(sorts_like_numbers.values()):
        return
    # Dates all have the same number of digits, apart from a dropped leading zero.
    if min(map(len, texts)) >= width - 1:
        raise _ambiguity_error(texts[0], "number", next(iter(sorts_like_numbers)))


def _ambiguity_error(text: str, *forms: str) -> InputError:
    separator = re.search(r"\W|$", text)[0]  # type: ignore[index]
    choices = " or ".join(f'`time_format="{form.replace(" ", separator)}"`' for form in forms)
    return InputError(
        f'Times such as "{shorten(text)}" can be read in two ways. Choose the format, as in '
        f"{choices}. If the values include a time of day, add a part such as %H:%M to the format."
    )


def _parse_prefix(read: Callable[[str], float], texts: Iterable[str]) -> list[float]:
    """Parse the texts in order with `read`, and return the values before the first failure."""
    values = []
    with suppress(ValueError, OverflowError):
        for text in texts:
            if not np.isfinite(value := read(text)):
                break
            values.append(value)
    return values


def _parse_dates(texts: list[str], form: str) -> list[float]:
    """Return the Unix times of the dates in the format `form`, up to the first that fails to parse.

    `form` covers only the date. A text may also have a weekday and a time of day.
    """

    def read(text: str) -> float:
        day = _WEEKDAY.sub("", " ".join(text[:_MAX_CHARACTERS].split()))
        clock = "00:00"
        if match := _CLOCK.search(day):
            hour, rest, am_pm, zone_name, offset = match.groups("")
            # ISO 8601 needs two digits for the hours, which GMT+1 and GMT+5:30 lack.
            offset = offset or _ZONES.get(zone_name.lower(), "")
            zone = re.sub(r"(?<=[+-])(?=\d(:|\d\d$|$))", "0", offset)
            hours = int(hour) % 12 if am_pm else int(hour)
            if am_pm.lower() == "p":
                hours += 12
            day = f"{day[: match.start()]} {day[match.end() :]}".strip()
            clock = f"{hours:02}{rest}{zone}"
        # Only the first three letters of a month's name are compared.
        parts = re.split(r"[-/., ]+", day.strip("."))
        parts = [part[:3] if part.isalpha() else part for part in parts]
        if form == "%Y %m %d" and len(parts) == 2:
            parts.append("1")  # A month such as 2024-03 stands for its first day.
        return _iso(f"{datetime.strptime(' '.join(parts), form).date()}T{clock}")

    return _parse_prefix(read, texts)


def _iso(text: str) -> float:
    return _seconds(datetime.fromisoformat(text.removesuffix(" UTC")))


def _seconds(time: datetime) -> float:
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
