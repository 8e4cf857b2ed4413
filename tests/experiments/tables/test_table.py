import csv
import datetime
import gzip
import io
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pp_bounded.experiments._tables import files
from pp_bounded.experiments._tables.cells import Cells
from pp_bounded.experiments._tables.columns import encode, learn_columns, read_inputs, read_target
from pp_bounded.experiments._tables.files import Reading
from pp_bounded.experiments._tables.rows import data_rows
from pp_bounded.experiments._tables.table import as_text, read_table

CLEAN = """area,built,city,price
54.5,2019-03-04,Köln,10.5
-1250.25,2020-11-23,"Paris, 5e",20
77,2021-01-02,Köln,30
"""
X = [[54.5, 43528, 1], [-1250.25, 44158, 0], [77, 44198, 1]]
FRAME = pd.read_csv(io.StringIO(CLEAN), parse_dates=["built"])
TYPED = [list(FRAME), *FRAME.astype(object).to_numpy().tolist()]


def workbook(**sheets):
    book, file = openpyxl.Workbook(write_only=True), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def rewritten(book, change):
    """A workbook as another program writes it, with each XML part changed."""
    old, file = zipfile.ZipFile(io.BytesIO(book)), io.BytesIO()
    with zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name).decode()))
    return file.getvalue()


def prefixed(xml):
    if not re.search("<(worksheet|workbook) ", xml):
        return xml
    return re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x=")


def table_of(**columns):
    """With a target of its own, unless one is given."""
    frame = pd.DataFrame(columns)
    return frame.assign(price=frame.get("price", np.sin(frame.index).round(2))).to_csv(index=False)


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
    def read(content, columns=None, task="regression", missing=(), **reading):
        path = tmp_path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        wanted = [column.name for column in columns] if columns else ["price"]
        known = [word for column in columns or () for word in column.categories]
        cells = data_rows(Cells(read_table(path, wanted, Reading(**reading))), known)
        if columns:
            return encode(cells, columns)
        target = read_target(cells, "price", task, missing, is_text=False)
        cells, rows = target.cells, np.arange(len(target.y))
        inputs = read_inputs(cells, [cells.table.place("price")], [], [])
        columns = learn_columns(cells.table, inputs, rows, medians=False)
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
    "a total and a mean": CLEAN + "-1118.75,,Total,60.5\n-372.92,,Average,20.2\n",
    "subtotals": CLEAN.replace("77,", "-1195.75,,A total,30.5\n77,")
    + "77,,B total,30\n-1118.75,,Grand total,60.5\n",
    "letter case in a category": CLEAN.replace("Köln", "köln", 1),
    "row of units": CLEAN.replace("price\n", "price\nm²,,,$\n"),
    "group names above": "House,,,Sale\n" + CLEAN,
    "line break in a cell": CLEAN.replace("Paris, 5e", "1, Rue Neuve,\nParis, 5e, France"),
    "gzip": gzip.compress(separated(";").encode("cp1252")),
    "Parquet": FRAME.astype({"area": "f4", "city": "category"}).set_axis([3, 1, 7]).to_parquet(),
    "workbook": workbook(data=TYPED),
    "workbook of text": workbook(data=csv.reader(io.StringIO(CLEAN))),
    "workbook with notes": workbook(
        about=[["price"], ["of houses"]],
        data=[[], [None, "Houses"], *([None, *row] for row in TYPED), [], [None, "Source: ours"]],
    ),
    "weekdays": dated(
        *(f'"{d}"' for d in ("Mon, 4 March 2019", "23rd Nov 2020", "Sat 2021-01-02"))
    ),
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
    "closing dots": dated("4. 3. 2019.", "23.11.2020.", "2021. 01. 02."),
    "Japanese dates": dated("2019年3月4日", "2020年11月23日", "2021年01月02日"),
    "short years after names": dated('"Mar 4, 19"', "Mon Nov 23 00:00:00 2020", "Jan 2 21"),
    "apostrophes": CLEAN.replace("54.5", "'54.5").replace("-1250", "'-1250"),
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
    "no .xlsx workbook": b"PK\x03\x04...",
    "damaged gzip": gzip.compress(CLEAN.encode())[:-9],
    "damaged Parquet": FRAME.to_parquet()[:-9],
    "neither text": b"\x89PNG\r\n\x1a\n\0\0\0",
    "sheets 'a', 'b'. Choose one with --sheet": workbook(a=TYPED, b=TYPED),
    "row 2, column 'area': '#REF!'": workbook(a=[TYPED[0], ["#REF!", *TYPED[1][1:]], *TYPED[2:]]),
    "cell D3: its formula has never": workbook(a=[*TYPED[:2], [*TYPED[2][:3], "=A3*2"], TYPED[3]]),
    "no column 'price'. Its columns are 'a', 'unit price'": "a,unit price\n1,2\n3,4\n",
    "row 2: a quote is not closed": CLEAN.replace("Köln", '"Köln', 1),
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
    "'58:30' may be in hours or in minutes": "time,price\n58:30,1\n1:02:11,2\n",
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
    assert read(dated("19/03/04", "20/11/23", "21/01/02"), date_order="year-first")[0].tolist() == X
    polish = CLEAN.replace("Köln", "Łódź").encode("cp1250")
    assert read(polish, encoding="cp1250")[2][2].categories[0] == "Łódź"
    with pytest.raises(ValueError, match="line 2: the text is not utf-8"):
        read(polish, encoding="utf-8")
    assert read(workbook(a=TYPED[:3], b=TYPED), sheet="B")[0].tolist() == X


