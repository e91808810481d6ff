"""Computes the penalty l1 |W|_1 + l2 |W|^2 / 2. The bias is never penalised."""

from dataclasses import dataclass

import torch
from torch import Tensor

from textclf_torch.settings.fit import DEFAULT_WEIGHT_DECAY, FitSettings
from textclf_torch.settings.models import kind_of
from textclf_torch.settings.solver_choice import l1_share

_CACHE_FLOATS = 2**18


@dataclass(frozen=True)
class Penalty:
    l1: float = 0.0
    l2: float = 0.0

    @classmethod
    def from_settings(cls, settings: FitSettings, total_weight: float) -> "Penalty":
        """strength = 1 / (C S), split between the two terms by the L1 ratio."""
        if settings.penalty == "none":
            return cls()
        if settings.strength is not None:
            strength = settings.strength
        elif settings.penalty == "weight_decay":
            strength = DEFAULT_WEIGHT_DECAY
        else:
            strength = 1 / ((settings.C or kind_of(settings).default_C) * total_weight)
        ratio = l1_share(settings)
        return cls(float(strength * ratio), float(strength * (1 - ratio)))

    def value(self, weights: Tensor) -> Tensor:
        total = weights.new_zeros((), dtype=torch.float64)
        # On the CPU, a temporary that fits the cache is several times quicker than a large one.
        for part in weights.reshape(-1).split(_CACHE_FLOATS) if weights.is_cpu else [weights]:
            if self.l1:
                total += self.l1 * part.abs().sum().double()
            if self.l2:
                total += self.l2 / 2 * part.square().sum().double()
        return total


def soft_threshold(values: Tensor, amount: Tensor | float) -> Tensor:
    """Move each value towards zero by `amount`, without crossing zero: L1's proximal step."""
    return values - values.clamp(-amount, amount)  # type: ignore[arg-type]
