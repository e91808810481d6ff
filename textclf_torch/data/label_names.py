"""Read a list of labels with their descriptions, from a file or from Python's values."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from textclf_torch._core import limits
from textclf_torch._core.formatting import shorten, warn
from textclf_torch._core.labels import as_python
from textclf_torch.data import cells
from textclf_torch.data.corpus import Corpus
from textclf_torch.data.readers.request import WHOLE, ColumnRequest, normalize_name
from textclf_torch.data.reading import has_columns, read_chunks
from textclf_torch.data.sources import find_files
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

_LABEL, _DESCRIPTION = "label", "description"
_HEADINGS = _LABEL, "labels", "category", "categories", "class", "intent", "topic", "name"
_DESCRIBED = re.compile(r"\t|: | [-\u2013\u2014=] ")


def read_label_names(path: str, trained: ReadOptions) -> dict[str, str]:
    """Return each label's description, or "". A .txt file may have just a label on each line."""
    options = ReadOptions(encoding=trained.encoding, encoding_errors=trained.encoding_errors)
    spellings: dict[str, str] = {}
    pairs: list[tuple[str, str]] = []
    for file in find_files(path):
        pairs += _read_pairs(file, options, (*trained.label_columns[:1], *_HEADINGS))
    descriptions: dict[str, str] = {}
    for label, text in pairs:
        if not label:
            raise InputError(f'In {path}, the description "{shorten(text)}" has no label. Add it.')
        label = spellings.setdefault(normalize_name(label), label)
        # A label may have several rows, such as one for each example.
        descriptions[label] = f"{descriptions.get(label, '')} {text}".strip()
    return _checked(descriptions, str(path))


def with_listed_spelling(corpus: Corpus, listed: Iterable[str]) -> Corpus:
    """Respell the labels that differ from a listed one only in case or spacing."""
    by_key = {normalize_name(label): label for label in listed}
    spell = cache(lambda label: by_key.get(normalize_name(label), label))
    rows: Any = corpus.labels
    labels: Any = [
        [*dict.fromkeys(map(spell, row))] if corpus.multilabel else spell(row) for row in rows
    ]
    return replace(corpus, labels=labels)


def _read_pairs(file: Path, options: ReadOptions, columns: Iterable[str]) -> list[tuple[str, str]]:
    """Return the (label, description) of each row that is not empty."""
    column = next((one for one in columns if has_columns(file, options, [one])), None)
    lines = column is None and file.suffix.lower() in ("", ".txt")
    # If naming the columns makes the table readable, then it lacks only its header.
    named = (replace(options, columns=[_LABEL, _DESCRIPTION][:width]) for width in (1, 2))
    if column is None and not lines and any(has_columns(file, one, [_LABEL]) for one in named):
        raise InputError(f'{file} has no column "{_LABEL}". Type that word above the labels.')
    request = ColumnRequest((), (), {column or _LABEL: None}, (_DESCRIPTION,))
    options, pairs = replace(options, format="lines") if lines else options, []
    for _, chunk in read_chunks([file], options, request):
        labels = [label.strip() for label in cells.as_strings(chunk[column or _LABEL])]
        texts = cells.as_strings(chunk.get(_DESCRIPTION, [""] * len(labels)))
        pairs += [pair for pair in zip(labels, map(str.strip, texts), strict=True) if any(pair)]
    if not lines:
        if not has_columns(file, options, [_DESCRIPTION]) and _is_wider(file, options, request):
            warn(
                f'{file} has no column "{_DESCRIPTION}", so only the names of its labels are read.'
            )
        return pairs
    if pairs and all(_DESCRIBED.search(label) for label, _ in pairs):
        raise InputError(
            f'Each line of {file} seems to have a label and a description, as in "'
            f'{shorten(pairs[0][0])}". Save them as a table with the columns "{_LABEL}" and '
            f'"{_DESCRIPTION}".'
        )
    has_header = bool(pairs) and normalize_name(pairs[0][0].rstrip(":")) in _HEADINGS
    return pairs[has_header:]


def _is_wider(file: Path, options: ReadOptions, request: ColumnRequest) -> bool:
    """Tell whether a table has more than its column of labels."""
    chunks = read_chunks([file], options, replace(request, whole=True))
    return any(len(chunk[WHOLE][0].names) > 1 for _, chunk in chunks if WHOLE in chunk)


def as_descriptions(label_names: Any) -> dict[Any, str]:
    """Return each label's description, from a list of labels, a mapping or a table."""
    if hasattr(label_names, "columns"):
        if _LABEL not in label_names.columns:
            raise InputError(f'The table in `label_names` needs a column "{_LABEL}".')
        table, labels = label_names, list(label_names[_LABEL])
        texts = table[_DESCRIPTION] if _DESCRIPTION in table.columns else [""] * len(labels)
        label_names = dict(zip(labels, texts, strict=True))
    if isinstance(label_names, str | Path) or not isinstance(label_names, Iterable):
        raise InputError("`label_names` must be a list of labels, or a dict of their descriptions.")
    pairs = (
        label_names.items()
        if isinstance(label_names, Mapping)
        else ((one, "") for one in label_names)
    )
    return _checked(
        {as_python(label): cells.as_text(text).strip() for label, text in pairs}, "`label_names`"
    )


def _checked(descriptions: dict[Any, str], source: str) -> dict[Any, str]:
    if not 0 < len(descriptions) <= limits.MAX_LABELS:
        raise InputError(
            f"{source} has {len(descriptions):,} labels. Give from 1 to {limits.MAX_LABELS:,}."
        )
    return descriptions
