import re
import shutil
import signal

import numpy as np
import pytest

from tests.fixtures.processes import FullDisk, KillWhileWriting, Signal, metrics, run, weights
from textclf_torch import load, train
from textclf_torch.errors import InputError

pytestmark = pytest.mark.slow

EVERY_STEP = "trainer.checkpoint_seconds=0"
FILES = {"config.yaml", "metrics.json", "model", "predictions.csv", "report.html"}


@pytest.fixture(scope="module")
def streamed(shards):
    return [*shards, "data.streaming=true"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folders = {}

    def folder_of(arguments, n_ranks):
        if (key := (*arguments, n_ranks)) not in folders:
            folders[key] = tmp_path_factory.mktemp("unbroken")
            run(folders[key], *[([*arguments, "hydra.run.dir=run"], None)] * n_ranks)
        return folders[key] / "run"

    return folder_of


@pytest.fixture
def resumes_exactly(tmp_path, unbroken):
    def check(arguments, n_ranks=1):
        ended = run(tmp_path, *[(["trainer.resume=run"], None)] * n_ranks)
        assert [rank.status for rank in ended] == [0] * n_ranks, ended
        folder, reference = tmp_path / "run", unbroken(arguments, n_ranks)
        np.testing.assert_array_equal(weights(folder), weights(reference))
        assert metrics(folder)["fit"] == metrics(reference)["fit"]
        assert {path.name for path in folder.iterdir()} == FILES

    return check


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["data.streaming=true", "optimizer=adam", "trainer.epochs=12", "trainer.patience=5"],
    ],
    ids=str,
)
@pytest.mark.windows_lacks("POSIX signals")
def test_a_killed_run_resumes_to_the_same_weights(shards, tmp_path, resumes_exactly, overrides):
    arguments = [*shards, *overrides]
    job = [*arguments, EVERY_STEP, "hydra.run.dir=run"], Signal(signal.SIGKILL)
    assert run(tmp_path, job)[0].status == -signal.SIGKILL
    resumes_exactly(arguments)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=str)
def test_an_interrupt_leaves_a_checkpoint_and_says_how_to_resume(
    streamed, tmp_path, resumes_exactly, number
):
    (ended,) = run(tmp_path, ([*streamed, "hydra.run.dir=run"], Signal(number)))
    assert ended.status == 130
    assert "python -m textclf_torch.train trainer.resume=run" in ended.output
    assert "Traceback" not in ended.output
    resumes_exactly(streamed)


@pytest.mark.parametrize(
    "fault", [KillWhileWriting("checkpoint", 3), KillWhileWriting("model")], ids=str
)
@pytest.mark.windows_lacks("POSIX signals")
def test_a_kill_while_writing_leaves_no_model_and_a_sound_checkpoint(
    streamed, tmp_path, resumes_exactly, fault
):
    (ended,) = run(tmp_path, ([*streamed, EVERY_STEP, "hydra.run.dir=run"], fault))
    assert ended.status == -signal.SIGKILL
    with pytest.raises(InputError, match=re.escape(str(tmp_path / "run"))):
        load(tmp_path / "run")
    resumes_exactly(streamed)


def test_a_full_disk_spares_the_last_checkpoint(streamed, tmp_path, resumes_exactly):
    (ended,) = run(tmp_path, ([*streamed, EVERY_STEP, "hydra.run.dir=run"], FullDisk(step=4)))
    assert ended.status == 1
    assert "Could not write" in ended.output
    assert "trainer.resume=run" in ended.output
    resumes_exactly(streamed)


@pytest.mark.parametrize(
    ("fault", "cause"), [(FullDisk(), "data.scratch="), (FullDisk(step=4), "Could not write")]
)
def test_a_full_disk_with_nothing_to_keep_leaves_no_folder(streamed, tmp_path, fault, cause):
    (ended,) = run(tmp_path, ([*streamed, "hydra.run.dir=run"], fault))
    assert ended.status == 1
    assert cause in ended.output
    assert "Traceback" not in ended.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.windows_lacks("POSIX signals")
