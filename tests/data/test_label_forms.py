import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from textclf_torch._core.labels import LabelSet
from textclf_torch.data import ReadOptions, iter_corpus, read_corpus
from textclf_torch.data.checks import check_training_labels
from textclf_torch.errors import DataWarning, InputError

QUIET = pytest.mark.filterwarnings("ignore::textclf_torch.errors.DataWarning")
NAMES = ["billing", "credit card", "it's late", "délai", "中文", "x" * 60]
IDS = [str(position) for position in range(len(NAMES))]


def vector(row, kind=int):
    return [kind(position in row) for position in range(len(NAMES))]


def named(row):
    return [NAMES[position] for position in row]


# Each form's cell for a row of positions, and the names that they are read as.
FORMS = {
    "names": (named, NAMES),
    "ids": (list, IDS),
    "vectors": (vector, IDS),
    "float vectors": (lambda row: vector(row, float), IDS),
    "bool vectors": (lambda row: vector(row, bool), IDS),
    "cats": (lambda row: dict(zip(NAMES, vector(row, float), strict=True)), NAMES),
    "choices": (lambda row: {"choices": named(row)}, NAMES),
    "printed names": (lambda row: str(np.array(named(row))), NAMES),
    "printed ids": (lambda row: str(np.array(row, float)), IDS),
    "printed vectors": (lambda row: np.array2string(np.array(vector(row, float)), 9), IDS),
    "printed bools": (lambda row: str(np.array(vector(row, bool))), IDS),
    "array reprs": (lambda row: repr(np.array(named(row), object)), NAMES),
    "numpy scalars": (lambda row: str(list(np.array(row))), IDS),
    "tuples": (lambda row: str(tuple(named(row))), NAMES),
    "brackets": (lambda row: f"[{', '.join(named(row))}]", NAMES),
    "label studio": (
        lambda row: named(row)[0] if len(row) == 1 else json.dumps({"choices": named(row)}),
        NAMES,
    ),
}
FORMATS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t", quoting=csv.QUOTE_ALL),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "columns.json": lambda frame, path: frame.to_json(path),
    "split.json": lambda frame, path: frame.to_json(path, orient="split"),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
texts = st.text(' ,;\t\n"ab1é中', min_size=1, max_size=9).filter(str.strip)
positions = st.sets(st.sampled_from(range(len(NAMES)))).map(sorted)


@pytest.mark.slow
@QUIET
@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=3, derandomize=True, deadline=None)
@given(rows=st.lists(st.tuples(texts, positions), min_size=1, max_size=6))
def test_random_rows_read_back_equal_in_every_format(form, rows, tmp_path_factory, rows_of):
    cell, names = FORMS[form]
    rows = [*rows, ("several", [1, 2, 5])]
    frame = pd.DataFrame([(text, cell(row)) for text, row in rows], columns=["text", "label"])
    for name, write in FORMATS.items():
        write(frame, path := tmp_path_factory.getbasetemp() / name)
        # Some versions of Arrow sort an object's keys, so the order of a row's labels may differ.
        found = [(text, sorted(labels)) for text, labels in rows_of(path)]
        assert found == [(text, sorted(names[i] for i in row)) for text, row in rows], name


@pytest.fixture
def column(save):
    def column(cells, name="rows.jsonl"):
        return save("".join(json.dumps({"text": "t", "label": c}) + "\n" for c in cells), name)

    return column


def labels_in(path, like=None, **options):
    return read_corpus(path, ReadOptions(**options), training=True, like=like).labels


def test_two_bits_are_ambiguous_until_a_setting_or_the_training_file_decides(column):
    path, as_ids, as_vectors = column([[0, 1], [1, 0]]), [["0", "1"], ["1", "0"]], [["1"], ["0"]]
    with pytest.warns(DataWarning, match="label_vectors=False"):
        assert labels_in(path) == as_vectors
    assert labels_in(path, label_vectors=False) == as_ids
    assert labels_in(path, label_vectors=True) == as_vectors
    for cells, expected in ([[0], [0, 1]], as_ids), ([[1, 1], [0, 0]], as_vectors):
        train = read_corpus(column(cells, "train.jsonl"), ReadOptions(), training=True)
        assert labels_in(path, train.form) == expected


