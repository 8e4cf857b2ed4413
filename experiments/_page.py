"""A report as one HTML file that needs nothing else. All text is escaped."""

import base64
import io
from collections.abc import Iterable
from html import escape
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 66rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd; }
p, li { max-width: 50rem; }
li { margin-bottom: 0.5rem; }
figure { margin: 1.5rem 0; overflow-x: auto; }
img { max-width: 100%; height: auto; }
figcaption { color: #555; font-size: 0.9rem; }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3rem 0.6rem; border-bottom: 1px solid #ddd; text-align: left;
         vertical-align: top; min-width: 5.8rem; }
pre { background: #f4f4f4; padding: 0.6rem; overflow-x: auto; }
"""


class Page:
    """Parts in the order in which they are added. Figures need no display.

    Example:
        >>> page = Page("Results")
        >>> page.paragraph("p < 0.01")
        >>> "<p>p &lt; 0.01</p>" in page.html()
        True
    """

    def __init__(self, title: str) -> None:
        self._title = title
        self._parts: list[str | tuple[Figure, str]] = [_element("h1", title)]

    def heading(self, text: str) -> None:
        self._parts.append(_element("h2", text))

    def paragraph(self, text: str) -> None:
        self._parts.append(_element("p", text))

    def code(self, text: str) -> None:
        self._parts.append(_element("pre", text))

    def bullets(self, items: Iterable[str]) -> None:
        self._parts.append(f"<ul>{''.join(_element('li', item) for item in items)}</ul>")

    def table(self, frame: pd.DataFrame, caption: str) -> None:
        """The index is the first column. Floats get three decimals."""
        table = frame.reset_index().to_html(
            index=False, border=0, na_rep="–", float_format="{:.3f}".format
        )
        self._parts.append(f"<figure>{table}{_element('figcaption', caption)}</figure>")

    def panels(
        self, caption: str, columns: int = 1, rows: int = 1, height: float = 3.4, **options: Any
    ) -> Any:
        """A new figure's axes, as ``subplots`` gives them, to draw on until the page is written."""
        figure = Figure(figsize=(10, height), layout="constrained")
        self._parts.append((figure, caption))
        return figure.subplots(rows, columns, **options)

    def html(self) -> str:
        body = "\n".join(part if isinstance(part, str) else _image(*part) for part in self._parts)
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"{_element('title', self._title)}<style>{_STYLE}</style></head>\n"
            f"<body>\n{body}\n</body></html>\n"
        )


def legend_below(ax: Any, columns: int) -> None:
    """The legend of one panel, for its whole figure."""
    entries = ax.get_legend_handles_labels()
    ax.figure.legend(*entries, loc="outside lower center", ncols=columns, fontsize="small")


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def _image(figure: Figure, caption: str) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    image = f'<img src="{source}" alt="{escape(caption)}">'
    return f"<figure>{image}{_element('figcaption', caption)}</figure>"
