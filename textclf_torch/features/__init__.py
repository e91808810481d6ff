"""Rows to blocks of features. `base.py` has the protocol that every block follows."""

from textclf_torch._core.lazy import lazy_names
from textclf_torch.features.ngrams.settings import Settings, check_settings
from textclf_torch.features.texts import MAX_DOCUMENT_CHARACTERS, as_texts

_LAZY = {"Counts": "features.ngrams.counts", "TextVectorizer": "estimators.vectorizer"}
__all__ = ["MAX_DOCUMENT_CHARACTERS", "Settings", "as_texts", "check_settings"]
__all__ += _LAZY
__getattr__ = lazy_names(__name__, _LAZY)
