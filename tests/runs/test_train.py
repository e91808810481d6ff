import html
import json
import re
from pathlib import Path

import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, fbeta_score

from textclf_torch import TextClassifier, load
from textclf_torch._core.copies import text_hash

KEYS = {
    "data": "train_rows test_rows labels features",
    "fit": "objective converged steps nonzero_weights",
    "test": "accuracy micro_f1 macro_f1 macro_precision macro_recall micro_precision micro_recall "
    "macro_fbeta per_class intervals",
    "seconds": "read features fit evaluate",
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_run_folder_and_metrics_have_the_documented_parts(trained):
    names = "config.yaml metrics.json model predictions.csv report.html tensorboard"
    assert sorted(path.name for path in trained.folder.iterdir()) == names.split()
    suffixes = {path.suffix for path in trained.folder.glob("model/*")}
    assert suffixes == {".json", ".safetensors", ".md"}
    for section, keys in KEYS.items():
        assert set(keys.split()) <= trained.metrics[section].keys()
    assert trained.err == ""
    assert f"{trained.metrics['test']['accuracy']:.3f}" in trained.out


def test_predictions_follow_the_test_file_and_give_the_scores(trained, sample):
    rows, test = trained.table("predictions.csv"), trained.metrics["test"]
    assert list(rows[0]) == ["row", "text_hash", "label", "predicted", "confidence"]
    assert [(row["text_hash"], row["label"]) for row in rows] == [
        (text_hash(text), label) for text, label in sample[220:]
    ]
    labels = [row["label"] for row in rows], [row["predicted"] for row in rows]
    assert test["accuracy"] == pytest.approx(accuracy_score(*labels))
    assert test["macro_f1"] == pytest.approx(f1_score(*labels, average="macro"))
    assert test["macro_fbeta"] == pytest.approx(fbeta_score(*labels, beta=2, average="macro"))
    low, high = test["intervals"]["accuracy"]
    assert low < test["accuracy"] < high


def test_the_command_fits_the_model_that_python_does(trained, sample):
    model = TextClassifier().fit(*zip(*sample[:220], strict=True))
    assert load(trained.folder).coef_ == pytest.approx(model.coef_, abs=1e-6)


def test_bare_runs_use_the_sample_and_never_share_a_folder(run):
    for _ in range(2):
        assert "880 train, 220 test" in run("train", "report.tensorboard=false").out
    assert len(list(Path("outputs").glob("*/metrics.json"))) == 2


@pytest.mark.parametrize("command", [["train"], ["train", "-m", "seed=1,2"], ["evaluate"]])
def test_a_used_folder_is_refused_untouched(run, trained, files, command):
    before = contents(trained.folder)
    if command == ["evaluate"]:
        command = [*command, f"model={trained.folder}", f"data.test={files}/test.csv"]
    assert str(trained.folder) in run(*command, folder=trained.folder, status=1).err
    assert contents(trained.folder) == before


def test_config_yaml_repeats_a_run_from_any_folder(run, train, sample, write_csv, monkeypatch):
    write_csv("rows.csv", sample)
    settings = "optimizer=adam trainer.epochs=3 trainer.patience=2 seed=7 penalty=l1"
    first = train("data.train=rows.csv", r"features.patterns.price=\${1}", *settings.split())
    monkeypatch.chdir(first.folder.parent)
    again = run("train", "--config-path", "run", folder="again")
    for name in "config.yaml", "predictions.csv":
        assert again.read(name) == first.read(name)
    assert again.metrics["fit"] == first.metrics["fit"]


def test_only_the_split_seed_moves_the_test_rows(train):
    usual, reseeded, resplit = (
        [row["text_hash"] for row in train(override).table("predictions.csv")]
        for override in ("seed=0", "seed=1", "data.split_seed=1")
    )
    assert usual == reseeded != resplit


def test_with_no_test_rows_the_model_sees_them_all(train):
    result = train("data.test_size=0")
    assert result.metrics["data"]["train_rows"] == 1100 and "test" not in result.metrics
    assert (result.folder / "report.html").is_file()


def test_divergence_is_an_error_and_saves_no_model(train):
    result = train("optimizer=sgd", "optimizer.lr=1e30", status=1)
    assert "diverge" in result.err and "optimizer.lr" in result.err
    assert not result.folder.exists()


def test_a_failed_run_leaves_the_users_own_files(run):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    assert "min_df" in run("train", "features.min_df=999", folder="mine", status=1).err
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]


