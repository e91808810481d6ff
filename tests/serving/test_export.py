"""An export must give the same answers as its model."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fixtures.exports import assert_same, known_characters
from textclf_torch import TextClassifier, TextVectorizer, export, runs
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.ngrams.tokenizer import Tokenizer
from textclf_torch.serving.export import folder as export_folder
from textclf_torch.serving.export import graph, vocabulary
from textclf_torch.serving.export.folder import write_export
from textclf_torch.serving.export.predict import Classifier, load_tokenizer
from textclf_torch.settings.ngrams import NgramSettings

EVERY_BLOCK = {"char_ngrams": (1, 4), "word_pairs": 3, "first_words": 2}
TEXTBOOK = {"idf": "textbook", "norm": None}
CASES = {
    "default": {},
    "auto": {"model": "auto"},
    "every block, abstaining": {"features": EVERY_BLOCK, "min_confidence": 0.6},
    "binary with a threshold": {"task": "binary", "positive": "no", "threshold": 0.9},
    "svm, abstaining for an accuracy": {"model": "svm", "calibrate": True, "target_accuracy": 0.75},
    "ovr with a threshold": {"model": "ovr", "positive": "billing", "threshold": 0.1},
    "multilabel, abstaining": {"task": "multilabel", "min_confidence": 0.6},
    "multilabel, often with none": {"task": "multilabel", "threshold": 0.9},
    "naive bayes": {"model": "naive_bayes"},
    "bernoulli": {"model": "naive_bayes", "variant": "bernoulli"},
    "nbsvm": {"model": "nbsvm"},
    "long n-grams alone": {"features": {"word_ngrams": (2, 10), "sublinear_tf": False}},
    "characters alone": {"features": {"word_ngrams": None, "char_ngrams": (4, 10)}},
    "stop words": {"features": EVERY_BLOCK | {"stop_words": ["The", "my", "is"], "min_df": 2}},
    "sklearn's tokens": {"features": EVERY_BLOCK | {"tokenizer": "sklearn", "lowercase": False}},
    "textbook": {"features": TEXTBOOK | {"word_pairs": 2, "first_words": 3}},
    "a vocabulary": {"features": {"vocabulary": ["parcel", "charged twice", "my order is", "?"]}},
    "emptied blocks": {"features": EVERY_BLOCK | {"select": "chi2", "select_k": 1}},
    "calibrated ovr": {"model": "ovr", "calibrate": True},
    "calibrated binary": {"task": "binary", "model": "svm", "calibrate": True},
    "small, multilabel": {"task": "multilabel", "max_megabytes": 0.008, "calibrate": True},
    "small, every block": {"features": EVERY_BLOCK, "max_megabytes": 0.008},
    "pca": {"features": {"reduce": "pca", "n_components": 10}},
}


def test_a_small_model_with_many_labels_gives_a_small_export(tmp_path):
    texts = [f"tag{n} word{n} filler{(n + k) % 7}" for n in range(300) for k in range(3)]
    labels = [text.split()[0] for text in texts]
    model = (
        TextClassifier(features=TextVectorizer(min_phrase_df=1), max_megabytes=0.03)
        .fit(texts, labels)
        .model_
    )
    with pytest.warns(DataWarning, match="`max_megabytes=0.03`"):
        done = write_export(model, tmp_path / "export")
    assert done.megabytes * 1e6 < model.weights.nbytes / 10
    texts += ["", "unknown"]
    assert_same(map(Classifier(done.folder).predict, texts), model.predict(Inputs(texts)))


@pytest.fixture(scope="module")
def abstaining(fit, tmp_path_factory):
    model = fit(features=EVERY_BLOCK, min_confidence=0.6)
    return model, write_export(model, tmp_path_factory.mktemp("export")).folder


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_export_gives_the_models_answers(case, fit, save, new_texts, tmp_path):
    model = fit(**CASES[case])
    assert (model.weight_step is not None) == ("small" in case)
    classifier = Classifier(runs.export(save(model), tmp_path).folder)
    answers = [classifier.predict(text, probabilities=True) for text in new_texts]
    expected = model.predict(Inputs(new_texts))
    assert_same(answers, expected)
    assert expected.answered.any() and expected.answered.all() != ("abstaining" in case)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)


def test_any_mix_of_awkward_characters_gives_the_models_probabilities(abstaining):
    model, classifier = abstaining[0], Classifier(abstaining[1])
    characters = "aΣΟΔ.'’İ房间ครับ \n\0\x85\xad\u0301\u200b\u200c\u200d\ufe0f"
    pieces = [*characters, "parcel", "my ", "ΟΔΟΣ"]
    pieces += "\U0001f44d\U0001f3fd\U0001f469\U0001f4bb\U0001f1eb\U0001f1f7"

    @settings(max_examples=150)
    @given(st.lists(st.sampled_from(pieces), max_size=12).map("".join))
    def check(text):
        expected = model.probabilities(Inputs([text]))[0]
        np.testing.assert_allclose(classifier.run(text)["probabilities"], expected, atol=1e-5)

    check()


def test_every_character_that_python_knows_is_normalised_and_tokenized_alike(tmp_path):
    tried = known_characters()
    text = " ".join(f"a{character}Σ" for character in tried)
    ours = Tokenizer(NgramSettings(), [])
    tokens = ours.tokens([text]).strings.decode()
    numbers = vocabulary.assign_ids(tokens)
    file = tmp_path / "words.json"
    file.write_text(json.dumps(vocabulary.word_tokenizer(ours, numbers)))
    ids = load_tokenizer(file).encode(text).ids
    assert [a for a, b in zip(tokens, ids, strict=True) if numbers[a] != b] == []


@pytest.mark.slow
def test_the_script_answers_each_line_without_this_package(abstaining, python):
    model, folder = abstaining
    texts = ["Where is my parcel?", "", "房间很干净", "a\rb\u2028c", "bad \ufffd byte"]
    given = "\ufeff" + "\r\n".join(texts)
    script = (
        "import runpy, sys; sys.modules.update(torch=None, textclf_torch=None, scipy=None); "
        f"runpy.run_path({str(folder / 'predict.py')!r}, run_name='__main__')"
    )
    with python("-c", script, LC_ALL="C", PYTHONUTF8="0") as child:
        out, err = child.communicate(given.encode().replace("\ufffd".encode(), b"\xff"))
    assert (child.returncode, err) == (0, b"")
    assert_same(map(json.loads, out.splitlines()), model.predict(Inputs(texts)))
    assert Classifier(folder).predict("half \ud83d") == Classifier(folder).predict("half \ufffd")


@pytest.mark.slow
def test_the_script_answers_a_line_while_its_input_stays_open(abstaining, python):
    model, folder = abstaining
    texts, answers = ["Where is my parcel?", "房间很干净"], []
    given = "".join(f"{text}\n" for text in texts).encode()
    with python(folder / "predict.py") as child, ThreadPoolExecutor(1) as reader:
        try:
            # The first write ends in the middle of the second line, and of a character.
            for part in given[:-3], given[-3:]:
                child.stdin.write(part)
                child.stdin.flush()
                answers.append(json.loads(reader.submit(child.stdout.readline).result(60)))
        finally:
            child.stdin.close()
    assert_same(answers, model.predict(Inputs(texts)))


def test_a_program_needs_only_the_tokenizers_that_inputs_names(abstaining):
    model, folder = abstaining
    description, text = json.loads((folder / "export.json").read_bytes()), "I was charged twice"
    assert description["inputs"] == {
        "input_ids": "tokenizer.json",
        "character_ids": "characters.json",
    }
    feeds = {
        name: np.array(load_tokenizer(folder / file).encode(text).ids)
        for name, file in description["inputs"].items()
    }
    names = ["predicted", "confidence", "answered", "no_known_feature", "probabilities"]
    predicted, *_, probabilities = onnxruntime.InferenceSession(folder / "model.onnx").run(
        names, feeds
    )
    assert description["labels"][predicted] == model.predict(Inputs([text])).names[0]
    np.testing.assert_allclose(probabilities, model.probabilities(Inputs([text]))[0], atol=1e-5)


@pytest.mark.slow
def test_exporting_without_an_encoder_needs_no_torch(with_columns, save, python, tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, onnxscript=None); "
        "from textclf_torch import export; sys.exit(export.main(sys.argv[1:]))"
    )
    with python("-c", script, f"model={save(with_columns)}", f"output={tmp_path}/out") as child:
        out, err = child.communicate()
    assert (child.returncode, err) == (0, b"") and b"rows.jsonl" in out


@pytest.mark.slow
def test_the_node_example_gives_the_models_answers(abstaining, fit, new_texts, tmp_path, node):
    tagger, rows = fit("multilabel", threshold=0.9), Inputs(new_texts)
    for model, folder in abstaining, (tagger, write_export(tagger, tmp_path).folder):
        assert_same(node(folder, rows), model.predict(rows))


@pytest.mark.parametrize(
    ("features", "named"),
    [
        ({"n_buckets": 64}, "`n_buckets`"),
        ({"token_pattern": r"\w+", "patterns": {"sum": r"\d"}}, "`token_pattern`.*`patterns`"),
        (TEXTBOOK | {"char_ngrams": (2, 3)}, "`char_ngrams`.*textbook"),
    ],
)
def test_settings_with_no_exact_form_are_refused_by_name(fit, features, named, tmp_path):
    with pytest.raises(InputError, match=named):
        write_export(fit(features=features), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_int8_is_refused_for_a_model_with_no_encoder(model, save, tmp_path, capsys):
    assert export.main([f"model={save(model)}", f"output={tmp_path}", "precision=int8"]) == 1
    assert "precision=int8" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"`input`.*int8"):
        runs.export(save(model), tmp_path, input="texts.csv")
    assert not any(tmp_path.iterdir())


def test_a_model_too_large_for_one_file_is_refused(model, tmp_path, monkeypatch):
    monkeypatch.setattr(export_folder, "MAX_WEIGHTS", model.weights.size - 1)
    with pytest.raises(InputError, match=f"{model.weights.size:,} weights"):
        write_export(model, tmp_path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"temperature": 1.01}, "probability"), ({"min_confidence": 0.9}, "'predicted': None")],
)
def test_a_failed_check_keeps_the_earlier_export(model, tmp_path, monkeypatch, fault, message):
    folder = write_export(model, tmp_path / "out").folder
    before, convert = (folder / "model.onnx").read_bytes(), graph.convert
    faulty = replace(model, decision=replace(model.decision, **fault))
    monkeypatch.setattr(graph, "convert", lambda _: convert(faulty))
    with pytest.raises(InputError, match=message):
        write_export(model, folder)
    assert (folder / "model.onnx").read_bytes() == before
    assert list(tmp_path.iterdir()) == [folder]


def test_a_graph_that_onnx_runtime_cannot_run_is_refused(model, tmp_path, monkeypatch):
    broken, tokenizers = graph.convert(model)
    broken.graph.node[0].op_type = "Unheard"
    monkeypatch.setattr(graph, "convert", lambda _: (broken, tokenizers))
    with pytest.raises(InputError, match="Unheard"):
        write_export(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_replaces_an_export_and_nothing_else(model, abstaining, save, tmp_path, capsys):
    saved, folder = save(model), shutil.copytree(abstaining[1], tmp_path / "données (1)")
    assert export.main([f"model={saved}", f"output={folder}"]) == 0
    assert str(folder / "predict.py") in capsys.readouterr().out
    names = {"model.onnx", "tokenizer.json", "export.json", "predict.py", "README.md"}
    assert {file.name for file in folder.iterdir()} == names
    (folder / "notes.txt").write_text("mine")
    (empty_file := tmp_path / "empty").touch()
    for output in folder, folder / "notes.txt", empty_file, saved, saved / "inside", saved.parent:
        assert export.main([f"model={saved}", f"output={output}"]) == 1
        assert str(output) in capsys.readouterr().err
    assert export.main([f"model={saved}", f"output={folder}", "overwrite=true"]) == 1
    assert (folder / "notes.txt").read_text("utf-8") == "mine"
    assert export.main([f"model={saved}"]) == 1
    assert "output=DIR" in capsys.readouterr().err


def test_a_missing_extra_is_named(model, save, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"onnx.*\[export\]"):
        runs.export(save(model), tmp_path)
