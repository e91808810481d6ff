"""Keep the test rows' labels and slice columns while they are scored, and then score the slices."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from textclf_torch.evaluation import Evaluation, encode
from textclf_torch.evaluation.units import Units


class SliceRows:
    """The slices are known only after the last row, so the rows wait in a temporary `file`."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def add(
        self, labels: Any, predicted: Any, columns: dict[str, list[str]], buckets: list[int]
    ) -> None:
        """`buckets` come from `StreamedCopies`, and are empty if the rows are not streamed."""
        self._file.write(json.dumps([labels, predicted, columns, buckets]) + "\n")

    def score(self, evaluation: Evaluation, units: Units | None, target: str | None) -> Evaluation:
        from textclf_torch.evaluation.slices import Batch, with_slices

        def parts() -> Iterator[Any]:
            self._file.seek(0)
            return map(json.loads, self._file)

        def batches() -> Iterator[Batch]:
            # Rows that are not independent must come as one batch.
            found = parts() if units is None else [_joined(*zip(*parts(), strict=True))]
            for labels, predicted, columns, _ in found:
                yield *encode(labels, predicted, evaluation.names)[:2], columns

        if units is None and evaluation.groups:
            units = Units.of(evaluation.rows, [bucket for part in parts() for bucket in part[3]])
        return with_slices(evaluation, batches, units, target)


def _joined(labels: Any, predicted: Any, columns: Any, buckets: Any) -> tuple[Any, ...]:
    cells = {name: [cell for part in columns for cell in part[name]] for name in columns[0]}
    return list(chain(*labels)), list(chain(*predicted)), cells, list(chain(*buckets))
