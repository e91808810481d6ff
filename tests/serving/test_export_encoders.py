"""An export with an encoder gives the answers of the model in float32, however it is run."""

import json
import shutil

import numpy as np
import onnx
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.fixtures.commands import SMALL_SAMPLE
from tests.fixtures.exports import as_json_lines, assert_same
from textclf_torch import TextClassifier, export, runs
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.encoder import source
from textclf_torch.serving.export import folder as export_folder
from textclf_torch.serving.export.folder import RealRows, write_export
from textclf_torch.serving.export.predict import Classifier

NAME = "sentence-transformers/all-MiniLM-L6-v2"
pytestmark = pytest.mark.filterwarnings("ignore::textclf_torch.errors.DataWarning")


@pytest.fixture(scope="module")
def rows(new_texts):
    texts = [*new_texts[80:], "late " * 255, "[SEP] ΟΔΟΣ", "\U0001f44d" + " " * 9595 + "parcel"]
    stars = [(1, 5, None)[n % 3] for n in range(len(texts))]
    return Inputs(texts, columns={"stars": stars, "shop": [str(rating) for rating in stars]})


@pytest.fixture(scope="module")
def real(corpus, save, tmp_path_factory):
    """A model trained in bfloat16, as it predicts in float32, and its export."""
    texts, labels = (part[:100] for part in corpus)
    table = {"text": texts, "stars": [1, 2, 4, 5] * 25, "shop": ["1", "5"] * 50}
    encoder = {"encoder_prefix": "topic: ", "encoder_max_tokens": 300}
    settings = {"numeric": "stars", "categorical": "shop", "encoder_precision": "bfloat16"}
    model = TextClassifier(encoder=NAME, **encoder, **settings).fit(table, labels).model_
    done = runs.export(save(model), tmp_path_factory.mktemp("encoder"))
    model.encoder_block.encoder.precision = "float32"
    return model, done


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(source.locate(NAME, None).folder)


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    torch.manual_seed(0)
    layers = [modules.StaticEmbedding(tokenizer(), embedding_dim=32)]
    folder = str(tmp_path_factory.mktemp("static"))
    SentenceTransformer(modules=layers).save(folder, create_model_card=False)
    return folder


@pytest.mark.slow
def test_a_real_encoder_gives_the_float32_models_answers_singly_and_in_a_batch(real, rows):
    model, done = real
    classifier = Classifier(done.folder)
    answers = classifier.predict_batch(rows.texts, True, rows.columns)
    assert_same(answers, model.predict(rows))
    singly = [classifier.predict(x["text"], True, x) for x in map(json.loads, as_json_lines(rows))]
    assert [x["confidence"] for x in singly] == pytest.approx([x["confidence"] for x in answers])
    assert done.agreement is None and done.largest_difference < 1e-4
    onnx.checker.check_model(done.folder / "encoder.onnx", full_check=True)
    assert b"site-packages" not in (done.folder / "encoder.onnx").read_bytes()


@pytest.mark.slow
def test_the_graphs_vectors_are_those_of_sentence_transformers(real, new_texts):
    classifier, texts = Classifier(real[1].folder), new_texts[:20]
    ids = [classifier.encoder_tokenizer.encode(f"topic: {text}").ids for text in texts]
    feeds = {"ids": np.concatenate(ids), "lengths": np.array(list(map(len, ids)))}
    (vectors,) = classifier.encoder_session.run(["vectors"], feeds)
    peer = SentenceTransformer(str(source.locate(NAME, None).folder), device="cpu")
    np.testing.assert_allclose(vectors[:, :384], peer.encode(texts, prompt="topic: "), atol=1e-5)


@pytest.mark.slow
def test_the_script_and_the_node_example_run_an_encoder_with_columns(real, rows, python, node):
    model, done = real
    script = (
        "import runpy, sys; sys.modules.update(torch=None, textclf_torch=None, transformers=None); "
        f"runpy.run_path({str(done.folder / 'predict.py')!r}, run_name='__main__')"
    )
    with python("-c", script) as child:
        out, err = child.communicate("\n".join(as_json_lines(rows)).encode())
    assert (child.returncode, err) == (0, b"")
    expected = model.predict(rows)
    assert_same(map(json.loads, out.splitlines()), expected)
    assert_same(node(done.folder, rows), expected)


