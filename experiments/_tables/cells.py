"""A column's cells as numbers, dates or categories. What could be read two ways is refused."""

import re
import unicodedata
import warnings
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from .table import Table
from .text import tidy

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}
# Among words, these can be answers.
_MISSING_NUMBER = _MISSING | {"none", "nat", "-", "--", "."}
_YES_OR_NO = {"true", "false", "yes", "no"}
_FEW = 12

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}$")
_WRITTEN = re.compile(
    r"(?P<sign>[+-]?) ?(?P<before>[A-Z]{0,2}[$€£¥₹]|[A-Z]{3} )? ?(?P<inner>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<power>[eE][+-]?\d+)?"
    r"(?P<trailing>-?) ?(?P<after>[%$€£¥₹]|°? ?[^\W\d_]{1,8}[23]?(?:/[^\W\d_]{1,4}[23]?)?)?"
)
# With a decimal point. Groups of two are India's.
_GROUPED = re.compile(r"(\d*|[1-9]\d{0,2}(?:([,' ])(?:\d{2,3}\2)*\d{3}))(\.\d*)?")
_SWAP = str.maketrans(".,", ",.")
_SHORT_DATE = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)((?:,? .*)?)")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CLEAR_DATE = re.compile(
    rf"(\d{{4}}([./-])\d\d?\2\d\d?|(19|20)\d\d-(0\d|1[012])|\d\d?[ -]{_MONTH}[ -](\d\d)?\d\d"
    rf"|{_MONTH} \d\d?,? \d{{4}})([ T]\d.*)?",
    re.IGNORECASE,
)
# Spreadsheets count days from here.
_EPOCH = pd.Timestamp("1899-12-30", tz="UTC").as_unit("s")


class _Number(NamedTuple):
    """A cell's value under a decimal point and under a decimal comma; NaN where it has none."""

    point: float
    comma: float
    unit: str


def _number(text: str) -> _Number:
    # A quick way for nearly every cell of a large file.
    if _PLAIN.fullmatch(text) and not _COULD_BE_THOUSANDS.match(text):
        return _Number(float(text), np.nan if "." in text else float(text), "")
    text = tidy(unicodedata.normalize("NFKC", text))
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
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

    def _present(self, place: int, missing: set[str]) -> pd.Series:
        codes, distinct = pd.factorize(self.table.cells[place])
        texts = np.array([tidy(text) for text in distinct], object)
        present = np.array([text.lower() not in missing for text in texts], bool)
        return pd.Series(texts[codes], self.table.cells.index, object)[present[codes]]

    def _numbers(self, place: int) -> pd.DataFrame:
        if place not in self._parsed:
            present = self._present(place, _MISSING_NUMBER)
            codes, distinct = pd.factorize(present)
            parsed = pd.DataFrame(map(_number, distinct), columns=_Number._fields)
            parsed = parsed.astype({"point": float, "comma": float}).iloc[codes]
            self._parsed[place] = parsed.set_axis(present.index)
        return self._parsed[place]

    def kind(self, place: int) -> str:
        """What at least half of the filled cells are: a "number", a "date", or else "text"."""
        parsed, present = self._numbers(place), self._present(place, _MISSING_NUMBER)
        numbers = parsed[parsed["point"].notna() | parsed["comma"].notna()]
        if 2 * len(numbers) >= len(parsed) > 0:
            is_ranks = (numbers["unit"] != "").all() and numbers["unit"].nunique() > 1
            return "text" if is_ranks and present.nunique() <= _FEW else "number"
        dates = sum(bool(_SHORT_DATE.fullmatch(t) or _CLEAR_DATE.fullmatch(t)) for t in present)
        return "date" if 2 * dates >= len(present) > 0 else "text"

    def _marks(self, place: int) -> set[str]:
        """The decimal marks that some cell of this column needs."""
        point, comma = (self._numbers(place)[mark].notna() for mark in ("point", "comma"))
        needed = {"point": point & ~comma, "comma": comma & ~point}
        return {mark for mark, rows in needed.items() if rows.any()}

    @cached_property
    def decimal(self) -> str | None:
        """The whole file's decimal mark, if it is known."""
        if self.table.habits.decimal:
            return self.table.habits.decimal
        places = (p for p in self.table.cells if self._marks(p) and self.kind(p) == "number")
        marks = set().union(*map(self._marks, places))
        return marks.pop() if len(marks) == 1 else None

    def numbers(self, place: int, remedy: str, unit: str | None = None) -> tuple[pd.Series, str]:
        """Values, NaN where they are missing, and the unit beside them, which must be ``unit``."""
        table, parsed = self.table, self._numbers(place)
        point, comma, marks = parsed["point"], parsed["comma"], self._marks(place)
        unreadable = ~(np.abs(point) < 1e100) & ~(np.abs(comma) < 1e100)
        self._refuse(unreadable, place, f"is not a finite number. {remedy}")
        mark = table.habits.decimal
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
        return values.reindex(table.cells.index), unit

    def dates(self, place: int, remedy: str) -> pd.Series:
        """Days, as spreadsheets count them, or NaN. Times without a zone count as UTC."""
        present = self._present(place, _MISSING_NUMBER)
        orders = [self.table.habits.date_order or "day-first"]
        # Nobody puts the month first in 01.02.2024.
        if not self.table.habits.date_order and not all(t[1:3].count(".") for t in present):
            orders.append("month-first")
        readings = [_days(present, order) for order in orders]
        best, *others = sorted(readings, key=lambda days: -days.count())
        self._refuse(best.isna(), place, f"is not a date, such as 2024-01-31. {remedy}")
        if others and others[0].notna().all():
            problem = "can be read two ways. Give --date-order day-first or month-first."
            self._refuse(best != others[0], place, problem)
        return best.reindex(self.table.cells.index)

    def words(self, place: int) -> pd.Series:
        """Categories, with "" where they are missing."""
        present = self._present(place, _MISSING)
        spelling = {t: t.lower() if t.lower() in _YES_OR_NO else t for t in present.unique()}
        return present.map(spelling).astype(object).reindex(self.table.cells.index, fill_value="")

    def _refuse(self, wrong: pd.Series, place: int, problem: str) -> None:
        if wrong.any():
            raise self.table.fault(wrong.idxmax(), place, problem)


def _year_first(text: str, order: str) -> str | None:
    if found := _SHORT_DATE.fullmatch(text):
        day, month = (found[1], found[3]) if order == "day-first" else (found[3], found[1])
        year = found[4] if len(found[4]) == 4 else ("20" if found[4] < "69" else "19") + found[4]
        return f"{year}-{month:0>2}-{day:0>2}{found[5].lstrip(',')}" if int(month) <= 12 else None
    return text if _CLEAR_DATE.fullmatch(text) else None


def _days(present: pd.Series, order: str) -> pd.Series:
    codes, distinct = pd.factorize(present)
    texts = pd.Series([_year_first(text, order) for text in distinct], dtype=object)
    with warnings.catch_warnings():
        # About zones that pandas does not know, whose times are refused.
        warnings.simplefilter("ignore")
        times = pd.to_datetime(texts, format="mixed", errors="coerce", utc=True)
    days = (times.dt.as_unit("s") - _EPOCH) / pd.Timedelta(days=1).as_unit("s")
    return pd.Series(days.to_numpy(float)[codes], present.index)
