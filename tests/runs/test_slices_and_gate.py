import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score

from textclf_torch import runs
from textclf_torch.report import RunReport, write_run_report

HEADER = "text", "label", "channel", "author"
SLICES = "evaluation.slices=[channel]"
CHAT = "=<b>chat"


@pytest.fixture(scope="module")
def table(sample, write_csv, tmp_path_factory):
    """The sample with a channel. In a third of the rows it is chat, whose texts say nothing."""
    rows = [
        (f"hello {n}" if n % 3 == 0 else text, label, [CHAT, "Mail", "mail"][n % 3], n // 2)
        for n, (text, label) in enumerate(sample)
    ]
    return write_csv(tmp_path_factory.mktemp("table") / "rows.csv", rows, HEADER)


@pytest.fixture(scope="module")
def sliced(train, table):
    return train(f"data.train={table}", "data.test_size=0.5", SLICES)


def test_a_weak_slice_is_scored_flagged_and_printed(sliced):
    slices, rows = sliced.metrics["test"]["slices"], sliced.table("predictions.csv")
    assert [part["column"] for part in slices] == ["channel"] * 2 + ["text length"] * 2
    assert sum(part["rows"] for part in slices) == 2 * len(rows)
    chat = [(row["label"], row["predicted"]) for row in rows if CHAT in row["slice:channel"]]
    assert slices[1]["accuracy"] == pytest.approx(accuracy_score(*zip(*chat, strict=True)))
    assert [part["worse"] for part in slices[:2]] == [False, True]
    assert f"channel={CHAT}" in sliced.out and "channel=mail" not in sliced.out.lower()


def test_slices_change_neither_the_model_nor_the_scores(train, table, sliced):
    plain = train(f"data.train={table}", "data.test_size=0.5")
    assert plain.metrics["test"] == sliced.metrics["test"] | {"slices": []}
    assert plain.metrics["data"] == sliced.metrics["data"]
    assert list(plain.table("predictions.csv")[0])[-1] == "confidence"


@pytest.mark.slow
def test_a_stream_gives_the_same_slices(run, train, table, sliced):
    arguments = f"model={sliced.folder}", f"data.test={table}", SLICES, "bootstrap.resamples=50"
    whole, streamed = (
        run("evaluate", *arguments, f"data.streaming={flag}", folder=flag).metrics["test"]["slices"]
        for flag in ("false", "true")
    )
    assert whole == streamed and [part["rows"] for part in whole[:2]] == [200, 100]
    test = train(f"data.train={table}", "data.streaming=true", SLICES).metrics["test"]
    assert sum(part["rows"] for part in test["slices"]) == 2 * test["rows"]


def test_a_slice_may_be_a_feature_the_group_or_the_label(table):
    roles = {"categorical": "channel", "group": "author", "slices": ["channel", "author", "label"]}
    result = runs.train(pd.read_csv(table), resamples=20, tensorboard=False, **roles).evaluation
    by_label = {part.value: part.accuracy for part in result.slices if part.column == "label"}
    assert by_label == {label.name: label.recall for label in result.covered}
    assert {part.column for part in result.slices} == {*roles["slices"], "text length"}


def test_tags_are_sliced_by_length_alone(train, files):
    arguments = f"data.train={files}/tags.csv", "data.label_separator=|", "evaluation.slices=[]"
    result = train(*arguments)
    assert [part["value"].split()[0] for part in result.metrics["test"]["slices"]] == [
        "short",
        "long",
    ]
    assert "micro F1" in result.out


@pytest.mark.slow
@pytest.mark.parametrize("streaming", ["false", "true"])
def test_only_the_test_rows_need_the_column(train, table, files, streaming):
    arguments = SLICES, f"data.streaming={streaming}"
    refused = train(f"data.train={table}", f"data.test={files}/test.csv", *arguments, status=1)
    assert "test.csv" in refused.err and '"channel"' in refused.err
    assert not refused.folder.exists()
    result = train(f"data.train={files}/train.csv", f"data.test={table}", *arguments)
    assert len(result.metrics["test"]["slices"]) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluation.slices=[text]"], "evaluation.slices"),
        (["evaluation.slices=[]", "data.test_size=0"], "evaluation.slices"),
        ([SLICES, "data=newsgroups"], "Newsgroups"),
    ],
)
def test_slices_that_cannot_work_are_refused(train, arguments, message):
    assert message in train(*arguments, status=1).err


