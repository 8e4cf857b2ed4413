"""From a table's columns to a net's inputs and target, with rules for gaps and new categories."""

import datetime
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pp_bounded.models._estimators.scaling import Bulk, isolated_target

from .cells import EPOCH, Cells
from .files import MOST_COLUMNS
from .table import Table
from .text import folded, listed, tidy

MOST_VALUES = 50_000_000
_MOST_CLASSES = 100
_MOST_NUMBERED_CLASSES = 10
# A category of one row teaches nothing, and keeping it would put that row's cell into the run.
_LEAST_IN_CATEGORY = 2
# North America, sodium and a name. A gap is a category too, so to keep these apart loses nothing.
_WORDS = ("NA", "Na", "Nan")
_ANSWERS = {"TRUE", "FALSE", "YES", "NO"}
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|nr|no|index|row|key)\.?)$|[a-z]I[dD]$|^#$")

_AT_FIT = "Mend or empty the cell, or give the column as --text or --ignore."
_OTHERWISE = "Mend or empty the cell."


@dataclass(frozen=True)
class Column:
    """How one column becomes inputs.

    ``kind`` is "number", "date" or "text". A gap in the first two gets ``fill``, and an input of
    its own if ``gaps`` were seen. The first ``indicators`` of a text's ``categories`` get one each.
    A date's two-digit year lies in the century that ends with ``last_year``.
    """

    name: str
    kind: str
    unit: str = ""
    fill: float = 0.0
    gaps: int = 0
    last_year: int | None = None
    categories: Sequence[str] = ()
    indicators: int = 0

    @property
    def width(self) -> int:
        return self.indicators if self.kind == "text" else 1 + bool(self.gaps)


class Values(NamedTuple):
    """A column as it was read: numbers or days with NaN for gaps, or texts with "" for them."""

    name: str
    kind: str
    unit: str
    by_row: pd.Series


class Inputs(NamedTuple):
    """The net's inputs and, for each row, what it has that the fitted table never had."""

    x: np.ndarray
    novelties: list[list[str]]


class Target(NamedTuple):
    """The rows that have a target, and its values: labels as text, or numbers."""

    cells: Cells
    task: str
    y: np.ndarray


def read_target(
    cells: Cells, name: str, task: str | None, missing: Collection[str], *, is_text: bool
) -> Target:
    """Rows without a target are left out before any other column is looked at.

    ``missing`` has the user's codes for no target, and "none" if all the other values are real.
    """
    table, place = cells.table, cells.table.place(name)
    codes = {tidy(code) for code in missing} - {"none"}
    cells = cells.only(table.cells.index[~table.cells[place].map(tidy).isin(codes)])
    kind = "text" if is_text else cells.kind(place)
    if kind == "date" or (is_text and task == "regression"):
        raise ValueError(f"The target {name!r} holds dates or text. Give it as numbers or labels.")
    if task == "regression" or (kind == "number" and task is None):
        remedy = "Mend or empty the cell, or give the target as --text if it holds labels."
        values = cells.numbers(place, remedy)[0].dropna()
        # Such as -200.0 beside -200.
        values = values[~values.isin(pd.to_numeric(list(codes), errors="coerce"))]
        count, is_whole = values.nunique(), (values % 1 == 0).all()
        if task is None and (count <= 2 or (count <= _MOST_NUMBERED_CLASSES and is_whole)):
            task = "classification"
            table.notes.append(f"The target's {count} values were taken as classes. See --task.")
            # 2 and 2.0 are one number, which is written back in its commonest spelling.
            texts = cells.parsed(place)["text"].loc[values.index]
            values = texts.groupby(values).transform(lambda spellings: spellings.mode().iloc[0])
        doubtful: Any = None if task == "classification" else isolated_target(values.to_numpy())
    else:
        # As they were typed, so that 1.1 and 1.10 stay apart.
        values = cells.parsed(place)["text"] if kind == "number" else _words(cells, place)
        task, values, doubtful = "classification", values[values != ""], None if is_text else "NA"
    if "none" not in missing and (rows := values.index[values == doubtful]).size:
        problem = (
            f'is in {len(rows):,} row(s), and may be a code for "not measured". If it is, give '
            f"--missing={str(doubtful).removesuffix('.0')}. If it is real, give --missing=none."
        )
        raise table.fault(rows[0], place, problem)
    if (count := values.nunique()) < 2:
        raise ValueError(f"The target {name!r} has {count} value(s), so there is nothing to learn.")
    if task == "classification" and count > _MOST_CLASSES:
        raise ValueError(
            f"The target {name!r} has {count:,} classes, over the limit of {_MOST_CLASSES}. Merge "
            "some or, if it holds numbers, give --task regression."
        )
    if len(without := table.cells.index.difference(values.index)):
        table.notes.append(f"Left out for want of a target: row(s) {listed(without.tolist())}.")
    y = values.to_numpy(object if task == "classification" else float)
    return Target(cells.only(values.index), task or "regression", y)


