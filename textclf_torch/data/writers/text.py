"""Write CSV, TSV and JSON Lines."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from textclf_torch.data.writers import Header, Write, safe_csv
from textclf_torch.data.writers.values import json_value, python_cells, unique_names


@contextmanager
def open_csv(target: Path | None, header: Header, delimiter: str = ",") -> Iterator[Write]:
    with safe_csv.open_csv(target, header.names, delimiter) as writer:
        yield lambda columns: writer.write_rows(_rows(columns))


open_tsv = partial(open_csv, delimiter="\t")


@contextmanager
def open_jsonl(target: Path, header: Header) -> Iterator[Write]:
    names, encode = unique_names(header.names), json.JSONEncoder(ensure_ascii=False).encode
    # backslashreplace writes a lone surrogate as a valid JSON escape.
    with (
        safe_csv.drafting(target) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        yield lambda columns: stream.writelines(
            encode(dict(zip(names, row, strict=True))) + "\n" for row in _rows(columns)
        )


def _rows(columns: list[Any]) -> Iterator[tuple[Any, ...]]:
    return zip(*(map(json_value, python_cells(column)) for column in columns), strict=True)
