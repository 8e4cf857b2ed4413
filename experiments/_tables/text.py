"""The spellings that count as the same text."""

import unicodedata
from collections.abc import Sequence

_TYPOGRAPHY = str.maketrans("‘’“”‐‑–—−", "''\"\"-----", "\u200b\ufeff")


def tidy(text: str) -> str:
    """One spelling for text that looks the same: accents, spaces, quotes and dashes."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)
    return " ".join(text.split())


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", tidy(text)).casefold()


def matches(name: str, names: list[str]) -> list[int]:
    """The places of ``name``; only if it has none, those of its other letter cases."""
    for spelling in (tidy, folded):
        wanted = spelling(name)
        if found := [place for place, other in enumerate(names) if spelling(other) == wanted]:
            return found
    return []


def listed(items: Sequence[object], most: int = 12) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(repr(item)[:60] for item in items[:most]) + more
