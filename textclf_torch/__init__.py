"""Fast linear text classification in PyTorch, with honest uncertainty."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from textclf_torch.estimator import LinearClassifier, TextClassifier, load
    from textclf_torch.features import TextVectorizer

__all__ = ["LinearClassifier", "TextClassifier", "TextVectorizer", "load"]


def __getattr__(name: str) -> Any:
    # On first use, so that a command's --help need not wait for PyTorch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "features" if name == "TextVectorizer" else "estimator"
    return getattr(import_module(f"{__name__}.{module}"), name)
