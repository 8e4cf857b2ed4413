"""The options that the commands on tables share. It imports nothing slow."""

import argparse
import codecs
import os
from dataclasses import dataclass, fields
from pathlib import Path

from pp_bounded.experiments._options import whole


@dataclass(frozen=True)
class Reading:
    """What the user said about a file. What is None is told from the file itself."""

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    last_year: int | None = None
    sheet: str | None = None

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Reading":
        return cls(*(getattr(args, field.name) for field in fields(cls)))


def add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how the table is written (default: told from the file)")
    group.add_argument("--encoding", type=_encoding, help="such as cp1251 or mac_roman")
    group.add_argument("--separator", type=_separator, help='one character, or "tab"')
    group.add_argument("--decimal", choices=["point", "comma"])
    group.add_argument("--date-order", choices=["day-first", "month-first", "year-first"])
    group.add_argument(
        "--last-year",
        type=whole(1800, 2200),
        metavar="YEAR",
        help="the latest year that two digits can stand for",
    )
    group.add_argument("--sheet", metavar="NAME", help="of a workbook")


def share(text: str) -> float:
    """A number strictly between 0 and 1, as an argument's type."""
    if not 0 < (value := float(text)) < 1:
        raise argparse.ArgumentTypeError(f"give a number between 0 and 1, not {text}")
    return value


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"Python knows no text encoding {text!r}") from None
    return codecs.lookup(text).name


def _separator(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError(f'give one ASCII character or "tab", not {text!r}')
    return text


def check_output(path: Path, overwrite: bool, *inputs: Path) -> None:
    """Refuse, before any work, a file that cannot be written or that should not be."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise OSError(
            f"Cannot write {path}. Give as --out a file in a folder that you can write to."
        )
    if path.exists() and any(path.samefile(other) for other in inputs if other.exists()):
        raise FileExistsError(f"{path} is one of this command's inputs. Give another --out.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Give another --out, or --overwrite.")


def stem(table: Path) -> str:
    """The name of houses.csv, and of houses.csv.gz, is houses."""
    return Path(table.stem).stem if table.suffix.lower() == ".gz" else table.stem
