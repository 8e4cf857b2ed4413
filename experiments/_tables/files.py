"""A file's rows of cells, as text. Libraries decode and split them; this holds them to limits."""

import csv
import datetime
import gzip
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from .text import listed, matches

MOST_BYTES = 50_000_000
MOST_ROWS = 100_000
MOST_COLUMNS = 1000
ROWS_SEARCHED = 100
COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")

_SEPARATORS = ",;\t| "
# Given every encoding to choose from, chardet takes half of all Western tables for another. With
# cp1251 among them, it takes a column of € or £ signs for Cyrillic letters.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = (*_UNICODE, "cp1252", "cp932", "gb18030")

Records = Iterable[list[str]]
Judge = Callable[[Records], tuple[int, bool]]
"""How many of the wanted names the header of these rows has, and whether it has several cells."""


class Reading(NamedTuple):
    """What the user said about a file. What is None is told from the file itself."""

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    last_year: int | None = None
    sheet: str | None = None

    @classmethod
    def of(cls, args: Any) -> "Reading":
        return cls(*(getattr(args, name) for name in cls._fields))


class Sheet(NamedTuple):
    """The rows, and what separates their cells. Without a separator, rows may end early."""

    records: Records
    separator: str | None = None


def read_sheet(path: Path, reading: Reading, judge: Judge, notes: list[str]) -> Sheet:
    """The file's kind is told from its first bytes, whatever its name."""
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if data.startswith(b"\x1f\x8b") and len(data) <= MOST_BYTES:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    if len(data) > MOST_BYTES:
        raise _too_large(path)
    is_workbook, is_parquet = data.startswith(b"PK\x03\x04"), data.startswith(b"PAR1\x15")
    if reading.sheet and not is_workbook:
        raise ValueError(f"{path} is no workbook, so it has no sheets. Leave --sheet out.")
    if not is_workbook and not is_parquet:
        return _split(path, _decoded(path, data, reading.encoding, notes), reading.separator, judge)
    if reading.encoding or reading.separator:
        raise ValueError(f"{path} is no text file. Leave --encoding and --separator out.")
    if is_workbook:
        return Sheet(_workbook(path, data, reading, judge, notes))
    return Sheet(_parquet(path, data, reading))


def over_limit(path: Path, limit: str) -> ValueError:
    return ValueError(f"{path} is over the limit of {limit}. Split it, or take a sample.")


def _too_large(path: Path) -> ValueError:
    return over_limit(path, f"{MOST_BYTES // 10**6} MB, unpacked")


def _decoded(path: Path, data: bytes, encoding: str | None, notes: list[str]) -> str:
    import chardet

    options: Any = {"include_encodings": _ENCODINGS, "max_bytes": MOST_BYTES}
    chosen = encoding or chardet.detect(data, **options)["encoding"]
    if chosen is None:
        raise ValueError(
            f"{path} is neither text, an .xlsx workbook nor Parquet. Save the table as one of "
            "them or, if it is text with control characters, give its --encoding."
        )
    try:
        text = data.decode(chosen)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: the text is not {chosen}. Save the file as UTF-8, or give its "
            "--encoding, such as cp1251 or mac_roman."
        ) from None
    if not encoding and not chosen.lower().startswith("utf") and not text.isascii():
        notes.append(f"The file is not UTF-8, and was read as {chosen}. See --encoding.")
    return re.sub("\r\n?", "\n", text).replace("\ufeff", "").replace("\0", "").rstrip("\x1a")


def _split(path: Path, text: str, separator: str | None, judge: Judge) -> Sheet:
    """CleverCSV chooses among the separators that give a header with the wanted names."""
    from clevercsv import Detector

    if hint := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):
        # Excel hides this line, and does not count it as a row.
        separator, text = separator or hint[1], text[hint.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), MOST_BYTES))
    lines = io.StringIO(text).readlines()
    if separator is None:
        verdicts = {each: judge(_reader(lines, each)) for each in _SEPARATORS}
        hits, is_wide = best = max(verdicts.values())
        choices = [each for each, verdict in verdicts.items() if verdict == best or not hits]
        # A wanted name may be a word of a title or of a longer name, so a space is never taken
        # without a second opinion.
        choices = list(_SEPARATORS) if choices == [" "] else choices
        if not is_wide:
            # One column shows no separator, so take the one that usually goes with its numbers.
            choices = [";" if "," in text else ","]
        sample = "".join(lines[:ROWS_SEARCHED])[:100_000]
        dialect = Detector().detect(sample, delimiters=choices) if len(choices) > 1 else None
        separator = (dialect and dialect.delimiter) or choices[0]
    return Sheet(_checked_records(path, lines, separator), separator)


