"""`model=auto` runs a slow encoder only on unsure texts. The limits are lowered to make it slow."""

import numpy as np
import pytest

from tests.fixtures.exports import assert_same
from textclf_torch import TextClassifier, load, runs
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.features.base import Inputs
from textclf_torch.features.encoder.encoding import Encoder
from textclf_torch.features.encoder.gate import gate_openness
from textclf_torch.serving.export.predict import Classifier
from textclf_torch.settings.fit import TextSettings
from textclf_torch.training import featurizing
from textclf_torch.training.auto import encoder_shortcuts
from textclf_torch.training.rows import LabelledRows

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SETTINGS = {"model": "auto", "encoder": NAME, "encoder_precision": "float32", "device": "cpu"}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _every_encoder_is_slow():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(featurizing, "_MIN_SHORTCUT_ROWS", 100)
        patch.setattr(featurizing, "_MIN_SHORTCUT_WORK", 0)
        patch.setattr(encoder_shortcuts, "_MAX_TOKENS", 12)
        yield


def described(n_rows, n_classes, seed):
    """Make texts that end in an animal, a fruit or a vehicle, most of them rare."""
    groups = [
        "dog cat horse cow sheep goat pig lion tiger bear wolf fox deer rabbit mouse monkey zebra "
        "camel otter badger donkey leopard panda squirrel",
        "apple pear plum peach cherry grape lemon lime mango melon banana orange apricot fig kiwi "
        "papaya berry coconut guava pineapple raspberry strawberry olive date",
        "car bus truck van train tram bicycle scooter taxi lorry tractor motorcycle ferry boat "
        "ship jeep wagon plane helicopter subway yacht sedan canoe limousine",
    ][:n_classes]
    random = np.random.default_rng(seed)
    labels = random.integers(n_classes, size=n_rows)
    filler = ["so", "then", "we", "saw", "it", "was", "there", "one", "more", "and", "the", "old"]
    texts = []
    for label in labels:
        words = groups[label].split()
        rank = min(random.zipf(1.3), len(words)) - 1 if seed == 0 else random.integers(len(words))
        texts.append(" ".join([*random.choice(filler, random.integers(4, 16)), words[rank]]))
    return texts, labels


@pytest.fixture(scope="module", params=[2, 3])
def fitted(request):
    model = TextClassifier(**SETTINGS).fit(*described(150, request.param, 0))
    return model, described(200, request.param, 1)


def test_a_gate_opens_gradually_as_the_two_best_scores_draw_level():
    scores = np.array([[5, 0, 1], [3, 0, 1], [2.75, 0, 1], [2.5, 0, 1], [1, 0, 1]])
    assert gate_openness(scores, 2.0).tolist() == [0, 0, 0.5, 1, 1]
    assert gate_openness(np.array([[-1.75], [3.0]]), 2.0).tolist() == [0.5, 0]
    assert not gate_openness(scores, 0.0).any()


def test_only_unsure_texts_are_encoded_whatever_their_batch(fitted, monkeypatch):
    model, (texts, _) = fitted
    encoded, vectors = [], Encoder.vectors
    monkeypatch.setattr(
        Encoder, "vectors", lambda e, part: encoded.extend(part) or vectors(e, part)
    )
    together = model.decision_function(texts)
    openness = model.model_.with_gate(Inputs(texts)).prepared["gate"]
    assert 0 < len(encoded) == np.count_nonzero(openness) < len(texts)
    singly = np.concatenate([model.decision_function([text]) for text in texts[:30]])
    np.testing.assert_allclose(singly, together[:30], atol=1e-4)


def test_the_second_opinion_corrects_mistakes(shared_data):
    train, test = (
        read_corpus(shared_data / f"trec/{part}.csv", ReadOptions(), training=False)
        for part in ("train", "test")
    )
    rows = train.texts[:600], train.labels[:600]
    plain = TextClassifier(model="auto").fit(*rows)
    gated = TextClassifier(**SETTINGS | {"encoder": "small"}).fit(*rows)
    assert 0 < gated.search_["encoder"]["share"] < 0.8
    assert gated.score(test.texts, test.labels) > plain.score(test.texts, test.labels) + 0.01


def test_explanations_add_up_on_both_sides_of_the_gate(fitted):
    model, (texts, _) = fitted
    openness = model.model_.with_gate(Inputs(texts)).prepared["gate"]
    scores = model.decision_function(texts).reshape(len(texts), -1)[:, -1]
    for row in openness.argmin(), openness.argmax(), np.abs(openness - 0.5).argmin():
        explained = model.explain(texts[row], model.classes_[-1])
        assert explained.score == pytest.approx(scores[row], abs=1e-4)


def test_the_saved_model_and_its_export_give_the_same_answers(fitted, tmp_path):
    model, (texts, _) = fitted
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(texts), model.predict_proba(texts), atol=1e-6)
    done = runs.export(tmp_path / "model", tmp_path / "export")
    answers = Classifier(done.folder).predict_batch(texts, True)
    assert_same(answers, model.model_.predict(Inputs(texts)))


def test_the_encoder_reads_the_start_and_the_end(fitted):
    encoder = fitted[0].model_.encoder_block.encoder
    long = "one two three four five six seven eight nine ten red green blue pink gold grey"
    kept = "one two three eight nine ten red green blue pink gold grey"
    np.testing.assert_allclose(*encoder.vectors([long, kept]), atol=1e-5)
    spans = encoder.token_parts(long)[1]
    assert " ".join(long[start:end] for start, end in spans if end) == kept


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"target_accuracy": 0.9}, True),
        ({"encoder_shortcuts": False}, False),
        ({"model": "svm"}, False),
        ({"target_recall": 0.9}, False),
        ({"max_megabytes": 1}, False),
    ],
)
def test_shortcuts_are_taken_only_where_they_suit_the_fit(settings, expected):
    texts, labels = described(150, 2, 0)
    rows = LabelledRows.of(Inputs(texts), labels)
    assert (
        featurizing.takes_encoder_shortcuts(TextSettings(**SETTINGS | settings), rows) == expected
    )


def test_the_command_takes_them_in_folds_and_with_columns(train, write_csv, tmp_path):
    texts, labels = described(300, 2, 0)
    rows = [(text, label, len(text)) for text, label in zip(texts, labels, strict=True)]
    write_csv(tmp_path / "rows.csv", rows, ("text", "label", "size"))
    options = "model=auto", f"encoder.model={NAME}", "cv.folds=2", "data.numeric=size"
    result = train(f"data.train={tmp_path}/rows.csv", *options, "trainer.device=cpu")
    assert "least sure of" in result.out
    assert result.metrics["cv"]["accuracy"] > 0.8 and result.metrics["test"]["accuracy"] > 0.8
