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
    """Load a saved model as a fitted `TextClassifier` or `LinearClassifier`.

    Parameters
    ----------
    folder : str or Path
        The folder that `save` wrote, or the folder that the train command wrote.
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
    arguments = dict(vars(model.settings))
    if model.settings.features is not None:
        arguments["features"] = TextVectorizer(**vars(model.settings.features))
    text_columns = model.columns.get("text", ["text"])
    arguments["text"] = text_columns if len(text_columns) > 1 else text_columns[0]
    return TextClassifier(**arguments)._set_model(model)