@pytest.mark.slow
def test_int8_is_small_reports_its_agreement_and_ignores_the_batch(real, rows, tmp_path):
    model, exact = real
    done = write_export(model, tmp_path, precision="int8", real_rows=RealRows(rows, "new.csv"))
    assert done.megabytes < 0.3 * exact.megabytes
    classifier, expected = Classifier(tmp_path), model.predict(rows)
    answers = classifier.predict_batch(rows.texts, True, rows.columns)
    same = np.mean([x["predicted"] == y for x, y in zip(answers, expected.served, strict=True)])
    probabilities = [list(answer["probabilities"].values()) for answer in answers]
    difference = np.abs(probabilities - expected.probabilities).max()
    assert done.agreement == pytest.approx((same, difference, len(rows), "new.csv"), abs=1e-6)
    assert same > 0.9 and 1e-4 < difference < 0.1
    assert all(fact in done.summary() for fact in (f"{same:.1%}", f"{len(rows)} texts", "new.csv"))
    singly = [classifier.predict(x["text"], True, x) for x in map(json.loads, as_json_lines(rows))]
    assert [x["confidence"] for x in singly] == pytest.approx([x["confidence"] for x in answers])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "pooling", "dense"),
    [("roberta", "max", True), ("mpnet", "cls", False), ("qwen3", "lasttoken", False)],
)
def test_other_poolings_and_architectures(kind, pooling, dense, fit, new_texts, tmp_path):
    """The window has 32 tokens, and the prompt is lowercased and left out of the pooling."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 30522}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.5)
    transformers.AutoModel.from_config(config).save_pretrained(plain := tmp_path / "plain")
    words = tokenizer().backend_tokenizer
    words.normalizer.lowercase = False
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    fast.save_pretrained(plain)
    layers = [modules.Transformer(str(plain)), modules.Pooling(16, pooling, include_prompt=False)]
    if dense:
        layers += [modules.Normalize(), modules.Dense(16, 8, use_residual=True)]
    SentenceTransformer(modules=layers).save(
        str(encoder := tmp_path / "own"), create_model_card=False
    )
    options = {"max_seq_length": 32, "do_lower_case": True}
    (encoder / "sentence_bert_config.json").write_text(json.dumps(options))
    settings = {"encoder_prefix": "The topic: ", "encoder_max_tokens": 100}
    model = fit(encoder=str(encoder), encoder_precision="float32", **settings)
    classifier = Classifier(write_export(model, tmp_path / "export").folder)
    texts = [*new_texts, *(" ".join(new_texts[:n]) for n in range(2, 12))]
    assert_same(classifier.predict_batch(texts, True), model.predict(Inputs(texts)))


@pytest.mark.slow
@pytest.mark.windows_lacks("a way to delete a file that is mapped into memory")
def test_static_embeddings_from_a_folder_that_has_moved(static, fit, save, new_texts, tmp_path):
    first = shutil.copytree(static, tmp_path / "first")
    model = fit("multilabel", encoder=str(first), encoder_precision="float32")
    texts = [*new_texts, "parcel \ud800", "\x1f\x85", "\u200b"]
    saved, expected = save(model), model.predict(Inputs(texts))
    shutil.rmtree(first)
    classifier = Classifier(runs.export(saved, tmp_path / "export", encoder=static).folder)
    assert_same(classifier.predict_batch(texts, True), expected)


@pytest.mark.slow
def test_int8_says_which_texts_it_was_measured_on(static, tmp_path, capsys):
    train, new = shutil.copy(SMALL_SAMPLE, tmp_path / "train.csv"), tmp_path / "new.txt"
    new.write_text("".join(f"parcel {n}\n" for n in range(600)))
    run, output = tmp_path / "run", tmp_path / "export"
    runs.train(train, run, encoder=static, resamples=20, tensorboard=False)
    assert export.main([f"model={run}", f"output={output}", "precision=int8"]) == 0
    printed = capsys.readouterr().out
    assert "300 texts" in printed and str(train) in printed
    assert runs.export(run, output, precision="int8", input=new).agreement[2:] == (500, str(new))
    train.unlink()
    done = runs.export(run, output, precision="int8")
    assert done.agreement.source is None and "made-up texts" in done.summary()


@pytest.mark.slow
def test_what_cannot_be_exact_is_refused_by_name(static, fit, tmp_path, monkeypatch):
    # This tokenizer splits "ab" into [ab], and "abc" into [a, bc].
    pieces = {piece: number for number, piece in enumerate(["a", "b", "c", "ab", "bc"])}
    merging = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [("b", "c"), ("a", "b")]))
    layers, output = [modules.StaticEmbedding(merging, embedding_dim=4)], tmp_path / "export"
    SentenceTransformer(modules=layers).save(
        encoder := str(tmp_path / "own"), create_model_card=False
    )
    with pytest.raises(InputError, match="`encoder_prefix`"):
        write_export(fit(encoder=encoder, encoder_prefix="ab"), output)
    model = fit(encoder=static)
    with monkeypatch.context() as patch:
        patch.setattr(export_folder, "MAX_ENCODER_WEIGHTS", 1000)
        with pytest.raises(InputError, match="976,704"):
            write_export(model, output)
    # A branch on the ids' values is what PyTorch cannot trace.
    embedding = torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda self, ids: embedding(self, ids if ids.sum() else -ids)
    )
    with pytest.raises(InputError, match="trac"):
        write_export(model, output)
    assert not output.exists()
