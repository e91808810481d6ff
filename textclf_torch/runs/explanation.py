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
    """Explain a saved model's prediction for a text, or list the terms that favour each label.

    Parameters
    ----------
    model : path
        The folder that `train` wrote, or the model/ folder inside it.
    text : str, optional
        The text to explain. Without a text, the result has each label's `top_k` strongest terms.
    **settings
        The explain command's settings. `label` is the label to explain, and `against` is a label to
        compare it with. `top_k` is the number of terms to list. `columns` has the row's numeric and
        categorical values, as in `columns={"age": 31}`.

    Examples
    --------
    >>> explain("outputs/tickets", "Where is my parcel?").predicted
    'delivery'
    """
    config = RunConfig.of("explain", settings | {"model": model, "text": text})
    request = config.explain
    loaded = load_text_model(config.saved)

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
        warn(
            "The model knows none of the terms in this text, so its bias alone decides the label. "
            "Any other text with no known terms gets the same answer."
        )
    return explained


def _row_cells(columns: dict[str, Any], required: dict[str, str]) -> dict[str, list[Any]]:
    """Check that `columns` has exactly the `required` names, and return it as a one-row table."""
    if columns and not required:
        raise InputError("The model takes no columns other than the text. Remove `columns`.")
    cells = {normalize_name(name): cell for name, cell in columns.items()}
    if cells.keys() != set(map(normalize_name, required)):
        example = format_setting("columns", dict.fromkeys(required, "VALUE"))
        raise InputError(
            "This model reads other columns besides the text. Give a value for each of them, even "
            f"if it is empty, and for no others: {example}"
        )
    return {name: [cells[normalize_name(name)]] for name in required}
