"""A column's cells as numbers, dates or categories. What could be read two ways is refused."""

import copy
import datetime
import re
import unicodedata
import warnings
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from .files import COULD_BE_THOUSANDS
from .table import Table
from .text import tidy

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}
# Among words, these can be answers.
_MISSING_NUMBER = _MISSING | {"none", "nat", "-", "--", "."}
_FEW = 12

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
# More digits than a float holds.
_LONG_CODE = re.compile(r"\d{16,}")
_PADDED = re.compile(r"0\d+")
_WRITTEN = re.compile(
    r"(?P<sign>[+-]?) ?(?P<before>[A-Z]{0,2}[$€£¥₹]|[A-Z]{3} )? ?(?P<inner>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<power>[eE][+-]?\d+)?"
    # The Q2 of 2024Q2 is a quarter, and no square.
    r"(?P<trailing>-?) ?(?P<after>[%$€£¥₹]|°? ?(?![HQ]\d)[^\W\d_]{1,8}[23]?"
    r"(?:/[^\W\d_]{1,4}[23]?)?)?"
)
# With a decimal point. Groups of two are India's.
_GROUPED = re.compile(r"(\d*|[1-9]\d{0,2}(?:([,' ])(?:\d{2,3}\2)*\d{3}))(\.\d*)?")
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?")
_SWAP = str.maketrans(".,", ",.")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What is worth giving to pandas, which would take nearly any number or word for a date.
_DATE = re.compile(
    r"(?:[a-z]{3,9},? )?(?P<date>(?P<first>\d\d?)([./-]) ?\d\d?\3 ?\d\d(?:\d\d)?"
    r"|\d{4}([./-]) ?\d\d?\4 ?\d\d?|\d{4}年\d\d?月\d\d?日"
    r"|(?:19|20)\d\d-(?:0\d|1[012])|(?:0\d|1[012])/(?:19|20)\d\d"
    rf"|\d\d?(?:st|nd|rd|th|\.)?[ /-]?{_MONTH}[.,]?[ /-]?\d\d(?:\d\d)?"
    rf"|{_MONTH}\.?[ -](?:\d{{4}}|\d\d?(?:st|nd|rd|th)?,? (?:[\d:]{{8}} )?\d\d(?:\d\d)?)"
    r")\.?(?:,?[ T]\d.*)?",
    re.IGNORECASE,
)
_YEAR_MONTH_DAY = str.maketrans("年月", "--", "日")
# Spreadsheets count days from here.
EPOCH = np.datetime64("1899-12-30", "s")
_NO_TIME = np.datetime64("NaT", "s")


class _Number(NamedTuple):
    """A cell's value under a decimal point and under a decimal comma; NaN where it has none."""

    point: float
    comma: float
    unit: str


def _number(text: str) -> _Number:
    # A quick way for nearly every cell of a large file.
    if _PLAIN.fullmatch(text) and not COULD_BE_THOUSANDS.fullmatch(text):
        return _Number(float(text), np.nan if "." in text else float(text), "")
    text = tidy(unicodedata.normalize("NFKC", text)).removeprefix("'")
    if clock := _CLOCK.fullmatch(text.lower()):
        hours = int(clock[1]) % 12 + 12 * (clock[4] == "pm") if clock[4] else int(clock[1])
        value = hours + int(clock[2]) / 60 + float(clock[3] or 0) / 3600
        return _Number(value, value, "hours")
    # Accountants put a loss in brackets, and write a dash for zero.
    text = re.sub(r"^([$€£¥₹]? ?)\((.*)\)$", r"-\1\2", text)
    text = text.replace("-", "0") if re.fullmatch("[$€£¥₹] ?-|- ?[$€£¥₹]", text) else text
    found = _WRITTEN.fullmatch(text)
    if not found or len(sign := found["sign"] + found["inner"] + found["trailing"]) > 1:
        return _Number(np.nan, np.nan, "")
    point, comma = (
        float(sign + re.sub("[,' ]", "", digits) + (found["power"] or ""))
        if _GROUPED.fullmatch(digits)
        else np.nan
        for digits in (found["digits"], found["digits"].translate(_SWAP))
    )
    return _Number(point, comma, (found["before"] or "").strip() + (found["after"] or ""))


