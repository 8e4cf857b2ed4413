from importlib.metadata import version

import pytest

from pp_bounded.experiments._cli import main
from pp_bounded.experiments._demo import _folder


def test_the_demo_never_overwrites_earlier_results(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (_folder(None) / "digits.nc").write_text("mine")
    assert _folder(None).name == "pp-bounded-demo-2"
    assert main(["demo", "--out", "pp-bounded-demo"]) == 2
    assert "holds results already" in capsys.readouterr().err
    assert (tmp_path / "pp-bounded-demo/digits.nc").read_text() == "mine"


def test_a_bad_folder_ends_in_one_line_before_any_work(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(["demo", "--out", "file/x"]) == 2
    output = capsys.readouterr()
    assert "Cannot write to" in output.err
    assert not output.out


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ([], 0, "typicality"),
        (["--version"], 0, f"pp-bounded {version('pp-bounded')}"),
        (["demo", "--seed", "-1"], 2, "--seed: give a whole number"),
        (["fit", "a.csv", "--target", "y", "--seed", str(2**32)], 2, "--seed: give a whole number"),
        (["demo", "--se", "1"], 2, "unrecognized arguments: --se"),
    ],
)
def test_the_parser_answers_by_itself(words, status, text, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == status
    assert text in "".join(capsys.readouterr())
