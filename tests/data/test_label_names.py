from pathlib import Path

import pytest

from textclf_torch.data import Corpus, ReadOptions, iter_corpus, read_corpus
from textclf_torch.data.corpus import LabelForm
from textclf_torch.data.label_names import read_label_names, with_listed_spelling
from textclf_torch.data.readers.request import CHUNK_ROWS
from textclf_torch.errors import DataWarning, InputError

DESCRIBED = {"billing": "charges, refunds", "late delivery": ""}
BARE = dict.fromkeys(DESCRIBED, "")

ignoring_warnings = pytest.mark.filterwarnings("ignore::textclf_torch.errors.DataWarning")


def read(name, content):
    Path(name).write_bytes(content.encode())
    return read_label_names(name, ReadOptions())


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'label,description\nbilling,"charges, refunds"\nlate delivery,\n', DESCRIBED),
        (
            "a.csv",
            "\ufeffLabel ; Description\r\nbilling ;charges, refunds\r\n;\r\nlate delivery;",
            DESCRIBED,
        ),
        ("a.csv", 'label,description\nbilling,"charges, refunds"\nlate delivery\n', DESCRIBED),
        (
            "a.tsv",
            "description\tlabel\ncharges,\tbilling\n\tlate delivery\nrefunds\tbilling\n",
            DESCRIBED,
        ),
        (
            "a.jsonl",
            '{"label":"billing","description":"charges, refunds"}\n{"label":"late delivery"}',
            DESCRIBED,
        ),
        ("a.csv", "label\nbilling\nlate delivery\n", BARE),
        ("a.txt", "\ufeffbilling \r\n\r\nlate delivery", BARE),
        ("a.csv", "Category\nbilling\nlate delivery\n", BARE),
        ("a.txt", "Categories:\nbilling\nlate delivery\n", BARE),
        ("a.txt", "label\nbilling\nlate delivery\n", BARE),
        ("a.txt", "label\tdescription\nbilling\tcharges, refunds\nlate delivery\t\n", DESCRIBED),
    ],
)
def test_a_list_of_labels_reads_the_same_however_it_was_saved(name, content, expected):
    assert read(name, content) == expected


def test_descriptions_under_another_name_are_not_lost_in_silence():
    with pytest.warns(DataWarning, match='no column "description"'):
        assert read("a.csv", "label,definition\nbilling,charges\nlate delivery,parcels\n") == BARE


