"""train's config as a checked plan. Nothing is read or fitted until all of it holds."""

import copy
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from textclf_torch import features
from textclf_torch.cli import sections
from textclf_torch.cli.arguments import as_mapping
from textclf_torch.cli.composition import Config, Invocation
from textclf_torch.cli.help import options_of
from textclf_torch.cli.sections import Data, Scoring, refuse_unknown, require, section
from textclf_torch.data import ReadOptions
from textclf_torch.errors import InputError
from textclf_torch.evaluation import METRICS
from textclf_torch.settings import DEFAULT_BUCKETS, GROUPS, Settings

VALIDATION_SIZE = 0.1
SWEEP_VALIDATION_SIZE = 0.2
_SECTIONS = ("data", "features", "cv", "sweep", "bootstrap", "evaluation", "report", *GROUPS)
_NAMED = ("model", "penalty", "optimizer")


@dataclass(frozen=True)
class Folds:
    folds: int | None = None
    stratified: bool = True

    def __post_init__(self) -> None:
        require(self.folds is None or self.folds >= 2, "cv.folds", self.folds, "2 or more")
        if self.folds is None and not self.stratified:
            raise InputError("cv.stratified=false has no effect without cv.folds. Set both.")


@dataclass(frozen=True)
class Process:
    """The `trainer.*` settings that belong to the command, not to the estimator."""

    checkpoint_seconds: float | None = 60.0
    resume: str | None = None
    timeout_seconds: float = 1800.0

    def __post_init__(self) -> None:
        seconds, timeout = self.checkpoint_seconds, self.timeout_seconds
        require((seconds or 0) >= 0, "trainer.checkpoint_seconds", seconds, "0 or more, or null")
        require(0 < timeout < 1e9, "trainer.timeout_seconds", timeout, "a number above 0")


@dataclass(frozen=True)
class Sweep:
    metric: str | None = None

    def __post_init__(self) -> None:
        known = self.metric in (None, *METRICS)
        require(known, "sweep.metric", self.metric, f"one of {', '.join(METRICS)}")


@dataclass(frozen=True)
class Plan:
    """`config` has every choice that was left open filled in, and so repeats the run."""

    config: Config
    folder: Path
    data: Data
    reading: ReadOptions
    settings: Settings
    features: features.Settings | None
    cv: Folds
    process: Process
    sweep: Sweep
    scoring: Scoring
    notes: list[str]

    @property
    def sharded(self) -> bool:
        """Whether the rows come as a stream, and not as one corpus in memory."""
        return self.data.streaming or under_torchrun()


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("WORLD_SIZE", "1") != "1"


def make_plan(invocation: Invocation, *, in_sweep: bool = False) -> Plan:
    config = copy.deepcopy(invocation.config)
    refuse_unknown(config, [*_SECTIONS, "seed"])
    config |= {name: section(config, name) for name in _SECTIONS}
    if invocation.experiment:
        _yield_to_overrides(config, invocation.typed)
    data = sections.record(Data, config["data"], "data.")
    reading = sections.read_options(config, Data)
    _check_sources(data, reading)
    settings = _settings(config)
    cv = sections.section_record(Folds, config, "cv")
    sharded = data.streaming or under_torchrun()
    if sharded:
        _check_sharded(settings, cv, data)
    chosen = _features(config, settings, sharded)
    notes = []
    if reason := _needs_validation(data, settings, sharded, in_sweep and not cv.folds):
        size = SWEEP_VALIDATION_SIZE if in_sweep else VALIDATION_SIZE
        data = replace(data, validation_size=size)
        notes.append(f"{reason}, so data.validation_size={size} of the training rows is held out.")
    config["data"] |= {"validation_size": data.validation_size, **data.located()}
    process = sections.record(Process, config["trainer"], "trainer.")
    config["trainer"]["resume"] = None
    sweep, scoring = sections.section_record(Sweep, config, "sweep"), Scoring.of(config)
    folder = invocation.folder
    return Plan(config, folder, data, reading, settings, chosen, cv, process, sweep, scoring, notes)


def _yield_to_overrides(config: Config, typed: frozenset[str]) -> None:
    """Drop an experiment's penalty where the user's own overrides leave no place for it."""
    penalty = config["penalty"]
    unpenalised = config["model"]["name"] in ("naive_bayes", "auto")
    if unpenalised and not typed & {"penalty", "penalty.name"}:
        penalty["name"] = Settings.penalty
    replaced = penalty["strength"] is not None or penalty["name"] in ("none", "weight_decay")
    if (unpenalised or replaced) and "penalty.C" not in typed:
        penalty["C"] = None


