"""The parts of a run's report that a reader decides by."""

import re
from html import unescape
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score, precision_score, recall_score
from statsmodels.stats.proportion import proportion_confint

from textclf_torch import load, runs
from textclf_torch.evaluation import evaluate
from textclf_torch.report import RunReport, write_run_report
from textclf_torch.report.charts import heatmap

QUICK = {"tensorboard": False, "resamples": 20}


def section(title, folder="run"):
    page = Path(folder, "report.html").read_text("utf-8").replace("<wbr>", "")
    return page.split(f"<h2>{title}</h2>")[1].split("</section>")[0]


def table(html):
    rows = (re.findall(r"<td[^>]*>(.*?)</td>", row) for row in html.split("<tr"))
    return [row for row in rows if row]


def words(html):
    return " ".join(unescape(re.sub("<[^>]*>", " ", html)).split())


def first_line(run):
    return run.summary().splitlines()[0]


def main_cause(html):
    return words(re.search(r'class="causes">.*?<mark[^>]*>(.*?)</mark>', html)[1])


@pytest.fixture
def fit(noisy, write_csv):
    """Return a function that trains into run/, and returns the run and the test rows."""

    def fit(names, tags=False, **settings):
        texts, labels = noisy(700, names, lean=0.4)
        if tags:
            labels = [
                f"{label}|w0" if "t0w0" in x else label
                for x, label in zip(texts, labels, strict=True)
            ]
            settings["label_separator"] = "|"
        rows = list(zip(texts, labels, strict=True))
        files = write_csv("train.csv", rows[:500]), write_csv("test.csv", rows[500:])
        run = runs.train(files[0], "run", test=files[1], **QUICK, **settings)
        return run, texts[500:], [label.split("|") for label in labels[500:]]

    return fit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "settings", "label"),
    [
        (("no", "yes"), {}, "yes"),
        (("a", "b", "c"), {"positive": "b", "threshold": 0.25}, "b"),
        (("a", "b"), {"tags": True, "positive": "a", "threshold": 0.3}, "a"),
        (("a", "b"), {"tags": True}, None),
    ],
)
def test_the_table_of_thresholds_matches_sklearn(fit, names, settings, label):
    run, texts, labels = fit(names, **settings)
    model = load("run")
    shown = [label] if label else list(model.classes_)
    gold = np.array([[name in row for name in shown] for row in labels])
    scores = model.predict_proba(texts)[:, [list(model.classes_).index(name) for name in shown]]
    rows = table(section("Thresholds"))
    assert len(rows) > 8 and sum("in use" in row[0] for row in rows) == 1
    for threshold, *cells in rows:
        by_label = [run.metrics.get("thresholds", {}).get(name) for name in shown]
        given = scores >= (by_label if "by label" in threshold else float(threshold.split()[0]))
        pair = (f"{f(gold.ravel(), given.ravel()):.3f}" for f in (precision_score, recall_score))
        assert cells == [*pair, str((given & ~gold).sum()), f"{given.any(1).mean():.1%}"]
        if "in use" in threshold:
            x, y = re.search(r'chosen" cx="(.*?)" cy="(.*?)"', section("Thresholds")).groups()
            marked = (190 - float(y)) / 180, (float(x) - 58) / 260
            assert marked == pytest.approx(list(map(float, cells[:2])), abs=0.002)
    separator = {"label_separator": "|"} if "tags" in settings else {}
    runs.evaluate("run", "test.csv", "streamed", streaming=True, **separator, **QUICK)
    assert table(section("Thresholds", "streamed")) == rows


def test_the_page_and_the_summary_lead_with_the_target(fit):
    run, texts, labels = fit(("ham", "spam"), positive="spam", target_recall=0.8)
    caught = load("run").predict(texts)[np.ravel(labels) == "spam"] == "spam"
    low, high = proportion_confint(caught.sum(), len(caught), method="wilson")
    verdict = "met" if caught.mean() >= 0.8 else "missed"
    facts = "recall", '"spam"', f"{caught.mean():.3f} [{low:.3f}, {high:.3f}]", "0.8 ", verdict
    lead = Path("run/report.html").read_text("utf-8").split("</nav>")[1].split("</p>")[0]
    for text in first_line(run), words(lead):
        assert [fact for fact in facts if fact not in text] == []


