"""Finding the header and the rows in a table as people save it, and writing one back."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from .options import Habits
from .text import MOST_BYTES, folded, matches, read_text, tidy

MOST_ROWS = 100_000
MOST_COLUMNS = 1000

_SEPARATORS = "\t;|, "
_ROWS_SEARCHED = 100
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt|average|mean):?")
_NUMBER = re.compile(r"-?\d[\d.,]*")
_FORMULA = re.compile(r"[=+\-@＝＋－＠]")
_SIGNED_NUMBER = re.compile(r"[+-][$€£¥]?[\d.,' \xa0\u202f]*([eE][+-]?\d+)? ?[%€£¥]?")


@dataclass(frozen=True)
class Table:
    """A file's cells as text. Rows are labelled as a spreadsheet numbers them, columns from 0.

    ``notes`` says what was left out or assumed; whatever reads the cells adds to it.
    """

    path: Path
    names: list[str]
    cells: pd.DataFrame
    separator: str
    habits: Habits
    notes: list[str]

    def place(self, name: str) -> int:
        """The number of the one column of this name."""
        found = matches(name, self.names)
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns called {name!r}. Rename one.")
        if not found:
            raise ValueError(
                f"{self.path} has no column {name!r}. Its columns are {listed(self.names)}."
            )
        return found[0]

    def fault(self, row: int, place: int, problem: str) -> ValueError:
        cell = self.cells.at[row, place].strip()[:60]
        where = f"{self.path}, row {row}, column {self.names[place]!r}"
        return ValueError(f"{where}: {cell!r} {problem}")


def listed(items: Sequence[object], most: int = 12) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(repr(item)[:60] for item in items[:most]) + more


def read_table(path: Path, wanted: Sequence[str], habits: Habits) -> Table:
    """The table whose header is the row that has most of the ``wanted`` names."""
    notes: list[str] = []
    text = read_text(path, habits.encoding, notes)
    if not text.strip():
        raise ValueError(f"{path} is empty. Save the table again.")
    separators = habits.separator or _SEPARATORS
    if hint := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):
        # Excel hides this line, and does not count it as a row.
        separators, text = habits.separator or hint[1], text[hint.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), MOST_BYTES))
    *_, separator, header = max(_candidates(text, separators, wanted))
    rows, start, width = _body(path, text, separator, header, notes)

    try:
        cells = pd.read_csv(
            io.StringIO(text[start:]),
            sep=separator,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError:
        raise ValueError(f"{path} has a quote that is never closed. Remove it.") from None
    cells.index += header
    names = [tidy(name) for name in cells.loc[header]]
    cells = cells.loc[rows]
    used = [place for place, name in enumerate(names) if name or "".join(cells[place]).strip()]
    cells = cells[used].set_axis(range(len(used)), axis=1)
    names = [names[place] for place in used]
    if width == 1 and not habits.separator:
        # One column shows no separator, so take the one that usually goes with its numbers.
        separator = ";" if "," in text[start:] else ","
    return _without_total(Table(path, names, cells, separator, habits, notes))


def _records(source: io.StringIO, separator: str) -> Iterator[list[str]]:
    return csv.reader(source, delimiter=separator, skipinitialspace=True)


def _filled(record: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in record)


def _candidates(text: str, separators: str, wanted: Sequence[str]) -> Iterator[tuple]:
    """Each early row under each separator, with what speaks for it as the header."""
    names, source = {folded(name) for name in wanted}, io.StringIO(text)
    for preference, separator in enumerate(separators):
        source.seek(0)
        records = list(itertools.islice(_records(source, separator), _ROWS_SEARCHED))
        widths = Counter(len(record) for record in records if _filled(record))
        fullest = 0
        for number, record in enumerate(records, 1):
            # Numbers below a row that is as full are data, even beside a value with a wanted name.
            if 1 < _filled(record) <= fullest and any(map(_NUMBER.fullmatch, record)):
                continue
            fullest = max(fullest, _filled(record))
            hits = len(names & {folded(cell) for cell in record[: MOST_COLUMNS + 1]})
            # Words in a title or in a longer name are no columns.
            if separator == " " and len(separators) > 1 and (len(widths) > 1 or not hits):
                continue
            # A header may lack the name of a first column of row labels, so it counts as filled.
            filled = _filled(record[1:]) + bool(record)
            alike = widths[len(record)] * (len(record) > 1)
            yield (
                hits,
                bool(_filled(record)),
                alike,
                filled,
                -preference,
                -number,
                separator,
                number,
            )


def _body(
    path: Path, text: str, separator: str, header: int, notes: list[str]
) -> tuple[list[int], int, int]:
    """The data rows' numbers, where the header starts in the text, and the longest row's length.

    pandas would fill a short row with blanks, and so put its values under the wrong names.
    """
    source = io.StringIO(text)
    records = _records(source, separator)
    if above := sum(map(bool, map(_filled, itertools.islice(records, header - 1)))):
        notes.append(f"The header is row {header}. Left out: {above} row(s) of text above it.")
    start, names = source.tell(), next(records)
    if len(names) > MOST_COLUMNS:
        raise ValueError(f"{path} is over the limit of {MOST_COLUMNS:,} columns. Remove some.")
    named = max((place for place, name in enumerate(names, 1) if name.strip()), default=0)
    rows: list[int] = []
    footer: list[tuple[int, int]] = []
    width, after_gap = len(names), False
    for number, record in enumerate(records, header + 1):
        width, joined = max(width, len(record)), "".join(record)
        if width > 2 * MOST_COLUMNS:
            raise _ragged(path, number, len(record), named)
        if not joined.strip() or record == names:
            after_gap = True
            continue
        if "\n" in joined and any("\n" in c and c.count(separator) >= named > 1 for c in record):
            raise ValueError(f"{path}, row {number}: a quote is not closed in its row. Remove it.")
        alone = named > 1 and joined == record[0]
        if alone and (len(record) == 1 or (named > 2 and (after_gap or footer))):
            footer.append((number, len(record)))
            continue
        for row, length in [*footer, (number, len(record))]:
            if length < named or (row == number and "".join(record[len(names) :]).strip()):
                raise _ragged(path, row, length, named)
            rows.append(row)
        footer, after_gap = [], False
        if len(rows) > MOST_ROWS:
            raise ValueError(
                f"{path} is over the limit of {MOST_ROWS:,} rows. Split it, or take a sample."
            )
    if footer:
        notes.append(f"Left out as notes below the table: row(s) {listed([n for n, _ in footer])}.")
    if not rows:
        raise ValueError(f"{path} has no rows below its header, row {header}.")
    return rows, start, width


def _ragged(path: Path, row: int, length: int, named: int) -> ValueError:
    return ValueError(
        f"{path}, row {row}: it has {length} cell(s), but the header has {named}. Give each row "
        "one cell for each name, and put quotes around a cell that holds the separator."
    )


def _without_total(table: Table) -> Table:
    cells = table.cells
    for place, cell in cells.iloc[-1].items():
        is_first = not "".join(cells.iloc[-1, :place]).strip()
        if len(cells) > 2 and _TOTAL.fullmatch(folded(cell)) and (cells[place] == cell).sum() == 1:
            if not is_first:
                raise table.fault(cells.index[-1], place, "looks like a row of totals. Delete it.")
            table.notes.append(f"Left out as a summary: row {cells.index[-1]}, {cell.strip()!r}.")
            return replace(table, cells=cells.iloc[:-1])
    return table


def as_text(cell: str) -> str:
    """An apostrophe before whatever a spreadsheet would run as a formula. Numbers stay numbers.

    A spreadsheet that expects another separator splits a cell, so each such piece is checked.
    """
    if not _FORMULA.search(cell) or _SIGNED_NUMBER.fullmatch(cell.strip()):
        return cell
    pieces = re.split(r"([;,\t\n])", cell.strip())
    return "".join(
        "'" * bool(_FORMULA.match(piece) and not (place and _SIGNED_NUMBER.fullmatch(piece)))
        + piece
        for place, piece in enumerate(pieces)
    )


def write_table(path: Path, frame: pd.DataFrame, separator: str, decimal: str) -> None:
    """UTF-8 with the byte-order mark that Excel needs. Columns of floats are written as numbers."""
    columns = [
        column if column.dtype == np.float64 else column.map(as_text) for _, column in frame.items()
    ]
    pd.concat(columns, axis=1).to_csv(
        path,
        sep=separator,
        decimal=decimal,
        header=[as_text(name) for name in frame.columns],
        index=False,
        float_format="%.10g",
        encoding="utf-8-sig",
    )
