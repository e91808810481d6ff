"""Labels in levels get one path that training saw, a score for each level, and sure parents."""

import json

import numpy as np
import pandas as pd
import pytest

from textclf_torch import TextClassifier, load, runs
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.errors import InputError
from textclf_torch.serving.export.predict import Classifier

COLUMNS = "data.label=[topic,subtopic]"
SUBTOPICS = {"food": ("soup", "query"), "sport": ("golf", "query"), "travel": ("train", "boat")}


def table_of(corpus, n_rows, seed):
    """The words give the topic away, but only half of the texts say anything of the subtopic."""
    texts, topics = corpus(n_rows, lean=0.7, seed=seed)
    random = np.random.default_rng(seed + 100)
    subtopics = [SUBTOPICS[topic][random.integers(2)] for topic in topics]
    hints = [name if random.random() < 0.5 else "" for name in subtopics]
    texts = [f"{text} {hint}" for text, hint in zip(texts, hints, strict=True)]
    table = pd.DataFrame({"text": texts, "topic": topics, "subtopic": subtopics})
    return table.assign(path=table.topic + " > " + table.subtopic)


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("levels")
    for seed, name in enumerate(["train", "test"]):
        table_of(corpus, 1500, seed).to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def files(folder):
    return f"data.train={folder}/train.csv", f"data.test={folder}/test.csv"


@pytest.fixture(scope="module")
def cautious(train, files):
    return train(*files, COLUMNS, "decision.target_accuracy=0.93")


def test_columns_give_valid_paths_and_a_score_for_each_level(run, train, folder, files):
    result = train(*files, COLUMNS)
    test = pd.read_csv(folder / "test.csv")
    predicted = pd.Series(load(result.folder).predict(test.text))
    assert set(predicted) == set(test.path)
    scores = result.metrics["test"]
    on_topics = np.mean(predicted.str.split(" > ").str[0] == test.topic)
    assert scores["levels"]["topic"]["accuracy"] == pytest.approx(on_topics)
    assert scores["levels"]["subtopic"]["accuracy"] == pytest.approx(scores["accuracy"])
    assert on_topics > scores["accuracy"] + 0.1 and '"topic" has test accuracy' in result.out
    again = run("evaluate", f"model={result.folder}", files[1], folder="again")
    assert again.metrics["test"]["levels"] == scores["levels"]


def test_paths_in_one_cell_give_the_same_model_however_they_are_spaced(
    train, folder, files, tmp_path
):
    table = pd.read_csv(folder / "train.csv")
    table["path"] = table.path.mask(table.index % 3 == 0, table.path.str.replace(" > ", ">"))
    table.to_csv(tmp_path / "paths.csv", index=False)
    options = "data.label=path", "data.level_separator=' > '"
    result = train(f"data.train={tmp_path}/paths.csv", files[1], *options)
    assert list(result.metrics["test"]["levels"]) == ["1", "2"]
    np.testing.assert_array_equal(
        load(result.folder).coef_, load(train(*files, COLUMNS).folder).coef_
    )


def test_an_unsure_row_gets_its_parent_and_both_kinds_of_answer_meet_the_target(
    run, cautious, folder
):
    test = pd.read_csv(folder / "test.csv")
    rows = run("predict", f"model={cautious.folder}", f"input={folder}/test.csv").rows
    answers = pd.Series([row["predicted"] for row in rows])
    is_path, is_parent = answers.str.contains(">"), answers.isin(SUBTOPICS)
    assert is_path.mean() > 0.3 and is_parent.mean() > 0.3
    assert (answers == test.path)[is_path].mean() >= 0.93
    assert (answers == test.topic)[is_parent].mean() >= 0.93
    levels = cautious.metrics["test"]["levels"]
    assert levels["topic"]["answered"] == pytest.approx((is_path | is_parent).mean())
    assert levels["subtopic"]["answered"] == pytest.approx(is_path.mean())
    model = load(cautious.folder)
    assert [answer or "" for answer in model.predict(test.text)] == answers.tolist()
    assert all(">" in answer for answer in model.predict(test.text, min_confidence=0))


def test_parents_are_given_even_if_no_whole_path_is_ever_sure(corpus):
    texts, topics = corpus(900, lean=0.7)
    paths = [f"{topic}/{'ab'[row % 2]}" for row, topic in enumerate(topics)]
    model = TextClassifier(level_separator="/", target_accuracy=0.9).fit(texts, paths)
    new_texts, new_topics = corpus(300, lean=0.7, seed=1)
    assert np.mean(model.predict(new_texts) == new_topics) > 0.9


@pytest.mark.slow
def test_the_export_gives_the_same_parents(cautious, folder, tmp_path):
    texts = pd.read_csv(folder / "test.csv").text[:60].tolist()
    exported = Classifier(runs.export(cautious.folder, tmp_path / "export").folder)
    expected = load(cautious.folder).predict_table(texts).to_dict()
    answers = exported.predict_batch(texts)
    assert [answer["predicted"] for answer in answers] == expected["predicted"]
    assert [x["confidence"] for x in answers] == pytest.approx(expected["confidence"], abs=1e-5)
    assert json.loads((tmp_path / "export" / "export.json").read_text("utf-8"))["parents"]


def test_columns_of_tags_stay_tags(folder, write_csv, tmp_path):
    def read(path, **options):
        return read_corpus(path, ReadOptions(label=["topic", "subtopic"], **options), training=True)

    assert read(folder / "train.csv", multilabel=True).multilabel
    rows = [("one", "red", "blue"), ("two", "blue", "green"), ("three", "green", "red")]
    assert read(write_csv(tmp_path / "tags.csv", rows, ("text", "topic", "subtopic"))).multilabel


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"label": ["topic", "subtopic"], "streaming": True}, "levels"),
        ({"label": "path", "level_separator": ">", "streaming": True}, "level_separator"),
        ({"label": "path", "level_separator": "/"}, "No label contains"),
        ({"label": "path", "level_separator": ">", "multilabel": True}, "multilabel"),
        ({"label": ["topic", "path"]}, "separates the levels"),
    ],
)
def test_what_cannot_work_is_refused_by_name(folder, settings, named):
    with pytest.raises(InputError, match=named):
        runs.train(folder / "train.csv", "run", **settings)
