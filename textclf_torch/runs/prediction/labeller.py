"""Turn a batch of input rows into the output's columns, and count what became of them."""

from collections import Counter
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from textclf_torch._core.formatting import listing, warn
from textclf_torch._kernels.packed_texts import sizes_of
from textclf_torch.data import ReadOptions
from textclf_torch.data.readers.request import ColumnRequest
from textclf_torch.data.whole_tables import InputBatch
from textclf_torch.runs.saved_model import options_like_training
from textclf_torch.settings.run_config import RunConfig

if TYPE_CHECKING:
    from textclf_torch.model.model import Model
    from textclf_torch.model.predictions import Predictions


class RowCounts(NamedTuple):
    """How many rows were labelled, and on how many the model abstained below `min_confidence`.

    `written` is below `rows` under `keep`. For a folder of outputs, `shards` were labelled by this
    process, and `skipped` were done already. Their rows are not counted.
    """

    rows: int
    abstained: int
    min_confidence: float | None
    written: int = 0
    shards: int = 0
    skipped: int = 0


class Labeller:
    """Labels batches of rows with one model, under the settings of `predict`."""

    def __init__(self, model: "Model", config: RunConfig) -> None:
        self.model, self.config = model, config
        self.settings = settings = config.predict
        wanted = settings.keep if isinstance(settings.keep, list) else [settings.keep]
        self.filters = settings.keep is not None
        self._kept = [model.labels.index(one, "`keep`") for one in wanted] if self.filters else []
        self.keeps_columns = settings.keep_columns or (self.filters and settings.id_column is None)
        self.ids = [] if settings.id_column is None else [str(settings.id_column)]
        empty = self._predict(model.inputs([], {}))
        self._min_confidence = empty.min_confidence
        examples = {"predicted": [""] if model.labels.multilabel else "", "no_known_feature": False}
        #: The columns that are added to the input's, each with a cell that shows its type.
        self.added = {
            name: examples.get(name, "" if name.startswith("label_") else 0.0)
            for name in empty.to_dict()
        }
        self._text_columns: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._new_categories: Counter[str] = Counter()

    def read_options(self, file: Path) -> ReadOptions:
        """Return how to read one file. Each file has its own choice of the text column."""
        roles = [] if "text" in self.config.given else ["text"]
        return options_like_training(self.model, [file], self.config.reading, roles)

    def column_request(self, options: ReadOptions, whole: bool) -> ColumnRequest:
        self._text_columns |= dict.fromkeys(options.text_columns)
        return ColumnRequest(
            options.text_columns,
            other={**dict.fromkeys(self.ids, "id_column"), **self.model.other_columns},
            keep_blank=True,
            chunk_rows=self.model.batch_rows,
            whole=whole,
            packed=True,
        )

    def label(self, batch: InputBatch) -> tuple["Predictions", np.ndarray | None]:
        """Return the predictions of the rows to write and, under `keep`, a mask of those rows."""
        inputs = self.model.inputs(batch.texts, batch.columns)
        predictions = self._predict(inputs)
        if block := self.model.column_block:
            self._new_categories.update(block.count_unseen_categories(inputs))
        has_text = sizes_of(batch.texts) > 0
        # Without a text or any other column, the bias alone would decide to keep a row.
        can_keep = has_text | bool(self.model.other_columns)
        mask = predictions.has_any(self._kept) & can_keep if self.filters else None
        self._counts.update(
            rows=len(inputs),
            no_text=int((~has_text).sum()),
            unknown=int((~predictions.has_known_feature).sum()),
            abstained=int((~predictions.answered).sum()),
            written=len(inputs) if mask is None else int(mask.sum()),
        )
        return predictions if mask is None else predictions.take(mask), mask

    def report(self) -> RowCounts:
        """Warn of the rows that the model knew little about, and return the counts so far."""
        counts, n_rows = self._counts, self._counts["rows"]
        if counts["no_text"]:
            columns = listing([f'"{name}"' for name in self._text_columns])
            dropped = self.filters and not self.model.other_columns
            warn(
                f"{counts['no_text']:,} of {n_rows:,} rows have no text in {columns}"
                f"{', so `keep` leaves them out' if dropped else ''}. If some rows have their text "
                "in another column, name both, as in `text=['text', 'content']`."
            )
        if counts["unknown"]:
            warn(
                f"{counts['unknown']:,} of {n_rows:,} texts have no feature that the model knows, "
                "so the bias alone decides their labels. The column no_known_feature marks them."
            )
        for name, n_new in self._new_categories.items():
            warn(
                f'{n_new:,} of {n_rows:,} rows have a category in "{name}" that the model does not '
                "know, so that column adds nothing to their scores."
            )
        return RowCounts(n_rows, counts["abstained"], self._min_confidence, counts["written"])

    def _predict(self, inputs: Any) -> "Predictions":
        return self.model.predict(
            inputs,
            top_k=self.settings.top_k,
            with_probabilities=self.settings.probabilities,
            min_confidence=self.settings.min_confidence,
        )


def select_cells(cells: Any, mask: np.ndarray | None) -> Any:
    """Return the cells of a list or an Arrow array where the mask is true."""
    if mask is None:
        return cells
    if isinstance(cells, list):
        return list(compress(cells, mask.tolist()))
    import pyarrow as pa

    try:
        return cells.filter(pa.array(mask))
    except pa.ArrowNotImplementedError:  # Arrow cannot filter some types, such as string views.
        rows = np.flatnonzero(mask).tolist()
        return pa.concat_arrays([cells[:0], *(cells[row : row + 1] for row in rows)])
