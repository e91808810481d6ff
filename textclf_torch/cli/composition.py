"""Composing a command's config with Hydra.

`hydra.main` is not used: it makes the run folder before a used one can be refused, in every rank
of a job, and it prints tracebacks for typing mistakes.
"""

import argparse
import difflib
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from textclf_torch.cli.arguments import as_typed, for_hydra, literal, quoted, require_path
from textclf_torch.cli.help import CONF, options_of, settings_of
from textclf_torch.errors import InputError

Config = dict[str, Any]

_HYDRA = ["hydra/output=textclf", "hydra/job_logging=none", "hydra/hydra_logging=none"]
_HYDRA += ["hydra.output_subdir=null"]
# Other libraries' names for our settings.
_SYNONYMS = {
    **dict.fromkeys(("max_iter", "max_epochs", "num_epochs", "epoch"), "epochs"),
    **dict.fromkeys(("ngram_range", "ngrams", "wordngrams"), "word_ngrams"),
    **{"learning_rate": "lr", "tol": "tolerance", "random_state": "seed", "n_splits": "folds"},
    **{"fit_intercept": "bias", "early_stopping": "patience", "sep": "delimiter"},
}
# Advice on a setting that the user knows from another command.
_ELSEWHERE = {
    ("predict", "text"): "Use input=FILE, input=- for standard input, or explain for one text.",
    ("predict", "data.test"): "Did you mean input?",
    ("evaluate", "input"): "Did you mean data.test?",
    ("train", "input"): "Did you mean data.train?",
    **{
        (name, "output"): "Did you mean hydra.run.dir?" for name in ("train", "evaluate", "compare")
    },
    **{
        (
            name,
            "min_confidence",
        ): "It is predict's. A run's report shows what each value would give."
        for name in ("train", "evaluate")
    },
}


@dataclass(frozen=True)
class Invocation:
    """A resolved config as plain values, its run folder, and the keys that the user typed."""

    config: Config
    folder: Path
    typed: frozenset[str] = frozenset()
    experiment: str | None = None

    @classmethod
    def of(cls, config: DictConfig, hydra: Any, folder: str) -> "Invocation":
        overrides = OmegaConf.to_container(hydra.overrides, resolve=False)
        typed = {_key(one) for part in cast(Config, overrides).values() for one in part}
        with _translated("train"):
            values = cast(Config, OmegaConf.to_container(config, resolve=True))
        experiment = hydra.runtime.choices.get("experiment")
        return cls(values, Path(folder).expanduser(), frozenset(typed), experiment)


class Composer:
    """Hydra, set up for one command line. Use it as a context manager."""

    def __init__(self, command: str, flags: argparse.Namespace) -> None:
        self.command, self.flags, self.name = command, flags, flags.config_name or command
        self.sweeping = flags.multirun or "hydra.mode=MULTIRUN" in flags.overrides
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
            if command != "train" and argument.startswith("model="):
                # Hydra would look for the folder among the options of train's group `model`.
                self._saved_model = {"model": require_path("model", argument[len("model=") :])}
            elif argument != "experiment=null":
                _refuse_null_group(argument)
                self.overrides.append(for_hydra(argument, sweeping=self.sweeping))
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(initialize_config_dir(str(self._primary), self.command, "1.3"))
        self._hydra: Any = GlobalHydra.instance().hydra
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def invocation(self) -> Invocation:
        with _translated(self.command):
            config = compose(self.name, self.overrides, return_hydra_config=True)
            HydraConfig.instance().set_config(config)
            task = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            invocation = Invocation.of(task, config.hydra, config.hydra.run.dir)
        invocation.config.update(self._saved_model)
        return invocation

    def sweep_folder(self) -> Path:
        from hydra.types import RunMode

        with _translated(self.command):
            config = self._hydra.compose_config(self.name, self.overrides, RunMode.MULTIRUN)
            return Path(config.hydra.sweep.dir).expanduser()

    def sweep(self, job: Callable[[DictConfig], None], folder: Path) -> None:
        """Have Hydra's sweeper and launcher call `job` on each config."""
        place = f"hydra.sweep.dir={quoted(literal(str(folder.resolve())))}"
        with _translated(self.command):
            self._hydra.multirun(self.name, job, [*self.overrides, place, "hydra.mode=MULTIRUN"])

    def show(self) -> None:
        flags = self.flags
        with _translated(self.command):
            if flags.cfg:
                self._hydra.show_cfg(
                    self.name, self.overrides, flags.cfg, flags.package, flags.resolve
                )
            else:
                self._hydra.show_info(flags.info, self.name, self.overrides)


