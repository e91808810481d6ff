"""The explain command: find each label's strongest terms, or each term's share of a score."""

from typing import TYPE_CHECKING, Any

from textclf_torch._core.formatting import warn
from textclf_torch._core.validation import format_setting
from textclf_torch.data.readers.request import normalize_name
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs, as_texts
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.settings.run_config import RunConfig

if TYPE_CHECKING:
    from textclf_torch.explanations.terms import ExplainedPrediction, TopTerms


def explain(
    model: Any = None, text: str | None = None, **settings: Any
) -> "TopTerms | ExplainedPrediction":
    """Return a saved model's strongest terms, or why it gives a text its labels.

    Parameters
    ----------
    model : path
        A run's folder, or its model/.
    text : str, optional
        The text to explain. Without one, the result has each label's `top_k` terms.
    **settings
        The command's settings: `label`, `against`, `top_k`, and the row's other `columns`.

    Examples
    --------
    >>> explain("outputs/tickets", "Where is my parcel?").predicted
    'delivery'
    """
    config = RunConfig.of("explain", settings | {"model": model, "text": text})
    request, loaded = config.explain, load_text_model(config.saved)

    from textclf_torch.explanations.terms import TopTerms, explain_prediction, top_terms

    if text is None:
        top = top_terms(loaded, request.top_k)
        if request.label is None:
            return top
        name = loaded.labels.names[loaded.labels.index(request.label, "`label`")]
        return TopTerms({name: top[name]})
    row = Inputs(as_texts([text]), columns=_row_cells(request.columns or {}, loaded.other_columns))
    explained = explain_prediction(loaded, row, request.label, request.against)
    if not explained.has_known_feature:
        warn("The text has no feature that the model knows, so the bias alone decides.")
    return explained


def _row_cells(columns: dict[str, Any], required: dict[str, str]) -> dict[str, list[Any]]:
    cells = {normalize_name(name): cell for name, cell in columns.items()}
    if cells.keys() != set(map(normalize_name, required)):
        example = format_setting("columns", dict.fromkeys(required, "VALUE"))
        raise InputError(
            f"Give exactly the model's other columns, even if some are empty: {example}"
            if required
            else "The model takes no columns other than the text. Remove `columns`."
        )
    return {name: [cells[normalize_name(name)]] for name in required}
