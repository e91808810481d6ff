"""Compute scores, intervals and significance tests from predictions, whatever model made them."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from textclf_torch._core.imports import lazy_names

if TYPE_CHECKING:
    from textclf_torch.evaluation.accumulator import Accumulator, evaluate
    from textclf_torch.evaluation.comparing.comparison import compare
    from textclf_torch.evaluation.comparing.pairing import System
    from textclf_torch.evaluation.comparing.results import Comparison
    from textclf_torch.evaluation.encoding import encode
    from textclf_torch.evaluation.results import Evaluation
    from textclf_torch.evaluation.scores import quick_scores
    from textclf_torch.evaluation.summary import comparison_summary, evaluation_summary

_EXPORTS = {
    "accumulator": ("Accumulator", "evaluate"),
    "comparing.comparison": ("compare",),
    "comparing.pairing": ("System",),
    "comparing.results": ("Comparison",),
    "encoding": ("encode",),
    "results": ("Evaluation",),
    "scores": ("quick_scores",),
    "summary": ("comparison_summary", "evaluation_summary"),
}
__all__ = [name for names in _EXPORTS.values() for name in names]
__getattr__ = lazy_names(
    __name__, {name: f"evaluation.{module}" for module in _EXPORTS for name in _EXPORTS[module]}
)
