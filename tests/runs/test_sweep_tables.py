import json
import statistics

import pytest

from textclf_torch import runs
from textclf_torch.errors import InputError
from textclf_torch.losses import FocalLoss
from textclf_torch.report import paper
from textclf_torch.report.charts import score_plot
from textclf_torch.runs.sweeps.ranking import Job, ranked

QUICK = {"tensorboard": False, "resamples": 200}


@pytest.fixture(scope="module")
def seeded(train):
    return train(
        "-m", "features.max_features=5,2000,2001", "data.split_seed=0,1", "bootstrap.resamples=500"
    )


def test_a_lucky_seed_does_not_win():
    scores = {"C=1": [0.9, 0.5], "C=2": [0.8, 0.7]}
    jobs = [
        Job(0, "", [C, f"seed={seed}"], None, "cv_accuracy", {"cv_accuracy": scores[C][seed]})
        for C in scores
        for seed in (0, 1)
    ]
    assert [(setting.values["C"], setting.score) for setting in ranked(jobs)] == [
        ("2", 0.75),
        ("1", 0.7),
    ]


@pytest.mark.slow
def test_a_setting_has_the_mean_and_spread_of_its_seeds(seeded):
    rows = seeded.table("settings.csv")
    assert [row["rank"] for row in seeded.table("summary.csv")] == list("112233")
    assert "like for like" not in seeded.err and "data.split_seed" not in rows[0]
    for row in rows:
        jobs = [json.loads(seeded.read(f"{job}/metrics.json")) for job in json.loads(row["jobs"])]
        for key, part in ("score", "validation"), ("test_accuracy", "test"):
            scores = [job[part]["accuracy"] for job in jobs]
            assert float(row[key]) == pytest.approx(statistics.mean(scores))
            assert float(row[f"{key}_std"]) == pytest.approx(statistics.stdev(scores))
        low, mean, high = (float(row[f"test_accuracy{end}"]) for end in ("_low", "", "_high"))
        assert low < mean < high


def test_the_tables_mark_what_is_not_significantly_worse(seeded):
    rows = seeded.table("settings.csv")
    assert [row["significantly_worse"] for row in rows] == ["", "false", "true"]
    markdown = seeded.read("table.md").splitlines()[2:5]
    latex = seeded.read("table.tex").partition("\\midrule\n")[2].splitlines()[:3]
    for lines, bold, mark in (markdown, "**", "†"), (latex, "textbf", "dagger"):
        assert [(bold in line, mark in line) for line in lines] == [(1, 0), (0, 1), (0, 0)]
        for line, row in zip(lines, rows, strict=True):
            assert f"{float(row['test_accuracy_low']):.3f}" in line
    assert seeded.read("report.html").count("<circle") == 3


def test_compare_averages_over_seeds_and_gives_the_sweeps_p_values(run, seeded):
    settings = "average_seeds=true", "bootstrap.resamples=500"
    result = run("compare", f"runs={seeded.folder}", *settings, folder="compared")
    comparison = json.loads(result.read("comparison.json"))
    rows = {json.loads(row["jobs"])[0]: row for row in seeded.table("settings.csv")}
    assert [system["name"] for system in comparison["systems"]] == [
        f"{seeded.folder / job} (2 seeds)" for job in "024"
    ]
    for system, job in zip(comparison["systems"], (0, 2, 4), strict=True):
        assert system["scores"]["accuracy"] == pytest.approx(float(rows[job]["test_accuracy"]))
    # The sweep corrects for its two tests, of which this one has the smaller p-value.
    assert 2 * comparison["pairs"][0]["permutation_p"] == pytest.approx(
        float(rows[0]["p_adjusted"])
    )
    assert str(seeded.folder / "5") in result.out and "(2 seeds)" in result.read("report.html")

    same = f"runs=[{seeded.folder / '0'},{seeded.folder / '1'}]"
    assert "average_seeds" in run("compare", same, *settings, status=1).err


def test_one_seed_gives_compares_p_value_and_the_runs_interval():
    sweep = runs.sweep({"max_features": [30, 2000]}, "sweep", **QUICK)
    pair = runs.compare("sweep", "compared", resamples=0).pairs[0]
    assert sweep.settings[1].p == pair.mcnemar_p
    with open("sweep/1/metrics.json") as file:
        interval = json.load(file)["test"]["intervals"]["accuracy"]
    assert list(sweep.settings[0].intervals["accuracy"]) == interval


@pytest.mark.slow
def test_other_test_rows_or_none_are_not_marked(train):
    assert "†" not in train("-m", "data.test_size=0.2,0.3").read("table.md")
    assert "test" not in train("-m", "penalty.C=1,2", "data.test_size=0").read("table.md")


def test_objects_that_read_alike_stay_apart_and_a_users_table_is_kept(tmp_path):
    losses = [lambda scores, targets, g=g: FocalLoss(g)(scores, targets) for g in (0, 2)]
    assert len(runs.sweep({"loss": losses}, "sweep", **QUICK).settings) == 2
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(InputError, match=r"table\.tex"):
        runs.sweep({"C": [1]}, tmp_path)


def test_users_text_stays_text():
    rows = [["x", "1"], ["[a]_b & 5% \\input{~} $^<i>|--\n", "0.5 [0.412, 0.623] †"]]
    table = paper.PaperTable(["min_df", "score"], rows, 1, "#1")
    assert paper.latex(table).splitlines()[11] == (
        r"{[}a]\_b \& 5\% \textbackslash{}input\{\textasciitilde{}\} \$\textasciicircum{}"
        r"\textless{}i\textgreater{}\textbar{}-{}-\textbackslash{}n & 0.5 {[}0.412, 0.623] "
        r"$^\dagger$ \\"
    )
    assert paper.markdown(table).splitlines()[::3] == [
        "| min_df | score |",
        r"| \[a]\_b \& 5% \\input{\~} \$^\<i\>\|--\\n | 0.5 [0.412, 0.623] † |",
    ]


def test_a_plot_orders_numbers_and_joins_the_best_at_each():
    plot = score_plot([("10", 0.9, 0), ("0.1", 0.5, 0.1), ("1", 0.7, 0), ("10", 0.6, 0)])
    assert plot.logarithmic and [value for _, value, _ in plot.ticks] == ["0.1", "1", "10"]
    assert [(round(place, 2), best) for place, best in plot.line][1:] == [(0.5, 0.7), (0.94, 0.9)]
    assert not score_plot([("l1", 0.9, 0), ("null", 0.9, 0)]).line
