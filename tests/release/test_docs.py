"""A page's `sh` and `python` blocks run in order. Those marked `bash` need more than a clone."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from textclf_torch.data import SAMPLE_PATH

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNABLE = [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))]


def run(line):
    """Our own commands run in this process, which spares each its start-up."""
    words = shlex.split(line, comments=True)
    if words[:2] == ["python", "-m"] and "|" not in words:
        assert import_module(words[2]).main(words[3:]) == 0, line
    else:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
        subprocess.run(["bash", "-o", "pipefail", "-c", line], env=environment, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLE_PATH.parent, SAMPLE_PATH.parent.relative_to(ROOT))
    for name in "tickets.csv", "new.csv":
        shutil.copy(SAMPLE_PATH, name)
    names = {}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                run(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text("utf-8"), re.MULTILINE)
            slugs = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert anchor in slugs, f"{target}#{anchor}"
