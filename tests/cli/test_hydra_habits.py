"""What people who know Hydra expect: callbacks, their own YAML, sweepers, and one command."""

import json
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import pytest
from hydra.experimental.callback import Callback

from textclf_torch import __main__ as textclf
from textclf_torch import runs
from textclf_torch._core import formatting
from textclf_torch.cli.entry import without_single_quotes
from textclf_torch.settings.run_config import COMMANDS

QUICK = "report.tensorboard=false", "bootstrap.resamples=50"


class Recorder(Callback):
    events: ClassVar[list] = []

    def on_run_start(self, config, **_):
        self.events.append(("start", config.penalty.C))

    def on_job_end(self, config, job_return, **_):
        finished = Path(config.hydra.runtime.output_dir, "metrics.json").exists()
        self.events.append(("end", job_return.return_value if finished else "failed"))


@pytest.fixture
def recording(monkeypatch):
    monkeypatch.setattr(Recorder, "events", [])
    monkeypatch.setitem(sys.modules, "recording", sys.modules[__name__])
    return "+hydra.callbacks.mine._target_=recording.Recorder"


def test_a_callback_sees_a_single_run_and_its_score(run, recording):
    done = run("train", *QUICK, "penalty.C=3", recording, folder="out")
    assert Recorder.events == [("start", 3), ("end", done.metrics["test"]["accuracy"])]
    assert "nowhere" in run("train", "data.train=nowhere.csv", recording, folder="b", status=1).err
    assert Recorder.events[-1] == ("end", "failed") and not Path("b").exists()


def test_a_job_returns_the_score_that_ranks_it_and_the_winner_is_refitted(run, recording):
    done = run("train", "-m", *QUICK, "penalty.C=0.01,10", recording, folder="sweep")
    jobs = [json.loads(done.read(f"{job}/metrics.json")) for job in "01"]
    assert Recorder.events == [("end", job["validation"]["accuracy"]) for job in jobs]
    alone = run("train", *QUICK, "penalty.C=10", folder="alone")
    assert done.read("best/predictions.csv") == alone.read("predictions.csv")
    assert str(done.folder / "best") in done.out and "best" in done.read("report.html")
    assert len(runs.compare("sweep", resamples=50).systems) == 2


def test_a_validation_file_joins_the_refit_unless_that_is_turned_off(files, sample, write_csv):
    write_csv("a.csv", sample[:150]), write_csv("b.csv", sample[150:220])
    sources = {"train": "a.csv", "validation": "b.csv", "test": files / "test.csv", "resamples": 50}
    best = runs.sweep({"C": [1, 10]}, "sweep", tensorboard=False, **sources).best_folder
    assert json.loads((best / "metrics.json").read_text("utf-8"))["data"]["train_rows"] == 220
    unfitted = runs.sweep({"C": [1, 10]}, "other", tensorboard=False, refit=False, **sources)
    assert unfitted.best_folder.name in "01"


@pytest.mark.parametrize(
    "flags",
    [
        ("--config-dir", "my", "--config-name", "tickets"),
        ("--config-path", "my", "--config-name", "tickets.yaml"),
        ("--config-name", "my/tickets"),
    ],
)
@pytest.mark.parametrize(
    "content",
    [
        "model: svm\npenalty:\n  C: 2\ndecision.positive: no",
        "model: {name: svm}\npenalty.C: 2\ndecision: {positive: no}",
        "defaults: [train, {override /model: svm}, _self_]\npenalty: {C: 2}\ndecision.positive: no",
    ],
)
def test_a_users_file_is_laid_over_the_defaults(run, monkeypatch, flags, content):
    Path("my").mkdir()
    Path("my/tickets.yaml").write_text(content)
    calls = []
    monkeypatch.setattr(runs, "train", lambda **settings: calls.append(settings), raising=False)
    run("train", *flags, "features.min_df=2")
    run("train", *flags, "model=ovr", "penalty.C=5")
    wanted = "model", "C", "positive", "min_df"
    assert [[call.get(name) for name in wanted] for call in calls] == [
        ["svm", 2, "no", 2],
        ["ovr", 5, "no", None],
    ]


def test_a_users_file_can_describe_a_sweep(run):
    hydra = "hydra: {mode: MULTIRUN, sweep: {dir: sweep}, sweeper: {params: {penalty.C: '1,10'}}}"
    Path("grid.yaml").write_text(hydra)
    assert "Best: job" in run("train", "--config-name", "grid", *QUICK).out
    assert "grid2.yaml" in run("train", "--config-name", "grid2", status=1).err


@pytest.mark.slow
def test_optuna_runs_all_its_trials_and_maximises(run):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    sweeper = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=1"
    space = "penalty.C=tag(log,interval(0.01,100))", "model=logistic,svm"
    done = run("train", "-m", *QUICK, *sweeper, *space, folder="sweep")
    scores = [float(row["score"]) for row in done.table("summary.csv")]
    assert len(scores) == 6
    assert f"best_value: {max(scores)}" in done.read("optimization_results.yaml")
    assert (done.folder / "best" / "model").is_dir()


def test_one_command_lists_the_others_and_runs_them(capsys):
    assert textclf.main([]) == 0
    listed = capsys.readouterr().out
    assert all(f"\n  {command} " in listed for command in COMMANDS)
    assert textclf.main(["trian"]) == 2 and "Did you mean train?" in capsys.readouterr().err
    assert textclf.main(["train", *QUICK, "hydra.run.dir=out"]) == 0
    assert Path("out/metrics.json").exists()


def test_single_quotes_work_as_cmd_passes_them_on():
    typed = "'runs=[a,b]' 'text=I was charged' label='a b' text=it's -m 'odd"
    expected = ["runs=[a,b]", "text=I was charged", "label='a b'", "text=it's", "-m", "'odd"]
    assert without_single_quotes(typed.split()) == expected


def test_a_hint_is_quoted_for_the_systems_shell(monkeypatch):
    arguments = r"trainer.resume=C:\runs\a", "text=a b"
    for name, quoted in [
        ("nt", r'trainer.resume=C:\runs\a "text=a b"'),
        ("posix", r"'trainer.resume=C:\runs\a' 'text=a b'"),
    ]:
        monkeypatch.setattr(formatting, "os", type("os", (), {"name": name}))
        assert formatting.shell_join(*arguments) == quoted


@pytest.mark.slow
def test_chinese_passes_through_pipes_whatever_the_code_page(trained, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    command = [sys.executable, "-m", "textclf_torch", "predict", f"model={trained.folder}"]
    options = {"input": "包裹\r\n".encode(), "capture_output": True}
    done = subprocess.run([*command, "input=-", "keep_columns=true"], **options)
    assert done.stdout.decode().split("\n")[1].startswith("包裹,")
    assert "包裹.csv" in subprocess.run([*command, "input=包裹.csv"], **options).stderr.decode()
