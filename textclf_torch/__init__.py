"""Fast linear text classification in PyTorch, with confidence intervals and explanations."""

from typing import TYPE_CHECKING

from textclf_torch._core.imports import lazy_names

if TYPE_CHECKING:
    from textclf_torch.estimators.loading import load
    from textclf_torch.estimators.matrix import LinearClassifier
    from textclf_torch.estimators.text import TextClassifier
    from textclf_torch.estimators.vectorizer import TextVectorizer
    from textclf_torch.runs.prediction.scorer import BatchScorer

__all__ = ["BatchScorer", "LinearClassifier", "TextClassifier", "TextVectorizer", "load"]
__getattr__ = lazy_names(
    __name__,
    {
        "BatchScorer": "runs.prediction.scorer",
        "LinearClassifier": "estimators.matrix",
        "TextClassifier": "estimators.text",
        "TextVectorizer": "estimators.vectorizer",
        "load": "estimators.loading",
    },
)
