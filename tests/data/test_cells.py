"""Numbers, times and categories as people write them."""

from datetime import UTC, datetime

import numpy as np
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from textclf_torch import TextClassifier
from textclf_torch._core.groups_and_times import group_numbers, time_numbers
from textclf_torch.data import ReadOptions, read_corpus
from textclf_torch.data.cells import as_numbers, infer_decimal
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.features.columns import ColumnFeaturizer

MARKS = [(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\u202f"), (",", " ")]
DATES = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d %b %Y"]
DATES += ["%B %d, %Y", "%d/%b/%y", "%a, %d %b %Y"]
CLOCKS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", "T%H:%M:%SZ", ", %I:%M:%S %p"]
moments = st.datetimes(datetime(1990, 1, 1), datetime(2040, 1, 1))


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=6),
    st.sampled_from([0, 2, 3]),
    st.sampled_from(MARKS),
    st.sampled_from(["{}", "${}", "{} €", "EUR {}"]),
)
def test_numbers_read_back_equal_or_are_refused(whole, places, marks, dress):
    values = [number / 10**places for number in whole]
    swap = str.maketrans({".": marks[0], ",": marks[1]})
    cells = [dress.format(f"{value:,.{places}f}".translate(swap)) for value in values]
    assert as_numbers(cells, "x", 0, marks[0]).tolist() == values
    try:
        decimal = infer_decimal(cells, "x", ";")
    except InputError as error:
        assert "`decimal=" in str(error) and places != 2
    else:
        assert as_numbers(cells, "x", 0, decimal).tolist() == values


@given(
    st.lists(moments, min_size=1, max_size=5),
    st.sampled_from(DATES),
    st.sampled_from(CLOCKS),
    st.booleans(),
)
def test_times_read_back_equal_or_are_refused(times, day, clock, padded):
    cells = [time.strftime(day + clock) for time in times]
    seconds = [
        datetime.strptime(cell, day + clock).replace(tzinfo=UTC).timestamp() for cell in cells
    ]
    if not padded:
        cells = [cell.removeprefix("0").replace(" 0", " ") for cell in cells]
    assert time_numbers(cells, len(cells), day + clock).tolist() == seconds
    try:
        assert time_numbers(cells, len(cells)).tolist() == seconds
    except InputError as error:
        assert "time_format" in str(error) and "%Y-" not in day and "%B" not in day


@pytest.mark.parametrize(
    ("cells", "form"),
    [
        (["31012024", "1022024"], "%d%m%Y"),
        (["11.2023", "01.2024"], "%m.%Y"),
        (["2023.9", "2023.10"], "%Y.%m"),
    ],
)
def test_numbers_that_may_be_dates_in_another_order_are_refused(cells, form):
    with pytest.raises(InputError, match=f'time_format="{form}"'):
        time_numbers(cells, 2)
    assert np.diff(time_numbers(cells, 2, form)) > 0 > np.diff(time_numbers(cells, 2, "number"))


@pytest.mark.parametrize("cells", [["20240131", "20240201"], ["1706659200", "5"], ["2023", "2024"]])
def test_other_numbers_stay_numbers(cells):
    assert time_numbers(cells, 2).tolist() == list(map(float, cells))


def test_accountants_spellings():
    cells = ["15%", "(3.5)", "-$1,234.50", "1,23,456.5", "1e3", "\u22122"]
    assert as_numbers(cells, "x").tolist() == [0.15, -3.5, -1234.5, 123456.5, 1000, -2]
    for cell in "1,234", "822,50", "(3", "--1", "$", "1.2.3", "1 2", "1e999", "50¢", "10²":
        with pytest.raises(InputError, match=r'"x".*`numeric`'):
            as_numbers([cell], "x")


def amounts(path, **options):
    rows = read_corpus(path, ReadOptions(**options), training=True, other={"n": "numeric"})
    return as_numbers(rows.columns["n"], "n").tolist()


def test_a_late_cell_decides_how_early_ones_are_read(save):
    early = "text;label;n\n" + "a;b;1.234\n" * 3000
    assert set(amounts(save(early + "a;b;2,5\n"))) == {1234, 2.5}
    assert set(amounts(save(early + "a;b;2.5\n"))) == {1.234, 2.5}
    assert set(amounts(save(early), decimal=",")) == {1234}
    assert set(amounts(save(early.replace(";", ",")))) == {1.234}
    for cells in ["1.234 €"], ["1.234", "0"]:
        with pytest.raises(InputError, match="decimal="):
            amounts(save("text,label,n\n" + "".join(f"a,b,{cell}\n" for cell in cells)))
    for rest, message in ("", "decimal="), ("a;b;2,5\na;b;2.5\n", '"2,5".*"2.5"'):
        with pytest.raises(InputError, match=message):
            amounts(save(early + rest))


