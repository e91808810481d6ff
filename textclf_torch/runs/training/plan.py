"""A training run's settings as a checked plan. Nothing is read or fitted until all of it holds."""

import json
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path

from textclf_torch._core.validation import refuse_changed
from textclf_torch.data import ReadOptions
from textclf_torch.data.readers.request import fold
from textclf_torch.errors import InputError
from textclf_torch.runs.rows.dataset import located_files
from textclf_torch.settings.checks import (
    check,
    needing_held_out_rows,
    ngram_settings,
    refuse_conflicting_targets,
)
from textclf_torch.settings.commands import Values, defaults, with_defaults
from textclf_torch.settings.data import ROW_ROLES, DataSettings
from textclf_torch.settings.declaration import pick
from textclf_torch.settings.fit import FitSettings, TextSettings
from textclf_torch.settings.instantiate import describe, is_custom
from textclf_torch.settings.jobs import (
    FoldSettings,
    RecoverySettings,
    ScoringSettings,
    SweepSettings,
)
from textclf_torch.settings.models import kind_of
from textclf_torch.settings.ngrams import OLD_FORMAT_VALUES, NgramSettings
from textclf_torch.solvers.custom import check_custom

VALIDATION_SIZE = 0.1
SWEEP_VALIDATION_SIZE = 0.2


@dataclass(frozen=True)
class Plan:
    """`values` has every setting, with the choices that were left open filled in."""

    values: Values
    folder: Path
    data: DataSettings
    reading: ReadOptions
    settings: TextSettings
    cv: FoldSettings
    process: RecoverySettings
    ranking: SweepSettings
    scoring: ScoringSettings
    notes: list[str]

    @property
    def sharded(self) -> bool:
        """Whether the rows come as a stream, and not as one corpus in memory."""
        return self.data.streaming or under_torchrun()

    @property
    def columns(self) -> dict[str, list[str]]:
        """The training file's columns by role, as the model saves them."""
        found = {"text": list(self.reading.text_columns), "label": list(self.reading.label_columns)}
        return found | ({"group": [self.data.group]} if self.data.group else {})


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("WORLD_SIZE", "1") != "1"


def make_plan(
    given: Values, folder: Path, *, in_sweep: bool = False, verbose: bool = False
) -> Plan:
    values = with_defaults("train", given)
    data, reading, cv = DataSettings.of(values), pick(ReadOptions, values), FoldSettings.of(values)
    _check_sources(data, reading)
    sharded = data.streaming or under_torchrun()
    settings = replace(pick(TextSettings, values), verbose=verbose)
    settings.features = _ngrams(values, settings, sharded)
    check(settings, streamed=sharded)
    _check_columns(settings, data, reading)
    check_custom(settings)
    if values["resume"] is None:
        refuse_conflicting_targets(settings)
    if sharded:
        _check_sharded(settings, cv, data)
    notes = []
    if reason := _needs_validation(data, settings, sharded, in_sweep and not cv.n_folds):
        size = SWEEP_VALIDATION_SIZE if in_sweep else VALIDATION_SIZE
        data = replace(data, validation_size=size)
        notes.append(f"{reason}, so `validation_size={size}` of the training rows is held out.")
    process, ranking, scoring = (
        RecoverySettings.of(values),
        SweepSettings.of(values),
        ScoringSettings.of(values),
    )
    values |= {"validation_size": data.validation_size, "resume": None, **located_files(data)}
    if settings.encoder is not None:
        from textclf_torch.features.encoder.encoding import Encoder

        # So that a repeated or resumed run has the same encoder, from any folder.
        pin = Encoder.of(settings).pin
        values["encoder"] = settings.encoder = pin.name
        values["encoder_revision"] = settings.encoder_revision = pin.revision
    if values["weighting"] is not None:
        from textclf_torch.features.weighting import scheme_of

        scheme_of(settings.features or NgramSettings())
    if settings.features:
        values |= {
            "weighting": settings.features.weighting,
            "n_buckets": settings.features.n_buckets,
        }
    return Plan(values, folder, data, reading, settings, cv, process, ranking, scoring, notes)


