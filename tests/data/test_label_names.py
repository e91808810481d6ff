from pathlib import Path

import pytest

from textclf_torch.data import Corpus, ReadOptions
from textclf_torch.data.label_names import read_label_names, with_listed_spelling
from textclf_torch.errors import DataWarning, InputError

DESCRIBED = {"billing": "charges, refunds", "late delivery": ""}
BARE = dict.fromkeys(DESCRIBED, "")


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
        ("a.csv", "billing\nlate delivery\n", "Type that word"),
        ("a.csv", "label,description\nbilling,charges\n,parcels\n", '"parcels" has no label'),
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
