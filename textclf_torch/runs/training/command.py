"""The train command: make a plan, claim a folder, fit and test a model, and write the results."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from textclf_torch._core.cache_folder import expand_home
from textclf_torch._core.formatting import warn
from textclf_torch.errors import InputError
from textclf_torch.runs import run_folder
from textclf_torch.runs.config_file import read_config, to_yaml
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.dataset import Workspace
from textclf_torch.runs.rows.in_memory import accepts_tables
from textclf_torch.runs.training.plan import Plan, make_plan, under_torchrun
from textclf_torch.settings.commands import Values
from textclf_torch.settings.ngrams import OLD_FORMAT_VALUES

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
        settings = _interrupted_settings(expand_home(resume)) | settings
    plan = make_plan(settings, run_folder.choose(folder or resume, "train"), verbose=verbose)
    if os.environ.get("RANK", "0") != "0" and under_torchrun():
        with collecting_warnings(shown=False) as notes:
            from textclf_torch.runs.training.fitting import fit_stream

            fit_stream(plan, notes, None)
        return None
    return run_plan(plan, Workspace())


def run_plan(plan: Plan, workspace: Workspace, *, show_warnings: bool = True) -> "Run":
    """Run a plan, as the only process or as rank 0."""
    resume, folder = plan.recovery.resume, plan.folder
    in_place = resume is not None and expand_home(resume).resolve() == folder.resolve()
    config = to_yaml("train", plan.values)
    also = [run_folder.SAMPLE, run_folder.TO_LABEL] if plan.data.unlabelled else []
    claim = nullcontext() if in_place else run_folder.claiming(folder, config, also=also)
    with claim, collecting_warnings(shown=show_warnings) as notes:
        for note in plan.notes:
            warn(note)
        # The rows are read before PyTorch is imported, so that a bad file is reported at once.
        source = plan.data, plan.reading, plan.settings.other_columns, plan.slices
        dataset = None if plan.streamed else workspace.dataset(*source)

        from textclf_torch.model import storage
        from textclf_torch.runs.results.run import write_results
        from textclf_torch.runs.results.tensorboard import tracking
        from textclf_torch.runs.training import fitting

        with tracking(folder, plan.scoring) as tracker:
            if dataset is None:
                trained = fitting.fit_stream(plan, notes, tracker)
            else:
                trained = fitting.fit_in_memory(plan, dataset, workspace, tracker)
            storage.save(trained.model, folder / run_folder.MODEL)
            run = write_results(trained, "train", plan.values, folder, notes, tracker)
        (folder / run_folder.CHECKPOINT).unlink(missing_ok=True)
    return run


def _interrupted_settings(folder: Path) -> Values:
    if (folder / run_folder.METRICS).exists():
        raise InputError(f"The run in {folder} has finished, so there is nothing to resume.")
    if not all((folder / name).is_file() for name in (run_folder.CHECKPOINT, run_folder.CONFIG)):
        raise InputError(
            f"There is no checkpoint in {folder}. Give the folder of an interrupted run or, if it "
            "stopped before its first checkpoint, train again in a new folder."
        )
    # An old config lacks these settings, and its run must resume with the same terms and split.
    old_defaults = OLD_FORMAT_VALUES | {
        "group_duplicates": False,
        "group_near_duplicates": False,
        "min_class_rows": 0,
    }
    config = read_config("train", folder / run_folder.CONFIG)
    if config.get("train") and "merge_labels" not in config:
        config["merge_labels"] = False
        config["skip_unlabelled"] = bool(config.get("skip_unlabelled"))
    return old_defaults | config
