"""Convert a column of times to numbers. Its format is inferred once, from all its cells."""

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
_WITH_MONTH_NAME = "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%b %Y"
_PACKED = {8: ("%Y%m%d", "%d%m%Y", "%m%d%Y"), 6: ("%Y%m", "%m%Y", "%d%m%y", "%m%d%y", "%y%m%d")}
_WEEKDAY = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ")
# Each zone's offset from UTC. IST is left out, because India, Ireland and Israel all use it.
_ZONES = {"utc": "+0", "gmt": "+0", "z": "+0", "wet": "+0", "west": "+1", "bst": "+1", "cet": "+1"}
_ZONES |= {"cest": "+2", "mez": "+1", "mesz": "+2", "eet": "+2", "eest": "+3", "msk": "+3"}
_ZONES |= {"ast": "-4", "adt": "-3", "est": "-5", "edt": "-4", "cst": "-6", "cdt": "-5"}
_ZONES |= {"mst": "-7", "mdt": "-6", "pst": "-8", "pdt": "-7", "akst": "-9", "akdt": "-8"}
_ZONES |= {"hst": "-10", "jst": "+9", "kst": "+9", "aest": "+10", "aedt": "+11"}
_CLOCK = re.compile(
    r"(?i)(?:[ T]|, | at )(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?:([ap])\.?m\.?)? ?"
    rf"(?:({'|'.join(_ZONES)})\b)? ?([+-]\d[\d:]*)?(?: \([\w ]+\))?"
)
_MAX_CHARACTERS = 100


def time_numbers(times: Any, n_rows: int, time_format: str | None = None) -> np.ndarray:
    """Return numbers as they are, or dates as seconds. A time with no zone is taken as UTC.

    `time_format` is as for `strptime`, or "number".
    """
    if isinstance(times, np.ndarray) and times.dtype.kind == "f" and np.isfinite(times).all():
        return np.array(cells_of(times, n_rows, "times"), float)
    cells = cells_of(times, n_rows, "times")
    texts = [cell.isoformat() if isinstance(cell, date) else str(cell).strip() for cell in cells]
    distinct = list(dict.fromkeys(texts))
    values = _parse_as(distinct, time_format) if time_format else _infer_and_parse(distinct)
    return np.array(list(map(dict(zip(distinct, values, strict=True)).get, texts)), float)


def _parse_as(texts: list[str], time_format: str) -> list[float]:
    values = []
    for text in texts:
        try:
            number = float(text) if time_format == "number" else _strptime(text, time_format)
        except (ValueError, re.error):
            number = np.nan
        if not np.isfinite(number):
            raise InputError(f'The time "{shorten(text)}" does not fit `{time_format=}`.')
        values.append(number)
    return values


def _strptime(text: str, time_format: str) -> float:
    if text.isdigit():
        # A spreadsheet drops the 0 of 01022024, and strptime would take it for 10 February.
        text = text.zfill(len(date(2000, 1, 1).strftime(time_format)))
    return _seconds(datetime.strptime(text, time_format))


def _infer_and_parse(texts: list[str]) -> list[float]:
    numbers = _parse_prefix(float, texts)
    if len(numbers) == len(texts):
        _refuse_date_like_numbers(texts, numbers)
        return numbers
    if len(iso := _parse_prefix(_iso, texts)) == len(texts):
        return iso
    readings = {form: _parse_dates(texts, form) for form in _NUMERIC + _WITH_MONTH_NAME}
    valid = {tuple(times): form for form, times in readings.items() if len(times) == len(texts)}
    if len(valid) > 1:
        (first, one), (second, other), *_ = valid.items()
        text = next(text for text, a, b in zip(texts, first, second, strict=True) if a != b)
        raise _ambiguity_error(text, one, other)
    if not valid:
        # The format that parsed the most rows stopped at the bad one.
        text = texts[max(map(len, [numbers, *readings.values()]))]
        raise InputError(
            f'The time "{shorten(text)}" cannot be read. Give every row a number, or every row a '
            "date in one format, such as 2024-03-31 14:05. For an unusual one, set `time_format`."
        )
    return list(next(iter(valid)))


def _refuse_date_like_numbers(texts: list[str], numbers: list[float]) -> None:
    """Refuse numbers such as 31012024 and 11.2023 if they would sort differently as dates."""
    width = max(map(len, texts), default=0)
    forms = _PACKED.get(width + width % 2, ()) if all(map(str.isdigit, texts)) else ()
    readings = {form: _parse_prefix(lambda text: _strptime(text, form), texts) for form in forms}  # noqa: B023
    readings |= {form: _parse_dates(texts, form) for form in ("%m %Y", "%Y %m")}
    years = _iso("1950-01-01"), _iso("2070-01-01")
    ordered = {
        form: bool((np.diff(np.array(times)[np.argsort(numbers, kind="stable")]) >= 0).all())
        for form, times in readings.items()
        if times and len(times) == len(texts) and years[0] < min(times) <= max(times) < years[1]
    }
    if ordered and not any(ordered.values()) and min(map(len, texts)) >= width - 1:
        raise _ambiguity_error(texts[0], "number", next(iter(ordered)))


def _ambiguity_error(text: str, *forms: str) -> InputError:
    mark = re.search(r"\W|$", text)[0]  # type: ignore[index]
    choices = " or ".join(f'`time_format="{form.replace(" ", mark)}"`' for form in forms)
    return InputError(
        f'Times such as "{shorten(text)}" can be read in two ways. Say which, as in {choices}, '
        "followed by %H:%M or the like if they have a time of day."
    )


def _parse_prefix(read: Any, texts: Iterable[str]) -> list[float]:
    """Return the values of the texts up to the first that cannot be read."""
    values = []
    with suppress(ValueError, OverflowError):
        for text in texts:
            if not np.isfinite(value := read(text)):
                break
            values.append(value)
    return values


def _parse_dates(texts: list[str], form: str) -> list[float]:
    def read(text: str) -> float:
        day, clock = _WEEKDAY.sub("", " ".join(text[:_MAX_CHARACTERS].split())), "00:00"
        if match := _CLOCK.search(day):
            hour, rest, am_pm, zone_name, offset = match.groups("")
            # ISO 8601 needs two digits for the hours, which GMT+1 and GMT+5:30 lack.
            offset = offset or _ZONES.get(zone_name.lower(), "")
            zone = re.sub(r"(?<=[+-])(?=\d(:|\d\d$|$))", "0", offset)
            hours = int(hour) % 12 + 12 * (am_pm.lower() == "p") if am_pm else int(hour)
            day, clock = (
                f"{day[: match.start()]} {day[match.end() :]}".strip(),
                f"{hours:02}{rest}{zone}",
            )
        # Only the first three letters of a month's name are compared.
        parts = re.split(r"[-/., ]+", day.strip("."))
        parts = [part[:3] if part.isalpha() else part for part in parts]
        parts += ["1"] * (form == "%Y %m %d" and len(parts) == 2)
        return _iso(f"{datetime.strptime(' '.join(parts), form).date()}T{clock}")

    return _parse_prefix(read, texts)


def _iso(text: str) -> float:
    return _seconds(datetime.fromisoformat(text.removesuffix(" UTC")))


def _seconds(time: datetime) -> float:
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
