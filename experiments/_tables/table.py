"""Finding the header and the rows in a table as people save it, and writing one back."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from .files import MOST_COLUMNS, MOST_ROWS, ROWS_SEARCHED, Reading, Records, over_limit, read_sheet
from .text import folded, listed, matches, tidy

_NUMBER = re.compile(r"-?\d[\d.,]*")
_FORMULA = re.compile(r"[=+\-@＝＋－＠]")
# A plus before many digits begins a telephone number.
_SIGNED_NUMBER = re.compile(
    r"(-|\+(?!(\D?\d){7}))[$€£¥]?(?=[.,]?\d)\d*([.,' \xa0\u202f]\d{3})*([.,]\d*)?"
    r"([eE][+-]?\d+)? ?[%€£¥]?|\+\d+[.,]\d+"
)


@dataclass(frozen=True)
class Table:
    """A file's cells as text. Rows are labelled as a spreadsheet numbers them, columns from 0.

    ``notes`` says what was left out or assumed; whatever reads the cells adds to it.
    """

    path: Path
    names: list[str]
    cells: pd.DataFrame
    separator: str
    reading: Reading
    notes: list[str]

    def place(self, name: str) -> int:
        """The number of the one column of this name."""
        found = matches(name, self.names)
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns called {name!r}. Rename one.")
        if not found:
            known = f"Its columns are {listed(self.names)}. {' '.join(self.notes)}"
            raise ValueError(f"{self.path} has no column {name!r}. {known}".strip())
        return found[0]

    def fault(self, row: int, place: int, problem: str) -> ValueError:
        cell = self.cells.at[row, place].strip()[:60]
        where = f"{self.path}, row {row}, column {self.names[place]!r}"
        return ValueError(f"{where}: {cell!r} {problem}")


def read_table(path: Path, wanted: Sequence[str], reading: Reading) -> Table:
    """The table whose header is the row that has most of the ``wanted`` names."""
    notes: list[str] = []
    looked_for = {folded(name) for name in wanted}

    def judge(records: Records) -> tuple[int, bool]:
        hits, width, _ = _header(list(itertools.islice(records, ROWS_SEARCHED)), looked_for)
        return hits, width > 1

    sheet = read_sheet(path, reading, judge, notes)
    records = iter(sheet.records)
    top = list(itertools.islice(records, ROWS_SEARCHED))
    _, width, header = _header(top, looked_for)
    if not width:
        raise ValueError(f"{path} is empty. Save the table again.")
    if len(top[header]) > MOST_COLUMNS:
        raise over_limit(path, f"{MOST_COLUMNS:,} columns")
    if above := sum(map(bool, map(_filled, top[:header]))):
        notes.append(f"The header is row {header + 1}. Left out: {above} row(s) of text above it.")
    below = enumerate(itertools.chain(top[header + 1 :], records), header + 2)
    rows = _body(path, top[header], below, notes, may_end_early=sheet.separator is None)
    if not rows:
        raise ValueError(f"{path} has no rows below its header, row {header + 1}.")

    cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    names = [tidy(name) for name in top[header]]
    used = [place for place, name in enumerate(names) if name or "".join(cells[place]).strip()]
    cells = cells[used].set_axis(range(len(used)), axis=1)
    return Table(path, [names[p] for p in used], cells, sheet.separator or ",", reading, notes)


def _filled(record: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in record)


def _header(records: list[list[str]], wanted: set[str]) -> tuple[int, int, int]:
    """The header's number of wanted names, its width and its place. Ties go to the widest."""
    best, fullest = (0, 0, 0), 0
    for place, record in enumerate(records):
        filled = _filled(record)
        # Numbers below a row that is as full are data, even beside a value with a wanted name.
        is_data = 1 < filled <= fullest and any(map(_NUMBER.fullmatch, record))
        fullest = max(fullest, filled)
        if filled and not is_data:
            hits = len(wanted & {folded(cell) for cell in record[: MOST_COLUMNS + 1]})
            # A header may lack the name of a first column of row labels, so that counts as filled.
            width = 1 + _filled(record[1:])
            best = (hits, width, place) if (hits, width) > best[:2] else best
    return best


def _body(
    path: Path,
    names: list[str],
    records: Iterator[tuple[int, list[str]]],
    notes: list[str],
    *,
    may_end_early: bool,
) -> dict[int, list[str]]:
    """The data rows by number, each with a cell for each name."""
    places = [place for place, name in enumerate(names) if name.strip()]
    first, named = places[0], places[-1] + 1
    rows: dict[int, list[str]] = {}
    waiting: dict[int, list[str]] = {}
    beside, after_gap = [], False
    for number, record in records:
        if not "".join(record).strip() or record == names:
            after_gap = True
            continue
        # A lone text is a note, unless more data follow.
        is_lone = len(places) > 1 and "".join(record) == "".join(record[: first + 1])
        is_set_apart = len(places) > 2 and (after_gap or waiting)
        waiting[number] = record
        if not (is_lone and (is_set_apart or (len(record) == 1 and not may_end_early))):
            for row, cells in waiting.items():
                overflows = bool("".join(cells[len(names) :]).strip())
                # In a text file, a cell too many or too few moves the others under wrong names.
                if not may_end_early and (len(cells) < named or overflows):
                    raise ValueError(
                        f"{path}, row {row}: it has {len(cells)} cell(s), but the header has "
                        f"{named}. Give each row one cell for each name, and put quotes around a "
                        "cell that holds the separator."
                    )
                beside += [row] * overflows
                if "".join(cells[: len(names)]).strip():
                    rows[row] = cells[: len(names)] + [""] * (len(names) - len(cells))
            waiting, after_gap = {}, False
        if len(rows) + len(waiting) > MOST_ROWS:
            raise over_limit(path, f"{MOST_ROWS:,} rows")
    if beside:
        notes.append(f"Left out: cells to the right of the last name, in row(s) {listed(beside)}.")
    if waiting:
        notes.append(f"Left out as notes below the table: row(s) {listed(list(waiting))}.")
    return rows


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
