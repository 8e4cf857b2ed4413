import csv
import shutil
import subprocess
import sys
from concurrent.futures import Executor
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pp_bounded._io import netcdf
from pp_bounded.evaluation import regression_metrics
from pp_bounded.experiments._cli import main
from pp_bounded.experiments._tables import fit
from pp_bounded.experiments._tables.files import Reading
from pp_bounded.experiments._tables.predict import _numbers
from pp_bounded.experiments._tables.prepare import Roles, prepare
from pp_bounded.experiments._tables.run import HeldOut, TableModel
from pp_bounded.models import load

SAVED = Path(__file__).parent / "saved"
SHORT = ["--modes", "2", "--num-warmup", "15", "--num-samples", "10"]
TARGET, COLUMN, LABEL = "<b>kind</b>", "=1+1", "@<script>x</script>"


def houses(rows, seed):
    generator = np.random.default_rng(seed)
    area, town = generator.normal(80, 20, rows), generator.choice(["Köln", "Lyon"], rows)
    change = -50 + area / 2 + 10 * (town == "Köln") + 2 * generator.normal(size=rows)
    return pd.DataFrame({"area": area.round(2), "town": town, "change": change.round(2)})


def run(*words):
    return main([str(word) for word in words])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A regression, fitted from a German spreadsheet's export."""
    folder = tmp_path_factory.mktemp("tables")
    text = "Häuser 2024;;\n\n" + houses(300, 0).to_csv(sep=";", decimal=",", index=False)
    (folder / "houses.csv").write_text(text, encoding="cp1252")
    assert run(*fit_command(folder, folder / "run"), "--no-checkpoint") == 0
    return folder


def fit_command(folder, out):
    return ["fit", folder / "houses.csv", "--target", "change", "--out", out, *SHORT]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """A classification whose names are markup and formulas."""
    folder = tmp_path_factory.mktemp("labels")
    table = houses(200, 0).rename(columns={"area": COLUMN})
    table[TARGET] = np.where(table.pop("change") > -5, LABEL, "-1")
    table.to_csv(folder / "t.csv", index=False)
    options = ["--target", TARGET, "--text", TARGET, "--out", folder / "run", *SHORT]
    assert run("fit", folder / "t.csv", *options, "--no-checkpoint") == 0
    return folder


def test_new_rows_in_another_layout_get_calibrated_predictions_and_flags(folder, tmp_path):
    new = houses(400, 1)
    new.loc[0, "area"], new.loc[1, "town"], new.loc[2, "area"] = 400, "Oslo", np.nan
    new[["change", "town", "area"]].to_csv(tmp_path / "new.csv", index=False)
    assert run("predict", folder / "run", tmp_path / "new.csv", "--out", tmp_path / "p.csv") == 0
    found = pd.read_csv(tmp_path / "p.csv")
    assert [reason.split(" | ")[-1] for reason in found["reason"][:3]] == [
        "far from the training rows",
        "a new category in town",
        "no value in area",
    ]
    assert found["unlike_training"][:3].all()
    found = found[3:]
    assert np.sqrt(np.mean((found["prediction"] - found["change"]) ** 2)) < 2.4
    # Three sds: of 400 rows, and of what 240 training rows and 120 calibration rows can teach.
    assert found["change"].between(found["lower"], found["upper"]).mean() == pytest.approx(
        0.9, abs=0.07
    )
    assert found["unlike_training"].mean() < 0.05 + 0.068


def test_predictions_keep_the_files_separator_and_decimal_comma(folder, tmp_path):
    (tmp_path / "new.csv").write_text("prediction;area;town\n-1,5;40,5;Lyon\n")
    assert run("predict", folder / "run", tmp_path / "new.csv", "--out", tmp_path / "p.csv") == 0
    found = pd.read_csv(tmp_path / "p.csv", sep=";", decimal=",")
    assert found["prediction"][0] == -1.5
    assert found["prediction_new"][0] == pytest.approx(-50 + 40.5 / 2, abs=2)


def test_a_first_row_whose_category_is_rare_among_the_new_rows_is_no_header(folder, tmp_path):
    (tmp_path / "new.csv").write_text("area,town\n,Köln\n" + "80,Lyon\n" * 12, "utf-8")
    assert run("predict", folder / "run", tmp_path / "new.csv", "--out", tmp_path / "p.csv") == 0
    assert pd.read_csv(tmp_path / "p.csv")["town"].tolist() == ["Köln"] + ["Lyon"] * 12


