"""Format scores, p-values and notes, for the terminal and for reports."""

from textclf_torch._core.formatting import listing, shorten
from textclf_torch.evaluation.intervals import Interval


def score_title(key: str, beta: float = 1.0) -> str:
    """Return "macro F2" for "macro_fbeta", and so on."""
    return key.replace("fbeta", f"F{beta:g}").replace("f1", "F1").replace("_", " ")


def metric_title(metric: str, label: str | None) -> str:
    """Return 'recall of "spam"', or an overall score's title if there is no label."""
    return score_title(metric) + ("" if label is None else f' of "{shorten(label)}"')


def slice_title(column: str, value: str) -> str:
    return f"{shorten(column)}={shorten(value)}"


def interval_text(interval: Interval | None) -> str:
    return "" if interval is None else f"[{interval.low:.3f}, {interval.high:.3f}]"


def p_number(p: float) -> str:
    return "< 1e-300" if p < 1e-300 else f"{p:.3g}"


def p_text(p: float, at_most: bool = False) -> str:
    number = p_number(p)
    return f"p {number}" if number.startswith("<") else f"p {'<=' if at_most else '='} {number}"


def unseen_note(names: list[str]) -> str:
    examples = listing([f'"{shorten(name)}"' for name in names], 5)
    return (
        f"Test labels not seen in training: {len(names):,} ({examples}). "
        "They count as wrong, with probability 0."
    )
