"""The train command in real processes on loopback, with faults that strike at a chosen moment."""

import json
import multiprocessing
import os
import resource
import signal
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from textclf_torch import load, train
from textclf_torch.training.checkpoints import Checkpoints

PATIENCE = 120
LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}
QUICK = [
    "features.n_buckets=1024",
    "trainer.device=cpu",
    "bootstrap.resamples=100",
    "report.tensorboard=false",
]

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.scale.preloaded", __name__])


class Ended(NamedTuple):
    status: int
    output: str


def run(logs, *ranks):
    """Start a process for each (arguments, fault), as torchrun would, and wait for all."""
    environment = {}
    if len(ranks) > 1:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        environment = LOOPBACK | {
            "MASTER_PORT": str(store.port),
            "WORLD_SIZE": str(len(ranks)),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
    files = [logs / f"rank{rank}.log" for rank in range(len(ranks))]
    processes = [
        _CONTEXT.Process(target=_train, args=(*job, environment | {"RANK": str(rank)}, files[rank]))
        for rank, job in enumerate(ranks)
    ]
    for process in processes:
        process.start()
    try:
        # The last may have been stopped for good.
        for process, (_, fault) in zip(processes, ranks, strict=True):
            if getattr(fault, "number", None) != signal.SIGSTOP:
                process.join(PATIENCE)
                assert process.exitcode is not None, [file.read_text() for file in files]
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [Ended(p.exitcode, file.read_text()) for p, file in zip(processes, files, strict=True)]


def _train(arguments, fault, environment, log):
    os.environ.update(environment)
    os.chdir(log.parent)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if fault:
        fault.arm()
    sys.exit(train.main(arguments))


def _before_saving(step, act):
    after_step = Checkpoints.after_step

    def acting(self, optimizer, progress):
        if progress.steps == step:
            act()
        after_step(self, optimizer, progress)

    Checkpoints.after_step = acting


class Signal(NamedTuple):
    """A signal between a step and its checkpoint."""

    number: int
    step: int = 4

    def arm(self):
        _before_saving(self.step, lambda: os.kill(os.getpid(), self.number))


class FullDisk(NamedTuple):
    """From a step on, or from the start, no file can grow past 4 kB."""

    step: int | None = None

    def arm(self):
        def fill():
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

        fill() if self.step is None else _before_saving(self.step, fill)


class KillWhileWriting(NamedTuple):
    """A kill when a file has been written, but is not yet in its place."""

    name: str
    occasion: int = 1

    def arm(self):
        seen = []

        def hook(event, arguments):
            path = str(arguments[0]) if event == "open" else ""
            if f"/.{self.name}." in path and "+" in (arguments[1] or ""):
                seen.append(path)
                if len(seen) == self.occasion:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)


def metrics(folder):
    return json.loads((Path(folder) / "metrics.json").read_text())


def weights(folder):
    model = load(folder)
    return np.column_stack([model.coef_, model.intercept_])
