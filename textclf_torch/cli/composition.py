"""Build a command's config with Hydra, from its defaults, the files in conf/ and the arguments.

`Composer` sets Hydra up and returns an `Invocation`, which gives the keyword arguments for the
command's function in `runs`. The end of this module turns Hydra's errors into one-line hints.

We do not use `hydra.main`. It creates the run folder before we can check that the folder is unused,
it does so in every process of a distributed job, and it prints a traceback for a typing mistake.
Its argument parser also fails on Python 3.14.
"""

import argparse
import difflib
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from textclf_torch._core.files import expand_home
from textclf_torch._core.imports import how_to_install
from textclf_torch.cli.arguments import (
    allow_new_key,
    as_mapping,
    as_typed,
    for_hydra,
    quoted,
    require_path,
)
from textclf_torch.cli.config_files import (
    BASE,
    OVERLAID,
    Config,
    default_settings,
    find_config_file,
    main_config,
    restore_texts,
)
from textclf_torch.cli.help import CONF, help_sections, options_of
from textclf_torch.errors import InputError
from textclf_torch.runs.run_folder import literal
from textclf_torch.settings.fit import FitSettings, kind_of
from textclf_torch.settings.run_config import (
    defaults,
    from_config,
    keys,
    settings_by_name,
)

T = TypeVar("T")

# These commands write no run folder.
_WITHOUT_FOLDER = "predict", "explain", "export", "serve"
# These overrides choose our folder names, and stop Hydra from writing logs or files of its own.
_HYDRA_OVERRIDES = (
    "hydra/output=textclf",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.output_subdir=null",
)
# These are other libraries' names for our settings, which people try first.
_SYNONYMS = {
    **dict.fromkeys(("max_iter", "max_epochs", "num_epochs", "epoch"), "epochs"),
    **dict.fromkeys(("ngram_range", "ngrams", "wordngrams"), "word_ngrams"),
    "learning_rate": "lr",
    "tol": "tolerance",
    "random_state": "seed",
    "n_splits": "folds",
    "fit_intercept": "bias",
    "early_stopping": "patience",
    "sep": "delimiter",
}
# This is the advice for a (command, key) where the key belongs to a different command.
_ADVICE_ON_FOREIGN_KEYS = {
    ("predict", "text"): (
        "Use input=FILE, or input=- for standard input. The explain command takes a single text."
    ),
    ("compare", "data.label"): 'In a table of predictions, name the true labels\' column "label".',
    ("predict", "data.test"): "Did you mean input?",
    ("evaluate", "input"): "Did you mean data.test?",
    ("train", "input"): "Did you mean data.train?",
    **{
        (name, "output"): "Did you mean hydra.run.dir?"
        for name in ("train", "evaluate", "compare", "audit", "update", "shares")
    },
    ("train", "min_confidence"): (
        "That is a setting of predict. To train a model that abstains when it is unsure, set "
        "decision.target_accuracy."
    ),
    ("evaluate", "min_confidence"): (
        "That is a setting of predict. Without it, the report shows the accuracy and the share of "
        "answered rows for a range of values."
    ),
}