def test_rows_take_the_spelling_of_the_list():
    rows = Corpus(["a", "b"], [["BILLING", "billing"], ["Late  delivery", "Other"]])
    assert with_listed_spelling(rows, BARE).labels == [["billing"], ["late delivery", "Other"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "billing\nlate delivery\n", 'a.csv.*"label"'),
        ("a.csv", "label,description\nbilling,charges\n,parcels\n", 'a.csv.*"parcels"'),
        ("a.txt", "billing: charges\ndelivery: parcels\n", "description"),
        ("a.txt", "billing\tcharges\ndelivery\tparcels\n", "description"),
        ("a.txt", "\n", "a.txt"),
    ],
)
def test_a_doubtful_list_is_refused(name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_a_first_line_that_could_be_a_label_is_not_dropped_in_silence():
    with pytest.warns(DataWarning, match='"name".*header'):
        assert read("a.txt", "name\nbilling\nlate delivery\n") == BARE
    assert list(read("a.txt", "label\nname\nbilling\n")) == ["name", "billing"]


def test_two_spellings_in_the_list_are_one_label():
    with pytest.warns(DataWarning, match='"Fee." as "fee"'):
        assert read("a.csv", "label,description\nfee,a\nFee.,b\n") == {"fee": "a b"}


@pytest.mark.parametrize("numbers", [["0", "1"], ["1", "2"], ["LABEL_0", "LABEL_1"]])
def test_numbered_rows_beside_names_are_refused_with_the_table_that_pairs_them(numbers):
    rows = Corpus(["a", "b"], numbers[::-1])
    table = f"label,description.*{numbers[0]},billing.*{numbers[1]},late delivery"
    with pytest.raises(InputError, match=table):
        with_listed_spelling(rows, BARE)
    assert with_listed_spelling(rows, [*numbers, "other"]).labels == numbers[::-1]


@pytest.fixture
def table(save):
    def table(labels, name="rows.csv"):
        return save("text,label\n" + "".join(f'some text,"{label}"\n' for label in labels), name)

    return table


def labels_in(path, like=None, **options):
    return read_corpus(path, ReadOptions(**options), training=like is None, like=like).labels


@pytest.mark.parametrize(
    ("usual", "other", "shown"),
    [
        ("billing", "Billing", "Billing"),
        ("Billing", "billing.", "billing."),
        ("late fee", "late  fee", "late  fee"),
        ("billing", "billing\u200f", r"billing\u200f"),
        ("1", "1.0", "1.0"),
        ("P1", "p1", "p1"),
    ],
)
def test_a_label_takes_its_commonest_spelling_and_the_other_is_named(table, usual, other, shown):
    path = table([other, usual, usual, "login"])
    with pytest.warns(DataWarning, match="merge_labels=False") as caught:
        assert labels_in(path) == [usual, usual, usual, "login"]
    assert f'"{shown}"' in str(caught[0].message)
    assert labels_in(path, merge_labels=False) == [other, usual, usual, "login"]


@ignoring_warnings
def test_stray_marks_are_neither_a_label_nor_part_of_one(table):
    assert labels_in(table(["fee\u200f", "\u200f", "login"])) == ["fee", "login"]


@ignoring_warnings
def test_later_batches_and_files_keep_the_first_spelling(table):
    paths = [table(["fee"] * CHUNK_ROWS + ["FEE", "Login"]), table(["Fee", "login"], "more.csv")]
    batches = iter_corpus(paths, ReadOptions(), training=True, batch_size=1000)
    assert {label for batch in batches for label in batch.labels} == {"fee", "Login"}


@ignoring_warnings
def test_tags_are_merged_and_counted_once_in_a_row(table):
    path = table(["fee|Fee|login", "fee", "login|late", "LOGIN."])
    expected = [["fee", "login"], ["fee"], ["login", "late"], ["login"]]
    assert labels_in(path, label_separator="|") == expected


@ignoring_warnings
def test_a_test_file_takes_the_spellings_of_the_training_rows(table):
    train = read_corpus(table(["fee", "1"]), ReadOptions(), training=True)
    test = table(["FEE", "FEE", "1.0", "new"], "test.csv")
    assert labels_in(test, train.form) == ["fee", "fee", "1", "new"]


@ignoring_warnings
def test_columns_of_flags_take_the_spellings_of_the_model(save):
    model = LabelForm(True, classes=("fee", "login"))
    path = save("text,Fee,Login\nx,1,0\ny,1,1\n")
    assert labels_in(path, model, label=["Fee", "Login"]) == [["fee"], ["fee", "login"]]


def test_columns_of_flags_that_differ_in_case_stay_apart(save):
    assert labels_in(save("text,a,A\nx,1,0\ny,0,1\n"), label=["a", "A"]) == [["a"], ["A"]]


def test_a_model_with_both_spellings_is_tested_on_exact_labels(table):
    model, labels = LabelForm(False, classes=("CO", "Co", "Ni")), ["Co", "CO", "NI"]
    assert labels_in(table(labels), model) == labels


@ignoring_warnings
def test_single_letters_that_differ_in_case_need_a_decision(table):
    path = table(["C", "C", "c", "f#"])
    with pytest.raises(InputError, match=r'"C" and "c".*merge_labels'):
        labels_in(path)
    assert labels_in(path, merge_labels=True) == ["C", "C", "C", "f#"]
    assert labels_in(path, merge_labels=False) == ["C", "C", "c", "f#"]
    assert labels_in(table(["Y", "Y", "y", "N"])) == ["Y", "Y", "Y", "N"]


@ignoring_warnings
def test_a_label_is_excluded_in_every_spelling(table):
    path = table(["other", "Other.", "fee"])
    assert labels_in(path, exclude_labels="OTHER") == ["fee"]
    assert labels_in(path, exclude_labels="other", merge_labels=False) == ["Other.", "fee"]