def test_a_workbooks_numbers_need_no_decimal_mark(read):
    rows = [["a", "b", "price"], [1.234, "1,5", 1], [2.345, "2,5", 2]]
    for decimal in (None, "comma"):
        assert read(workbook(s=rows), decimal=decimal)[0].tolist() == [[1.234, 1.5], [2.345, 2.5]]


@pytest.mark.parametrize("spelling", [str, prefixed])
def test_a_formula_counts_only_once_it_has_been_calculated(read, spelling):
    def saved(value, stale):
        def change(xml):
            xml = re.sub("<v ?/>|<v></v>", f"<v>{value}</v>", xml)
            return spelling(xml.replace(' fullCalcOnLoad="1"', ' fullCalcOnLoad="1"' * stale))

        return rewritten(workbook(s=[["a", "price"], ["=B2-1", 1], [5, 2]]), change)

    for book in (saved("", stale=False), saved(0, stale=True)):
        with pytest.raises(ValueError, match=r"cell A2: its formula has never.*save it"):
            read(book)
    assert read(saved(0, stale=False))[0].tolist() == [[0], [5]]
    assert read(saved(7, stale=True))[0].tolist() == [[7], [5]]


@pytest.mark.parametrize("sign", "€£¥")
def test_a_windows_file_of_prices_gives_numbers(read, sign):
    rents = 450 + 7 * np.arange(60) ** 2
    text = table_of(rent=[f"{sign}{rent}" for rent in rents])
    assert read(text.encode("cp1252"))[0][:, 0].tolist() == rents.tolist()


@pytest.mark.parametrize("spelling", [str, prefixed])
def test_a_cell_that_is_merged_downwards_counts_for_each_of_its_rows(read, spelling):
    book, file = openpyxl.Workbook(), io.BytesIO()
    rows = [["Sales"], ["Place", None, "price"], ["a", "town"], [1, "x", 1], [5, None, 2]]
    for row in [*rows, [2, "y", 3], [7, None, 4], [3, None, 5], [4, None, 6]]:
        book.active.append(row)
    for cells in ("A1:C1", "A2:B2", "C2:C3", "B4:B5", "B6:B8"):
        book.active.merge_cells(cells)
    book.save(file)
    x, target, columns = read(rewritten(file.getvalue(), spelling))
    assert columns[1].categories == ["y", "x"]
    assert x[:, 1:].tolist() == [[0, 1]] * 2 + [[1, 0]] * 3 + [[0, 0]]
    assert target.y.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_category_called_total_is_no_subtotal(read):
    text = "a,operation,price\n1,Partial,2\n1,Total,2\n" + "3,Partial,1\n2,Total,5\n" * 4
    assert len(read(text)[0]) == 10


def test_labels_that_differ_only_in_spelling_are_one_class(read):
    labels = ["Male", "male", "Female", "Male.", "Male", "ＦＥＭＡＬＥ", "Female"]
    target = read(table_of(a=np.arange(7) ** 2, price=labels), task=None)[1]
    assert target.y.tolist() == ["Male", "Male", "Female", "Male", "Male", "Female", "Female"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([" $1,200.50 ", " $-   ", " $(3.00)", "($4.00)"], [1200.5, 0, -3, -4]),
        (["9:30", "12:15 AM", "1:45:00 PM", "36:00"], [9.5, 0.25, 13.75, 36]),
        ([datetime.time(9, 30), datetime.timedelta(hours=36, seconds=36)], [9.5, 36.01]),
        (["03/2019", "11/2020"], [43525, 44136]),
    ],
    ids=["accounts", "clock", "typed times", "months"],
)
def test_a_spreadsheets_formats_give_their_values(read, cells, values):
    rows = [["a", "price"], *([cell, number] for number, cell in enumerate(cells))]
    assert read(workbook(s=rows))[0][:, 0] == pytest.approx(values)


