import html
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from sklearn.metrics import accuracy_score

from textclf_torch import LinearClassifier, TextClassifier, TextVectorizer, load, runs
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.evaluation.formatting import file_name
from textclf_torch.model import storage

QUICK = {"tensorboard": False, "resamples": 20}
MARKUP = ["<img src=x>", "[a](http://b.c) www.d.org", "a|b\\|c", "`x`` *y*", "# h &amp; ![i](j)"]


def parsed(text):
    """Return the inline tokens that a Markdown parser finds."""
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    return [token for block in blocks for token in block.children or ()]


def test_a_run_writes_its_scores_and_nothing_of_its_texts_or_folders(corpus, write_csv, tmp_path):
    texts, labels = corpus(lean=0.1)
    rows = [
        (text, label, f"secret{n % 3}")
        for n, (text, label) in enumerate(zip(texts, labels, strict=True))
    ]
    file = write_csv(tmp_path / "tickets.csv", rows, ("text", "label", "channel"))
    settings = {"categorical": "channel", "stop_words": ["food3"], "C": 7}
    runs.train(file, "run", **settings, **QUICK)
    text = Path("run/model/README.md").read_text("utf-8")
    answers = np.loadtxt("run/predictions.csv", str, delimiter=",")
    gold, predicted = (answers[1:, list(answers[0]).index(key)] for key in ("label", "predicted"))
    assert f"| accuracy | {accuracy_score(gold, predicted):.3f} | [" in text
    assert "240 train" in text and "`tickets.csv`" in text and "| `penalty.C` | `7" in text
    assert all(f"| `{label}` |" in text for label in labels)
    private = {*" ".join(texts).split(), "secret", str(tmp_path)}
    assert [word for word in private if word in text] == []
    runs.evaluate("run", file, **QUICK)
    assert Path("run/model/README.md").read_text("utf-8") == text


def test_the_card_counts_weak_slices_and_names_no_value_or_unknown_test_label(corpus, write_csv):
    texts, labels = corpus()
    header = "text", "label", "channel"
    rows = [(text, label, "mail") for text, label in zip(texts, labels, strict=True)]
    test = rows[:30] + [(f"unheard {'x' * n}", "confidential", "chat") for n in range(40)]
    files = write_csv("train.csv", rows[30:], header), write_csv("test.csv", test, header)
    with pytest.warns(DataWarning, match="confidential"):
        run = runs.train(files[0], "run", test=files[1], slices="channel", **QUICK)
    (mail,) = [scores for scores in run.evaluation.slices if scores.value == "mail"]
    text = Path("run/model/README.md").read_text("utf-8")
    assert f"| `channel` | 2 | 1 | 0.000 to {mail.accuracy:.3f} |" in text
    assert f"{len(run.evaluation.weak_slices)} slice" in text.split("## Limits")[1]
    for private in "chat", "confidential":
        assert private in run.summary() and private not in text


def test_the_summary_the_report_and_the_card_state_the_same_facts(corpus, write_csv):
    file = write_csv("rows.csv", zip(*corpus(lean=0.1), strict=True))
    run = runs.train(file, "run", positive="food", threshold=0.3, n_folds=2, **QUICK)
    facts = dict([*run.sections["answer"].parts[-1].facts, *run.sections["details"].parts[0].facts])
    page = html.unescape(Path("run/report.html").read_text("utf-8"))
    card = Path("run/model/README.md").read_text("utf-8").replace("`", '"')
    for name in "Rows", "Cross-validation", "Decision":
        assert all(facts[name] in text for text in (run.summary(), page, card)), name


def test_labels_stay_text(corpus, write_csv):
    texts, labels = corpus(topics=list("abcde"))
    labels = [MARKUP["abcde".index(label)] for label in labels]
    file = write_csv("rows.csv", zip(texts, labels, strict=True))
    decision = {"positive": MARKUP[0], "threshold": 0.3}
    runs.train(file, "run", **decision, **QUICK)
    runs.train(file, "rejecting", out_of_scope=MARKUP[1], **QUICK)
    load("run").save("again")
    for folder in "run/model", "rejecting/model", "again":
        tokens = parsed(Path(folder, "README.md").read_text("utf-8"))
        assert {token.type for token in tokens} == {"text", "code_inline"}
        assert set(MARKUP) <= {token.content for token in tokens if token.type == "code_inline"}


def test_an_estimator_says_what_it_knows(corpus, problem):
    features = TextVectorizer(vocabulary=["food1", "sport1"])
    model = TextClassifier(features=features, positive="food", threshold=0.25).fit(*corpus())
    model.model_.details.few_labels = {
        "name_weight": 2.0,
        "unlabelled_texts": 1200,
        "unlabelled_used": True,
    }
    model.model_.settings.encoder = "/home/someone/encoders/mine"
    model.save("text")
    text = Path("text/README.md").read_text("utf-8")
    assert "no score" in text and re.search(r"`food`.* 0\.25", text) and "food1" not in text
    assert "names or descriptions" in text and "1,200 unlabelled texts" in text
    assert "`mine`" in text and "someone" not in text
    LinearClassifier().fit(*problem()).save("matrix")
    assert "40 from a matrix" in Path("matrix/README.md").read_text("utf-8")


def test_an_edited_card_loads_and_is_never_lost(corpus):
    model, file = TextClassifier().fit(*corpus()), Path("saved/README.md")
    model.save("saved")
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    model.save("saved")
    for edited in file.read_text("utf-8").replace("Limits", "Our limits"), "My own notes":
        file.write_text(edited)
        assert load("saved").predict(["food1"]) == model.predict(["food1"])
        with pytest.raises(InputError, match=r"README\.md"):
            model.save("saved")
        assert file.read_text("utf-8") == edited
    file.unlink()
    load("saved").save("saved")
    assert file.is_file()


def test_the_pinned_models_get_a_card_when_they_are_saved_again():
    pinned = sorted(Path(__file__).parents[1].glob("release/saved/*/models/**/model.json"))
    pinned = [file.parent for file in pinned if "encoder" not in file.parent.name]
    assert len(pinned) > 10
    for number, source in enumerate(pinned):
        folder = shutil.copytree(source, Path(str(number)), ignore=lambda *_: ["expected.json"])
        storage.save(storage.load(folder), folder)
        assert "## Labels" in (folder / "README.md").read_text("utf-8") or source.name.startswith(
            "small"
        )


def test_a_card_with_many_labels_is_cut_to_fit_a_size_limit(corpus, write_csv):
    texts, labels = corpus(600, [f"topic_{letter}_" for letter in "abcdefghijklmnopqrstuvwxyz"])
    file = write_csv("rows.csv", zip(texts, labels, strict=True))
    run = runs.train(file, "run", max_megabytes=0.03, **QUICK)
    size = sum(file.stat().st_size for file in Path("run/model").iterdir())
    assert size == round(run.metrics["size"]["megabytes"] * 1e6) <= 30_000
    text = Path("run/model/README.md").read_text("utf-8")
    assert "| accuracy |" in text and "of 26." in text
    load("run").save("run/model")


@pytest.mark.parametrize(
    "path", ["/home/me/a.csv", "C:\\Users\\me\\a.csv", "https://me:key@host/b/a.csv?token=c/d"]
)
def test_a_file_is_named_without_its_place(path):
    assert file_name(path) == "a.csv"