def _reader(lines: list[str], separator: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _checked_records(path: Path, lines: list[str], separator: str) -> Records:
    """A stray quote swallows the lines below it, so a row of several lines must be well formed."""
    reader, start = _reader(lines, separator), 0
    for number, record in enumerate(reader, 1):
        if reader.line_num > start + 1 or (record and record[-1].endswith("\n")):
            try:
                list(_reader(lines[start : reader.line_num], separator, strict=True))
            except csv.Error:
                message = f"{path}, row {number}: a quote is not closed. Remove it."
                raise ValueError(message) from None
        start = reader.line_num
        yield record


def _merges(path: Path, markup: Any, *, is_stale: bool) -> list[str]:
    """A sheet's merged ranges, once its formulas are known to have values.

    openpyxl passes over both when it reads a row at a time. A program that cannot calculate writes
    no value, or writes 0 and marks the workbook as stale.
    """
    ranges = []
    for _, node in ElementTree.iterparse(markup):
        if node.tag.endswith("}mergeCell"):
            ranges.append(node.attrib["ref"])
        elif node.tag.endswith("}row"):
            for cell in node.iterfind("{*}c[{*}f]"):
                # A formula that gave an empty text has the type "str".
                value = cell.findtext("{*}v") or ""
                if (not value and cell.get("t") != "str") or (is_stale and value in ("", "0")):
                    raise ValueError(
                        f"{path}, cell {cell.get('r')}: its formula has never been calculated. "
                        "Open the workbook in a spreadsheet program, recalculate it and save it."
                    )
            node.clear()
    return ranges


def _sheet_records(sheet: Any, merges: list[str], reading: Reading) -> Records:
    """A cell that is merged downwards counts for each of its rows, as it seems to."""
    from openpyxl.utils import range_boundaries

    ranges = map(range_boundaries, merges)
    last_rows = {(top, left - 1): bottom for left, top, _, bottom in ranges}
    carried: dict[int, tuple[str, int]] = {}
    # Some programs state a wrong size, by which cells would be lost or invented.
    sheet.reset_dimensions()
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = {p: _as_typed(v, reading) for p, v in enumerate(row) if v not in (None, "")}
        carried |= {
            p: (c, last_rows[number, p]) for p, c in cells.items() if (number, p) in last_rows
        }
        cells |= {place: cell for place, (cell, last) in carried.items() if number <= last}
        yield [cells.get(place, "") for place in range(max(cells, default=-1) + 1)]


def _workbook(path: Path, data: bytes, reading: Reading, judge: Judge, notes: list[str]) -> Records:
    import openpyxl

    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        if sum(part.file_size for part in archive.infolist()) > MOST_BYTES:
            raise _too_large(path)
        with warnings.catch_warnings(action="ignore"):  # about styles and charts that it drops
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        titles = [sheet.title for sheet in book.worksheets]
        if reading.sheet:
            chosen = [titles[place] for place in matches(reading.sheet, titles)]
        else:
            shown = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            verdicts = {sheet.title: judge(_sheet_records(sheet, [], reading)) for sheet in shown}
            best = max(verdicts.values(), default=None)
            chosen = [title for title, verdict in verdicts.items() if verdict == best]
        if len(chosen) != 1:
            raise ValueError(f"{path} has the sheets {listed(titles)}. Choose one with --sheet.")
        if len(titles) > 1:
            notes.append(f"The sheet {chosen[0]!r} was read. See --sheet.")
        sheet, about = book[chosen[0]], ElementTree.fromstring(archive.read("xl/workbook.xml"))
        is_stale = any(part.get("fullCalcOnLoad") in ("1", "true") for part in about)
        merges = _merges(path, archive.open(sheet._worksheet_path), is_stale=is_stale)
        yield from _sheet_records(sheet, merges, reading)
    except (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError) as error:
        raise ValueError(
            f"{path} is damaged, or an archive that is no .xlsx workbook ({error}). Save the table "
            "again, as .xlsx or CSV."
        ) from None


def _parquet(path: Path, data: bytes, reading: Reading) -> Records:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(io.BytesIO(data))
        about, size = file.metadata, 0
        if about.num_rows > MOST_ROWS:
            raise over_limit(path, f"{MOST_ROWS:,} rows")
        groups = map(about.row_group, range(about.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MOST_BYTES:
            raise _too_large(path)
        # pandas stores an index without a name as such a column.
        yield [
            "" if name.startswith("__index_level_") else name for name in file.schema_arrow.names
        ]
        for batch in file.iter_batches(batch_size=64):
            # NumPy prints a float32 with its own few digits.
            columns = (
                c.to_numpy(False) if c.type == pa.float32() else c.to_pylist() for c in batch
            )
            for row in zip(*columns, strict=True):
                cells = [_as_typed(value, reading) for value in row]
                # A value that is repeated is stored only once, so the stated size is not enough.
                if (size := size + sum(map(len, cells)) + len(cells)) > MOST_BYTES:
                    raise _too_large(path)
                yield cells
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is a damaged Parquet file ({error}). Copy it again.") from None


def _as_typed(value: Any, reading: Reading) -> str:
    """A value that has a type, as text that can be read in only one way."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, datetime.date):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta) and value.days >= 0:
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    text = str(value).removesuffix(".0")
    text += "0" * bool(COULD_BE_THOUSANDS.fullmatch(text))
    return text.replace(".", ",") if reading.decimal == "comma" else text


def stem(table: Path) -> str:
    """The name of houses.csv, and of houses.csv.gz, is houses."""
    return Path(table.stem).stem if table.suffix.lower() == ".gz" else table.stem
