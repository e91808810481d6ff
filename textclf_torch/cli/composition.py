"""Composing a command's config with Hydra.

`hydra.main` is not used: it makes the run folder before a used one can be refused, in every rank
of a job, and it prints tracebacks for typing mistakes.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from textclf_torch._core.cache_folder import expand_home
from textclf_torch.cli.arguments import (
    TEXTS,
    as_mapping,
    for_hydra,
    quoted,
    require_path,
    with_new_key,
)
from textclf_torch.cli.help import CONF, groups_of, options_of
from textclf_torch.cli.hints import translated
from textclf_torch.errors import InputError
from textclf_torch.runs.run_folder import literal
from textclf_torch.settings.fit import FitSettings
from textclf_torch.settings.instantiate import NAMES, TARGET
from textclf_torch.settings.models import kind_of
from textclf_torch.settings.run_config import (
    defaults,
    from_config,
    keys,
    settings_by_name,
    to_config,
)

Config = dict[str, Any]

_HYDRA = ["hydra/output=textclf", "hydra/job_logging=none", "hydra/hydra_logging=none"]
_HYDRA += ["hydra.output_subdir=null"]


@dataclass(frozen=True)
class Invocation:
    """A command's resolved config as plain values, its folder, and the keys that the user typed."""

    command: str
    config: Config
    folder: Path
    typed: frozenset[str]
    experiment: str | None

    @classmethod
    def of(cls, command: str, config: DictConfig, hydra: Any, folder: str) -> "Invocation":
        overrides = OmegaConf.to_container(hydra.overrides, resolve=False)
        typed = {_key(one) for part in cast(Config, overrides).values() for one in part}
        with translated(command):
            values = cast(Config, OmegaConf.to_container(config, resolve=True))
        for group, written, parsed in _own_config_files(hydra):
            _restore_texts(values, group, written, parsed)
        experiment = hydra.runtime.choices.get("experiment")
        return cls(command, values, expand_home(folder), frozenset(typed), experiment)

    def settings(self) -> Config:
        """Return, by their Python names, the settings that were typed or are not the default."""
        values, key_of = from_config(self.command, self.config), keys(self.command)
        for name, value in values.items():
            written_out = isinstance(value, str) and value.startswith("{")
            if written_out and settings_by_name(self.command)[name].takes_mapping:
                values[name] = as_mapping(key_of[name], value)
        if isinstance(weights := values.get("class_weight"), dict):
            values["class_weight"] = {str(label): _number(weights[label]) for label in weights}
        if self.experiment:
            self._drop_unused_penalty(values)
        usual = defaults(self.command)
        return {
            name: value
            for name, value in values.items()
            if key_of[name] in self.typed or repr(value) != repr(usual[name])
        }

    def _drop_unused_penalty(self, values: Config) -> None:
        """Drop an experiment's penalty where the user's own overrides leave no place for it."""
        unpenalised = kind_of(FitSettings(model=values["model"])).method != "objective"
        if unpenalised and not self.typed & {"penalty", "penalty.name"}:
            values["penalty"] = FitSettings.penalty
        replaced = values["strength"] is not None or values["penalty"] in ("none", "weight_decay")
        if (unpenalised or replaced) and "penalty.C" not in self.typed:
            values["C"] = None