def compose_invocation(command: str, overrides: list[str], folder: Path) -> Invocation:
    """Return what a command line would give, for a script that runs several commands."""
    flags = argparse.Namespace(
        overrides=overrides, config_name=command, config_path=None, config_dir=None, multirun=False
    )
    with Composer(command, flags) as composer:
        return replace(composer.invocation(), folder=folder)


def default_config(command: str) -> Config:
    """Return a command's config with no overrides. Needs an open `Composer`."""
    return cast(Config, OmegaConf.to_container(compose(command), resolve=True))


def config_to_yaml(config: Config) -> str:
    """Return YAML that OmegaConf reads back to the same values."""

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [escaped(item) for item in value]
        return literal(value) if isinstance(value, str) else value

    return OmegaConf.to_yaml(escaped(config))


def read_config(file: Path) -> Config:
    with _translated("train"):
        return cast(Config, OmegaConf.to_container(OmegaConf.load(file), resolve=True))


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _refuse_null_group(argument: str) -> None:
    """Hydra would fail on these with an error of Python's own."""
    group, _, value = argument.partition("=")
    if "null" in value.lower().split(",") and (options := options_of(group)):
        raise InputError(f"There is no {group}=null. Choose among: {', '.join(options)}.")


def _folder(name: str) -> Path:
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        raise InputError(f"{name} is not a folder. Give the folder that holds the config file.")
    return folder


@contextmanager
def _translated(command: str) -> Iterator[None]:
    """Turn Hydra's errors into ours."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(_explain(error, command)) from None


def _explain(error: Exception, command: str) -> str:
    message = str(error).partition("\nConfig search path")[0].partition("\nSearch path")[0].strip()
    if isinstance(error, OverrideParseException):
        return f"Cannot read {as_typed(error.override)}. Check its spelling, brackets and commas."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        hint = {
            "hydra/launcher": " joblib and submitit need: pip install 'textclf_torch[launchers]'",
            "data": f" For a file, use data.{'train' if command == 'train' else 'test'}=FILE.",
        }.get(group, "")
        return f"There is no {group}={option}. Choose among: {', '.join(error.options)}.{hint}"
    if found := re.match(r"Could not override '(.+?)'", message):
        hint = _nearest(found[1], [setting.key for setting in settings_of(command)])
        return f"{command} has no setting {found[1]}. {_ELSEWHERE.get((command, found[1]), hint)}"
    if found := re.match(r"Ambiguous value for argument '(.+)'", message):
        return f"{found[1]} has several values. Add -m for a sweep, or write a list as [a,b]."
    cause = str(error.__cause__ or "").partition("\n")[0]
    return " ".join(f"{message.partition('    full_key')[0]} {cause}".split())


def _nearest(key: str, keys: list[str]) -> str:
    """Suggest a setting of the same name, an option of a group, or else a close spelling."""
    name = key.rpartition(".")[2].lower().replace("-", "_")
    name = _SYNONYMS.get(name, name)
    known: dict[str, list[str]] = {}
    for one in keys:
        known.setdefault(one.rpartition(".")[2].lower(), []).append(one)
    for group in keys:
        for option in options_of(group):
            known.setdefault(option, [f"{group}={option}"])
    # Only the last parts are compared: a shared group would make any two keys look alike.
    close = difflib.get_close_matches(name, known, 1, cutoff=0.75)
    return f"Did you mean {' or '.join(known[close[0]])}?" if close else "--help lists them all."
