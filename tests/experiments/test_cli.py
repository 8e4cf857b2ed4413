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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--out", "file/x"], "Cannot write to"), (["--seed", "-1"], "--seed")],
)
def test_bad_arguments_end_in_one_line_before_any_work(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(["demo", *arguments]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out
