"""The settings of the commands that use a saved model."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from textclf_torch._core.limits import MAX_TEXT_CHARACTERS
from textclf_torch._core.validation import Count, Device, Fraction, Positive, Size
from textclf_torch.errors import InputError
from textclf_torch.settings.command_settings import Confidence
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
_Pair = Annotated[list[str | int | float] | None, Meta(description="two values, such as [a,b]")]
_SampleSize = Annotated[int, Meta(ge=1, le=100_000, description="from 1 to 100,000")]
_ALWAYS = Condition(lambda settings: True, "in predict, which always streams")
_ALL_KEPT = Condition(
    lambda settings: settings.keep_columns, "with `keep_columns=True`, which copies every column"
)


@dataclass(frozen=True)
class ModelFolder(CheckedSettings):
    model: PathName | None = setting("model", None)
    """The saved model: a training run's folder, or the model/ folder inside it."""

    @property
    def folder(self) -> str:
        """The value of `model`. Raises InputError if the user left it out."""
        return required(self.model, "model", "DIR")


@dataclass(frozen=True)
class ModelOverrides(ModelFolder):
    """A saved model's folder, and the saved settings that a user may override on loading it."""

    threshold: Fraction | None = setting("decision.threshold", None)
    """Predict the `positive` label whenever its probability is at least this value. This replaces
    the threshold that the model was saved with."""
    positive: Any = setting("decision.positive", None)
    """The label that `threshold` applies to. The default is the positive label set in training. If
    none was set, it is 1, true or yes where the labels are such a pair, and every label of a
    multilabel model."""
    encoder: PathName | None = setting("encoder.model", None)
    """The path of the pretrained encoder's folder, if that folder has moved since training."""


@dataclass(frozen=True)
class SavedModelSettings(ModelOverrides):
    device: Device = setting("trainer.device", "auto")
    """The device that runs the model: "cpu", "cuda" or "cuda:N". "auto" uses a GPU only if the
    model has a pretrained encoder."""


@dataclass(frozen=True)
class PredictSettings(CheckedSettings):
    input: Paths = setting("input", None)
    """The texts to label: a file, a folder, a glob, a URL or a list of those. With -, each line of
    standard input is a text."""
    output: PathName | None = setting("output", None)
    """Where to write the predictions: a .csv, .tsv, .jsonl, .parquet, .arrow or .xlsx file. A
    folder, such as out/, gets a file for each input file. By default, CSV goes to standard
    output."""
    overwrite: bool = setting("overwrite", False)
    """Replace an output file even if it was edited, or is not an earlier output of predict."""
    id_column: str | int | None = setting("id_column", None, ignored=[_ALL_KEPT])
    """A column of the input to copy into the output, such as an id or the text itself."""
    keep_columns: bool = setting("keep_columns", False)
    """Write all the input's columns before the predictions."""
    keep: str | int | list[Any] | None = setting("keep", None)
    """Filter the input: write only the rows whose predicted label is this label, or is in this
    list. Those rows keep all their input columns, unless `id_column` is set."""
    top_k: Count | None = setting("top_k", None)
    """Add columns for this many of the likeliest labels and their probabilities."""
    probabilities: bool = setting("probabilities", False)
    """Add a column for every label's probability."""
    min_confidence: Fraction | None = setting("min_confidence", None)
    """Leave a row's predicted label empty (abstain) if its confidence is below this value. The
    default is the value saved with the model, if any. With 0, every row gets a label."""
    streaming: bool = setting("data.streaming", True, ignored=[_ALWAYS], unused_by=["predict"])
    """This has no effect, because predict always reads, labels and writes a batch at a time."""


