"""The commands as Python functions, such as `runs.train` and `runs.predict`.

Each takes the command's settings as keyword arguments: `min_df=2` for `features.min_df=2`.
"""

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
    "update": "runs.updating.command",
    "shares": "runs.class_shares.command",
}
__all__ = list(_COMMANDS)
__getattr__ = lazy_names(__name__, _COMMANDS)
