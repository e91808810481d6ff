"""Dual coordinate ascent: the fastest solver for an L2 penalty on one machine's CPU.

An epoch costs one product and one gradient, with no pass over the weights, and few are needed.
Labels with losses of their own go in groups of 16, a group to a thread, so the result does not
depend on the number of threads.

The bias is not penalised, which asks that each label's duals sum to zero. The method of
multipliers enforces that: within an epoch the bias is one more feature, and after it the bias
moves by what is left of the sum.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from textclf_torch.models.linear import SparseLinear
from textclf_torch.objective.batches import MemorySource
from textclf_torch.objective.losses import BinaryCrossEntropy, CrossEntropy, SquaredHinge
from textclf_torch.objective.objective import Objective
from textclf_torch.optimizers.base import Optimizer, Step, is_small
from textclf_torch.optimizers.dual_kernels import HINGE, SIGMOID, SOFTMAX, run_epoch
from textclf_torch.optimizers.lanes import LANES

KINDS = {SquaredHinge: HINGE, BinaryCrossEntropy: SIGMOID, CrossEntropy: SOFTMAX}
# The bias's squared size as a feature, beside the mean row's.
_BIAS_SHARE = 0.05
# A score that makes a class certain, or impossible, in float32.
_CERTAIN = 30.0


class DualAscent(Optimizer):
    name = "dual coordinate ascent"

    def __init__(
        self, model: SparseLinear, objective: Objective, tolerance: float, seed: int
    ) -> None:
        super().__init__(model, objective)
        assert isinstance(objective.source, MemorySource)
        self.tolerance, self.seed = tolerance, seed
        self.kind = KINDS[type(objective.loss)]
        batch, k = objective.source.batch, model.out_features
        self.features = features = batch.features
        coupled = self.kind == SOFTMAX
        self.width = 1 if k == 1 else LANES * math.ceil(k / LANES) if coupled else LANES

        targets = F.one_hot(batch.targets, k).float() if coupled else batch.targets
        self.targets = self._grouped(targets)
        self.costs = self._grouped((batch.weights / objective.penalty.l2).expand(-1, k))
        if objective.scale is None:
            self.factors = self._grouped(targets[:0])
            norms = features.squared_norms
        else:
            self.factors = self._grouped(objective.scale.square())
            norms = features.squared() @ objective.scale.square()
        self.norms = self._grouped(norms.expand(-1, k))
        self.bias_norm = _BIAS_SHARE * (float(norms.mean()) or 1.0) * objective.bias
        n_groups = len(self.targets)
        self.state = {
            "table": targets.new_zeros(n_groups, model.in_features, self.width),
            "bias": self._grouped(model.bias.detach()[None], -1e3 * coupled)[:, 0],
            "duals": torch.zeros_like(self.targets),
            "solved": _CERTAIN * (2 * self.targets - 1),
            "values": targets.new_zeros(n_groups, dtype=torch.float64),
            "done": targets.new_zeros(n_groups, dtype=torch.bool),
        }

    def advance(self, step: int) -> Step:
        order = np.random.default_rng([self.seed, step]).permutation(len(self.features))
        groups = np.flatnonzero(~self.state["done"].numpy()).tolist()
        if len(groups) == 1:
            self._run_group(groups[0], order)
        else:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(lambda group: self._run_group(group, order), groups))
        return Step(float(self.state["values"].sum()), 1.0, bool(self.state["done"].all()))

    def _run_group(self, group: int, order: np.ndarray) -> None:
        state = {name: tensor.numpy() for name, tensor in self.state.items()}
        rows = self.features.offsets, self.features.columns, self.features.values
        fixed = self.targets[group], self.costs[group], self.norms[group], self.factors[group]
        value, gap = run_epoch(
            self.kind,
            order,
            *(tensor.numpy() for tensor in (*rows, *fixed)),
            self.bias_norm,
            *(state[name][group] for name in ("table", "bias", "duals", "solved")),
        )
        excess = np.einsum("ij,ij->j", self.costs[group].numpy(), state["duals"][group])
        state["bias"][group] += self.bias_norm * excess
        gap += self.bias_norm * float(excess @ excess)
        l2 = self.objective.penalty.l2
        state["values"][group] = l2 * value
        state["done"][group] = is_small(l2 * gap, l2 * value, self.tolerance)

    def update_model(self) -> None:
        table, k = self.model.table, self.model.out_features
        for group, start in enumerate(range(0, k, self.width)):
            table[:, start : start + self.width] = self.state["table"][group, :, : k - start]
        if self.objective.scale is not None:
            table.div_(self.objective.scale).nan_to_num_(0, 0, 0)
        self.model.bias.detach().copy_(self.state["bias"].flatten()[:k])

    def _grouped(self, columns: Tensor, fill: float = 0.0) -> Tensor:
        """Lay (n, k) out as (groups, n, width)."""
        n, k = columns.shape
        n_groups = math.ceil(k / self.width)
        padded = F.pad(columns, (0, n_groups * self.width - k), value=fill)
        return padded.view(n, n_groups, self.width).transpose(0, 1).contiguous()