def _check_sources(data: DataSettings, reading: ReadOptions) -> None:
    if data.train is None and not data.newsgroups:
        fix = "Name the training file too or, to test a saved model, use evaluate."
        refuse_changed(data, ("test", "validation"), "without `train`", fix)
        refuse_changed(data, ROW_ROLES, "without `train`", "Name your file.")
    for name, role in data.row_columns.items():
        if fold(name) in map(fold, reading.label_columns):
            raise InputError(f'`{role}` and `label` both name "{name}". Change one.')
    if data.train is None and data.validation is None:
        refuse_changed(reading, vars(reading), "without `train`", "Name your file.")


def _check_columns(settings: TextSettings, data: DataSettings, reading: ReadOptions) -> None:
    for role, names in settings.feature_columns.items():
        if data.train is None:
            refuse_changed(settings, [role], "without `train`", "Name your file.")
        if shared := set(map(fold, names)) & set(map(fold, reading.label_columns)):
            raise InputError(
                f'`{role}` and `label` both name "{shared.pop()}", which would give the answer '
                f"away. Remove it from `{role}`."
            )


def _ngrams(values: Values, settings: FitSettings, sharded: bool) -> NgramSettings | None:
    """Return the user's n-grams on top of those that suit the model, or None for a search's own."""
    usual = defaults("train")
    names = [one.name for one in fields(NgramSettings) if one.name != "seed"]
    # By repr, since a limit of 1 text is not one of 1.0 of the texts.
    given = {name: values[name] for name in names if repr(values[name]) != repr(usual[name])}
    if not given and kind_of(settings).method == "search":
        return None
    return ngram_settings(settings, streamed=sharded, seed=settings.seed, **given)


def _check_sharded(settings: FitSettings, cv: FoldSettings, data: DataSettings) -> None:
    data.refuse_row_columns()
    if cv.n_folds:
        raise InputError(
            "`n_folds` needs all rows in memory, in one process. With streaming or torchrun, "
            "use `validation_size` or `validation`."
        )
    if data.train == "-":
        raise InputError("Streaming and torchrun read `train` again. Save the input to a file.")
    if under_torchrun() and settings.lazy:
        raise InputError("`lazy=True` cannot run under torchrun. Remove it.")
    if under_torchrun() and settings.device.startswith("cuda:"):
        raise InputError('Under torchrun each rank takes its own GPU. Use `device="cuda"`.')


def _needs_validation(
    data: DataSettings, settings: FitSettings, sharded: bool, ranked: bool
) -> str | None:
    """Return why validation rows must be held out, if the user gave none."""
    if data.validation is not None or data.validation_size:
        return None
    tuned = " and ".join(needing_held_out_rows(settings))
    reasons = {
        "A sweep ranks its jobs by validation or `n_folds`, never by the test set": ranked,
        "`patience` judges by validation rows": settings.patience is not None,
        f"A stream needs validation rows for {tuned}": sharded and tuned,
    }
    reason = next((reason for reason, applies in reasons.items() if applies), None)
    if reason and data.validation_size == 0:
        raise InputError(f"{reason}, and `validation_size=0` leaves none. Remove it.")
    return reason


def identity(plan: Plan) -> str:
    """Return the settings that a resumed fit must share with the first.

    Format 1's defaults are left out, so that a later setting does not lock out its checkpoints.
    """
    settings = replace(plan.settings, loss=describe(plan.settings.loss))
    if is_custom(settings.optimizer):
        settings.optimizer, settings.lr = describe(settings.optimizer, lr=settings.lr), None
    changed = [
        sorted((name, value) for name, value in vars(one).items() if value != getattr(first, name))
        for first, one in (
            (
                TextSettings(group_duplicates=False),
                replace(settings, device="auto", verbose=True, features=None),
            ),
            (NgramSettings(**OLD_FORMAT_VALUES), plan.settings.features or NgramSettings()),
        )
    ]
    return json.dumps([changed, plan.sharded, plan.data.streaming], sort_keys=True)
