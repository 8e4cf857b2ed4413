import pytest
import xarray as xr

from pp_bounded.experiments._folder import StudyFolder

SETTINGS = {"seed": 0, "sizes": (1, 2)}


def result(value):
    return xr.DataTree.from_dict({"group": xr.Dataset({"value": ("row", [value])})})


def test_a_rerun_reads_a_finished_result_and_computes_an_interrupted_one(tmp_path):
    def interrupted():
        raise KeyboardInterrupt

    folder = StudyFolder(tmp_path / "new", "study", SETTINGS)
    folder.result("first", lambda: result(1))
    with pytest.raises(KeyboardInterrupt):
        folder.result("second", interrupted)
    again = StudyFolder(tmp_path / "new", "study", SETTINGS)
    assert again.result("first", lambda: result(2))["group"]["value"].item() == 1
    assert again.result("second", lambda: result(2))["group"]["value"].item() == 2


def test_results_of_other_settings_or_another_study_are_not_mixed_in(tmp_path):
    StudyFolder(tmp_path, "study", SETTINGS)
    with pytest.raises(ValueError, match="another seed"):
        StudyFolder(tmp_path, "study", SETTINGS | {"seed": 1})
    with pytest.raises(ValueError, match="not this study's"):
        StudyFolder(tmp_path, "other", SETTINGS)


@pytest.mark.parametrize("name", ["report.html", "settings.json"])
def test_a_folder_with_other_files_is_left_as_it_is(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="new or empty folder"):
        StudyFolder(tmp_path, "study", SETTINGS)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}
    with pytest.raises(ValueError, match="is a file"):
        StudyFolder(tmp_path / name, "study", SETTINGS)


def test_a_damaged_result_is_named(tmp_path):
    folder = StudyFolder(tmp_path, "study", SETTINGS)
    (tmp_path / "first.nc").write_text("damaged")
    with pytest.raises(ValueError, match=r"first\.nc cannot be read"):
        folder.result("first", lambda: result(1))
