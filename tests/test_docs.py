"""The manual is true to the code: its examples run, and its names and links lead somewhere."""

import ast
import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pages
import pytest
from pages import text_of

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", DOCS / "index.md", *sorted(DOCS.glob("[a-z]*/*.md"))]
GUIDES = [page for page in PAGES if page.parent != pages.TUTORIALS]
SOURCES = [
    path
    for folder in ("pp_bounded", "models", "evaluation", "experiments")
    for path in sorted((ROOT / folder).rglob("*.py"))
]
NO_PYRO = "needs the pyro extra"


def module_of(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
    return name if name.startswith("pp_bounded.") else f"pp_bounded.{name}"


def pinned_lines():
    return text_of(ROOT / "tests" / "public_api.txt").splitlines()


@pytest.mark.parametrize("page", list(filter(pages.blocks_of, GUIDES)), ids=lambda p: p.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    if re.search(r"^(import|from) (torch|pyro)", text_of(page), re.MULTILINE):
        pytest.importorskip("pyro.infer", reason=NO_PYRO)
    monkeypatch.chdir(tmp_path)
    assert len(pages.run_page(page).outputs) == text_of(page).count("```python\n")


@pytest.mark.parametrize("name", [module_of(path) for path in SOURCES if ">>> " in text_of(path)])
def test_docstring_examples_give_what_they_show(name):
    if name.startswith(("pp_bounded.pyro.", "pp_bounded.models.torch.")):
        pytest.importorskip("pyro.infer", reason=NO_PYRO)
    results = doctest.testmod(importlib.import_module(name))
    assert results.attempted
    assert not results.failed


def test_links_between_pages_lead_somewhere():
    link = re.compile(r"\]\((?!https?:|#)([^)#\s]+)")
    targets = {(page.parent / to).resolve() for page in PAGES for to in link.findall(text_of(page))}
    assert not [target for target in targets if not target.exists()]
    assert not set((DOCS / "figures").iterdir()) - targets


def test_every_message_under_troubleshooting_is_one_that_we_give():
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(text_of(path))))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    fragments = re.findall(
        r"^\| `([^`]+)` \|", text_of(DOCS / "reference/troubleshooting.md"), re.MULTILINE
    )
    assert len(fragments) > 30
    assert not [fragment for fragment in fragments if fragment not in strings]


def test_the_command_lines_page_has_every_option_and_no_other():
    option = re.compile(r"--[a-z][a-z-]+")
    real = {*option.findall("\n".join(pinned_lines())), "--help", "--version"}
    assert set(option.findall(text_of(DOCS / "reference/command-line.md"))) == real


def test_the_architecture_names_real_modules():
    named = re.findall(r"`([\w/]+\.pyi?)`", text_of(DOCS / "background/architecture.md"))
    assert len(named) > 20
    files = [path.as_posix() for path in ROOT.glob("[a-z]*/**/*.py*")]
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


def test_the_site_builds_without_a_warning_and_has_every_public_name(tmp_path):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", DOCS, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reference = text_of(tmp_path / "reference/api.html")
    for module in ("pp_bounded", "pp_bounded.models", "pp_bounded.evaluation"):
        names = importlib.import_module(module).__all__
        assert not [name for name in names if f'id="{module}.{name}"' not in reference]
    assert 'id="pp_bounded.pyro.BoundedMALA"' in reference