@dataclass(frozen=True)
class Invocation:
    """One call of a command, after Hydra has composed its config.

    `config` is the nested config as plain values, and `folder` is where the run will write. `typed`
    has the keys that the user gave on the command line. `experiment` names the chosen file of
    conf/experiment, if there is one.
    """

    command: str
    config: Config
    folder: Path
    typed: frozenset[str]
    experiment: str | None

    @classmethod
    def of(cls, command: str, config: DictConfig, hydra: Any, folder: str) -> "Invocation":
        """Build an Invocation from a composed config, resolving its `${...}` interpolations.

        `hydra` is Hydra's own section of that config.
        """
        overrides = cast(Config, OmegaConf.to_container(hydra.overrides, resolve=False))
        typed = {_key(override) for part in overrides.values() for override in part}
        with _explaining_errors(command):
            values = cast(Config, OmegaConf.to_container(config, resolve=True))
        restore_texts(values, hydra)
        experiment = hydra.runtime.choices.get("experiment")
        return cls(command, values, expand_home(folder), frozenset(typed), experiment)

    @property
    def resumed(self) -> str | None:
        """The folder of the interrupted run to continue, if there is one."""
        return cast(str | None, self.config.get("trainer", {}).get("resume"))

    def settings(self) -> Config:
        """Return keyword arguments for the command's function in `runs`, such as {"min_df": 2}.

        They are the settings that the user typed, and any others that differ from their defaults.
        """
        values = from_config(self.command, self.config)
        key_of = keys(self.command)
        for name, value in values.items():
            written_out = isinstance(value, str) and value.startswith("{")
            if written_out and settings_by_name(self.command)[name].takes_mapping:
                values[name] = as_mapping(key_of[name], value)
        if isinstance(weights := values.get("class_weight"), dict):
            values["class_weight"] = {str(label): _number(weights[label]) for label in weights}
        if self.experiment:
            self._drop_unused_penalty(values)
        default_values = defaults(self.command)
        typed = set(self.typed)
        if self.command == "update":
            # Choosing from a group replaces the old run's choice, even if it is the default.
            typed |= {f"{group}.name" for group in typed}
            typed |= {"encoder.model"} if "encoder" in typed else set()
        return {
            name: value
            for name, value in values.items()
            if key_of[name] in typed or repr(value) != repr(default_values[name])
        }

    def _drop_unused_penalty(self, values: Config) -> None:
        """Reset an experiment's `penalty` and `C` in `values` if other settings rule them out.

        For example, experiment=newsgroups_b sets penalty.C, which model=naive_bayes would refuse. A
        value that the user typed is never reset.
        """
        unpenalised = kind_of(FitSettings(model=values["model"])).method != "objective"
        if unpenalised and not self.typed & {"penalty", "penalty.name"}:
            values["penalty"] = FitSettings.penalty
        replaced = values["strength"] is not None or values["penalty"] in ("none", "weight_decay")
        if (unpenalised or replaced) and "penalty.C" not in self.typed:
            values["C"] = None


