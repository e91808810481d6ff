"""Join the other processes that torchrun started."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from textclf_torch._core.device import resolve_device
from textclf_torch._core.ranks import ALONE, Ranks
from textclf_torch.errors import InputError
from textclf_torch.runs.training.plan import under_torchrun


@contextmanager
def process_group(device: str, timeout_seconds: float) -> Iterator[Ranks]:
    """Yield this process's `Ranks`. On CUDA, the GPU of its local rank becomes the current GPU."""
    if not under_torchrun():
        yield ALONE
        return
    for name in "RANK", "MASTER_ADDR", "MASTER_PORT":
        if name not in os.environ:
            raise InputError(f"WORLD_SIZE is set, but not {name}. Use torchrun, or unset it.")
    on_gpu = resolve_device(device).type == "cuda"
    if on_gpu:
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        if local_rank >= torch.cuda.device_count():
            raise InputError(
                f"This machine has {torch.cuda.device_count()} GPUs, fewer than it has ranks. "
                "Lower --nproc_per_node, or set `device='cpu'`."
            )
        torch.cuda.set_device(local_rank)
    previous_handler = signal.getsignal(signal.SIGTERM)
    try:
        timeout = timedelta(seconds=timeout_seconds)
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timeout)
        # When a rank fails, torchrun sends the others SIGTERM. They must still clean up.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        ranks = Ranks.world()
        # Every rank repeats the solver's sums, whose rounding depends on the number of threads.
        torch.set_num_threads(min(ranks.gather(torch.get_num_threads())))
        yield ranks
    except BaseException as error:
        # This rank is already exiting, and must not be terminated before it prints its error.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # NCCL would block here, waiting for ranks that have already failed.
        if dist.is_initialized() and not on_gpu:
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
    signal.signal(signal.SIGTERM, previous_handler)
