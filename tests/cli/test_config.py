import re
from dataclasses import fields
from pathlib import Path

import pytest

from textclf_torch import TextClassifier, TextVectorizer
from textclf_torch.cli.composition import invocation_of
from textclf_torch.cli.help import CONF, settings_of
from textclf_torch.data import ReadOptions
from textclf_torch.evaluation import Accumulator, compare
from textclf_torch.runs import IDLE_IN_AUDIT
from textclf_torch.runs.config import defaults, flatten
from textclf_torch.runs.config import keys as keys_of

COMMANDS = ["train", "predict", "evaluate", "compare", "explain", "audit", "export", "serve"]
GROUPS = ["data", "features", "model", "penalty", "optimizer", "trainer", "decision", "experiment"]
OPTIONS = [f"{group}={file.stem}" for group in GROUPS for file in sorted(CONF.glob(f"{group}/*"))]
OPTIONS.remove("optimizer=custom")  # It needs a target.


def config_of(command, *overrides):
    return invocation_of(command, list(overrides)).config


def leaves(config, prefix=""):
    for name, value in config.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        elif name != "name":
            yield prefix + name


@pytest.mark.parametrize("command", COMMANDS)
def test_conf_defaults_equal_pythons(command):
    in_conf = flatten(command, config_of(command))
    # By repr, since a limit of 1 text is not one of 1.0 of the texts.
    assert {name: repr(value) for name, value in in_conf.items()} == {
        name: repr(value) for name, value in defaults(command).items()
    }


def test_the_jobs_defaults_are_those_of_the_classes_and_functions():
    train, compared = defaults("train"), defaults("compare")
    for name, value in (TextClassifier().get_params() | TextVectorizer().get_params()).items():
        if name not in ("features", "verbose", "weighting"):
            assert train[name] == (list(value) if isinstance(value, tuple) else value), name
    for job, function in (train, Accumulator.__init__), (compared, compare):
        for name, default in function.__kwdefaults__.items():
            if name != "min_confidence":  # A run takes the model's own.
                assert job[{"seed": "bootstrap_seed"}.get(name, name)] == default, name


def test_every_python_argument_has_a_config_key():
    listed = {setting.key for setting in settings_of("train")}
    keys = {name for name, key in keys_of("train").items() if key.removesuffix(".name") in listed}
    arguments = {*TextClassifier().get_params(), *TextVectorizer().get_params()}
    assert (arguments | {field.name for field in fields(ReadOptions)}) - keys == {
        "verbose",
        "features",
    }


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_to_a_checked_plan(plan_of, option):
    plan = plan_of(option)
    group, name = option.split("=")
    chosen = {
        "data": plan.data.data,
        "features": "hashed" if plan.values["n_buckets"] else plan.values["weighting"],
        "trainer": plan.settings.device,
        "experiment": f"{plan.data.data}_{'b' if plan.settings.penalty == 'l1' else 'a'}",
    }.get(group, getattr(plan.settings, group, None))
    assert name in (chosen, "default")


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


def test_an_experiment_yields_to_the_users_overrides(plan_of):
    assert plan_of("experiment=newsgroups_b", "penalty.strength=0.001").settings.C is None
    assert plan_of("experiment=newsgroups_b", "model=naive_bayes").settings.C is None
    assert plan_of("experiment=null").data.data == "files"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_docs_name_every_setting(run, command):
    listed = set(re.findall(r"^  ([\w.]+)=", run(command, "--help").out, re.MULTILINE))
    keys = set(leaves(config_of(command)))
    refused = {"train", "validation", "test_size", "validation_size", "split_seed", "scratch"}
    hidden = {
        "evaluate": refused,
        "predict": {"label", "label_separator", "multilabel", "streaming"},
    }
    hidden["predict"] |= {"label_vectors", "skip_unlabelled", "exclude_labels", "where"}
    hidden["evaluate"] |= {"train_labels", "validation_labels", "time", "weight"}
    hidden["evaluate"] |= {"group_duplicates", "min_class_rows", "time_format"}
    idle = {key for key in keys if command == "audit" and key.startswith(IDLE_IN_AUDIT)}
    assert keys - listed == {f"data.{name}" for name in hidden.get(command, ())} | idle
    docs = "".join(page.read_text("utf-8") for page in (CONF.parent / "docs").glob("*.md"))
    assert [
        key for key in keys if not re.search(f"`{key.removeprefix('features.')}[`=]", docs)
    ] == []


def test_cfg_shows_the_config_and_runs_nothing(run):
    assert "C: 3" in run("train", "penalty.C=3", "--cfg", "job").out
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    "name", ["données (1), [old].csv", "a=b ${x}.csv", "it's 数据.CSV", "007", "a\\b#c*.csv"]
)
def test_paths_work_as_typed(plan_of, name):
    Path(name).touch()
    assert plan_of(f"data.train={name}").data.train == name


def test_odd_paths_through_a_whole_run(run, sample, write_csv, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    source, folder = write_csv("données (1), ${x}.csv", sample), "~/résultats [2], vieux"
    run("train", f"data.train=~/{source}", f"hydra.run.dir={folder}", "report.tensorboard=false")
    run("predict", f"model={folder}", f"input={source}", "output=~/sortie (1).csv")
    assert len(Path("sortie (1).csv").read_text().splitlines()) == 301
    assert "identical" in run("compare", f"runs=['{folder}','{folder}']").out
    assert not Path("~").exists()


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


def test_class_weights_and_patterns_take_any_name(plan_of):
    plan = plan_of(
        "model.class_weight={1:2, café crème:0.5}", r"features.patterns.url=https?://\S+"
    )
    assert plan.settings.class_weight == {"1": 2, "café crème": 0.5}
    assert plan.settings.features.patterns == {"url": r"https?://\S+"}