@pytest.mark.parametrize(
    ("train", "test"),
    [([[0], [1, 2]], [[0, 1, 0]]), ([[0, 1, 1], [1, 0, 0]], [[0, 1]])],
)
def test_a_test_file_in_another_form_is_refused(train, test, column):
    form = read_corpus(column(train), ReadOptions(), training=True).form
    with pytest.raises(InputError, match="label_vectors"):
        labels_in(column(test), form)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([[0, 1, 0], [1, 0]], "label_vectors"),
        ([[1, -1, -1], [-1, 1, -1]], "label_vectors"),
        ([[0, None, 1], [0, 0, 1], [1, 0, 0]], r"\[0, None, 1\]"),
        (["[0, 1, 0]", "[1, 0, 0]", "N/A"], "N/A.*label_vectors"),
        (["[0 0 0 ... 0 1 0]"], r"\.\.\."),
        ([{"a": 0.7, "b": 0.3}], "0 or 1"),
        ([{"name": "a"}], "0 or 1"),
    ],
)
def test_cells_that_fit_no_form_are_refused(cells, message, column):
    with pytest.raises(InputError, match=message):
        labels_in(column(cells))


def test_one_choice_in_each_row_is_a_class(column):
    assert labels_in(column([{"a": 1, "b": 0}, '{"a": false, "b": true}'])) == ["a", "b"]
    assert labels_in(column(["a", {"choices": ["b"]}, "[c]", -1])) == ["a", "b", "[c]", "-1"]
    assert labels_in(column([[0, 1, 0], [1, 0, 0]]), multilabel=False) == ["1", "0"]


def test_several_labels_first_seen_late(column):
    path = column(["a"] * 3000 + ['{"choices": ["a", "b"]}'])
    assert labels_in(path)[-2:] == [["a"], ["a", "b"]]
    with pytest.raises(InputError, match="multilabel=True"):
        list(iter_corpus(path, ReadOptions(), training=True, batch_size=9))


def test_empty_lists_are_counted_and_can_be_skipped(column):
    path = column([["a"], [], None, ["b"]])
    with pytest.warns(DataWarning, match="2 of 4 rows.*skip_unlabelled=True"):
        assert labels_in(path) == labels_in(path, skip_unlabelled=False) == [["a"], [], [], ["b"]]
    with pytest.warns(DataWarning, match="2 rows.*no label"):
        assert labels_in(path, skip_unlabelled=True) == [["a"], ["b"]]


def test_excluded_labels(column):
    with pytest.warns(DataWarning, match="1 row.*excluded"):
        assert labels_in(column(["a", "unsup"]), exclude_labels="unsup") == ["a"]
        assert labels_in(column([["a", "x"], ["x"]]), exclude_labels=["x"]) == [["a"]]
    with pytest.warns(DataWarning, match='"unsp".*`exclude_labels`'):
        labels_in(column(["a", "unsup"]), exclude_labels="unsp")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["pos", "neg", "unsup"], r'exclude_labels=\["unsup"\]'),
        ([0, 0.5, 1], r"0\.5.*class"),
        (["a", "b", "a#b"], 'label_separator="#"'),
    ],
)
def test_doubtful_classes_are_warned_of(cells, message, column):
    with pytest.warns(DataWarning, match=message):
        check_training_labels(read_corpus(column(cells), ReadOptions(), training=True))


