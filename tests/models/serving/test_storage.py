import errno
import json
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import arviz as az
import numpy as np
import pytest
import xarray as xr

from pp_bounded import _memory
from pp_bounded import evaluation as ev
from pp_bounded._io import atomic, netcdf
from pp_bounded._io.inference_data import assemble, groups_of
from pp_bounded.models import load, save

pytestmark = pytest.mark.filterwarnings("ignore:.*is saved without")

SAVED = Path(__file__).parents[1] / "pipeline" / "saved"
DRAWS = ("chain", "draw")


def example(seed=0, size=3):
    rng = np.random.default_rng(seed)
    coords = {"chain": [0, 1], "draw": [0, 2, 4], "chain_weight": ("chain", [0.25, 0.75])}
    posterior = xr.Dataset(
        {
            "größe": ((*DRAWS, "unit"), rng.normal(size=(2, 3, size)).astype("f4"), {"note": None}),
            "fixed": ("chain", [np.inf, np.nan]),
            "layer.bias": (DRAWS, rng.normal(size=(2, 3))),
            "flag": (DRAWS, rng.random((2, 3)) < 0.5),
            "empty": ((*DRAWS, "none"), np.zeros((2, 3, 0))),
        },
        coords,
        {"exact": 1, "yes": True, "one": ["a"], "deep": {"a": [1, None]}, "dtype": "", "n": 2**70},
    )
    own = xr.Dataset(
        {"when": ("row", np.array(["2020-01-01", "2021-06-01"], "M8[ns]")), "big": 2**60 + 1},
        {"row": ["=1+1", "é/ü"]},
        {"text": "two\nlines", "scale_factor": 2.0},
    )
    data = {"observed_data": xr.Dataset({"y": ("n", [1234.5, 6.0])})}
    data["constant_data"] = xr.Dataset({"x": ("n", [7.0, 8.0])})
    idata = assemble({"posterior": posterior, "own": own, **data})
    idata.attrs = {"author": "me", "tried": [1, 2]}
    return idata


def assert_same(loaded, original):
    assert type(loaded) is type(original)
    assert loaded.attrs == original.attrs
    assert list(groups_of(loaded)) == list(groups_of(original))
    for name, group in groups_of(original).items():
        found = groups_of(loaded)[name]
        xr.testing.assert_identical(found, group)
        assert [(k, v.dtype) for k, v in found.items()] == [(k, v.dtype) for k, v in group.items()]
        assert {k: type(v) for k, v in found.attrs.items()} == {
            k: type(v) for k, v in group.attrs.items()
        }


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run.nc"
    save(example(), path, keep_data=False)
    return path


def test_groups_types_labels_and_attributes_come_back_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(netcdf, "BLOCK_BYTES", 24)
    idata = example()
    save(idata, tmp_path / "run.nc", keep_data=True)
    assert_same(load(tmp_path / "run.nc"), example())
    assert_same(idata, example())


def test_nothing_with_a_value_for_each_row_is_saved_unasked_and_the_call_says_so(tmp_path):
    secret = np.array([[[1234.5, 6.0]]])
    by_row = xr.Dataset({"y": ((*DRAWS, "input"), secret)}, attrs={"nll": 1.0})
    derived = {"mu": ((*DRAWS, "mu_dim_0"), secret, {"deterministic": 1})}
    derived["total"] = DRAWS, [[1.0]], {"deterministic": 1}
    groups = groups_of(example()) | {"log_likelihood": by_row, "held_out": by_row}
    groups["posterior"] = xr.Dataset({"w": ((*DRAWS, "w_dim_0"), [[[1.0, 2.0, 3.0]]]), **derived})
    message = r"without posterior\['mu'\], (?=.*log_likelihood)(?=.*observed_data).*keep_data=True"
    with pytest.warns(UserWarning, match=message):
        save(assemble(groups), tmp_path / "run.nc")
    loaded = groups_of(load(tmp_path / "run.nc"))
    assert set(loaded) == {"posterior", "own", "held_out"}
    assert (list(loaded["posterior"]), loaded["held_out"].attrs) == (["w", "total"], {"nll": 1.0})
    assert np.float64(1234.5).tobytes() not in (tmp_path / "run.nc").read_bytes()

    # In the rows' plate, or outside any.
    for axis in ("n", "effect_dim_0"):
        groups["posterior"] = xr.Dataset({"effect": ((*DRAWS, axis), secret)})
        with pytest.raises(ValueError, match=r"'effect' has a value for each row.*keep_data=True"):
            save(assemble(groups), tmp_path / "effects.nc")
    groups["region"] = xr.Dataset({"beta": ("chain", [2.0])}, attrs={"preset": "cycles"})
    save(assemble(groups), tmp_path / "a net's weights.nc", keep_data=False)