def test_a_comma_and_a_space_separate_cells_that_hold_spaces(read):
    rows = "east yard, 60.5, 115.8\nwest yard, 67.8, 118.8\n" * 3
    assert [c.name for c in read("site name, width, price\n" + rows)[2]] == ["site name", "width"]


def test_a_last_row_is_a_summary_only_if_its_numbers_are(read):
    rows = "a,grade,price\n" + "1,Poor,2\n4,Good,6\n" * 6
    assert len(read(rows + "3,Average,5\n")[0]) == 13
    assert len(read(rows + "2.5,Average,4\n")[0]) == 12
    assert len(read(rows + "30,,48\n")[0]) == 12


@pytest.mark.parametrize("year", ["2023", "2023 "])
def test_quarters_are_categories_and_no_numbers_with_a_unit(read, year):
    quarters = [f"{year}Q{number}" for number in (2, 3, 4)]
    assert read(table_of(quarter=quarters * 2))[2][0].categories == quarters


def test_a_surveys_second_header_is_no_class(read):
    text = "Age,Cycles?,price\nResponse,Response,Response\n" + "<30,No,Yes\n30+,Yes,No\n" * 6
    target = read(text, task=None)[1]
    assert set(target.y) == {"Yes", "No"}
    assert "second header, or a row of units: row 2" in target.cells.table.notes[0]


def years_of(x):
    return [(datetime.date(1899, 12, 30) + datetime.timedelta(days)).year for days in x[:, 0]]


def test_two_digit_years_form_one_run_that_ends_by_today(read):
    years = list(range(1935, 2006, 5))
    x, _, columns = read(table_of(born=[f"9/28/{year % 100:02}" for year in years]))
    assert years_of(x) == years
    assert years_of(read("born\n9/28/40\n28-Sep-22\n", columns).x) == [1940, 2022]

    now = datetime.date.today().year
    due = table_of(due=[f"9/28/{year % 100:02}" for year in range(now - 2, now + 3)])
    with pytest.raises(ValueError, match=r"row 5.*past or the future.*--last-year"):
        read(due)
    assert years_of(read(due, last_year=now + 30)[0]) == list(range(now - 2, now + 3))


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ("1.1 1.10 1.2 1.20", "classification"),
        ("007 7 08", None),
        ("1234567890123456781 1234567890123456782 1234567890123456783", None),
        ("K Na Cl", None),
    ],
)
def test_labels_stay_as_they_were_typed(read, labels, task):
    labels = labels.split() * 2
    assert (
        read(table_of(a=np.arange(len(labels)) ** 2, price=labels), task=task)[1].y.tolist()
        == labels
    )


def test_na_is_a_category_of_an_input_and_is_asked_about_in_the_target(read):
    regions = ["EU", "NA", "", "NA"] * 2
    assert read(table_of(region=regions))[2][0].categories == ["NA", "", "EU"]
    text = table_of(a=np.arange(8) ** 2, price=["EU", "NA", "APAC", "NA"] * 2)
    with pytest.raises(ValueError, match=r"row 3.*in 4 row.*--missing=NA.*--missing=none"):
        read(text, task=None)
    assert set(read(text, task=None, missing=["none"])[1].y) == {"EU", "NA", "APAC"}
    assert set(read(text, task=None, missing=["NA"])[1].y) == {"EU", "APAC"}


@pytest.mark.parametrize(("code", "rows", "size"), [(-200, 90, 2), (-200, 90, 250), (99999, 1, 2)])
def test_a_target_that_may_be_a_code_is_asked_about(read, code, rows, size):
    y = np.random.default_rng(0).gamma(2, size / 2, 500).round(1)
    assert len(read(table_of(a=np.sin(y), price=y))[1].y) == 500
    y[10 : 10 + rows] = code
    text = table_of(a=np.sin(y), price=y)
    with pytest.raises(ValueError, match=f"row 12.*in {rows} row.*--missing={code}. If"):
        read(text)
    assert read(text, missing=[str(code)])[1].y.tolist() == y[y != code].tolist()
    assert read(text, missing=["none"])[1].y.tolist() == y.tolist()


@pytest.mark.parametrize(
    ("name", "numbers", "is_kept"),
    [
        ("n", range(1, 21), False),
        ("respondent", range(9000, 8980, -1), False),
        ("n", [7 * i % 20 for i in range(20)], False),
        ("OrderID", [i**3 for i in range(20)], False),
        ("paid", [i**3 for i in range(20)], True),
        ("year", range(1990, 2010), True),
    ],
)
def test_a_column_that_numbers_the_rows_is_left_out(read, name, numbers, is_kept):
    columns = read(table_of(**{name: numbers, "a": np.arange(20) % 3}))[2]
    assert (name in [column.name for column in columns]) == is_kept