def test_a_region_of_two_intervals_names_its_gap(folder, monkeypatch):
    estimator, dims = load(folder / "run/model.nc"), ("chain", "draw", "input")
    draws = xr.Dataset({"mu": (dims, [[[-3.0], [3.0]]]), "sigma": 1.0})
    monkeypatch.setattr(estimator, "_predict_draws", lambda x: draws)
    found = _numbers(estimator, np.zeros((1, 3)), 0.95, ".")
    ends = [float(end) for end in found["gaps"][0].strip("()").split(" to ")]
    assert [*found["lower"], *ends, *found["upper"]] == pytest.approx(
        [-4.96, -1.04, 1.04, 4.96], abs=0.01
    )


def test_the_held_out_scores_are_those_of_the_saved_estimator(folder):
    model, saved = TableModel.read(folder / "run"), HeldOut.read(folder / "run")
    data = prepare(folder / "houses.csv", Roles("change"), Reading(), 0.2, 0)
    rows = houses(300, 0).iloc[data.held_out]
    x = np.column_stack([rows["area"], *(rows["town"] == c for c in model.columns[1].categories)])
    expected = regression_metrics(model.estimator.to_inference_data(x), rows["change"].values)
    assert float(saved.scores["nll"].mean()) == pytest.approx(expected.nll)
    assert (saved.about["training_rows"], len(rows)) == (240, 60)


def test_the_two_files_that_predict_needs_hold_no_rows(folder, tmp_path, capsys):
    for name in ("model.nc", "table.nc"):
        shutil.copy(folder / "run" / name, tmp_path)
        for group in netcdf.read_whole(tmp_path / name).groups.values():
            assert not {60, 240, 300} & set(group.sizes.values())
    assert run("predict", tmp_path, folder / "houses.csv", "--out", tmp_path / "p.csv") == 0
    assert run("report", tmp_path) == 2
    assert "no held-out.nc" in capsys.readouterr().err


def test_fit_names_a_damaged_model(folder, tmp_path, capsys):
    shutil.copytree(folder / "run", out := tmp_path / "run")
    (out / "model.nc").write_bytes(b"cut short")
    assert run(*fit_command(folder, out)) == 2
    assert "model.nc is damaged" in capsys.readouterr().err