def test_plain_arviz_and_xarray_open_the_file(file):
    expected = example()["posterior"]["größe"]
    xr.testing.assert_equal(az.from_netcdf(file)["posterior"]["größe"], expected)
    with xr.open_datatree(file) as tree:
        assert tree.attrs["pp_bounded_format"] == netcdf.FORMAT
        xr.testing.assert_equal(tree["posterior"]["größe"], expected)
        assert tree["posterior"]["flag"].dtype == bool


def test_a_credal_set_keeps_its_names_and_their_order(tmp_path):
    credal = ev.CredalSet({"wide/2": example(1), "": example(2), "a": example(3)})
    save(credal, tmp_path / "set.nc", keep_data=True)
    loaded = load(tmp_path / "set.nc")
    assert isinstance(loaded, ev.CredalSet)
    assert list(loaded) == list(credal)
    for name in credal:
        assert_same(loaded[name], credal[name])
    with xr.open_datatree(tmp_path / "set.nc") as tree:
        assert json.loads(tree.attrs["pp_bounded_header"])["members"] == list(credal)
        xr.testing.assert_equal(tree["member_2/posterior/flag"], credal["a"]["posterior"]["flag"])
    if az.__version__.startswith("0."):
        member = az.InferenceData.from_netcdf(tmp_path / "set.nc", base_group="/member_2")
        xr.testing.assert_equal(member["posterior"]["flag"], credal["a"]["posterior"]["flag"])


def test_nested_groups_and_half_precision_keep_their_values(tmp_path):
    half = xr.Dataset({"w": (DRAWS, np.float16([[0.1, 3]]))})
    save(xr.DataTree.from_dict({"posterior": half, "a/b": half}), tmp_path / "run.nc")
    xr.testing.assert_equal(load(tmp_path / "run.nc")["a/b"].to_dataset(), half)


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("units", ["days since 2020-01-01", "days since the operation", "days"])
def test_a_unit_of_time_stays_a_label(tmp_path, monkeypatch, units, number):
    if number == 1:
        monkeypatch.setattr(netcdf, "FORMAT", 1)
        monkeypatch.setattr(netcdf, "_TIME_UNITS", re.compile("no unit was set apart"))
    attrs, when = {"units": units}, np.array(["2020-01-01"], "M8[ns]")
    group = xr.Dataset({"t": (DRAWS, [[1.5]], attrs), "u": ("n", [2], attrs), "when": ("n", when)})
    save(assemble({"own": group}), tmp_path / "run.nc")
    xr.testing.assert_identical(groups_of(load(tmp_path / "run.nc"))["own"], group)


