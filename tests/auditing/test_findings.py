"""What an audit finds in data with known faults, and does not find in clean data."""

import json

import pytest

from textclf_torch import TextClassifier, runs
from textclf_torch.data import SAMPLE_PATH

ANIMALS = ["cat", "dog", "eel"]


def sections(found):
    return [one["section"] for one in found.findings["actions"]]


def mislabelled(rows, changes):
    return [(text, changes.get(row, label)) for row, (text, label) in enumerate(rows)]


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
    found = audit(mislabelled(rows, changes), **settings)
    top = found.suspects[: len(changes)]
    assert {one["row"] for one in top} == set(changes)
    for one in top:
        text, true = rows[one["row"]]
        assert (one["text"], one["label"]) == (text, changes[one["row"]])
        assert one["likelier_label"] == true and true in one["words"][0]
        assert all(word in text for word in one["words"])
    marked = {one["row"] for one in found.suspects if one["likely_wrong"]}
    assert len(marked) > len(changes) / 2 and marked <= set(changes)
    chances = [one["probability"] for one in found.suspects]
    assert chances == sorted(chances)
    assert sections(found)[0] == "suspects"


def test_with_several_labels_a_missing_a_spare_and_a_swapped_one_are_found(audit, topics):
    rows = topics(["cat", "dog", "eel", "cat|dog", "dog|eel"] * 60)
    changes = {3: "cat", 10: "cat|eel", 21: "eel"}
    new = [text for text, _ in topics(["cat", "cat|eel"] * 15, seed=1)]
    found = audit(mislabelled(rows, changes), new, label_separator="|")
    top = {one["row"]: one["likelier_label"] for one in found.suspects[:3]}
    assert top == {3: ["cat", "dog"], 10: ["cat"], 21: ["dog"]}
    assert [one["likely_wrong"] for one in found.suspects[:3]] == [True] * 3
    assert len(found.suspects) < 10 and found.findings["metric"] == "micro_f1"
    assert len(found.to_label + found.random_sample) == len(new)
    assert all(len({*one["predicted"]} ^ {*one["alternative"]}) == 1 for one in found.to_label)


def test_clean_data_gets_a_short_report(audit, topics):
    found = audit(topics(ANIMALS * 100), [text for text, _ in topics(ANIMALS * 30, seed=1)])
    assert found.suspects == found.duplicates == sections(found) == []
    assert found.findings["learning_curve"]["more_labels_pay"] == "unlikely"
    assert not found.findings["drift"]["significant"]
    assert "Nothing needs attention." in found.summary()
    report = (found.folder / "report.html").read_text("utf-8")
    assert "No label stands out as wrong." in report and 'id="suspects"' not in report


@pytest.mark.parametrize("model", ["logistic", "naive_bayes", "nbsvm"])
def test_a_weak_models_mistakes_are_not_called_wrong_labels(audit, model):
    found = audit(SAMPLE_PATH, model=model)
    assert len(found.suspects) > 50 and not any(one["likely_wrong"] for one in found.suspects)
    assert sections(found) == ["learning_curve"]
    points = found.findings["learning_curve"]["points"]
    assert [one["rows"] for one in points] == [30, 60, 120, 240]
    assert all(one["low"] < one["value"] < one["high"] for one in points)


def test_a_minority_with_no_signal_is_not_called_wrong(audit, topics):
    found = audit(mislabelled(topics(["cat"] * 200), dict.fromkeys(range(0, 200, 12), "dog")))
    assert len(found.suspects) > 10 and sections(found) == ["score"]


@pytest.mark.parametrize("size", [3, 12])
def test_a_few_rows_are_only_called_too_few(audit, sample, size):
    rows = [(text, "ab"[row % 2]) for row, (text, _) in enumerate(sample[:size])]
    found = audit(rows, ["one new text"])
    assert sections(found) == ["score"] * (size == 12) + ["small_classes"]
    assert found.findings["learning_curve"] is None
    assert not found.findings["drift"]["tested"] and not found.findings["drift"]["significant"]


def test_classes_of_one_topic_are_confused_and_a_small_class_is_not_blamed(audit, topics):
    rows = topics(["cat", "cat", "dog", "eel"] * 50) + topics(["fox"], seed=1)
    found = audit(mislabelled(rows, dict.fromkeys(range(0, 200, 4), "kitten")))
    (pair,) = found.findings["confused"]
    assert pair["labels"] == ["cat", "kitten"] and pair["share"] > 0.3
    assert [{one["label"] for one in side} for side in pair["examples"]] == [{"cat"}, {"kitten"}]
    assert found.findings["small_classes"] == {"fox": 1}
    assert (found.suspects[-1]["label"], found.suspects[-1]["likely_wrong"]) == ("fox", False)


