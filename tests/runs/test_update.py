"""The update command: added rows, corrections, lasting test rows, and the next texts to label."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from textclf_torch import load, runs
from textclf_torch.auditing.labelling import cluster_centres
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.evaluation.intervals import Interval
from textclf_torch.model.run_result import Round
from textclf_torch.runs.results.rounds import forecast

QUICK = {"tensorboard": False, "resamples": 100}


def read(path):
    with open(path, encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def write(path, rows, encoding="utf-8"):
    with open(path, "w", encoding=encoding, newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def held_out(run, column="text_hash"):
    return sorted(row[column] for row in read(run.folder / "predictions.csv"))


def last(run):
    return run.metrics["rounds"][-1]


@pytest.fixture
def rows(corpus):
    texts, labels = corpus(400, lean=0.25)
    pairs = enumerate(zip(texts, labels, strict=True))
    return [{"id": f"r{n}", "body": text, "team": label} for n, (text, label) in pairs]


@pytest.fixture
def first(rows):
    return runs.train(write("a.csv", rows[:150]), "first", text="body", label="team", **QUICK)


def test_the_result_equals_a_fresh_run_on_the_same_rows(rows):
    write("a.csv", rows[:100]), write("b.csv", rows[100:200]), write("test.csv", rows[300:])
    settings = {"text": "body", "label": "team", "test": "test.csv", "C": 3, **QUICK}
    old = runs.train("a.csv", "old", **settings)
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    new = runs.update("old", "b.csv", "new")
    assert all(path.read_bytes() == content for path, content in before.items())
    fresh = runs.train(["a.csv", "b.csv"], "fresh", **settings)
    assert read("new/predictions.csv") == read("fresh/predictions.csv")
    assert [entry["train_rows"] for entry in new.metrics["rounds"]] == [100, 200]
    pair = runs.compare(["new", "old"], "compared", resamples=100).pairs[0]
    assert (last(new)["gain"], last(new)["gain_interval"]) == (pair.difference, pair.interval)
    assert last(new)["previous_score"] == old.metrics["test"]["accuracy"]
    assert last(new)["score"] == fresh.metrics["test"]["accuracy"]
    assert "Rounds of labelling" in Path("new/report.html").read_text("utf-8")


def test_test_rows_stay_after_the_file_is_reordered_and_edited(rows, first):
    ids = held_out(first, "id")
    edited = [row | {"body": "an edited text"} if row["id"] == ids[0] else row for row in rows]
    write("a.csv", edited[:160][::-1])
    second = runs.update("first", write("b.csv", rows[200:250]), "second")
    third = runs.update("second", write("b.csv", rows[250:300]), "third")
    assert held_out(second, "id") == held_out(third, "id") == ids
    assert third.metrics["data"]["train_rows"] == 260 - len(ids)
    assert [entry["round"] for entry in third.metrics["rounds"]] == [1, 2, 3]


def test_pairs_that_share_a_first_text_keep_their_test_rows(rows):
    pairs = [
        {"text": rows[n % 10]["body"], "second": row["body"], "label": row["team"]}
        for n, row in enumerate(rows[:120])
    ]
    old = runs.train(write("a.csv", pairs[:100]), "old", text_pair="second", **QUICK)
    write("a.csv", pairs[:100][::-1])
    new = runs.update("old", write("b.csv", pairs[100:]), "new")
    assert held_out(new, "columns_hash") == held_out(old, "columns_hash")
    assert (last(new)["added"], last(new)["corrected"]) == (20, 0)


def test_a_row_is_corrected_by_its_id_or_its_text_and_blanks_are_skipped(rows, first):
    given = [
        {"id": "r0", "body": "", "team": "music"},
        {"id": "", "body": f" {rows[1]['body'].upper()}", "team": "Music"},
        rows[2],
        rows[3] | {"team": ""},
        rows[200] | {"team": "music"},
    ]
    new = runs.update("first", write("b.csv", given), "new")
    counts = [last(new)[key] for key in ("added", "corrected", "unchanged", "new_labels")]
    assert counts == [1, 2, 1, ["music"]]
    assert "music" in load("new").classes_


def test_a_file_that_counts_its_ids_anew_overwrites_no_label(rows, first):
    given = [{"id": f"r{n}", "body": f"other words {'x' * n}", "team": "food"} for n in range(1, 9)]
    with pytest.warns(DataWarning, match="id_column"):
        new = runs.update("first", write("b.csv", given), "new")
    assert (last(new)["added"], last(new)["corrected"]) == (8, 0)
    trusting = runs.update("first", "b.csv", "trusting", id_column="id")
    assert last(trusting)["added"] == 0


def test_a_later_edit_of_the_original_file_wins_over_a_correction(rows, first):
    runs.update("first", write("b.csv", [rows[0] | {"team": "music"}]), "second")
    write("a.csv", [rows[0] | {"team": "art"}, *rows[1:150]])
    third = runs.update("second", None, "third", C=2)
    found = {*third.metrics["data"]["labels"], *held_out(third, "label")}
    assert "art" in found and "music" not in found


@pytest.mark.slow
def test_an_edited_list_of_suspects_corrects_and_adds_nothing(rows, first):
    runs.audit("a.csv", "audit", text="body", label="team", n_folds=2)
    suspects = read("audit/suspects.csv")
    suspects[0]["label"] = suspects[0]["likelier_label"]
    new = runs.update("first", write("audit/suspects.csv", suspects), "new")
    assert (last(new)["added"], last(new)["corrected"]) == (0, 1)
    assert held_out(new) == held_out(first)


def test_only_the_predictions_that_a_person_changed_are_labels(rows, first):
    write("new.csv", [{"body": row["body"]} for row in rows[200:240]])
    runs.predict("first", "new.csv", "out.csv", keep_columns=True)
    with pytest.raises(InputError, match="never taken for a label"):
        runs.update("first", "out.csv", "none")
    assert not Path("none").exists()
    table = read("out.csv")
    table[3]["predicted"] = "music"
    new = runs.update("first", write("edited.csv", table), "new")
    assert (last(new)["added"], last(new)["new_labels"]) == (1, ["music"])
    checked = [row | {"label": "food" if n < 5 else ""} for n, row in enumerate(read("out.csv"))]
    assert last(runs.update("first", write("checked.csv", checked), "checked"))["added"] == 5
    runs.train(write("c.csv", rows[300:]), "other", text="body", label="team", **QUICK)
    with pytest.raises(InputError, match="not made by the run"):
        runs.update("other", "out.csv", "stale")


def test_hard_rows_train_and_a_random_sample_tests_in_every_round(rows, first):
    marked = [
        row | {"textclf_chosen": "hard" if n < 50 else "random"}
        for n, row in enumerate(rows[200:280])
    ]
    second = runs.update("first", write("b.csv", marked), "second")
    third = runs.update("second", write("c.csv", rows[300:]), "third")
    expected = sorted(held_out(first, "id") + [row["id"] for row in rows[250:280]])
    assert held_out(second, "id") == held_out(third, "id") == expected
    assert last(second)["added_to_test"] == 30


def test_an_added_near_copy_of_a_test_row_is_not_trained_on(rows, first):
    tested = next(row for row in rows if row["id"] in held_out(first, "id"))
    copy = tested | {"id": "x", "body": f"RT @someone: {tested['body']}"}
    with pytest.warns(DataWarning, match="Left out 1 added row"):
        new = runs.update("first", write("b.csv", [copy]), "new")
    assert new.metrics["data"]["train_rows"] == first.metrics["data"]["train_rows"]


def test_a_missing_file_is_named(rows, first):
    runs.update("first", write("b.csv", rows[200:220]), "second")
    Path("b.csv").unlink()
    with pytest.warns(DataWarning, match=r"b\.csv.*missing"):
        third = runs.update("second", write("c.csv", rows[220:230]), "third")
    assert third.metrics["data"]["train_rows"] == first.metrics["data"]["train_rows"] + 30
    shutil.move("a.csv", "moved.csv")
    with pytest.raises(InputError, match=r"a\.csv is missing"):
        runs.update("third", "c.csv", "fourth")
    assert held_out(runs.update("third", None, "fourth", train="moved.csv")) == held_out(first)


def test_the_next_texts_keep_the_users_columns_and_go_back_as_they_are(rows, first):
    pool = [{"id": row["id"], "body": row["body"], "note": "café"} for row in rows]
    runs.update("first", None, "second", input=write("pool.csv", pool), to_label=30)
    chosen, by_id = read("second/to_label.csv"), {row["id"]: row for row in rows[150:]}
    assert len(chosen) == 30
    assert all(row["body"] == by_id[row["id"]]["body"] and row["note"] == "café" for row in chosen)
    done = [row | {"team": by_id[row["id"]]["team"]} for row in chosen[:20]] + chosen[20:]
    assert last(runs.update("second", write("done.csv", done), "third"))["added"] == 20
    write("excel.csv", done, "cp1252")
    with pytest.raises(InputError, match="add_encoding"):
        runs.update("second", "excel.csv", "fourth")
    assert last(runs.update("second", "excel.csv", "fourth", add_encoding="cp1252"))["added"] == 20


def test_blank_tags_are_skipped_but_an_empty_list_is_a_label(rows):
    tagged = [
        {"text": row["body"], "label": f"{row['team']}|x{n % 2}"} for n, row in enumerate(rows)
    ]
    runs.train(write("a.csv", tagged[:100]), "old", label_separator="|", **QUICK)
    given = [tagged[100], tagged[101] | {"label": ""}, tagged[102] | {"label": "[]"}]
    given.append(tagged[0] | {"label": "|".join(tagged[0]["label"].split("|")[::-1])})
    new = runs.update("old", write("b.csv", given), "new")
    assert [last(new)[key] for key in ("added", "corrected", "metric")] == [2, 0, "micro_f1"]


def test_a_label_makes_a_weak_row_trusted(rows):
    weak = [
        {"text": row["body"], "label": row["team"] if n < 30 else "", "llm": row["team"]}
        for n, row in enumerate(rows[:200])
    ]
    runs.train(write("a.csv", weak), "old", weak_labels="llm", **QUICK)
    given = [{"text": row["body"], "label": row["team"]} for row in rows[190:210]]
    report = runs.update("old", write("b.csv", given), "new").metrics["weak_labels"]
    assert (report["trusted_rows"], report["weak_rows"]) == (50, 160)


def test_numbers_with_a_decimal_comma_keep_their_value(rows):
    priced = [
        {"text": row["body"], "label": row["team"], "price": f"{n % 7},125"}
        for n, row in enumerate(rows)
    ]
    write("a.csv", priced[:100]), write("b.csv", priced[100:200]), write("t.csv", priced[300:])
    settings = {"numeric": "price", "decimal": ",", "test": "t.csv", **QUICK}
    runs.train("a.csv", "old", **settings)
    runs.update("old", "b.csv", "new")
    runs.train(["a.csv", "b.csv"], "fresh", **settings)
    assert read("new/predictions.csv") == read("fresh/predictions.csv")
    with pytest.raises(InputError, match='"price"'):
        runs.update("old", pa.table({"text": ["new"], "label": ["food"]}), "lacking")


@pytest.mark.slow
def test_the_command_changes_settings_reuses_choices_and_can_be_repeated(run, rows, first):
    write("b.csv", rows[200:300]), write("c.csv", rows[300:])
    auto = run("update", "model=first", "add=b.csv", "model=auto", folder="auto")
    assert "Round 2" in auto.out and auto.metrics["fit"]["model"] == "auto"
    used = [member for member in auto.metrics["search"]["tried"] if member.get("share")]
    reused = run("update", "model=auto", "add=c.csv", "reuse_choices=true", folder="reused")
    assert [m["model"] for m in reused.metrics["search"]["tried"]] == [m["model"] for m in used]
    again = run("train", "--config-path", "reused", folder="again")
    assert again.read("predictions.csv") == reused.read("predictions.csv")
    plain = run("update", "model=reused", "model.name=logistic", folder="plain")
    assert plain.metrics["fit"]["model"] == "logistic"
    assert "model=DIR" in run("update", "add=b.csv", status=1).err


@pytest.mark.slow
def test_an_audit_chooses_the_first_texts_before_any_has_a_label(run, rows):
    write("pool.csv", [{"id": row["id"], "body": row["body"]} for row in rows])
    done = run("audit", "input=pool.csv", "data.text=body", "audit.to_label=40", folder="audit")
    chosen, drawn = done.table("to_label.csv"), done.table("random_sample.csv")
    assert (len(chosen), len(drawn)) == (40, 80)
    assert not {row["id"] for row in chosen} & {row["id"] for row in drawn}
    assert "to_label.csv" in done.out and json.loads(done.read("audit.json"))["score"] is None


def test_every_cluster_gets_a_centre_before_any_gets_two():
    clusters = np.repeat(np.arange(5), [40, 20, 10, 5, 3])
    similarities = 0.9 * (clusters[:, None] == clusters) + 0.1 * np.eye(len(clusters))
    assert clusters[cluster_centres(similarities, 5)].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("gain", "half_width", "verdict"),
    [(0.08, 0.02, "likely"), (0.0, 0.005, "unlikely"), (0.0, 0.06, "unclear")],
)
def test_advice_to_stop_needs_a_small_gain_that_was_measured_well(gain, half_width, verdict):
    interval = Interval(gain - half_width, gain + half_width)
    second = Round(2, 400, 1000, "accuracy", 0.7, gain=gain, gain_interval=interval)
    assert forecast([Round(1, 200, 1000, "accuracy"), second], 200).verdict == verdict


def test_the_texts_to_label_are_among_those_that_the_model_is_least_sure_of(corpus, first):
    texts = corpus(4000, lean=0.25, seed=1)[0]
    runs.update("first", None, "second", input=pa.table({"body": texts}))
    second, best = np.sort(load("first").predict_proba(texts))[:, -2:].T
    margins = [float(row["margin"]) for row in read("second/to_label.csv")]
    assert len(margins) == 200 and max(margins) < np.median(best - second)


def test_a_later_audit_of_the_original_file_undoes_no_correction(rows, first):
    def suspects(*labels):
        return [
            {"text": row["body"], "label": label or row["team"], "likelier_label": "art"}
            for row, label in zip(rows, labels, strict=False)
        ]

    runs.update("first", write("one.csv", suspects("music", None)), "second")
    with pytest.warns(DataWarning, match="old label of 1 row"):
        third = runs.update("second", write("two.csv", suspects(None, "film")), "third")
    assert last(third)["corrected"] == 1 and "music" in load("third").classes_
    undone = runs.update("third", write("plain.csv", rows[:1]), "undone")
    assert last(undone)["corrected"] == 1 and "music" not in load("undone").classes_


def test_the_suggested_command_goes_on_to_choose_more_texts(rows, first):
    second = runs.update("first", folder="second", input=write("pool.csv", rows[150:]))
    assert "textclf update model=second add=second/to_label.csv input=pool.csv" in second.summary()
