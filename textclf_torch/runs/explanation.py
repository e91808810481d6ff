"""The explain job: each label's strongest terms, or each term's part in one text's score."""

from typing import TYPE_CHECKING, Any

from textclf_torch._core.formatting import warn
from textclf_torch._core.validation import argument
from textclf_torch.data.readers.request import fold
from textclf_torch.errors import InputError
from textclf_torch.features.base import as_texts
from textclf_torch.runs.saved_model import load_text_model
from textclf_torch.settings.commands import with_defaults
from textclf_torch.settings.jobs import ExplainSettings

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
    values = with_defaults("explain", settings | {"model": model, "text": text})
    question, loaded = ExplainSettings.of(values), load_text_model(values)

    from textclf_torch.explanations.terms import TopTerms, explain_prediction, top_terms
    from textclf_torch.features.base import Inputs

    if text is None:
        top = top_terms(loaded, question.top_k)
        if question.label is None:
            return top
        name = loaded.labels.names[loaded.labels.index(question.label, "`label`")]
        return TopTerms({name: top[name]})
    row = Inputs(as_texts([text]), columns=_cells(question.columns or {}, loaded.other_columns))
    found = explain_prediction(loaded, row, question.label, question.against)
    if not found.has_known_feature:
        warn("The text has no feature that the model knows, so only the bias speaks.")
    return found


def _cells(given: dict[str, Any], wanted: dict[str, str]) -> dict[str, list[Any]]:
    cells = {fold(name): cell for name, cell in given.items()}
    if cells.keys() != set(map(fold, wanted)):
        example = argument("columns", dict.fromkeys(wanted, "VALUE"))
        raise InputError(
            f"The model takes exactly these columns beside the text, empty or not: {example}"
            if wanted
            else "The model takes no columns beside the text. Remove `columns`."
        )
    return {name: [cells[fold(name)]] for name in wanted}
