"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import json
import re
import sys
import tomllib
from collections import Counter
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "textclf_torch"
MODULES = sorted(PACKAGE.rglob("*.py"))
NODES = [node for file in MODULES for node in ast.walk(ast.parse(file.read_text("utf-8")))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
MANUAL = "\n".join(
    page.read_text("utf-8")
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    if page.name != "CHANGELOG.md"
)


def test_no_public_class_name_is_defined_twice():
    names = Counter(node.name for node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_the_tests_mirror_the_package():
    folders = {file.parent.name.lstrip("_") for file in PACKAGE.glob("*/__init__.py")}
    tested = {file.parent.name for file in ROOT.glob("tests/*/test_*.py")}
    assert tested == folders | {"devices", "release"}


def normal(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def installed_by(*extras):
    """Return the packages that the project asks for with these extras, and theirs in turn."""
    found = set(map(normal, PROJECT["dependencies"]))
    for requirement in (listed for name in extras for listed in EXTRAS[name]):
        nested = re.fullmatch(r"textclf_torch\[(.+)\]", requirement)
        found |= installed_by(*nested[1].split(",")) if nested else {normal(requirement)}
    return found


def imported_by(nodes):
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {
        node.args[0].value
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "require"
    }
    return {name.partition(".")[0] for name in names} - {*sys.stdlib_module_names, "textclf_torch"}


def test_every_imported_package_is_declared():
    declared, providers = installed_by(*EXTRAS.keys() - {"test", "bench"}), packages_distributions()
    for name in imported_by(NODES):
        assert declared & set(map(normal, providers[name])), name


def test_the_bench_extra_installs_all_that_the_benchmarks_use():
    scripts = sorted((ROOT / "scripts").rglob("*.py"))
    nodes = [node for file in scripts for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    own = {name for file in scripts for name in (file.stem, file.parent.name)}
    # FastAPI and scikit-learn bring the first two. The tests do not install fastText.
    declared = installed_by("bench") | {"pydantic", "threadpoolctl"}
    providers = packages_distributions() | {"fasttext": ["fasttext-numpy2"]}
    for name in imported_by(nodes) - own:
        assert declared & set(map(normal, providers.get(name, [name]))), name
    assert installed_by("encoders", "export", "serve") <= declared


def test_the_manual_shows_every_pinned_name_and_every_top_level_module():
    pinned = json.loads(Path(__file__).with_name("interface.json").read_text("utf-8"))["python"]
    names = {re.split("[:.]", name)[-1] for name in pinned}
    names |= {file.stem for file in PACKAGE.glob("[a-z]*.py")}
    assert sorted(name for name in names if not re.search(rf"\b{name}\b", MANUAL)) == []


def test_the_files_that_the_manual_names_exist():
    folders = PACKAGE, ROOT, *PACKAGE.glob("*/")
    for name in re.findall(r"`(\w+(?:/\w+)+\.py)`", MANUAL):
        assert any((folder / name).exists() for folder in folders), name


def test_no_modules_import_each_other_in_a_circle_even_for_type_checking():
    graph = grimp.build_graph("textclf_torch", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) >= len(MODULES)