class Cells:
    """Reads the columns of one table, whose clear numbers settle the unclear ones."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._parsed: dict[int, pd.DataFrame] = {}

    def only(self, rows: Any) -> Self:
        """The same for some of the rows, without reading them again."""
        other = copy.copy(self)
        other.table = replace(self.table, cells=self.table.cells.loc[rows])
        other._parsed = {place: p[p.index.isin(rows)] for place, p in self._parsed.items()}
        return other

    def _present(self, place: int, missing: set[str], kept: Collection[str] = ()) -> pd.Series:
        codes, distinct = pd.factorize(self.table.cells[place])
        texts = np.array([tidy(text) for text in distinct], object)
        present = np.array([text.lower() not in missing or text in kept for text in texts], bool)
        return pd.Series(texts[codes], self.table.cells.index, object)[present[codes]]

    def parsed(self, place: int) -> pd.DataFrame:
        """Each filled cell's ``text``, its value by either decimal mark, and its ``unit``."""
        if place not in self._parsed:
            present = self._present(place, _MISSING_NUMBER)
            codes, distinct = pd.factorize(present)
            parsed = pd.DataFrame(map(_number, distinct), columns=_Number._fields)
            parsed = parsed.astype({"point": float, "comma": float}).iloc[codes]
            self._parsed[place] = parsed.set_axis(present.index).assign(text=present)
        return self._parsed[place]

    def kind(self, place: int) -> str:
        """What at least half of the filled cells are: a "number", a "date", or else "text"."""
        parsed = self.parsed(place)
        numbers = parsed[parsed["point"].notna() | parsed["comma"].notna()]
        if 2 * len(numbers) < len(parsed) or not len(parsed):
            dates = sum(map(bool, map(_DATE.fullmatch, parsed["text"].to_numpy())))
            return "date" if 2 * dates >= len(parsed) > 0 else "text"
        texts = set(numbers["text"].to_numpy())
        is_ranks = (numbers["unit"] != "").all() and numbers["unit"].nunique() > 1
        # Such as 007 beside 7, which as numbers would merge.
        is_codes = any(_PADDED.fullmatch(t) and t.lstrip("0") in texts for t in texts)
        is_codes |= all(map(_LONG_CODE.fullmatch, texts))
        return "text" if is_codes or (is_ranks and len(texts) <= _FEW) else "number"

    def is_plain(self, row: int, place: int) -> bool:
        """Whether a filled cell is a number or a date."""
        cell = self.parsed(place).loc[row]
        return bool(cell[["point", "comma"]].notna().any() or _DATE.fullmatch(cell["text"]))

    def _marks(self, place: int) -> set[str]:
        """The decimal marks that some cell of this column needs."""
        point, comma = (self.parsed(place)[mark].notna() for mark in ("point", "comma"))
        needed = {"point": point & ~comma, "comma": comma & ~point}
        return {mark for mark, rows in needed.items() if rows.any()}

    @cached_property
    def decimal(self) -> str | None:
        """The whole file's decimal mark, if it is known."""
        if self.table.reading.decimal:
            return self.table.reading.decimal
        places = (p for p in self.table.cells if self._marks(p) and self.kind(p) == "number")
        marks = set().union(*map(self._marks, places))
        return marks.pop() if len(marks) == 1 else None

    def numbers(self, place: int, remedy: str, unit: str | None = None) -> tuple[pd.Series, str]:
        """Values, NaN where they are missing, and the unit beside them, which must be ``unit``."""
        table, parsed = self.table, self.parsed(place)
        point, comma, marks = parsed["point"], parsed["comma"], self._marks(place)
        unreadable = ~(np.abs(point) < 1e100) & ~(np.abs(comma) < 1e100)
        self._refuse(unreadable, place, f"is not a finite number. {remedy}")
        mark = table.reading.decimal
        if mark is None and marks:
            mark = "comma" if comma.count() > point.count() else "point"
        if mark is None and (unclear := point != comma).any():
            mark = self.decimal
            # Where commas separate the cells, an unquoted 1.234 is what it seems.
            if mark is None and (table.separator != "," or (point > comma).any()):
                problem = "can be read two ways. Give --decimal point or --decimal comma."
                self._refuse(unclear, place, problem)
        values = parsed[mark := mark or "point"]
        problem = f"does not fit a decimal {mark}. Write all the column's numbers in one way."
        self._refuse(values.isna(), place, problem)

        units = parsed["unit"]
        if unit is None:
            unit = units.mode().iloc[0] if len(units) else ""
        elif unit != "%":
            units = units.where(units != "", unit)
        expected = f"the unit {unit!r}" if unit else "no unit"
        self._refuse(units != unit, place, f"should have {expected}, as its column has. {remedy}")
        if unit == "hours" and parsed["text"].str.fullmatch(r"\d+:\d+:[\d.]+").any():
            problem = "may be in hours or in minutes. Write all the column's times as H:MM:SS."
            self._refuse(parsed["text"].str.fullmatch(r"\d+:\d+"), place, problem)
        return values.reindex(table.cells.index), unit

    def dates(self, place: int, remedy: str, last_year: int | None = None) -> pd.Series:
        """Days, as spreadsheets count them, or NaN. Times without a zone count as UTC.

        Two digits stand for a year in the century that ends with ``last_year``.
        """
        present, reading = self.parsed(place)["text"], self.table.reading
        codes, distinct = pd.factorize(present)
        found = [_DATE.fullmatch(text) for text in distinct]
        orders = [reading.date_order or "day-first"]
        # Nobody puts the month first in 01.02.2024.
        if not reading.date_order and any(date and date[3] in ("/", "-") for date in found):
            orders.append("month-first")
        readings = [pd.Series(_times(found, order)[codes], present.index) for order in orders]
        times, *others = sorted(readings, key=lambda times: -times.count())
        self._refuse(times.isna(), place, f"is not a date, such as 2024-01-31. {remedy}")
        if others and others[0].notna().all():
            problem = "can be read two ways. Give --date-order day-first or month-first."
            self._refuse(times != others[0], place, problem)

        is_short = np.array([not (d and re.search(r"\d{4}", d["date"])) for d in found], np.bool_)
        years, is_short = times.dt.year.to_numpy(), is_short[codes]
        last_year = reading.last_year or last_year
        if last_year is None:
            last_year = datetime.date.today().year
            run = np.unique(_in_century(years[is_short], last_year))
            if len(run) > 1 and np.diff(run).max() > max(run[0] + 100 - run[-1], 10):
                problem = (
                    f"may lie in the past or the future; in the past, its column would run from "
                    f"{run[0]} to {run[-1]}. Give --last-year, the latest year that can be meant."
                )
                earliest = is_short & (years % 100 == run[0] % 100)
                self._refuse(pd.Series(earliest, present.index), place, problem)
        shift = 12 * (_in_century(years, last_year) - years) * is_short
        months = times.to_numpy().astype("M8[M]")
        days = ((months + shift) - EPOCH + (times.to_numpy() - months)) / np.timedelta64(1, "D")
        return pd.Series(days, present.index).reindex(self.table.cells.index)

    def words(self, place: int, kept: Collection[str] = ()) -> pd.Series:
        """Categories, with "" for gaps. The ``kept`` spellings never count as gaps."""
        return self._present(place, _MISSING, kept).reindex(self.table.cells.index, fill_value="")

    def _refuse(self, wrong: pd.Series, place: int, problem: str) -> None:
        if wrong.any():
            raise self.table.fault(wrong.idxmax(), place, problem)