def _check_sources(data: Data, reading: ReadOptions) -> None:
    if data.train is not None:
        return
    if data.name == "files":
        fix = "Name the training file too or, to test a saved model, use textclf_torch.evaluate."
        data.refuse(("test", "validation"), "without data.train", fix)
    for name, value in vars(reading).items():
        if value != getattr(ReadOptions, name) and data.validation is None:
            raise InputError(f"data.{name} has no effect without data.train. Name your file.")


def _settings(config: Config) -> Settings:
    weights = config["model"].get("class_weight")
    if isinstance(weights, str) and weights.startswith("{"):
        weights = as_mapping("model.class_weight", weights)
    if isinstance(weights, dict):
        config["model"]["class_weight"] = {str(name): _number(weights[name]) for name in weights}
    values = {"seed": config.get("seed", Settings.seed), "verbose": True}
    for group, names in GROUPS.items():
        own = {"trainer": sections.names_of(Process)}.get(group, ["name"] * (group in _NAMED))
        refuse_unknown(config[group], [*names, *own], f"{group}.")
        values |= {name: config[group][name] for name in names if name in config[group]}
        if "name" in config[group]:
            values[group] = config[group]["name"]
    settings = Settings(**values)
    _require_option("model", settings.model, options_of("model"))
    settings.check()
    return settings


def _require_option(key: str, value: Any, options: list[str]) -> None:
    """Check a name against conf/, which is quicker than importing the module that defines it."""
    require(value in options, key, value, f"one of {', '.join(options)}")


def _number(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _features(config: Config, settings: Settings, sharded: bool) -> features.Settings | None:
    """Return the user's features on top of those that suit the model, or None for auto's own."""
    values = config["features"]
    refuse_unknown(values, set(sections.names_of(features.Settings)) - {"seed"}, "features.")
    if isinstance(patterns := values.get("patterns"), str) and patterns.startswith("{"):
        values["patterns"] = as_mapping("features.patterns", patterns)
    given = {key: value for key, value in values.items() if (key, value) != ("weighting", None)}
    if "weighting" not in given:
        if settings.model == "auto" and features.check_settings(**given) == features.Settings():
            return None
        given["weighting"] = "counts" if settings.model == "naive_bayes" else "tfidf"
        if sharded and given.get("n_buckets") is None and given.get("vocabulary") is None:
            given["n_buckets"] = DEFAULT_BUCKETS
    weightings = [name for name in options_of("features") if name not in ("default", "hashed")]
    _require_option("features.weighting", given["weighting"], weightings)
    chosen = features.check_settings(**given, seed=settings.seed)
    settings.check_features(chosen.weighting, chosen.reduce)
    if sharded and (not chosen.n_buckets or chosen.select or chosen.reduce):
        raise InputError(
            "Streaming and torchrun cannot build a vocabulary, select or reduce. "
            "Use features=hashed, with any features.weighting."
        )
    values |= given
    return chosen


def _check_sharded(settings: Settings, cv: Folds, data: Data) -> None:
    settings.check_streamable()
    if cv.folds:
        raise InputError(
            "cv.folds needs all rows in memory, in one process. With streaming or torchrun, "
            "use data.validation_size or data.validation."
        )
    if data.train == "-":
        raise InputError("Streaming and torchrun read data.train again. Save the input to a file.")
    if under_torchrun() and settings.lazy:
        raise InputError("optimizer.lazy=true cannot run under torchrun. Remove it.")
    if under_torchrun() and settings.device.startswith("cuda:"):
        raise InputError("Under torchrun each rank takes its own GPU. Use trainer.device=cuda.")


def _needs_validation(data: Data, settings: Settings, sharded: bool, ranked: bool) -> str | None:
    """Return why validation rows must be held out, if the user gave none."""
    if data.validation is not None or data.validation_size:
        return None
    target = (settings.target_precision, settings.target_recall) != (None, None)
    reasons = {
        "A sweep ranks its jobs by validation or cv.folds, never by the test set": ranked,
        "trainer.patience judges by validation rows": settings.patience is not None,
        "A target precision or recall is tuned on validation rows": sharded and target,
    }
    reason = next((reason for reason, applies in reasons.items() if applies), None)
    if reason and data.validation_size == 0:
        raise InputError(f"{reason}, and data.validation_size=0 leaves none. Remove it.")
    return reason


def identity(plan: Plan) -> str:
    """Return the settings that a resumed fit must share with the first.

    Format 1's defaults are left out, so that a later setting does not lock out its checkpoints.
    """
    changed = [
        sorted((name, value) for name, value in vars(one).items() if value != getattr(first, name))
        for first, one in (
            (Settings(), replace(plan.settings, device=Settings.device)),
            (features.Settings(straight_quotes=False), plan.features or features.Settings()),
        )
    ]
    return json.dumps([changed, plan.sharded, plan.data.streaming], sort_keys=True)
