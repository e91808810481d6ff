"""`Explainer`, which holds the `explain` and `top_terms` methods of a `TextClassifier`."""

from textclf_torch.errors import InputError
from textclf_torch.estimators.text import TextClassifier
from textclf_torch.inspection.explanation import Explanation

__all__ = ["Explainer", "Explanation"]


class Explainer:
    """Explain a model's scores by their terms.

    Parameters
    ----------
    model : TextClassifier, fitted

    Examples
    --------
    >>> Explainer(model).explain("a late parcel", "delivery").terms[0][0]
    'parcel'
    """

    def __init__(self, model: TextClassifier) -> None:
        if not isinstance(model, TextClassifier):
            raise InputError("Only a TextClassifier has terms to explain by. Read coef_ instead.")
        model._fitted()
        self.model = model

    def top_terms(self, n_terms: int = 10) -> dict[str, list[tuple[str, float]]]:
        return self.model.top_terms(n_terms)

    def explain(self, text: str, label: str, against: str | None = None) -> Explanation:
        return self.model.explain(text, label, against)

    top_terms.__doc__ = TextClassifier.top_terms.__doc__
    explain.__doc__ = TextClassifier.explain.__doc__
