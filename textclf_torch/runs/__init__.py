"""The commands as functions. Each takes the command's settings by their Python names."""

from textclf_torch._core.imports import lazy_names

_COMMANDS = {
    "train": "runs.training.job",
    "sweep": "runs.sweeps.job",
    "predict": "runs.prediction.job",
    "export": "runs.exporting",
    "serve": "runs.serving",
    "evaluate": "runs.evaluation",
    "compare": "runs.comparison",
    "explain": "runs.explanation",
    "audit": "runs.auditing.job",
}
__all__ = list(_COMMANDS)
__getattr__ = lazy_names(__name__, _COMMANDS)