def test_fit_says_when_a_chain_has_not_mixed(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pp_bounded.models._estimators.base.DRIFTING", 0)
    shutil.copytree(folder / "run", tmp_path / "run")
    assert run(*fit_command(folder, tmp_path / "run")) == 0
    assert "2 of 2 chains have not mixed" in capsys.readouterr().out


def test_names_stay_text_in_the_csv(labelled, tmp_path):
    assert run("predict", labelled / "run", labelled / "t.csv", "--out", tmp_path / "p.csv") == 0
    with open(tmp_path / "p.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert "'" + COLUMN in rows[0]
    assert {row["prediction"] for row in rows} == {"'" + LABEL, "-1"}
    assert np.mean([row["prediction"] == row[TARGET] for row in rows]) > 0.85
    assert not [cell for row in rows for cell in (*row, *row.values()) if cell[:1] in ("=", "@")]


class Parts(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_the_report(labelled):
    assert run("report", labelled / "run") == 0
    page = Parts(labelled / "run/report.html")
    assert not {"script", "b"} & set(page.tags)
    assert page.tags.count("img") == 3
    assert all(text in page.text for text in (TARGET, COLUMN, LABEL, "The inputs help"))


def test_the_report_says_when_the_top_tenths_regions_are_too_narrow(folder, tmp_path):
    shutil.copytree(folder / "run", tmp_path, dirs_exist_ok=True)
    saved = HeldOut.read(tmp_path)
    scores = xr.concat([saved.scores] * 4, "input").sortby("mean")
    # 90% in all, but 54% in the top tenth.
    scores["covered"][:] = np.arange(240) % 17 > 0
    scores["covered"][-24:] = np.arange(24) >= 11
    HeldOut(scores, saved.about).write(tmp_path)
    assert run("report", tmp_path) == 0
    text = Parts(tmp_path / "report.html").text
    assert "highest tenth of the predictions, regions that claim 90% hold 13 of 24" in text
    assert "In all the rows" not in text


def test_nothing_is_overwritten_unasked(folder, tmp_path, capsys):
    before, mine = (folder / "run/model.nc").stat().st_mtime_ns, tmp_path / "mine.csv"
    mine.write_text("area,town\n80,Lyon\n")
    predict = ["predict", folder / "run", folder / "houses.csv", "--out", mine]
    refused = {
        "--overwrite": predict,
        "exists": ["report", folder / "run", "--out", mine],
        "inputs": ["predict", folder / "run", mine, "--out", mine, "--overwrite"],
        "another seed": [*fit_command(folder, folder / "run"), "--seed", 1],
        "another table": [*fit_command(folder, folder / "run"), "--ignore", "town"],
        "new or empty folder": fit_command(folder, tmp_path),
    }
    for message, words in refused.items():
        assert run(*words) == 2
        assert message in capsys.readouterr().err
    assert mine.read_text() == "area,town\n80,Lyon\n"
    assert run(*fit_command(folder, folder / "run")) == 0
    assert (folder / "run/model.nc").stat().st_mtime_ns == before
    assert run(*predict, "--overwrite") == 0
    assert len(pd.read_csv(mine, sep=";")) == 300


def test_an_interrupted_fit_goes_on_to_the_same_draws(folder, tmp_path, monkeypatch, capsys):
    write, files = netcdf.write, []

    def stop_in_the_second_mode(path, *args, **kwargs):
        if Path(path).parent.name == "mode-2":
            raise KeyboardInterrupt
        write(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(netcdf, "write", stop_in_the_second_mode)
        assert run(*fit_command(folder, tmp_path)) == 130
    assert run("report", tmp_path) == 2
    assert "not a finished run" in capsys.readouterr().err
    monkeypatch.setattr(
        netcdf, "write", lambda path, *a, **k: (files.append(path), write(path, *a, **k))
    )
    assert run(*fit_command(folder, tmp_path)) == 0
    assert {Path(path).parent.name for path in files} & {"mode-1", "mode-2"} == {"mode-2"}
    draws = (xr.load_dataset(f / "model.nc", group="posterior") for f in (tmp_path, folder / "run"))
    xr.testing.assert_equal(*draws)
    assert not (tmp_path / "checkpoint").exists()


def test_the_modes_go_to_the_scheduler(folder, tmp_path, monkeypatch, capsys):
    class Refusing(Executor):
        def __init__(self, address):
            self.address = address

        def submit(self, *job):
            raise FileNotFoundError(f"A job reached {self.address}.")

    monkeypatch.setattr(fit, "executor_at", Refusing)
    assert run(*fit_command(folder, tmp_path), "--scheduler", "the cluster") == 2
    assert "A job reached the cluster. Or give --no-checkpoint." in capsys.readouterr().err


def test_a_bad_table_is_refused_before_anything_slow_is_imported_or_written(tmp_path):
    (tmp_path / "t.csv").write_text("a,y\n1,1.5\n2,2.5\nx3,3.5\n")
    code = (
        "import sys; from pp_bounded.experiments._cli import main;"
        "print(main(['fit', 't.csv', '--target', 'y']), {'jax', 'sklearn'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"2 set()"
    assert b"row 4, column 'a': 'x3'" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


@pytest.mark.parametrize("old", [SAVED / "run-format-1", SAVED / "run-format-2"], ids=["1", "2"])
def test_a_run_of_an_earlier_format_still_predicts_the_same_and_reports(old, tmp_path):
    assert run("predict", old, old / "new.csv", "--out", tmp_path / "p.csv") == 0
    expected = pd.read_csv(old / "expected.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "p.csv"), expected, rtol=1e-4)
    assert run("report", old, "--out", tmp_path / "r.html") == 0


def test_a_stopped_fit_of_format_2_with_gaps_keeps_its_mode(tmp_path, capsys):
    out = shutil.copytree(SAVED / "stopped-format-2", tmp_path / "run")
    lengths = ["--modes", "1", "--num-warmup", "2", "--num-samples", "8"]
    assert run("fit", SAVED / "stopped-format-2.csv", "--target", "y", "--out", out, *lengths) == 0
    assert "An earlier release began this fit" in capsys.readouterr().err
    # As that release predicted from the same mode.
    assert load(out / "model.nc").predict([[1.0, 0.5, 0.0]]) == pytest.approx(2.491849, rel=1e-5)


def test_a_damaged_run_is_refused_by_name(tmp_path, capsys):
    (tmp_path / "table.nc").write_bytes((SAVED / "run-format-2/table.nc").read_bytes()[:-100])
    assert run("report", tmp_path) == 2
    assert "damaged" in capsys.readouterr().err
