import csv
import io

import numpy as np
import pandas as pd
import pytest

from pp_bounded.experiments._tables import table as _table
from pp_bounded.experiments._tables import text as _table_text
from pp_bounded.experiments._tables.cells import Cells
from pp_bounded.experiments._tables.columns import encode, learn_columns, read_target
from pp_bounded.experiments._tables.options import Habits
from pp_bounded.experiments._tables.table import as_text, read_table

CLEAN = """area,built,city,price
54.5,2019-03-04,Köln,10.5
-1250.25,2020-11-23,"Paris, 5e",20
77,2021-01-02,Köln,30
"""
X = [[54.5, 43528, 1, 0], [-1250.25, 44158, 0, 1], [77, 44198, 1, 0]]


def separated(separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


def dated(*dates):
    text = CLEAN
    for old, new in zip(["2019-03-04", "2020-11-23", "2021-01-02"], dates, strict=True):
        text = text.replace(old, new)
    return text


@pytest.fixture
def read(tmp_path):
    def read(content, columns=None, task="regression", **habits):
        path = tmp_path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if columns:
            table = read_table(path, [c.name for c in columns], Habits(**habits))
            return encode(Cells(table), columns)
        table = read_table(path, ["price"], Habits(**habits))
        target = read_target(table, "price", task, is_text=False)
        cells = Cells(target.table)
        columns = learn_columns(cells, [table.place("price")], [])
        return encode(cells, columns).x, target, columns

    return read


SAME = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": separated("\t"),
    "bars": separated("|"),
    "spaces": separated(" "),
    "separator line": "sep=;\n" + separated(";"),
    "decimal commas": separated(";").replace(".", ",").replace("1250", "1.250"),
    "spaces in thousands": separated(";").replace(".", ",").replace("1250", "1\u202f250"),
    "commas in thousands": CLEAN.replace("-1250.25", '"(1,250.25)"'),
    "minus sign": CLEAN.replace("-1250", "−1250"),
    "units": CLEAN.replace(".5,", ".5 m²,").replace(".25,", ".25 m²,").replace("77", "77m²"),
    "title": "price\nExported,today\n,,,\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n  \n,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "spaces after separators": CLEAN.replace(",2", ", 2").replace(',"', ', "'),
    "footer": CLEAN + "\nSource: ours,,,\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "totals": CLEAN + "Total,,,60.5\n",
    "repeated header": CLEAN.replace("77,", "area,built,city,price\n77,"),
    "row without a target": CLEAN + "oops,,Bonn,\n",
    "pandas' index": pd.read_csv(io.StringIO(CLEAN)).to_csv(),
    "reversed": pd.read_csv(io.StringIO(CLEAN)).iloc[:, ::-1].to_csv(index=False),
    "capitals": CLEAN.replace("area", "AREA ").replace("price", "Price"),
    "separate accents": CLEAN.replace("ö", "o\u0308", 1),
    "day first": dated("04/03/2019", "23/11/2020", "02/01/2021"),
    "month first": dated("3/4/19", "11/23/20", "1/2/21"),
    "dots": dated("04.03.2019", "23.11.2020", "2.1.2021"),
    "month names": dated("4 Mar 2019", "23-Nov-20", '"January 2, 2021"'),
    "time zones": dated("2019-03-04T01:00+01:00", "2020-11-23 00:00:00", "2021/01/02"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_saved_in_another_way_gives_the_same_numbers(read, name):
    x, target, _ = read(SAME[name])
    np.testing.assert_array_equal(x, X)
    assert target.y.tolist() == [10.5, 20, 30]


REFUSED = {
    "is empty": " \n",
    "no rows below": "area,price\n",
    "no column 'price'. Its columns are 'area', 'built'": CLEAN.replace("price", "cost"),
    "no column 'price'. Its columns are 'a', 'topic'": "a,topic\n1,size\n2,price\n3,age\n",
    "2 columns called 'area'": CLEAN.replace("built", "area"),
    "workbook": b"PK\x03\x04...",
    "line 2: the text is not UTF-8": CLEAN.replace("Köln", "Москва").encode("cp1251"),
    "row 3: it has 5 cell": CLEAN.replace('"', ""),
    "row 4: it has 3 cell": CLEAN.replace("77,", ""),
    "quote": CLEAN.replace(",30", ',"30'),
    "row 6, column 'area': 'about 77'": "Title\n\n" + CLEAN.replace("77", "about 77"),
    "row 4, column 'area': '#DIV/0!'": CLEAN.replace("77", "#DIV/0!"),
    "'1e999' is not a finite": CLEAN.replace("77", "1e999"),
    "'77 ft' should have no unit": CLEAN.replace("77", "77 ft"),
    "'7,7' does not fit a decimal point": CLEAN.replace("77", '"7,7"'),
    "'2021-02-30' is not a date": CLEAN.replace("2021-01-02", "2021-02-30"),
    "--date-order": dated("04/03/2019", "12/11/2020", "02/01/2021"),
    "'1.234' can be read two ways": "a;price\n1.234;1\n12;2\n",
    "'1,234' can be read two ways": 'a,price\n"1,234",1\n12,2\n',
    "sum of the rows above": "a,price\n" + "1,2\n0,3\n" * 6 + ",30\n",
    "no column to predict from": "a,price\n1,1\n1,2\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_fault_is_refused_with_its_place_and_cause(read, message):
    with pytest.raises(ValueError, match=message):
        read(REFUSED[message])


def test_options_and_other_columns_settle_what_is_ambiguous(read):
    assert read("a;price\n1.234;1\n12;2\n", decimal="comma")[0][0, 0] == 1234
    assert read("a;price\n1.234;1\n12;2\n", decimal="point")[0][0, 0] == 1.234
    assert read("a;price\n1.234;1,5\n12;2\n")[0][0, 0] == 1234
    assert read("a,price\n1.234,1\n12,2\n")[0][0, 0] == 1.234
    assert read(REFUSED["--date-order"], date_order="month-first")[0][0, 1] == 43558
    russian = CLEAN.replace("Köln", "Москва").encode("cp1251")
    assert read(russian, encoding="cp1251")[2][2].categories[0] == "Москва"


def test_each_size_limit_is_enforced(read, monkeypatch):
    with pytest.raises(ValueError, match="limit of 1,000 columns"):
        read("price" + ",a" * 1000 + "\n" + "1," * 1000 + "1\n")
    with pytest.raises(ValueError, match="limit of 100,000 rows"):
        read("a,price\n" + "1,2\n" * (_table.MOST_ROWS + 1))
    monkeypatch.setattr(_table_text, "MOST_BYTES", len(CLEAN) - 1)
    with pytest.raises(ValueError, match=r"limit of \d+ MB"):
        read(CLEAN)


def test_gaps_and_new_categories_follow_the_stated_rules(read):
    x, _, columns = read("a,b,c,price\n1,5,x,1\nNA,6,x,2\n4,9,y,3\n")
    assert x.tolist() == [[1, 0, 5, 1, 0], [2.5, 1, 6, 1, 0], [4, 0, 9, 0, 1]]
    new = read("C,extra,b,a\nY,0,,2\nz,0,1,\n,0,1,1\n", columns)
    assert new.x.tolist() == [[2, 0, 6, 0, 1], [2.5, 1, 1, 0, 0], [1, 0, 1, 0, 0]]
    assert new.novelties == [["no value in b"], ["a new category in c"], ["no value in c"]]


def test_a_share_is_not_taken_for_the_percentage_that_was_fitted(read):
    columns = read("a,price\n10%,1\n20%,2\n")[2]
    with pytest.raises(ValueError, match="should have the unit '%'"):
        read("a\n0.1\n", columns)


def test_a_row_of_units_is_not_predicted(read):
    with pytest.raises(ValueError, match=r"row 2: .* a row of units"):
        read(CLEAN.replace("price\n", "price\n,,,$\n"), read(CLEAN)[2])


def test_names_are_left_out_and_letter_case_keeps_categories_apart(read):
    rows = "".join(f"n{i}x,{['AA', 'Aa', 'aa'][i % 3]},{i}\n" for i in range(12))
    _, target, columns = read("name,gene,price\n" + rows)
    assert [(c.name, c.categories) for c in columns] == [("gene", ["AA", "Aa", "aa"])]
    assert "'name' is left out" in " ".join(target.table.notes)


@pytest.mark.parametrize(
    ("values", "task", "y"),
    [
        ("1 2.0 3", "classification", ["1", "2", "3"]),
        ("1 2.5 3", "regression", [1, 2.5, 3]),
        ("TRUE false True", "classification", ["true", "false", "true"]),
    ],
)
def test_the_task_is_told_from_the_target(read, values, task, y):
    rows = "".join(f"{i * i},{value}\n" for i, value in enumerate(values.split()))
    target = read("a,price\n" + rows, task=None)[1]
    assert (target.task, target.y.tolist()) == (task, y)


def test_formulas_become_text_and_numbers_stay_numbers():
    for cell in ("=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "＝1"):
        assert as_text(cell) == "'" + cell.strip()
    for cell in ("-1.5", "-1.234,5", "+3", "-1e-05", "-12%", "a-b", "me@example.org", "a, -b"):
        assert as_text(cell) == cell
    assert as_text("a;=1+1") == "a;'=1+1"