def _words(cells: Cells, place: int) -> pd.Series:
    """Words that differ only in letter case, width or a final stop get their commonest spelling.

    They stay apart in a column where case looks like part of a code, as in Aa and AA, or in AaBb.
    """
    table, words, name = cells.table, cells.words(place, _WORDS), cells.table.names[place]
    counts, spellings = words.value_counts().to_dict(), defaultdict(list)
    for word in sorted(counts, key=lambda word: (-counts[word], word)):
        spellings[_loosely(word)].append(word)
    usual = {word: same[0] for same in spellings.values() if len(same) > 1 for word in same}
    codes = {word.upper() for word in usual if len(word) < 3 or re.search("[a-z][A-Z]", word)}
    is_coded = bool(codes - _ANSWERS)
    if usual:
        verdict = "stay apart" if is_coded else "are joined"
        table.notes.append(f"In {name!r}, these spellings {verdict}: {listed(list(usual))}.")
    if is_coded:
        return words
    return words.map(lambda word: usual.get(word, word)).astype(object)


def read_values(cells: Cells, place: int, *, is_text: bool = False) -> Values:
    name, kind = cells.table.names[place], "text" if is_text else cells.kind(place)
    if kind == "number":
        numbers, unit = cells.numbers(place, _AT_FIT)
        return Values(name, kind, unit, numbers)
    if kind == "date":
        return Values(name, kind, "", cells.dates(place, _AT_FIT))
    return Values(name, kind, "", _words(cells, place))


def read_inputs(
    cells: Cells, skipped: Collection[int], text: Collection[int], kept: Collection[int]
) -> list[Values]:
    """The columns that can serve as inputs, in an order that does not depend on the file's."""
    table, found = cells.table, []
    places = [place for place in range(len(table.names)) if place not in skipped]
    for place in places:
        if not (name := table.names[place]):
            table.notes.append(f"Column {place + 1} is left out: it has no name.")
            continue
        values = read_values(cells, place, is_text=place in text)
        if place not in (*text, *kept) and (reason := _identifies_rows(values, len(places))):
            table.notes.append(f"Column {name!r} is left out: {reason}. --keep keeps it.")
        else:
            table.place(name)
            found.append(values)
    return sorted(found, key=lambda values: (folded(values.name), values.name))


def _identifies_rows(values: Values, columns: int) -> str:
    """Why a column only tells rows apart. In a sorted table it would give the target away."""
    if values.kind == "text":
        words = values.by_row[values.by_row != ""]
        differ = 2 * words.nunique() > max(len(words), 10)
        return "most of its texts differ, as names do" * differ
    numbers = values.by_row.dropna()
    if values.kind == "date" or len(numbers) < 10 or (numbers % 1).any() or not numbers.is_unique:
        return ""
    is_dense = np.ptp(numbers) < 1.25 * len(numbers)
    is_years = numbers.between(1800, 2100).all()
    counts = _ID_NAME.search(values.name) or (is_dense and not is_years and columns > 1)
    return "it numbers the rows" * bool(counts)


