"""The settings of a fit, with their types and defaults. Imports nothing heavy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from textclf_torch._core.validation import Count, Device, Fraction, Positive, Seed, Share

DEFAULT_WEIGHT_DECAY = 1e-5
# With fewer rows a class, holding one out leaves its class far weaker than the others. The score of
# the held-out rows is then far below the model's score on new ones.
MIN_CLASS_ROWS = 5

Metric = Literal["accuracy", "micro_f1", "macro_f1"]
ClassWeight = Annotated[
    Literal["balanced"] | Mapping[Any, Positive] | None,
    Meta(description='balanced, or weights above 0 by label, such as `class_weight={"spam": 5}`'),
]


@dataclass(kw_only=True, eq=False, repr=False)
class Settings:
    """The arguments of the estimators. `TextClassifier` documents each."""

    model: str = "logistic"
    class_weight: ClassWeight = None
    resample: Literal["over", "under"] | None = None
    bias: bool = True
    variant: Literal["multinomial", "binarized", "bernoulli", "complement"] = "multinomial"
    alpha: Positive = 1.0
    metric: Metric = "accuracy"
    time_budget: Positive | None = None
    max_megabytes: Positive | None = None

    # A name, a Python object or a mapping with a _target_, as is `optimizer`. See targets.py.
    loss: Any = "auto"
    penalty: Literal["l2", "weight_decay", "l1", "elastic_net", "none"] = "l2"
    C: Positive | None = None
    strength: Positive | None = None
    l1_ratio: Fraction = 0.5

    optimizer: Any = "auto"
    lr: Positive | None = None
    momentum: Share = 0.9
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    lazy: bool = False
    tolerance: Positive = 1e-5

    device: Device = "auto"
    epochs: Count | None = None
    batch_size: Count = 256
    patience: Count | None = None

    positive: Any = None
    threshold: Fraction | None = None
    target_precision: Fraction | None = None
    target_recall: Fraction | None = None
    target_accuracy: Fraction | None = None
    calibrate: bool = False

    group_duplicates: bool = True
    seed: Seed = 0
    verbose: Any = False


def takes_minibatches(settings: Settings) -> bool:
    return settings.optimizer not in ("auto", "cg", "lbfgs")
