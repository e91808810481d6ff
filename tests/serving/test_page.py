"""The server's pages, in a real browser."""

import re
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from textclf_torch import TextClassifier
from textclf_torch.features.base import Inputs

pytestmark = pytest.mark.slow

MARKUP = "\"><script>document.title='ran'</script><img src=missing.png>"
CHARGED = "Why was my card charged? I need an invoice for the payment"
expect.set_options(timeout=60_000)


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
        second = "好评 threshold\xa050.0%"
        cells = [MARKUP, "", f"{confidence:.1%}", second, "", f"{1 - confidence:.1%}"]
        assert page.locator("#labels td").all_inner_texts() == cells
        assert page.inner_text(".text") == text
        assert page.locator("mark").all_inner_texts() == ["parcel"]
        assert page.locator("script, img").count() == 1 and page.title() != "ran"
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.get_by_label("Text").fill("a" * 201)
        expect(page.get_by_role("alert")).to_contain_text("max_characters")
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
        expect(page.locator(".parts")).to_contain_text("age 70")


def numbers(page, table):
    """Return a table of the page as a number for each name."""
    cells = page.locator(f"{table} td").all_inner_texts()
    values = (float(cell.replace("\u2212", "-").rstrip("%")) for cell in cells[2::3])
    return dict(zip(cells[::3], values, strict=True))


def ask(page, text, field="Text"):
    page.get_by_label(field).fill(text)
    expect(page.locator("#result")).to_have_attribute("aria-busy", "false")


@pytest.fixture(scope="module")
def reviews():
    """Most rows are "1". The rating nearly decides, and a row with none is a little worse."""
    rows = [("lovely", 5, "Tops", 1), ("lovely", 4, "Dresses", 1), ("fine", 5, "Tops", 1)] * 20
    rows += [("terrible", 1, "Dresses", 0), ("fine", 2, "Tops", 0), ("fine", None, None, 1)] * 3
    *columns, labels = map(list, zip(*rows, strict=True))
    table = dict(zip(("text", "rating", "department"), columns, strict=True))
    classifier = TextClassifier(numeric="rating", categorical="department", C=1)
    return classifier.fit(table, labels).model_


def test_the_bias_and_the_missing_columns_are_shown_and_add_up(page, serving, reviews):
    with serving(reviews) as client:
        page.goto(str(client.base_url))
        ask(page, "terrible")
        expect(page.locator("#predicted")).to_have_text("1")
        expect(page.locator("#missing")).to_contain_text("rating, department")
        expect(page.locator(".verdict")).to_have_text(re.compile("against this label.* the bias"))
        parts, columns = numbers(page, ".parts"), {"rating": [None], "department": [None]}
        score = reviews.scores(Inputs(["terrible"], columns=columns))[0, 0]
        flag = reviews.column_block.names.index("[rating is empty]")
        missing = reviews.weights_by_block()[-1][flag, 0] / 2**0.5
        expected = {"Bias": reviews.bias[0], "rating missing": missing, "Score": score}
        assert {name: parts[name] for name in expected} == pytest.approx(expected, abs=0.0051)
        assert sum(parts.values()) == pytest.approx(2 * score, abs=0.03) and abs(missing) > 0.02

        offered = page.get_by_label("department").evaluate(
            "field => [...field.list.options].map(option => option.value)"
        )
        assert offered == ["Dresses", "Tops"]
        ask(page, "1", "rating")
        ask(page, "Hats", "department")
        expect(page.locator("#predicted")).to_have_text("0")
        expect(page.locator("#missing")).to_have_text(re.compile("^(?!.*rating).*department"))
        expect(page.locator(".verdict")).to_contain_text("the column rating")
        ask(page, "dresses", "department")
        expect(page.locator("#missing")).to_be_hidden()
        page.get_by_label("rating").press_sequentially("e")
        expect(page.get_by_role("alert")).to_have_text(re.compile("rating.*number"))


def test_a_threshold_is_shown_with_the_label_that_it_gives(page, serving, fit):
    model = fit("binary")
    model.decision = replace(model.decision, thresholds=np.array([0.001]), positive=1)
    with serving(model) as client:
        page.goto(str(client.base_url))
        ask(page, "Where is my parcel?")
        expect(page.locator("#predicted")).to_have_text("yes")
        assert numbers(page, "#labels")["yes threshold\xa00.1%"] < 50
        expect(page.locator("#rule")).to_have_text(re.compile("yes.*threshold"))
        note = page.inner_text("#note")
        assert re.search("answers yes because .* threshold of 0.1%.* likeliest label is no", note)
        assert "Confidence" not in note


def test_a_high_threshold_says_why_the_likeliest_label_is_not_given(page, serving, fit):
    model = fit("binary")
    model.decision = replace(model.decision, thresholds=np.array([0.9999]), positive=1)
    with serving(model) as client:
        page.goto(str(client.base_url))
        ask(page, CHARGED)
        expect(page.locator("#predicted")).to_have_text("no")
        expect(page.locator("#note")).to_have_text(re.compile("likeliest label is yes.* below"))


def test_a_blank_number_is_named_above_the_answer_though_training_saw_none(
    page, serving, with_columns
):
    with serving(with_columns) as client:
        page.goto(str(client.base_url))
        page.get_by_label("channel").fill("mail")
        ask(page, "a note")
        missing = page.locator("#missing")
        expect(missing).to_have_text(re.compile("Missing: age.* average"))
        assert missing.bounding_box()["y"] < page.locator("#predicted").bounding_box()["y"]


