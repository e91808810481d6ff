import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from tests.fixtures.processes import LOOPBACK, QUICK, metrics, run
from textclf_torch import load, runs, train
from textclf_torch._core.device import Ranks
from textclf_torch.errors import InputError
from textclf_torch.runs.training import process_group
from textclf_torch.training import device_choice

pytestmark = pytest.mark.slow

STREAM = "data.streaming=true"
EXACT = "optimizer.tolerance=1e-7"


def together(folder, arguments, n_ranks=2):
    """Give each rank a run folder of its own, to show that only the first is ever made."""
    ranks = [([*arguments, f"hydra.run.dir={folder}/rank{n}"], None) for n in range(n_ranks)]
    ended = run(folder, *ranks)
    assert [rank.status for rank in ended] == [0] * n_ranks, ended
    assert [path.name for path in folder.glob("rank?")] == ["rank0"]
    assert f"{folder}/rank0" in ended[0].output
    assert not any(rank.output for rank in ended[1:])
    return metrics(folder / "rank0")


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ([EXACT], 1e-5),
        ([EXACT, STREAM, "model=svm", "model.class_weight=balanced"], 1e-5),
        ([EXACT, "penalty=l1", "penalty.C=1"], 1e-5),
        (["optimizer=sgd", "penalty.C=1", "trainer.epochs=60", "report.tensorboard=true"], 2e-3),
        (["optimizer=adam", "penalty.C=1", "trainer.epochs=60", STREAM], 2e-3),
    ],
    ids=str,
)
def test_two_ranks_with_uneven_shards_reach_the_objective_of_one(
    shards, tmp_path, train_here, overrides, tolerance
):
    two = together(tmp_path, [*shards, *overrides])
    alone = train_here("alone", [*shards, *overrides])
    assert (two["fit"]["processes"], two["data"]["train_rows"]) == (2, 600)
    assert two["fit"]["objective"] == pytest.approx(alone["fit"]["objective"], rel=tolerance)
    assert two["test"]["accuracy"] == pytest.approx(alone["test"]["accuracy"], abs=0.011)


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_one_file_is_split_alike_by_one_rank_and_by_three(data, tmp_path, train_here, streaming):
    arguments = [f"data.train={data}/whole.csv", f"data.streaming={streaming}", EXACT, *QUICK]
    arguments += ["data.validation_size=0.1"]
    three, alone = together(tmp_path, arguments, 3), train_here("alone", arguments)
    parts = [f"{part}_rows" for part in ("train", "validation", "test")]
    assert [three["data"][part] for part in parts] == [alone["data"][part] for part in parts]
    assert sum(three["data"][part] for part in parts) == 600
    assert three["fit"]["objective"] == pytest.approx(alone["fit"]["objective"], rel=1e-5)
    assert three["validation"] == pytest.approx(alone["validation"])


@pytest.mark.parametrize(
    "overrides", [[STREAM, "optimizer=adam"], [STREAM, EXACT], [EXACT]], ids=str
)
def test_a_rank_with_no_rows_takes_part(data, tmp_path, train_here, write_csv, overrides):
    shutil.copy(data / "whole.csv", tmp_path / "a.csv")
    write_csv(tmp_path / "b.csv", [])
    arguments = [f"data.train={tmp_path}/?.csv", "data.test_size=0", "model=ovr", *QUICK]
    arguments += [*overrides, "trainer.epochs=60"]
    two, alone = together(tmp_path, arguments), train_here("alone", arguments)
    assert two["fit"]["objective"] == pytest.approx(alone["fit"]["objective"], rel=1e-5)


