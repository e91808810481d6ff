"""A plain PyTorch loop on `nn.Linear`, with our default batch size, rates and schedule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_matrix

from speed.timing import once

EPOCHS = 20
# For the weights and the bias: what our defaults choose on the benchmark's problems, rounded.
RATES = {"sgd": (230.0, 14.5), "adam": (0.1, 0.1)}
_BATCH, _MOMENTUM = 256, 0.9


def quickest_loop(
    matrix: csr_matrix, targets: np.ndarray, C: float, optimizer: str, device: str
) -> tuple[str, Callable[[], tuple[np.ndarray, np.ndarray]]]:
    """Return whether "sparse" or "dense" batches are quicker, and the whole fit with those."""
    loop = partial(_loop, matrix, targets, C, optimizer, device)
    loop("sparse", 1)
    form = min(("sparse", "dense"), key=lambda form: once(partial(loop, form, 1)).seconds)
    return form, partial(loop, form, EPOCHS)


def _loop(
    matrix: csr_matrix, labels: np.ndarray, C: float, name: str, device: str, form: str, epochs: int
) -> tuple[np.ndarray, np.ndarray]:
    (lr, bias_lr), random = RATES[name], np.random.default_rng(0)
    matrix, targets = matrix.astype(np.float32), torch.from_numpy(labels).to(device)
    linear = torch.nn.Linear(matrix.shape[1], int(targets.max()) + 1, device=device)
    torch.nn.init.zeros_(linear.weight)
    priors = targets.bincount().log()
    linear.bias.detach().copy_(priors - priors.mean())
    groups: list[dict[str, Any]] = [
        {"params": [linear.weight], "weight_decay": 1 / (C * len(targets)), "lr": lr},
        {"params": [linear.bias], "lr": bias_lr},
    ]
    sgd = partial(torch.optim.SGD, momentum=_MOMENTUM, dampening=_MOMENTUM)
    optimizer = (sgd if name == "sgd" else torch.optim.Adam)(groups)
    if name == "sgd":  # PyTorch would start the momentum at the first gradient, undampened.
        for parameter in linear.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    n_batches = -(-len(targets) // _BATCH)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * n_batches)
    for _ in range(epochs):
        for rows in np.array_split(random.permutation(len(targets)), n_batches):
            part = matrix[rows]
            if form == "sparse":
                batch = torch.sparse_csr_tensor(part.indptr, part.indices, part.data, part.shape)
            else:
                batch = torch.from_numpy(part.toarray())
            optimizer.zero_grad()
            F.cross_entropy(linear(batch.to(device)), targets[rows]).backward()
            optimizer.step()
            schedule.step()
    return linear.weight.detach().cpu().numpy(), linear.bias.detach().cpu().numpy()
