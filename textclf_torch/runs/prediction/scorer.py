"""`BatchScorer`: a picklable function that adds predictions to Arrow batches, for Ray or Spark."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from textclf_torch.data.readers.arrow import table_chunks
from textclf_torch.data.readers.request import ColumnRequest
from textclf_torch.data.reading import InputBatch
from textclf_torch.data.table import naming_file
from textclf_torch.data.writers.values import without_clashes
from textclf_torch.errors import InputError
from textclf_torch.model.files import find_model
from textclf_torch.runs.prediction.labeller import Labeller, select_cells
from textclf_torch.runs.saved_model import load_text_model, model_digest
from textclf_torch.settings.run_config import RunConfig
from textclf_torch.settings.saved_model import SavedModelSettings

if TYPE_CHECKING:
    from textclf_torch.model.model import Model

# The readers' messages start with a file's name. A batch has none, so they show this instead.
_BATCH = Path("The batch")


class BatchScorer:
    """Add the columns of `predict` to Arrow batches, in Ray Data, Spark or Hugging Face datasets.

    Call it with a `pyarrow.Table` or `RecordBatch` to get one back, or with an iterator of them
    to get an iterator. A pickled scorer holds only its settings, and each worker process loads the
    model from disk once.

    Parameters
    ----------
    model : path
        A training run's folder, or the model/ folder inside it. Every worker needs the folder at
        the same absolute path.
    text : str or list of str, optional
        The column of texts. By default it is the model's training column, or else "text".
    keep : label or list of labels, optional
        Return only the rows whose predicted label is one of these.
    threshold : float, optional
        Predict the `positive` label whenever its probability is at least this value. This replaces
        the threshold that the model was saved with.
    positive : label, optional
        The label that `threshold` applies to. The default is the positive label set in training.
    min_confidence : float, optional
        Give a row no label if its confidence is below this value. The default is the value saved
        with the model, if any.
    top_k : int, optional
        Add columns for this many of the likeliest labels and their probabilities.
    probabilities : bool
        Add a column for every label's probability.
    device : str
        The device that runs the model: "cpu", "cuda" or "cuda:N". "auto" uses a GPU only if the
        model has a pretrained encoder.

    Examples
    --------
    >>> import pyarrow as pa
    >>> scorer = BatchScorer("outputs/tickets")
    >>> scorer(pa.table({"text": ["Where is my parcel?"]}))["predicted"].to_pylist()
    ['delivery']
    """

    def __init__(
        self,
        model: Any,
        *,
        text: str | list[str] | None = None,
        keep: Any = None,
        threshold: float | None = None,
        positive: Any = None,
        min_confidence: float | None = None,
        top_k: int | None = None,
        probabilities: bool = False,
        device: str = "auto",
    ) -> None:
        settings = {
            "model": find_model(model).resolve(),
            "keep": keep,
            "threshold": threshold,
            "positive": positive,
            "min_confidence": min_confidence,
            "top_k": top_k,
            "probabilities": probabilities,
            "device": device,
        }
        if text is not None:
            settings["text"] = text
        self._config = RunConfig.of("predict", settings)
        # Hugging Face datasets caches results by the pickle of the function. With the model's
        # digest in the pickle, a retrained model does not get the old model's cached results.
        self._digest = model_digest(model)

    def __call__(self, batch: Any) -> Any:
        if isinstance(batch, pa.Table):
            return self._label(batch)
        if isinstance(batch, pa.RecordBatch):
            table = self._label(pa.Table.from_batches([batch]))
            columns = [column.combine_chunks() for column in table.columns]
            return pa.RecordBatch.from_arrays(columns, schema=table.schema)
        if (
            isinstance(batch, Iterable)
            and not isinstance(batch, str)
            and not hasattr(batch, "keys")
        ):
            return map(self, batch)
        raise InputError(
            f"Expected an Arrow table or batch, but got a {type(batch).__name__}. Pass "
            'batch_format="pyarrow" to Ray Data, or call with_format("arrow") on a Dataset.'
        )

    def output_schema(self, schema: Any) -> Any:
        """Return the schema of the results, which Spark's `mapInArrow` needs in advance.

        Parameters
        ----------
        schema : pyarrow.Schema or pyspark.sql.types.StructType
            The schema of the input. The result has the same type.

        Examples
        --------
        >>> import pyarrow as pa
        >>> BatchScorer("outputs/tickets").output_schema(pa.schema({"text": pa.string()})).names
        ['text', 'predicted', 'confidence', 'no_known_feature']
        """
        if isinstance(schema, pa.Schema):
            return _schema(schema, self._labeller())
        if type(schema).__name__ != "StructType":
            raise InputError(
                "Expected an Arrow schema or Spark's frame.schema, but got a "
                f"{type(schema).__name__}."
            )
        types = import_module("pyspark.sql.pandas.types")
        # Only the names pass through Arrow, since a round trip can change a column's type.
        arrow = _schema(pa.schema((name, pa.null()) for name in schema.names), self._labeller())
        added = types.from_arrow_schema(pa.schema(list(arrow)[len(schema) :]))
        kept = [
            type(field)(name, field.dataType, field.nullable, field.metadata)
            for field, name in zip(schema, arrow.names, strict=False)
        ]
        return type(schema)([*kept, *added])

    def _labeller(self) -> Labeller:
        from textclf_torch.model.model import with_threshold

        saved = self._config.saved
        model = _load(saved.folder, self._digest, saved.device)
        return Labeller(with_threshold(model, saved.threshold, saved.positive), self._config)

    def _label(self, table: pa.Table) -> pa.Table:
        labeller = self._labeller()
        options = self._config.reading
        trained_text = labeller.model.columns.get("text")
        if trained_text and "text" not in self._config.given and _has_columns(table, trained_text):
            options = replace(options, text=trained_text)
        request = labeller.column_request(options, whole=True)
        schema = _schema(table.schema, labeller)
        batches = []
        # A batch with no rows may have no columns either.
        for chunk in table_chunks(_BATCH, table, request) if len(table) else ():
            with naming_file(_BATCH):
                batch = InputBatch.of(chunk, request, [])
            predictions, mask = labeller.label(batch)
            columns = [select_cells(column, mask) for column in batch.part.columns]
            columns += map(pa.array, predictions.to_dict().values(), schema.types[len(columns) :])
            batches.append(pa.RecordBatch.from_arrays(columns, schema=schema))
        return pa.Table.from_batches(batches, schema)


def _has_columns(table: pa.Table, names: list[str]) -> bool:
    try:
        list(table_chunks(_BATCH, table.slice(0, 0), ColumnRequest(tuple(names))))
    except InputError:
        return False
    return True


def _schema(schema: pa.Schema, labeller: Labeller) -> pa.Schema:
    """Return an input schema with the columns of predictions appended."""
    names = without_clashes(schema.names, list(labeller.added_columns))
    added = [pa.field(name, pa.scalar(cell).type) for name, cell in labeller.added_columns.items()]
    return pa.schema([*map(pa.Field.with_name, schema, names), *added])


@lru_cache(4)
def _load(folder: str, digest: str, device: str) -> "Model":
    """Load a model once in each process, and check that it is the model with this digest."""
    if model_digest(folder) != digest:
        raise InputError(
            f"The model in {folder} is not the one that this BatchScorer was created with. "
            "Copy the original model to every worker, or create a new BatchScorer."
        )
    return load_text_model(SavedModelSettings(model=folder, device=device))
