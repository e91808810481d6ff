import os
import re
from pathlib import Path

import pytest

from textclf_torch import load
from textclf_torch.cli.composition import invocation_of
from textclf_torch.cli.help import CONF, groups_of
from textclf_torch.cli.messages import shown_key
from textclf_torch.settings.run_config import COMMANDS, defaults, from_config, settings_by_name

GROUPS = ["data", "features", "model", "penalty", "optimizer", "trainer", "experiment"]
OPTIONS = [f"{group}={file.stem}" for group in GROUPS for file in sorted(CONF.glob(f"{group}/*"))]
OPTIONS.remove("optimizer=custom")  # It needs a target.


def config_of(command, *overrides):
    return invocation_of(command, list(overrides)).config


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_with_no_overrides_has_the_declared_defaults(command):
    # By repr, since a limit of 1 text is not the same as a limit of 1.0 of the texts.
    composed = from_config(command, config_of(command))
    assert {name: repr(value) for name, value in composed.items()} == {
        name: repr(value) for name, value in defaults(command).items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_to_a_checked_config(config_of, option):
    config = config_of(option)
    group, name = option.split("=")
    chosen = {
        "data": config.data.data,
        "features": "hashed" if config.by_name()["n_buckets"] else config.by_name()["weighting"],
        "trainer": config.fit.device,
        "experiment": f"{config.data.data}_{'b' if config.fit.penalty == 'l1' else 'a'}",
    }.get(group, getattr(config.fit, group, None))
    assert name in (chosen, "default")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "model=ovr features=binary penalty=elastic_net",
        "model=svm features=hashed features.n_buckets=4096 model.class_weight=balanced",
        "model=nbsvm features.char_ngrams=[3,4] model.resample=over",
        "model=naive_bayes model.variant=complement",
        "optimizer=sgd penalty=weight_decay trainer.epochs=20 data.validation_size=0.1",
    ],
)
def test_combinations_train_and_beat_the_baseline(train, overrides):
    test = train(*overrides.split()).metrics["test"]
    assert test["accuracy"] > 2 * test["majority_baseline"]["accuracy"]


def test_an_experiment_yields_to_the_users_overrides(config_of):
    assert config_of("experiment=newsgroups_b", "penalty.strength=0.001").fit.C is None
    assert config_of("experiment=newsgroups_b", "model=naive_bayes").fit.C is None
    assert config_of("experiment=null").data.data == "files"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_setting_that_the_command_uses(run, command):
    listed = set(re.findall(r"^  ([\w.]+)=", run(command, "--help").out, re.MULTILINE))
    settings = settings_by_name(command).values()
    used = [setting.key for setting in settings if command not in setting.unused_by]
    groups = set(groups_of(command))
    assert listed - groups == {shown_key(key, command) for key in used} - groups
    assert listed >= set(groups_of(command))


def test_a_custom_optimizer_gets_only_the_arguments_that_were_given(config_of):
    custom = "optimizer=custom", "optimizer._target_=torch.optim.SGD"
    assert config_of(*custom).fit.optimizer == {"_target_": "torch.optim.SGD"}
    assert config_of(*custom, "optimizer.momentum=0.9").fit.optimizer["momentum"] == 0.9


def test_cfg_shows_the_config_and_runs_nothing(run):
    assert "C: 3" in run("train", "penalty.C=3", "--cfg", "job").out
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    "name", ["données (1), [old].csv", "a=b ${x}.csv", "it's 数据.CSV", "007", "a\\b#c*.csv"]
)
def test_paths_work_as_typed(config_of, name):
    if os.name == "nt" and "*" in name:
        pytest.skip("Windows allows no * in a file's name")
    Path(name).touch()
    assert config_of(f"data.train={name}").data.train == name


def test_odd_paths_through_a_whole_run(run, sample, write_csv, monkeypatch, tmp_path):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    source, folder = write_csv("données (1), ${x}.csv", sample), "~/résultats [2], vieux"
    run("train", f"data.train=~/{source}", f"hydra.run.dir={folder}", "report.tensorboard=false")
    run("predict", f"model={folder}", f"input={source}", "output=~/sortie (1).csv")
    assert len(Path("sortie (1).csv").read_text("utf-8").splitlines()) == 301
    assert "identical" in run("compare", f"runs=['{folder}','{folder}']").out
    assert not Path("~").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("data.label_separator=,", ","),
        ("data.delimiter=;", ";"),
        ("data.text=Message body (EN)", "Message body (EN)"),
        ("data.text=[título, body]", ["título", "body"]),
        ("data.label=2024", "2024"),
        ("data.columns=[label,text]", ["label", "text"]),
        ("data.encoding=1252", "1252"),
        ("decision.positive=007", "007"),
        ("decision.positive=true", "true"),
        ("decision.positive='a,b'", "a,b"),
        (r"features.token_pattern=\b\w{2,}\b", r"\b\w{2,}\b"),
        ("features.stop_words=[no,1.0,l'a]", ["no", "1.0", "l'a"]),
    ],
)
def test_values_arrive_as_typed(override, value):
    section, name = override.partition("=")[0].split(".")
    assert config_of("train", override)[section][name] == value


def test_class_weights_and_patterns_take_any_name(config_of):
    config = config_of(
        "model.class_weight={1:2, café crème:0.5}", r"features.patterns.url=https?://\S+"
    )
    assert config.fit.class_weight == {"1": 2, "café crème": 0.5}
    assert config.fit.features.patterns == {"url": r"https?://\S+"}


@pytest.mark.slow
@pytest.mark.parametrize("word", ["no", "on", "Yes", "010", "1.10"])
def test_a_label_in_a_yaml_file_means_what_it_does_on_the_command_line(train, write_csv, word):
    rows = [
        (f"{label} text {number}", label) for label in (word, "x", "off") for number in range(9)
    ]
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/mine.yaml").write_text(
        f"# @package _global_\ndecision: {{positive: {word}, threshold: 0.3}}\n"
        f"model: {{class_weight: {{{word}: 2}}}}\ndata: {{exclude_labels: [off], multilabel: no}}\n"
    )
    data = f"data.train={write_csv('rows.csv', rows)}"
    model = load(train(data, "experiment=mine", "--config-dir", "configs").folder / "model").model_
    assert (model.positive, set(model.labels.names)) == (word, {word, "x"})
