import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

COMMANDS = """
import sys
from textclf_torch import audit, compare, evaluate, explain, predict, train
from textclf_torch.data import SAMPLE_PATH

assert train.main(["hydra.run.dir=run"]) == 0
assert train.main(["-m", "penalty.C=1,10", "hydra.sweep.dir=sweep"]) == 0
assert predict.main(["model=run", f"input={SAMPLE_PATH}", "output=labels.csv"]) == 0
assert evaluate.main(["model=run", f"data.test={SAMPLE_PATH}", "hydra.run.dir=again"]) == 0
assert compare.main(["runs=[run,sweep]", "hydra.run.dir=compared"]) == 0
assert audit.main([f"input={SAMPLE_PATH}", "hydra.run.dir=audited"]) == 0
assert explain.main(["model=run", "text=Where is my parcel?"]) == 0
for name, module in list(sys.modules.items()):
    assert not name.startswith("textclf_torch") or module.__file__.startswith(sys.argv[1]), name
"""


def files(folder):
    found = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found if path.is_file()}


def test_the_wheel_is_whole_and_its_commands_run_from_an_empty_folder(tmp_path):
    source, site, empty = tmp_path / "source", tmp_path / "site", tmp_path / "empty"
    for name in "textclf_torch", "conf":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    # By way of the source archive, so that what it lacks shows too.
    subprocess.run([sys.executable, "-m", "build", source], check=True)
    (wheel,) = source.glob("dist/*.whl")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel]
    subprocess.run(install, check=True)
    configs = {"conf" / path for path in files(ROOT / "conf")}
    assert files(site / "textclf_torch") == files(ROOT / "textclf_torch") | configs

    empty.mkdir()
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", COMMANDS, site], cwd=empty, env=environment, check=True)
    assert len(list(empty.rglob("report.html"))) == 7
