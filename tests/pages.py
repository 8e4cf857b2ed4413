"""Run the examples of a Markdown page. As a script, write their output and figures back.

Python blocks share one namespace. Shell blocks run only in the tutorials, and get a free port in
place of Dask's 8786. A text block straight after a block is what that prints, and each plt.show()
is the page's next picture.
"""

import contextlib
import io
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt

TUTORIALS = Path(__file__).resolve().parents[1] / "docs" / "tutorials"
BLOCK = re.compile(
    r"^```(?P<kind>python|sh)\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
PICTURE = re.compile(r"!\[[^\]]*\]\(([^)]+)\)")
SHELL_SECONDS = 600


@dataclass
class Outcome:
    names: dict = field(default_factory=lambda: {"__name__": "page"})
    outputs: list = field(default_factory=list)
    pictures: list = field(default_factory=list)


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page):
    found = BLOCK.finditer(text_of(page))
    return [block for block in found if block["kind"] == "python" or page.parent == TUTORIALS]


def run_page(page):
    """In the present folder."""
    outcome = Outcome()

    def show():
        picture = io.BytesIO()
        plt.gcf().savefig(picture, format="png", dpi=90, bbox_inches="tight")
        outcome.pictures.append(picture.getvalue())
        plt.close("all")

    with mock.patch.object(plt, "show", show):
        for block in blocks_of(page):
            if block["kind"] == "sh":
                outcome.outputs.append(shell(block["code"]))
                continue
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(block["code"], page.name, "exec"), outcome.names)
            outcome.outputs.append(printed.getvalue())
    plt.close("all")
    return outcome


def shell(code):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = code.replace("8786", str(server.getsockname()[1]))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    # Files, because what is left running in the background would hold a pipe open.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        options = {"stdout": out, "stderr": errors, "env": os.environ | {"PATH": path}}
        process = subprocess.Popen(["bash", "-ec", code], start_new_session=True, **options)
        try:
            process.wait(SHELL_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        out.seek(0)
        errors.seek(0)
        assert process.returncode == 0, f"{code}\n{errors.read()[-4000:]}"
        return out.read()


def rewrite(page):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        outcome = run_page(page)
    text = text_of(page)
    for name, picture in zip(PICTURE.findall(text), outcome.pictures, strict=True):
        (page.parent / name).write_bytes(picture)
    for block, output in reversed(list(zip(blocks_of(page), outcome.outputs, strict=True))):
        lines = "".join(line.rstrip() + "\n" for line in output.splitlines())
        shown = f"\n```text\n{lines}```\n" if lines else ""
        text = text[: block.end("code")] + "```\n" + shown + text[block.end() :]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    plt.switch_backend("Agg")
    warnings.simplefilter("default", UserWarning)
    for name in sys.argv[1:]:
        rewrite(Path(name).resolve())