def test_columns_of_flags(save):
    with pytest.warns(DataWarning, match="1 row.*no label"):
        path = save("text,a,b\nx,1,0\ny,-1,-1.0\nz,0,1\n")
        assert labels_in(path, label=["a", "b"]) == [["a"], ["b"]]
    with pytest.raises(InputError, match=r'"b".*"-1"'):
        labels_in(save("text,a,b\nx,1,-1\n"), label=["a", "b"])
    with pytest.warns(DataWarning, match='no row has "zero".*every row has "one"'):
        labels_in(save("text,a,zero,one\nx,1,0,1\ny,0,0,1\n"), label=["a", "zero", "one"])


def test_class_label_names_come_from_the_metadata(tmp_path):
    feature, path = {"_type": "ClassLabel", "names": ["neg", "pos"]}, tmp_path / "a.parquet"
    features = {"label": feature, "tags": {"_type": "List", "feature": feature}}
    table = pa.table({"text": [*"xyz"], "label": [1, -1, 0], "tags": [[0, 1], [1], [0]]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path)
    assert labels_in(path, label="tags") == [["neg", "pos"], ["pos"], ["neg"]]
    with pytest.warns(DataWarning, match="1 row.*no label"):
        assert labels_in(path) == ["pos", "neg"]
        numbered = read_corpus(path, ReadOptions(), training=True).form._replace(classes=("0", "1"))
        assert labels_in(path, numbered) == ["1", "0"]


def test_label_studio_tasks(save, rows_of, texts_of):
    def answer(*choices, **more):
        return {"result": [{"from_name": "topic", "value": {"choices": choices}}], **more}

    answers = [[answer("a"), answer("a")], [answer("a", was_cancelled=True), answer("b")], []]
    tasks = [{"data": {"text": f"t{i}"}, "annotations": a} for i, a in enumerate(answers)]
    path = save(json.dumps(tasks), "a.json")
    with pytest.warns(DataWarning, match="1 row with no label"):
        assert rows_of(path) == rows_of(path, label="topic") == [("t0", "a"), ("t1", "b")]
    assert texts_of(path) == ["t0", "t1", "t2"]
    tasks[2]["annotations"] = [answer("a"), answer("b")]
    with pytest.warns(DataWarning, match="1 task"):
        assert rows_of(save(json.dumps(tasks), "a.json"))[2:] == [("t2", "a"), ("t2", "b")]


@pytest.mark.parametrize("container", [list, np.array, lambda row: np.array(row, object)])
@pytest.mark.parametrize("form", ["names", "ids", "vectors", "bool vectors", "cats", "choices"])
def test_python_labels_equal_a_files(form, container):
    cell, names = FORMS[form]
    rows = [[0, 1, 2], [3], [], [4, 5]]
    cells = pd.Series([container(c) if isinstance(c, list) else c for c in map(cell, rows)])
    labels = LabelSet.of(cells)
    for part in slice(None), slice(1, 2):
        decoded = [{labels.names[i] for i in np.flatnonzero(r)} for r in labels.encode(cells[part])]
        assert decoded == [{names[i] for i in row} for row in rows[part]]


def test_python_mappings_with_one_choice_are_classes():
    cells = [{"a": 0, "b": 1}, {"choices": ["a"]}, "b"]
    labels = LabelSet.of(cells)
    assert labels.decode(labels.encode(cells)).tolist() == ["b", "a", "b"]


@pytest.mark.parametrize(
    "cells", [["['a' 'b']", "['a']"], ["[0, 1]", "[1, 1]"], ["a", '{"choices": ["a", "b"]}']]
)
def test_python_text_that_spells_lists_is_warned_of(cells):
    with pytest.warns(DataWarning, match="read_corpus"):
        assert LabelSet.of(cells).names == sorted(cells)


def test_python_labels_that_are_not_classes():
    with pytest.raises(InputError, match="continuous"):
        LabelSet.of(np.random.default_rng(0).random(300))
    with pytest.warns(DataWarning, match="(?i)fractions"):
        LabelSet.of([0.5, 1.0])
    for rows in [[0, 1, 0], [1, 0]], [[1, -1, -1], [-1, 1, -1]]:
        with pytest.raises(InputError, match="0/1 vectors"):
            LabelSet.of(rows)
    with pytest.raises(InputError, match="0/1 vectors"):
        LabelSet.of([[0], [1, 2]]).encode([[0, 1, 0]])


@pytest.mark.parametrize("error", ["#N/A", "#NV", "#WERT!", "#¡VALOR!", "#Н/Д", "#DIV/0!"])
def test_a_spreadsheets_error_is_no_label(save, rows_of, error):
    path = save(f"text,label\nx,a\ny,{error}\nz,b\n")
    with pytest.warns(DataWarning, match="1 row.*error"):
        assert rows_of(path) == [("x", "a"), ("z", "b")]
    with pytest.warns(DataWarning, match="1 row.*error"):
        assert rows_of(path, label_separator="/") == [("x", ["a"]), ("z", ["b"])]


def test_a_hashtag_is_not_taken_for_an_error(save, rows_of):
    assert rows_of(save("text,label\nx,#NV\ny,#CA\n")) == [("x", "#NV"), ("y", "#CA")]


@pytest.mark.parametrize(
    ("cell", "separator"),
    [("a，b", ","), ("a,b", "，"), ("a،b", ", "), ("a；b", ";"), ("a｜b", "|"), ("[a，b]", ",")],
)
def test_a_separator_splits_in_its_other_forms(save, rows_of, cell, separator):
    path = save(f'text,label\nx,"{cell}"\n')
    assert rows_of(path, label_separator=separator) == [("x", ["a", "b"])]


@pytest.mark.parametrize(("yes", "no"), [("WAHR", "FALSCH"), ("VRAI", "FAUX"), ("DOĞRU", "YANLIŞ")])
def test_flags_may_be_in_a_spreadsheets_own_language(save, rows_of, yes, no):
    path = save(f"text;a;b\nx;{yes};{no}\ny;{no};{yes}\n")
    assert rows_of(path, label=["a", "b"]) == [("x", ["a"]), ("y", ["b"])]


def mostly_untagged(save, header, first, second, untagged):
    return save(
        f"text\t{header}\n" + f"x\t{first}\ny\t{second}\n" + f"z\t{untagged}\n" * 14, "a.tsv"
    )


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (("label", "a,b", "b", ""), {"label_separator": ","}),
        (("label", "['a']", "['b']", "[]"), {"multilabel": True}),
        (("label", "[1, 0, 0]", "[0, 1, 1]", ""), {}),
        (("a\tb", "1\t0", "0\t1", "\t"), {"label": ["a", "b"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::textclf_torch.errors.DataWarning")
def test_training_stops_to_ask_when_most_tag_cells_are_blank(save, rows_of, cells, options):
    path = mostly_untagged(save, *cells)
    with pytest.raises(InputError, match=r"14 of 16.*skip_unlabelled"):
        rows_of(path, **options)
    assert len(rows_of(path, skip_unlabelled=True, **options)) == 2
    assert rows_of(path, skip_unlabelled=False, **options)[2:] == [("z", [])] * 14


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (("a\tb", "1\t0", "0\t1", "0\t0"), {"label": ["a", "b"]}),
        (("a\tb", "1\t", "\t1", "\t"), {"label": ["a", "b"]}),
        (("label", "[1, 0, 0]", "[0, 1, 1]", "[0, 0, 0]"), {}),
        (("label", "{'a': 1, 'b': 0}", "{'a': 0, 'b': 1}", "{'a': 0, 'b': 0}"), {}),
    ],
)
def test_rows_that_say_no_to_every_label_are_not_in_doubt(save, rows_of, cells, options):
    assert rows_of(mostly_untagged(save, *cells), **options)[2:] == [("z", [])] * 14


def test_a_huge_f_string_is_not_parsed_as_python(save, rows_of):
    cell = "(f'" + "{a}" * 500_000 + "')"
    assert rows_of(save(f"text,label\nx,{cell}\n")) == [("x", cell)]
