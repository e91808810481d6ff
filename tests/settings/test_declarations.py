"""A setting is declared once, and everything else about it follows from that declaration."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from textclf_torch import TextClassifier, TextVectorizer
from textclf_torch.cli.help import CONF, help_sections, options_of
from textclf_torch.data import ReadOptions
from textclf_torch.settings import instantiate
from textclf_torch.settings.fit import MODELS
from textclf_torch.settings.run_config import COMMANDS, defaults, keys, settings_by_name, to_config

ROOT = Path(__file__).resolve().parents[2]
NEXT_SETTING = "    l1_ratio: Fraction = setting("
NEW_SETTING = '''\
    shrink: Fraction = setting("penalty.shrink", 0.25, conflicts=["strength"])
    """A made-up setting, which goes with `C`."""
'''
SHOW_ESTIMATOR = """
import inspect, json
from textclf_torch import TextClassifier, load
print(json.dumps([TextClassifier().shrink, load("run").shrink, inspect.getdoc(TextClassifier)]))
"""


@pytest.mark.slow
def test_a_setting_that_is_added_in_one_place_reaches_the_command_help_and_estimator(tmp_path):
    for name in "textclf_torch", "conf":
        shutil.copytree(ROOT / name, tmp_path / name)
    file = tmp_path / "textclf_torch" / "settings" / "fit.py"
    file.write_text(file.read_text("utf-8").replace(NEXT_SETTING, NEW_SETTING + NEXT_SETTING))

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def train(*arguments):
        return python("-m", "textclf_torch.train", *arguments)

    helped = train("--help").stdout
    assert re.search(
        r"penalty\.shrink=0\.25 +A made-up setting, which goes with penalty\.C", helped
    )
    assert "penalty.shrink=2" in train("penalty.shrink=2").stderr
    conflict = train("penalty.shrink=0.5", "penalty.strength=0.1").stderr
    assert "penalty.shrink=0.5" in conflict and "penalty.strength=0.1" in conflict
    assert train("penalty.shrink=0.5", "hydra.run.dir=run").returncode == 0
    assert yaml.safe_load(Path("run/config.yaml").read_text("utf-8"))["penalty"]["shrink"] == 0.5
    default, trained, docstring = json.loads(python("-c", SHOW_ESTIMATOR).stdout)
    assert (default, trained) == (0.25, 0.5)
    assert "shrink : float, default=0.25\n    A made-up setting" in docstring


def test_every_argument_in_python_is_a_setting_of_train():
    arguments = {*TextClassifier().get_params(), *TextVectorizer().get_params()}
    python_only = {"verbose", "features", "trained_decimals"}
    assert (arguments | set(vars(ReadOptions()))) - set(keys("train")) == python_only


@pytest.mark.parametrize("command", COMMANDS)
def test_rules_and_help_name_real_settings(command):
    known = keys(command) | keys("train")
    for setting in settings_by_name(command).values():
        named = {
            *re.findall(r"`(\w+)", setting.help),
            *setting.conflicts,
            *filter(None, [setting.needs]),
        }
        assert named <= set(known), setting.name
        assert set(setting.unused_by) <= set(COMMANDS) and setting.help.endswith("."), setting.name


def test_conf_has_an_option_for_each_choice():
    declared = settings_by_name("train")
    choices = {group: declared[group].choices for group in ("data", "penalty")} | {"model": MODELS}
    choices |= {group: [*names, "custom"] for group, names in instantiate.NAMES.items()}
    for group, names in choices.items():
        assert options_of(group) == sorted(names)


def test_conf_restates_no_default():
    config = to_config("train", defaults("train"))
    assert not list(CONF.glob("*.yaml"))
    for file in CONF.glob("*/*.yaml"):
        values = yaml.safe_load(file.read_text("utf-8")) or {}
        sections = values if file.parent.name == "experiment" else {file.parent.name: values}
        for section in sections.keys() - {"defaults"}:
            for key in (sections[section].keys() & config[section].keys()) - {"name"}:
                assert sections[section][key] != config[section][key], (file, key)


def test_the_manual_has_the_tables_that_the_declarations_give():
    script = runpy.run_path(str(ROOT / "scripts" / "settings_tables.py"))
    page = script["PAGE"].read_text("utf-8")
    # On Windows, the tables would quote values for another shell.
    written, expected = (text.replace('"', "'") for text in (page, script["with_tables"](page)))
    assert written == expected, "Run python scripts/settings_tables.py."
    listed = set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE))
    manual = "".join(file.read_text("utf-8") for file in (ROOT / "docs").rglob("*.md"))
    for command in COMMANDS:
        keys = {setting.key for part in help_sections(command).values() for setting in part}
        assert command != "train" or keys <= listed
        assert [key for key in keys if not re.search(rf"[` ']{key}[`=]", manual)] == []
