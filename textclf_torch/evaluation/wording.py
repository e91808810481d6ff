"""How scores, p-values and labels are written, in the terminal and in reports alike."""

import unicodedata

from textclf_torch.evaluation.intervals import Interval

_DIRECTION_OVERRIDES = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def score_title(key: str, beta: float = 1.0) -> str:
    """Return "macro F2" for "macro_fbeta", and so on."""
    return key.replace("fbeta", f"F{beta:g}").replace("f1", "F1").replace("_", " ")


def interval_text(interval: Interval | None) -> str:
    return "" if interval is None else f"[{interval.low:.3f}, {interval.high:.3f}]"


def p_number(p: float) -> str:
    return "< 1e-300" if p < 1e-300 else f"{p:.3g}"


def p_text(p: float, at_most: bool = False) -> str:
    number = p_number(p)
    return f"p {number}" if number.startswith("<") else f"p {'<=' if at_most else '='} {number}"


def printable(text: str) -> str:
    """Spell out the characters that would move the cursor, recolour or reorder a line."""
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or char in _DIRECTION_OVERRIDES
        else char
        for char in text
    )


def display_width(text: str) -> int:
    """Count terminal columns: two for a Chinese character, none for a combining mark."""
    return sum(
        1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
        if unicodedata.category(char) not in ("Mn", "Me", "Cf")
    )


def shorten(text: str, columns: int) -> str:
    """Return printable text that fits. The middle goes, since names often differ at the end."""
    text = printable(text)
    if display_width(text) <= columns:
        return text
    head, tail = text[: columns // 2 - 1], text[len(text) - (columns - 3) // 2 :]
    while display_width(head + tail) > columns - 3:
        head, tail = head[:-1], tail[1:]
    return f"{head}...{tail}"


def unseen_note(names: list[str]) -> str:
    examples = ", ".join(f'"{shorten(name, 40)}"' for name in names[:5])
    return (
        f"Test labels not seen in training: {len(names):,} ({examples}"
        f"{', ...' if names[5:] else ''}). They count as wrong, with probability 0."
    )
