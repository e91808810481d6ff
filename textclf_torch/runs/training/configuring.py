"""Check a training run's settings, and make its automatic choices, before any row is read."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from textclf_torch._core.validation import refuse_non_default
from textclf_torch.data import ReadOptions
from textclf_torch.data.readers.request import normalize_name
from textclf_torch.errors import InputError
from textclf_torch.runs import run_folder
from textclf_torch.runs.rows.dataset import require_sources
from textclf_torch.runs.rows.row_columns import checked_slices
from textclf_torch.settings import checks
from textclf_torch.settings.data import ROW_ROLES, DataSettings
from textclf_torch.settings.fit import TextSettings
from textclf_torch.settings.instantiate import describe, is_custom
from textclf_torch.settings.ngrams import OLD_FORMAT_VALUES, NgramSettings
from textclf_torch.settings.run_config import RunConfig, under_torchrun
from textclf_torch.solvers.custom_checks import check_custom

VALIDATION_SIZE = 0.1
SWEEP_VALIDATION_SIZE = 0.2
_NAME_THE_FILE = "Name your training file."


def training_config(
    given: Mapping[str, Any],
    *,
    command: str = "train",
    in_sweep: bool = False,
    verbose: bool = False,
) -> RunConfig:
    """Return the config of a command that trains, after the checks that span several sections."""
    config = RunConfig.of(command, given, distributed=under_torchrun())
    data, reading, fit = config.data, config.reading, config.fit
    fit.verbose = verbose
    _check_sources(data, reading)
    checks.check(fit, streamed=config.streamed)
    checks.check_few_labels(
        fit, label_names=data.label_names is not None, unlabelled=data.unlabelled is not None
    )
    _check_columns(fit, data, reading)
    check_custom(fit)
    if config.recovery.resume is None:
        checks.refuse_conflicting_targets(fit)
    if config.streamed:
        _check_streamed(config)
    checked_slices(config.scoring.slices, data, reading)
    if not (data.test or data.newsgroups or (data.test_size and (data.train or data.uses_sample))):
        refuse_non_default(config.scoring, ["slices"], "without test rows")
    require_sources(data)
    if fit.encoder is not None:
        from textclf_torch.features.encoder.encoding import Encoder

        # Pinning gives a repeated or resumed run the same encoder, from any working directory.
        pin = Encoder.of(fit).pin
        fit.encoder, fit.encoder_revision = pin.name, pin.revision
    if fit.features and "weighting" in config.given:
        from textclf_torch.features.weighting import scheme_of

        scheme_of(fit.features)  # This refuses an unknown weighting.
    return _with_validation_rows(config, in_sweep)


def _with_validation_rows(config: RunConfig, in_sweep: bool) -> RunConfig:
    """Hold out validation rows if the run needs some and the user gave none."""
    data, fit = config.data, config.fit
    if data.validation is not None or data.validation_size:
        return config
    if in_sweep and not config.cv.n_folds:
        reason = "A sweep ranks its jobs by validation or `n_folds`, never by the test set"
    elif fit.patience is not None:
        reason = "`patience` needs validation rows"
    elif config.streamed and (tuned := checks.needing_held_out_rows(fit)):
        reason = f"A stream needs validation rows for {' and '.join(tuned)}"
    else:
        return config
    if data.validation_size == 0:
        raise InputError(f"{reason}, and `validation_size=0` holds out none. Remove it.")
    size = SWEEP_VALIDATION_SIZE if in_sweep else VALIDATION_SIZE
    note = f"{reason}, so `validation_size={size}` of the training rows is held out."
    return replace(config, data=replace(data, validation_size=size), notes=(note,))


def _check_sources(data: DataSettings, reading: ReadOptions) -> None:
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
    for role, names in settings.feature_columns.items():
        if data.train is None:
            refuse_non_default(settings, [role], "without `train`", _NAME_THE_FILE)
        if shared := set(map(normalize_name, names)) & set(
            map(normalize_name, reading.label_columns)
        ):
            raise InputError(
                f'`{role}` and `label` both name "{shared.pop()}", which would give the answer '
                f"away. Remove it from `{role}`."
            )


def _check_streamed(config: RunConfig) -> None:
    config.data.refuse_row_columns()
    if config.cv.n_folds:
        raise InputError(
            "`n_folds` needs all rows in memory, in one process. With streaming or torchrun, "
            "use `validation_size` or `validation`."
        )
    if config.data.train == "-":
        raise InputError("Streaming and torchrun must reread `train`. Save the input to a file.")
    if config.distributed and config.fit.lazy:
        raise InputError("`lazy=True` cannot run under torchrun. Remove it.")
    if config.distributed and config.fit.device.startswith("cuda:"):
        raise InputError('Under torchrun each rank takes its own GPU. Use `device="cuda"`.')


def interrupted_settings(folder: Path) -> dict[str, Any]:
    """Return the settings with which an interrupted run began, by their Python names."""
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
    config = run_folder.read_settings("train", folder / run_folder.CONFIG)
    if config.get("train") and "merge_labels" not in config:
        config["merge_labels"] = False
        config["skip_unlabelled"] = bool(config.get("skip_unlabelled"))
    return old_defaults | config


def resume_key(config: RunConfig) -> str:
    """Return, as JSON, the settings that a resumed fit must share with the interrupted fit.

    Values that equal format 1's defaults are left out, so a new setting keeps old keys valid.
    """
    settings = replace(config.fit, loss=describe(config.fit.loss))
    if is_custom(settings.optimizer):
        settings.optimizer, settings.lr = describe(settings.optimizer, lr=settings.lr), None
    settings = replace(settings, device="auto", verbose=True, features=None)
    ngrams = config.fit.features or NgramSettings()
    old_defaults = (
        TextSettings(group_duplicates=False, group_near_duplicates=False),
        NgramSettings(**OLD_FORMAT_VALUES),
    )
    changed = [
        sorted((name, value) for name, value in vars(one).items() if value != getattr(old, name))
        for one, old in zip((settings, ngrams), old_defaults, strict=True)
    ]
    return json.dumps([changed, config.streamed, config.data.streaming], sort_keys=True)
