"""Check all of a training run's settings and make its plan, before any row is read."""

import json
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path

from textclf_torch._core.validation import refuse_non_default
from textclf_torch.data import ReadOptions
from textclf_torch.data.readers.request import normalize_name
from textclf_torch.errors import InputError
from textclf_torch.runs.rows.dataset import absolute_paths
from textclf_torch.runs.rows.row_columns import checked_slices
from textclf_torch.settings import checks
from textclf_torch.settings.command_settings import (
    FoldSettings,
    RecoverySettings,
    ScoringSettings,
    SweepSettings,
    slice_columns,
)
from textclf_torch.settings.commands import Values, defaults, with_defaults
from textclf_torch.settings.data import ROW_ROLES, DataSettings
from textclf_torch.settings.declaration import pick
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.settings.instantiate import describe, is_custom
from textclf_torch.settings.models import kind_of
from textclf_torch.settings.ngrams import OLD_FORMAT_VALUES, NgramSettings
from textclf_torch.solvers.custom_checks import check_custom

VALIDATION_SIZE = 0.1
SWEEP_VALIDATION_SIZE = 0.2
_NAME_THE_FILE = "Name your training file."


@dataclass(frozen=True)
class Plan:
    """A run's checked settings. `values` has them all by name, with automatic choices filled in."""

    values: Values
    folder: Path
    data: DataSettings
    reading: ReadOptions
    settings: TextSettings
    cv: FoldSettings
    recovery: RecoverySettings
    sweep: SweepSettings
    scoring: ScoringSettings
    notes: list[str]

    @property
    def streamed(self) -> bool:
        """Whether the rows come as a stream, and not as one corpus in memory."""
        return self.data.streaming or under_torchrun()

    @property
    def slices(self) -> dict[str, str]:
        """The columns that the test rows need for their slices."""
        return slice_columns(self.scoring.slices)

    @property
    def columns(self) -> dict[str, list[str]]:
        """The training file's columns by role, as the model saves them."""
        roles = {"text": list(self.reading.text_columns), "label": list(self.reading.label_columns)}
        return roles | ({"group": [self.data.group]} if self.data.group else {})


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("WORLD_SIZE", "1") != "1"


def make_plan(
    overrides: Values, folder: Path, *, in_sweep: bool = False, verbose: bool = False
) -> Plan:
    values = with_defaults("train", overrides)
    data, reading, cv = DataSettings.of(values), pick(ReadOptions, values), FoldSettings.of(values)
    _check_sources(data, reading)
    streamed = data.streaming or under_torchrun()
    settings = replace(pick(TextSettings, values), verbose=verbose)
    settings.features = _ngrams(values, settings, streamed)
    checks.check(settings, streamed=streamed)
    given = {"label_names": data.label_names is not None, "unlabelled": data.unlabelled is not None}
    checks.check_few_labels(settings, **given)
    _check_columns(settings, data, reading)
    check_custom(settings)
    if values["resume"] is None:
        checks.refuse_conflicting_targets(settings)
    if streamed:
        _check_streamed(settings, cv, data)
    notes = []
    if reason := _needs_validation(data, settings, streamed, in_sweep and not cv.n_folds):
        size = SWEEP_VALIDATION_SIZE if in_sweep else VALIDATION_SIZE
        data = replace(data, validation_size=size)
        notes.append(f"{reason}, so `validation_size={size}` of the training rows is held out.")
    recovery, sweep = RecoverySettings.of(values), SweepSettings.of(values)
    scoring = ScoringSettings.of(values)
    checked_slices(scoring.slices, data, reading)
    if not (data.test or data.newsgroups or (data.test_size and (data.train or data.uses_sample))):
        refuse_non_default(scoring, ["slices"], "without test rows")
    values |= {"validation_size": data.validation_size, "resume": None, **absolute_paths(data)}
    if settings.encoder is not None:
        from textclf_torch.features.encoder.encoding import Encoder

        # Pinning gives a repeated or resumed run the same encoder, from any working directory.
        pin = Encoder.of(settings).pin
        values["encoder"] = settings.encoder = pin.name
        values["encoder_revision"] = settings.encoder_revision = pin.revision
    if values["weighting"] is not None:
        from textclf_torch.features.weighting import scheme_of

        scheme_of(settings.features or NgramSettings())  # This refuses an unknown weighting.
    if settings.features:
        values["weighting"] = settings.features.weighting
        values["n_buckets"] = settings.features.n_buckets
    return Plan(values, folder, data, reading, settings, cv, recovery, sweep, scoring, notes)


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


def _ngrams(values: Values, settings: FitSettings, streamed: bool) -> NgramSettings | None:
    """Return the model's default n-grams with the user's changes, or None if a search picks."""
    default = defaults("train")
    names = [one.name for one in fields(NgramSettings) if one.name != "seed"]
    # Values are compared by repr, because max_df=1 is one text and max_df=1.0 is all texts.
    changed = {name: values[name] for name in names if repr(values[name]) != repr(default[name])}
    if not changed and kind_of(settings).method == "search":
        return None
    return checks.ngram_settings(settings, streamed=streamed, seed=settings.seed, **changed)


def _check_streamed(settings: FitSettings, cv: FoldSettings, data: DataSettings) -> None:
    data.refuse_row_columns()
    if cv.n_folds:
        raise InputError(
            "`n_folds` needs all rows in memory, in one process. With streaming or torchrun, "
            "use `validation_size` or `validation`."
        )
    if data.train == "-":
        raise InputError("Streaming and torchrun must reread `train`. Save the input to a file.")
    if under_torchrun() and settings.lazy:
        raise InputError("`lazy=True` cannot run under torchrun. Remove it.")
    if under_torchrun() and settings.device.startswith("cuda:"):
        raise InputError('Under torchrun each rank takes its own GPU. Use `device="cuda"`.')


def _needs_validation(
    data: DataSettings, settings: FitSettings, streamed: bool, for_ranking: bool
) -> str | None:
    """Return why validation rows must be held out, if the user gave none."""
    if data.validation is not None or data.validation_size:
        return None
    tuned = " and ".join(checks.needing_held_out_rows(settings))
    reasons = {
        "A sweep ranks its jobs by validation or `n_folds`, never by the test set": for_ranking,
        "`patience` needs validation rows": settings.patience is not None,
        f"A stream needs validation rows for {tuned}": streamed and tuned,
    }
    reason = next((reason for reason, applies in reasons.items() if applies), None)
    if reason and data.validation_size == 0:
        raise InputError(f"{reason}, and `validation_size=0` holds out none. Remove it.")
    return reason


def resume_key(plan: Plan) -> str:
    """Return, as JSON, the settings that a resumed fit must share with the interrupted fit.

    Values that equal format 1's defaults are left out, so a new setting keeps old keys valid.
    """
    settings = replace(plan.settings, loss=describe(plan.settings.loss))
    if is_custom(settings.optimizer):
        settings.optimizer, settings.lr = describe(settings.optimizer, lr=settings.lr), None
    settings = replace(settings, device="auto", verbose=True, features=None)
    ngrams = plan.settings.features or NgramSettings()
    old_defaults = (
        TextSettings(group_duplicates=False, group_near_duplicates=False),
        NgramSettings(**OLD_FORMAT_VALUES),
    )
    changed = [
        sorted((name, value) for name, value in vars(one).items() if value != getattr(old, name))
        for one, old in zip((settings, ngrams), old_defaults, strict=True)
    ]
    return json.dumps([changed, plan.streamed, plan.data.streaming], sort_keys=True)
