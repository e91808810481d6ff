"""The types of the requests and responses, and the checks on a request's body."""

import json
from typing import Annotated, Any, TypeVar

import msgspec
import regex
from fastapi import HTTPException
from msgspec import Meta, Struct

from textclf_torch._core.formatting import listing
from textclf_torch._core.validation import Count, Fraction
from textclf_torch.explanations.breakdown import CellState
from textclf_torch.features.base import Inputs
from textclf_torch.settings.saved_model import ServerSettings

# Unicode normalisation sorts a run of combining marks in quadratic time, and holds the GIL.
MAX_MARKS = 500
_MARK = r"[\p{M}\uff9e\uff9f\xad]"
_TOO_MANY_MARKS = regex.compile(f"(?<!{_MARK}){_MARK}{{{MAX_MARKS + 1}}}")
_EXAMPLE = '{"texts": ["Where is my parcel?"]}'

Cells = Annotated[
    dict[str, list[str | int | float | bool | None]],
    Meta(description="For a model that reads other columns: a cell for each text, by column."),
]
Breakdown = Annotated[
    bool,
    Meta(
        description="Also split each score by whole words and columns. With one label a row and "
        "three or more labels, `against` then defaults to the likeliest other label."
    ),
]


class TextsRequest(Struct, forbid_unknown_fields=True):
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
    """`predicted` is null where the model abstains.

    `top_k` adds label_1, confidence_1 and so on. `probabilities` adds probability_LABEL.
    """

    predicted: str | list[str] | None
    confidence: float
    no_known_feature: bool


class ColumnContribution(Struct):
    name: str
    state: CellState
    contribution: float


class LabelExplanation(Struct):
    """score = bias + the terms' contributions. A span is [start, end, share], in code points.

    `breakdown` adds the last four fields. Then also score = bias + words + columns + rest.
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


Request = TypeVar("Request", bound=TextsRequest)


def parse(body: bytes, kind: type[Request]) -> Request:
    try:
        # Unlike msgspec, json accepts a lone surrogate, which a truncated text may end in.
        values = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The body is not JSON ({error}). Send {_EXAMPLE}.") from None
    try:
        return msgspec.convert(values, kind)
    except (msgspec.ValidationError, ValueError) as error:
        raise HTTPException(422, f"{error!s:.300}. A request looks like {_EXAMPLE}.") from None


def checked_inputs(request: TextsRequest, names: list[str], settings: ServerSettings) -> Inputs:
    """Return a request's rows, if they are within the limits and have the columns in `names`."""
    texts = request.texts
    require_within(len(texts), settings.max_texts, "The request has {} texts", "max_texts")
    columns: dict[str, Any] = {name: request.columns.get(name, []) for name in names}
    for name, cells in ("texts", texts), *columns.items():
        for row, cell in enumerate(cells[: len(texts)]):
            _check_size(cell, f"{name}[{row}]", settings)
    for name in "label", "against":
        _check_size(getattr(request, name, None), name, settings)
    if wrong := [name for name, cells in columns.items() if len(cells) != len(texts)]:
        detail = f'In "columns", these need one cell for each text: {listing(wrong)}.'
        raise HTTPException(422, f"{detail} Give null for an empty cell.")
    return Inputs(texts, columns=columns)


def _check_size(value: Any, place: str, settings: ServerSettings) -> None:
    if isinstance(value, str):
        subject = f"{place} has {{}} characters"
        require_within(len(value), settings.max_characters, subject, "max_characters")
        if len(value) > MAX_MARKS and not value.isascii() and _TOO_MANY_MARKS.search(value):
            raise HTTPException(413, f"{place} has over {MAX_MARKS} combining marks in a row.")


def require_within(size: int, limit: int, subject: str, setting: str) -> None:
    if size > limit:
        problem = f"{size:,}".join(subject.rsplit("{}", 1))
        raise HTTPException(413, f"{problem}; the limit is {limit:,} (the server's {setting}).")
