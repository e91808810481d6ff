"""The trainer's own state."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from textclf_torch.inference.model import Curves


@dataclass
class Progress:
    steps: int = 0
    converged: bool = False
    curves: Curves = field(default_factory=dict)
    best_step: int = 0
    best_loss: float = math.inf
    best_weights: Tensor | None = None
