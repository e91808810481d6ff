"""Scores, intervals and significance tests. Takes arrays and knows no model."""

from textclf_torch.evaluation.accumulator import Accumulator, evaluate
from textclf_torch.evaluation.comparison import METRICS, Comparison, Pair, compare
from textclf_torch.evaluation.encoding import Encoded, encode
from textclf_torch.evaluation.grouping import System
from textclf_torch.evaluation.results import ClassScores, Evaluation
from textclf_torch.evaluation.scores import quick_scores
from textclf_torch.evaluation.summary import comparison_summary, evaluation_summary

__all__ = [
    "METRICS",
    "Accumulator",
    "ClassScores",
    "Comparison",
    "Encoded",
    "Evaluation",
    "Pair",
    "System",
    "compare",
    "comparison_summary",
    "encode",
    "evaluate",
    "evaluation_summary",
    "quick_scores",
]
