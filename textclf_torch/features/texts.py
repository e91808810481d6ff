"""The one check of what callers pass as texts."""

from collections.abc import Iterable, Mapping, Set
from numbers import Number
from typing import Any

from textclf_torch.errors import InputError

MAX_DOCUMENT_CHARACTERS = 10_000_000


def as_texts(texts: Any) -> list[str]:
    """Return a list, array or Series as a list of str. A missing value is an empty text."""
    items = texts if type(texts) is list else _as_list(texts)
    if set(map(type, items)) - {str}:
        items = [_as_text(item, row) for row, item in enumerate(items)]
    longest = max(items, key=len, default="")
    if len(longest) > MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"The text at index {items.index(longest)} has {len(longest):,} characters; the limit "
            f"is {MAX_DOCUMENT_CHARACTERS:,}. Shorten it, or split it into several texts."
        )
    return items


def _as_list(texts: Any) -> list[Any]:
    if isinstance(texts, str | bytes):
        raise InputError("Expected a list of texts, but got a single string. Pass [text].")
    if getattr(texts, "ndim", 1) != 1:
        raise InputError(
            f"Expected one text a row, but got a table of shape {texts.shape}. "
            'Pass one column of it, such as table["text"].'
        )
    if isinstance(texts, Mapping | Set) or not isinstance(texts, Iterable):
        raise InputError(
            f"Expected a list, array or Series of texts, but got a {type(texts).__name__}."
        )
    return texts.tolist() if hasattr(texts, "tolist") else list(texts)


def _as_text(item: Any, row: int) -> str:
    # pandas' missing values go by name, because pandas need not be installed.
    if item is None or type(item).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(item, str | Number):
        return str(item) if item == item else ""
    fix = "Decode it first." if isinstance(item, bytes) else "Pass one string a row."
    raise InputError(f"The item at index {row} is of type {type(item).__name__}, not text. {fix}")
