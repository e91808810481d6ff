"""Save a fit's state to one safetensors file, from which the fit can resume exactly."""

import json
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from textclf_torch._core.files import replacing
from textclf_torch.errors import InputError
from textclf_torch.model.model import Curves
from textclf_torch.solvers.optimizers.base import Optimizer, pack, unpack
from textclf_torch.solvers.optimizers.conjugate_gradients import ConjugateGradients
from textclf_torch.solvers.optimizers.dual import DualAscent

FORMAT_VERSION = 1


class Interrupted(KeyboardInterrupt):
    """A signal stopped the fit after a checkpoint was saved."""


@dataclass
class Progress:
    """The trainer's state: its step count, learning curves and best weights for early stopping."""

    steps: int = 0
    converged: bool = False
    curves: Curves = field(default_factory=dict)
    best_step: int = 0
    best_loss: float = math.inf
    best_weights: Tensor | None = None


class SavedFit(NamedTuple):
    """What a resumed fit must know about its checkpoint before it builds features or an optimizer.

    `optimizer` is the name of the optimizer that saved the checkpoint, and `n_features` is the
    number of features of the saved model. The defaults describe a fit that is not being resumed.
    """

    optimizer: str | None = None
    n_features: int | None = None
    # The `robust` option of `ColumnFeaturizer.fit`, which prepares numeric and categorical columns.
    # A checkpoint of version 0.2.0 has weights for columns that were prepared without it.
    robust_columns: bool = True


@dataclass
class Checkpoints:
    """Saves a fit's state as it trains, and restores the state of an interrupted fit.

    The state is written to `path` every `seconds`, and on Ctrl-C or SIGTERM. With `path=None`
    nothing is saved. `resume` is a checkpoint file to continue from. `fingerprint` is a string that
    identifies the data and the settings, and a checkpoint with a different fingerprint is refused.
    """

    path: Path | None
    seconds: float = 60.0
    resume: Path | None = None
    fingerprint: str = ""

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()
        self._interrupted_at = 0.0

    @contextmanager
    def catching_interrupts(self) -> Iterator[None]:
        """Defer a first Ctrl-C or SIGTERM until the step ends and the state is consistent."""
        if self.path is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._interrupted_at = 0.0
        caught = [signal.SIGINT]
        # A launcher such as submitit has its own use for SIGTERM.
        if signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, signal.default_int_handler):
            caught.append(signal.SIGTERM)
        previous = {number: signal.signal(number, self._note_signal) for number in caught}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note_signal(self, number: int, _frame: object) -> None:
        if not self._interrupted_at:
            self._interrupted_at = time.monotonic()
            if number == signal.SIGINT:
                # `print` is unsafe here: the signal may have interrupted a write to stderr.
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop at once.\n")
        # A launcher may forward a Ctrl-C that its workers already got, so ignore a quick repeat.
        elif number == signal.SIGINT and time.monotonic() - self._interrupted_at > 1:
            raise KeyboardInterrupt

    def after_step(self, optimizer: Optimizer, progress: Progress) -> None:
        """Save a checkpoint if one is due. After a signal, save and raise `Interrupted`."""
        if self.path is None:
            return
        ranks = optimizer.objective.source.ranks
        interrupted = any(ranks.gather(self._interrupted_at))
        if ranks.rank == 0 and (interrupted or time.monotonic() - self._saved_at >= self.seconds):
            self._save(self.path, optimizer, progress)
            self._saved_at = time.monotonic()
        if interrupted:
            # No rank may exit, and bring the job down, before the file is written.
            ranks.gather(None)
            raise Interrupted(f"Stopped after step {progress.steps}, and saved {self.path}.")

    def _save(self, path: Path, optimizer: Optimizer, progress: Progress) -> None:
        optimizer.update_model()
        tensors = {f"optimizer.{name}": part for name, part in optimizer.state_dict().items()}
        tensors["theta"] = pack(optimizer.model)
        if progress.best_weights is not None:
            tensors["best_weights"] = progress.best_weights
        header = {
            "format_version": FORMAT_VERSION,
            "fit": self._identity(optimizer),
            "robust_columns": self.saved_fit.robust_columns,
            "progress": vars(progress) | {"best_weights": None},
        }
        with replacing(path) as draft:
            on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            try:
                save_file(on_host, draft, {"textclf_torch": json.dumps(header)})
            except SafetensorError as error:
                raise OSError(f"Could not write {path}: {error}") from None

    @cached_property
    def saved_fit(self) -> SavedFit:
        """The header of the `resume` checkpoint. Fields that older releases lack get defaults."""
        if self.resume is None:
            return SavedFit()
        with self._opened() as (header, _file):
            _, optimizer, *_, n_features = header["fit"]
            return SavedFit(optimizer, n_features, header.get("robust_columns", False))

    @contextmanager
    def _opened(self) -> Iterator[tuple[dict[str, Any], Any]]:
        try:
            with safe_open(str(self.resume), "pt") as file:
                header = json.loads(file.metadata()["textclf_torch"])
                if header["format_version"] <= FORMAT_VERSION:
                    yield header, file
                    return
        except (OSError, SafetensorError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{self.resume} is not a readable checkpoint: {error}") from None
        raise InputError(f"{self.resume} was saved by a newer textclf_torch. Upgrade the package.")

    def restore(self, optimizer: Optimizer) -> Progress | None:
        """If `resume` is set, load that checkpoint into the optimizer and its model."""
        if self.resume is None:
            return None
        with self._opened() as (header, file):
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        identity = self._identity(optimizer)
        # The dual solver needs a CPU. On a GPU, conjugate gradients continue from its weights.
        solvers = header["fit"][1], optimizer.name
        if handed_over := solvers == (DualAscent.name, ConjugateGradients.name):
            identity[1] = DualAscent.name
        if header["fit"] != identity:
            raise InputError(
                f"{self.resume} was saved with other data, settings or number of processes. "
                "Resume with the same ones as the interrupted run, or remove `resume`."
            )
        unpack(tensors.pop("theta"), optimizer.model)
        progress = Progress(**header["progress"])
        if len(set(optimizer.objective.source.ranks.gather(progress.steps))) > 1:
            raise InputError(
                f"The machines' copies of {self.resume} are from different steps. "
                "Copy rank 0's checkpoint to the other machines."
            )
        progress.best_weights = tensors.pop("best_weights", None)
        for curve in progress.curves.values():
            curve[:] = [(step, value) for step, value in curve]
        if handed_over:
            progress.converged = False
        else:
            optimizer.load_state_dict(
                {name.removeprefix("optimizer."): tensor for name, tensor in tensors.items()}
            )
        return progress

    def _identity(self, optimizer: Optimizer) -> list[str | int]:
        """Return the facts that must be equal in a checkpoint and in the fit that resumes it."""
        source = optimizer.objective.source
        shape = optimizer.model.weight.shape
        return [self.fingerprint, optimizer.name, source.n_rows, source.ranks.size, *shape]
