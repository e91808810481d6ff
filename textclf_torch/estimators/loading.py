"""Load a saved model as a fitted estimator."""

from pathlib import Path
from typing import Any

from textclf_torch.estimators.matrix import LinearClassifier
from textclf_torch.estimators.text import TextClassifier
from textclf_torch.estimators.vectorizer import TextVectorizer
from textclf_torch.runs.saved_model import load_model
from textclf_torch.settings.declaration import pick
from textclf_torch.settings.fit import FitSettings


def load(folder: str | Path, device: str = "cpu") -> Any:
    """Return a saved `TextClassifier` or `LinearClassifier`.

    Parameters
    ----------
    folder : str or Path
        A model's folder, or that of the run that trained it.
    device : {"cpu", "auto", "cuda", "cuda:N"}
        Where to compute features and scores. PyTorch is imported only for a GPU.

    Examples
    --------
    >>> model.save("my_model")
    >>> load("my_model").predict(["My parcel has not come"]).tolist()
    ['delivery']
    """
    model = load_model(folder, device)
    if model.matrix_block:
        return LinearClassifier(**vars(pick(FitSettings, vars(model.settings))))._set_model(model)
    ngrams = model.settings.features
    features = ngrams and TextVectorizer(**vars(ngrams))
    names = model.columns.get("text", ["text"])
    text = names if len(names) > 1 else names[0]
    return TextClassifier(**vars(model.settings) | {"features": features}, text=text)._set_model(
        model
    )
