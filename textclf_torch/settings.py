"""Every setting of a fit, its default, and the combinations that are refused.

Imports nothing heavy, so that a command can check its config at once.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from textclf_torch.errors import InputError

# The models are listed beside their losses, in objective/losses.py.
CHOICES: dict[str, tuple[str | None, ...]] = {
    "variant": ("multinomial", "binarized", "bernoulli", "complement"),
    "resample": (None, "over", "under"),
    "metric": ("accuracy", "micro_f1", "macro_f1"),
    "penalty": ("l2", "weight_decay", "l1", "elastic_net", "none"),
    "optimizer": ("auto", "lbfgs", "sgd", "adam"),
    "schedule": ("linear", "cosine", "constant"),
}

# The config group that holds each setting. `model`, `penalty` and `optimizer` name their group.
GROUPS = {
    "model": ("class_weight", "resample", "bias", "variant", "alpha", "metric", "time_budget"),
    "penalty": ("C", "strength", "l1_ratio"),
    "optimizer": ("lr", "momentum", "schedule", "lazy", "tolerance"),
    "trainer": ("device", "epochs", "batch_size", "patience"),
    "decision": ("positive", "threshold", "target_precision", "target_recall"),
}

DEFAULT_WEIGHT_DECAY = 1e-5
DEFAULT_BUCKETS = 2**20

_POSITIVE = ("C", "strength", "alpha", "lr", "tolerance", "time_budget")
_FRACTIONS = ("l1_ratio", "momentum", "threshold", "target_precision", "target_recall")
_COUNTS = ("epochs", "batch_size", "patience")
_TRAINING = (
    "penalty",
    *GROUPS["penalty"],
    "optimizer",
    *GROUPS["optimizer"],
    *_COUNTS,
    "bias",
)


def config_key(name: str) -> str:
    """Return a setting's name on the command line, such as `penalty.C` for `C`."""
    return next((f"{group}.{name}" for group, names in GROUPS.items() if name in names), name)


@dataclass(kw_only=True, eq=False, repr=False)
class Settings:
    """The arguments of the estimators. docs/configuration.md explains each."""

    model: str = "logistic"
    class_weight: str | Mapping[Any, float] | None = None
    resample: str | None = None
    bias: bool = True
    variant: str = "multinomial"
    alpha: float = 1.0
    metric: str = "accuracy"
    time_budget: float | None = None

    penalty: str = "l2"
    C: float | None = None
    strength: float | None = None
    l1_ratio: float = 0.5

    optimizer: str = "auto"
    lr: float | None = None
    momentum: float = 0.9
    schedule: str = "linear"
    lazy: bool = False
    tolerance: float = 1e-5

    device: str = "auto"
    epochs: int | None = None
    batch_size: int = 256
    patience: int | None = None

    positive: Any = None
    threshold: float | None = None
    target_precision: float | None = None
    target_recall: float | None = None

    seed: int = 0
    verbose: bool = False

    def check(self) -> None:
        """Refuse a value out of range, and settings that conflict or would be ignored."""
        self._check_values()
        for names, reason in self._unused():
            for name in names:
                if getattr(self, name) != getattr(Settings, name):
                    raise InputError(f"{self._show(name)} has no effect {reason}. Remove it.")
        for names in ("C", "strength"), ("threshold", "target_precision", "target_recall"):
            given = [self._show(name) for name in names if getattr(self, name) is not None]
            if len(given) > 1:
                raise InputError(f"{' and '.join(given)} set the same thing. Keep one.")
        if self.class_weight is not None and self.resample is not None:
            raise InputError(
                "model.class_weight and model.resample both correct imbalance. Keep one."
            )

    def check_features(self, weighting: str, reduce: str | None) -> None:
        """Refuse features that the model cannot use."""
        if reduce and self.model in ("naive_bayes", "nbsvm", "auto"):
            raise InputError(
                f"model={self.model} counts terms, and features.reduce={reduce} leaves none. "
                "Remove features.reduce, or try model=logistic."
            )
        if self.variant in ("binarized", "bernoulli") and weighting == "tfidf":
            raise InputError(
                f"model.variant={self.variant} sees only whether a term is present, so TF-IDF "
                "would be ignored. Use features=binary."
            )

    def check_streamable(self) -> None:
        """Refuse what needs all the rows in one process's memory."""
        for name, refused in (
            ("model", self.model in ("naive_bayes", "nbsvm", "auto")),
            ("resample", self.resample is not None),
        ):
            if refused:
                raise InputError(
                    f"{self._show(name)} needs all rows in memory, in one process. Streaming and "
                    "several processes work with model=logistic, ovr or svm, and class weights."
                )

    def _unused(self) -> list[tuple[tuple[str, ...], str]]:
        minibatch = self.optimizer in ("sgd", "adam")
        model, penalty, optimizer = (f"with {self._show(name)}" for name in list(GROUPS)[:3])
        rules = [
            (self.model in ("naive_bayes", "auto"), _TRAINING, model),
            (self.model != "naive_bayes", ("variant",), model),
            (self.model not in ("naive_bayes", "nbsvm"), ("alpha",), model),
            (self.model != "auto", ("time_budget",), model),
            (self.model == "auto", ("resample",), model),
            (self.penalty == "none", ("C", "strength"), penalty),
            (self.penalty == "weight_decay", ("C",), f"{penalty}, which takes penalty.strength"),
            (self.penalty != "elastic_net", ("l1_ratio",), penalty),
            (not minibatch, ("lr", "schedule", "lazy", "batch_size"), optimizer),
            (minibatch, ("tolerance",), f"{optimizer}, which runs for trainer.epochs"),
            (self.optimizer != "sgd", ("momentum",), optimizer),
            (self.lazy, ("momentum",), "with optimizer.lazy=true"),
        ]
        return [(names, reason) for applies, names, reason in rules if applies]

    def _check_values(self) -> None:
        for name, choices in CHOICES.items():
            listed = ", ".join(choice or "null" for choice in choices)
            self._require(name, getattr(self, name) in choices, f"one of {listed}")
        for name in (*_POSITIVE, *_FRACTIONS, *_COUNTS):
            value = getattr(self, name)
            if value is None and getattr(Settings, name) is None:
                continue
            if name in _POSITIVE:
                self._require(name, _is_number(value) and value > 0, "a number above 0")
            elif name in _FRACTIONS:
                self._require(name, _is_number(value) and 0 <= value <= 1, "from 0 to 1")
            else:
                self._require(name, _is_number(value, Integral) and value > 0, "a count above 0")
        for name in "bias", "lazy":
            self._require(name, getattr(self, name) in (True, False), "true or false")
        self._require("momentum", self.momentum < 1, "below 1")
        whole = _is_number(self.seed, Integral) and 0 <= self.seed < 2**32
        self._require("seed", whole, "a whole number from 0 to 2^32 - 1")
        known = re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(self.device))
        self._require("device", bool(known), "auto, cpu, cuda or cuda:N")
        weights = self.class_weight
        self._require(
            "class_weight",
            all(_is_number(weight) and weight > 0 for weight in weights.values())
            if isinstance(weights, Mapping)
            else weights is None or (isinstance(weights, str) and weights == "balanced"),
            "balanced, or weights above 0 by label, such as {spam:5}",
        )

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"{self._show(name)} is not valid: it must be {expected}.")

    def _show(self, name: str) -> str:
        return f"{config_key(name)}={getattr(self, name)}"


def _is_number(value: Any, kind: type = Real) -> bool:
    return not isinstance(value, bool) and isinstance(value, kind) and math.isfinite(value)  # type: ignore[arg-type]
