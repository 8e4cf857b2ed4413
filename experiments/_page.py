"""A study's report as one HTML file that needs nothing else. All text is escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 66rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd; }
p, li { max-width: 50rem; }
li { margin-bottom: 0.5rem; }
figure { margin: 1.5rem 0; }
img { max-width: 100%; height: auto; }
figcaption { color: #555; font-size: 0.9rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3rem 0.6rem; border-bottom: 1px solid #ddd; text-align: left;
         vertical-align: top; min-width: 5.8rem; }
pre { background: #f4f4f4; padding: 0.6rem; overflow-x: auto; }
"""


class Page:
    """Parts in the order in which they are added.

    Example:
        >>> page = Page("Results")
        >>> page.paragraph("p < 0.01")
        >>> "<p>p &lt; 0.01</p>" in page.html()
        True
    """

    def __init__(self, title: str) -> None:
        self._title = title
        self._parts = [_element("h1", title)]

    def heading(self, text: str) -> None:
        self._parts.append(_element("h2", text))

    def paragraph(self, text: str) -> None:
        self._parts.append(_element("p", text))

    def code(self, text: str) -> None:
        self._parts.append(_element("pre", text))

    def bullets(self, items: Iterable[str | tuple[str, str]]) -> None:
        """A list. An item that is a pair has its first part in bold."""
        lines = [
            _element("li", item)
            if isinstance(item, str)
            else f"<li>{_element('strong', item[0])} {escape(item[1])}</li>"
            for item in items
        ]
        self._parts.append(f"<ul>{''.join(lines)}</ul>")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]], caption: str) -> None:
        lines = []
        for row in rows:
            if len(row) != len(header):
                raise ValueError(f"The row {row} needs one cell for each of {list(header)}.")
            lines.append(_row("td", row))
        self._parts.append(
            f'<figure><div class="scroll"><table><thead>{_row("th", header)}</thead>'
            f"<tbody>{''.join(lines)}</tbody></table></div>"
            f"{_element('figcaption', caption)}</figure>"
        )

    def figure(self, figure: Any, caption: str) -> None:
        """Embed a matplotlib figure as a PNG."""
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110)
        source = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
        self._parts.append(
            f'<figure><img src="{source}" alt="{escape(caption)}">'
            f"{_element('figcaption', caption)}</figure>"
        )

    def html(self) -> str:
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"{_element('title', self._title)}<style>{_STYLE}</style></head>\n<body>\n"
            + "\n".join(self._parts)
            + "\n</body></html>\n"
        )


def _element(tag: str, text: object) -> str:
    return f"<{tag}>{escape(str(text))}</{tag}>"


def _row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(_element(tag, cell) for cell in cells)}</tr>"