def learn_columns(
    table: Table, inputs: Sequence[Values], training: np.ndarray, *, medians: bool
) -> list[Column]:
    """Fills and categories, from the ``training`` rows alone.

    A fill is a rounded mean, which is no row's value, unless a checkpoint's modes need ``medians``.
    """
    columns, sizes = [], []
    for values in inputs:
        seen = values.by_row.iloc[training]
        counts = seen.value_counts(dropna=False)
        if len(counts) < 2:
            table.notes.append(f"Column {values.name!r} is left out: all its cells are the same.")
        elif values.kind != "text":
            known = seen.dropna().to_numpy()
            fill = float(seen.median()) if medians else Bulk.of(known, np.ones(len(known))).mean
            gaps = len(seen) - len(known)
            last_year = _last_year(seen) if values.kind == "date" else None
            columns.append(Column(values.name, values.kind, values.unit, fill, gaps, last_year))
        elif (counts := counts[counts >= _LEAST_IN_CATEGORY]).empty:
            table.notes.append(f"Column {values.name!r} is left out: none of its texts repeats.")
        else:
            ranked = sorted(counts.index, key=lambda word: (-counts[word], word))
            sizes += [(-counts[word], rank, values.name) for rank, word in enumerate(ranked)]
            columns.append(
                Column(values.name, "text", gaps=int(sum(seen == "")), categories=ranked)
            )
    if not columns:
        raise ValueError(f"{table.path} has no column to predict from. {' '.join(table.notes)}")
    limit = min(MOST_COLUMNS, MOST_VALUES // len(table.cells))
    if (room := limit - sum(column.width for column in columns)) < bool(sizes):
        raise ValueError(
            f"{table.path} is over the limit of {limit:,} inputs in each of {len(table.cells):,} "
            "rows. Leave columns out with --ignore."
        )
    indicators = Counter(name for *_, name in sorted(sizes)[:room])
    if len(sizes) > room:
        table.notes.append(
            f"There is room for {limit:,} inputs, so the {len(sizes) - room:,} rarest categories "
            "are treated alike."
        )
    return [replace(column, indicators=indicators[column.name]) for column in columns]


def _last_year(days: pd.Series) -> int:
    """The end of the century around these dates or, if they allow it, of one that holds today."""
    first, last = (
        pd.Timestamp(EPOCH + np.timedelta64(int(d), "D")).year for d in days.agg(["min", "max"])
    )
    return max((first + last) // 2 + 50, min(datetime.date.today().year, first + 99))


def encode(cells: Cells, columns: Sequence[Column]) -> Inputs:
    """Columns are found by name, in any order, and others are passed over."""
    table, parts = cells.table, []
    novelties: list[list[str]] = [[] for _ in range(len(table.cells))]
    for column in columns:
        place = table.place(column.name)
        if column.kind == "text":
            words = cells.words(place, set(column.categories))
            codes = _positions(words, column.categories)
            parts.append(codes[:, None] == np.arange(column.indicators))
            new, gaps = codes < 0, (words == "").to_numpy()
        else:
            if column.kind == "date":
                values = cells.dates(place, _OTHERWISE, column.last_year)
            else:
                values = cells.numbers(place, _OTHERWISE, column.unit)[0]
            gaps = values.isna().to_numpy()
            parts.append(np.column_stack([values.fillna(column.fill), gaps])[:, : column.width])
            new = gaps & (not column.gaps)
        for row in np.flatnonzero(new):
            what = "no value" if gaps[row] else "a new category"
            novelties[row].append(f"{what} in {column.name}")
    return Inputs(np.hstack(parts, dtype=float), novelties)


def _positions(words: pd.Series, categories: Sequence[str]) -> np.ndarray:
    """Each word's category, or -1. Spelling counts only where categories differ in it alone."""
    exact = {category: code for code, category in enumerate(categories)}
    counts = Counter(map(_loosely, categories))
    loose = {_loosely(c): code for c, code in exact.items() if counts[_loosely(c)] == 1}
    codes = {word: exact.get(word, loose.get(_loosely(word), -1)) for word in words.unique()}
    return words.map(codes).to_numpy(int)


def _loosely(word: str) -> str:
    """pandas writes the code 12 as 12.0 once its column has a gap, and people end with a stop."""
    return folded(word).removesuffix(".0").removesuffix(".") or word