def test_the_next_write_removes_a_killed_writers_draft_and_spares_a_living_ones(tmp_path):
    code = (
        "import os; from pp_bounded._io.atomic import writing\n"
        "with writing('killed.nc') as draft: draft.write_text('half'); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path)
    assert len(list(tmp_path.glob(".killed.nc.*.part"))) == 1
    (tmp_path / ".users.part").touch()
    with atomic.writing(tmp_path / "living.txt") as draft:
        draft.write_text("whole")
        save(example(), tmp_path / "run.nc")
    assert {path.name for path in tmp_path.iterdir()} == {".users.part", "living.txt", "run.nc"}


def test_nothing_is_overwritten_unasked(tmp_path):
    path = tmp_path / "run.nc"
    path.write_text("mine")
    with pytest.raises(FileExistsError, match=r"run.nc exists.*overwrite=True"):
        save(example(), path)
    assert path.read_text() == "mine"
    save(example(), path, overwrite=True)
    save(load(path), path, overwrite=True)
    assert "posterior" in groups_of(load(path))
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_appears_during_the_save_is_not_overwritten(tmp_path):
    def blocks():
        (tmp_path / "run.nc").write_text("theirs")
        yield from ()

    with pytest.raises(FileExistsError, match="exists"):
        netcdf.write(tmp_path / "run.nc", {}, {}, overwrite=False, blocks=blocks())
    assert (tmp_path / "run.nc").read_text() == "theirs"


@pytest.mark.parametrize("limit", [0, 3000, 100_000])
def test_a_write_that_runs_out_of_room_leaves_the_old_file(file, tmp_path, limit):
    path, large = Path(shutil.copy(file, tmp_path)), example(size=10_000)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(OSError, match=r"run.nc could not be written") as caught:
            save(large, path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG
    assert path.read_bytes() == file.read_bytes()
    assert list(tmp_path.iterdir()) == [path]


def test_a_changed_bit_or_a_cut_anywhere_is_refused(file, tmp_path):
    whole, path = file.read_bytes(), tmp_path / "bad.nc"
    for place in [*range(0, len(whole), 97), *range(len(whole) - 90, len(whole))]:
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in (flipped, whole[:place]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"bad.nc is damaged"):
                load(path)


def test_a_newer_format_is_refused_by_its_number(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(netcdf, "FORMAT", netcdf.FORMAT + 1)
        save(example(), tmp_path / "run.nc")
    with pytest.raises(ValueError, match=rf"newer format: format {netcdf.FORMAT + 1}.*Upgrade"):
        load(tmp_path / "run.nc")


def test_there_is_a_saved_run_of_every_earlier_format_and_each_still_loads():
    for number in range(1, netcdf.FORMAT):
        with xr.open_datatree(SAVED / f"format-{number}.nc") as tree:
            assert tree.attrs["pp_bounded_format"] == number
        idata = load(SAVED / f"format-{number}.nc")
        assert idata["posterior"]["chain_weight"].values.tolist() == [0.25, 0.75]
        assert idata["region"].attrs["sampler"] == "BoundedMALA"


def test_what_cannot_fit_in_memory_is_refused(file, monkeypatch):
    monkeypatch.setattr(_memory, "available_bytes", lambda: 10)
    with pytest.raises(MemoryError, match="open_datatree"):
        load(file)


def with_group(group):
    return assemble({"own": group})


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (np.zeros(3), {}, "must be inference data"),
        (ev.CredalSet({"bare": np.zeros((1, 3))}), {}, "member 'bare' must be inference data"),
        (with_group(xr.Dataset({"a": 1}, attrs={"f": print})), {}, "attribute 'f' of own"),
        (with_group(xr.Dataset({"a": ("n", [{}, 1])})), {}, "group 'own' cannot be stored"),
        (example(), {"threshold": 0.3}, "ood_threshold"),
        (example(), {"score": "epistemic"}, "Give threshold too"),
        (example(), {"model": print}, "as_model"),
    ],
)
def test_what_cannot_be_saved_is_named_and_leaves_no_file(tmp_path, result, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        save(result, tmp_path / "run.nc", **options)
    assert not list(tmp_path.iterdir())


def test_a_folder_or_a_missing_folder_is_named(tmp_path):
    with pytest.raises(IsADirectoryError, match="is a folder"):
        save(example(), tmp_path, overwrite=True)
    with pytest.raises(FileNotFoundError, match="no folder"):
        save(example(), tmp_path / "missing" / "run.nc")


def test_saving_and_loading_import_neither_jax_nor_torch(file, tmp_path):
    code = (
        "import sys; from pp_bounded.models import load, load_predictor, save;"
        f"save(load({str(file)!r}), 'again.nc'); print({{'jax', 'torch'}} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"set()", done.stderr.decode()
