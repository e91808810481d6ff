"""The train command, from its settings to its report.

`training_config` checks the settings. `run_training` then reads the rows, trains through
`fitting.py`, saves the model, and has `runs/results/` test it and write the report.
"""

import os
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from shutil import which
from typing import TYPE_CHECKING, Any

from textclf_torch._core.compiling import clock
from textclf_torch._core.files import expand_home
from textclf_torch._core.formatting import warn
from textclf_torch._core.imports import importing_in_background
from textclf_torch._core.validation import refuse_non_default
from textclf_torch.data import ReadOptions
from textclf_torch.data.cells import decimal_marks
from textclf_torch.data.readers.request import normalize_name, pair_among
from textclf_torch.errors import InputError
from textclf_torch.runs import run_folder
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.dataset import Dataset, Workspace, inputs_of
from textclf_torch.runs.rows.sources import (
    accepts_tables,
    checked_slices,
    read_unlabelled,
    require_sources,
)
from textclf_torch.settings.command_settings import slice_columns
from textclf_torch.settings.data import ROW_ROLES, DataSettings
from textclf_torch.settings.fit import TextSettings
from textclf_torch.settings.run_config import RunConfig, under_torchrun
from textclf_torch.training.plan import FitPlan
from textclf_torch.training.resuming import with_old_defaults

if TYPE_CHECKING:
    from textclf_torch.runs.results.run import Run


