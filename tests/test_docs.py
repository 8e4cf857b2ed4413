"""Every example in the README, the docs and the docstrings runs."""

import doctest
import importlib
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NO_PYRO = "needs the pyro extra"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text(path):
    return path.read_text(encoding="utf-8")


def modules_with_examples():
    for folder in ("pp_bounded", "models", "evaluation", "experiments"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            if ">>> " in text(path):
                name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
                yield name if folder == "pp_bounded" else f"pp_bounded.{name}"


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(text(p))], ids=lambda p: p.name)
@pytest.mark.slow
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    if page.name == "pyro.md":
        pytest.importorskip("pyro.infer", reason=NO_PYRO)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in BLOCK.findall(text(page)):
        exec(compile(block, page.name, "exec"), namespace)
    plt.close("all")


@pytest.mark.parametrize("name", list(modules_with_examples()))
@pytest.mark.slow
def test_docstring_examples_give_what_they_show(name):
    if name.startswith(("pp_bounded.pyro.", "pp_bounded.models.torch.")):
        pytest.importorskip("pyro.infer", reason=NO_PYRO)
    results = doctest.testmod(importlib.import_module(name))
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", text(page))
    assert not [target for target in targets if not (page.parent / target).exists()]