def _in_century(years: np.ndarray, last_year: int) -> np.ndarray:
    return last_year - (last_year - years) % 100


def _times(found: list[re.Match[str] | None], order: str) -> np.ndarray:
    """NaT for what is no date in this order. pandas itself would try another order in silence."""
    times = np.full(len(found), _NO_TIME)
    first = np.array([int((date and date["first"]) or -1) for date in found], int)
    texts = pd.Series(
        [date and date.string.translate(_YEAR_MONTH_DAY) for date in found], dtype=object
    )
    ordered = {"dayfirst": order == "day-first", "yearfirst": order == "year-first"}
    # The warnings are about zones that pandas does not know, whose times are refused.
    with warnings.catch_warnings(action="ignore"):
        for rows, options in ((first < 0, {}), (first >= 0, ordered)):
            read = pd.to_datetime(texts[rows], format="mixed", errors="coerce", utc=True, **options)
            times[rows] = read.dt.tz_localize(None).dt.as_unit("s").to_numpy()
        # Of the date alone, which a zone cannot have moved to another day.
        alone = pd.Series([date["date"] for date in found if date and date["first"]], dtype=object)
        dates = pd.to_datetime(alone, format="mixed", errors="coerce", **ordered).dt
    leading = {"day-first": dates.day, "month-first": dates.month, "year-first": dates.year % 100}
    times[np.flatnonzero(first >= 0)[leading[order] != first[first >= 0]]] = _NO_TIME
    return times