# The shares of the training rows that are held out if a run needs validation rows and has none.
VALIDATION_SIZE = 0.1
SWEEP_VALIDATION_SIZE = 0.2
_NAME_THE_FILE = "Name your training file."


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
    220
    """
    if train is not None:
        settings["train"] = train
    if resume := settings.get("resume"):
        settings = interrupted_settings(expand_home(resume)) | settings
    config = training_config(settings, verbose=verbose)
    return run_training(config, run_folder.choose(folder or resume, "train"), Workspace())


def training_config(
    given: Mapping[str, Any],
    *,
    command: str = "train",
    in_sweep: bool = False,
    verbose: bool = False,
) -> RunConfig:
    """Check the settings of a command that trains, and return them as a `RunConfig`.

    This reads no rows. It records the exact revision of any encoder, and sets `validation_size` if
    the run needs validation rows and the user gave none.
    """
    config = RunConfig.of(command, given, distributed=under_torchrun())
    data, reading, fit = config.data, config.reading, config.fit
    fit.verbose = verbose
    # An audit of unlabelled texts alone uses the settings for files and columns to read those.
    reads_only_input = config.audit.input is not None and data.uses_sample
    checked = replace(data, train=config.audit.input) if reads_only_input else data
    _check_sources(checked, reading)
    plan = FitPlan.for_run(config, in_sweep=in_sweep)
    _check_columns(fit, checked, reading)
    if config.sweep.sweep_metric == "quadratic_kappa" and not fit.label_order:
        raise InputError(
            '`sweep_metric="quadratic_kappa"` needs ordered labels. Add `label_order`.'
        )
    checked_slices(config.scoring.slices, data, reading)
    splits_off_test_rows = data.test_size and (data.train or data.uses_sample)
    if not (data.test or data.newsgroups or splits_off_test_rows):
        refuse_non_default(config.scoring, ["slices"], "without test rows")
    require_sources(data)
    if fit.encoder is not None:
        from textclf_torch.features.encoder.encoding import Encoder

        # Pinning gives a repeated or resumed run the same encoder, from any working directory.
        pin = Encoder.of(fit).pin
        fit.encoder = pin.name
        fit.encoder_revision = pin.revision
    if fit.features and "weighting" in config.given:
        from textclf_torch.features.weighting import scheme_of

        scheme_of(fit.features)  # This refuses an unknown weighting.
    if not plan.validation_reason or data.validation is not None or data.validation_size:
        return config
    if data.validation_size == 0:
        raise InputError(
            f"{plan.validation_reason}, and `validation_size=0` holds out none. "
            "Remove that setting."
        )
    size = SWEEP_VALIDATION_SIZE if in_sweep else VALIDATION_SIZE
    note = (
        f"{plan.validation_reason}, so `validation_size={size}` of the training rows is held out."
    )
    return replace(config, data=replace(data, validation_size=size), notes=(note,))


def run_training(
    config: RunConfig,
    folder: Path,
    workspace: Workspace,
    *,
    show_warnings: bool = True,
    history: str | None = None,
) -> "Run | None":
    """Train and test a model, and write it and its results to `folder`.

    `workspace` caches rows and term counts between the jobs of a sweep. An update gives the text of
    its history.json as `history`. Under torchrun, processes other than rank 0 only help to train,
    and return None.
    """
    if config.distributed and os.environ.get("RANK", "0") != "0":
        with collecting_warnings(shown=False) as notes:
            from textclf_torch.runs.training.fitting import fit_stream

            fit_stream(config, folder, notes, None)
        return None
    resume = config.recovery.resume
    in_place = resume is not None and expand_home(resume).resolve() == folder.resolve()
    # A run that repeats this one from its config.yaml must not resume anything.
    yaml = run_folder.to_yaml(replace(config, recovery=replace(config.recovery, resume=None)))
    has_pool = config.data.unlabelled or config.update.input
    extra_files = [run_folder.SAMPLE, run_folder.TO_LABEL] if has_pool else []
    claim = nullcontext() if in_place else run_folder.claiming(folder, yaml, also=extra_files)
    with claim, collecting_warnings(shown=show_warnings) as notes:
        if history is not None:
            (folder / run_folder.HISTORY).write_text(history, encoding="utf-8")
        for note in config.notes:
            warn(note)
        if pair := pair_among(config.reading.text_columns):
            warn(
                "The two texts of each row are joined, so the model cannot compare them. To "
                f'compare them, set `text="{pair[0]}"` and `text_pair="{pair[1]}"`.'
            )
        # The rows are read before PyTorch is imported, so that a bad file is reported at once.
        slices = slice_columns(config.scoring.slices)
        dataset = to_choose_from = None
        if not config.streamed:
            other_columns = config.fit.other_columns
            dataset = workspace.dataset(config.data, config.reading, other_columns, slices)
            if source := config.update.input:
                reading = replace(
                    config.reading, trained_decimals=decimal_marks(dataset.train.columns)
                )
                to_choose_from = read_unlabelled(
                    source, "input", config.data, reading, other_columns
                )
            counting_seconds = _count_while_torch_loads(config, dataset, workspace)

        from textclf_torch.model import storage
        from textclf_torch.runs.results.run import write_results
        from textclf_torch.runs.results.tensorboard import tracking
        from textclf_torch.runs.results.texts_to_label import Pool
        from textclf_torch.runs.training import fitting

        with tracking(folder, config.scoring) as tracker:
            if dataset is None:
                trained = fitting.fit_stream(config, folder, notes, tracker)
            else:
                trained = fitting.fit_in_memory(config, folder, dataset, workspace, tracker)
                trained.seconds["features"] += counting_seconds
            if dataset and to_choose_from:
                pool = Pool.of(config.update.input or "", to_choose_from, dataset, config)
                trained = replace(trained, pool=pool)
            storage.save(trained.model, folder / run_folder.MODEL)
            run = write_results(trained, config, folder, notes, tracker)
        (folder / run_folder.CHECKPOINT).unlink(missing_ok=True)
    return run


def _count_while_torch_loads(config: RunConfig, dataset: Dataset, workspace: Workspace) -> float:
    """Count the training texts' n-grams into `workspace`, while another thread imports PyTorch.

    The import keeps only one core busy. Nothing is done if the texts may be counted on a GPU.
    Return the seconds that the counting took.
    """
    settings = config.fit
    on_cpu = settings.device == "cpu" or (settings.device == "auto" and not which("nvidia-smi"))
    uses_tensors = settings.optimizer == "cg" or settings.encoder is not None
    if "torch" in sys.modules or not on_cpu or uses_tensors or not dataset.train:
        return 0.0
    from textclf_torch.training import featurizing

    inputs = inputs_of(dataset.train, settings.other_columns)
    key = dataset, id(dataset.train), featurizing.preparation_key(settings)
    with importing_in_background("torch"):
        started = clock()
        workspace.once(key, lambda: featurizing.prepare_on_host(settings, inputs))
        return clock() - started


def interrupted_settings(folder: Path) -> dict[str, Any]:
    """Return the settings of the interrupted run in `folder`, as keyword arguments of `train`."""
    if (folder / run_folder.METRICS).exists():
        raise InputError(f"The run in {folder} has finished, so there is nothing to resume.")
    if not all((folder / name).is_file() for name in (run_folder.CHECKPOINT, run_folder.CONFIG)):
        raise InputError(
            f"There is no checkpoint in {folder}. Give the folder of an interrupted run or, if it "
            "stopped before its first checkpoint, train again in a new folder."
        )
    return with_old_defaults(run_folder.read_settings("train", folder / run_folder.CONFIG))


def _check_sources(data: DataSettings, reading: ReadOptions) -> None:
    """Refuse settings that need a training file if there is none, and columns with two roles."""
    if data.train is None and not data.newsgroups:
        refuse_non_default(data, ROW_ROLES, "without `train`", _NAME_THE_FILE)
    if data.uses_sample:
        fix = "Name the training file too, or list the labels in `label_names`."
        refuse_non_default(data, ["unlabelled"], "without `train`", fix)
        fix = "Name the training file too or, to test a saved model, use evaluate."
        refuse_non_default(data, ("test", "validation"), "without `train`", fix)
    for name, role in data.row_columns.items():
        if normalize_name(name) in map(normalize_name, reading.label_columns):
            raise InputError(f'`{role}` and `label` both name "{name}". Change one of them.')
    if data.train is None and not (data.validation or data.label_names or data.unlabelled):
        refuse_non_default(reading, vars(reading), "without `train`", _NAME_THE_FILE)


def _check_columns(settings: TextSettings, data: DataSettings, reading: ReadOptions) -> None:
    """Refuse `numeric` and `categorical` columns that have no file, or that hold the labels."""
    label_columns = set(map(normalize_name, reading.label_columns))
    if settings.text_pair and normalize_name(settings.text_pair) in map(
        normalize_name, reading.text_columns
    ):
        raise InputError(f'`text` and `text_pair` both name "{settings.text_pair}". Change one.')
    if sources := set(map(normalize_name, settings.weak_sources)):
        if len(label_columns) > 1 or reading.asks_for_multilabel:
            raise InputError("`weak_labels` needs one column in `label`, with one label in a cell.")
        if shared := sources & {*label_columns, *map(normalize_name, reading.text_columns)}:
            raise InputError(
                f'`weak_labels` names "{shared.pop()}", which is the column of texts or of trusted '
                "labels. Remove it from `weak_labels`."
            )
    for role, names in settings.feature_columns.items():
        if data.train is None:
            refuse_non_default(settings, [role], "without `train`", _NAME_THE_FILE)
        if shared := set(map(normalize_name, names)) & label_columns:
            raise InputError(
                f'`{role}` and `label` both name "{shared.pop()}", which would give the answer '
                f"away by making the label a feature. Remove it from `{role}`."
            )
