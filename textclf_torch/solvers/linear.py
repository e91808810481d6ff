"""`SparseLinear`, the layer that every model uses: an `nn.Linear` over sparse features."""

import numpy as np
import torch
from torch import Tensor, nn

from textclf_torch._kernels.block_matrix import Block, BlockMatrix
from textclf_torch._kernels.sparse import SparseRows, product
from textclf_torch._kernels.torch_resources import zeros
from textclf_torch.errors import InputError
from textclf_torch.features.base import Featurizer, Inputs
from textclf_torch.features.device.blocks import blocks_of

MAX_WEIGHTS = 1_000_000_000


def check_size(n_features: int, n_outputs: int) -> None:
    if n_features * n_outputs > MAX_WEIGHTS:
        raise InputError(
            f"{n_features:,} features x {n_outputs:,} labels is past the limit of "
            f"{MAX_WEIGHTS:,} weights. Try `min_df=2`, "
            f"`max_features={MAX_WEIGHTS // n_outputs // 4}` or fewer `n_buckets`."
        )


class SparseLinear(nn.Linear):
    """An `nn.Linear` that also takes sparse input, and whose weights start at zero.

    `weight` has the usual shape, (labels, features), but is stored transposed, so that each
    feature's weights are adjacent in memory. While an NBSVM trains, `scale` holds its log-count
    ratios, (features, labels), which multiply the weights.
    """

    def __init__(self, in_features: int, out_features: int, device: torch.device) -> None:
        check_size(in_features, out_features)
        super().__init__(in_features, out_features, device="meta")
        self.weight = nn.Parameter(zeros(in_features, out_features, device=device).t())
        self.bias = nn.Parameter(torch.zeros(out_features, dtype=torch.float32, device=device))
        self.scale: Tensor | None = None

    def reset_parameters(self) -> None:
        """Start at zero. The objectives are convex, so a random start would gain nothing."""
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    @classmethod
    def from_arrays(
        cls, weights: np.ndarray, bias: np.ndarray, device: torch.device
    ) -> "SparseLinear":
        """Wrap weights, (features, labels), and a bias. On the CPU, float32 arrays are shared."""
        linear = cls(weights.shape[0], weights.shape[1], torch.device("meta"))
        table, offsets = (
            torch.from_numpy(np.require(part, np.float32, ["C", "W"])).to(device)
            for part in (weights, bias)
        )
        linear.weight, linear.bias = nn.Parameter(table.t()), nn.Parameter(offsets)
        return linear

    @classmethod
    def copy_of(cls, weights: Tensor, bias: Tensor) -> "SparseLinear":
        """Copy weights, (features, labels), and a bias into a layer on their device."""
        linear = cls(weights.shape[0], weights.shape[1], weights.device)
        linear.table.copy_(weights)
        linear.bias.detach().copy_(bias)
        return linear

    @property
    def table(self) -> Tensor:
        """The weights as a contiguous (features, labels) view, outside autograd."""
        return self.weight.detach().t()

    def forward(self, input: Tensor | SparseRows | BlockMatrix) -> Tensor:
        table = self.weight.t() if self.scale is None else self.weight.t() * self.scale
        if isinstance(input, Tensor):
            if input.layout == torch.strided:
                return input @ table + self.bias
            input = SparseRows.from_tensor(input)
        return product(input, table) + self.bias

    def count_nonzero(self) -> int:
        """Return the number of non-zero weights."""
        # On a CPU, NumPy counts a mask several times faster than PyTorch counts the weights.
        if self.table.is_cpu:
            pieces = np.array_split(self.table.numpy(), self.table.numel() // 2**18 + 1)
            return sum(int(np.count_nonzero(piece != 0)) for piece in pieces)
        return int(self.table.count_nonzero())

    def fold_scale(self) -> None:
        """Multiply `scale` into the weights and remove it. The layer's output is unchanged."""
        if self.scale is not None:
            self.table.mul_(self.scale)
            self.scale = None

    def scores(self, matrix: BlockMatrix) -> Tensor:
        """Return X W + b, (rows, labels), outside autograd."""
        return (matrix @ self.table).add_(self.bias.detach())

    def blocks_and_scores(
        self, featurizers: list[Featurizer], inputs: Inputs
    ) -> tuple[list[Block], np.ndarray]:
        """Featurize and score on the layer's device. Return the feature blocks and NumPy scores."""
        blocks = blocks_of(featurizers, inputs, self.bias.device)
        return blocks, self.scores(BlockMatrix.of(blocks, self.bias.device)).cpu().numpy()
