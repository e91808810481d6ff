"""`load`: a saved model as the estimator that could have fitted it."""

from pathlib import Path
from typing import Any

from textclf_torch.estimators.matrix import LinearClassifier
from textclf_torch.estimators.text import TextClassifier
from textclf_torch.estimators.vectorizer import TextVectorizer
from textclf_torch.runs.saved_model import load_on
from textclf_torch.settings.ngrams import check_ngrams


def load(folder: str | Path, device: str = "cpu") -> Any:
    """Return a saved `TextClassifier` or `LinearClassifier`.

    Parameters
    ----------
    folder : str or Path
        A model's folder, or that of the run that trained it.
    device : {"cpu", "auto", "cuda", "cuda:N"}
        Where to count and multiply. PyTorch is imported only for a GPU.

    Examples
    --------
    >>> model.save("my_model")
    >>> load("my_model").predict(["My parcel has not come"]).tolist()
    ['delivery']
    """
    model = load_on(folder, device)
    if model.featurizer("matrix"):
        return LinearClassifier(**model.settings)._adopt(model)
    given = model.settings["features"]
    features = given and TextVectorizer(**vars(check_ngrams(**given)))
    names = model.columns.get("text", ["text"])
    text = names if len(names) > 1 else names[0]
    return TextClassifier(**model.settings | {"features": features}, text=text)._adopt(model)
