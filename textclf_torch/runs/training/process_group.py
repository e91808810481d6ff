"""Set up and shut down the torch.distributed process group of a run that torchrun started."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from textclf_torch._core.device import ALONE, Ranks, check_device, gpu_problem
from textclf_torch._core.failures import warn_of_cpu
from textclf_torch._core.formatting import count_of
from textclf_torch._core.signals import on_sigterm, restoring_sigterm
from textclf_torch._kernels.torch_resources import torch_threads
from textclf_torch.errors import InputError
from textclf_torch.settings.run_config import under_torchrun
from textclf_torch.training.device_choice import gpu_ruled_out


@contextmanager
def process_group(device: str, timeout_seconds: float) -> Iterator[Ranks]:
    """Join the other processes, and yield `Ranks`, through which this process talks to them.

    Without torchrun, the result describes a single process. Each process uses the GPU of its local
    rank. With `device="auto"`, all of them use the CPU unless each has a working GPU of its own.
    """
    if not under_torchrun():
        check_device(device)
        yield ALONE
        return
    for name in "RANK", "MASTER_ADDR", "MASTER_PORT":
        if name not in os.environ:
            raise InputError(
                f"The environment variable WORLD_SIZE is set, but not {name}, which distributed "
                "training also needs. Start the run with torchrun, or unset WORLD_SIZE."
            )
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    wants_gpu = device != "cpu" and torch.cuda.is_available()
    problem = _own_gpu_problem(local_rank) if wants_gpu else None
    on_gpu = wants_gpu and problem is None
    if device != "auto" and not on_gpu:
        if problem:
            raise InputError(f"`device={device!r}` cannot be used. {problem} Try `device='cpu'`.")
        check_device(device)
    with restoring_sigterm(), ExitStack() as contexts:
        if on_gpu:
            contexts.enter_context(torch.cuda.device(local_rank))
        with _joined(on_gpu and dist.is_nccl_available(), timeout_seconds) as ranks:
            # Every rank repeats the solver's sums, whose rounding depends on the number of threads.
            contexts.enter_context(torch_threads(min(ranks.gather(torch.get_num_threads()))))
            if not all(ranks.gather(on_gpu)):
                contexts.enter_context(gpu_ruled_out())
                if problem or on_gpu:
                    warn_of_cpu(problem or "Another rank has no GPU that it can use.")
            yield ranks


def _own_gpu_problem(local_rank: int) -> str | None:
    """Return why this process cannot have a working GPU to itself, or None if it can."""
    n_gpus = torch.cuda.device_count()
    if (n_ranks := int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))) > n_gpus:
        return (
            f"This machine runs {n_ranks} ranks on {count_of(n_gpus, 'GPU')}, and each rank needs "
            f"its own. To use GPUs, set --nproc_per_node={n_gpus}."
        )
    return gpu_problem(f"cuda:{local_rank}")


@contextmanager
def _joined(with_nccl: bool, timeout_seconds: float) -> Iterator[Ranks]:
    """Initialise the process group, and raise ConnectionError if a peer dies or hangs."""
    try:
        # Gloo carries the CPU's tensors, so ranks meet even if only some have a GPU. NCCL starts
        # only when a tensor on a GPU is first summed.
        backend = "cpu:gloo,cuda:nccl" if with_nccl else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds))
        # When a rank fails, torchrun sends the others SIGTERM. They must still clean up.
        on_sigterm(signal.default_int_handler)
        yield Ranks.world()
    except BaseException as error:
        # This rank is already exiting, and must not be terminated before it prints its error.
        on_sigterm(signal.SIG_IGN)
        # NCCL would block here, waiting for ranks that have already failed.
        if dist.is_initialized() and not with_nccl:
            dist.destroy_process_group()
        # Gloo reports a lost peer as a plain RuntimeError.
        from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
        if not (from_gloo or isinstance(error, dist.DistError)):
            raise
        raise ConnectionError(
            f"Rank {os.environ['RANK']} stops: another rank has died, or did not answer within "
            f"`timeout_seconds={timeout_seconds:g}`. That rank's output has the cause."
        ) from None
    dist.destroy_process_group()