def test_character_ngrams_and_an_encoder_are_shown_as_whole_words(page, serving, fit, with_encoder):
    characters = fit(features={"char_ngrams": (2, 5), "word_pairs": 3, "first_words": 2})
    port = 0
    for model in characters, with_encoder:
        with serving(model, port=port) as client:
            port = client.base_url.port
            page.goto(str(client.base_url))
            ask(page, "Overcharged again, wasn't I")
            words = {"overcharged", "again", ",", "wasn't", "i"}
            chips = set(page.locator(".terms bdi").all_inner_texts())
            assert "overcharged" in chips and chips <= {*words, "(the text as a whole)"}
            assert {word.lower() for word in page.locator("mark").all_inner_texts()} <= words
            expect(page.locator("h3")).to_contain_text("Evidence for billing")


def test_a_slow_answer_is_marked_and_never_replaces_a_newer_one(page, serving, model):
    # Hold each answer in the page until it is released, even if its request has been aborted.
    page.add_init_script(
        """const send = fetch;
        window.held = [];
        window.fetch = async (path, options) => {
          const response = await send(path, { ...options, signal: null });
          if (path !== "explain") return response;
          const answer = await response.json();
          response.json = () => new Promise((done) => held.push(() => done(answer)));
          return response;
        };"""
    )
    with serving(model) as client:
        page.goto(str(client.base_url))
        result, predicted = page.locator("#result"), page.locator("#predicted")
        for count, text in enumerate(["parcel late", "forgot my password", CHARGED], 1):
            page.get_by_label("Text").fill(text)
            while page.evaluate("held.length") < count:
                expect(page.get_by_role("status")).to_contain_text("Waiting")
            page.evaluate("held[0]()")
            expect(predicted).to_have_text("delivery")
        expect(result).to_have_css("opacity", "0.4")
        page.evaluate("held[2]()")
        expect(predicted).to_have_text("billing")
        page.evaluate("held[1]()")
        expect(result).to_have_css("opacity", "1")
        assert (predicted.inner_text(), page.inner_text(".text")) == ("billing", CHARGED)
        expect(page.get_by_role("status")).to_be_empty()


def test_the_page_follows_a_server_that_stops_and_comes_back_with_other_models(
    page, serving, model, fit, with_columns
):
    with serving(model) as client:
        page.goto(str(client.base_url))
        ask(page, "parcel late")
        port = client.base_url.port
    ask(page, CHARGED)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("#result")).to_be_hidden()
    with serving(model, port=port):
        expect(page.locator("#predicted")).to_have_text("billing")
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.locator("#changed")).to_be_hidden()
    with serving(fit("binary"), port=port):
        ask(page, "I was charged twice")
        expect(page.locator("#changed")).to_contain_text("another model")
        assert sum(numbers(page, "#labels").values()) == pytest.approx(100, abs=0.1)
    with serving(with_columns, port=port):
        page.evaluate("dispatchEvent(new Event('focus'))")
        expect(page.locator("#missing")).to_contain_text("age, channel")


def test_a_proxys_error_page_means_that_the_server_cannot_be_reached(page, serving, model):
    with serving(model) as client:
        page.route("**/explain", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway"))
        page.goto(str(client.base_url))
        ask(page, "parcel late")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


@pytest.mark.parametrize("token", [None, "s3cret"])
def test_the_cursor_starts_where_the_first_typing_belongs(page, serving, model, token):
    with serving(model, token) as client:
        page.goto(str(client.base_url))
        if token:
            expect(page.get_by_label("Token")).to_be_focused()
            page.keyboard.insert_text("好")
            expect(page.get_by_role("alert")).to_contain_text("not this server's token")
            page.keyboard.press("Backspace")
            page.keyboard.type(f"{token}\n")
        expect(page.get_by_label("Text")).to_be_focused()
        page.keyboard.type("parcel late")
        expect(page.locator(".text")).to_have_text("parcel late")


def test_rejecting_and_abstaining_are_explained(page, serving, corpus):
    texts, labels = corpus
    labels = ["other" if label == "technical" else label for label in labels]
    model = TextClassifier(out_of_scope="other").fit(texts, labels).model_
    chances = model.probabilities(Inputs(["zzzqqq"]))[0]
    first, second = (model.labels.names[position] for position in np.argsort(-chances)[:2])
    with serving(model) as client:
        page.goto(str(client.base_url))
        ask(page, "zzzqqq")
        expect(page.locator("#predicted")).to_have_text("other")
        expect(page.locator("#note")).to_have_text(re.compile(f"out of scope.*nearest is {second}"))
        port = client.base_url.port
    model.decision = replace(model.decision, min_confidence=0.99)
    with serving(model, port=port):
        ask(page, "qqqzzz")
        for fact in first, f"{chances.max():.1%}", "99.0%":
            expect(page.locator("#note")).to_contain_text(fact)


def test_on_a_phone_no_name_breaks_inside_a_word(page, serving):
    names = ["balance_not_updated_after_cheque_or_cash_deposit", "Kraftfahrzeugversicherung", "a"]
    columns = ["Kundenzufriedenheitswert", "positive_feedback_count_of_reviewer"]
    table = {"text": ["cheque", "Auto", "hello"] * 4} | dict.fromkeys(columns, [1, 2, 3] * 4)
    with serving(TextClassifier(numeric=columns).fit(table, names * 4).model_) as client:
        page.goto(str(client.base_url))
        ask(page, "cheque")
        n_lines = page.locator("bdi").evaluate_all(
            """names => names.flatMap(name => [...name.childNodes]).filter(part => part.data)
              .map(part => {
                const range = new Range();
                range.selectNode(part);
                return range.getClientRects().length;
              })"""
        )
        assert len(n_lines) > 40 and set(n_lines) == {1}
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_api_docs_need_no_other_server(page, serving, model):
    with serving(model) as client:
        page.goto(str(client.base_url.join("docs")))
        page.get_by_text("/predict", exact=True).click()
        expect(page.locator("body")).to_contain_text("Where is my parcel?")
