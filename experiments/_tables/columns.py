"""From a table's columns to a net's inputs and target, with rules for gaps and new categories."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from .cells import Cells
from .table import MOST_COLUMNS, Table, listed
from .text import folded

MOST_VALUES = 20_000_000
_MOST_INDICATORS = 30
_MOST_CLASSES = 100
_MOST_NUMBERED_CLASSES = 10

_AT_FIT = "Mend or empty the cell, or give the column as --text or --ignore."
_OTHERWISE = "Mend or empty the cell."


@dataclass(frozen=True)
class Column:
    """How one column becomes inputs.

    ``kind`` is "number", "date" or "text". A gap in the first two gets ``median``, and an input of
    its own if ``gaps`` were seen. The first ``indicators`` of a text's ``categories`` get one each.
    """

    name: str
    kind: str
    unit: str = ""
    median: float = 0.0
    gaps: int = 0
    categories: Sequence[str] = ()
    indicators: int = 0

    @property
    def width(self) -> int:
        return self.indicators if self.kind == "text" else 1 + bool(self.gaps)


class Inputs(NamedTuple):
    """The net's inputs and, for each row, what it has that the fitted table never had."""

    x: np.ndarray
    novelties: list[list[str]]


class Target(NamedTuple):
    """The rows that have a target, and its values: labels as text, or numbers."""

    table: Table
    task: str
    y: np.ndarray


def read_target(table: Table, name: str, task: str | None, *, is_text: bool) -> Target:
    """Rows without a target are left out before any other column is looked at."""
    cells, place = Cells(table), table.place(name)
    kind = "text" if is_text else cells.kind(place)
    if kind == "date" or (is_text and task == "regression"):
        raise ValueError(f"The target {name!r} holds dates or text. Give it as numbers or labels.")
    if kind == "number" or task == "regression":
        remedy = "Mend or empty the cell, or give the target as --text if it holds labels."
        values = cells.numbers(place, remedy)[0].dropna()
        count = values.nunique()
        if task is None and (count <= 2 or (count <= _MOST_NUMBERED_CLASSES and _whole(values))):
            task = "classification"
            table.notes.append(f"The target's {count} values were taken as classes. See --task.")
        _refuse_total(table, place, values)
        if task == "classification":
            values = values.map("{:.15g}".format)
    else:
        values, task = cells.words(place), "classification"
        values = values[values != ""]
        _note_spellings(table, name, values)
    if (count := values.nunique()) < 2:
        raise ValueError(f"The target {name!r} has {count} value(s), so there is nothing to learn.")
    if task == "classification" and count > _MOST_CLASSES:
        raise ValueError(
            f"The target {name!r} has {count:,} classes, over the limit of {_MOST_CLASSES}. Merge "
            "some or, if it holds numbers, give --task regression."
        )
    if len(without := table.cells.index.difference(values.index)):
        table.notes.append(f"Left out for want of a target: row(s) {listed(without.tolist())}.")
    kept = replace(table, cells=table.cells.loc[values.index])
    return Target(
        kept, task or "regression", values.to_numpy(object if task == "classification" else float)
    )


def _whole(values: pd.Series) -> bool:
    return bool((values % 1 == 0).all())


def _refuse_total(table: Table, place: int, values: pd.Series) -> None:
    rest = values.iloc[:-1]
    is_amounts = (rest >= 0).all() and (rest > 0).sum() >= 10
    if is_amounts and np.isclose(values.iloc[-1], rest.sum(), rtol=1e-4, atol=0):
        raise table.fault(values.index[-1], place, "is the sum of the rows above. Delete its row.")


def _note_spellings(table: Table, name: str, words: pd.Series) -> None:
    counts = Counter(folded(word) for word in words.unique())
    if alike := sorted(word for word in words.unique() if counts[folded(word)] > 1):
        table.notes.append(f"In {name!r}, letter case keeps these apart: {listed(alike)}.")