def test_a_killed_rank_stops_the_other_and_both_resume(streamed, tmp_path, resumes_exactly, victim):
    arguments = [*streamed, EVERY_STEP, "hydra.run.dir=run"]
    faults = [Signal(signal.SIGKILL) if rank == victim else None for rank in (0, 1)]
    survivor = run(tmp_path, *[(arguments, fault) for fault in faults])[1 - victim]
    assert survivor.status == 1
    assert f"Rank {1 - victim}" in survivor.output
    assert "Traceback" not in survivor.output
    resumes_exactly(streamed, 2)


@pytest.mark.windows_lacks("POSIX signals")
def test_a_frozen_rank_stops_the_other_at_the_timeout(streamed, tmp_path):
    arguments = [*streamed, "trainer.timeout_seconds=3", "hydra.run.dir=run"]
    survivor, _ = run(tmp_path, (arguments, None), (arguments, Signal(signal.SIGSTOP)))
    assert survivor.status == 1
    assert "trainer.timeout_seconds=3" in survivor.output


def test_resuming_is_refused_with_anything_changed(data, streamed, tmp_path, capsys):
    run(tmp_path, ([*streamed, "hydra.run.dir=run"], Signal(signal.SIGINT)))
    folder = tmp_path / "run"
    resume, checkpoint = f"trainer.resume={folder}", folder / "checkpoint.safetensors"
    saved = checkpoint.read_bytes()
    for override in "penalty.C=3", f"data.train={data}/test.csv":
        assert train.main([resume, override]) == 1
        assert "other data, settings" in capsys.readouterr().err
    for ended in run(tmp_path, *[([resume], None)] * 2):
        assert "number of processes" in ended.output
    assert checkpoint.read_bytes() == saved
    checkpoint.write_bytes(saved[:-100])
    assert train.main([resume]) == 1
    assert "not a readable checkpoint" in capsys.readouterr().err


def test_ranks_refuse_checkpoints_from_different_steps(streamed, tmp_path):
    for name, step in ("early", 2), ("late", 4):
        arguments = [*streamed, f"hydra.run.dir={name}"]
        ended = run(tmp_path, (arguments, None), (arguments, Signal(signal.SIGINT, step)))
        assert [rank.status for rank in ended] == [130, 130]
    ranks = (["trainer.resume=late"], None), (["trainer.resume=early"], None)
    assert all("different steps" in ended.output for ended in run(tmp_path, *ranks))


@pytest.mark.parametrize("fault", [KillWhileWriting("model"), FullDisk()], ids=str)
@pytest.mark.windows_lacks("POSIX signals")
def test_a_failed_save_spares_the_model_that_it_would_replace(shards, tmp_path, unbroken, fault):
    run(tmp_path, ([*shards, "hydra.run.dir=run"], Signal(signal.SIGINT)))
    earlier = unbroken([*shards, "penalty.C=0.1"], 1)
    shutil.copytree(earlier / "model", tmp_path / "run" / "model")
    (ended,) = run(tmp_path, (["trainer.resume=run"], fault))
    assert ended.status == -signal.SIGKILL or "Could not write" in ended.output
    np.testing.assert_array_equal(weights(tmp_path / "run"), weights(earlier))


@pytest.mark.windows_lacks("POSIX signals")
def test_a_resumed_run_keeps_its_threshold_on_the_same_label(noisy, write_csv, tmp_path):
    rows = write_csv(tmp_path / "rows.csv", zip(*noisy(300, labels=("Yes", "no")), strict=True))
    arguments = [f"data.train={rows}", "decision.threshold=0.2", EVERY_STEP, "hydra.run.dir=run"]
    assert run(tmp_path, (arguments, Signal(signal.SIGKILL)))[0].status == -signal.SIGKILL
    assert train.main([f"trainer.resume={tmp_path / 'run'}"]) == 0
    assert load(tmp_path / "run").model_.positive == "Yes"
    assert metrics(tmp_path / "run")["thresholds"] == {"Yes": 0.2}
