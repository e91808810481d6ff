"""A test that takes `device` runs on a simulated device, and again on CUDA where there is any.

The simulation changes its process for good. So each file's simulated cases run in one child
process, and each test here reports what became of its own case there.
"""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

import pytest
import torch

from tests.features.conftest import labelled, options  # noqa: F401
from textclf_torch._core.device import CPU, resolve_device

IN_CHILD = "TEXTCLF_TESTS_SIMULATE" in os.environ
ON_CUDA = pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

if IN_CHILD:
    from tests.devices.simulation import Card, Simulation, simulating


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=ON_CUDA)])
def device(request):
    """The device that the setting `device="cuda"` stands for."""
    if request.param != "simulated":
        yield resolve_device(request.param)
    elif IN_CHILD:
        with simulating():
            yield resolve_device("cuda")
    else:
        yield CPU


@pytest.fixture
def traffic(device):
    """The simulation's counts of waits and uploads, for a test on the simulated device alone."""
    return Simulation if IN_CHILD else None


@pytest.fixture
def card(device):
    """The simulation's memory and faults, for a test on the simulated device alone."""
    return Card if IN_CHILD else None


def is_simulated(item):
    return hasattr(item, "callspec") and item.callspec.params.get("device") == "simulated"


@cache
def outcomes(session, file):
    """Run a file's selected simulated cases. Return their records by name, and the output."""
    cases = [
        f"{file}::{item.name}" for item in session.items if item.path == file and is_simulated(item)
    ]
    # A worker's variables would make the child take itself for one.
    environment = {key: value for key, value in os.environ.items() if "PYTEST_" not in key}
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *cases]
        command += [f"--junitxml={report}", f"--basetemp={folder}/tests"]
        done = subprocess.run(
            command,
            env=environment | {"TEXTCLF_TESTS_SIMULATE": "1"},
            cwd=session.config.rootpath,
            capture_output=True,
            text=True,
        )
        records = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        return {record.get("name"): record for record in records}, done.stdout + done.stderr


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if IN_CHILD or not is_simulated(pyfuncitem):
        return None
    records, output = outcomes(pyfuncitem.session, pyfuncitem.path)
    if pyfuncitem.name not in records:
        pytest.fail(f"The child process did not finish this case:\n{output[-4000:]}", pytrace=False)
    for outcome in records[pyfuncitem.name]:
        if outcome.tag == "skipped":
            pytest.skip(outcome.get("message"))
        if outcome.tag in ("failure", "error"):
            pytest.fail(outcome.text, pytrace=False)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_simulated, items):
        item.add_marker("slow")  # It runs in a child process.