def test_a_shard_with_one_label_in_every_row_joins_a_multilabel_corpus(tmp_path, train_here):
    (tmp_path / "a.txt").write_text("__label__x red\n__label__y blue\n" * 20)
    (tmp_path / "b.txt").write_text("__label__x __label__z red hot\n__label__y sky\n" * 20)
    arguments = [f"data.train={tmp_path}/?.txt", "data.test_size=0", EXACT, *QUICK]
    two, alone = together(tmp_path, [*arguments, STREAM]), train_here("alone", arguments)
    assert two["data"]["multilabel"]
    assert two["fit"]["objective"] == pytest.approx(alone["fit"]["objective"], rel=1e-5)


def test_rank_0_reports_the_warnings_of_another(data, tmp_path, write_csv):
    shutil.copy(data / "whole.csv", tmp_path / "a.csv")
    write_csv(tmp_path / "b.csv", [("food1", "food"), ("", "food")])
    reported = together(tmp_path, [f"data.train={tmp_path}/?.csv", STREAM, *QUICK])
    assert any("b.csv" in warning and "1 row" in warning for warning in reported["warnings"])


def test_a_bad_shard_stops_both_ranks_and_leaves_no_folder(data, tmp_path):
    shutil.copy(data / "whole.csv", tmp_path / "a.csv")
    (tmp_path / "b.csv").write_text("body,label\nhello,food\n")
    job = [f"data.train={tmp_path}/?.csv", *QUICK, f"hydra.run.dir={tmp_path}/run"], None
    first, second = run(tmp_path, job, job)
    assert first.status == second.status == 1
    assert "Rank 0" in first.output and "trainer.timeout_seconds" in first.output
    assert "b.csv" in second.output and '"text"' in second.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "cause"),
    [("penalty.C=3", "different settings"), ("data.train={}/part-[01].csv", "same files")],
)
def test_ranks_that_disagree_are_refused(data, shards, tmp_path, override, cause):
    arguments = [*shards, f"hydra.run.dir={tmp_path}/run"]
    for ended in run(tmp_path, (arguments, None), ([*arguments, override.format(data)], None)):
        assert ended.status == 1
        assert cause in ended.output


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model=naive_bayes"], "model=naive_bayes"),
        (["model=nbsvm"], "model=nbsvm"),
        (["model=auto"], "model=auto"),
        (["model.resample=over"], "model.resample=over"),
        (["cv.folds=3"], "cv.folds"),
        (["features=tfidf"], "features.n_buckets="),
        (["features=hashed", "features.select=chi2", "features.select_k=5"], "features.n_buckets="),
        (["optimizer=sgd", "optimizer.lazy=true"], "optimizer.lazy"),
        (["trainer.device=cuda:1"], "trainer.device=cuda"),
        (["data.train=-"], "data.train"),
        (["-m", "seed=1,2"], "torchrun"),
    ],
    ids=str,
)
def test_what_ranks_cannot_share_is_refused_before_they_meet(
    monkeypatch, tmp_path, capsys, overrides, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert train.main(overrides) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("overrides", [[], [STREAM, "data.label_separator=|"]], ids=str)
def test_ranks_agree_on_the_spelling_of_each_label(
    data, tmp_path, train_here, write_csv, overrides
):
    rows = [
        tuple(line.split(",")) for line in (data / "whole.csv").read_text("utf-8").splitlines()[1:]
    ]
    # The second shard is larger, so rank 0 reads it and sees the other spellings first.
    write_csv(tmp_path / "a.csv", rows[::3])
    others = [row for number, row in enumerate(rows) if number % 3]
    write_csv(tmp_path / "b.csv", [(text, f"{label.upper()}.") for text, label in others])
    arguments = [f"data.train={tmp_path}/?.csv", "data.validation_size=0.1", EXACT, *QUICK]
    two = together(tmp_path, [*arguments, *overrides])
    alone = train_here("alone", [*arguments, *overrides])
    assert list(load(tmp_path / "rank0" / "model").classes_) == ["food", "sport", "travel"]
    assert two["fit"]["objective"] == pytest.approx(alone["fit"]["objective"], rel=1e-5)
    assert two["validation"] == pytest.approx(alone["validation"])
    assert two["test"]["macro_f1"] == pytest.approx(alone["test"]["macro_f1"])


class Gpus:
    """Make a rank's machine report some GPUs, and `auto` want one. Using them would fail."""

    def __init__(self, count, local_ranks):
        self.count, self.local_ranks = count, local_ranks

    def arm(self):
        os.environ["LOCAL_WORLD_SIZE"] = str(self.local_ranks)
        os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) % self.local_ranks)
        torch.cuda.is_available = lambda: self.count > 0
        torch.cuda.device_count = lambda: self.count
        device_choice._min_gpu_size = lambda *_: 0


