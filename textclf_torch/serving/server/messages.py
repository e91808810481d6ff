"""The JSON bodies of the server's requests and responses, as msgspec types.

Requests are validated against these types. The response types only describe the responses in the
OpenAPI schema, where these docstrings are shown too.
"""

from typing import Annotated

from msgspec import Meta, Struct

from textclf_torch._core.validation import Count, Fraction
from textclf_torch.explanations.breakdown import CellState

Cells = Annotated[
    dict[str, list[str | int | float | bool | None]],
    Meta(
        description="For a model with numeric or categorical columns: each column's name, with a "
        "list that has one value for each text."
    ),
]
Breakdown = Annotated[
    bool,
    Meta(
        description="Also split each score by whole words and by columns. For a single-label model "
        "with three or more classes, `against` then defaults to the likeliest other class."
    ),
]


class TextsRequest(Struct, forbid_unknown_fields=True):
    """The fields that requests to /predict and /explain have in common."""

    texts: list[str]
    columns: Cells = {}
    min_confidence: Fraction | None = None


class PredictRequest(TextsRequest):
    top_k: Count | None = None
    probabilities: bool = False


class ExplainRequest(TextsRequest):
    label: str | None = None
    against: str | None = None
    probabilities: bool = False
    breakdown: Breakdown = False


class PredictedRow(Struct):
    """The prediction for one text. `predicted` is null if the model abstains.

    If the request sets `top_k`, the row also has label_1, confidence_1, label_2 and so on. If it
    sets `probabilities`, the row also has probability_LABEL for each label. If the labels are
    ordered, it has their `expected` value.
    """

    predicted: str | list[str] | None
    confidence: float
    no_known_feature: bool


class ColumnContribution(Struct):
    name: str
    state: CellState
    contribution: float


class LabelExplanation(Struct):
    """A text's `score` for one label, split into the `bias` and the contributions of `terms`.

    Each of `spans` is [start, end, contribution], and locates a term in the text by code points.

    If the request sets `breakdown`, the score is also split as `bias` + `words` + `columns` +
    `rest`. `words` has a span for each whole word, and `rest` is what belongs to no word or column,
    such as an encoder's special tokens. If `against` names a label, `score` is the score of `label`
    minus the score of that other label.
    """

    label: str
    probability: float
    score: float
    bias: float
    terms: list[tuple[str, float]]
    spans: list[tuple[int, int, float]]
    against: str | None = None
    words: list[tuple[int, int, float]] = []
    columns: list[ColumnContribution] = []
    rest: float = 0.0


class ExplainedRow(PredictedRow):
    explanations: list[LabelExplanation]


class PredictResponse(Struct):
    predictions: list[PredictedRow]


class ExplainResponse(Struct):
    predictions: list[ExplainedRow]


class Refusal(Struct):
    detail: str
