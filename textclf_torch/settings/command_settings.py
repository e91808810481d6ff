"""The settings that belong to a command and not to a fit. Each record checks itself."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from textclf_torch._core.limits import MAX_TEXT_CHARACTERS
from textclf_torch._core.validation import Count, Device, Fraction, NonNegative, Positive, Size
from textclf_torch.errors import InputError
from textclf_torch.settings.declaration import CheckedSettings, Condition, PathName, Paths, setting
from textclf_torch.settings.fit import Metric
from textclf_torch.settings.reading import Column, ReadOptions

Resamples = Annotated[int, Meta(ge=0, le=10**6, description="a whole number from 0 to 1,000,000")]
Confidence = Annotated[float, Meta(gt=0, lt=1, description="a fraction such as 0.95")]
_Significance = Annotated[float, Meta(gt=0, lt=1, description="between 0 and 1, such as 0.05")]
Beta = Annotated[float, Meta(gt=0, lt=1e6, description="a positive number, such as 2")]
_Folds = Annotated[int, Meta(ge=2, description="a whole number, 2 or more")]
_Seconds = Annotated[float, Meta(gt=0, lt=1e9, description="a number above 0")]
_Similarity = Annotated[float, Meta(ge=0.5, le=1, description="from 0.5 to 1")]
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
_AUDIT = ("audit",)
_ALWAYS = Condition(lambda s: True, "in predict, which always streams")
_ALL_KEPT = Condition(lambda s: s.keep_columns, "beside `keep_columns=True`, which keeps them all")


@dataclass(frozen=True)
class FoldSettings(CheckedSettings):
    n_folds: _Folds | None = setting("cv.folds", None)
    """Cross-validate on the training rows with this many folds. An audit uses 5 by default."""
    stratified: bool = setting("cv.stratified", True, needs="n_folds")
    """Give each class the same share of every fold."""


@dataclass(frozen=True)
class RecoverySettings(CheckedSettings):
    checkpoint_seconds: NonNegative | None = setting(
        "trainer.checkpoint_seconds", 60.0, unused_by=_AUDIT
    )
    """The seconds between checkpoints. `checkpoint_seconds=None` writes none."""
    resume: PathName | None = setting("trainer.resume", None, unused_by=_AUDIT)
    """The folder of an interrupted run to continue."""
    timeout_seconds: _Seconds = setting("trainer.timeout_seconds", 1800.0, unused_by=_AUDIT)
    """Under torchrun, how long a rank waits for the others."""


@dataclass(frozen=True)
class SweepSettings(CheckedSettings):
    sweep_metric: Metric | None = setting("sweep.metric", None, unused_by=_AUDIT)
    """The score that ranks a sweep. By default it is `metric`, or micro F1 for multilabel data."""


@dataclass(frozen=True)
class BootstrapSettings(CheckedSettings):
    resamples: Resamples = setting("bootstrap.resamples", 10_000, unused_by=_AUDIT)
    """The number of resamples. With 0 there are no bootstrap intervals."""
    confidence: Confidence = setting("bootstrap.confidence", 0.95)
    """The level of every interval."""
    bootstrap_seed: Size = setting("bootstrap.seed", 0, unused_by=_AUDIT)
    """The seed of the resamples."""

    @property
    def arguments(self) -> dict[str, Any]:
        """These settings under the names that the functions of `evaluation` take."""
        return {
            "resamples": self.resamples,
            "confidence": self.confidence,
            "seed": self.bootstrap_seed,
        }


@dataclass(frozen=True)
class ScoringSettings(BootstrapSettings):
    beta: Beta = setting("evaluation.beta", 2.0, unused_by=_AUDIT)
    """The beta of the F-beta score."""
    top_terms: Size = setting("report.top_terms", 10, unused_by=_AUDIT)
    """How many terms the report lists for each label."""
    mistakes: Size = setting("report.mistakes", 20, unused_by=_AUDIT)
    """How many mistakes the report shows. The most confident come first."""
    tensorboard: bool = setting("report.tensorboard", True, unused_by=_AUDIT)
    """Write the run's tensorboard/ folder."""


@dataclass(frozen=True)
class ModelFolder(CheckedSettings):
    model: PathName | None = setting("model", None)
    """A run's folder, or the model/ folder inside it."""


@dataclass(frozen=True)
class SavedModelSettings(ModelFolder):
    device: Device = setting("trainer.device", "auto")
    """Where to score: "cpu", "cuda" or "cuda:N". "auto" takes a GPU only for an encoder."""
    encoder: PathName | None = setting("encoder.model", None)
    """The new place of an encoder's folder that has moved since training."""


@dataclass(frozen=True)
class PredictSettings(CheckedSettings):
    input: Paths = setting("input", None)
    """A file, a folder, a glob, a URL or a list. With -, each line of standard input is a text."""
    output: PathName | None = setting("output", None)
    """A .csv, .tsv, .jsonl, .parquet or .xlsx file. A folder, such as out/, gets a file for each
    input file. By default, CSV goes to standard output."""
    overwrite: bool = setting("overwrite", False)
    """Replace an output file even if it is not an earlier output of predict."""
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
class ExportSettings(ModelFolder):
    output: PathName | None = setting("output", None)
    """The folder to write. An earlier export there is replaced."""
    overwrite: bool = setting("overwrite", False)
    """Replace an earlier export even if its files were edited."""
    precision: Literal["float32", "int8"] = setting("precision", "float32")
    """With "int8", an encoder is a quarter of the size and faster, and a few answers change."""


@dataclass(frozen=True)
class CompareSettings(CheckedSettings):
    runs: Paths = setting("runs", None)
    """Folders of runs or sweeps, globs, or any system's table with label and predicted columns."""
    metric: Metric = setting("metric", "accuracy")
    """The score to test. McNemar's test decides accuracy, and a permutation test decides F1."""
    correction: Literal["holm", "bonferroni", "none"] = setting("correction", "holm")
    """How to correct the p-values for the number of pairs, over all test sets."""
    alpha: _Significance = setting("alpha", 0.05)
    """The significance level."""
    label_separator: str | None = setting("data.label_separator", None, verbatim=True)
    """The text between several labels in a cell of another system's table."""
    group: Column = setting("data.group", None)
    """A column of other systems' tables. The tests then treat each group of rows as one unit."""
    encoding: str = setting("data.encoding", ReadOptions.encoding)
    """The encoding of other systems' tables."""


@dataclass(frozen=True)
class ExplainSettings(ModelFolder):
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
class AuditSettings(CheckedSettings):
    input: Paths = setting("input", None)
    """Unlabelled texts. The audit chooses which to label next, and tests them for drift."""
    similarity: _Similarity = setting("audit.similarity", 0.8)
    """The share of words and bigrams that near-duplicates have in common, from 0.5 to 1."""
    to_label: Count = setting("audit.to_label", 1000, needs="input")
    """The most rows that to_label.csv may have."""
    significance: _Significance = setting("audit.significance", 0.05, needs="input")
    """The significance level of the test for drift."""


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


def required(value: Any, name: str, example: str) -> Any:
    if value is None:
        raise InputError(f"`{name}` is missing. Add `{name}={example}`.")
    return value
