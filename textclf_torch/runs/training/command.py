"""The train command: check the settings, fit and test a model, and write the results."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.cache_folder import expand_home
from textclf_torch._core.formatting import warn
from textclf_torch.runs import run_folder
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.dataset import Workspace
from textclf_torch.runs.rows.in_memory import accepts_tables
from textclf_torch.runs.training.configuring import (
    interrupted_settings,
    training_config,
)
from textclf_torch.settings.command_settings import slice_columns
from textclf_torch.settings.run_config import RunConfig

if TYPE_CHECKING:
    from textclf_torch.runs.results.run import Run


@accepts_tables
def train(
    train: Any = None, folder: Any = None, *, verbose: bool = False, **settings: Any
) -> "Run | None":
    """Train a model, test it, and write the model, its scores and a report to a folder.

    Under torchrun, only rank 0 gets the result.

    Parameters
    ----------
    train : path, list of paths or table, optional
        The labelled rows. By default they are the bundled sample.
    folder : path, optional
        The run's folder. By default it is a new folder in outputs/, or the folder of `resume`.
    verbose : bool
        Show progress bars.
    **settings
        The command's settings, as in `label="team", model="auto", min_df=2, n_folds=5`.

    Examples
    --------
    >>> train("tickets.csv", "outputs/first", C=10).metrics["data"]["test_rows"]
    60
    """
    if train is not None:
        settings["train"] = train
    if resume := settings.get("resume"):
        settings = interrupted_settings(expand_home(resume)) | settings
    config, folder = training_config(settings, verbose=verbose), folder or resume
    return run_training(config, run_folder.choose(folder, "train"), Workspace())


def run_training(
    config: RunConfig, folder: Path, workspace: Workspace, *, show_warnings: bool = True
) -> "Run | None":
    """Train, test and write the results. Under torchrun, ranks other than 0 only help to train."""
    if config.distributed and os.environ.get("RANK", "0") != "0":
        with collecting_warnings(shown=False) as notes:
            from textclf_torch.runs.training.fitting import fit_stream

            fit_stream(config, folder, notes, None)
        return None
    resume = config.recovery.resume
    in_place = resume is not None and expand_home(resume).resolve() == folder.resolve()
    # A run that repeats this one from its config.yaml must not resume anything.
    yaml = run_folder.to_yaml(replace(config, recovery=replace(config.recovery, resume=None)))
    also = [run_folder.SAMPLE, run_folder.TO_LABEL] if config.data.unlabelled else []
    claim = nullcontext() if in_place else run_folder.claiming(folder, yaml, also=also)
    with claim, collecting_warnings(shown=show_warnings) as notes:
        for note in config.notes:
            warn(note)
        # The rows are read before PyTorch is imported, so that a bad file is reported at once.
        slices = slice_columns(config.scoring.slices)
        source = config.data, config.reading, config.fit.other_columns, slices
        dataset = None if config.streamed else workspace.dataset(*source)

        from textclf_torch.model import storage
        from textclf_torch.runs.results.run import write_results
        from textclf_torch.runs.results.tensorboard import tracking
        from textclf_torch.runs.training import fitting

        with tracking(folder, config.scoring) as tracker:
            if dataset is None:
                trained = fitting.fit_stream(config, folder, notes, tracker)
            else:
                trained = fitting.fit_in_memory(config, folder, dataset, workspace, tracker)
            storage.save(trained.model, folder / run_folder.MODEL)
            run = write_results(trained, config, folder, notes, tracker)
        (folder / run_folder.CHECKPOINT).unlink(missing_ok=True)
    return run
