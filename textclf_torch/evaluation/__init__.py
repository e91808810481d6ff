"""Scores, intervals and significance tests. Takes arrays and knows no model."""
# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from textclf_torch.evaluation.accumulator import Accumulator, evaluate
    from textclf_torch.evaluation.comparison import compare
    from textclf_torch.evaluation.encoding import Encoded, encode
    from textclf_torch.evaluation.grouping import System
    from textclf_torch.evaluation.results import ClassScores, Comparison, Evaluation, Pair
    from textclf_torch.evaluation.scores import METRICS, quick_scores
    from textclf_torch.evaluation.summary import comparison_summary, evaluation_summary

_EXPORTS = {
    "accumulator": ("Accumulator", "evaluate"),
    "comparison": ("compare",),
    "encoding": ("Encoded", "encode"),
    "grouping": ("System",),
    "results": ("ClassScores", "Comparison", "Evaluation", "Pair"),
    "scores": ("METRICS", "quick_scores"),
    "summary": ("comparison_summary", "evaluation_summary"),
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> Any:
    # On first use, so that predicting and checking a config need not wait for SciPy.
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