class Composer:
    """Hydra, set up for one command line. Use it as a context manager."""

    def __init__(self, command: str, flags: argparse.Namespace) -> None:
        self.command, self.flags, self.name = command, flags, flags.config_name or command
        self.overrides = [*_HYDRA]
        folders = [_folder(one) for one in (flags.config_path, flags.config_dir) if one]
        self._primary, *others = [*folders, CONF] if flags.config_path else [CONF, *folders]
        if not flags.config_name and (self._primary / "config.yaml").is_file():
            self.name = "config"
        if others:
            places = ",".join(quoted(f"file://{folder}") for folder in others)
            self.overrides.append(f"hydra.searchpath=[{places}]")
        self._saved_model: Config = {}
        for argument in flags.overrides:
            if command not in ("train", "audit") and argument.startswith("model="):
                # Hydra would look for the folder among the options of train's group `model`.
                self._saved_model = {"model": require_path("model", argument[len("model=") :])}
            elif argument != "experiment=null":
                _refuse_null_group(argument)
                if re.match(r"encoder=[^,]*[/\\]", argument):
                    # No option of the group has a slash, so this is a model's id or folder.
                    argument = argument.replace("encoder=", "encoder.model=", 1)
                argument = with_new_key(argument, flags.overrides)
                self.overrides.append(for_hydra(argument, sweeping=flags.multirun))
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        # An audit's own config may build on train's.
        for command in {self.command, self.command.replace("audit", "train")}:
            ConfigStore.instance().store(command, _default_config(command))
        self._stack.enter_context(initialize_config_dir(str(self._primary), self.command, "1.3"))
        self._hydra: Any = GlobalHydra.instance().hydra
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def invocation(self) -> Invocation:
        with translated(self.command):
            config = compose(self.name, self.overrides, return_hydra_config=True)
            HydraConfig.instance().set_config(config)
            task = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            invocation = Invocation.of(self.command, task, config.hydra, config.hydra.run.dir)
        invocation.config.update(self._saved_model)
        return invocation

    def sweep_folder(self) -> Path:
        from hydra.types import RunMode

        with translated(self.command):
            config = self._hydra.compose_config(self.name, self.overrides, RunMode.MULTIRUN)
            return expand_home(config.hydra.sweep.dir)

    def sweep(self, job: Callable[[DictConfig], None], folder: Path) -> None:
        """Have Hydra's sweeper and launcher call `job` on each config."""
        place = f"hydra.sweep.dir={quoted(literal(str(folder.resolve())))}"
        with translated(self.command):
            self._hydra.multirun(self.name, job, [*self.overrides, place, "hydra.mode=MULTIRUN"])

    def show(self) -> None:
        flags = self.flags
        with translated(self.command):
            if flags.cfg:
                self._hydra.show_cfg(
                    self.name, self.overrides, flags.cfg, flags.package, flags.resolve
                )
            else:
                self._hydra.show_info(flags.info, self.name, self.overrides)


def invocation_of(command: str, overrides: list[str]) -> Invocation:
    """Return what a command line would give, for a script that runs several commands."""
    flags = argparse.Namespace(
        overrides=overrides, config_name=command, config_path=None, config_dir=None, multirun=False
    )
    with Composer(command, flags) as composer:
        return composer.invocation()


def _default_config(command: str) -> Config:
    """Return a command's primary config: its declared defaults, which the groups then override."""
    config = to_config(command, defaults(command))
    for section in NAMES.keys() & config.keys():
        config[section][TARGET] = None
    return {"defaults": ["_self_", *({group: None} for group in groups_of(command))], **config}


def _own_config_files(hydra: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each of the user's own YAML files as its group, its values as text, and as typed."""
    sources = [
        Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"
    ]
    chosen = [(group, f"{group}/{name}") for group, name in hydra.runtime.choices.items() if name]
    for folder in (source for source in sources if source != CONF):
        for group, name in (*chosen, ("", hydra.job.config_name)):
            if (file := folder / f"{name.removesuffix('.yaml')}.yaml").is_file():
                written = yaml.load(file.read_text("utf-8"), yaml.BaseLoader)
                yield group, written, OmegaConf.to_container(OmegaConf.load(file))


def _restore_texts(values: Config, group: str, written: Any, parsed: Any) -> None:
    """Give settings that take text their values as a file spells them, as the command line does.

    YAML reads `positive: no` as False and `positive: 010` as 8, but each of those names a label.
    """
    for key in TEXTS:
        section, _, name = key.rpartition(".")
        target = values.get(section) if section else values
        if not isinstance(target, dict) or name not in target:
            continue
        # A group's file may leave out its own section's name.
        for path in [key.split("."), [name]] if section == group else [key.split(".")]:
            value, text = _value_at(parsed, path), _value_at(written, path)
            if text is not None and repr(value) == repr(target[name]):
                target[name] = _as_written(value, text)


def _value_at(config: Any, path: list[str]) -> Any:
    for name in path:
        config = config.get(name) if isinstance(config, dict) else None
    return config


def _as_written(value: Any, text: Any) -> Any:
    if isinstance(value, dict) and len(value) == len(text):
        return dict(zip(text, map(_as_written, value.values(), text.values()), strict=True))
    if isinstance(value, list):
        return list(map(_as_written, value, text))
    return text if isinstance(value, bool | int | float) else value


def _number(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _refuse_null_group(argument: str) -> None:
    """Hydra would fail on these with an error of Python's own."""
    group, _, value = argument.partition("=")
    if "null" in value.lower().split(",") and (options := options_of(group)):
        raise InputError(f"There is no {group}=null. Choose among: {', '.join(options)}.")


def _folder(name: str) -> Path:
    folder = expand_home(name).resolve()
    if not folder.is_dir():
        raise InputError(f"{name} is not a folder. Give the folder that holds the config file.")
    return folder