def workbook(path, rows):
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet().write_formula(1, 2, "=1/0", None, "#DIV/0!")
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
            if "#N/A" in row:
                sheet.write_formula(number, row.index("#N/A"), "=NA()", None, "#N/A")
    return path


def test_a_typed_number_is_never_read_with_thousands(tmp_path, save):
    rows = [["text", "label", "n"], ["a", "b", 1.234], ["a", "b", "2,5"], ["a", "b", 987]]
    assert amounts(workbook(tmp_path / "rows.xlsx", rows), decimal=",") == [1.234, 2.5, 987]
    assert amounts(save('{"text": "a", "label": "b", "n": 1.234}', "a.json"), decimal=",") == [
        1.234
    ]


def test_an_empty_cell_is_zero_but_an_error_cell_is_refused(tmp_path, rows_of):
    rows = [["text", "a", "b"], ["one", 1, ""], ["two", 0, 1]]
    labels = {"label": ["a", "b"]}
    assert rows_of(workbook(tmp_path / "a.xlsx", rows), **labels) == [
        ("one", ["a"]),
        ("two", ["b"]),
    ]
    with pytest.raises(InputError, match=r'"b".*"#N/A"'):
        rows_of(workbook(tmp_path / "b.xlsx", [*rows, ["three", 1, "#N/A"]]), **labels)


def test_truth_values_keep_the_training_files_spelling(tmp_path, save):
    train = read_corpus(save("text,label\na,TRUE\nb,FALSE\nc,true\n"), ReadOptions(), training=True)
    book = workbook(tmp_path / "test.xlsx", [["text", "label"], ["a", True], ["b", False]])
    test = read_corpus(book, ReadOptions(), training=False, like=train.form)
    assert (train.labels, test.labels) == (["TRUE", "FALSE", "TRUE"], ["TRUE", "FALSE"])


def test_one_wild_number_does_not_flatten_its_column():
    table = {"text": ["note"] * 60, "age": [99999999, *range(21, 80)]}
    labels = [age > 50 for age in table["age"]]
    assert TextClassifier(numeric="age").fit(table, labels).score(table, labels) > 0.95


def test_a_category_or_a_group_has_one_meaning_however_it_is_spelt():
    def column(*cells):
        return Inputs([""] * len(cells), columns={"c": cells})

    block = ColumnFeaturizer.fit(column("Email", "email", "TRUE", "3", "30", "007"), [], ["c"])
    new = column("EMAIL ", True, "3.0", "30.00", "7", "")
    names = [block.term_names(row.indices) for row in block.transform(new)]
    assert names == [["[c = Email]"], ["[c = TRUE]"], ["[c = 3]"], ["[c = 30]"], [], []]
    assert block.count_unseen_categories(new) == {"c": 1}
    saved_earlier = ColumnFeaturizer.from_state(
        {"numeric": {}, "categorical": {"c": ["Email"]}}, {}
    )
    assert saved_earlier.transform(new).nnz == 0
    assert group_numbers(["Ann", "ann", 3, "3.0", "30"], 5).tolist() == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(
    ("cells", "decimal"),
    [
        (["£793", "£1,221"], "."),
        (["$1,221"], "."),
        (["793 €", "1.221 €"], ","),
        (["€793", "€1,221"], "."),
    ],
)
def test_money_has_no_three_decimals(cells, decimal):
    assert infer_decimal(cells, "amount", ",") == decimal
    assert as_numbers(cells, "amount", decimal=decimal)[-1] == 1221


@pytest.mark.parametrize("cells", [["$3.459", "$120"], ["1,799 €", "2 €"], ["R$ 5,499"]])
def test_a_price_that_may_have_three_decimals_is_ambiguous(cells):
    with pytest.raises(InputError, match="decimal="):
        infer_decimal(cells, "price", ",")


@pytest.mark.parametrize(
    "time",
    [
        "2024/01/25 3:11:12 PM GMT+1",
        "2024/01/25 7:41:12 p.m. GMT+5:30",
        "2024/01/25 3:11:12 AM GMT-11",
        "2024/01/25 9:11:12\u202fAM EST",
        "25.01.2024 15:11:12 CET",
        "Thu Jan 25 2024 15:11:12 GMT+0100 (Central European Standard Time)",
        "Thu Jan 25 14:11:12 +0000 2024",
        "Thu Jan 25 14:11:12 UTC 2024",
    ],
)
def test_a_zone_may_be_an_offset_or_a_name(time):
    assert time_numbers([time], 1) == time_numbers(["2024-01-25T14:11:12Z"], 1)
