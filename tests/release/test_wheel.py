import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from textclf_torch._core.imports import EXTRAS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]

COMMANDS = """
import signal
import sys
import threading
import urllib.request

from textclf_torch import audit, compare, evaluate, explain, export, predict, runs, train
from textclf_torch.data import SAMPLE_PATH

assert train.main(["hydra.run.dir=run"]) == 0
assert train.main(["-m", "penalty.C=1,10", "hydra.sweep.dir=sweep"]) == 0
assert predict.main(["model=run", f"input={SAMPLE_PATH}", "output=labels.csv"]) == 0
assert evaluate.main(["model=run", f"data.test={SAMPLE_PATH}", "hydra.run.dir=again"]) == 0
assert compare.main(["runs=[run,sweep]", "hydra.run.dir=compared"]) == 0
assert audit.main([f"data.train={SAMPLE_PATH}", f"input={SAMPLE_PATH}", "hydra.run.dir=a"]) == 0
assert explain.main(["model=run", "text=Where is my parcel?"]) == 0
assert export.main(["model=run", "output=exported"]) == 0

def visit(url):
    try:
        pages.append(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read())
    finally:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

pages = []
runs.serve("run", port=0, on_ready=lambda url: threading.Thread(target=visit, args=[url]).start())
assert b"<textarea" in pages[0]
for name, module in list(sys.modules.items()):
    assert not name.startswith("textclf_torch") or module.__file__.startswith(sys.argv[1]), name
"""


def files(folder):
    found = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found if path.is_file()}


def test_the_lines_that_install_an_extra_are_those_of_the_project():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
        "optional-dependencies"
    ]
    assert {name: listed[name] for name in listed.keys() - {"bench", "test"}} == EXTRAS


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    for name in "textclf_torch", "conf":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, source)
    return source


def install(requirement, site):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement]
    subprocess.run(pip, check=True)
    configs = {"conf" / path for path in files(ROOT / "conf")}
    assert files(site / "textclf_torch") == files(ROOT / "textclf_torch") | configs
    return os.environ | {"PYTHONPATH": str(site)}


def train_and_predict(site, folder, environment):
    textclf = shutil.which("textclf", path=site / "bin")
    options = {"cwd": folder, "env": environment, "check": True, "text": True}
    subprocess.run([textclf, "train", "hydra.run.dir=first"], **options)
    predict = [textclf, "predict", "model=first", "input=-"]
    answer = subprocess.run(predict, input="Where is my parcel?\n", capture_output=True, **options)
    assert answer.stdout.splitlines()[1].startswith("delivery,")


def test_a_git_url_installs_the_textclf_command(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in ["init"], ["add", "."], ["commit", "--message", "All files"]:
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    train_and_predict(site, empty, install(f"git+{source.as_uri()}", site))


@pytest.mark.windows_lacks("POSIX signals")
def test_the_wheel_is_whole_and_its_commands_run_from_an_empty_folder(source, tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    # By way of the source archive, so that what it lacks shows too.
    subprocess.run([sys.executable, "-m", "build", source], check=True)
    (wheel,) = source.glob("dist/*.whl")
    environment = install(wheel, site)

    empty.mkdir()
    train_and_predict(site, empty, environment)
    subprocess.run([sys.executable, "-c", COMMANDS, site], cwd=empty, env=environment, check=True)
    assert len(list(empty.rglob("report.html"))) == 9