@dataclass(frozen=True)
class SharesSettings(CheckedSettings):
    input: Paths = setting("input", None)
    """The corpus: a file, a folder, a glob, a URL or a list of those. With -, each line of standard
    input is a text."""
    labelled: Paths = setting("labelled", None)
    """A random sample of the corpus with labels, such as the sample.csv of an earlier call once you
    have filled it in. Only with this do the shares get intervals."""
    labelled_encoding: str | None = setting("labelled_encoding", None, needs="labelled")
    """The text encoding of `labelled`. By default it is UTF-8 for sample.csv, and otherwise
    `encoding`."""
    check_sample: bool = setting("check_sample", True, needs="labelled")
    """Refuse rows in `labelled` that are clearly not a random sample of the corpus."""
    by: str | int | None = setting("by", None)
    """A column such as a month or a product. The shares are also given for each of its values."""
    period: Literal["year", "month", "day"] | None = setting("period", None, needs="by")
    """If `by` holds dates such as 2024-03-31, group them by "year", "month" or "day"."""
    between: _Pair = setting("between", None, needs="by")
    """Two values of `by` whose difference to test. By default, every pair among the 12 commonest
    values is tested."""
    sample_size: _SampleSize = setting("sample_size", 200)
    """The number of random rows to write to sample.csv."""
    seed: Size = setting("seed", 0)
    """The seed that draws the sample."""
    confidence: Confidence = setting("confidence", 0.95)
    """The confidence level of every interval."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.between and self.labelled is None:
            raise InputError(
                "Testing a difference needs labels. Add `labelled`, or remove `between`."
            )
        if self.between and len(set(map(str, self.between))) != 2:
            raise InputError("`between` takes two different values of `by`, as in `between=[a,b]`.")


@dataclass(frozen=True)
class ExportSettings(CheckedSettings):
    output: PathName | None = setting("output", None)
    """The folder to write. An earlier export there is replaced."""
    overwrite: bool = setting("overwrite", False)
    """Replace an earlier export even if its files were edited."""
    precision: Literal["float32", "int8"] = setting("precision", "float32")
    """The precision of an exported encoder's weights. With "int8" the encoder is a quarter of its
    "float32" size and faster, but a few predictions change."""
    input: Paths = setting("input", None)
    """Texts on which to measure how often an "int8" export gives the same label as the model. By
    default they come from the data files of the model's training run."""


@dataclass(frozen=True)
class ExplainSettings(CheckedSettings):
    text: str | None = setting("text", None, verbatim=True)
    """The text to explain. Without one, each label's strongest terms are listed."""
    label: Any = setting("label", None)
    """The label to explain. By default it is the predicted one or, with no text, every label."""
    against: Any = setting("against", None, needs="text")
    """A second label to compare with. The explanation then shows why `label` scores above it."""
    columns: dict[str, Any] | None = setting("columns", None, needs="text")
    """The text's numeric and categorical columns, if the model was trained with any, as in
    `columns={"age": 31}`."""
    top_k: Count = setting("top_k", 10)
    """How many terms to show. The contributions of the remaining terms are summed in one row."""
    json: bool = setting("json", False)
    """Print the explanation as JSON, with every term of the text and its character offsets."""


@dataclass(frozen=True)
class ServerSettings(CheckedSettings):
    host: _Host = setting("host", "127.0.0.1")
    """The address to listen on. 0.0.0.0 lets other machines connect."""
    port: _Port = setting("port", 8000)
    """The port to listen on. 0 takes any free port."""
    allowed_hosts: _Hosts = setting("allowed_hosts", None)
    """Further host names to accept in a request's Host header, such as a reverse proxy's name."""
    allowed_origins: _Origins = setting("allowed_origins", None)
    """Sites whose pages may call the server (CORS), such as [https://example.org]."""
    max_texts: Count = setting("max_texts", 1000)
    """The most texts that one request may have."""
    max_characters: _Characters = setting("max_characters", 100_000)
    """The most characters that one text or column value may have. For /explain, the limit applies
    to all the texts of a request together."""
    max_body_megabytes: Positive = setting("max_body_megabytes", 2.0)
    """The largest request body that the server accepts, in megabytes."""

    @property
    def max_bytes(self) -> int:
        return round(min(self.max_body_megabytes, 1e9) * 1e6)
