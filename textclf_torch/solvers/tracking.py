"""Log a run's training curves, weights and scores to TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    from textclf_torch.solvers.linear import SparseLinear

_HISTOGRAM_WEIGHTS = 200_000


class Tracker(Protocol):
    """What the trainer logs to: named numbers after each step, and sometimes the weights."""

    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def weights(self, step: int, layer: "SparseLinear") -> None: ...


class TensorBoardTracker:
    """Writes one TensorBoard run. Use it as a context manager."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder))
        self._weights_step = -1

    def __enter__(self) -> "TensorBoardTracker":
        return self

    def __exit__(self, *_: object) -> None:
        self.writer.close()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def weights(self, step: int, layer: "SparseLinear") -> None:
        """Log the fraction of zero weights, and a histogram of a random sample."""
        if step == self._weights_step:
            return
        self._weights_step = step
        flat = layer.table.reshape(-1)
        self.writer.add_scalar("train/sparsity", 1 - layer.count_nonzero() / len(flat), step)
        if len(flat) > _HISTOGRAM_WEIGHTS:
            flat = flat[np.random.default_rng(0).integers(len(flat), size=_HISTOGRAM_WEIGHTS)]
        self.writer.add_histogram("weights", flat.cpu().numpy(), step)

    def image(self, name: str, pixels: np.ndarray) -> None:
        """Log a (height, width, 3) picture."""
        self.writer.add_image(name, pixels, 0, dataformats="HWC")

    def text(self, name: str, markdown: str) -> None:
        self.writer.add_text(name, markdown, 0)

    def child(self, name: str) -> "TensorBoardTracker":
        """Return a tracker for a subfolder, which TensorBoard treats as a separate run.

        Children that log the same tag appear as separate lines of one chart.
        """
        return TensorBoardTracker(Path(self.writer.log_dir, name))

    def hyperparameters(self, settings: Mapping[str, object], scores: Mapping[str, float]) -> None:
        """Add this run's row to the HParams tab. Runs with the same keys share columns."""
        from torch.utils.tensorboard.summary import hparams

        # Use strings: a column needs one type in all runs, but a setting may be a number or None.
        _, start, end = hparams({key: str(value) for key, value in settings.items()}, dict(scores))
        # With no experiment summary, TensorBoard gathers the columns of all runs, and opens on
        # those that differ. It would apply any one summary to every run in its folder.
        for summary in start, end:
            self.writer._get_file_writer().add_summary(summary)
        self.scalars(0, scores)
