"""Which settings each command takes, and how they are laid out in its config."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

from textclf_torch.errors import InputError
from textclf_torch.settings import command_settings as own
from textclf_torch.settings import instantiate, saved_model
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.declaration import Setting, settings_of
from textclf_torch.settings.fit import TextSettings
from textclf_torch.settings.ngrams import NgramSettings
from textclf_torch.settings.reading import ReadOptions

# Settings by their Python names. A config holds the same values, nested by their keys.
Values = dict[str, Any]

_TRAINING = (
    *(DataSettings, ReadOptions, NgramSettings, TextSettings, own.RecoverySettings),
    *(own.FoldSettings, own.SweepSettings, own.ScoringSettings),
)
# If two of a command's records have a field of one name, the later one declares it.
COMMANDS: dict[str, tuple[type, ...]] = {
    "train": _TRAINING,
    "evaluate": (saved_model.SavedModelSettings, DataSettings, ReadOptions, own.ScoringSettings),
    "predict": (saved_model.SavedModelSettings, saved_model.PredictSettings, ReadOptions),
    "explain": (saved_model.ExplainSettings,),
    "compare": (own.CompareSettings, own.BootstrapSettings),
    "audit": (own.AuditSettings, *_TRAINING),
    "export": (saved_model.ExportSettings,),
    "serve": (saved_model.SavedModelSettings, saved_model.ServerSettings),
}


@cache
def settings_by_name(command: str) -> dict[str, Setting]:
    return {one.name: one for record in COMMANDS[command] for one in settings_of(record) if one.key}


def keys(command: str) -> dict[str, str]:
    """Return each setting's dotted key by its name."""
    return {name: str(one.key) for name, one in settings_by_name(command).items()}


def defaults(command: str) -> Values:
    return {
        name: plain(one.default if one.in_config is ... else one.in_config)
        for name, one in settings_by_name(command).items()
    }


def with_defaults(command: str, given: Values) -> Values:
    """Return every setting of a command: the given ones as plain values, and the defaults."""
    for name in sorted(given.keys() - keys(command).keys()):
        raise InputError(f"{command} has no setting {name}. Its --help lists them.")
    return defaults(command) | plain(given)


def to_config(command: str, values: Values) -> dict[str, Any]:
    """Nest the values by their keys."""
    config: dict[str, Any] = {}
    for name, key in keys(command).items():
        section, _, last = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[last] = values[name]
    return instantiate.to_sections(config)


def from_config(command: str, config: dict[str, Any]) -> Values:
    """Return a config's values by their Python names."""
    names = {key: name for name, key in keys(command).items()}
    sections = {key.partition(".")[0] for key in names if "." in key}

    def leaves() -> Iterator[tuple[str, Any]]:
        for name, value in instantiate.from_sections(config).items():
            if name not in sections:
                yield name, value
            elif isinstance(value, dict):
                yield from ((f"{name}.{key}", item) for key, item in value.items())
            else:
                raise InputError(
                    f"{name} holds several settings. Set one of them, as in {name}.KEY=VALUE."
                )

    found = dict(leaves())
    for key in sorted(found.keys() - names.keys()):
        raise InputError(f"There is no setting {key}. --help lists them all.")
    return {names[key]: value for key, value in found.items()}


def plain(value: Any, text: Any = str) -> Any:
    """Return a value as YAML would hold it, with `text` applied to each string and path."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: plain(item, text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, text) for item in value]
    return text(os.fspath(value)) if isinstance(value, str | os.PathLike) else value
