"""The commands' jobs as functions. Each takes the command's settings by their Python names."""

from textclf_torch._core.lazy import lazy_names

_JOBS = {
    "train": "runs.training",
    "sweep": "runs.sweeps",
    "predict": "runs.prediction",
    "export": "runs.exporting",
    "serve": "runs.serving",
    "evaluate": "runs.evaluation",
    "compare": "runs.comparison",
    "explain": "runs.explanation",
    "audit": "runs.auditing",
}
__all__ = list(_JOBS)
__getattr__ = lazy_names(__name__, _JOBS)

# The settings of the rows that only training has a use for.
FOR_TRAINING = (
    *("train", "train_labels", "validation", "validation_labels"),
    *("test_size", "validation_size", "split_seed", "time", "weight", "scratch"),
    *("group_duplicates", "min_class_rows", "time_format"),
)
# The reading options that predict accepts and ignores, so that one set serves every job.
IDLE_IN_PREDICT = (
    *("label", "label_separator", "multilabel", "label_vectors"),
    *("skip_unlabelled", "exclude_labels", "where", "streaming"),
)
# How the keys start that audit ignores, so that train's settings serve it unchanged.
IDLE_IN_AUDIT = (
    *("report.", "sweep.", "evaluation.", "bootstrap.resamples", "bootstrap.seed"),
    *("trainer.checkpoint", "trainer.timeout", "trainer.resume", "data.streaming", "data.scratch"),
)
