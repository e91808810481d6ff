"""The settings of the commands that use a saved model."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from textclf_torch._core.limits import MAX_TEXT_CHARACTERS
from textclf_torch._core.validation import Count, Device, Fraction, Positive
from textclf_torch.settings.declaration import (
    CheckedSettings,
    Condition,
    PathName,
    Paths,
    required,
    setting,
)

_Host = Annotated[str, Meta(min_length=1, description="an address, such as 127.0.0.1")]
_Port = Annotated[int, Meta(ge=0, le=65535, description="a whole number up to 65535")]
_Hosts = Annotated[list[str] | None, Meta(description="a list of names, such as [example.org]")]
_Origins = Annotated[
    list[Annotated[str, Meta(pattern=r"^(\*|[\w-]+://[^/]+/?)$")]] | None,
    Meta(description="a list of origins, such as [https://example.org]"),
]
_Characters = Annotated[
    int, Meta(ge=1, le=MAX_TEXT_CHARACTERS, description=f"from 1 to {MAX_TEXT_CHARACTERS:,}")
]
_ALWAYS = Condition(lambda s: True, "in predict, which always streams")
_ALL_KEPT = Condition(lambda s: s.keep_columns, "beside `keep_columns=True`, which keeps them all")


@dataclass(frozen=True)
class ModelFolder(CheckedSettings):
    model: PathName | None = setting("model", None)
    """A run's folder, or the model/ folder inside it."""

    @property
    def folder(self) -> str:
        """The value of `model`. Raises InputError if the user left it out."""
        return required(self.model, "model", "DIR")


@dataclass(frozen=True)
class ModelOverrides(ModelFolder):
    """A saved model, and what a command may change about it without training again."""

    threshold: Fraction | None = setting("decision.threshold", None)
    """Predict the `positive` label from this probability, in place of the model's own threshold."""
    positive: Any = setting("decision.positive", None)
    """The label that `threshold` is for. By default it is the one of training. If there was none,
    labels of 0/1, true/false or yes/no need none, and a multilabel model takes every label."""
    encoder: PathName | None = setting("encoder.model", None)
    """The new place of an encoder's folder that has moved since training."""


@dataclass(frozen=True)
class SavedModelSettings(ModelOverrides):
    device: Device = setting("trainer.device", "auto")
    """Where to score: "cpu", "cuda" or "cuda:N". "auto" takes a GPU only for an encoder."""


@dataclass(frozen=True)
class PredictSettings(CheckedSettings):
    input: Paths = setting("input", None)
    """A file, a folder, a glob, a URL or a list. With -, each line of standard input is a text."""
    output: PathName | None = setting("output", None)
    """A .csv, .tsv, .jsonl, .parquet, .arrow or .xlsx file. A folder, such as out/, gets a file for
    each input file. By default, CSV goes to standard output."""
    overwrite: bool = setting("overwrite", False)
    """Replace an output file even if it was edited, or is not an earlier output of predict."""
    id_column: str | int | None = setting("id_column", None, ignored=[_ALL_KEPT])
    """A column of the input to copy into the output, such as an id or the text itself."""
    keep_columns: bool = setting("keep_columns", False)
    """Write all the input's columns before the predictions."""
    keep: str | int | list[Any] | None = setting("keep", None)
    """Write only the rows that are given this label, or any label of a list. They keep all their
    columns, unless there is an `id_column`."""
    top_k: Count | None = setting("top_k", None)
    """Add columns for this many of the likeliest labels and their probabilities."""
    probabilities: bool = setting("probabilities", False)
    """Add a column for every label's probability."""
    min_confidence: Fraction | None = setting("min_confidence", None)
    """Abstain below this confidence. By default it is the model's own, and 0 answers every row."""
    streaming: bool = setting("data.streaming", True, ignored=[_ALWAYS], unused_by=["predict"])
    """Rows are always read, labelled and written a batch at a time."""


@dataclass(frozen=True)
class ExportSettings(CheckedSettings):
    output: PathName | None = setting("output", None)
    """The folder to write. An earlier export there is replaced."""
    overwrite: bool = setting("overwrite", False)
    """Replace an earlier export even if its files were edited."""
    precision: Literal["float32", "int8"] = setting("precision", "float32")
    """With "int8", an encoder is a quarter of the size and faster, and a few answers change."""
    input: Paths = setting("input", None)
    """With "int8", the texts to measure the agreement on. By default they are the run's own."""


@dataclass(frozen=True)
class ExplainSettings(CheckedSettings):
    text: str | None = setting("text", None, verbatim=True)
    """The text to explain. Without one, each label's strongest terms are listed."""
    label: Any = setting("label", None)
    """The label to explain. By default it is the predicted one or, with no text, every label."""
    against: Any = setting("against", None, needs="text")
    """Explain why the label scores above this other label."""
    columns: dict[str, Any] | None = setting("columns", None, needs="text")
    """The row's other columns, if the model takes any, as in `columns={"age": 31}`."""
    top_k: Count = setting("top_k", 10)
    """How many terms to show. The others are summed in one row."""
    json: bool = setting("json", False)
    """Print JSON, with every term of the text and its offsets."""


@dataclass(frozen=True)
class ServerSettings(CheckedSettings):
    host: _Host = setting("host", "127.0.0.1")
    """The address to listen on. 0.0.0.0 lets other machines connect."""
    port: _Port = setting("port", 8000)
    """The port to listen on. 0 takes any free port."""
    allowed_hosts: _Hosts = setting("allowed_hosts", None)
    """More names that a request's Host header may have, such as a proxy's."""
    allowed_origins: _Origins = setting("allowed_origins", None)
    """Sites whose pages may call the server (CORS), such as [https://example.org]."""
    max_texts: Count = setting("max_texts", 1000)
    """The most texts that one request may have."""
    max_characters: _Characters = setting("max_characters", 100_000)
    """The most characters in one text or cell, and in all the texts of a request to /explain."""
    max_body_megabytes: Positive = setting("max_body_megabytes", 2.0)
    """The largest size of a request's body."""

    @property
    def max_bytes(self) -> int:
        return round(min(self.max_body_megabytes, 1e9) * 1e6)
