"""A page's `sh` and `python` blocks run in order, and print the lines of its `output` blocks.

Blocks that are marked `bash` or `py` need more than a clone, and are not run.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from textclf_torch import __main__ as textclf
from textclf_torch.data import SAMPLE_PATH

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(sh|python|output)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNABLE = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def run(line):
    """Our own commands run in this process, which spares each its start-up."""
    words = shlex.split(line, comments=True)
    if words[0] == "textclf" and "|" not in words:
        assert textclf.main(words[1:]) == 0, line
    else:
        if os.name == "nt":
            pytest.skip("this page's examples need bash")
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
        line = f'textclf() {{ python -m textclf_torch "$@"; }}; {line}'
        subprocess.run(["bash", "-o", "pipefail", "-c", line], env=environment, check=True)


def wording(text):
    """Drop the numbers and the spacing, which may differ a little between processors."""
    return "".join(re.sub(r"[-+]?\d[\d.,]*(e-\d+)?", "", text).split())


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_the_examples_run_and_print_what_the_page_shows(page, capfd):
    shutil.copytree(SAMPLE_PATH.parent, SAMPLE_PATH.parent.relative_to(ROOT))
    for name in "tickets.csv", "new.csv":
        shutil.copy(SAMPLE_PATH, name)
    names, printed = {}, ""
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "output":
            # The rest of a line, such as a verdict, may also differ between processors.
            openings = (wording(" ".join(line.split()[:2])) for line in code.splitlines())
            assert [opening for opening in openings if opening not in printed] == []
            continue
        if language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                run(line)
        printed = wording(capfd.readouterr().out.replace(os.sep, "/"))


@pytest.mark.slow
def test_the_notebook_runs():
    cells, names = json.loads((ROOT / "docs" / "tutorial.ipynb").read_bytes())["cells"], {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["comparison"].pairs[0].lead.ahead.endswith("auto")


def test_the_python_reference_is_what_the_docstrings_give():
    script = runpy.run_path(str(ROOT / "scripts" / "python_reference.py"))
    page = script["PAGE"].read_text("utf-8")
    assert page == script["reference"](), "Run python scripts/python_reference.py."


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text("utf-8"))
    assert {name_of(page) for page in PAGES} - set(linked) == {"README.md"}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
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
