"""Jobs that a new user does with a summary and, in a browser, with a report."""

import csv
import re
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from textclf_torch import runs
from textclf_torch.data import SAMPLE_PATH

pytestmark = pytest.mark.slow


def section(page, heading):
    return page.locator("section", has=page.get_by_role("heading", name=heading, exact=True))


@pytest.fixture(scope="module")
def first_run(train):
    return train()


def test_the_first_run_leads_with_its_score_and_says_that_it_used_the_sample(
    first_run, open_report
):
    test = first_run.metrics["test"]
    assert 0.8 < test["accuracy"] < 0.95
    figures = (
        test["accuracy"],
        *test["intervals"]["accuracy"],
        test["majority_baseline"]["accuracy"],
    )
    for text in first_run.out, open_report(first_run.folder).inner_text("body"):
        assert re.findall(r"0\.\d{3}", text)[:4] == [f"{figure:.3f}" for figure in figures]
        in_order = "clearly better", "textclf train data.train=FILE", "model=auto", "objective"
        places = [text.index(words) for words in in_order]
        assert places == sorted(places) and places[-1] > text.lower().index("calibration error")
        assert "language model wrote" in text


def test_a_run_on_the_users_file_does_not_speak_of_the_sample(trained):
    assert "sample" not in trained.out


def test_a_model_that_learnt_nothing_says_so_first(train, noisy, write_csv):
    result = train(f"data.train={write_csv('random.csv', zip(*noisy(300, lean=0), strict=True))}")
    assert "not clearly better" in result.out and "1. Check that the text" in result.out


def test_a_notebook_shows_the_score_and_interval_before_the_table(files):
    run = runs.train(files / "train.csv", tensorboard=False, resamples=50)
    html, low = run._repr_html_(), run.metrics["test"]["intervals"]["accuracy"][0]
    assert html.index(f"{low:.3f}") < html.index("<table") < html.index("objective")


def test_the_worst_confusions_come_early_with_their_own_rows(first_run, open_report):
    page = open_report(first_run.folder)
    assert page.locator("h2").all_inner_texts()[:2] == [
        "What to do next",
        "Labels that get confused",
    ]
    rows = first_run.table("predictions.csv")
    wrong = Counter(
        (row["label"], row["predicted"]) for row in rows if row["label"] != row["predicted"]
    )
    worst = page.locator(".confusion").first
    true, predicted = worst.locator(".right").inner_text(), worst.locator(".wrong").inner_text()
    assert wrong[true, predicted] == max(wrong.values())
    assert f"in {wrong[true, predicted]} of its" in worst.inner_text()
    sheet = list(csv.reader(SAMPLE_PATH.read_text("utf-8").splitlines()))
    assert worst.locator(".example").count() == 2
    for example in worst.locator(".example").all():
        number = int(example.locator(".place").inner_text().split()[-1])
        assert sheet[number - 1] == [example.locator("bdi").inner_text(), true]


def test_a_report_with_no_mistakes_listed_quotes_no_text(train, open_report):
    page = open_report(train("report.mistakes=0").folder)
    assert page.locator(".confusion").count() and not page.locator(".example").count()


def test_a_mistake_is_placed_by_row_since_cells_may_span_lines(
    train, sample, write_csv, open_report
):
    rows = [(f"Hello,\n\n{text}", label) for text, label in sample]
    page = open_report(train(f"data.train={write_csv('tall.csv', rows)}").folder)
    mistakes = section(page, "Most confident mistakes")
    place = mistakes.locator(".row").first.inner_text()
    number = int(re.fullmatch(r"tall\.csv, row (\d+)", place)[1])
    assert mistakes.locator(".text").first.inner_text().split() == rows[number - 2][0].split()
    assert "as a spreadsheet shows them" in mistakes.inner_text()


