"""The package as it is installed, and the rules between its folders."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import xarray as xr

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("pp_bounded", "evaluation", "models", "experiments")


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_evaluation_and_the_shared_mathematics_start_without_jax_or_torch(tmp_path):
    paths = (path.relative_to(ROOT) for path in (ROOT / "pp_bounded").rglob("*.py"))
    shared = [
        ".".join(path.with_suffix("").parts).removesuffix(".__init__")
        for path in paths
        if path.parts[1] not in ("_jax", "pyro")
    ]
    names = [*shared, "pp_bounded.evaluation", "pp_bounded.models._net.priors"]
    code = f"import sys, {', '.join(names)}; print({{'jax', 'torch'}} & set(sys.modules))"
    assert python("-c", code, cwd=tmp_path).strip() == "set()"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the sdist, so that both are checked."""
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--no-isolation", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file_inside_pp_bounded(source, wheel):
    expected = {
        ("" if folder == "pp_bounded" else "pp_bounded/") + path.relative_to(source).as_posix()
        for folder in FOLDERS
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    assert "pp_bounded/py.typed" in expected
    assert {n for n in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in n} == expected


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """An environment for ``python -S``: the wheel and the dependencies, but no editable install."""
    folder = tmp_path_factory.mktemp("site")
    zipfile.ZipFile(wheel).extractall(folder)
    paths = os.pathsep.join([str(folder), sysconfig.get_path("purelib")])
    return {k: v for k, v in os.environ.items() if k != "XLA_FLAGS"} | {"PYTHONPATH": paths}


def test_python_started_in_the_checkout_finds_the_installed_subpackages(installed):
    code = "import pp_bounded, pp_bounded.models as m; print(pp_bounded.__file__, m.__file__)"
    top, models = python("-S", "-c", code, cwd=ROOT, env=installed).split()
    assert Path(top).is_relative_to(ROOT)
    assert models.startswith(installed["PYTHONPATH"].split(os.pathsep)[0])


def test_the_demo_runs_from_the_wheel_beside_a_users_own_modules(installed, tmp_path):
    for name in ("models.py", "evaluation.py"):
        (tmp_path / name).write_text("raise ImportError('the user has this name')")
    code = "from pp_bounded.experiments._cli import main; raise SystemExit(main(['demo']))"
    output = python("-S", "-c", code, cwd=tmp_path, env=installed)
    rows = re.findall(r"^(the mode|\w+ draws) +(\S+) +(\S+) +\S+$", output, re.MULTILINE)
    nll = {name: float(value) for name, _, value in rows}
    assert nll["bounded draws"] < min(nll["the mode"], nll["unbounded draws"])
    assert "100% of the bounded draws lie in the outer tenth" in output
    saved = xr.open_dataset(tmp_path / "pp-bounded-demo/digits.nc", group="posterior")
    assert saved["hidden.0.kernel"].std("draw").min() > 0
    assert (tmp_path / "pp-bounded-demo/digits.png").read_bytes().startswith(b"\x89PNG")


def test_the_type_check_catches_a_wrong_type_across_two_folders(tmp_path):
    for folder in FOLDERS:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "__init__.py").touch()
    (tmp_path / "evaluation/__init__.py").write_text("def score(x: int) -> int:\n    return x\n")
    (tmp_path / "models/use.py").write_text("from pp_bounded.evaluation import score\nscore('')\n")
    command = [ROOT / "scripts/typecheck", sys.executable, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "models/use.py:2: error: Argument 1" in done.stdout


def test_a_torch_that_breaks_pyro_is_named_as_the_cause(tmp_path):
    (tmp_path / "torch.py").touch()
    (tmp_path / "pyro.py").write_text("import torch\ntorch.jit.script\n")
    command = [sys.executable, "-c", "import pp_bounded.pyro"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "ImportError: Pyro does not work with this release of torch" in done.stderr