def test_a_target_for_every_label_counts_those_that_meet_it(fit):
    run, _, _ = fit(("a", "b"), tags=True, target_recall=0.85)
    n_met = sum(scores["recall"] >= 0.85 for scores in run.metrics["test"]["per_class"].values())
    assert f"{n_met} of 3 labels" in first_line(run)


def test_out_of_scope_has_a_section_and_accuracy_a_target(fit):
    run, _, _ = fit(("a", "b", "none"), out_of_scope="none", target_accuracy=0.85)
    scores, text = run.metrics["test"]["out_of_scope"], words(section("Out of scope"))
    assert f"in-scope accuracy {scores['in_scope_accuracy']:.3f} [" in text
    assert f"recall {scores['recall']:.3f} [" in text and f"area {scores['roc_auc']:.3f}" in text
    assert f"{run.metrics['test']['answered']['accuracy']:.3f} [" in first_line(run)


def test_many_labels_come_weakest_first_and_the_excerpt_keeps_every_error():
    random = np.random.default_rng(0)
    gold = random.integers(77, size=3000)
    predicted = np.where(random.random(3000) < 0.8, gold, random.integers(77, size=3000))
    evaluation = evaluate(gold, predicted, [f"n_{label}" for label in range(77)], resamples=0)
    write_run_report("report.html", RunReport(evaluation=evaluation))
    listed = [int(row[0][2:]) for row in table(section("Each label", "."))]
    f1 = f1_score(gold, predicted, average=None)
    assert f1[listed] == pytest.approx(np.sort(f1))
    shown = heatmap(evaluation)
    kept = np.isin(gold, shown.labels) | (gold != predicted)
    pooled = (np.where(np.isin(y, shown.labels), y, -1)[kept] for y in (gold, predicted))
    assert np.array_equal(shown.counts, confusion_matrix(*pooled, labels=shown.labels))
    assert section("Confusion matrix", ".").split("<details>")[0].count('class="hit"') == 20


def test_a_mistake_names_its_row_and_what_decided_it(write_csv):
    rows = [(f"note{n}", "low" if n % 2 else "high", 1 if n % 2 else 5) for n in range(60)]
    rows += [("awful " * (n + 1), "low", 3) for n in range(20)]
    rows += [("superb " * (n + 1), "high", 3) for n in range(20)]
    header = "text", "label", "stars"
    test = [("two\nlines", "high", 5), ("", "", ""), ("note2", "high", 1), ("awful", "high", 3)]
    files = write_csv("train.csv", rows, header), write_csv("test.csv", test, header)
    runs.train(files[0], "run", test=files[1], numeric="stars", **QUICK)
    articles = section("Most confident mistakes").split("<article>")[1:]
    by_line = {re.search(r"test.csv, row (\d+)", html)[1]: html for html in articles}
    assert by_line.keys() == {"4", "5"}
    assert main_cause(by_line["4"]) == "the column [stars = 1]"
    assert 'dir="auto">note2</p>' in by_line["4"]
    assert '<mark class="s4">awful</mark>' in by_line["5"] and "causes" not in by_line["5"]


@pytest.mark.parametrize(
    ("label", "settings", "cause"),
    [("yes", {}, "the bias"), ("no", {"threshold": 0.01}, "the threshold")],
)
def test_a_text_of_unknown_words_blames_no_word(write_csv, label, settings, cause):
    rows = [(f"word{n}", "no" if n % 4 else "yes") for n in range(40)]
    files = write_csv("train.csv", rows), write_csv("test.csv", [("unheard", label)])
    runs.train(files[0], "run", test=files[1], **settings, **QUICK)
    assert main_cause(section("Most confident mistakes")) == cause
