"""Keep the test rows' labels and slice columns while they are scored, and then score the slices."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from textclf_torch.evaluation import Evaluation, encode


class SliceRows:
    """The slices are known only after the last row, so the rows wait in a temporary `file`."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def add(self, labels: Any, predicted: Any, columns: dict[str, list[str]]) -> None:
        self._file.write(json.dumps([labels, predicted, columns]) + "\n")

    def score(self, evaluation: Evaluation, groups: list[str], target: str | None) -> Evaluation:
        from textclf_torch.evaluation.slices import Batch, with_slices

        def batches() -> Iterator[Batch]:
            self._file.seek(0)
            parts: Any = map(json.loads, self._file)
            if groups:
                parts = [_joined(*zip(*parts, strict=True))]
            for labels, predicted, columns in parts:
                yield *encode(labels, predicted, evaluation.names)[:2], columns

        return with_slices(evaluation, batches, groups or None, target)


def _joined(labels: Any, predicted: Any, columns: Any) -> tuple[Any, Any, dict[str, list[str]]]:
    cells = {name: [cell for part in columns for cell in part[name]] for name in columns[0]}
    return list(chain(*labels)), list(chain(*predicted)), cells
