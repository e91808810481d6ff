"""Edge cases in which a default could give a confident but wrong answer."""

import csv

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from textclf_torch import TextClassifier, load, runs
from textclf_torch.errors import InputError
from textclf_torch.evaluation import Accumulator, encode, evaluate
from textclf_torch.model import storage


def test_the_multilabel_baseline_is_the_commonest_set_of_labels():
    gold = [["a", "b"]] * 66 + [["a", "c"]] * 30 + [[]] * 4
    streamed = Accumulator(["a"], resamples=0)
    for start in 60, 0:
        streamed.update_labels(*[gold[start : start + 60]] * 2)
    for evaluation in evaluate(*encode(gold, gold)), streamed.result():
        assert evaluation.baseline[:2] == ("a, b", 0.66)
        assert evaluation.baseline.micro_f1 == pytest.approx(2 * 162 / (200 + 192))


def test_a_sweep_ranks_each_data_set_apart(noisy, write_csv):
    for name, lean in ("hard", 0.2), ("easy", 0.8):
        write_csv(f"{name}.csv", zip(*noisy(200, lean=lean), strict=True))
    quick = {"resamples": 50, "tensorboard": False}
    alone = runs.sweep({"train": ["hard.csv", "easy.csv"]}, **quick)
    assert "Best" not in alone.summary() and [row["rank"] for row in alone.records()] == [1, 1]
    assert "**" not in (alone.folder / "table.md").read_text("utf-8")
    both = runs.sweep({"C": [1e-4, 10], "train": ["hard.csv", "easy.csv"]}, **quick)
    ranks = [(row["train"], row["rank"]) for row in both.records()]
    assert ranks == [("hard.csv", 1), ("hard.csv", 2), ("easy.csv", 1), ("easy.csv", 2)]
    assert "train=hard.csv" in both.summary() and "train=easy.csv" in both.summary()
    lines = (both.folder / "table.md").read_text("utf-8").splitlines()[2:6]
    assert ["**" in line for line in lines] == [True, False] * 2 and "‡" not in "".join(lines)


def squared(scores, targets):
    return (scores - targets).square() if scores.shape == targets.shape else 1 / 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::textclf_torch.errors.ConvergenceWarning")
@pytest.mark.parametrize("labels", ["ab", "abc"])
@pytest.mark.parametrize(
    "loss",
    [nn.SoftMarginLoss, nn.HingeEmbeddingLoss, F.hinge_embedding_loss, squared],
    ids=lambda loss: loss.__name__,
)
def test_a_loss_gets_the_form_of_targets_that_it_needs(noisy, loss, labels):
    rows, new = noisy(300, labels, lean=0.6), noisy(300, labels, lean=0.6, seed=1)
    usual, custom = (
        TextClassifier(model="ovr", C=1, loss=choice).fit(*rows) for choice in ("auto", loss)
    )
    assert custom.score(*new) > usual.score(*new) - 0.03 > 0.85
    if loss is nn.SoftMarginLoss:
        assert custom.result_.objective == pytest.approx(usual.result_.objective, rel=1e-4)


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        ("abc", lambda scores, targets: -F.cross_entropy(scores, targets, reduction="none")),
        ("abc", lambda scores, targets: scores.square().sum(1)),
        ("ab", lambda scores, targets: F.softplus(scores * (2 * targets - 1))),
    ],
)
def test_a_loss_that_does_not_prefer_the_right_answer_is_refused(noisy, labels, loss):
    with pytest.raises(InputError, match="right answer"):
        TextClassifier(loss=loss).fit(*noisy(30, labels))


def test_a_size_limit_prunes_categories_too_and_is_never_passed(noisy, tmp_path):
    def table(seed):
        texts, labels = noisy(3000, "abcdef", lean=0.15, seed=seed)
        customers = [
            f"customer {n}" for n in torch.randint(9999, [3000], generator=torch.manual_seed(seed))
        ]
        return {"text": texts, "customer": customers, "queue": labels}, labels

    settings = {"categorical": ["customer", "queue"], "C": 1}
    whole = TextClassifier(**settings).fit(*table(0))
    assert whole.model_.weights_by_block()[1].nbytes > 60_000
    small = TextClassifier(**settings, max_megabytes=0.012).fit(*table(0))
    small.save(tmp_path / "small")
    assert storage.size(small.model_) <= 12_000 and load(tmp_path / "small").score(*table(1)) > 0.99
    with pytest.raises(InputError, match=r"`max_megabytes=0.001`.* 0.00\d MB"):
        TextClassifier(**settings, max_megabytes=0.001).fit(*table(0))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["tags", "flags"])
def test_to_label_csv_trains_beside_the_first_file_on_its_labelled_rows(noisy, write_csv, form):
    def rows(n_rows, seed):
        for n, (text, label) in enumerate(zip(*noisy(n_rows, "ab", seed=seed), strict=True)):
            labels = [label + "|c" * (n % 2)] if form == "tags" else [int(label == "a"), n % 2]
            yield [f"title{seed}x{n}", text, f"user{seed}x{n // 2}", seed * 1000 + n, *labels]

    names = ["tags"] if form == "tags" else ["a", "c"]
    header = ["title", "body", "author", "day", *names]
    write_csv("old.csv", rows(120, 0), header)
    write_csv("new.csv", [row[:4] for row in rows(40, 1)], header[:4])
    settings = {"text": ["title", "body"], "group": "author", "time": "day", "label": names}
    settings |= {"label_separator": "|"} if form == "tags" else {}
    runs.audit("old.csv", "audit", input="new.csv", n_folds=2, **settings)
    with open("audit/to_label.csv", newline="") as file:
        listed = list(csv.DictReader(file))
    expected = {row[0]: list(map(str, row[:4])) for row in rows(40, 1)}
    with open("audit/random_sample.csv", newline="") as file:
        assert sorted(row["title"] for row in [*listed, *csv.DictReader(file)]) == sorted(expected)
    assert len(listed) == 32 and all(
        [row[n] for n in header[:4]] == expected[row["title"]] for row in listed
    )
    for row in listed[:7]:
        row[names[0]] = "a|c" if form == "tags" else "1"
    write_csv("to_label.csv", [row.values() for row in listed], list(listed[0]))
    with pytest.warns(UserWarning, match="25 rows"):
        run = runs.train(["old.csv", "to_label.csv"], test_size=0, **settings)
    assert run.metrics["data"]["train_rows"] == 127 and np.isfinite(run.metrics["fit"]["objective"])
