"""A user's own YAML files: lay one over the defaults, and keep its texts as they were written."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from textclf_torch.cli.arguments import TEXT_KEYS
from textclf_torch.cli.help import CONF, groups_of
from textclf_torch.errors import InputError
from textclf_torch.settings.instantiate import NAMES, TARGET
from textclf_torch.settings.run_config import COMMANDS, defaults, to_config

Config = dict[str, Any]

# Hydra knows a user's file, once it is laid over the defaults, by this prefix and the file's name.
OVERLAID = "overlaid_"
# The name under which Hydra has a command's default settings alone, without its config groups.
BASE = "textclf_settings"


def default_settings(command: str) -> Config:
    """Return the defaults that the settings declare, nested as in a config."""
    config = to_config(command, defaults(command))
    for section in NAMES.keys() & config.keys():
        config[section][TARGET] = None
    return config


def find_config_file(name: str, folders: list[Path]) -> Path:
    """Return the file that --config-name names, in one of `folders` or in the current folder."""
    places = [*folders, Path.cwd()]
    for folder in places:
        for file in folder / f"{name}.yaml", folder / f"{name}.yml", folder / name:
            if file.is_file():
                return file.resolve()
    raise InputError(
        f"There is no config file {name.removesuffix('.yaml')}.yaml in "
        f"{' or '.join(map(str, dict.fromkeys(places)))}. Name its folder with --config-dir."
    )


def main_config(command: str, file: Path | None) -> Config:
    """Return Hydra's primary config: the command's defaults, with a user's `file` laid over them.

    The file needs only the settings that it changes. It may write a key with dots, as in
    `data.train: a.csv`, and choose from a group, as in `model: auto`, or in a `defaults` list. A
    choice on the command line replaces the file's.
    """
    own: Any = {} if file is None else OmegaConf.to_container(OmegaConf.load(file))
    if not isinstance(own, dict):
        raise InputError(f"{file} must hold settings, such as a line with 'model: auto'.")
    unchosen = dict.fromkeys(groups_of(command))
    chosen: list[Any] = []
    overrides = []
    entries = own.pop("defaults", None) or []
    for group in unchosen:
        if isinstance(value := own.get(group), str) and "/" not in value:
            entries.append({group: own.pop(group)})
        elif group == "encoder" and isinstance(value, str):
            own[group] = {"model": value}
        elif group in NAMES and isinstance(value, dict) and value.get("name") == "custom":
            # This choice removes our defaults, which would be passed to the user's own class.
            entries.append({group: "custom"})
    for entry in entries:
        key = next(iter(entry)) if isinstance(entry, dict) else entry
        if (group := key.removeprefix("override ").lstrip("/")) in unchosen:
            del unchosen[group]
            chosen.append({group: entry[key]})
        elif key.startswith("override "):
            overrides.append(entry)
        elif key not in ("_self_", *COMMANDS):
            chosen.append(entry)
    settings: Config = {}
    for key, value in own.items():
        section, dot, name = str(key).partition(".")
        if dot or isinstance(value, dict):
            settings[section] = (settings.get(section) or {}) | ({name: value} if dot else value)
        else:
            settings[key] = value
    groups = ({group: None} for group in unchosen)
    return {"defaults": [BASE, *chosen, "_self_", *groups, *overrides], **settings}


def restore_texts(values: Config, hydra: Any) -> None:
    """Undo YAML's conversion of types for the settings in `values` that take text.

    YAML reads `positive: no` as False and `positive: 010` as 8, but each of those names a label.
    `hydra` is Hydra's own section of the config, which says which files it was composed from.
    """
    for group, written, parsed in _own_files(hydra):
        for key in TEXT_KEYS:
            section, _, name = key.rpartition(".")
            target = values.get(section) if section else values
            if not isinstance(target, dict) or name not in target:
                continue
            paths = [key.split("."), [key]]
            if section == group:
                paths.append([name])  # In a group's own file, keys need no section name.
            for path in paths:
                value = _value_at(parsed, path)
                text = _value_at(written, path)
                if text is not None and repr(value) == repr(target[name]):
                    target[name] = _as_written(value, text)


def _own_files(hydra: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield (group, written, parsed) for each of this config's YAML files outside our conf/.

    `written` is the file's content with every value left as a string. `parsed` is the same content
    with YAML's types, such as bool and int. The group of the main config file is "".
    """
    sources = [
        Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"
    ]
    choices = hydra.runtime.choices.items()
    names = [(group, f"{group}/{name.removesuffix('.yaml')}") for group, name in choices if name]
    if hydra.job.config_name.startswith(OVERLAID):
        names.append(("", hydra.job.config_name.removeprefix(OVERLAID)))
    for folder in (source for source in sources if source != CONF):
        for group, name in names:
            for file in filter(Path.is_file, (folder / f"{name}.yaml", folder / f"{name}.yml")):
                written = yaml.load(file.read_text("utf-8"), yaml.BaseLoader)
                yield group, written, OmegaConf.to_container(OmegaConf.load(file))


def _value_at(config: Any, path: list[str]) -> Any:
    for name in path:
        config = config.get(name) if isinstance(config, dict) else None
    return config


def _as_written(value: Any, text: Any) -> Any:
    """Replace the bools and numbers in a parsed YAML value with their spellings from `text`."""
    if isinstance(value, dict) and len(value) == len(text):
        return dict(zip(text, map(_as_written, value.values(), text.values()), strict=True))
    if isinstance(value, list):
        return list(map(_as_written, value, text))
    return text if isinstance(value, bool | int | float) else value
