import pytest
import xarray as xr

from pp_bounded._run.jobs import Workers
from pp_bounded.experiments._study import Study, claim

SETTINGS = {"seed": 0, "sizes": (1, 2)}


def result(shared, job):
    if job is None:
        raise KeyboardInterrupt
    return xr.DataTree.from_dict({"group": xr.Dataset({"value": shared + job})})


def test_a_rerun_reads_a_finished_result_and_computes_an_interrupted_one(tmp_path):
    study = Study(tmp_path, Workers(None, 10))
    with pytest.raises(KeyboardInterrupt):
        study.results(result, {"first": 1, "second": None}, "")
    found = study.results(result, {"first": 2, "second": 2}, "")
    assert [one["group/value"].item() for one in found.values()] == [11, 12]


def test_results_of_other_settings_or_another_study_are_not_mixed_in(tmp_path):
    claim(tmp_path, "study", SETTINGS)
    with pytest.raises(ValueError, match="another seed"):
        claim(tmp_path, "study", SETTINGS | {"seed": 1})
    with pytest.raises(ValueError, match="not this study's"):
        claim(tmp_path, "other", SETTINGS)


@pytest.mark.parametrize("name", ["report.html", "settings.json"])
def test_a_folder_with_other_files_is_left_as_it_is(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="new or empty folder"):
        claim(tmp_path, "study", SETTINGS)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}
    with pytest.raises(ValueError, match="is a file"):
        claim(tmp_path / name, "study", SETTINGS)


def test_a_damaged_result_is_named(tmp_path):
    (tmp_path / "first.nc").write_text("damaged")
    with pytest.raises(ValueError, match=r"first\.nc cannot be read"):
        Study(tmp_path, Workers(None, 0)).results(result, {"first": 1}, "")