def test_the_reports_section_keeps_a_value_as_text(sliced, table, tmp_path):
    options = {"slices": "channel", "resamples": 20, "tensorboard": False}
    evaluation = runs.evaluate(sliced.folder, table, **options).evaluation
    write_run_report(tmp_path / "page.html", RunReport(evaluation=evaluation))
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "channel==&lt;b&gt;chat" in page and CHAT not in page


def test_the_gate_exits_with_3_and_names_a_runs_slice(run, sliced, write_csv):
    rows = sliced.table("predictions.csv")
    # This system is right only in the chats, where the run is weak.
    other = [
        (row["text_hash"], row["label"], row["label"] * (CHAT in row["slice:channel"]))
        for row in rows
    ]
    write_csv("other.csv", other, ("text_hash", "label", "predicted"))
    arguments = f"runs=[other.csv,{sliced.folder}]", "bootstrap.resamples=50"
    result = run("compare", *arguments, "fail_if_worse=true", folder="gate", status=3)
    losses = json.loads(result.read("comparison.json"))["gate"]["regressions"]
    assert ("channel", CHAT) in [(loss["column"], loss["value"]) for loss in losses]
    assert "overall" not in [loss["scope"] for loss in losses]
    assert f"slice channel={CHAT}" in result.out and "failed" in result.read("report.html")
    assert CHAT not in result.read("report.html") and "gate" not in run("compare", *arguments).out
    same = run("compare", f"runs=[{sliced.folder},{sliced.folder}]", "fail_if_worse=true")
    assert "passed" in same.out


def test_the_gate_takes_a_tables_columns_and_a_labels_recall(run, write_csv):
    header = "text", "label", "predicted", "lang"
    for name, missed in ("old.csv", 0), ("new.csv", 24):
        rows = [
            (f"t{n}", n % 2, n % 2 * (n >= missed), "fr" if n < 30 else "en") for n in range(90)
        ]
        write_csv(name, rows, header)
    settings = {"metric": "recall", "label": 1, "fail_if_worse": True, "resamples": 50}
    gate = runs.compare(["old.csv", "new.csv"], slices="lang", **settings).gate
    (in_french,) = (loss for loss in gate.regressions if loss.column == "lang")
    assert (in_french.value, in_french.label, in_french.before, in_french.after) == (
        "fr",
        "1",
        1,
        3 / 15,
    )
    assert gate.columns == ["lang", "text length"]
    arguments = "runs=[old.csv,new.csv]", "fail_if_worse=true"
    assert 'recall of "1"' in run("compare", *arguments, "metric=recall", "label=1", status=3).out
    assert '"channel"' in run("compare", *arguments, SLICES, status=1).err


@pytest.mark.slow
def test_a_sweep_and_compare_give_one_table_over_data_sets(run, train, write_csv):
    for name, n_labels in ("a.csv", 6), ("b.csv", 8):
        write_csv(name, [(f"word{n % n_labels} {name[0]}0 n{n}", n % n_labels) for n in range(200)])
    sweep = train("-m", "data.train=a.csv,b.csv", "features.max_features=3,2000")
    compared = run("compare", f"runs={sweep.folder}", "bootstrap.resamples=50", folder="compared")
    scores = [json.loads(sweep.read(f"{job}/metrics.json"))["test"]["accuracy"] for job in (0, 2)]
    row = "| features.max_features=3 | ↓ {:.3f} | ↓ {:.3f} |".format(*scores)
    verdict = json.loads(compared.read("comparison.json"))["data_sets"]["verdict"]
    assert "max_features=2000" in verdict and "max_features=3" not in verdict
    for result in sweep, compared:
        assert row in result.read("table.md") and r"$\downarrow$" in result.read("table.tex")
        assert verdict in result.out and verdict in result.read("report.html")
    for text in sweep.out, sweep.read("report.html"):
        assert text.count("lead is real") == 2 and str(sweep.folder / "3") in text


@pytest.mark.slow
def test_a_sweep_claims_no_lead_that_it_cannot_show(train, files):
    assert "cannot tell the winner from" in train("-m", "features.max_features=2000,2001").out
    same = [f"data.{part}={files}/test.csv" for part in ("validation", "test")]
    result = train("-m", f"data.train={files}/train.csv", *same, "features.max_features=3,2000")
    assert "cannot test its lead" in result.out
    assert [row["p_adjusted"] for row in result.table("settings.csv")] == ["", ""]