def test_the_recommended_threshold_catches_nine_in_ten_when_its_command_is_run(
    run, noisy, write_csv, open_report
):
    for name, seed in ("train.csv", 0), ("test.csv", 1):
        texts, labels = noisy(1500, ("ham", "junk mail"), (0.88, 0.12), lean=0.55, seed=seed)
        write_csv(name, zip(texts, labels, strict=True))
    sources = "data.train=train.csv", "data.test=test.csv", "report.tensorboard=false"
    trained = run("train", *sources, folder="spam")
    assert trained.metrics["test"]["per_class"]["junk mail"]["recall"] < 0.9
    step = section(open_report("spam"), "Thresholds").locator("li").first
    assert "To catch 90%" in step.inner_text()
    command = step.locator(".command").inner_text()
    assert command in trained.out
    program, name, *arguments = shlex.split(command.replace("FILE", "test.csv"))
    flagged = np.array([row["predicted"] == "junk mail" for row in run(name, *arguments).rows])
    recall = flagged[np.array(labels) == "junk mail"].mean()
    assert program == "textclf" and 0.9 <= recall < 0.96 and f"{recall:.1%}" in step.inner_text()


def test_a_run_from_names_with_test_rows_leads_with_its_score(train, files, sample, open_report):
    Path("names.txt").write_text("\n".join(sorted({label for _, label in sample})))
    sources = "data.label_names=names.txt", f"data.test={files}/test.csv"
    result = train("model=auto", "encoder=small", *sources, f"data.unlabelled={files}/train.csv")
    opening = f"Accuracy is {result.metrics['test']['accuracy']:.3f} on 80 test rows"
    page = open_report(result.folder)
    assert result.out.startswith(opening) and page.inner_text(".lead").startswith(opening)
    for text in result.out, page.inner_text("body"):
        assert not re.search("no score|may be poor|first score", text, re.IGNORECASE)


def test_gains_are_positive_and_their_intervals_agree_with_the_verdicts(
    run, write_csv, open_report
):
    # The last system's lead over the first is significant alone, but not after the correction.
    n_wrong = {"old": 30, "poor": 70, "same": 29, "new": 24}
    for name, count in n_wrong.items():
        rows = [("ab"[row % 2], "ab"[(row + (row < count)) % 2]) for row in range(200)]
        write_csv(f"{name}.csv", rows, ["label", "predicted"])
    result = run("compare", f"runs=[{','.join(f'{name}.csv' for name in n_wrong)}]", folder="out")
    page = open_report("out")
    significant = [
        "significant" in (verdict.get_attribute("class") or "")
        for verdict in page.locator(".verdicts li").all()
    ]
    assert significant == [True, False, False, True, True, False]
    rows = page.locator(".gains tbody tr").all()
    for row, is_significant in zip(rows, significant, strict=True):
        ahead, behind, gain, interval = row.locator("td").all_inner_texts()[:4]
        assert float(gain) == (n_wrong[behind[:-4]] - n_wrong[ahead[:-4]]) / 2 > 0
        low, high = map(float, interval.split(" to "))
        assert (low > 0) == is_significant and low <= float(gain) <= high
        assert f"{ahead} scores {gain} points over {behind} (interval {interval})" in result.out
    numbers = page.locator("details .answer bdi:first-child").all_text_contents()
    assert numbers[0] == "31"  # The first system gets rows 1 to 30 wrong, and the second 1 to 70.


def test_the_audit_gives_each_step_once(run, sample, write_csv, open_report):
    rows = [*sample, *((text, "billing") for text, _ in sample[:3])]
    write_csv(
        "new.csv", [(f"Urgent request {word}{n}",) for n in range(40) for word in "xy"], ["text"]
    )
    result = run(
        "audit", f"data.train={write_csv('rows.csv', rows)}", "input=new.csv", folder="out"
    )
    page = open_report("out")
    steps = page.locator(".steps a").all_inner_texts()
    assert len(steps) >= 2
    for step in steps:
        assert page.inner_text("body").count(step) == result.out.count(step) == 1
