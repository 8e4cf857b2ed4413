"""Rows of a table that are no data: further headers above them, subtotals and summaries."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from .cells import Cells
from .text import folded, listed

_MOST_HEADERS, _MOST_SUMMARIES = 2, 6
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt):?")
_SUBTOTAL = re.compile(r"total|summe|ergebnis", re.IGNORECASE)
_STATISTIC = re.compile(r"(average|avg|mean|median|mittelwert|moyenne|min|max)(imum)?[.:]?")
_LEAST_SUMMED = 10


def data_rows(cells: Cells, categories: Collection[str] = ()) -> Cells:
    """What is left out is noted. A fit's ``categories`` are data, however rare they are here."""
    notes, known = cells.table.notes, set(map(folded, categories))
    for _ in range(_MOST_HEADERS):
        rows = cells.table.cells.index
        if len(rows) < 3 or not _is_header(cells, rows[0], known):
            break
        notes.append(f"Left out as a second header, or a row of units: row {rows[0]}.")
        cells = cells.only(rows[1:])
    if len(subtotals := _subtotals(cells)):
        notes.append(f"Left out as totals of the rows above: row(s) {listed(subtotals.tolist())}.")
        cells = cells.only(cells.table.cells.index.difference(subtotals))
    rows = cells.table.cells.index
    # Each summary is of the data alone, so the first one settles where those end.
    for end in range(max(len(rows) - _MOST_SUMMARIES, 2), len(rows)):
        if _is_summary(cells, rows[end], known):
            below = [row for row in rows[end:] if row == rows[end] or _label(cells, row, known)]
            notes += [f"Left out as a summary: row {row}." for row in below]
            return cells.only(rows.difference(below))
    return cells


def _is_header(cells: Cells, row: int, known: set[str]) -> bool:
    """Whether some of the row's cells are foreign to their columns, and none is at home there."""
    foreign = False
    for place in cells.table.cells:
        texts = cells.parsed(place)["text"]
        if row not in texts.index:
            continue
        counts = texts.value_counts()
        if cells.is_plain(row, place) or counts[texts[row]] > 1 or folded(texts[row]) in known:
            return False
        # Where other texts occur only once too, this one says nothing.
        has_few_texts = len(texts) >= 10 and (counts == 1).sum() <= _MOST_HEADERS
        foreign |= has_few_texts or (len(texts) > 1 and cells.is_plain(texts.index[-1], place))
    return foreign and len(cells.table.names) > 1


def _subtotals(cells: Cells) -> pd.Index:
    """Rows such as "East total", each of whose numbers is the sum since the last such row."""
    table = cells.table.cells
    is_named = table.isin(list(filter(_SUBTOTAL.search, pd.unique(table.to_numpy().ravel()))))
    is_named = is_named.any(axis=1)
    if is_named.sum() < 2:
        return table.index[:0]
    sections, sums, numbers = is_named.cumsum() - is_named, 0, 0
    for place in table:
        values = cells.parsed(place)[["point", "comma"]].reindex(table.index)
        above = values.mask(is_named, axis=0).groupby(sections).transform("sum")
        sums += (np.isclose(values, above, rtol=1e-3, atol=0) & (above != 0)).any(axis=1)
        numbers += (values.fillna(0) != 0).any(axis=1)
    found = table.index[is_named & (sums > 0) & (sums == numbers)]
    # In a category such as "Total knee", a few rows will match by chance.
    return found if 2 * len(found) >= is_named.sum() else found[:0]


def _label(cells: Cells, row: int, known: set[str]) -> str:
    """A word such as "Total" in this row, unless it is one of its column's categories."""
    table = cells.table.cells
    for place, cell in table.loc[row].items():
        word = folded(cell)
        is_label = _TOTAL.fullmatch(word) or _STATISTIC.fullmatch(word)
        if is_label and word not in known and sum(table[place] == cell) == 1:
            return word
    return ""


def _is_summary(cells: Cells, row: int, known: set[str]) -> bool:
    """A word such as "Average" can be a grade, so the numbers must also sum up those above."""
    label, verdicts, has_gaps = _label(cells, row, known), [], False
    for place in cells.table.cells:
        parsed = cells.parsed(place)
        has_gaps |= row not in parsed.index and len(parsed) > 0
        if row in parsed.index and parsed.loc[row, ["point", "comma"]].notna().any():
            marks = (parsed[mark].loc[:row].dropna() for mark in ("point", "comma"))
            readings = (values.to_numpy() for values in marks if row in values.index)
            verdicts.append(any(_sums_up(r[:-1], r[-1], labelled=bool(label)) for r in readings))
            if not label and not verdicts[-1]:
                return False
    return 2 * sum(verdicts) > len(verdicts) or bool(_TOTAL.fullmatch(label) and has_gaps)


def _sums_up(above: np.ndarray, value: float, *, labelled: bool) -> bool:
    if not labelled:
        is_amounts = (above >= 0).all() and (above > 0).sum() >= _LEAST_SUMMED
        return bool(is_amounts and np.isclose(value, above.sum(), rtol=1e-4, atol=0))
    if not len(above):
        return False
    # A spreadsheet rounds what it shows.
    digits = len(np.format_float_positional(value).partition(".")[2])
    statistics = [f(above) for f in (np.sum, np.mean, np.median, np.min, np.max)]
    return bool(np.isclose(value, statistics, rtol=1e-3, atol=0.51 * 10.0**-digits).any())