class Composer:
    """Sets Hydra up for one command line, and composes its config or launches its sweep.

    Use it as a context manager, because Hydra's state is global. `flags` is the parsed command.
    """

    def __init__(self, command: str, flags: argparse.Namespace) -> None:
        self.command = command
        self.flags = flags
        self.overrides = list(_HYDRA_OVERRIDES)
        if command in _WITHOUT_FOLDER:
            self.overrides.append("hydra.run.dir=.")
        folders = [_folder(name) for name in (flags.config_path, flags.config_dir) if name]
        self._file = None
        if flags.config_name not in (None, command) or (flags.config_name and folders):
            self._file = find_config_file(flags.config_name, folders)
        elif flags.config_path:
            own = (folders[0] / f"{name}.yaml" for name in ("config", command))
            self._file = next(filter(Path.is_file, own), None)
        self.name = f"{OVERLAID}{self._file.stem}" if self._file else command
        # The groups in a --config-path come before ours, and those in a --config-dir after them.
        folders = [*folders, CONF] if flags.config_path else [CONF, *folders]
        if self._file:
            folders.append(self._file.parent)
        self._primary, *others = dict.fromkeys(folders)
        if others:
            places = ",".join(quoted(f"file://{folder.as_posix()}") for folder in others)
            self.overrides.append(f"hydra.searchpath=[{places}]")
        self._saved_model: Config = {}
        for argument in flags.overrides:
            if command == "update" and argument.startswith("model="):
                # model= names the run. It may also be given a second time, to name a kind of model.
                name = argument.removeprefix("model=")
                is_kind = name in options_of("model") and not (Path(name) / "config.yaml").exists()
                self.overrides.append(argument if is_kind else for_hydra(f"run={name}"))
            elif command not in ("train", "audit") and argument.startswith("model="):
                # Here model= is a folder. Hydra would take it for a file of conf/model.
                self._saved_model = {"model": require_path("model", argument[len("model=") :])}
            elif argument != "experiment=null":
                _refuse_null_group(argument)
                if re.match(r"encoder=[^,]*[/\\]", argument):
                    # No file of conf/encoder has a slash in its name, so this is an id or a path.
                    argument = argument.replace("encoder=", "encoder.model=", 1)
                argument = allow_new_key(argument, flags.overrides)
                self.overrides.append(for_hydra(argument, sweeping=flags.multirun))
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        store = ConfigStore.instance()
        store.store(BASE, default_settings(self.command))
        with _explaining_errors(self.command):
            store.store(self.name, main_config(self.command, self._file))
        self._stack.enter_context(initialize_config_dir(str(self._primary), self.command, "1.3"))
        self._hydra: Any = GlobalHydra.instance().hydra
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def asks_for_sweep(self) -> bool:
        """Tell whether the user's config files set hydra.mode to MULTIRUN, which is like -m."""
        has_own_files = self._file or self.flags.config_dir or self.flags.config_path
        mode = self._hydra.get_mode(self.name, self.overrides) if has_own_files else None
        return mode == RunMode.MULTIRUN

    def invocation(self) -> Invocation:
        with _explaining_errors(self.command):
            return self._invocation(compose(self.name, self.overrides, return_hydra_config=True))

    def run(self, command: Callable[[Invocation], T]) -> T:
        """Call a command's function with its config, and return its result.

        Hydra's own runner takes a tenth of a second, so it is used only if the config asks for
        something that it does: callbacks, environment variables or another working directory.
        """
        with _explaining_errors(self.command):
            config = compose(self.name, self.overrides, return_hydra_config=True)
            job = config.hydra.job
            invocation = self._invocation(config)
        if not (config.hydra.callbacks or job.env_set or job.env_copy or job.chdir):
            return command(invocation)
        folder = invocation.folder.absolute()
        if invocation.resumed and "hydra.run.dir" not in invocation.typed:
            folder = expand_home(invocation.resumed).absolute()
        is_new = not folder.exists()
        overrides = [*self.overrides, f"hydra.run.dir={quoted(literal(str(folder)))}"]
        invocation = replace(invocation, folder=folder)
        try:
            with _explaining_errors(self.command):
                ended = self._hydra.run(self.name, lambda _: command(invocation), overrides, False)
            return cast(T, ended.return_value)
        finally:
            if is_new:  # Hydra has made the folder, and a command that failed left it empty.
                with suppress(OSError):
                    folder.rmdir()

    def _invocation(self, config: DictConfig) -> Invocation:
        HydraConfig.instance().set_config(config)
        task = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        invocation = Invocation.of(self.command, task, config.hydra, config.hydra.run.dir)
        invocation.config.update(self._saved_model)
        return invocation

    def sweep_folder(self) -> Path:
        with _explaining_errors(self.command):
            config = self._hydra.compose_config(self.name, self.overrides, RunMode.MULTIRUN)
            if "direction" in config.hydra.sweeper:
                # Optuna minimises by default, but a job returns a score for which higher is better.
                self.overrides.append("hydra.sweeper.direction=maximize")
            return expand_home(config.hydra.sweep.dir)

    def sweep(self, job: Callable[[DictConfig], float], folder: Path) -> None:
        """Have Hydra's sweeper and launcher call `job` on each config."""
        place = f"hydra.sweep.dir={quoted(literal(str(folder.resolve())))}"
        with _explaining_errors(self.command):
            self._hydra.multirun(self.name, job, [*self.overrides, place, "hydra.mode=MULTIRUN"])

    def show(self) -> None:
        """Print what Hydra's flag --cfg or --info asks for."""
        flags = self.flags
        with _explaining_errors(self.command):
            if flags.cfg:
                self._hydra.show_cfg(
                    self.name, self.overrides, flags.cfg, flags.package, flags.resolve
                )
            else:
                self._hydra.show_info(flags.info, self.name, self.overrides)


