"""Write scores' names, intervals, p-values and files' names in the same way in every output."""

import re
from pathlib import PurePosixPath, PureWindowsPath

from textclf_torch._core.formatting import listing, shorten
from textclf_torch.evaluation.intervals import Interval


def score_title(key: str, beta: float = 1.0) -> str:
    """Return the name that a reader sees for a score's key, such as "macro F1" for "macro_f1".

    `beta` goes into the name of an F-beta score, so "macro_fbeta" may become "macro F2".
    """
    return key.replace("fbeta", f"F{beta:g}").replace("f1", "F1").replace("_", " ")


def metric_title(metric: str, label: str | None) -> str:
    """Name one label's score, as in 'recall of "spam"', or an overall score if `label` is None."""
    if label is None:
        return score_title(metric)
    return f'{score_title(metric)} of "{shorten(label)}"'


def slice_title(column: str, value: str) -> str:
    """Name the test rows that have one value in a column, as in "channel=chat"."""
    return f"{shorten(column)}={shorten(value)}"


def interval_text(interval: Interval | None) -> str:
    """Write a confidence interval as "[0.187, 0.340]", and a missing interval as ""."""
    return "" if interval is None else f"[{interval.low:.3f}, {interval.high:.3f}]"


def points_text(difference: float) -> str:
    """Write a difference of scores in hundredths, as "+3.1". A tiny one gets more decimals."""
    points = 100 * difference
    return f"{points:+.1g}" if 0 < abs(points) < 0.05 else f"{points:+.1f}"


def p_number(p: float) -> str:
    """Write a p-value with three significant digits, or as "< 1e-300" if it is that small."""
    return "< 1e-300" if p < 1e-300 else f"{p:.3g}"


def p_text(p: float, at_most: bool = False) -> str:
    """Write "p = 0.03" for use in a sentence, or "p <= 0.03" if `p` is only an upper bound."""
    number = p_number(p)
    if number.startswith("<"):
        return f"p {number}"
    return f"p {'<=' if at_most else '='} {number}"


def unseen_note(names: list[str]) -> str:
    """Return the warning that the test rows have labels which the model was never trained on."""
    examples = listing([f'"{shorten(name)}"' for name in names], 5)
    return (
        f"Test labels not seen in training: {len(names):,} ({examples}). The model gives these "
        "labels a probability of 0 and never predicts them, so they always count as mistakes."
    )


def file_name(path: str) -> str:
    """Return the last part of a path or URL, without the folders, login or query it may reveal."""
    if "://" in path:
        without_query = re.split("[?#]", path)[0]
        after_host = without_query.split("://")[-1].partition("/")[2]
        return PurePosixPath(after_host).name
    # A Windows path accepts both kinds of slash.
    return PureWindowsPath(path).name
