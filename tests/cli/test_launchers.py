import csv
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.fixtures.processes import LOOPBACK, PATIENCE, metrics, run, weights
from textclf_torch import train

pytestmark = pytest.mark.slow


@pytest.mark.windows_lacks("POSIX signals")
def test_ctrl_c_under_torchrun_leaves_a_checkpoint_that_resumes_exactly(shards, tmp_path):
    arguments = [*shards, "optimizer=sgd", "trainer.epochs=80"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    command += ["--master_addr=127.0.0.1", f"--master_port={port}", "-m", "textclf_torch.train"]
    command += [*arguments, "trainer.checkpoint_seconds=0", f"hydra.run.dir={tmp_path}/run"]
    log = tmp_path / "torchrun.log"
    with log.open("w") as file:
        job = subprocess.Popen(command, env=os.environ | LOOPBACK, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + PATIENCE
        while not (tmp_path / "run" / "checkpoint.safetensors").exists():
            assert job.poll() is None and time.monotonic() < deadline, log.read_text("utf-8")
            time.sleep(0.01)
    finally:
        job.send_signal(signal.SIGINT)
        job.wait(PATIENCE)
    assert job.returncode != 0
    assert f"-m textclf_torch.train trainer.resume={tmp_path}/run" in log.read_text("utf-8")

    run(tmp_path, *[(["trainer.resume=run", "trainer.checkpoint_seconds=60"], None)] * 2)
    run(tmp_path, *[([*arguments, "hydra.run.dir=unbroken"], None)] * 2)
    np.testing.assert_array_equal(weights(tmp_path / "run"), weights(tmp_path / "unbroken"))


def test_submitits_local_executor_runs_a_sweep_and_ranks_its_jobs(shards, tmp_path, train_here):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    arguments, sweep = [*shards, "data.validation_size=0.2"], tmp_path / "sweep"
    launch = ["-m", "hydra/launcher=local", "penalty.C=1,-1", f"hydra.sweep.dir={sweep}"]
    assert train.main([*arguments, *launch]) == 1
    with (sweep / "summary.csv").open(encoding="utf-8-sig") as file:
        good, bad = csv.DictReader(file)
    assert (good["status"], bad["status"]) == ("ok", "failed")
    assert "penalty.C=-1" in bad["error"]
    assert len(list((sweep / ".submitit").rglob("*_result.pkl"))) == 2
    alone = train_here("alone", [*arguments, "penalty.C=1"])
    assert metrics(sweep / "0")["fit"]["objective"] == pytest.approx(alone["fit"]["objective"])


def test_the_slurm_config_composes(capsys):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    overrides = ["hydra/launcher=slurm", "hydra.launcher.partition=short"]
    assert train.main([*overrides, "--cfg", "hydra", "-p", "hydra.launcher"]) == 0
    shown = capsys.readouterr().out
    assert "SlurmLauncher" in shown
    assert "partition: short" in shown
