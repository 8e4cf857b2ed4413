"""A table file's bytes as text, and the spellings that count as the same text."""

import codecs
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

MOST_BYTES = 50_000_000

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"\x89": "an image or an HDF5 file",
}
_TYPOGRAPHY = str.maketrans("‘’“”‐‑–—−", "''\"\"-----", "\u200b\ufeff")


def read_text(path: Path, encoding: str | None, notes: list[str]) -> str:
    """The file with "\\n" for every line end, and without byte-order marks and NULs."""
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(
            f"{path} is over the limit of {MOST_BYTES // 10**6} MB. Split it, or take a sample."
        )
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start) and not encoding:
            raise ValueError(f"{path} is {kind}. Save the table as CSV.")
    chosen = encoding or _evident_encoding(data)
    try:
        text = data.decode(chosen or "utf-8")
    except UnicodeDecodeError as error:
        if chosen or not _looks_western(data):
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(
                f"{path}, line {line}: the text is not {chosen or 'UTF-8'}. Save the file as "
                "UTF-8, or give its --encoding, such as cp1252, cp1251 or shift_jis."
            ) from None
        text = data.decode("cp1252")
        notes.append("The file is not UTF-8, and was read as Windows-1252. See --encoding.")
    return re.sub("\r\n?", "\n", text).replace("\ufeff", "").replace("\0", "").rstrip("\x1a")


def _evident_encoding(data: bytes) -> str | None:
    for mark, name in _MARKS.items():
        if data.startswith(mark):
            return name
    # Without a mark, UTF-16 shows in the zero half of each digit and separator.
    even, odd = data[:4000:2].count(0), data[1:4000:2].count(0)
    if max(even, odd) > len(data[:4000]) / 8 + 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _looks_western(data: bytes) -> bool:
    """Western text has its accents apart, and is not UTF-8 in other places."""
    undefined_or_dense = re.search(rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}", data)
    return not undefined_or_dense and not re.search(rb"[\xc2\xc3][\x80-\xbf]", data)


def tidy(text: str) -> str:
    """One spelling for text that looks the same: accents, spaces, quotes and dashes."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)
    return " ".join(text.split())


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def matches(name: str, names: Iterable[str]) -> list[int]:
    """The places of ``name``; only if it has none, those of its other letter cases."""
    names = list(names)
    for spelling in (tidy, folded):
        wanted = spelling(name)
        if found := [place for place, other in enumerate(names) if spelling(other) == wanted]:
            return found
    return []