def test_copies_with_conflicting_labels_come_first(audit, topics):
    rows = topics(ANIMALS * 20)
    found = audit([*rows, rows[0], (f"{rows[1][0]} too", "eel"), (rows[2][0].upper(), "cat")])
    listed = [[one[key] for key in ("row", "exact", "conflicting")] for one in found.duplicates]
    assert listed == [
        *([2, True, True], [62, True, True]),
        *([1, False, True], [61, False, True]),
        *([0, True, False], [60, True, False]),
    ]
    assert found.findings["duplicates"]["contradicted_texts"] == 1


def test_leak_scores_equal_trains_with_and_without_the_copies(audit, sample, write_csv):
    train, fresh = sample[:220], sample[220:]
    copies = train[:10] + [(f"{text} Thanks", label) for text, label in train[10:20]]
    found = audit(train, test=write_csv("test.csv", fresh + copies))
    leaks = found.findings["leaks"]
    assert (leaks["rows"], leaks["test_rows"], sections(found)[0]) == (20, 100, "leaks")
    assert found.findings["notes"] == []
    for score, rows in ("score_with", fresh + copies), ("score_without", fresh):
        runs.train(
            "train.csv", score, test=write_csv("t.csv", rows), resamples=0, tensorboard=False
        )
        with open(f"{score}/metrics.json") as stream:
            assert leaks[score]["value"] == pytest.approx(json.load(stream)["test"]["accuracy"])


def test_to_label_has_the_smallest_margins_and_no_copies(audit, sample):
    train, fresh = sample[:200], [text for text, _ in sample[200:]]
    new = ["", train[0][0], *fresh, *(text.upper() for text in fresh)]
    found = audit(train, new, to_label=30)
    model = TextClassifier(tolerance=1e-3).fit(*map(list, zip(*train, strict=True)))
    chances = model.predict_proba(fresh)
    chances.sort()
    margins = chances[:, -1] - chances[:, -2]
    margins[[one["row"] - 2 for one in found.random_sample]] = 1
    assert [one["row"] - 2 for one in found.to_label] == margins.argsort()[:30].tolist()
    assert [one["margin"] for one in found.to_label] == pytest.approx(
        sorted(margins)[:30], abs=1e-5
    )
    assert audit(train, new).findings["to_label"]["rows"] == len(fresh) - len(found.random_sample)


def test_columns_are_features_and_tell_copies_apart(audit, topics, write_csv):
    header = "text", "margin", "shop", "label"
    texts = [text for text, _ in topics(["cat"] * 60)]
    rows = [(text, n, shop, shop * 2) for n, text in enumerate(texts) for shop in "ab"]
    rows[0] = (*rows[0][:3], "bb")
    new = write_csv("new.csv", [(texts[0], 0, "a"), (texts[0], 0, "c")], header[:3])
    found = audit(rows, header=header, input=new, numeric="margin", categorical="shop")
    assert [(one["row"], one["words"][0]) for one in found.suspects] == [(0, "[shop = a]")]
    assert found.duplicates == [] and found.findings["leaks"]["rows"] == 0
    names, row = (found.folder / "to_label.csv").read_text().splitlines()
    assert names.endswith(",audit_margin,file,row,margin,shop,textclf_chosen")
    assert row.endswith(",0,c,hard")


def test_an_encoder_sees_each_text_once_and_raises_the_score(audit, sample, monkeypatch, tmp_path):
    from textclf_torch.features.encoder.encoding import Encoder

    monkeypatch.setenv("TEXTCLF_CACHE", str(tmp_path / "cache"))
    seen, encode = [], Encoder._encode
    monkeypatch.setattr(Encoder, "_encode", lambda *a: seen.extend(a[1]) or encode(*a))
    train, new = sample[:90], [text for text, _ in sample[90:100]]
    found = audit(train, new, encoder="sentence-transformers/all-MiniLM-L6-v2")
    assert len(seen) == len(set(seen)) == 100 - len(found.random_sample)
    assert found.findings["score"]["low"] > audit(train).findings["score"]["value"]
    assert len(found.to_label) == 8 and any(one["words"] for one in found.suspects)
