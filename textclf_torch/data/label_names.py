"""Read a list of labels with their descriptions, from a file or from Python's values."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from textclf_torch._core import limits
from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.labels import as_python, label_key
from textclf_torch.data import cells
from textclf_torch.data.corpus import Corpus
from textclf_torch.data.label_spellings import LabelSpellings
from textclf_torch.data.readers.request import WHOLE, ColumnRequest, normalize_name
from textclf_torch.data.reading import has_columns, read_chunks
from textclf_torch.data.sources import find_files
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

_LABEL, _DESCRIPTION = "label", "description"
_HEADINGS = _LABEL, "labels", "category", "categories", "class", "intent", "topic", "name"
_DESCRIBED = re.compile(r"\t|: | [-\u2013\u2014=] ")
_NUMBERED = re.compile(r"(?:label|class)?[_ ]?(\d{1,9})")


def read_label_names(path: str, trained: ReadOptions) -> dict[str, str]:
    """Return each label's description, or "". A .txt file may have just a label on each line."""
    options = ReadOptions(encoding=trained.encoding, encoding_errors=trained.encoding_errors)
    pairs: list[tuple[str, str]] = []
    for file in find_files(path):
        pairs += _read_pairs(file, options, (*trained.label_columns[:1], *_HEADINGS))
    spellings = LabelSpellings((), trained.merge_labels)
    # A label may have several rows, such as one for each example.
    texts: dict[str, list[str]] = {}
    for label, text in pairs:
        spellings.learn([label])
        if not spellings.chosen[label]:
            raise InputError(f'In {path}, the description "{shorten(text)}" has no label. Add it.')
        texts.setdefault(spellings.chosen[label], []).append(text)
    spellings.report(str(path), training=True)
    descriptions = {label: " ".join(filter(None, parts)) for label, parts in texts.items()}
    return _checked(descriptions, str(path))


def with_listed_spelling(
    corpus: Corpus, listed: Iterable[str], merge: bool | None = None
) -> Corpus:
    """Spell the rows' labels as the list does. `merge` is the setting `merge_labels`."""
    names = list(listed)
    corpus = LabelSpellings(names, merge).respell(corpus)
    labels: Any = corpus.labels
    _refuse_unpaired_numbers(
        set(chain.from_iterable(labels) if corpus.multilabel else labels), names
    )
    return corpus


def _refuse_unpaired_numbers(labels: set[str], names: list[str]) -> None:
    """Refuse numbered rows beside a list of names, which would make two classes of each label."""
    matches = {label: _NUMBERED.fullmatch(label_key(label)) for label in labels}
    numbers = {label: int(match[1]) for label, match in matches.items() if match}
    listed_numbers = any(_NUMBERED.fullmatch(label_key(name)) for name in names)
    if not labels or len(numbers) < len(labels) or listed_numbers:
        return
    ordered = sorted(numbers, key=numbers.__getitem__)
    # Unless every name has a number among the rows, the table shows only the form.
    first = ordered if len(ordered) == len(names) else list(map(str, range(len(names))))
    rows = [f'"{number},{shorten(name)}"' for number, name in zip(first, names, strict=True)]
    raise InputError(
        f"The rows' labels are numbers ({listing(ordered, 5)}), which do not match the names in "
        f"`label_names` ({listing(list(map(shorten, names)), 5)}). To pair them, give a CSV table "
        f'with the header "{_LABEL},{_DESCRIPTION}" and rows such as {listing(rows, 5)}.'
    )


def _read_pairs(file: Path, options: ReadOptions, columns: Iterable[str]) -> list[tuple[str, str]]:
    """Return the (label, description) of each row that is not empty."""
    column = next((name for name in columns if has_columns(file, options, [name])), None)
    lines = column is None and file.suffix.lower() in ("", ".txt")
    # If naming the columns makes the table readable, then it lacks only its header.
    named = (replace(options, columns=[_LABEL, _DESCRIPTION][:width]) for width in (1, 2))
    if column is None and not lines and any(has_columns(file, one, [_LABEL]) for one in named):
        raise InputError(f'{file} has no column "{_LABEL}". Type that word above the labels.')
    request = ColumnRequest((), (), {column or _LABEL: None}, (_DESCRIPTION,))
    options, pairs = replace(options, format="lines") if lines else options, []
    for _, chunk in read_chunks([file], options, request):
        labels = list(map(cells.as_label, chunk[column or _LABEL]))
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
    first = normalize_name(pairs[0][0]) if pairs else ""
    if first.rstrip(":") not in _HEADINGS:
        return pairs
    if first not in (_LABEL, "labels") and not first.endswith(":"):
        warn(
            f'{file}: the first line, "{pairs[0][0]}", was taken for a header. If it is a label, '
            f'add the line "{_LABEL}" above it.'
        )
    return pairs[1:]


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
        else ((label, "") for label in label_names)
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
