"""`RunConfig`: the settings of one command, as typed records, and their form in a config file.

A command's function receives keyword arguments, and turns them into a `RunConfig` at once. All the
code that it calls reads settings from that config, as in `config.data.streaming`.

Each setting has a Python name, such as `min_df`, and a key in Hydra's config, such as
`features.min_df`. The functions at the end of this module convert between the two layouts.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Self

from textclf_torch.errors import InputError
from textclf_torch.settings import instantiate
from textclf_torch.settings.checks import ngram_settings
from textclf_torch.settings.command_settings import (
    AuditSettings,
    BootstrapSettings,
    CompareSettings,
    FoldSettings,
    RecoverySettings,
    ScoringSettings,
    SweepSettings,
    UpdateSettings,
)
from textclf_torch.settings.data import DataSettings, ReadOptions
from textclf_torch.settings.declaration import Setting, is_in_memory, pick, settings_of
from textclf_torch.settings.fit import TextSettings, kind_of
from textclf_torch.settings.ngrams import NgramSettings
from textclf_torch.settings.saved_model import (
    ExplainSettings,
    ExportSettings,
    ModelFolder,
    ModelOverrides,
    PredictSettings,
    SavedModelSettings,
    ServerSettings,
    SharesSettings,
)

_TRAINING: dict[str, type] = {
    "data": DataSettings,
    "reading": ReadOptions,
    "features": NgramSettings,
    "fit": TextSettings,
    "recovery": RecoverySettings,
    "cv": FoldSettings,
    "sweep": SweepSettings,
    "scoring": ScoringSettings,
}
# For each command, the sections of `RunConfig` that it uses, and the class that declares the
# settings of each. A base class, such as `ModelFolder`, gives a command only part of a section. If
# two classes declare a setting of the same name, both get its value. The later one gives its help.
COMMANDS: dict[str, dict[str, type]] = {
    "train": _TRAINING,
    "evaluate": {
        "saved": SavedModelSettings,
        "data": DataSettings,
        "reading": ReadOptions,
        "scoring": ScoringSettings,
    },
    "predict": {"saved": SavedModelSettings, "predict": PredictSettings, "reading": ReadOptions},
    "explain": {"saved": ModelFolder, "explain": ExplainSettings},
    "compare": {"compare": CompareSettings, "scoring": BootstrapSettings},
    "audit": {"audit": AuditSettings, **_TRAINING},
    "update": {"update": UpdateSettings, **_TRAINING},
    "shares": {"saved": SavedModelSettings, "shares": SharesSettings, "reading": ReadOptions},
    "export": {"saved": ModelOverrides, "export": ExportSettings},
    "serve": {"saved": SavedModelSettings, "server": ServerSettings},
}


@dataclass(frozen=True)
class RunConfig:
    """A command's settings, by section. A section that the command does not use has its defaults.

    `given` has the names of the settings that the user gave, even if they equal the defaults.
    `distributed` says whether this process is one of several that torchrun started. `notes` are
    messages for the user about settings that were chosen automatically, such as `validation_size`.
    """

    command: str
    given: frozenset[str] = frozenset()
    distributed: bool = False
    notes: tuple[str, ...] = ()
    data: DataSettings = field(default_factory=DataSettings)
    reading: ReadOptions = field(default_factory=ReadOptions)
    fit: TextSettings = field(default_factory=TextSettings)
    recovery: RecoverySettings = field(default_factory=RecoverySettings)
    cv: FoldSettings = field(default_factory=FoldSettings)
    sweep: SweepSettings = field(default_factory=SweepSettings)
    scoring: ScoringSettings = field(default_factory=ScoringSettings)
    saved: SavedModelSettings = field(default_factory=SavedModelSettings)
    predict: PredictSettings = field(default_factory=PredictSettings)
    explain: ExplainSettings = field(default_factory=ExplainSettings)
    compare: CompareSettings = field(default_factory=CompareSettings)
    audit: AuditSettings = field(default_factory=AuditSettings)
    update: UpdateSettings = field(default_factory=UpdateSettings)
    shares: SharesSettings = field(default_factory=SharesSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
    server: ServerSettings = field(default_factory=ServerSettings)

    @classmethod
    def of(cls, command: str, given: Mapping[str, Any], *, distributed: bool = False) -> Self:
        """Make a config from settings by their Python names, and check each section."""
        refuse_unknown_settings(command, given)
        values = defaults(command) | plain(dict(given), _as_str_or_table)
        section_types: dict[str, Any] = {section.name: section.type for section in fields(cls)}
        sections = {
            section: pick(section_types[section], _declared_by(record, values))
            for section, record in COMMANDS[command].items()
            if section != "features"
        }
        config = cls(command, frozenset(given), distributed, **sections)
        if "features" in COMMANDS[command]:
            config.fit.features = _chosen_ngrams(config, _declared_by(NgramSettings, values))
        return config

    @property
    def streamed(self) -> bool:
        """Whether the training rows come as a stream, and not as one corpus in memory."""
        return self.data.streaming or self.distributed

    @property
    def columns(self) -> dict[str, list[str]]:
        """The text, label and group columns' names for the model to save: {"text": ["body"]}."""
        roles = {"text": list(self.reading.text_columns), "label": list(self.reading.label_columns)}
        if self.data.group:
            roles["group"] = [self.data.group]
        return roles

    def with_absolute_paths(self) -> Self:
        """Return a config that names the same input files from any working directory."""
        sources = {name: _absolute(path) for name, path in self.data.sources.items()}
        return replace(
            self,
            data=replace(self.data, **sources),
            saved=replace(self.saved, model=_absolute(self.saved.model)),
            audit=replace(self.audit, input=_absolute(self.audit.input)),
            shares=replace(
                self.shares,
                input=_absolute(self.shares.input),
                labelled=_absolute(self.shares.labelled),
            ),
            compare=replace(self.compare, runs=_absolute(self.compare.runs)),
        )

    def by_name(self) -> dict[str, Any]:
        """Return all of the command's settings by their Python names, to save or display them."""
        values = defaults(self.command)
        for section, record in COMMANDS[self.command].items():
            settings = self.fit.features if section == "features" else getattr(self, section)
            if settings is not None:
                values |= _declared_by(record, vars(settings))
        return plain(values)