@pytest.mark.parametrize(
    ("machines", "cause"),
    [([Gpus(1, 2)] * 2, "2 ranks on 1 GPU"), ([Gpus(0, 1), Gpus(1, 1)], "GPU")],
    ids=["too_few", "one_broken"],
)
def test_ranks_without_a_gpu_each_train_on_the_cpu(shards, tmp_path, machines, cause):
    arguments = [name for name in shards if name != "trainer.device=cpu"]
    ended = run(tmp_path, *(([*arguments, f"hydra.run.dir={tmp_path}/run"], m) for m in machines))
    assert [rank.status for rank in ended] == [0, 0], ended
    assert cause in ended[0].output and metrics(tmp_path / "run")["fit"]["device"] == "cpu"


def test_more_ranks_than_gpus_are_refused_if_cuda_was_named(shards, tmp_path):
    arguments = [name.replace("device=cpu", "device=cuda") for name in shards]
    job = [*arguments, f"hydra.run.dir={tmp_path}/run"], Gpus(1, 2)
    for ended in run(tmp_path, job, job):
        assert ended.status == 1
        assert "2 ranks on 1 GPU" in ended.output and "--nproc_per_node=1" in ended.output


@pytest.fixture
def one_rank(monkeypatch):
    """Make this process the only rank that torchrun started."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    torchrun = {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    place = {"MASTER_PORT": str(store.port), "WORLD_SIZE": "1", "RANK": "0"}
    for name, value in (LOOPBACK | torchrun | place).items():
        monkeypatch.setenv(name, value)
    yield store


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.windows_lacks("a PyTorch build with libuv")
def test_a_group_leaves_the_signals_and_threads_as_they_were(one_rank, monkeypatch, fails):
    monkeypatch.setattr(Ranks, "gather", lambda self, value: [value, 1])
    before = signal.getsignal(signal.SIGTERM), torch.get_num_threads()
    outcome = pytest.raises(InputError) if fails else nullcontext()
    with outcome, process_group.process_group("cpu", 60):
        assert torch.get_num_threads() == 1
        if fails:
            raise InputError("A bad row.")
    assert (signal.getsignal(signal.SIGTERM), torch.get_num_threads()) == before


@pytest.mark.windows_lacks("a PyTorch build with libuv")
def test_a_failed_command_ignores_sigterm_only_until_it_has_said_why(
    one_rank, tmp_path, monkeypatch
):
    (tmp_path / "a.csv").write_text("text,label\nhello,food\n")
    before, while_saying = signal.getsignal(signal.SIGTERM), []
    monkeypatch.setattr(
        "textclf_torch.cli.entry.say",
        lambda _: while_saying.append(signal.getsignal(signal.SIGTERM)),
    )
    assert train.main([f"data.train={tmp_path}/a.csv", f"hydra.run.dir={tmp_path}/run"]) == 1
    assert while_saying == [signal.SIG_IGN] and signal.getsignal(signal.SIGTERM) == before


@pytest.mark.windows_lacks("a PyTorch build with libuv")
def test_a_rank_trains_outside_the_main_thread(one_rank, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(runs.train, folder=tmp_path / "run", n_buckets=1024, device="cpu")
    assert job.result().metrics["fit"]["converged"]
