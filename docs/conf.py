"""Sphinx's settings. The pages are plain Markdown, so the sidebar is made from their links."""

import re
from importlib.metadata import version as version_of
from importlib.util import find_spec
from typing import Any

from sphinx.ext.autodoc.mock import _MockObject

project = "pp_bounded"
release = version_of("pp-bounded")
copyright = "The pp_bounded developers"
html_title, html_theme = project, "furo"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

default_role = "code"
add_module_names = False
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_mock_imports = [] if find_spec("pyro") else ["torch", "pyro", "array_api_compat.torch"]
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

# Sphinx's stand-ins for torch's types would fail in an annotation such as Tensor | None.
_MockObject.__or__ = _MockObject.__ror__ = lambda self, other: self

# Each table of the index is a part of the sidebar.
_CHILD = re.compile(r"^\| \[[^\]]+\]\(([\w/-]+)\.md\)", re.MULTILINE)


def _add_toctrees(app: Any, name: str, source: list[str]) -> None:
    if name != "index":
        return
    for section in re.split(r"^## ", source[0], flags=re.MULTILINE):
        if pages := _CHILD.findall(section):
            caption = f":caption: {section.splitlines()[0]}"
            source[0] += "\n".join(["", "```{toctree}", ":hidden:", caption, "", *pages, "```\n"])


def setup(app: Any) -> None:
    app.connect("source-read", _add_toctrees)