def _declared_by(record: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `values` of the settings that `record` declares, except Python-only ones."""
    return {setting.name: values[setting.name] for setting in settings_of(record) if setting.key}


def _chosen_ngrams(config: RunConfig, values: Mapping[str, Any]) -> NgramSettings | None:
    """Return the n-gram settings to train with: the model's defaults, with the user's changes.

    The result is None if `model="auto"` is to choose them, because the user changed none.
    """
    usual = defaults(config.command)
    # Values are compared by repr, because max_df=1 means one text and max_df=1.0 means all texts.
    changed = {name: value for name, value in values.items() if repr(value) != repr(usual[name])}
    changed.pop("seed", None)
    if not changed and kind_of(config.fit).method == "search":
        return None
    return ngram_settings(config.fit, streamed=config.streamed, seed=config.fit.seed, **changed)


def _absolute(path: Any) -> Any:
    if isinstance(path, list):
        return list(map(_absolute, path))
    if path in (None, "-") or is_in_memory(path) or "://" in path:
        return path
    return os.path.abspath(os.path.expanduser(path))


def _as_str_or_table(text: str) -> str:
    """Convert a subclass of `str` to `str`, but keep a `TableInMemory`, which holds the rows."""
    return text if is_in_memory(text) else str(text)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("WORLD_SIZE", "1") != "1"


def refuse_unknown_settings(command: str, given: Mapping[str, Any]) -> None:
    if unknown := given.keys() - keys(command).keys():
        raise InputError(
            f"{command} has no setting {min(unknown)}. Run the command with --help to list them."
        )


@cache
def settings_by_name(command: str) -> dict[str, Setting]:
    """Return the declaration of each setting that a command takes."""
    records = COMMANDS[command].values()
    return {
        setting.name: setting
        for record in records
        for setting in settings_of(record)
        if setting.key
    }


def keys(command: str) -> dict[str, str]:
    """Map each setting's Python name to its config key: {"min_df": "features.min_df"}."""
    return {name: str(setting.key) for name, setting in settings_by_name(command).items()}


def defaults(command: str) -> dict[str, Any]:
    """Map each setting's Python name to its default."""
    return {
        name: plain(setting.default if setting.in_config is ... else setting.in_config)
        for name, setting in settings_by_name(command).items()
    }


def to_config(command: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Nest settings as Hydra does: {"min_df": 2} becomes {"features": {"min_df": 2}}."""
    config: dict[str, Any] = {}
    for name, key in keys(command).items():
        section, _, last = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[last] = values[name]
    return instantiate.to_sections(config)


def from_config(command: str, config: dict[str, Any]) -> dict[str, Any]:
    """Flatten Hydra's config: {"features": {"min_df": 2}} becomes {"min_df": 2}."""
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

    by_key = dict(leaves())
    if unknown := by_key.keys() - names.keys():
        raise InputError(f"There is no setting {min(unknown)}. --help lists them all.")
    return {names[key]: value for key, value in by_key.items()}


def plain(value: Any, text: Callable[[str], str] = str) -> Any:
    """Convert a value to the built-in types that YAML can hold.

    Arrays and tuples become lists, and paths become strings. `text` is applied to every string.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: plain(item, text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, text) for item in value]
    return text(os.fspath(value)) if isinstance(value, str | os.PathLike) else value
