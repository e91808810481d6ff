"""Which device a fit takes, and the paths that a GPU runs, on a simulated one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from textclf_torch._core.settings import Settings
from textclf_torch.training.device_choice import Work, choose_device

SMALL, MEDIUM = Work(10_000, 25_000, 250_000), Work(100_000, 500_000, 10_000_000)
LARGE = Work(1_000_000, 2_000_000, 60_000_000)


@pytest.mark.parametrize(
    ("options", "work", "expected"),
    [
        ({}, SMALL, "cpu"),
        ({}, MEDIUM, "cpu"),
        ({}, LARGE, "cuda"),
        ({}, MEDIUM._replace(whole=False), "cuda"),
        ({"penalty": "l1"}, MEDIUM, "cuda"),
        ({"optimizer": "adam"}, SMALL, "cpu"),
        ({"optimizer": "adam"}, SMALL._replace(features=1_000_000), "cuda"),
        ({"optimizer": "adam", "lazy": True}, LARGE, "cpu"),
        ({"model": "naive_bayes"}, LARGE, "cpu"),
        ({"device": "cuda"}, SMALL, "cuda"),
        ({"device": "cpu"}, LARGE, "cpu"),
    ],
    ids=str,
)
def test_auto_takes_a_gpu_only_for_work_that_repays_it(monkeypatch, options, work, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_device(Settings(**options), work, 4).type == expected


def test_fits_on_a_simulated_second_device():
    tests = Path(__file__).with_name("on_second_device.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", tests], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-6000:]