def test_not_converging_is_a_warning(train):
    result = train("optimizer=lbfgs", "trainer.epochs=2")
    assert re.match("Warning: .*converge", result.err)
    assert result.metrics["fit"]["converged"] is False


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_with_no_gpu_is_a_clear_error(train):
    result = train("trainer.device=cuda", status=1)
    assert "CUDA" in result.err and not result.folder.exists()


def test_unseen_labels_and_overlap_are_reported(train, files, sample, write_csv):
    held = write_csv("held.csv", [sample[0], ("a new kind of text", "legal")])
    fresh = [(" ".join(sample[0][0].split()[::-1]), sample[0][1]), ("a new kind of text", "legal")]
    both = f"data.test={held}", f"data.validation={write_csv('fresh.csv', fresh)}"
    result = train(f"data.train={files}/train.csv", *both)
    assert result.metrics["test"]["accuracy"] == result.metrics["validation"]["accuracy"] == 0.5
    assert result.metrics["data"]["test_rows_in_train"] == 1
    warnings = result.err.splitlines()
    assert any(re.search(r"\b1\b.*\b2 test", line) for line in warnings)
    assert any("validation" in line and "legal" in line for line in warnings)
    assert result.err.count("Test labels not seen") == 1
    assert result.read("report.html").count("Test labels not seen") == 1


def test_a_class_with_one_example_trains(train, sample, write_csv):
    rows = write_csv("rows.csv", [*sample, ("see you in court", "legal")])
    assert "legal" in train(f"data.train={rows}", "cv.folds=2").metrics["data"]["labels"]


def test_a_threshold_is_saved_and_used(run, train, files):
    decision = "decision.positive=billing", "decision.threshold=0.05"
    result = train(*decision)
    assert result.metrics["thresholds"] == {"billing": 0.05}
    source = f"model={result.folder}", f"input={files}/test.csv"
    for row in run("predict", *source, "probabilities=true").rows:
        assert (row["predicted"] == "billing") == (float(row["probability_billing"]) >= 0.05)


def test_multilabel_run_writes_lists_and_tuned_thresholds(tagged):
    rows, metrics = tagged.table("predictions.csv"), tagged.metrics
    pairs = [(set(json.loads(row["label"])), set(json.loads(row["predicted"]))) for row in rows]
    hits = sum(len(gold & given) for gold, given in pairs)
    total = sum(len(gold) + len(given) for gold, given in pairs)
    assert metrics["test"]["micro_f1"] == pytest.approx(2 * hits / total)
    assert list(metrics["thresholds"]) == metrics["data"]["labels"]
    assert 0.5 not in metrics["thresholds"].values()


def test_multilabel_mistakes_start_with_wrongly_given_labels(tagged):
    pattern = r'"right">(.*?)</bdi>.*?"wrong">(.*?)</bdi> confidence (\S+) (\w+) <bdi>(\w+)'
    true, predicted, confidence, side, about = re.findall(pattern, tagged.read("report.html"))[0]
    assert side == "in" and about in predicted and about not in true
    assert 0 < float(confidence) <= 1


def test_users_text_stays_text_in_the_report_and_tensorboard(run, sample, write_csv):
    names = {"billing": "<script>alert(1)</script>", "returns": r"$\frac{$", "account": "账户"}
    write_csv("rows.csv", [(f"<b>{text}", names.get(label, label)) for text, label in sample])
    result = run("train", "data.train=rows.csv", folder="run")
    page = result.read("report.html")
    assert "<script" not in page
    assert all(html.escape(name) in page and name in result.out for name in names.values())


@pytest.mark.parametrize("multilabel", [False, True])
def test_a_target_is_shown_beside_its_labels_test_scores(train, files, multilabel):
    source = (f"data.train={files}/tags.csv", "data.label_separator=|") if multilabel else ()
    result = train(*source, "decision.positive=billing", "decision.target_precision=0.3")
    scores = result.metrics["test"]["per_class"]["billing"]
    low, high = scores["intervals"]["precision"]
    threshold = result.metrics["thresholds"]["billing"]
    assert re.search(rf'Decision: .*"billing".* {threshold:.4g}.*precision 0\.3', result.out)
    assert f"precision is {scores['precision']:.3f} [{low:.3f}, {high:.3f}]" in result.out
