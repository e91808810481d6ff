"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import json
import re
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "textclf_torch"
MODULES = sorted(PACKAGE.rglob("*.py"))
NODES = [node for file in MODULES for node in ast.walk(ast.parse(file.read_text("utf-8")))]
MANUAL = "\n".join(
    page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
)


def test_no_public_class_name_is_defined_twice():
    names = Counter(node.name for node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_no_folder_holds_more_than_twenty_modules():
    folders = Counter(file.parent for file in [*MODULES, *ROOT.glob("tests/*/*.py")])
    assert [folder for folder, count in folders.items() if count > 20] == []


def test_the_tests_mirror_the_package():
    folders = {file.parent.name.lstrip("_") for file in PACKAGE.glob("*/__init__.py")}
    tested = {file.parent.name for file in ROOT.glob("tests/*/test_*.py")}
    assert tested == folders | {"devices", "release"}


def test_every_imported_package_is_declared():
    def normal(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for_users = (one for name in extras.keys() - {"test", "bench"} for one in extras[name])
    declared = set(map(normal, [*project["dependencies"], *for_users]))
    imported = {node.module for node in NODES if isinstance(node, ast.ImportFrom)}
    imported |= {one.name for node in NODES if isinstance(node, ast.Import) for one in node.names}
    imported |= {
        node.args[0].value
        for node in NODES
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "require"
    }
    outside = {name.partition(".")[0] for name in imported} - set(sys.stdlib_module_names)
    providers = packages_distributions()
    for name in outside - {"textclf_torch"}:
        assert declared & set(map(normal, providers[name])), name


def test_the_manual_shows_every_pinned_name_and_every_top_level_module():
    pinned = json.loads(Path(__file__).with_name("interface.json").read_text("utf-8"))["python"]
    names = {re.split("[:.]", name)[-1] for name in pinned}
    names |= {file.stem for file in PACKAGE.glob("[a-z]*.py")}
    assert sorted(name for name in names if not re.search(rf"\b{name}\b", MANUAL)) == []


def test_the_files_that_the_manual_names_exist():
    folders = PACKAGE, ROOT, *PACKAGE.glob("*/")
    for name in re.findall(r"`(\w+(?:/\w+)+\.py)`", MANUAL):
        assert any((folder / name).exists() for folder in folders), name
