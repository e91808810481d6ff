"""Parse a table cell that holds several labels.

The cell may be a Python list or mapping, or text that spells one, such as `["a", "b"]`,
`array([0, 1, 0])` or `{"choices": ["a"]}`.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from textclf_torch.errors import InputError

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_STRINGS = re.compile(rf"\s*(?:(?:{_STRING})[\s,]*)+")
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]\d+)?|True|False|\.\.\.")
_NUMPY_ARRAY = re.compile(r"(?:array|tensor)\((\[.*\])(?:,[^\[\]]*)?\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_STRING}|[^()]*)\)|np\.(True|False)_")
_BITS = {0: 0, 1: 1, "0": 0, "1": 1, "0.0": 0, "1.0": 1, "False": 0, "True": 1}
# Only text that matches this goes to `ast.literal_eval`, which rejects f-strings in quadratic time.
_WITHOUT_F_STRINGS = re.compile(rf"""(?:{_STRING}|[^'"fF]|[fF](?![rR]?['"]))*+""")
# Each string has an ASCII separator, and then its Chinese, Japanese and Arabic equivalents.
_SEPARATORS = ",\uff0c\u060c", ";\uff1b\u061b", "|\uff5c", "/\uff0f", "#\uff03", " \u3000\xa0"


class CellError(InputError):
    """A table cell has an unusable value. The reader catches this and adds the file's name."""


class Chosen(list[Any]):
    """The labels that a mapping selects, such as ["a"] for {"a": 1, "b": 0} or {"choices": ["a"]}.

    Annotation tools write mappings for multiclass tasks too. So if every row selects exactly one
    label, the task is multiclass, while plain lists always mean a multilabel task.
    """


class Unquoted(list[Any]):
    """A list that was parsed from bracketed text with no quotes, such as `[a, b]` or `[0, 10]`.

    Callers check for this type because such text is ambiguous: `[0, 10]` could name a single class.
    """


def unpack(cell: Any, separator: str | None = None) -> list[Any] | None:
    """Return a cell's items as a list, or None if the cell holds a single value.

    The cell may be a list, a mapping of labels, or text that spells either, such as "['a', 'b']".
    """
    if isinstance(cell, str):
        return _parse(cell.strip(), separator or ",")
    if isinstance(cell, Mapping):
        return _from_mapping(cell)
    return cell if isinstance(cell, list) else None


def split_labels(text: str, separator: str) -> list[str]:
    """Split a cell at the separator or a non-ASCII equivalent, such as the Chinese comma."""
    if not (text.isascii() and separator.isascii()):
        mark = separator.strip() or separator
        equivalents = next((forms for forms in _SEPARATORS if mark in tuple(forms)), "")
        for form in equivalents:
            if form != mark:
                text = text.replace(form, separator)
    return text.split(separator)


def _from_mapping(cell: Mapping[Any, Any]) -> Chosen:
    """Read Label Studio's `{"choices": ["a"]}`, or spaCy's `{"a": 1, "b": 0}`."""
    if (choices := cell.get("choices")) is not None and not isinstance(choices, int | float):
        return Chosen([choices] if isinstance(choices, str) else choices)
    scores = {name: value for name, value in cell.items() if value is not None}
    if (flags := bits(scores.values())) is None:
        raise CellError(
            f"The cell {cell!s:.60} cannot be read as labels. A mapping must have the form "
            '{"choices": [...]}, or give 0 or 1 for each label. Turn any scores into 0 and 1, or '
            "check that `label=` names the right column."
        )
    return Chosen(name for name, flag in zip(scores, flags, strict=True) if flag)


def _parse(text: str, separator: str) -> list[Any] | None:
    """Parse text that spells a list, set, tuple, array or mapping. Other text gives None."""
    if not text.endswith(("]", "}", ")")):
        return None
    if array := _NUMPY_ARRAY.fullmatch(text):
        text = array[1]
    text = _NUMPY_SCALAR.sub(r"\1\2", text)
    brackets, inner = text[0] + text[-1], text[1:-1]
    if brackets not in ("[]", "{}", "()"):
        return None
    if _STRINGS.fullmatch(inner):
        # NumPy prints ['a' 'b'] with no commas, which Python would read as ['ab'].
        return _literal(f"[{','.join(re.findall(_STRING, inner))}]")  # type: ignore[no-any-return]
    value = _literal(text)
    if isinstance(value, dict):
        return _from_mapping(value)
    if brackets != "[]":
        return Unquoted() if value == () else None
    words = inner.replace(",", " ").split()
    if all(map(_NUMBER.fullmatch, words)):
        if "..." in words:
            raise _truncated_array_error(text)
        return Unquoted(value or [re.sub(r"\.0*(e\+00)?$", "", word) for word in words])
    if isinstance(value, list):
        return value
    if re.search(r"""['"] +\.\.\.\s""", inner):
        raise _truncated_array_error(text)
    return None if "[" in inner or "]" in inner else Unquoted(split_labels(inner, separator))


def _truncated_array_error(text: str) -> CellError:
    return CellError(
        f'The array {text:.60} was cut short with "..." when it was printed, so some labels are '
        "missing. Convert the arrays to lists before you save the file."
    )


def _literal(text: str) -> Any:
    """Parse text as JSON or as a Python literal. Return None if it is neither."""
    failures = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    with suppress(*failures):
        return json.loads(text)
    if _WITHOUT_F_STRINGS.fullmatch(text):
        with suppress(*failures), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    return None


def bits(items: Iterable[Any]) -> list[int] | None:
    """Convert items such as 1, "0.0" and "True" to 0 or 1. Return None if any item is neither."""
    try:
        return [_BITS[item.strip() if isinstance(item, str) else item] for item in items]
    except (KeyError, TypeError):
        return None


def are_vectors(rows: Sequence[Sequence[Any]]) -> bool | None:
    """Return True if the rows are indicator vectors, and False if they are lists of labels.

    A list of labels never repeats a value, so [0, 1, 0] must be a vector. Return None if every row
    is [0, 1] or [1, 0], which could be a one-hot vector or a list of the labels 0 and 1.
    """
    rows = [row for row in rows if len(row)]
    flags = [row for row in map(bits, rows) if row is not None]
    widths = set(map(len, rows))
    # If most rows are 0/1 vectors, take the other rows as malformed vectors, not lists of labels.
    if 2 * len(flags) > len(rows) and any(len(row) > 2 for row in flags):
        return True
    if len(flags) == len(rows):
        if any(len(set(row)) < len(row) for row in flags):
            return True
        return None if widths == {2} else False
    # Vectors of other values, such as -1 and 1, must not be mistaken for lists of labels.
    numeric = len(widths) == 1 and all(_NUMBER.fullmatch(str(x)) for row in rows for x in row)
    return numeric and 2 * sum(len(set(row)) < len(row) for row in rows) > len(rows)
