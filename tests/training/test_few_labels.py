"""Learning from label names and unlabelled texts, with a real encoder on the bundled sample."""

import csv
import warnings

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from textclf_torch import TextClassifier, load
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.features.base import Inputs
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training.few_labels import neighbours
from textclf_torch.training.few_labels.preparing import label_texts, learner_for
from textclf_torch.training.rows import LabelledRows

pytestmark = pytest.mark.filterwarnings("ignore:.*no labelled rows")


@pytest.fixture(scope="module")
def parts(sample):
    """The labelled pairs to draw from, the unlabelled texts, and the test texts and labels."""
    return (
        sample[:220],
        [text for text, _ in sample[:220]],
        *map(list, zip(*sample[220:], strict=True)),
    )


def first(pairs, n_rows):
    """Return the texts and labels of each class's first rows."""
    labels = [label for _, label in pairs]
    kept = [pair for row, pair in enumerate(pairs) if labels[:row].count(pair[1]) < n_rows]
    return tuple(map(list, zip(*kept, strict=True)))


def classifier(**settings):
    return TextClassifier(**{"model": "auto", "encoder": "small"} | settings)


@pytest.mark.parametrize(
    ("names", "descriptions", "expected"),
    [
        (["card_arrival", "topUp/failed"], {}, ["card arrival", "top Up failed"]),
        (["comp.sys.mac", "e-mail"], {}, ["comp sys mac", "e mail"]),
        (["0", "1"], {"1": "a complaint"}, ["", "a complaint"]),
        (["LABEL_0", "class 1", "yes"], {}, ["", "", ""]),
        (["ABBR", "DESC", "LOC"], {}, ["", "", ""]),
        (["HR", "sales", "legal"], {"sales": "quotes"}, ["HR", "sales: quotes", "legal"]),
        (["好", "差评"], {}, ["好", "差评"]),
    ],
)
def test_a_name_becomes_words_and_a_code_becomes_nothing(names, descriptions, expected):
    assert label_texts(names, descriptions) == expected


@pytest.mark.slow
def test_names_alone_train_a_model_that_warns_and_saves(parts, tmp_path):
    _, _, texts, labels = parts
    with pytest.warns(DataWarning, match="no labelled rows"):
        model = classifier().fit(label_names=sorted(set(labels)))
    assert model.score(texts, labels) > 2 / len(set(labels))
    model.save(tmp_path / "model")
    np.testing.assert_allclose(
        load(tmp_path / "model").predict_proba(texts), model.predict_proba(texts), atol=1e-5
    )


@pytest.mark.slow
def test_unlabelled_texts_improve_on_the_names(parts):
    _, unlabelled, texts, labels = parts
    names = sorted(set(labels))
    alone = classifier().fit(label_names=names).score(texts, labels)
    assert classifier().fit(label_names=names, unlabelled=unlabelled).score(texts, labels) > alone


@pytest.mark.slow
def test_codes_are_refused_without_rows_and_descriptions_stand_in_for_them(parts):
    _, _, texts, labels = parts
    names = sorted(set(labels))
    with pytest.raises(InputError, match=r'"0", "1".*`label_names`'):
        classifier().fit(label_names=range(len(names)))
    by_name = classifier().fit(label_names=names).predict(texts)
    by_code = classifier().fit(label_names=dict(enumerate(names))).predict(texts)
    assert [names[code] for code in by_code] == list(by_name)


@pytest.mark.slow
def test_the_rows_decide_how_much_a_name_counts(parts):
    texts, labels = first(parts[0], 4)
    names = sorted(set(labels))
    right = classifier().fit(texts, labels).model_.details.few_labels
    assert right["name_weight"] > 0.5
    swapped = [names[names.index(label) - 1] for label in labels]
    wrong = classifier().fit(texts, swapped, label_names=names).model_.details.few_labels
    assert wrong["name_weight"] == 0


@pytest.mark.slow
def test_names_that_predict_every_row_get_the_full_weight_however_few_the_rows():
    texts, labels = ["My parcel is late", "The invoice is wrong"], ["delivery", "billing"]
    assert classifier().fit(texts, labels).model_.details.few_labels["name_weight"] == 8


