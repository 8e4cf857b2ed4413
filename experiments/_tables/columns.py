"""From a table's columns to a net's inputs and target, with rules for gaps and new categories."""

import datetime
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from .cells import EPOCH, Cells
from .files import MOST_COLUMNS
from .table import Table
from .text import folded, listed, tidy

MOST_VALUES = 50_000_000
_MOST_CLASSES = 100
_MOST_NUMBERED_CLASSES = 10
# A category of one row teaches nothing, and keeping it would put that row's cell into the run.
_LEAST_IN_CATEGORY = 2
# Sodium and a name. They differ from the marks for a gap only in letter case.
_WORDS = ("Na", "Nan")
_ANSWERS = {"TRUE", "FALSE", "YES", "NO"}
_ID_NAME = re.compile(r"(^|[\W_])(id|nr|no|index|row|key)\.?$|^#$", re.IGNORECASE)

_AT_FIT = "Mend or empty the cell, or give the column as --text or --ignore."
_OTHERWISE = "Mend or empty the cell."


@dataclass(frozen=True)
class Column:
    """How one column becomes inputs.

    ``kind`` is "number", "date" or "text". A gap in the first two gets ``median``, and an input of
    its own if ``gaps`` were seen. The first ``indicators`` of a text's ``categories`` get one each.
    A date's two-digit year lies in the century that ends with ``last_year``.
    """

    name: str
    kind: str
    unit: str = ""
    median: float = 0.0
    gaps: int = 0
    categories: Sequence[str] = ()
    indicators: int = 0
    # What every run of format 1 assumed.
    last_year: int = 2068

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


def read_target(cells: Cells, name: str, task: str | None, *, is_text: bool) -> Target:
    """Rows without a target are left out before any other column is looked at."""
    table, place = cells.table, cells.table.place(name)
    kind = "text" if is_text else cells.kind(place)
    if kind == "date" or (is_text and task == "regression"):
        raise ValueError(f"The target {name!r} holds dates or text. Give it as numbers or labels.")
    if task == "regression" or (kind == "number" and task is None):
        remedy = "Mend or empty the cell, or give the target as --text if it holds labels."
        values = cells.numbers(place, remedy)[0].dropna()
        count, is_whole = values.nunique(), (values % 1 == 0).all()
        if task is None and (count <= 2 or (count <= _MOST_NUMBERED_CLASSES and is_whole)):
            task = "classification"
            table.notes.append(f"The target's {count} values were taken as classes. See --task.")
            # 2 and 2.0 are one number, which is written back in its commonest spelling.
            texts = cells.parsed(place)["text"]
            values = texts.groupby(values).transform(lambda spellings: spellings.mode().iloc[0])
    else:
        task, values = "classification", _labels(cells, place, kind, is_text=is_text)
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


def _labels(cells: Cells, place: int, kind: str, *, is_text: bool) -> pd.Series:
    """As they were typed, so that 1.1 and 1.10 stay apart."""
    table, words = cells.table, cells.words(place, (*_WORDS, "NA"))
    if kind == "number":
        return cells.parsed(place)["text"]
    codes = _codes_beside_na(words)
    if any(len(code) == 2 for code in codes) or (is_text and codes):
        table.notes.append(f"In {table.names[place]!r}, NA is taken as a label like the others.")
    elif codes:
        problem = (
            "can be a label or a gap. For a label give the target as --text; for a gap empty the "
            "cells that hold it."
        )
        raise table.fault((words == "NA").idxmax(), place, problem)
    else:
        words = words[words != "NA"]
    words = _in_one_case(table, table.names[place], words)
    _note_spellings(table, table.names[place], words)
    return words[words != ""]


def _codes_beside_na(words: pd.Series) -> set[str]:
    """The column's other words, if it has NA and they are all codes like it, such as EU."""
    others = set(words.unique()) - {""}
    is_codes = "NA" in others and all(len(word) > 1 and word.isupper() for word in others)
    return others - {"NA", "OK"} if is_codes and not others & _ANSWERS else set()


def _in_one_case(table: Table, name: str, words: pd.Series) -> pd.Series:
    """Words that differ only in letter case get their commonest spelling.

    Case is kept in a column where it looks like part of a code, as in Aa and AA, or in AaBb.
    """
    counts, spellings = words.value_counts().to_dict(), defaultdict(list)
    for word in sorted(counts, key=lambda word: (-counts[word], word)):
        spellings[word.casefold()].append(word)
    usual = {word: same[0] for same in spellings.values() if len(same) > 1 for word in same}
    codes = {word.upper() for word in usual if len(word) < 3 or re.search("[a-z][A-Z]", word)}
    if not usual or codes - _ANSWERS:
        return words
    table.notes.append(f"In {name!r}, letter case is not counted: {listed(list(usual))}.")
    return words.map(lambda word: usual.get(word, word)).astype(object)


def _note_spellings(table: Table, name: str, words: pd.Series) -> None:
    counts = Counter(map(_loosely, words.unique()))
    if alike := sorted(word for word in words.unique() if counts[_loosely(word)] > 1):
        table.notes.append(f"In {name!r}, only their spelling keeps these apart: {listed(alike)}.")


def read_values(cells: Cells, place: int, *, is_text: bool = False) -> Values:
    name, kind = cells.table.names[place], "text" if is_text else cells.kind(place)
    if kind == "number":
        numbers, unit = cells.numbers(place, _AT_FIT)
        return Values(name, kind, unit, numbers)
    if kind == "date":
        return Values(name, kind, "", cells.dates(place, _AT_FIT))
    words = cells.words(place, (*_WORDS, "NA"))
    words = words if _codes_beside_na(words) else words.replace("NA", "")
    return Values(name, kind, "", _in_one_case(cells.table, name, words))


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


def is_named_as_id(name: str) -> bool:
    return bool(_ID_NAME.search(re.sub("(?<=[a-z])(?=I[dD]$)", " ", tidy(name))))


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
    counts = is_named_as_id(values.name) or (is_dense and not is_years and columns > 1)
    return "it numbers the rows" * bool(counts)


def learn_columns(table: Table, inputs: Sequence[Values], training: np.ndarray) -> list[Column]:
    """Medians and categories, from the ``training`` rows alone."""
    columns, sizes = [], []
    for values in inputs:
        seen = values.by_row.iloc[training]
        counts = seen.value_counts(dropna=False)
        if len(counts) < 2:
            table.notes.append(f"Column {values.name!r} is left out: all its cells are the same.")
        elif values.kind != "text":
            median, gaps = float(seen.median()), int(seen.isna().sum())
            column = Column(values.name, values.kind, values.unit, median, gaps)
            is_date = values.kind == "date"
            columns.append(replace(column, last_year=_last_year(seen)) if is_date else column)
        elif (counts := counts[counts >= _LEAST_IN_CATEGORY]).empty:
            table.notes.append(f"Column {values.name!r} is left out: none of its texts repeats.")
        else:
            _note_spellings(table, values.name, seen)
            ranked = sorted(counts.index, key=lambda word: (-counts[word], word))
            sizes += [(-counts[word], rank, values.name) for rank, word in enumerate(ranked)]
            columns.append(Column(values.name, "text", "", 0, int(sum(seen == "")), ranked))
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
            parts.append(np.column_stack([values.fillna(column.median), gaps])[:, : column.width])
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
