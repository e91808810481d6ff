"""Every kind of page, in a browser at a phone's width."""

from pathlib import Path

import pytest

from textclf_torch import runs

pytestmark = pytest.mark.slow

NAMES = (
    "balance_not_updated_after_cheque_or_cash_deposit",
    "comp.sys.ibm.pc.hardware.troubleshooting",
    "Telecommunications_infrastructure",
)
# Return each run of letters in the page that is laid out on more than one line.
BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (node.parentElement.closest("svg")) continue;
    for (const word of node.data.matchAll(/[A-Za-z]{2,}/g)) {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


def test_no_word_is_broken_and_every_section_has_a_link(noisy, write_csv, run, browser):
    file = write_csv("rows.csv", zip(*noisy(150, NAMES, lean=0.4), strict=True))
    quick = f"data.train={file}", "report.tensorboard=false", "bootstrap.resamples=20"
    decision = f"decision.positive={NAMES[0]}", "decision.target_recall=0.7"
    run("train", "-m", *quick, *decision, "penalty.C=0.01,30", folder="sweep")
    runs.train(file, "a_run_with_a_rather_long_name", tensorboard=False, resamples=20)
    runs.compare(["sweep/0", "a_run_with_a_rather_long_name"], "comparison", resamples=20)
    runs.audit(file, "audit", model="logistic", resamples=20)
    runs.shares("sweep/0", file, "shares", labelled=file)
    more = write_csv("more.csv", zip(*noisy(40, NAMES, lean=0.4, seed=1), strict=True))
    runs.update("a_run_with_a_rather_long_name", more, "update", tensorboard=False, resamples=20)
    page = browser.new_page(viewport={"width": 380, "height": 500})
    for folder in "sweep", "sweep/1", "comparison", "audit", "update", "shares":
        page.goto(Path(folder, "report.html").resolve().as_uri())
        assert page.evaluate(BROKEN_WORDS) == [], folder
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), folder
        if folder == "shares":  # This page has only one section.
            continue
        links, headings = page.locator("nav a"), page.locator("h2")
        assert links.all_inner_texts() == headings.all_inner_texts(), folder
        links.last.click()
        assert 0 <= headings.last.bounding_box()["y"] < 500, folder
