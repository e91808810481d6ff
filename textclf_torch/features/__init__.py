"""Texts to sparse matrices. The heavy names load on first use, so checking settings is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from textclf_torch.features.settings import Settings, check_settings
from textclf_torch.features.texts import MAX_DOCUMENT_CHARACTERS, as_texts

if TYPE_CHECKING:
    from textclf_torch.features.counts import Counts
    from textclf_torch.features.vectorizer import TextVectorizer

__all__ = [
    "MAX_DOCUMENT_CHARACTERS",
    "Counts",
    "Settings",
    "TextVectorizer",
    "as_texts",
    "check_settings",
]

_MODULES = {"Counts": "counts", "TextVectorizer": "vectorizer"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
