"""The server's pages, in a real browser."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from textclf_torch import TextClassifier
from textclf_torch.features.base import Inputs

MARKUP = "\"><script>document.title='ran'</script><img src=missing.png>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """A phone-sized page, which must run without errors and contact only the test's server."""
    page, urls, errors = browser.new_page(viewport={"width": 380, "height": 800}), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []
    allowed = urls[0].removesuffix("docs"), "data:"
    assert [url for url in urls if not url.startswith(allowed)] == []


def test_typing_shows_labels_and_words_and_users_text_stays_text(page, serving):
    model = TextClassifier().fit(["parcel late", "charged twice"] * 3, [MARKUP, "好评"] * 3).model_
    text = f"\U0001f44d\U0001f44d parcel {MARKUP}"
    with serving(model, max_characters=200) as client:
        page.goto(str(client.base_url))
        page.get_by_label("Text").fill(text)
        expect(page.locator("#predicted")).to_have_text(MARKUP)
        confidence = model.predict(Inputs([text])).confidence[0]
        cells = [MARKUP, "", f"{confidence:.1%}", "好评", "", f"{1 - confidence:.1%}"]
        assert page.locator("td").all_inner_texts() == cells
        assert page.inner_text(".text") == text
        assert page.locator("mark").all_inner_texts() == ["parcel"]
        assert page.locator("script, img").count() == 1 and page.title() != "ran"
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.get_by_label("Text").fill("a" * 201)
        expect(page.get_by_role("alert")).to_contain_text("the limit is 200")
        expect(page.locator("#result")).to_be_hidden()


def test_the_page_asks_for_the_token_and_shows_several_labels_or_abstaining(page, serving):
    texts, tags = ["parcel?", "charged"] * 9, [["delivery", "question"], ["billing"]] * 9
    model = TextClassifier(threshold=0.4).fit(texts, tags).model_
    model.decision = replace(model.decision, min_confidence=0.7)
    with serving(model, "s3cret") as client:
        page.goto(str(client.base_url))
        page.get_by_label("Token").fill("wrong")
        expect(page.get_by_role("alert")).to_contain_text("not this server's token")
        page.get_by_label("Token").fill("s3cret")
        expect(page.get_by_role("alert")).to_be_hidden()
        page.get_by_role("button").click()
        expect(page.locator("#predicted")).to_have_text("The model abstains")
        expect(page.locator("#note")).to_contain_text("knows no term")
        page.get_by_label("Text").fill("Where is my parcel?")
        expect(page.locator("#predicted")).to_have_text("delivery, question")
        assert page.locator(".text").count() == 2


def test_the_page_has_a_field_for_each_column(page, serving, with_columns):
    with serving(with_columns) as client:
        page.goto(str(client.base_url))
        page.get_by_label("Text").fill("a note")
        for age, label in ("20", "young"), ("70", "old"):
            page.get_by_label("age").fill(age)
            expect(page.locator("#predicted")).to_have_text(label)
        expect(page.locator(".terms")).to_contain_text("[age = 70]")


def test_the_api_docs_need_no_other_server(page, serving, model):
    with serving(model) as client:
        page.goto(str(client.base_url.join("docs")))
        page.get_by_text("/predict", exact=True).click()
        expect(page.locator("body")).to_contain_text("Where is my parcel?")
