"""What an audit finds in data with known faults, and does not find in clean data."""

import json

import pytest

from tests.fixtures.commands import SMALL_SAMPLE
from textclf_torch import TextClassifier, runs

ANIMALS = ["cat", "dog", "eel"]


def sections(audited):
    return [action["section"] for action in audited.findings["actions"]]


def mislabelled(rows, changes):
    return [(text, changes.get(row, label)) for row, (text, label) in enumerate(rows)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (ANIMALS, {}),
        (ANIMALS[:2], {}),
        (ANIMALS, {"model": "svm"}),
        (ANIMALS, {"model": "naive_bayes"}),
        (ANIMALS, {"n_buckets": 2**16}),
        (ANIMALS, {"calibrate": True, "max_megabytes": 0.05, "n_folds": 3}),
    ],
)
def test_changed_labels_come_first_with_the_true_label_and_its_words(
    audit, topics, names, settings
):
    rows = topics(names * 60)
    changes = {row: names[(row + 1) % len(names)] for row in range(5, 120, 17)}
    audited = audit(mislabelled(rows, changes), **settings)
    top = audited.suspects[: len(changes)]
    assert {row["row"] for row in top} == set(changes)
    for suspect in top:
        text, true = rows[suspect["row"]]
        assert (suspect["text"], suspect["label"]) == (text, changes[suspect["row"]])
        assert suspect["likelier_label"] == true and true in suspect["words"][0]
        assert all(word in text for word in suspect["words"])
    marked = {row["row"] for row in audited.suspects if row["likely_wrong"]}
    assert len(marked) > len(changes) / 2 and marked <= set(changes)
    chances = [row["probability"] for row in audited.suspects]
    assert chances == sorted(chances)
    assert sections(audited)[0] == "suspects"


def test_with_several_labels_a_missing_a_spare_and_a_swapped_one_are_found(audit, topics):
    rows = topics(["cat", "dog", "eel", "cat|dog", "dog|eel"] * 60)
    changes = {3: "cat", 10: "cat|eel", 21: "eel"}
    new = [text for text, _ in topics(["cat", "cat|eel"] * 15, seed=1)]
    audited = audit(mislabelled(rows, changes), new, label_separator="|")
    top = {row["row"]: row["likelier_label"] for row in audited.suspects[:3]}
    assert top == {3: ["cat", "dog"], 10: ["cat"], 21: ["dog"]}
    assert [row["likely_wrong"] for row in audited.suspects[:3]] == [True] * 3
    assert len(audited.suspects) < 10 and audited.findings["metric"] == "micro_f1"
    assert len(audited.to_label + audited.random_sample) == len(new)
    assert all(len({*row["predicted"]} ^ {*row["alternative"]}) == 1 for row in audited.to_label)


def test_clean_data_gets_a_short_report(audit, topics):
    audited = audit(topics(ANIMALS * 100), [text for text, _ in topics(ANIMALS * 30, seed=1)])
    assert audited.suspects == audited.duplicates == sections(audited) == []
    assert audited.findings["learning_curve"]["more_labels_pay"] == "unlikely"
    assert not audited.findings["drift"]["significant"]
    assert "Nothing" in audited.summary()
    report = (audited.folder / "report.html").read_text("utf-8")
    assert 'id="suspects"' not in report


@pytest.mark.parametrize("model", ["logistic", "naive_bayes", "nbsvm"])
def test_a_weak_models_mistakes_are_not_called_wrong_labels(audit, model):
    audited = audit(SMALL_SAMPLE, model=model)
    assert len(audited.suspects) > 50 and not any(row["likely_wrong"] for row in audited.suspects)
    assert sections(audited) == ["learning_curve"]
    points = audited.findings["learning_curve"]["points"]
    assert [point["rows"] for point in points] == [30, 60, 120, 240]
    assert all(point["low"] < point["value"] < point["high"] for point in points)


def test_a_minority_with_no_signal_is_not_called_wrong(audit, topics):
    audited = audit(mislabelled(topics(["cat"] * 200), dict.fromkeys(range(0, 200, 12), "dog")))
    assert len(audited.suspects) > 10 and sections(audited) == ["score"]


@pytest.mark.parametrize("size", [3, 12])
def test_a_few_rows_are_only_called_too_few(audit, sample, size):
    rows = [(text, "ab"[row % 2]) for row, (text, _) in enumerate(sample[:size])]
    audited = audit(rows, ["one new text"])
    assert sections(audited) == ["score"] * (size == 12) + ["small_classes"]
    assert audited.findings["learning_curve"] is None
    assert not audited.findings["drift"]["tested"] and not audited.findings["drift"]["significant"]