def test_a_sweep_keeps_its_choice_when_the_test_rows_disagree(sample, write_csv):
    # The validation rows all have one label, which the weighted model always predicts.
    write_csv("train.csv", sample[:150])
    write_csv("test.csv", sample[200:])
    write_csv("validation.csv", [(text, "billing") for text, _ in sample[150:200]])
    files = {part: f"{part}.csv" for part in ("train", "validation", "test")}
    grid = {"class_weight": [None, {"billing": 1e4}]}
    sweep = runs.sweep(grid, min_phrase_df=1, resamples=50, tensorboard=False, **files)
    assert sweep.jobs[0].number == 1 and "did not hold" in sweep.summary()


@pytest.fixture(scope="module")
def moderated(train, noisy, write_csv, tmp_path_factory):
    """A run with a target for recall. In the quiet channel, the offensive texts look harmless."""
    texts, labels = noisy(3000, shares=[0.1, 0.9], lean=0.45)
    harmless = noisy(3000, shares=[0, 1], lean=0.9, seed=1)[0]
    rows = [
        (harmless[n], label, "quiet") if n % 4 == 0 and n >= 1000 else (text, label, "loud")
        for n, (text, label) in enumerate(zip(texts, labels, strict=True))
    ]
    folder = tmp_path_factory.mktemp("moderated")
    files = [
        f"data.{name}={write_csv(folder / f'{name}.csv', part, HEADER[:3])}"
        for name, part in (("train", rows[:1000]), ("test", rows[1000:]))
    ]
    return train(*files, SLICES, "decision.positive=offensive", "decision.target_recall=0.9"), files


def test_slices_are_tested_in_the_score_of_the_target(moderated):
    run = moderated[0]
    (quiet,) = [part for part in run.metrics["test"]["slices"] if part["value"] == "quiet"]
    assert (
        quiet["worse"] and quiet["metric"] == "recall" and quiet["recall"] < 0.5 < quiet["others"]
    )
    for text in run.out, run.read("report.html"):
        assert "quiet" in text and f"{quiet['recall']:.3f}" in text
    assert f"{quiet['recall']:.3f}" in run.read("model/README.md")


def test_the_gate_holds_a_later_model_to_the_first_ones_target(moderated, train, run):
    first, files = moderated
    later = train(*files)
    assert later.metrics["test"]["accuracy"] > first.metrics["test"]["accuracy"]
    gated = run("compare", f"runs=[{first.folder},{later.folder}]", "fail_if_worse=true", status=3)
    assert 'recall of "offensive"' in " ".join(gated.out.split())


RANDOM = np.random.default_rng(0)
GOLD = RANDOM.choice(["Billing", "Delivery"], 400)
GOOD = np.where(RANDOM.random(400) < 0.9, GOLD, RANDOM.choice(["Billing", "Delivery"], 400))
COIN = RANDOM.choice(["Billing", "Delivery"], 400)
MOST = np.arange(400) % 4 > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "status", "named"),
    [
        (GOOD, 3, ""),
        (np.char.lower(GOOD), 3, '"billing"'),
        (np.where(MOST, np.char.upper(GOOD), GOOD), 3, '"BILLING"'),
        (np.where(MOST, "", GOOD), 3, ""),
        (np.where(GOOD == "Billing", "0", "1"), 1, "old.csv"),
        (np.where(GOOD == "Billing", "invoices", GOOD), 1, '"invoices"'),
        ([""] * 400, 1, "old.csv"),
    ],
    ids=["plain", "lower", "mostly upper", "mostly blank", "numbers", "one renamed", "blank"],
)
def test_a_coin_toss_never_passes_the_gate_though_the_baselines_file_is_hard_to_read(
    run, write_csv, old, status, named
):
    for name, predicted in ("old.csv", old), ("new.csv", COIN):
        write_csv(name, zip(GOLD, predicted, strict=True), ("label", "predicted"))
    settings = "runs=[old.csv,new.csv]", "fail_if_worse=true", "bootstrap.resamples=500"
    assert named in run("compare", *settings, status=status, folder="compared").err
