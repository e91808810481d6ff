"""The commands as functions. Each takes the command's settings by their Python names."""

from textclf_torch._core.imports import lazy_names

_COMMANDS = {
    "train": "runs.training.command",
    "sweep": "runs.sweeps.command",
    "predict": "runs.prediction.command",
    "export": "runs.exporting",
    "serve": "runs.serving",
    "evaluate": "runs.evaluation",
    "compare": "runs.comparison",
    "explain": "runs.explanation",
    "audit": "runs.auditing.command",
}
__all__ = list(_COMMANDS)
__getattr__ = lazy_names(__name__, _COMMANDS)