@pytest.mark.slow
def test_a_label_with_no_rows_is_learnt_from_its_name(parts):
    pairs, _, texts, labels = parts
    rows = first([pair for pair in pairs if pair[1] != "delivery"], 2)
    with pytest.warns(DataWarning, match='"delivery"'):
        model = classifier().fit(*rows, label_names=sorted(set(labels)))
    delivery = np.array(labels) == "delivery"
    assert (model.predict(texts)[delivery] == "delivery").mean() > 1 / len(set(labels))


@pytest.mark.slow
def test_a_large_class_and_texts_of_no_class_swallow_no_small_class(parts):
    pairs, _, texts, labels = parts
    rare = {"delivery", "returns"}
    uneven = [text for text, label in pairs if label not in rare] + first(pairs, 7)[0]
    strays = [f"The {bird} nests in {place}" for bird in ("owl", "wren") for place in "ABCDEFGH"]
    predicted = classifier().fit(*first(pairs, 2), unlabelled=uneven + strays).predict(texts)
    assert np.mean(predicted == labels) > 0.7
    assert all(np.mean(predicted[np.array(labels) == label] == label) > 0.3 for label in rare)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"model": "logistic"}, {"encoder_distill": True}])
def test_no_fold_learns_its_held_out_labels_and_only_real_rows_are_held_out(parts, settings):
    """On random labels, any leak through the model's own labels would support the target."""
    _, unlabelled, _, _ = parts
    labels = np.random.default_rng(0).choice(["billing", "delivery"], 60).tolist()
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        model = classifier(target_accuracy=0.85, **settings)
        model.fit(unlabelled[:60], labels, unlabelled=unlabelled)
    assert model.model_.details.unsupported_targets
    assert model.model_.details.few_labels["unlabelled_texts"] == 160


@pytest.mark.slow
def test_copies_of_rows_and_of_validation_rows_are_not_unlabelled_texts(parts):
    pairs, unlabelled, texts, labels = parts
    row_texts, row_labels = first(pairs, 2)
    given = [*unlabelled, *unlabelled[:9], *(f" {text.upper()}" for text in texts), ""]
    rows = LabelledRows.of(Inputs(row_texts), row_labels).with_texts(None, Inputs(given))
    validation = LabelledRows.of(Inputs(texts), labels)
    _, learner = learner_for(TextSettings(encoder="small"), rows, validation)
    assert learner.unlabelled.texts == [text for text in unlabelled if text not in row_texts]


@pytest.mark.slow
def test_several_labels_take_names_and_a_student_but_no_spreading(parts):
    pairs, unlabelled, texts, labels = parts
    rows, tags = first(pairs, 6)
    tags = [[tag, "question"] if "?" in row else [tag] for row, tag in zip(rows, tags, strict=True)]
    with pytest.raises(InputError, match="`unlabelled`"):
        classifier().fit(rows, tags, unlabelled=unlabelled)
    student = classifier(encoder_distill=True).fit(rows, tags, unlabelled=unlabelled)
    assert student.model_.encoder_block is None
    predicted = student.predict_table(texts).names
    assert np.mean([label in row for label, row in zip(labels, predicted, strict=True)]) > 0.5


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({"encoder": None}, {"label_names": ["a b", "c d"]}, "`label_names`.*encoder"),
        (
            {"encoder_distill": True},
            {"label_names": ["cats", "dogs"]},
            "`encoder_distill`.*`unlabelled`",
        ),
        ({"target_accuracy": 0.9}, {"label_names": ["cats", "dogs"]}, "`target_accuracy`"),
        ({}, {"label_names": "names.csv"}, "`label_names`.*list"),
        (
            {},
            {"label_names": ["cats", "dogs"], "unlabelled": ["", " "]},
            r"\b2 (unlabelled )?texts",
        ),
        ({}, {"label_names": ["cats"]}, "one class"),
        ({}, {"unlabelled": ["a cat"]}, r"\by\b"),
    ],
)
def test_what_cannot_be_learnt_from_is_refused(settings, given, message):
    with pytest.raises(InputError, match=message):
        classifier(**settings).fit(**given)