def test_hundreds_of_categories_get_an_input_each(read):
    assert read(table_of(shop=[f"shop {i % 300}" for i in range(900)]))[0].shape == (900, 300)


def test_each_size_limit_is_enforced(read, monkeypatch):
    with pytest.raises(ValueError, match="limit of 1,000 columns"):
        read("price" + ",a" * 1000 + "\n" + "1," * 1000 + "1\n")
    with pytest.raises(ValueError, match="limit of 100,000 rows"):
        read("a,price\n" + "1,2\n" * (files.MOST_ROWS + 1))
    monkeypatch.setattr(files, "MOST_BYTES", 50_000)
    long = pd.DataFrame({"a": "x" * 100, "price": np.arange(1000) % 2})
    text, book = long.to_csv().encode(), workbook(s=[list(long), *long.to_numpy().tolist()])
    packed = [gzip.compress(text), book, long.to_parquet()]
    assert max(map(len, packed)) < files.MOST_BYTES
    for content in (text, *packed):
        with pytest.raises(ValueError, match=r"limit of \d+ MB, unpacked"):
            read(content)


def test_gaps_and_new_categories_follow_the_stated_rules(read):
    x, _, columns = read("a,b,c,price\n1,5,x,1\nNA,6,x,2\n4,9,y,3\n5,6,y,1\n")
    a, b = columns[0].fill, columns[1].fill
    assert (a, b) == pytest.approx((10 / 3, 6.5), abs=0.1)
    assert x.tolist()[:3] == [[1, 0, 5, 1, 0], [a, 1, 6, 1, 0], [4, 0, 9, 0, 1]]
    new = read("C,extra,b,a\nY,0,,2\nz,0,1,\n,0,1,1\n", columns)
    assert new.x.tolist() == [[2, 0, b, 0, 1], [a, 1, 1, 0, 0], [1, 0, 1, 0, 0]]
    assert new.novelties == [["no value in b"], ["a new category in c"], ["no value in c"]]


def test_a_share_is_not_taken_for_the_percentage_that_was_fitted(read):
    columns = read("a,price\n10%,1\n20%,2\n")[2]
    with pytest.raises(ValueError, match="should have the unit '%'"):
        read("a\n0.1\n", columns)


def test_a_row_of_units_is_not_predicted(read):
    assert read(CLEAN.replace("price\n", "price\n,,,$\n"), read(CLEAN)[2]).x.tolist() == X


def test_a_new_row_with_a_fitted_category_is_no_summary(read):
    columns = read("a,grade,price\n" + "1,Poor,2\n4,Good,6\n3,Average,3\n" * 4)[2]
    assert len(read("a,grade\n3,Good\n2,Poor\n3,Average\n", columns).x) == 3


def test_names_are_left_out_and_letter_case_keeps_categories_apart(read):
    rows = "".join(f"n{i}x,{['AA', 'Aa', 'aa'][i % 3]},{i}\n" for i in range(12))
    _, target, columns = read("name,gene,price\n" + rows)
    assert [(c.name, c.categories) for c in columns] == [("gene", ["AA", "Aa", "aa"])]
    assert "'name' is left out" in " ".join(target.cells.table.notes)


@pytest.mark.parametrize(
    ("values", "task", "y"),
    [
        ("1 2 2.0 2", "classification", ["1", "2", "2", "2"]),
        ("1 2.5 3", "regression", [1, 2.5, 3]),
        ("No YES no No", "classification", ["No", "YES", "No", "No"]),
    ],
)
def test_the_task_is_told_from_the_target(read, values, task, y):
    rows = "".join(f"{i * i},{value}\n" for i, value in enumerate(values.split()))
    target = read("a,price\n" + rows, task=None)[1]
    assert (target.task, target.y.tolist()) == (task, y)


def test_formulas_become_text_and_numbers_stay_numbers():
    for cell in (
        "=1+1",
        "+A1",
        "-2+3",
        "@SUM(A1)",
        "\t=1",
        "＝1",
        "+44 20 7946 0000",
        "+4930123456",
    ):
        assert as_text(cell) == "'" + cell.strip()
    for cell in ("-1.5", "-1.234,5", "+3", "-1e-05", "-12%", "a-b", "me@example.org", "a, -b"):
        assert as_text(cell) == cell
    assert as_text("a;=1+1") == "a;'=1+1"