def test_classes_of_one_topic_are_confused_and_a_small_class_is_not_blamed(audit, topics):
    rows = topics(["cat", "cat", "dog", "eel"] * 50) + topics(["fox"], seed=1)
    audited = audit(mislabelled(rows, dict.fromkeys(range(0, 200, 4), "kitten")))
    (pair,) = audited.findings["confused"]
    assert pair["labels"] == ["cat", "kitten"] and pair["share"] > 0.3
    assert [{row["label"] for row in side} for side in pair["examples"]] == [{"cat"}, {"kitten"}]
    assert audited.findings["small_classes"] == {"fox": 1}
    assert (audited.suspects[-1]["label"], audited.suspects[-1]["likely_wrong"]) == ("fox", False)


def test_copies_with_conflicting_labels_come_first(audit, topics):
    rows = topics(ANIMALS * 20)
    audited = audit([*rows, rows[0], (f"{rows[1][0]} too", "eel"), (rows[2][0].upper(), "cat")])
    listed = [[row[key] for key in ("row", "exact", "conflicting")] for row in audited.duplicates]
    assert listed == [
        *([2, True, True], [62, True, True]),
        *([1, False, True], [61, False, True]),
        *([0, True, False], [60, True, False]),
    ]
    assert audited.findings["duplicates"]["contradicted_texts"] == 1


def test_leak_scores_equal_trains_with_and_without_the_copies(audit, sample, write_csv):
    train, fresh = sample[:220], sample[220:]
    copies = train[:10] + [(f"{text} Thanks", label) for text, label in train[10:20]]
    audited = audit(train, test=write_csv("test.csv", fresh + copies))
    leaks = audited.findings["leaks"]
    assert (leaks["rows"], leaks["test_rows"], sections(audited)[0]) == (20, 100, "leaks")
    assert audited.findings["notes"] == []
    for score, rows in ("score_with", fresh + copies), ("score_without", fresh):
        runs.train(
            "train.csv", score, test=write_csv("t.csv", rows), resamples=0, tensorboard=False
        )
        with open(f"{score}/metrics.json") as stream:
            assert leaks[score]["value"] == pytest.approx(json.load(stream)["test"]["accuracy"])


def test_to_label_has_the_models_margins_and_no_copies(audit, sample):
    train, fresh = sample[:200], [text for text, _ in sample[200:]]
    new = ["", train[0][0], *fresh, *(text.upper() for text in fresh)]
    audited = audit(train, new, to_label=30)
    model = TextClassifier(tolerance=1e-3).fit(*map(list, zip(*train, strict=True)))
    chances = model.predict_proba(fresh)
    chances.sort()
    margins = chances[:, -1] - chances[:, -2]
    chosen = [row["row"] - 2 for row in audited.to_label]
    assert len(set(chosen)) == 30 and max(chosen) < len(fresh) and min(chosen) >= 0
    assert [row["margin"] for row in audited.to_label] == pytest.approx(margins[chosen], abs=1e-5)
    assert audit(train, new).findings["to_label"]["rows"] == len(fresh) - len(audited.random_sample)


def test_columns_are_features_and_tell_copies_apart(audit, topics, write_csv):
    header = "text", "margin", "shop", "label"
    texts = [text for text, _ in topics(["cat"] * 60)]
    rows = [(text, n, shop, shop * 2) for n, text in enumerate(texts) for shop in "ab"]
    rows[0] = (*rows[0][:3], "bb")
    new = write_csv("new.csv", [(texts[0], 0, "a"), (texts[0], 0, "c")], header[:3])
    audited = audit(rows, header=header, input=new, numeric="margin", categorical="shop")
    assert [(row["row"], row["words"][0]) for row in audited.suspects] == [(0, "[shop = a]")]
    assert audited.duplicates == [] and audited.findings["leaks"]["rows"] == 0
    names, row = (audited.folder / "to_label.csv").read_text("utf-8").splitlines()
    assert names.endswith(",audit_margin,file,row,margin,shop,textclf_chosen")
    assert row.endswith(",0,c,hard")


@pytest.mark.slow
def test_an_encoder_sees_each_text_once_and_raises_the_score(audit, sample, monkeypatch, tmp_path):
    from textclf_torch.features.encoder.encoding import Encoder

    monkeypatch.setenv("TEXTCLF_CACHE", str(tmp_path / "cache"))
    seen, encode = [], Encoder._encode
    monkeypatch.setattr(Encoder, "_encode", lambda *a: seen.extend(a[1]) or encode(*a))
    train, new = sample[:90], [text for text, _ in sample[90:100]]
    audited = audit(train, new, encoder="sentence-transformers/all-MiniLM-L6-v2")
    assert len(seen) == len(set(seen)) == 100 - len(audited.random_sample)
    assert audited.findings["score"]["low"] > audit(train).findings["score"]["value"]
    assert len(audited.to_label) == 8 and any(row["words"] for row in audited.suspects)