@pytest.fixture(scope="module")
def clusters():
    random = np.random.default_rng(0)
    points = random.normal(size=(40, 24))[random.integers(40, size=3000)]
    points += 0.4 * random.normal(size=points.shape)
    exact = NearestNeighbors(n_neighbors=10, metric="cosine").fit(points).kneighbors()[1]
    return torch.tensor(points, dtype=torch.float32), exact


def share_found(nearest, exact):
    return np.mean([len({*a} & {*b}) for a, b in zip(nearest.tolist(), exact, strict=True)]) / 10


def test_neighbours_found_in_blocks_are_scikit_learns(clusters, monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK", 100_000)
    assert share_found(neighbours.nearest_neighbours(clusters[0], 10, 0), clusters[1]) > 0.999


def test_trees_find_most_neighbours_and_none_twice(clusters, monkeypatch):
    monkeypatch.setattr(neighbours, "_EXACT_ROWS", 500)
    monkeypatch.setattr(neighbours, "_LEAF_ROWS", 400)
    nearest = neighbours.nearest_neighbours(clusters[0], 10, 0)
    assert share_found(nearest, clusters[1]) > 0.9
    assert all(len({row, *near}) == 11 for row, near in enumerate(nearest.tolist()))


def test_the_graph_averages_over_neighbours_even_among_equal_rows():
    graph = neighbours.neighbour_graph(torch.ones(3, 4), 10, 0)
    assert (graph @ torch.tensor([[2.0], [4.0], [6.0]])).ravel().tolist() == [5, 4, 3]


def test_neighbours_share_a_class_and_not_just_a_phrasing():
    random = np.random.default_rng(0)
    classes, vectors = np.arange(300) % 10, random.normal(0, 0.1, (300, 64))
    vectors[np.arange(300), classes] += 0.4
    vectors[:, 60:] = random.normal(0, 1, (300, 4))
    plain = torch.tensor(vectors, dtype=torch.float32)
    whitened = neighbours.whitened_within_classes(plain, torch.tensor(classes))
    before, after = (
        np.mean(classes[neighbours.nearest_neighbours(points, 5, 0)] == classes[:, None])
        for points in (plain, whitened)
    )
    assert after > before + 0.1


def test_whitening_keeps_the_angles_of_texts_that_are_each_a_class():
    vectors = torch.tensor(np.random.default_rng(0).normal(0, 0.25, (3, 16)), dtype=torch.float32)
    whitened = neighbours.whitened_within_classes(vectors, torch.arange(3))
    torch.testing.assert_close(whitened @ whitened.T * 5, vectors @ vectors.T, atol=0.01, rtol=0)


@pytest.mark.slow
def test_short_names_are_used_with_advice_to_describe_them():
    with pytest.warns(DataWarning, match='"no", "w2", "yes".*`label_names`'):
        model = classifier().fit(label_names=["yes", "no", "w2", "billing"])
    assert list(model.predict(["yes", "no", "my w2 form"])) == ["yes", "no", "w2"]


@pytest.mark.slow
def test_unlabelled_texts_of_mostly_one_class_do_no_harm(shared_data):
    with open(shared_data / "trec" / "train.csv", encoding="utf-8", newline="") as file:
        pairs = [(row["text"], row["label"]) for row in csv.DictReader(file)][:2500]
    test, rows, rest = zip(*pairs[:500], strict=True), first(pairs[500:1000], 5), pairs[1000:]
    unlabelled = [text for n, (text, label) in enumerate(rest) if label == "HUM" or n % 40 == 0]
    texts, labels = map(list, test)

    def accuracy(unlabelled=None, **settings):
        return TextClassifier(**settings).fit(*rows, unlabelled=unlabelled).score(texts, labels)

    assert accuracy(unlabelled, encoder="small") >= accuracy(encoder="small") - 0.01
    assert accuracy(unlabelled, encoder="small", encoder_distill=True) >= accuracy() - 0.01