def learn_columns(cells: Cells, skipped: Sequence[int], text: Sequence[int]) -> list[Column]:
    """The columns that can serve as inputs, in an order that does not depend on the file's."""
    table, columns = cells.table, []
    for place, name in enumerate(table.names):
        if place not in skipped:
            found = _learn(cells, place, place in text) if name else "it has no name"
            if isinstance(found, Column):
                table.place(name)
                columns.append(found)
            else:
                table.notes.append(f"Column {name or place + 1!r} is left out: {found}.")
    width = sum(column.width for column in columns)
    if not columns:
        raise ValueError(f"{table.path} has no column to predict from. {' '.join(table.notes)}")
    if width > MOST_COLUMNS or width * len(table.cells) > MOST_VALUES:
        raise ValueError(
            f"With one for each category, {table.path} gives {width:,} inputs in each of "
            f"{len(table.cells):,} rows. The limits are {MOST_COLUMNS:,} inputs and "
            f"{MOST_VALUES:,} values. Leave columns out with --ignore."
        )
    return sorted(columns, key=lambda column: (folded(column.name), column.name))


def _learn(cells: Cells, place: int, is_text: bool) -> Column | str:
    """A column's rule, or why it has none."""
    name, kind = cells.table.names[place], "text" if is_text else cells.kind(place)
    if kind == "text":
        words = cells.words(place)
        counts = Counter(words)
        if len(counts) < 2:
            return "all its cells are the same"
        if not is_text and 2 * len(counts.keys() - {""}) > max(len(words) - counts[""], 10):
            return "most of its texts differ, as names do (--text keeps it)"
        _note_spellings(cells.table, name, words)
        ranked = sorted(counts, key=lambda word: (-counts[word], word))
        indicators = min(len(ranked), _MOST_INDICATORS)
        return Column(name, kind, gaps=counts[""], categories=ranked, indicators=indicators)
    values, unit = (
        (cells.dates(place, _AT_FIT), "") if kind == "date" else cells.numbers(place, _AT_FIT)
    )
    if values.nunique(dropna=False) < 2:
        return "all its cells are the same"
    if kind == "number" and values.iloc[0] in (0, 1) and (np.diff(values) == 1).all():
        cells.table.notes.append(f"Column {name!r} counts the rows. If it is an ID, --ignore it.")
    return Column(name, kind, unit, float(values.median()), int(values.isna().sum()))


def encode(cells: Cells, columns: Sequence[Column]) -> Inputs:
    """Columns are found by name, in any order, and others are passed over."""
    table, parts = cells.table, []
    novelties: list[list[str]] = [[] for _ in range(len(table.cells))]
    first = table.cells.iloc[0]
    used = "".join(first[table.place(column.name)] for column in columns)
    if len(columns) > 1 and not used.strip():
        raise ValueError(
            f"{table.path}, row {first.name}: it has a value in none of the input columns, as a "
            "row of units or remarks below the header would. Delete it."
        )
    for column in columns:
        place = table.place(column.name)
        if column.kind == "text":
            words = cells.words(place)
            codes = _codes(words, column.categories)
            parts.append(codes[:, None] == np.arange(column.indicators))
            new, gaps = codes < 0, (words == "").to_numpy()
        else:
            if column.kind == "date":
                values = cells.dates(place, _OTHERWISE)
            else:
                values = cells.numbers(place, _OTHERWISE, column.unit)[0]
            gaps = values.isna().to_numpy()
            parts.append(np.column_stack([values.fillna(column.median), gaps])[:, : column.width])
            new = gaps & (not column.gaps)
        for row in np.flatnonzero(new):
            what = "no value" if gaps[row] else "a new category"
            novelties[row].append(f"{what} in {column.name}")
    return Inputs(np.hstack(parts, dtype=float), novelties)


def _codes(words: pd.Series, categories: Sequence[str]) -> np.ndarray:
    """Each word's category, or -1. Letter case counts only where categories differ in it."""
    exact = {category: code for code, category in enumerate(categories)}
    counts = Counter(map(_loosely, categories))
    loose = {_loosely(c): code for c, code in exact.items() if counts[_loosely(c)] == 1}
    codes = {word: exact.get(word, loose.get(_loosely(word), -1)) for word in words.unique()}
    return words.map(codes).to_numpy(int)


def _loosely(word: str) -> str:
    """pandas writes the code 12 as 12.0 once its column has a gap."""
    return folded(word).removesuffix(".0")