def invocation_of(command: str, overrides: list[str]) -> Invocation:
    """Compose a command's config from a list of key=value arguments, without running it."""
    flags = argparse.Namespace(
        overrides=overrides, config_name=None, config_path=None, config_dir=None, multirun=False
    )
    with Composer(command, flags) as composer:
        return composer.invocation()


def _number(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _refuse_null_group(argument: str) -> None:
    """Refuse an argument such as penalty=null, on which Hydra would crash with a traceback."""
    group, _, value = argument.partition("=")
    if "null" in value.lower().split(",") and (options := options_of(group)):
        raise InputError(f"There is no {group}=null. Choose among: {', '.join(options)}.")


def _folder(name: str) -> Path:
    folder = expand_home(name).resolve()
    if not folder.is_dir():
        raise InputError(f"{name} is not a folder. Give the folder that holds the config file.")
    return folder


@contextmanager
def _explaining_errors(command: str) -> Iterator[None]:
    """Turn any error of Hydra, OmegaConf or YAML within the block into a one-line InputError."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(_explain(error, command)) from None


def _explain(error: Exception, command: str) -> str:
    """Reword an error of Hydra as one line, with a hint at what the user may have meant."""
    message = str(error).partition("\nConfig search path")[0].partition("\nSearch path")[0].strip()
    if isinstance(error, OverrideParseException):
        return f"Cannot read {as_typed(error.override)}. Check its spelling, brackets and commas."
    if re.search(r"hydra/launcher/(joblib|submitit)", message):
        return f"This launcher needs the launchers extra. {how_to_install('launchers')}"
    if "hydra/sweeper/optuna" in message:
        return "This sweeper needs Hydra's plugin. Install it: pip install hydra-optuna-sweeper"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        part = "train" if command in ("train", "audit") else "test"
        hint = {
            "encoder": f" For any other encoder, use encoder.model={option}.",
            "data": f" For a file, use data.{part}=FILE.",
        }.get(group, "")
        return f"There is no {group}={option}. Choose among: {', '.join(error.options)}.{hint}"
    if match := re.match(r"Could not override '(.+?)'", message):
        key = match[1]
        listed = [entry.key for entries in help_sections(command).values() for entry in entries]
        hint = _ADVICE_ON_FOREIGN_KEYS.get((command, key)) or _suggest_key(key, listed)
        return f"{command} has no setting {key}. {hint}"
    if match := re.match(r"Ambiguous value for argument '(.+)'", message):
        return f"{match[1]} has several values. Add -m for a sweep, or write a list as [a,b]."
    cause = str(error.__cause__ or "").partition("\n")[0]
    return " ".join(f"{message.partition('    full_key')[0]} {cause}".split())


def _suggest_key(unknown: str, known_keys: list[str]) -> str:
    """Return a sentence such as "Did you mean penalty.C?" for a key that does not exist."""
    # Only the last part of a key is compared. A shared section would make any two keys look alike.
    name = unknown.rpartition(".")[2].lower().replace("-", "_")
    name = _SYNONYMS.get(name, name)
    suggestions: dict[str, list[str]] = {}
    for key in known_keys:
        suggestions.setdefault(key.rpartition(".")[2].lower(), []).append(key)
    # The user may also mean an option of a group, such as model=svm for model.svm=true.
    for group in known_keys:
        for option in options_of(group):
            suggestions.setdefault(option, [f"{group}={option}"])
    close = difflib.get_close_matches(name, suggestions, 1, cutoff=0.75)
    if not close:
        return "--help lists all the settings."
    return f"Did you mean {' or '.join(suggestions[close[0]])}?"
